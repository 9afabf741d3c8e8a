"""The `modserve` command. A command imports torch and its like only when it runs, so help is instant."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NoReturn

from modserve.commands import (
    adapt,
    backbone,
    bundles,
    classify,
    convert,
    domains,
    keys,
    pretrain,
    serve,
    tenants,
    train,
)
from modulation.errors import BadBundleError, ModserveError
from modulation.text import printable

_CURES = {
    errno.EISDIR: "a file is wanted, so check the path and the order of the arguments",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "check the permissions"),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "free some space, or write elsewhere"),
}


class _Parser(argparse.ArgumentParser):
    """Names a mistake in one line, as every other failure is named. Its commands' parsers are its like."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.set_defaults(parser=self)  # the innermost command's wins

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"modserve: {printable(message)}; see `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(
        prog="modserve", description="Thousands of custom image classifiers on one frozen backbone."
    )
    parser.add_argument("--version", action="version", version=version("modserve"))
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (
        serve,
        train,
        pretrain,
        adapt,
        bundles,
        classify,
        convert,
        domains,
        keys,
        tenants,
        backbone,
    ):
        module.register(commands)
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        arguments.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return arguments.run(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ModserveError, OSError) as error:
        print(f"modserve: {printable(_explained(error, arguments))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _explained(error: ModserveError | OSError, arguments: argparse.Namespace) -> str:
    if isinstance(error, BadBundleError) and "bundle" in arguments:
        return f"{arguments.bundle}: {error}"
    if isinstance(error, OSError) and error.errno and (error.filename or error.errno in _CURES):
        cure = _CURES.get(error.errno, "check the path")
        return f"cannot use {error.filename or 'a file'}: {error.strerror}; {cure}"
    return str(error)
