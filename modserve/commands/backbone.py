"""`modserve backbone`: save a backbone for machines that cannot download it."""

import argparse
from pathlib import Path

from modserve.commands import Commands
from modserve.commands.outputs import require_backbone_file


def register(commands: Commands) -> None:
    parser = commands.add_parser("backbone", help="save a backbone to a file, for use without a network")
    parser.add_argument("name", metavar="NAME", help="a timm name, such as resnet18")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE.safetensors")
    parser.set_defaults(run=_save)


def _save(arguments: argparse.Namespace) -> None:
    require_backbone_file(arguments.output)
    from modulation.backbone import load_backbone

    backbone = load_backbone(arguments.name)
    backbone.save(arguments.output)
    print(f"{arguments.output}: {backbone.id.name}, digest {backbone.id.digest}")
