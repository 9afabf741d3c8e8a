"""The CPU engine alone, beside PyTorch eager in fp32: ms an image on one thread, in batches of one."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import get_args

import torch

from modulation.backbone import ALIASES, Backbone, load_backbone
from modulation.bundle import read_bundle
from modulation.engines.base import Engine, Work
from modulation.engines.cpu.engine import open_cpu_engine
from modulation.manifest import Method
from modulation.synthetic import random_bundle, random_pixels

SLOT_BYTES = 400 << 20


def milliseconds(work: Callable[[], object], warm_up: int = 3, repeats: int = 20) -> float:
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=warm_up + repeats)[warm_up:])


def with_switches(engine: Engine, work: Work) -> float:
    """Every run is a new domain's, in a slot that an earlier one has left."""
    domains = (work._replace(bundle=replace(work.bundle, digest=str(number))) for number in count())
    evictions = engine.caches()["slots"].evictions
    while engine.caches()["slots"].evictions < evictions + 3:
        engine.run([next(domains)], alone=False)
    return milliseconds(lambda: engine.run([next(domains)], alone=False))


def report(backbone: Backbone, side: int) -> None:
    pixels = random_pixels(1, side, side)
    images = backbone.normalise(torch.tensor(pixels)).contiguous()
    with torch.inference_mode():
        eager = milliseconds(partial(backbone.network, images))
    print(f"| {backbone.id.name} | PyTorch eager fp32 | {eager:.1f} | 1.0x | |")
    engine = open_cpu_engine(backbone, SLOT_BYTES)
    bundle = read_bundle(random_bundle(backbone, classes=100, rank=36), backbone)
    for precision in reversed(engine.precisions):
        work = Work(bundle, precision, pixels)
        hot = milliseconds(partial(engine.run, [work], alone=False))
        switch = with_switches(engine, work) - hot
        engine.forget({bundle.digest})
        print(f"| | modserve {precision} | {hot:.1f} | {eager / hot:.1f}x | {switch:.1f} |", flush=True)


def report_methods(backbone: Backbone, side: int) -> None:
    engine, pixels = open_cpu_engine(backbone, SLOT_BYTES // 4), random_pixels(1, side, side)
    print(f"| {backbone.id.name}, {engine.precisions[0]} | bundle, kB | ms an image | ms a switch |")
    print("|---|---|---|---|")
    for method in get_args(Method):
        data = random_bundle(backbone, classes=100, method=method, rank=36)
        work = Work(read_bundle(data, backbone), engine.precisions[0], pixels)
        hot = milliseconds(partial(engine.run, [work], alone=False))
        switch = with_switches(engine, work) - hot
        print(f"| `{method}` | {len(data) / 1000:,.0f} | {hot:.1f} | {switch:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=list(ALIASES))
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument(
        "--methods", action="store_true", help="each method's switch, in the fastest precision"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    if not arguments.methods:
        print("| backbone | engine | ms an image | against eager | ms a switch |\n|---|---|---|---|---|")
    for name in arguments.backbones:
        (report_methods if arguments.methods else report)(load_backbone(name), arguments.image_size)


if __name__ == "__main__":
    main()
