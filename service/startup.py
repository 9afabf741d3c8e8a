"""What can be refused before the engine's slow start, each in one line with its cure."""

import asyncio
import contextlib
import importlib
import resource
import socket

from adapters_store.backends import try_store
from adapters_store.cluster import redis_client
from adapters_store.errors import StoreUnavailableError
from adapters_store.identity import Identity
from service.settings import BACKLOG, Settings, StartError


def listen(host: str, port: int, option: str = "--port") -> socket.socket:
    """Connections wait in the backlog until the server is ready."""
    _raise_file_limit()
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, option, error) from error


def cannot_listen(host: str, port: int, option: str, error: Exception) -> StartError:
    cause = str(getattr(error, "strerror", error)).partition(" (")[0]
    return StartError(f"cannot listen on {host}, port {port}: {cause}; choose another --host or {option}")


def try_surroundings(settings: Settings) -> Identity | None:
    """Returns the store's identity, unless it is new."""
    if settings.metrics_port > 0:
        listen(settings.host, settings.metrics_port, "--metrics-port").close()
    if settings.otlp_endpoint:
        _require_traces(settings.otlp_endpoint)
    if settings.redis:
        redis_client(settings.redis)  # only its URL: a server starts while Redis is away
    try:
        return asyncio.run(try_store(settings.store))
    except StoreUnavailableError as error:
        cause = str(error.__cause__ or error).partition("\n")[0] or "it did not answer in time"
        cure = "its URL, endpoint and credentials" if "://" in settings.store else "its path and permissions"
        raise StartError(f"cannot use --store: {cause}; check {cure}") from error


def _require_traces(endpoint: str) -> None:
    if not endpoint.lower().startswith(("http://", "https://")):
        raise StartError("--otlp-endpoint is no HTTP URL; write one such as http://collector:4318")
    try:
        importlib.import_module("service.traces")
    except ModuleNotFoundError as error:
        packages = "opentelemetry-sdk opentelemetry-exporter-otlp-proto-http"
        raise StartError(f"--otlp-endpoint needs OpenTelemetry; pip install {packages}") from error


def _raise_file_limit() -> None:
    """The usual soft limit, 1,024, is fewer connections than one busy client opens."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
