"""What the commands that call a server share: their options, their connection and their output."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeAlias

from modserve.commands import Commands
from modserve.home import DEFAULT_URL
from modulation.errors import ModserveError
from modulation.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel

    from modserve.client import Client

Action: TypeAlias = "Callable[[Client, argparse.Namespace], int | None]"
Columns: TypeAlias = Mapping[str, Callable[[Any], object]]  # by heading


def add_group(commands: Commands, name: str, help: str) -> Commands:
    parser = commands.add_parser(name, help=help, description=help)
    return parser.add_subparsers(metavar="COMMAND", required=True)


def add_command(
    commands: Commands, name: str, action: Action, help: str, *names: str
) -> argparse.ArgumentParser:
    """A command whose first arguments are `names`."""
    parser = commands.add_parser(name, help=help, description=help)
    for positional in names:
        parser.add_argument(positional, metavar=positional.upper())
    shared = parser.add_argument_group("server and output")
    shared.add_argument("--url", help=f"default: MODSERVE_URL, or else {DEFAULT_URL}")
    shared.add_argument(
        "--key", help="default: MODSERVE_KEY, or else the admin key of a server on this machine"
    )
    shared.add_argument("--json", action="store_true", help="print JSON, one line an item")

    def run(arguments: argparse.Namespace) -> int | None:
        from modserve.client import Client, ServerError

        try:
            with Client(arguments.url, arguments.key) as client:
                return action(client, arguments)
        except ServerError as error:  # the server knows the option by its name in the query
            raise ModserveError(re.sub("with force$", "with --force", str(error))) from error

    parser.set_defaults(run=run)
    return parser


def version_number(text: str) -> int:
    """The console writes v2 for version 2."""
    if not (match := re.fullmatch(r"[vV]?0*([1-9][0-9]{0,8})", text.strip())):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no version; give a number from `modserve domains show`"
        )
    return int(match[1])


def confirm(arguments: argparse.Namespace, what: str) -> None:
    if arguments.yes:
        return
    if sys.stdin.isatty():
        print(f"This {printable(what)} for good. Go on? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise ModserveError(f"nothing was changed: this {printable(what)} for good, so confirm it or pass --yes")


def report(arguments: argparse.Namespace, answer: "BaseModel | dict[str, Any]", *lines: str) -> None:
    document = answer if isinstance(answer, dict) else answer.model_dump(mode="json")
    print(json.dumps(document) if arguments.json else "\n".join(map(printable, lines)))


def tabulate(arguments: argparse.Namespace, items: Iterable["BaseModel"], columns: Columns) -> None:
    if arguments.json:
        for item in items:
            report(arguments, item)
        return
    values = ([value(item) for value in columns.values()] for item in items)
    rows = [[*columns], *([*map(_cell, row)] for row in values)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    return "-" if value in (None, "") else printable(value)
