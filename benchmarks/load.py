"""HTTP load from wrk, with every answer kept so that it can be checked."""

import itertools
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.servers import Server

SCRIPT = Path(__file__).with_name("load.lua")
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
"""Has glibc keep freed memory, so that the next request or model does not wait for fresh pages."""


@dataclass(frozen=True)
class Traffic:
    """Each request takes a body at random, and the domain of rank r with a weight of 1 / r ** skew."""

    domains: Sequence[str]
    bodies: Sequence[Path]
    skew: float = 0  # 0 is uniform, 1 is Zipf(1)
    route: str = "classify"
    content_type: str = "application/octet-stream"
    key: str | None = None  # the server's admin key unless given
    rate: float = 0  # requests a second over all connections; 0 sends as fast as answers come


class Reply(NamedTuple):
    sent: float
    received: float
    status: int
    domain: str  # the one that was asked
    body: int  # an index into Traffic.bodies
    label: str  # the best one


@dataclass(frozen=True)
class Load:
    """What came back after the warm-up."""

    replies: list[Reply]
    seconds: float
    cpu_seconds: float  # the server's
    socket_errors: str

    @property
    def answers(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.status == 200]

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    @property
    def cpu_ms(self) -> float:
        """The server's CPU time for each answer."""
        return 1000 * self.cpu_seconds / len(self.answers)

    def latency_ms(self, percentile: float) -> float:
        return 1000 * float(np.percentile([r.received - r.sent for r in self.answers], percentile))

    def checked(self) -> "Load":
        """Raise unless every request got a 200, with one of the labels of the domain that was asked."""
        statuses = Counter(reply.status for reply in self.replies)
        if not statuses:
            raise RuntimeError(f"nothing was answered in {self.seconds} s; count for longer")
        if statuses.keys() != {200} or self.socket_errors:
            raise RuntimeError(f"statuses were {dict(statuses)}, and socket errors {self.socket_errors or 0}")
        if strays := [reply for reply in self.replies if not reply.label.endswith(f"@{reply.domain}")]:
            raise RuntimeError(f"{len(strays)} answers were another domain's, such as {strays[0]}")
        return self

    def agreement(self, classes: Sequence[str]) -> float:
        """The share of answers that name the class given for their body. Needs the default threads."""
        return float(np.mean([r.label == f"{classes[r.body]}@{r.domain}" for r in self.answers]))


def run_load(
    server: Server,
    traffic: Traffic,
    seconds: float,
    *,
    warm_up: float = 2,
    connections: int = 16,
    threads: int | None = None,
    seed: int = 0,
) -> Load:
    """One run of wrk, counted from `warm_up` on, so that the queues are full at both ends of the count.

    By default each connection has a thread, which pairs answers with requests exactly. With fewer threads,
    answers for one domain are taken to come in order.
    """
    threads = threads or connections
    bounds = itertools.accumulate(rank**-traffic.skew for rank in range(1, len(traffic.domains) + 1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "domains").write_text("".join(map("{} {}\n".format, traffic.domains, bounds)))
        (folder / "bodies").write_text("".join(f"{path}\n" for path in traffic.bodies))
        command = [
            *("wrk", f"-t{threads}", f"-c{connections}", f"-d{int(np.ceil(warm_up + seconds))}s"),
            *("--timeout", "120s", "-s", str(SCRIPT), "-H", f"Content-Type: {traffic.content_type}"),
            *("-H", f"Authorization: Bearer {traffic.key or server.key}", server.url),
            *("--", name, traffic.route, str(traffic.rate / threads), str(seed)),
        ]
        start = time.time() + warm_up
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | KEEP_MEMORY
        ) as wrk:
            time.sleep(warm_up)
            cpu_before = server.cpu_seconds()
            time.sleep(max(0, start + seconds - time.time()))
            cpu_seconds = server.cpu_seconds() - cpu_before
            summary = wrk.communicate()[0]
        if wrk.returncode:
            raise RuntimeError(f"wrk failed: {summary}")
        lines = [line.split("\t") for log in folder.glob("log-*") for line in log.read_text().splitlines()]
    replies = [Reply(float(a), float(b), int(c), d, int(e), f) for a, b, c, d, e, f in lines]
    errors = re.search(r"Socket errors: (.*)", summary)
    counted = [reply for reply in replies if start <= reply.received < start + seconds]
    return Load(counted, seconds, cpu_seconds, errors[1] if errors else "")


def image_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in {".jpg", ".jpeg", ".png"})
