"""`modserve keys`."""

from __future__ import annotations

import re
import sys
from argparse import ArgumentTypeError, Namespace
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import TYPE_CHECKING

from adapters_store.names import require_name
from modserve.commands import Commands
from modserve.commands.remote import Columns, add_command, add_group, report, tabulate
from modulation.text import printable

if TYPE_CHECKING:
    from adapters_store.schemas import KeyView
    from modserve.client import Client


def register(commands: Commands) -> None:
    group = add_group(commands, "keys", "make, list and revoke a server's keys")
    create = add_command(group, "create", _create, "make a key, and print it this once")
    create.add_argument("--tenant", help="default: that of the key in use")
    create.add_argument(
        "--role",
        choices=["classify", "manage", "admin"],
        default="classify",
        help="default: classify; manage also changes the tenant's domains; admin reaches every tenant",
    )
    create.add_argument(
        "--domains", nargs="+", action="extend", metavar="PATTERN", help="only these, such as 'acme-*'"
    )
    create.add_argument("--expires", type=_expiry, metavar="WHEN", help="12h, 30d, or a date or time (UTC)")
    create.add_argument("--note", default="", help="what it is for")
    listing = add_command(group, "list", _list, "list keys, without their secrets")
    listing.add_argument("--tenant", help="only this tenant's")
    add_command(group, "revoke", _revoke, "revoke a key, given its id or the key itself", "id")


def _expiry(text: str) -> datetime:
    if span := re.fullmatch(r"(\d{1,5})([hd])", text):
        hours = int(span[1]) * (24 if span[2] == "d" else 1)
        return datetime.now(UTC).replace(microsecond=0) + timedelta(hours=hours)
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(
            f"{text!r} is not like 12h, 30d, 2030-01-31 or 2030-01-31T18:00+01:00"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _create(client: Client, arguments: Namespace) -> None:
    if arguments.tenant is not None:
        require_name(arguments.tenant, "tenant")
    fields = {field: getattr(arguments, field) for field in ("tenant", "role", "domains", "expires", "note")}
    made = client.create_key(**fields)
    # Only the key goes to standard output, so that KEY=$(modserve keys create) works.
    about = f"key {made.id}: {made.role} on {' '.join(made.domains)} of the tenant {made.tenant}"
    print(printable(f"{about}. It is shown only now."), file=sys.stderr)
    report(arguments, made, made.key)


def _list(client: Client, arguments: Namespace) -> None:
    columns: Columns = {
        "ID": attrgetter("id"),
        "TENANT": attrgetter("tenant"),
        "ROLE": attrgetter("role"),
        "DOMAINS": lambda key: " ".join(key.domains),
        "STATE": _state,
        "EXPIRES": attrgetter("expires"),
        "NOTE": attrgetter("note"),
    }
    tabulate(arguments, client.keys(tenant=arguments.tenant), columns)


def _revoke(client: Client, arguments: Namespace) -> None:
    id = client.revoke_key(arguments.id)
    report(arguments, {"id": id}, f"revoked key {id}")


def _state(key: KeyView) -> str:
    if key.revoked_at:
        return "revoked"
    return "expired" if key.expires and key.expires <= datetime.now(UTC) else "valid"
