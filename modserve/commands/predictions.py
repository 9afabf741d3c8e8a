"""What `predict` and `classify` share: the images that they take, and the rows that they write."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from modserve.commands.ranges import whole
from modulation.errors import ModserveError

if TYPE_CHECKING:
    from modulation.answers import Answer
    from modulation.manifest import Precision, Task
    from training.sources import File

_PATHS = "an image, or a folder, zip or CSV of them"


def add_prediction_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="PATH", help=_PATHS)
    parser.add_argument(
        "--top-k",
        type=whole(1, 25_000),
        metavar="N",
        help="labels for each image (default: 1, or 5 with --json; a multi-label answer is always whole)",
    )


def prediction_files(arguments: argparse.Namespace) -> list["File"]:
    from training.sources import named_files

    if not (files := named_files(arguments.paths)):
        raise ModserveError(f"there are no images in {', '.join(map(str, arguments.paths))}; give {_PATHS}")
    if not any(file.exists() for file in files):
        raise ModserveError(f"{files[0]} does not exist; give the path of {_PATHS}")
    return files


def shown_labels(arguments: argparse.Namespace, classes: int) -> int:
    return min(arguments.top_k or (5 if arguments.json else 1), classes)


def print_predictions(
    arguments: argparse.Namespace,
    files: Sequence["File"],
    answers: Iterable["Answer | str"],
    precision: "Precision",
    top_k: int,
    task: "Task",
) -> int:
    """Write each file's answer, or the reason why it has none, as it comes. Returns the exit status."""
    from training.console import note, progress
    from training.predictions import write_csv, write_json_lines

    failures = 0

    def results() -> Iterator[tuple["File", "Answer | str"]]:
        nonlocal failures
        # On a terminal the rows themselves show progress, and a bar would garble them.
        shown = answers if sys.stdout.isatty() else progress(answers, "classifying", len(files))
        for file, answer in zip(files, shown, strict=True):
            if isinstance(answer, str):
                failures += 1
                note(f"{file}: {answer}")
            yield file, answer

    if arguments.json:
        write_json_lines(results(), precision, task, sys.stdout)
    else:
        write_csv(results(), top_k, task, sys.stdout)
    return int(failures > 0)
