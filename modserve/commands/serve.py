"""`modserve serve`."""

import argparse
import dataclasses
import os

from modserve.commands import Commands
from modserve.home import admin_key_path, home
from service.settings import Settings, StartError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "serve",
        help="run the server",
        epilog="Every option can also be set as MODSERVE_<OPTION>, such as MODSERVE_CACHE_MB.",
    )
    for option in dataclasses.fields(Settings):
        text = option.metadata["help"]
        parser.add_argument(
            f"--{option.name.replace('_', '-')}",
            type=type(option.default),
            metavar=option.metadata["metavar"],
            help=text if "default:" in text or not option.default else f"{text} (default: {option.default})",
        )
    parser.set_defaults(run=_serve)


def read_settings(arguments: argparse.Namespace) -> Settings:
    """An option wins over its variable, and an empty variable counts as unset."""
    values = {}
    for option in dataclasses.fields(Settings):
        variable = f"MODSERVE_{option.name.upper()}"
        kind: type = type(option.default)
        if (given := getattr(arguments, option.name)) is not None:
            values[option.name] = given
        elif text := os.environ.get(variable, "").strip():
            try:
                values[option.name] = kind(text)
            except ValueError:
                raise StartError(f"{variable} is {text!r}; use a {'whole ' * (kind is int)}number") from None
    values["store"] = values.get("store") or str(home() / "store")
    return Settings(**values)


def _serve(arguments: argparse.Namespace) -> None:
    settings = read_settings(arguments)
    from service.server import serve

    serve(settings, admin_key_path())
