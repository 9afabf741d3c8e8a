"""The server's options. The command line and MODSERVE_<OPTION> are both derived from this one table."""

from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from modulation.errors import ModserveError
from modulation.precisions import PRECISION_CHOICES

T = TypeVar("T")

BACKLOG = 4096  # connections that wait to be accepted


class StartError(ModserveError):
    """The server cannot start with these options on this machine."""


def _option(default: T, metavar: str, help: str, **rules: Any) -> T:
    return field(default=default, metadata={"metavar": metavar, "help": help, **rules})


@dataclass(frozen=True, repr=False)  # no repr, since the key and the URLs are secrets
class Settings:
    host: str = _option("127.0.0.1", "ADDRESS", "where to listen")
    port: int = _option(8000, "N", "the port; 0 takes a free one", least=0, most=65535)
    store: str = _option(
        "", "DIR|URL", "a folder, or an s3://, gs:// or az:// URL (default: ~/.modserve/store)"
    )
    backbone: str = _option("resnet18", "NAME|FILE", "a timm name, or a file from `modserve backbone`")
    redis: str = _option("", "URL", "for change notices and rate limits shared between replicas")
    admin_key: str = _option("", "KEY", "(default: made at the first start, kept in ~/.modserve/admin.key)")
    cache_mb: int = _option(1024, "N", "memory for bundles and the CPU engine's slots together", least=1)
    device: str = _option("auto", "DEVICE", "auto, cpu, cuda or cuda:N")
    device_mb: int = _option(0, "N", "GPU memory for bundles and slots (default: most of it)", least=0)
    precision: str = _option("auto", "NAME", ", ".join(PRECISION_CHOICES), choices=PRECISION_CHOICES)
    workers: int = _option(0, "N", "processes for HTTP and decoding (default: none)", least=0, most=256)
    max_body_mb: int = _option(128, "N", "the largest body of images", least=1)
    max_queue: int = _option(
        0, "N", "requests that a tenant may have in progress (default: 128, or 2048 on a GPU)", least=0
    )
    queue_mb: int = _option(
        0, "N", "memory for all requests in progress (default: 1024, or 4096 on a GPU)", least=0
    )
    timeout: float = _option(30.0, "SECONDS", "after which a request for an answer gets a 504", least=0.001)
    stuck_after: float = _option(120.0, "SECONDS", "after which a stuck thread fails liveness", least=2)
    drain_delay: int = _option(0, "SECONDS", "how long to keep serving, unready, after SIGTERM", least=0)
    metrics_port: int = _option(
        -1, "N", "a second port, with all metrics and no key (default: none)", least=-1, most=65535
    )
    otlp_endpoint: str = _option("", "URL", "an OTLP/HTTP collector to send traces to")
    log_level: str = _option(
        "info",
        "LEVEL",
        "info logs every request; warning or error does not",
        choices=("info", "warning", "error"),
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, rules = getattr(self, option.name), option.metadata
            name = f"--{option.name.replace('_', '-')} (MODSERVE_{option.name.upper()})"
            if "choices" in rules and value not in rules["choices"]:
                raise StartError(f"{name} is {value!r}; use one of {', '.join(rules['choices'])}")
            if "least" in rules and not rules["least"] <= value <= rules.get("most", 10**9):
                raise StartError(f"{name} is {value}; use {rules['least']} to {rules.get('most', 10**9):,}")
