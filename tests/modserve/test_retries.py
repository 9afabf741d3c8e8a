"""What the clients send again, against a server that follows a script."""

import json
import threading
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from modserve import AsyncClient, Client, ServerError
from modserve.client import retries
from tests.modserve.clients import connected

HANG_UP = None
ANSWER = {"version": 1, "precision": "fp32", "uncertain": False, "predictions": [], "from_a_later_release": 1}


class Scripted(BaseHTTPRequestHandler):
    """Each entry of the server's script is a status with its Retry-After. After them all, it succeeds."""

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers.get("content-length", 0))))
        status, wait = self.server.script.pop(0) if self.server.script else (200, "")
        if status is not HANG_UP:
            self.send_response(status)
            self.send_header("Retry-After", wait)
            self.end_headers()
            results = [ANSWER] * self.server.bodies[-1].count(b"<image>")
            self.wfile.write(json.dumps(ANSWER | {"detail": "as scripted", "results": results}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.001)
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.bodies = [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(params=[Client, AsyncClient])
def client(request, scripted):
    with connected(request.param, f"http://127.0.0.1:{scripted.server_port}", "key") as client:
        yield client


def test_an_image_is_sent_again_whole_and_no_sooner_than_asked(client, scripted):
    scripted.script += [(HANG_UP, ""), (503, "0"), *[(429, "0")] * 5, (429, "1"), (504, "")]
    started = time.monotonic()
    assert client.classify("a", b"image").label is None
    assert time.monotonic() - started >= 1
    assert scripted.bodies == [b"image"] * 10


@pytest.mark.parametrize(("script", "sent"), [([(503, "0")] * 9, 4), ([(500, "")], 1), ([(429, "61")], 1)])
def test_retries_are_bounded(client, scripted, script, sent):
    scripted.script += script
    with pytest.raises(ServerError, match="as scripted") as raised:
        client.classify("a", b"image")
    assert (raised.value.status, len(scripted.bodies)) == (script[0][0], sent)
    assert raised.value.retry_after == (float(script[0][1]) if script[0][1] else None)


@pytest.mark.parametrize("status", [HANG_UP, 502, 503, 504])
def test_a_change_that_may_have_been_made_is_not_sent_again(client, scripted, status):
    scripted.script += [(429, "0"), (status, "0")]
    with pytest.raises(ServerError, match="as scripted" if status else "may still have been made"):
        client.rollback("a")
    assert len(scripted.bodies) == 2


def test_batches_shrink_when_they_miss_the_servers_deadline(client, scripted):
    scripted.script += [(504, "")] * 2
    assert len(client.classify_batch("a", [b"<image>"] * 20, batch_size=8, concurrency=1)) == 20
    sizes = [body.count(b"<image>") for body in scripted.bodies]
    assert sizes[:5] == [8, 4, 2, 2, 4]
    assert max(sizes[6:]) == 2  # the one between was read ahead, before or after they shrank


def test_patience_runs_out_unless_something_is_answered(monkeypatch):
    now = [1.0]
    monkeypatch.setattr(retries, "monotonic", lambda: now[0])
    patience = retries.Patience(10)
    assert 6 <= patience.pause(0, 6) <= 7.5
    now[0] += 6
    assert patience.pause(1, 4) == 4
    assert patience.pause(1, 6) is None
    patience.renew()
    assert patience.pause(1, 6) >= 6


def test_retry_after_is_seconds_or_a_date():
    def seconds(text):
        return retries.retry_after(httpx.Response(429, headers={"retry-after": text}))

    assert 3000 < seconds(format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)) <= 3600
    assert seconds("Sun, 06 Nov 1994 08:49:37 GMT") == 0
    assert [seconds(text) for text in ("7", "-1", "nan", "soon", "")] == [7, None, None, None, None]
