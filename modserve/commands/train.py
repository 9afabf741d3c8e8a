"""`modserve train`: labelled images to a bundle."""

import argparse
import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

from modserve.commands import Commands
from modserve.commands.outputs import refuse_to_replace
from modserve.commands.ranges import number, whole
from modulation.errors import ModserveError

# Spelled out, since importing their sources would slow every command's start. A test keeps them equal.
METHODS = (
    *("mad", "head", "bn", "finetune", "parallel", "series", "piggyback", "wtpb", "ba2"),
    *("centre", "additive", "mad+parallel", "mad+wtpb"),
)
PRESETS = ("decathlon", "decathlon-signs", "sketch")


def register(commands: Commands) -> None:
    # Options that are not given stay unset, so the recipe's own defaults apply.
    parser = commands.add_parser(
        "train", help="train a bundle on labelled images", argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="class folders, a zip, a CSV of paths and labels, or COCO JSON",
    )
    add_training_options(parser)
    add("--method", choices=METHODS, metavar="NAME", help=f"{', '.join(METHODS)} (default: mad)")
    add("--preset", choices=PRESETS, help="one of the paper's schedules, which other options override")
    add(
        "--rate",
        type=number(1e-9, 10),
        metavar="X",
        help="peak learning rate (default: suits method and data)",
    )
    add("--weight-decay", type=number(0, 10), metavar="X", help="(default: 0, or the preset's)")
    add("--init", type=Path, default=None, metavar="BUNDLE", help="continue from this bundle")
    add("--forget", action="store_true", default=False, help="let --init lose classes that DATA lacks")
    add(
        "--resume",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="go on from where the same command was interrupted (default: yes)",
    )
    parser.set_defaults(run=_train)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    """Those that `train` and `adapt` share. The recipe's stay unset unless they are given."""
    add = partial(parser.add_argument, default=argparse.SUPPRESS)
    add("-o", "--output", type=Path, required=True, metavar="BUNDLE", help="the file to write")
    add("--backbone", default="resnet18", metavar="NAME|FILE", help="as the server's (default: resnet18)")
    add("--rank", type=_rank, metavar="N|full", help="of the adapter (default: 36)")
    add("--image-size", type=whole(32, 1024), metavar="N", help="side in pixels (default: from the data)")
    add("--epochs", type=whole(1, 100_000), metavar="N", help="(default: from the data)")
    add("--batch-size", type=whole(4, 4096), metavar="N", help="(default: 32)")
    add(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="train on mirror images (default: from the data)",
    )
    add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="(default: 0)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")


def recipe_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of a Recipe that were given."""
    from training.recipe import Recipe

    names = {field.name for field in dataclasses.fields(Recipe)}
    return {name: value for name, value in vars(arguments).items() if name in names}


def _rank(text: str) -> int | None:
    return None if text == "full" else whole(1, 256)(text)


def _train(arguments: argparse.Namespace) -> None:
    refuse_to_replace(arguments.output, arguments.data, arguments.backbone)
    if arguments.forget and not arguments.init:
        raise ModserveError("--forget is for the classes of an older bundle; name that with --init")
    from modulation.backbone import load_backbone
    from training import presets
    from training.continuation import read_start
    from training.description import describe
    from training.pipeline import train
    from training.recipe import Recipe

    given = recipe_options(arguments)
    recipe = dataclasses.replace(
        presets.PRESETS[arguments.preset] if "preset" in arguments else Recipe(), **given
    )
    backbone = load_backbone(arguments.backbone)
    start = arguments.init and read_start(arguments.init, backbone, given, forget=arguments.forget)
    if train(
        arguments.data,
        arguments.output,
        backbone,
        recipe,
        arguments.device,
        start=start,
        resume=arguments.resume,
    ):
        print(describe(arguments.output.read_bytes()))
