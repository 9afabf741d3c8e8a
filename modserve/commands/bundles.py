"""`modserve eval`, `predict` and `inspect`: use a bundle with no server, on the serving engine."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from modserve.commands import Commands
from modserve.commands.outputs import require_web_page
from modserve.commands.predictions import (
    add_prediction_options,
    prediction_files,
    print_predictions,
    shown_labels,
)
from modulation.errors import BadBundleError, ModserveError
from modulation.precisions import PRECISION_CHOICES
from modulation.text import printable

if TYPE_CHECKING:
    from modulation.bundle import Bundle
    from modulation.engines.base import Engine


def register(commands: Commands) -> None:
    evaluate = commands.add_parser("eval", help="measure a bundle's accuracy on labelled images")
    predict = commands.add_parser("predict", help="classify files and folders with a bundle")
    inspect = commands.add_parser("inspect", help="describe a bundle")
    for parser, run in ((evaluate, _evaluate), (predict, _predict), (inspect, _inspect)):
        parser.add_argument("bundle", type=Path, metavar="BUNDLE")
        parser.add_argument("--json", action="store_true", help="write JSON" + " Lines" * (parser is predict))
        parser.set_defaults(run=run)
    for parser in (evaluate, predict):
        parser.add_argument(
            "--backbone", metavar="NAME|FILE", help="(default: the one that the bundle names)"
        )
        parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
        parser.add_argument(
            "--precision",
            choices=PRECISION_CHOICES,
            default="auto",
            help="(default: auto, as the server chooses)",
        )
    add = evaluate.add_argument
    add("data", type=Path, metavar="DATA", help="as for train; of train, val and test, the last is used")
    add("--report", type=Path, metavar="FILE.html", help="also write a page of figures, charts and mistakes")
    add("--against", type=Path, metavar="OLD", help="compare with another bundle, class by class")
    add("--against-backbone", metavar="NAME|FILE", help="OLD's, if it is another (default: the one it names)")
    add_prediction_options(predict)


def _evaluate(arguments: argparse.Namespace) -> None:
    from training.evaluation import evaluate, evaluate_samples
    from training.files import require_writable
    from training.reports.terminal import comparison_lines, evaluation_lines

    if arguments.against_backbone and not arguments.against:
        raise ModserveError("--against-backbone is that of an older bundle; name the bundle with --against")
    if report := arguments.report:
        require_web_page(report)
        require_writable(report)
    engine, bundle = _open(arguments)
    old = _open_old(arguments, engine) if arguments.against else None

    result, comparison = evaluate(engine, bundle, arguments.data), None
    if old:
        from training.comparison import compare

        readable = [outcome.sample for outcome in result.outcomes]
        try:
            comparison = compare(evaluate_samples(*old, result.folder, readable, "the old bundle"), result)
        except BadBundleError as error:
            raise ModserveError(f"--against {arguments.against}: {error}") from error
    if arguments.json:
        print(json.dumps(result.summary() | ({"against": comparison.summary()} if comparison else {})))
    else:
        for line in (*evaluation_lines(result), *(comparison_lines(comparison) if comparison else ())):
            print(printable(line))
    if report:
        from training.reports.evaluation import write_report

        write_report(report, arguments.bundle, result, engine.backbone, comparison)


def _predict(arguments: argparse.Namespace) -> int:
    from training.inference import classify_files

    files = prediction_files(arguments)
    engine, bundle = _open(arguments)
    precision, top_k = engine.precision(bundle.manifest), shown_labels(arguments, len(bundle.manifest.labels))
    answers = classify_files(engine, bundle, precision, files, top_k)
    return print_predictions(arguments, files, answers, precision, top_k, bundle.manifest.task)


def _inspect(arguments: argparse.Namespace) -> None:
    from modulation.files import read_bundle_file
    from training.description import describe, summarise

    data = read_bundle_file(arguments.bundle)
    print(json.dumps(summarise(data)) if arguments.json else describe(data))


def _open(arguments: argparse.Namespace) -> tuple["Engine", "Bundle"]:
    from modulation.inference import open_bundle
    from training.console import note

    engine, bundle = open_bundle(arguments.bundle, arguments.backbone, arguments.device, arguments.precision)
    if arguments.precision not in ("auto", precision := engine.precision(bundle.manifest)):
        note(f"the bundle has no {arguments.precision} scales, so it runs in {precision}")
    return engine, bundle


def _open_old(arguments: argparse.Namespace, engine: "Engine") -> tuple["Engine", "Bundle"]:
    """On the same engine, if it has the same backbone."""
    from modulation.bundle import read_bundle, read_manifest
    from modulation.files import read_bundle_file
    from modulation.inference import open_bundle

    try:
        data = read_bundle_file(arguments.against)
        if read_manifest(data).backbone.digest != engine.backbone.id.digest:
            backbone = arguments.against_backbone
            return open_bundle(arguments.against, backbone, arguments.device, arguments.precision)
        engine.check(bundle := read_bundle(data, engine.backbone))
    except ModserveError as error:
        cause = str(error).replace("--backbone", "--against-backbone")
        raise ModserveError(f"--against {arguments.against}: {cause}") from error
    return engine, bundle
