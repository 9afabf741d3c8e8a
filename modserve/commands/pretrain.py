"""`modserve pretrain`: labelled images to a backbone."""

import argparse
import dataclasses
from pathlib import Path

from modserve.commands import Commands
from modserve.commands.outputs import require_backbone_file
from modserve.commands.ranges import whole
from modserve.commands.train import recipe_options


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "pretrain", help="train a backbone from random weights", argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help="labelled images, as for `train`")
    add("-o", "--output", type=Path, required=True, metavar="FILE.safetensors", help="for --backbone")
    add(
        "--architecture",
        default="resnet26-decathlon",
        metavar="NAME",
        help="a timm name, resnet26-decathlon or lenet (default: resnet26-decathlon)",
    )
    add("--image-size", type=whole(32, 1024), metavar="N", help="side in pixels (default: from the data)")
    add("--epochs", type=whole(1, 100_000), metavar="N", help="(default: 60)")
    add("--batch-size", type=whole(4, 4096), metavar="N", help="(default: 64)")
    add("--flip", action=argparse.BooleanOptionalAction, default=False, help="train on mirror images")
    add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="(default: 0)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    parser.set_defaults(run=_pretrain)


def _pretrain(arguments: argparse.Namespace) -> None:
    require_backbone_file(arguments.output)
    from modulation.backbone import load_backbone
    from training.pretraining import FROM_SCRATCH, pretrain

    recipe = dataclasses.replace(FROM_SCRATCH, **recipe_options(arguments))
    if manifest := pretrain(
        arguments.data, arguments.output, arguments.architecture, recipe, arguments.device
    ):
        backbone = load_backbone(str(arguments.output))
        print(f"{arguments.output}: {backbone.id.name}, digest {backbone.id.digest}")
        if isinstance(accuracy := manifest.training.get("val_accuracy"), float):
            print(f"validation accuracy on its {len(manifest.labels)} classes: {accuracy:.1%}")
