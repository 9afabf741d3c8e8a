"""Start, serve, drain and stop."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, cast

import uvloop
from prometheus_client import disable_created_metrics, start_http_server

from adapters_store.identity import Identity
from service.admin_key import admin_key_from, require_usable
from service.log import Log
from service.settings import Settings
from service.startup import cannot_listen, listen, try_surroundings

if TYPE_CHECKING:
    from modulation.engines.base import Engine
    from modulation.manifest import PrecisionChoice
    from service.core import Core

logger = logging.getLogger(__name__)

# Of --cache-mb. A slot saves little more time than a cached bundle does, at over ten times the memory.
SLOT_SHARE = 0.3


def serve(settings: Settings, admin_key_file: Path) -> None:
    """Returns after SIGTERM or SIGINT, once requests in progress are answered. Quick refusals come first."""
    with contextlib.closing(Log()) as log, listen(settings.host, settings.port) as listener:
        log.install(settings.log_level)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # there is nothing to drain yet
        admin_key = settings.admin_key or admin_key_from(admin_key_file)
        require_usable(admin_key, loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        engine = _open_engine(settings, try_surroundings(settings))
        key_file = None if settings.admin_key else admin_key_file
        uvloop.run(_run(settings, engine, listener, admin_key, key_file, log))


def _open_engine(settings: Settings, store: Identity | None) -> "Engine":
    from modulation.backbone import load_backbone
    from modulation.engines.select import open_engine

    backbone = load_backbone(settings.backbone)
    if store:
        store.require_backbone(backbone.id)
    return open_engine(
        backbone,
        device=settings.device,
        precision=cast("PrecisionChoice", settings.precision),
        slot_bytes=int(SLOT_SHARE * (settings.cache_mb << 20)),
        device_bytes=settings.device_mb << 20 or None,
    )


async def _run(
    settings: Settings,
    engine: "Engine",
    listener: socket.socket,
    admin_key: str,
    key_file: Path | None,
    log: Log,
) -> None:
    from adapters_store.store import open_store
    from service.core import Core, on_gpu
    from service.tallies import Tallies

    tallies = Tallies()

    def forget(digests: Collection[str]) -> None:
        tallies.forget(digests)
        asyncio.get_running_loop().run_in_executor(None, engine.forget, digests)  # it may wait for a batch

    bundle_bytes = int((1 if on_gpu(engine) else 1 - SLOT_SHARE) * (settings.cache_mb << 20))
    async with contextlib.AsyncExitStack() as stack:
        store = await stack.enter_async_context(
            open_store(
                settings.store,
                engine.backbone,
                cache_bytes=bundle_bytes,
                redis_url=settings.redis,
                forget=forget,
            )
        )
        core = Core(settings, listener.getsockname()[0], admin_key, engine, store, tallies)
        stack.callback(core.scheduler.close)
        ready = {"url": _url(*listener.getsockname()[:2]), "engine": engine.name, "workers": settings.workers}
        if settings.metrics_port >= 0:
            ready["metrics_url"] = _serve_metrics(core, settings, stack)
        where = f"; the admin key is in {key_file}" if key_file else ""
        announcement = {
            "level": "info",
            "event": "ready",
            "message": f"serving on {ready['url']}{where}",
            **ready,
        }
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, _stop, core)
        await _serve_fronts(core, listener, settings.workers, log, announcement)


async def _serve_fronts(
    core: "Core", listener: socket.socket, workers: int, log: Log, announcement: dict[str, object]
) -> None:
    from service.desk import Desk
    from service.operations import Operations
    from service.supervisor import Supervisor

    operations = Operations(core)
    if workers:
        supervisor = Supervisor(core, operations, listener, workers)
        serving = asyncio.create_task(supervisor.run_until_stopped())
        while not (supervisor.ready or serving.done()):
            await asyncio.sleep(0.02)
    else:
        from service.front import Front

        front = Front(Desk(core, operations), core.briefing, log)
        serving = asyncio.create_task(front.run_until_stopped([listener]))
    if not serving.done():
        # A full collection would walk all of torch's objects, and a lane should not wait long for the GIL.
        gc.collect()
        gc.freeze()
        sys.setswitchinterval(0.001)
        core.started.set()
        log.event(announcement)
    await serving


def _serve_metrics(core: "Core", settings: Settings, stack: contextlib.AsyncExitStack) -> str:
    try:
        server, _ = start_http_server(settings.metrics_port, settings.host, core.metrics.everything)
    except OSError as error:
        raise cannot_listen(settings.host, settings.metrics_port, "--metrics-port", error) from error
    stack.callback(server.server_close)
    stack.callback(server.shutdown)
    return _url(settings.host, server.server_port) + "/metrics"


def _stop(core: "Core") -> None:
    if not core.stopping.is_set():
        logger.info("stopping: no longer ready, and answering what is in progress")
    core.stopping.set()


def _url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
