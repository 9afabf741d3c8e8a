"""`modserve tenants`."""

from __future__ import annotations

import math
import re
from argparse import SUPPRESS, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING

from modserve.commands import Commands
from modserve.commands.remote import Columns, add_command, add_group, confirm, report, tabulate

if TYPE_CHECKING:
    from adapters_store.schemas import TenantEvent, TenantSummary, TenantView
    from modserve.client import Client


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    # pydantic reads only as far as it understands, and would take 1,000 for 1.
    if not re.fullmatch(r"\d+(\.\d+)? ?[A-Za-z]*", text):
        raise ValueError(text)
    return int(TypeAdapter(ByteSize).validate_python(text))


QUOTAS: dict[str, tuple[Callable[[str], float], str]] = {  # how each is read, and an example
    "images_per_second": (float, "50"),
    "domains": (int, "100"),
    "stored_bytes": (_size, "2GB"),
    "keys": (int, "500"),
    "history_bytes": (_size, "2GB"),
}


def register(commands: Commands) -> None:
    group = add_group(commands, "tenants", "set a server's quotas, and suspend or purge its tenants")
    add_command(group, "list", _list, "list tenants")
    add_command(group, "show", _show, "show a tenant's quotas and use", "tenant")
    add_command(group, "history", _history, "show who limited, suspended or purged it, and when", "tenant")
    quotas = add_command(group, "set", _set, "make a tenant, or change some of its quotas", "tenant")
    for quota, (kind, example) in QUOTAS.items():
        quotas.add_argument(
            f"--{quota.replace('_', '-')}",
            type=partial(_quota, kind, example),
            default=SUPPRESS,
            metavar="N",
            help=f"such as {example}, or none",
        )
    add_command(group, "suspend", _suspend, "refuse all of a tenant's keys", "tenant")
    add_command(group, "resume", _resume, "end a suspension", "tenant")
    purge = add_command(group, "purge", _purge, "erase a tenant's keys, bundles and history", "tenant")
    purge.add_argument("-y", "--yes", action="store_true", help="do not ask")


def _quota(kind: Callable[[str], float], example: str, text: str) -> float | None:
    if text.lower() == "none":
        return None
    with suppress(ValueError):
        if 0 <= (value := kind(text)) < math.inf:
            return value
    raise ArgumentTypeError(f"{text!r} is no quota; write one such as {example}, or none")


def _list(client: Client, arguments: Namespace) -> None:
    tabulate(arguments, client.tenants(), {"TENANT": attrgetter("tenant"), **_terms()})


def _history(client: Client, arguments: Namespace) -> None:
    columns: Columns = {"WHEN": attrgetter("at"), "BY": attrgetter("by"), "CHANGE": attrgetter("action")}
    tabulate(arguments, client.tenant_history(arguments.tenant), {**columns, **_terms()})


def _show(client: Client, arguments: Namespace) -> None:
    _describe(arguments, client.tenant(arguments.tenant))


def _set(client: Client, arguments: Namespace) -> None:
    changes = {quota: getattr(arguments, quota) for quota in QUOTAS if quota in arguments}
    _describe(arguments, client.set_quotas(arguments.tenant, **changes))


def _suspend(client: Client, arguments: Namespace) -> None:
    _describe(arguments, client.suspend(arguments.tenant))


def _resume(client: Client, arguments: Namespace) -> None:
    _describe(arguments, client.resume(arguments.tenant))


def _purge(client: Client, arguments: Namespace) -> None:
    confirm(arguments, f"erases the keys, bundles and history of {arguments.tenant}")
    purged = client.purge(arguments.tenant)
    report(arguments, purged, f"purged {purged.tenant}: {purged.domains:,} domains and {purged.keys:,} keys")


def _describe(arguments: Namespace, tenant: TenantView) -> None:
    used = {quota: f"{amount:,} of " for quota, amount in tenant.usage}
    lines = (f"{q.replace('_', ' '):19}{used.get(q, '')}{_limit(q, tenant)}" for q in QUOTAS)
    report(arguments, tenant, f"{'tenant':19}{tenant.tenant} ({_state(tenant)})", *lines)


def _terms() -> Columns:
    return {"STATE": _state, **{quota.upper().replace("_", " "): partial(_limit, quota) for quota in QUOTAS}}


def _state(tenant: TenantSummary | TenantEvent) -> str:
    return "suspended" if tenant.suspended else "active"


def _limit(quota: str, tenant: TenantSummary | TenantEvent) -> str:
    limit = getattr(tenant.quotas, quota)
    return "unlimited" if limit is None else f"{limit:,}".removesuffix(".0")
