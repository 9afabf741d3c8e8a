"""A real front in this process, whose one tenant is past its quota, so that its connections are put aside."""

import asyncio
import contextlib
import gc
import json
import math
import socket
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters_store.grant import ADMIN
from adapters_store.store import open_store
from service.core import Core
from service.desk import Desk
from service.exchange import Exchange
from service.front import Front
from service.messages import Report
from service.operations import Operations
from service.settings import Settings
from service.siding import Head
from service.tallies import Tallies
from tests.adapters_store.parts import eventually, small_bundle
from tests.server import png
from tests.service.stand_in import StandInEngine

pytestmark = pytest.mark.anyio

PHOTO = bytes(300_000)


def request(path, key, body=PHOTO, method="POST", **headers):
    headers = {"Authorization": f"Bearer {key}", "Content-Length": len(body)} | headers
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode() + body


class Flooder:
    async def answer(self):
        line, *lines = (await asyncio.wait_for(self.reader.readuntil(b"\r\n\r\n"), 60)).decode().splitlines()
        headers = dict(line.split(": ", 1) for line in lines if line)
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        return SimpleNamespace(status=int(line.split()[1]), headers=headers, body=json.loads(body or "null"))

    async def send(self, data):
        self.writer.write(data)
        return await self.answer()

    def refused(self, **headers):
        return request("/v1/domains/loud/classify", self.keys["loud"], **headers)

    async def flood(self):
        await self.send(self.refused())
        await eventually(lambda: self.front._siding._parked)


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def flooder(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("service.refusals.FLOOD_A_CORE_SECOND", 1e-6)
    monkeypatch.setattr("service.admission.STANDING_SECONDS", (600, 600))
    self, data = Flooder(), small_bundle(backbone, 0)
    self.keys, self.events = {}, []
    async with open_store(tmp_path, backbone, cache_bytes=1 << 24) as store:
        for name in ("loud", "quiet"):
            await store.domains.upload(name, data, await store.bundles.parse(data), ADMIN, tenant=name)
            self.keys[name] = (await store.keys.create(ADMIN, role="manage", tenant=name))[1]
        await store.limits.take(await store.tenants.put("loud", ADMIN, quotas={"images_per_second": 0.001}))
        core = self.core = Core(
            Settings(), "127.0.0.1", "admin", StandInEngine(backbone, None), store, Tallies()
        )
        self.front = Front(
            Desk(core, Operations(core)), core.briefing, SimpleNamespace(event=self.events.append)
        )
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.closing(core.scheduler):
            serving = asyncio.create_task(self.front.run_until_stopped([listener]))
            self.reader, self.writer = await asyncio.open_connection(*listener.getsockname())
            await self.flood()
            yield self
            core.stopping.set()
            await asyncio.wait_for(serving, 60)
            self.writer.close()


async def test_a_repeated_refusal_is_the_same_as_the_first_and_is_logged_and_counted(flooder):
    parsed = flooder.front.server_state.total_requests
    answers = [await flooder.send(flooder.refused(**{"X-Request-Id": f"id-{n}"})) for n in range(3)]
    assert flooder.front.server_state.total_requests == parsed
    usual = await flooder.send(flooder.refused(**{"X-Request-Id": "id-2", "Connection": "close"}))
    assert flooder.front.server_state.total_requests == parsed + 1
    assert (usual.status, usual.body) == (answers[2].status, answers[2].body)
    assert usual.headers | {"date": ""} == answers[2].headers | {"date": "", "connection": "close"}
    assert (usual.status, usual.body["request_id"], usual.headers["retry-after"]) == (429, "id-2", "1000")
    assert flooder.events[-1] | {"ms": 0} == flooder.events[-2] | {"ms": 0}
    assert flooder.core.activity.read("loud").refused == len(flooder.events) == 5


@pytest.mark.parametrize("path", ["/v1/domains/{}/embed", "/v1/domains/{}/hf", "/v2/models/{}/infer"])
async def test_each_repeated_refusal_has_its_own_id_and_domain_and_its_routes_form(flooder, path):
    def refused(domain, id):
        return flooder.send(request(path.format(domain), flooder.keys["loud"], b"", **{"X-Request-Id": id}))

    first = await refused("loud", "first")
    parsed = flooder.front.server_state.total_requests
    for domain, id in (("a", "one"), ("b", "two"), ("a", "a"), ("c", "a-longer-one")):
        answer = await refused(domain, id)
        assert answer.body == first.body | ({"request_id": id} if "request_id" in first.body else {})
        assert answer.headers["x-request-id"] == id
        assert (flooder.events[-1]["domain"], flooder.events[-1]["request_id"]) == (domain, id)
    assert flooder.front.server_state.total_requests == parsed


async def test_other_keys_and_routes_on_the_same_connection_get_their_own_answers(flooder):
    loud, quiet = flooder.keys.values()
    for status, other in (
        (200, request("/v1/domains/quiet/classify", quiet, png())),
        (404, request("/v1/domains/loud/classify", quiet)),
        (401, request("/v1/domains/loud/classify", "guess")),
        (200, request("/v1/admin/keys", loud, b"", "GET")),
        (401, request("/v1/domains/loud/classify", "guess", b"", **{"Content-Length": "0" * 5000})),
        (413, request("/v1/domains/loud/classify", loud, b"", **{"Content-Length": 10**10})),
    ):
        await flooder.flood()
        assert (await flooder.send(other)).status == status


async def test_a_flooding_key_cannot_tell_another_tenants_domain_from_a_missing_one(flooder):
    theirs, missing = [
        await flooder.send(
            request(f"/v1/domains/{name}/classify", flooder.keys["loud"], **{"X-Request-Id": "a"})
        )
        for name in ("quiet", "nowhere")
    ]
    assert (theirs.status, theirs.body) == (missing.status, missing.body)


async def test_a_revocation_ends_the_verdict_at_once(flooder):
    id = flooder.keys["loud"].split("_")[1]
    assert (await flooder.send(request(f"/v1/admin/keys/{id}", "admin", b"", "DELETE"))).status == 204
    assert "revoked" in (await flooder.send(flooder.refused())).body["detail"]


async def test_requests_that_straggle_in_after_a_purge_leave_no_name_in_the_totals(flooder, monkeypatch):
    def named():
        return b"loud" in core.metrics.render(names=True), core.activity.read("loud").requests

    monkeypatch.setattr("service.core.STRAGGLER_SECONDS", 0.01)
    core = flooder.core
    core.forget_tenant("loud")
    assert named() == (False, 0)
    flooder.front._desk.finish(-1, Report("classify", "loud", 429, 0, 0, 0, (), True))
    assert named() == (True, 1)
    await eventually(lambda: named() == (False, 0))


@pytest.mark.parametrize("piece", [37, 4096, 1 << 22])
async def test_a_refused_body_is_never_taken_for_a_request_however_the_bytes_arrive(flooder, piece):
    hidden = request("/v1/admin/keys", "admin", b"{}")
    wanted = request("/v1/domains/quiet/classify", flooder.keys["quiet"], png())
    refused = flooder.refused(body=hidden * (1 if piece < 100 else 300))
    stream = refused * 2 + wanted + refused * 2
    for start in range(0, len(stream), piece):
        flooder.writer.write(stream[start : start + piece])
        await asyncio.sleep(0.004)
    assert [(await flooder.answer()).status for _ in range(5)] == [429, 429, 200, 429, 429]
    assert {event["route"] for event in flooder.events} == {"classify"}


async def test_an_ended_request_is_freed_without_a_collection_and_keeps_none_of_its_body(flooder):
    def exchanges():
        return sum(type(thing) is Exchange for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before, quiet = exchanges(), flooder.keys["quiet"]
        for key, body in ((quiet, png()), (quiet, PHOTO), ("guess", PHOTO), (flooder.keys["loud"], PHOTO)):
            await flooder.send(request("/v1/domains/quiet/classify", key, body))
        await eventually(lambda: exchanges() == before)
    finally:
        gc.enable()
    assert [connection.cycle.body for connection in flooder.front.server_state.connections] == [b""]


async def test_a_busy_connection_starves_no_other_that_was_put_aside(flooder, monkeypatch):
    monkeypatch.setattr("service.siding.IDLE_SECONDS", 600)
    siding, shared = flooder.front._siding, Flooder()
    shared.reader, shared.writer = await asyncio.open_connection(*flooder.writer.get_extra_info("peername"))
    with contextlib.closing(shared.writer):
        await shared.send(flooder.refused())
        await eventually(lambda: len(siding._parked) == 2)
        siding._a_tick = 1
        await flooder.send(flooder.refused(body=b"") * 100)
        answer = await shared.send(request("/v1/domains/quiet/classify", "guess", b""))
    assert answer.status == 401
    assert [event["status"] for event in flooder.events].index(401) < 50


async def test_a_lapsed_verdict_is_renewed_without_parsing_every_waiting_request(flooder):
    front, crowd = flooder.front, [Flooder() for _ in range(12)]
    with contextlib.ExitStack() as stack:
        for one in crowd:
            one.reader, one.writer = await asyncio.open_connection(*flooder.writer.get_extra_info("peername"))
            stack.callback(one.writer.close)
            await one.send(flooder.refused(body=b""))
        await eventually(lambda: len(front._siding._parked) == 1 + len(crowd))
        parsed = front.server_state.total_requests
        [verdict] = front._siding._gate.refusals._verdicts.values()
        verdict.until = time.monotonic()
        for one in crowd:
            one.writer.write(flooder.refused(body=b""))
        assert {(await one.answer()).status for one in crowd} == {429}
    assert 1 <= front.server_state.total_requests - parsed <= 4


async def test_a_client_that_never_reads_its_refusals_is_cut_off(flooder, monkeypatch):
    monkeypatch.setattr("service.siding.TICK_SECONDS", 0)
    monkeypatch.setattr("service.connection.PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("service.connection.SLOWEST_BYTES_A_SECOND", math.inf)
    monkeypatch.setattr("service.refusals.LONGEST_HOLD_SECONDS", 0)
    [connection] = connections = flooder.front.server_state.connections
    connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    flooder.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    flooder.writer.transport.pause_reading()
    flooder.writer.write(flooder.refused(body=b"") * 2000)
    await eventually(lambda: not connections)


async def test_a_client_that_asks_first_is_refused_without_sending_its_body(flooder):
    answer = await flooder.send(flooder.refused(Expect="100-continue").removesuffix(PHOTO))
    assert (answer.status, answer.headers["connection"]) == (429, "close")


async def test_a_refused_body_that_never_ends_closes_its_connection(flooder, monkeypatch):
    assert (await flooder.send(flooder.refused()[:1000])).status == 429
    monkeypatch.setattr("service.siding.IDLE_SECONDS", 0)
    assert await asyncio.wait_for(flooder.reader.read(), 60) == b""
    assert not flooder.front._siding._parked


@given(
    st.lists(
        st.sampled_from(
            [
                *("Content-Length: 5", "content-length: 7 ", "Content-Length: -1", "Content-Length : 5"),
                *("Transfer-Encoding: chunked", "Connection: close", "Upgrade: h2c", " folded", "A: b\nC: d"),
            ]
        ),
        max_size=4,
    )
)
def test_only_a_head_with_one_plain_length_is_refused_unread(lines):
    head = Head.plain("\r\n".join(["POST /path HTTP/1.1", *lines, "", ""]).encode())
    assert bool(head) == (lines in ([], ["Content-Length: 5"], ["content-length: 7 "]))
