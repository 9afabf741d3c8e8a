"""`modserve adapt`: labelled source images and unlabelled target images to a bundle for the target."""

import argparse
import dataclasses
from pathlib import Path

from modserve.commands import Commands
from modserve.commands.outputs import refuse_to_replace, require_web_page
from modserve.commands.ranges import number, whole
from modserve.commands.train import add_training_options, recipe_options
from modulation.errors import ModserveError


def register(commands: Commands) -> None:
    # Options that are not given stay unset, so the preset's own values apply.
    parser = commands.add_parser(
        "adapt", help="make a bundle for images that have no labels", argument_default=argparse.SUPPRESS
    )
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="labelled images, as `train` takes them")
    add(
        "target", type=Path, metavar="TARGET", help="unlabelled images of the same classes: a folder or a zip"
    )
    add_training_options(parser)
    add("--init", type=Path, default=None, metavar="BUNDLE", help="a bundle already trained on SOURCE")
    add(
        "--preset",
        choices=("default", "paper"),
        default="default",
        help="`paper` has the paper's losses alone",
    )
    add("--steps", type=whole(1, 10_000_000), metavar="N", help="of the transfer (default: from the data)")
    add("--residual-rank", type=whole(1, 256), metavar="N", help="before the lasso (default: 32)")
    add("--shrink", type=number(0, 0.9), metavar="X", help="the share that the lasso removes (default: 0.4)")
    add("--force", action="store_true", help="adapt even if TARGET looks like SOURCE")
    add("--report", type=Path, default=None, metavar="FILE.html", help="also write ranks and features")
    parser.set_defaults(run=_adapt)


def _adapt(arguments: argparse.Namespace) -> None:
    from modulation.backbone import load_backbone
    from training.adaptation.pipeline import adapt
    from training.adaptation.settings import PRESETS, SOURCE, Transfer
    from training.continuation import read_start
    from training.description import describe

    output, report = arguments.output, arguments.report
    refuse_to_replace(output, arguments.source, arguments.target, arguments.init, arguments.backbone)
    if report:
        require_web_page(report)
        if report.resolve() == output.resolve():
            raise ModserveError(f"the report and the bundle are both {output}; give each a name of its own")
    if arguments.init and "epochs" in arguments:
        raise ModserveError("--epochs trains the source stream, which --init supplies; did you mean --steps?")

    given = recipe_options(arguments)
    names = {field.name for field in dataclasses.fields(Transfer)}
    options = {name: value for name, value in vars(arguments).items() if name in names}
    backbone = load_backbone(arguments.backbone)
    adapt(
        arguments.source,
        arguments.target,
        output,
        backbone,
        dataclasses.replace(SOURCE, **given),
        dataclasses.replace(PRESETS[arguments.preset], **options),
        arguments.device,
        init=arguments.init and read_start(arguments.init, backbone, given).bundle,
        report=report,
    )
    print(describe(output.read_bytes()))
