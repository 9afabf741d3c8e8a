"""Where the CPU time of a request goes when its domain has no slot: median ms on one thread, in int8."""

import argparse
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.load import image_files
from benchmarks.table import Table
from modulation import bundle, image
from modulation.adapters import Matrix
from modulation.engines.base import Work
from modulation.engines.cpu import kernels, onednn
from modulation.engines.cpu.engine import CpuEngine
from modulation.engines.cpu.int8 import Int8Path
from modulation.engines.cpu.packing import Packing
from modulation.inference import load_bundle

WARM_UP, REQUESTS, SLOT_BYTES = 15, 60, 100 << 20
PARTS = {
    "convolutions": (onednn, "convolve_int8"),
    "the rest of the network": (CpuEngine, "run"),
    "switch: β × γ": (Matrix, "alpha"),
    "switch: finding int8's scales": (kernels, "spread_over_levels"),
    "switch: writing the packed filters": (Packing, "write"),
    "switch: BatchNorm, head and Python": (CpuEngine, "_move_in"),
    "decoding a photo": (image, "decode"),
    "checking a bundle that was not in memory": (bundle, "read_bundle"),
}


def timer(part: str, spent: dict[str, float]) -> AbstractContextManager[object]:
    """Adds a part's time to `spent`, less that of the parts inside it."""
    function = getattr(*PARTS[part])

    def unclaimed() -> float:
        return time.thread_time() - sum(spent.values())

    def timed(*arguments: object, **options: object) -> Any:
        start, result = unclaimed(), function(*arguments, **options)
        own = unclaimed() - start
        spent[part] += own
        return result

    return patch.object(*PARTS[part], timed)


def measure(path: Path, source: str | None, photos: list[bytes]) -> dict[str, float]:
    (backbone, _), data = load_bundle(path, source), path.read_bytes()
    engine, requests = CpuEngine(backbone, [Int8Path(backbone)], SLOT_BYTES), []
    spent: dict[str, float] = defaultdict(float)
    with ExitStack() as timers:
        for part in PARTS:
            timers.enter_context(timer(part, spent))
        for number, photo in zip(range(WARM_UP + REQUESTS), cycle(photos)):
            spent.clear()
            domain = replace(bundle.read_bundle(data, backbone), digest=str(number))
            pixels = image.decode(photo, domain.manifest.preprocessing)
            engine.run([Work(domain, "int8", pixels[None])], alone=False)
            requests.append(spent.copy())
    return {part: 1000 * statistics.median(request[part] for request in requests[WARM_UP:]) for part in PARTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a trained bundle with int8 scales")
    parser.add_argument("photos", type=Path, help="a folder of JPEGs to decode")
    parser.add_argument("--work", type=Path, required=True, help="where the results go")
    parser.add_argument("--backbone", help="a backbone file, in place of the download that the bundle names")
    arguments = parser.parse_args()
    photos = [path.read_bytes() for path in image_files(arguments.photos)]
    # Off the main thread, as in a server. On it glibc gives large buffers back and faults them in again.
    with ThreadPoolExecutor(1) as thread:
        parts = thread.submit(measure, arguments.bundle, arguments.backbone, photos).result()
    table = Table(arguments.work / "results" / arguments.bundle.stem / "parts.md")
    for part, ms in parts.items():
        table.add({"part": part, "CPU, ms": ms})


if __name__ == "__main__":
    main()
