"""`modserve push` and `modserve domains`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from modserve.commands import Commands
from modserve.commands.ranges import number
from modserve.commands.remote import (
    Columns,
    add_command,
    add_group,
    confirm,
    report,
    tabulate,
    version_number,
)
from modulation.errors import ModserveError
from modulation.precisions import PRECISION_CHOICES

if TYPE_CHECKING:
    from adapters_store.schemas import DomainSummary, Event, VersionStats
    from modserve.client import Client


def register(commands: Commands) -> None:
    push = add_command(commands, "push", _push, "upload a bundle as a domain's next version", "domain")
    push.add_argument("bundle", type=Path, metavar="BUNDLE")
    push.add_argument("--stage", action="store_true", help="send it no traffic yet")
    push.add_argument("--tenant", help="the owner of a new domain, for admins")

    group = add_group(commands, "domains", "list a server's domains, and manage their versions")
    listing = add_command(group, "list", _list, "list domains")
    listing.add_argument("--search", metavar="TEXT", help="only those whose names contain this")
    listing.add_argument("--tenant", help="only this tenant's")
    add_command(group, "show", _show, "show a domain's traffic, labels and versions", "domain")
    add_command(group, "history", _history, "show who changed what, and when", "domain")
    add_command(group, "stats", _stats, "show each version's errors and labels on one replica", "domain")
    traffic = add_command(group, "traffic", _traffic, "send all traffic to a version", "domain")
    canary = add_command(group, "canary", _canary, "send a share of the traffic to a version", "domain")
    rollback = add_command(
        group, "rollback", _rollback, "end the canary, or else go back a version", "domain"
    )
    precision = add_command(group, "precision", _precision, "pin a domain's precision", "domain")
    precision.add_argument("precision", choices=PRECISION_CHOICES)
    download = add_command(group, "download", _download, "save a version's bundle", "domain")
    download.add_argument(
        "version", type=version_number, nargs="?", metavar="VERSION", help="default: the live one"
    )
    download.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: DOMAIN-VERSION.safetensors"
    )
    delete = add_command(group, "delete", _delete, "delete a domain, or one of its versions", "domain")
    delete.add_argument("--version", type=version_number, metavar="N", help="only this version")
    delete.add_argument("-y", "--yes", action="store_true", help="do not ask")
    add_command(group, "gc", _collect, "remove stored bundles that no version refers to")

    for parser in (traffic, canary):
        parser.add_argument("version", type=version_number, metavar="VERSION")
    canary.add_argument("percent", type=_percent, metavar="PERCENT")
    for parser in (push, traffic, canary, rollback):
        parser.add_argument("--force", action="store_true", help="even if labels are removed or reordered")


def _percent(text: str) -> float:
    return number(0, 100)(text.removesuffix("%"))


def _push(client: Client, arguments: Namespace) -> None:
    made = client.push(
        arguments.domain,
        arguments.bundle,
        activate=not arguments.stage,
        force=arguments.force,
        tenant=arguments.tenant,
    )
    state = "already live" if not made.created else "live" if made.live else "staged"
    report(arguments, made, f"{made.domain}: version {made.version} is {state} ({made.digest[:12]})")


def _list(client: Client, arguments: Namespace) -> None:
    columns: Columns = {
        "DOMAIN": attrgetter("domain"),
        "TENANT": attrgetter("tenant"),
        "TRAFFIC": _traffic_text,
        "PRECISION": attrgetter("precision"),
    }
    tabulate(arguments, client.domains(search=arguments.search, tenant=arguments.tenant), columns)


def _show(client: Client, arguments: Namespace) -> None:
    domain = client.domain(arguments.domain)
    labels = domain.labels or ["unknown: the bundle is damaged"]
    more = f" and {len(labels) - 20:,} more (--json has all)" if len(labels) > 20 else ""
    report(
        arguments,
        domain,
        f"domain     {domain.domain}",
        f"tenant     {domain.tenant or '-'}",
        f"traffic    {_traffic_text(domain)}",
        f"precision  {domain.precision}",
        f"labels     {', '.join(labels[:20])}{more}",
        "",
    )
    if not arguments.json:
        columns: Columns = {
            "VERSION": attrgetter("version"),
            "DIGEST": lambda version: version.digest[:12],
            "BYTES": lambda version: f"{version.bytes:,}",
            "CLASSES": attrgetter("classes"),
            "INPUT": lambda version: (
                f"{version.preprocessing.width}x{version.preprocessing.height} {version.preprocessing.fit}"
            ),
            "CREATED": attrgetter("created_at"),
            "BY": attrgetter("created_by"),
            "TASK": attrgetter("task"),
            "ACCURACY": lambda version: None if version.accuracy is None else f"{version.accuracy:.1%}",
        }
        tabulate(arguments, domain.versions, columns)


def _history(client: Client, arguments: Namespace) -> None:
    columns: Columns = {
        "WHEN": attrgetter("at"),
        "BY": attrgetter("by"),
        "CHANGE": lambda event: event.action + " (forced)" * event.forced,
        "VERSION": attrgetter("version"),
        "TRAFFIC": _traffic_text,
        "PRECISION": attrgetter("precision"),
    }
    tabulate(arguments, client.history(arguments.domain), columns)


def _stats(client: Client, arguments: Namespace) -> None:
    def commonest(version: VersionStats) -> str:
        return ", ".join(f"{label} {count:,}" for label, count in Counter(version.labels).most_common(3))

    fields = ("version", "requests", "failed_requests", "images", "failed_images", "uncertain")
    columns: Columns = {
        **{field.upper().replace("_", " "): attrgetter(field) for field in fields},
        "LABELS": commonest,
    }
    tabulate(arguments, client.stats(arguments.domain), columns)


def _traffic(client: Client, arguments: Namespace) -> None:
    _changed(arguments, client.set_traffic(arguments.domain, arguments.version, force=arguments.force))


def _canary(client: Client, arguments: Namespace) -> None:
    domain = client.canary(arguments.domain, arguments.version, arguments.percent, force=arguments.force)
    _changed(arguments, domain)


def _rollback(client: Client, arguments: Namespace) -> None:
    _changed(arguments, client.rollback(arguments.domain, force=arguments.force))


def _precision(client: Client, arguments: Namespace) -> None:
    _changed(arguments, client.set_precision(arguments.domain, arguments.precision))


def _download(client: Client, arguments: Namespace) -> None:
    domain = arguments.domain
    if not (version := arguments.version or client.domain(domain).traffic.version):
        raise ModserveError(f"{domain} has no live version; name the one to download")
    data = client.download(domain, version)
    path = arguments.output or Path(f"{domain}-{version}.safetensors")
    if not arguments.output and path.exists() and path.read_bytes() != data:
        raise ModserveError(f"{path} holds something else; choose the file to write with -o")
    path.write_bytes(data)
    report(arguments, {"path": str(path), "bytes": len(data)}, f"{path}: {len(data):,} bytes")


def _delete(client: Client, arguments: Namespace) -> None:
    domain, version = arguments.domain, arguments.version
    what = f"{domain} and all its versions" if version is None else f"version {version} of {domain}"
    confirm(arguments, f"deletes {what}")
    if version is None:
        client.delete_domain(domain)
    else:
        client.delete_version(domain, version)
    report(arguments, {"domain": domain, "version": version}, f"deleted {what}")


def _collect(client: Client, arguments: Namespace) -> None:
    collected = client.collect_garbage()
    report(arguments, collected, f"removed {collected.files:,} unused bundles, {collected.bytes:,} bytes")


def _changed(arguments: Namespace, domain: DomainSummary) -> None:
    report(arguments, domain, f"{domain.domain}: {_traffic_text(domain)}; precision {domain.precision}")


def _traffic_text(item: DomainSummary | Event) -> str:
    version, canary = item.traffic.version, item.traffic.canary
    if version is None:
        return "staged only"
    return f"version {version}" + (f", {canary.percent:g}% to version {canary.version}" if canary else "")
