"""`modserve classify`: what `predict` does, on a server."""

from __future__ import annotations

from argparse import Namespace
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import TYPE_CHECKING

from modserve.commands import Commands
from modserve.commands.predictions import (
    add_prediction_options,
    prediction_files,
    print_predictions,
    shown_labels,
)
from modserve.commands.ranges import whole
from modserve.commands.remote import add_command, version_number

if TYPE_CHECKING:
    from modserve.client import Client


def register(commands: Commands) -> None:
    parser = add_command(commands, "classify", _classify, "classify files and folders on a server", "domain")
    add_prediction_options(parser)
    parser.add_argument(
        "--version", type=version_number, metavar="N", help="(default: as the domain's traffic says)"
    )
    parser.add_argument(
        "--concurrency", type=whole(1, 64), default=4, metavar="N", help="requests at once (default: 4)"
    )


def _classify(client: Client, arguments: Namespace) -> int:
    from modserve.answers import Classification, Failure
    from modulation.answers import Answer
    from training.files import read_file

    files = prediction_files(arguments)
    versions = {version.version: version for version in client.domain(arguments.domain).versions}
    results = client.classify_each(
        arguments.domain,
        (SimpleNamespace(read=partial(read_file, file)) for file in files),
        top_k=shown_labels(arguments, max(version.classes for version in versions.values())),
        version=arguments.version,
        concurrency=arguments.concurrency,
    )
    # The columns depend on the version, which only the first answer tells.
    ahead: list[Classification | Failure] = []
    for result in results:
        ahead.append(result)
        if isinstance(result, Classification):
            break
    first = ahead[-1] if isinstance(ahead[-1], Classification) else None
    if first and first.version not in versions:  # it was pushed a moment ago
        versions = {version.version: version for version in client.domain(arguments.domain).versions}
    version = versions.get((first.version if first else arguments.version) or 0, versions[max(versions)])
    answers = (
        result.error if isinstance(result, Failure) else Answer([*result.predictions], result.uncertain)
        for result in chain(ahead, results)
    )
    top_k, precision = shown_labels(arguments, version.classes), first.precision if first else "fp32"
    return print_predictions(arguments, files, answers, precision, top_k, version.task)
