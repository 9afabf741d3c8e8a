"""modserve and its peers in turn, on the same cores, photos and traffic."""

import argparse
import json
import random
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.fleet import domain_names
from benchmarks.load import KEEP_MEMORY, Traffic, image_files, run_load
from benchmarks.peers.export import export_models
from benchmarks.servers import Server, launch
from benchmarks.summary import summarise
from benchmarks.workspace import Workspace, workspace_parser
from modulation.cores import usable_cores

# Answers from a neighbour's weights agree with fp32 by chance alone; int8's own are far above this.
LEAST_AGREEMENT = 0.6


class Setting(NamedTuple):
    server: str
    streams: int
    threads: int


class Contender(NamedTuple):
    server: str
    setting: str
    capacity: int  # the domains that it can keep anything for
    start: Callable[[], AbstractContextManager[Server]]


def peer_settings(cores: int) -> dict[str, Setting]:
    return {
        "openvino-throughput": Setting("OpenVINO", streams=cores, threads=cores),
        "openvino-latency": Setting("OpenVINO", streams=1, threads=cores),
        "openvino-narrow": Setting("OpenVINO", streams=1, threads=1),  # tenants run side by side
        "litserve-throughput": Setting("LitServe", streams=cores, threads=cores),
        "litserve-latency": Setting("LitServe", streams=1, threads=cores),
    }


def start_peer(workspace: Workspace, setting: Setting, capacity: int) -> AbstractContextManager[Server]:
    module = f"benchmarks.peers.{setting.server.lower()}_server"
    options = "--capacity", capacity, "--streams", setting.streams, "--threads", setting.threads
    python = "env", *(f"{name}={value}" for name, value in KEEP_MEMORY.items()), sys.executable
    return launch([*python, "-m", module, workspace.folder / "peers", *options], "/health")


def model_mb(workspace: Workspace, setting: Setting) -> float:
    """What one more loaded model adds. Mapped files are shared here, so the peer is not charged for them."""
    domains = domain_names(32)
    with start_peer(workspace, setting, 1000) as server:
        server.visit(domains[:16], workspace.photo)
        before = server.memory_mb()
        server.visit(domains[16:], workspace.photo)
        return (server.memory_mb() - before) / 16


def contender(workspace: Workspace, name: str, domains: int) -> Contender:
    if name == "modserve":
        return Contender(name, "default", domains, partial(workspace.serve, workspace.store(domains)))
    setting = peer_settings(usable_cores())[name]
    size = workspace.remembered(f"MB a model, {setting}", model_mb, workspace, setting)
    capacity = int(workspace.cache_mb / size)
    words = f"streams {setting.streams}, threads {setting.threads}, {capacity} models of {size:.0f} MB"
    return Contender(setting.server, words, capacity, partial(start_peer, workspace, setting, capacity))


def accuracy(server: Server, files: list[Path]) -> float:
    domains = domain_names(3) * len(files)
    with ThreadPoolExecutor(8) as pool:
        labels = pool.map(server.classify, domains, map(Path.read_bytes, files))
    return statistics.mean(a.rpartition("@")[0] == f.parent.name for a, f in zip(labels, files, strict=True))


def switch_cost(server: Server, domains: list[str], photo: bytes) -> dict[str, float]:
    """Median latency of a lone request for an unpopular domain, with the cache full, and of a repeat."""
    picked = random.Random(0).sample(domains[len(domains) // 2 :], min(15, len(domains) // 2))
    # A LitServe worker has a cache of its own, so the best of three repeats is the hit.
    runs = [[server.classify_ms(domain, photo) for _ in range(4)] for domain in picked]
    miss, hit = (statistics.median(times) for times in ([r[0] for r in runs], [min(r[1:]) for r in runs]))
    return {"miss, ms": miss, "hit, ms": hit}


def measure(workspace: Workspace, entrant: Contender, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    domains, expected = domain_names(arguments.domains), workspace.fp32_classes(workspace.photos)
    shapes = {
        "one domain": Traffic(domains[:1], workspace.photos),
        f"{len(domains):,}, Zipf(1)": Traffic(domains, workspace.photos, skew=1),
        f"{len(domains):,}, uniform": Traffic(domains, workspace.photos),
    }
    rows = []
    with entrant.start() as server:
        held_out = accuracy(server, image_files(arguments.held_out))
        # As after a long run: the cache is full, and the most popular domains have had their second use.
        for count in (entrant.capacity, min(entrant.capacity, 100)):
            server.visit(domains[:count][::-1], workspace.photo)
        for seed, (shape, traffic) in enumerate(shapes.items()):
            load = run_load(
                server,
                traffic,
                arguments.seconds,
                warm_up=arguments.warm_up,
                connections=arguments.connections,
                seed=seed,
            ).checked()
            if (agreement := load.agreement(expected)) < LEAST_AGREEMENT:
                raise RuntimeError(f"only {agreement:.0%} of {entrant.server}'s answers equal fp32's")
            rows.append(
                {
                    "server": entrant.server,
                    "setting": entrant.setting,
                    "traffic": shape,
                    "requests/s": load.rate,
                    "p50, ms": load.latency_ms(50),
                    "p99, ms": load.latency_ms(99),
                    "CPU, ms": load.cpu_ms,
                    "memory, MB": round(server.memory_mb()),
                    "equal to fp32, %": 100 * agreement,
                    "held-out accuracy, %": 100.0 * held_out,
                }
            )
        costs = switch_cost(server, domains, workspace.photo)
    return [row | costs for row in rows]


def main() -> None:
    names = ["modserve", *peer_settings(1)]
    parser = workspace_parser(__doc__, seconds=10)
    parser.add_argument("held_out", type=Path, help="class folders that the bundle was not trained on")
    parser.add_argument("--domains", type=int, default=1000, help="in the fleet")
    parser.add_argument("--servers", nargs="+", choices=names, default=names, help="those to run")
    arguments = parser.parse_args()
    workspace = Workspace(arguments)

    files = image_files(arguments.held_out)
    classes = workspace.fp32_classes(files)
    fp32 = statistics.mean(name == path.parent.name for name, path in zip(classes, files, strict=True))
    workspace.fp32_classes(workspace.photos)
    # Calibrating on the very images that it will be sent can only help the peer's accuracy.
    calibration = workspace.pixels(files[:: len(files) // 16 + 1] + workspace.photos[:16])
    export_models(workspace.bundle, workspace.backbone, calibration, workspace.folder / "peers")
    entrants = [contender(workspace, name, arguments.domains) for name in arguments.servers]
    if arguments.prepare:
        return

    table, rows = workspace.table("compare-runs"), []
    caption = f"{workspace.backbone.id.name}, {usable_cores()} cores, {arguments.connections} connections"
    for entrant in entrants:
        for row in measure(workspace, entrant, arguments):
            table.add(row)
            rows.append(row)
        workspace.result("compare.json").write_text(json.dumps(rows, indent=1))
    summarise(rows, workspace.table("compare"), workspace.result("compare.svg"), caption)
    print(f"\nfp32 scores {fp32:.1%} on the {len(files)} held-out images. Saved in {workspace.result('')}")


if __name__ == "__main__":
    main()
