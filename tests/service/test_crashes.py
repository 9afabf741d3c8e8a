"""What survives a kill or a full disk, and what a start that fails says."""

import asyncio
import contextlib
import itertools
import os
import random
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import psutil
import pytest

from adapters_store.errors import NotFoundError
from adapters_store.grant import ADMIN
from adapters_store.store import open_store
from service.admin_key import require_usable
from service.settings import StartError
from tests.programs import require
from tests.server import Server, eventually
from tests.service.calls import classify, flat, load, refusal
from tests.service.conftest import STAND_IN
from tests.service.stand_in import LOSES


async def whole_versions(folder, backbone):
    """The digest of each version. Loading it proves that the file has that digest."""
    async with open_store(folder, backbone, cache_bytes=1) as store:
        with contextlib.suppress(NotFoundError):
            versions = (await store.domains.get("crash", ADMIN)).versions
            return {
                n: (await store.domains.bundle("crash", version)).digest for n, version in versions.items()
            }
        return {}


def test_acknowledged_versions_and_keys_survive_a_kill(backbone, backbone_file, bundles, tmp_path):
    options = ("--workers", 1, "--log-level", "warning")
    server = Server(tmp_path, backbone_file, *options, admin_key=None, command=STAND_IN)
    url, numbers, pause = "/v1/admin/domains/crash/versions", itertools.count(), random.Random(0)

    def upload():
        with contextlib.suppress(httpx.TransportError):
            return server.client.post(url, content=bundles[0][:-2] + next(numbers).to_bytes(2, "little"))

    def acknowledged():
        return {r.json()["version"]: r.json()["digest"] for r in [*responses] if r and r.status_code == 201}

    with server:
        key, core = server.new_key("default"), psutil.Process(server.process.pid)
        (worker,) = core.children()
        assert upload().status_code == 201

        # A copy of the store while the server is stopped is what a kill at that moment would leave.
        moments = []
        with load(upload) as responses:
            for moment in range(12):
                time.sleep(pause.uniform(0, 0.03))
                known = acknowledged()
                core.suspend()
                eventually(lambda: core.status() == psutil.STATUS_STOPPED)
                time.sleep(0.02)
                moments.append((shutil.copytree(server.store, tmp_path / f"moment-{moment}"), known))
                core.resume()
            eventually(acknowledged)
            core.kill()
        eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    for folder, known in moments:
        assert known.items() <= asyncio.run(whole_versions(folder, backbone)).items()

    with server:
        listed = {
            v["version"]: v["digest"] for v in server.client.get("/v1/domains/crash").json()["versions"]
        }
        assert acknowledged().items() <= listed.items()
        for version in listed:
            assert classify(server, "crash", key=key, version=version).json()["version"] == version

        refusal(classify(server, "crash", flat(LOSES)), 503)
        assert "device is lost" in refusal(server.client.get("/healthz"), 503)


def test_a_disk_that_fills_at_any_write_of_an_upload_loses_nothing_and_shows_no_part(
    backbone_file, bundles, tmp_path
):
    (store := tmp_path / "store").mkdir()
    sandbox = (require("bwrap"), "--unshare-user", "--die-with-parent", "--dev-bind", "/", "/")
    command = (*sandbox, "--size", str(4 << 20), "--tmpfs", str(store), *STAND_IN)
    url, page = "/v1/admin/domains/full/versions", os.sysconf("SC_PAGE_SIZE")
    with Server(tmp_path, backbone_file, command=command) as server:
        (core,) = psutil.Process(server.process.pid).children()
        disk = Path(f"/proc/{core.pid}/root{store}")  # as the server sees it
        server.push("full", bundles[0])
        needed, statuses = -(-len(bundles[1]) // page), []
        # No room, room for half of the bundle, for the bundle but not its record, and for both.
        for pages in (0, needed // 2, needed, needed + 1):
            (disk / "ballast").write_bytes(b"")
            (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - pages * page))
            assert [*server.client.get("/v1/domains/full").json()["versions"]][-1]["version"] == 1
            assert len([*disk.glob("bundles/*/*"), *disk.glob(".incoming/*.part")]) == 1
            assert classify(server, "full").json()["version"] == 1
            response = server.client.post(url, content=bundles[1], params={"force": True})
            assert response.is_success or "No space left" in refusal(response, 503)
            statuses.append(response.status_code)
        assert statuses == [503, 503, 503, 201]
        assert [server.client.get(f"{url}/{version}").content for version in (1, 2)] == bundles[:2]
        core.terminate()
        assert server.process.wait(60) == 0


def fails_with(tmp_path, *options, **env):
    server = Server(tmp_path, "missing.safetensors", *options, env=env)
    ended = subprocess.run(server.command, env=server.env, capture_output=True, text=True, timeout=200)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    return line


def test_a_second_server_cannot_share_the_port(split, tmp_path):
    assert "already in use" in fails_with(tmp_path, "--port", split.port, "--workers", 2)
    assert "another --host or --metrics-port" in fails_with(tmp_path, "--metrics-port", split.port)
    with socket.socket() as joiner:
        joiner.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        with pytest.raises(OSError, match="already in use"):
            joiner.bind(("127.0.0.1", split.port))


@pytest.mark.parametrize(
    ("options", "env", "cause"),
    [
        ((), {"MODSERVE_CACHE_MB": "1GB"}, "MODSERVE_CACHE_MB is '1GB'"),
        (("--precision", "int4"), {"MODSERVE_PRECISION": "int8"}, "is 'int4'; use one of"),
        (("--workers", -1), {}, "--workers"),
        (("--admin-key", "two words"), {}, "spaces"),
        (("--redis", "localhost:6379"), {}, "like redis://"),
        (("--otlp-endpoint", "localhost:4318"), {}, "no HTTP URL"),
        (("--store", "/dev/null/store"), {}, "cannot use --store: [Errno 20] Not a directory"),
        (("--store", "ftp://127.0.0.1/store"), {}, "begins with s3://"),
    ],
)
def test_a_start_that_fails_says_why_in_one_line(tmp_path, options, env, cause):
    """The backbone's file is missing too, so each is refused before that is opened."""
    assert cause in fails_with(tmp_path, *options, **env)


def test_a_short_admin_key_is_refused_unless_the_server_is_on_loopback(caplog):
    require_usable("k" * 16, loopback=False)
    with pytest.raises(StartError, match="under 16 characters"):
        require_usable("k" * 15, loopback=False)
    assert not caplog.text
    require_usable("k", loopback=True)
    assert "could be guessed" in caplog.text
