"""A quiet tenant's latency, alone and while another tenant floods the server.

A flooder's own work is not the server's, so in the first layout the senders have a core to themselves and the
server has the others. In the second they all share every core. Each layout is held to its own peak.
"""

import os
import resource
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.fleet import domain_names, upload, variant
from benchmarks.load import Load, Traffic, run_load
from benchmarks.servers import Server
from benchmarks.workspace import Workspace, workspace_parser

PEAK_SECONDS = 8
QUIET_SHARE = 0.1  # of the peak rate
SHARED_PART = 0.4  # of --seconds, for the second layout
PROBES_A_SECOND = 5


def enrol(server: Server, workspace: Workspace, tenant: str, index: int) -> Traffic:
    """Give a tenant one domain and a key."""
    domain = domain_names(index + 1)[index]
    request = {"tenant": tenant, "role": "classify", "domains": ["*"]}
    key = server.client.post("/v1/admin/keys", json=request).raise_for_status().json()["key"]
    upload(server, domain, variant(workspace.bundle, workspace.backbone, index), tenant)
    return Traffic([domain], workspace.photos, key=key)


def measure(
    server: Server, quiet: Traffic, loud: Traffic, flood: float, seconds: float, warm_up: float
) -> dict[str, object]:
    run = partial(run_load, server, warm_up=warm_up)
    at_peak = partial(run, loud, min(PEAK_SECONDS, seconds))
    quiet = replace(quiet, rate=QUIET_SHARE * run(loud, PEAK_SECONDS / 4).checked().rate)
    alone = run(quiet, seconds, connections=4).checked()
    before = at_peak().checked()

    flooding = replace(loud, rate=flood * before.rate)
    with ThreadPoolExecutor(3) as pool:
        runs = [
            pool.submit(run, quiet, seconds, connections=4),
            # A connection that waits sends nothing, so open enough for the queue and for slow refusals.
            pool.submit(run, flooding, seconds, connections=256 + int(flooding.rate / 2), threads=4),
            # Only on a connection of its own can wrk time each refusal.
            pool.submit(run, replace(loud, rate=PROBES_A_SECOND), seconds, connections=8),
        ]
        memory = []
        while wait(runs[:1], (warm_up + seconds) / 4.5).not_done:
            memory.append(server.process.memory_info().rss / 2**20)
    suffered, flooded, probed = (finished.result() for finished in runs)
    for load in (suffered, without_refusals(flooded)):
        load.checked()
    after = at_peak().checked()

    peak = (before.rate + after.rate) / 2
    answered = suffered.rate + flooded.rate + probed.rate
    peak_cpu_ms = (before.cpu_ms + after.cpu_ms) / 2
    flooded_cpu_ms = 1000 * suffered.cpu_seconds / seconds / answered
    refusals = [1000 * (reply.received - reply.sent) for reply in probed.replies if reply.status == 429]
    return {
        "peak, requests/s": f"{peak:.1f} ({before.rate:.1f} before, {after.rate:.1f} after)",
        "flood, times the peak": (len(flooded.replies) + len(probed.replies)) / seconds / peak,
        "answered, % of the peak": 100 * answered / peak,
        "quiet requests, alone / flooded": f"{len(alone.replies)} / {len(suffered.replies)}",
        "quiet p50, ms": f"{alone.latency_ms(50):.0f} / {suffered.latency_ms(50):.0f}",
        "quiet p99, ms": f"{alone.latency_ms(99):.0f} / {suffered.latency_ms(99):.0f}",
        "p99, times": suffered.latency_ms(99) / alone.latency_ms(99),
        "a 429's p50 / p99, ms": " / ".join(f"{ms:.0f}" for ms in np.percentile(refusals, [50, 99])),
        "CPU an answer, ms, at the peak / flooded": f"{peak_cpu_ms:.1f} / {flooded_cpu_ms:.1f}",
        "memory over time, MB": ", ".join(f"{reading:.0f}" for reading in memory),
    }


def without_refusals(load: Load) -> Load:
    return replace(load, replies=[reply for reply in load.replies if reply.status != 429])


def main() -> None:
    parser = workspace_parser(__doc__, seconds=50)
    parser.set_defaults(warm_up=2)
    parser.add_argument("--flood", type=float, default=10.5, help="the flood's rate over the server's peak")
    parser.add_argument("--layout", choices=["apart", "shared"], help="run only this one")
    arguments = parser.parse_args()
    workspace = Workspace(arguments)
    if arguments.prepare:
        return
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    cores = sorted(os.sched_getaffinity(0))
    layouts = {
        "apart": (cores[:-1], cores[-1:], arguments.seconds),
        "shared": (cores, cores, SHARED_PART * arguments.seconds),
    }
    table = workspace.table("fairness")
    for name in [arguments.layout] if arguments.layout else layouts:
        serving, sending, seconds = layouts[name]
        os.sched_setaffinity(0, serving)  # a new process keeps its parent's cores
        with tempfile.TemporaryDirectory() as store, workspace.serve(Path(store)) as server:
            os.sched_setaffinity(0, sending)
            quiet, loud = enrol(server, workspace, "quiet", 0), enrol(server, workspace, "loud", 1)
            row = measure(server, quiet, loud, arguments.flood, seconds, arguments.warm_up)
        table.add({"layout": name, "server's cores": len(serving), **row})


if __name__ == "__main__":
    main()
