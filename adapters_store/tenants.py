"""Tenants: their quotas, their use, and whether they are suspended."""

import asyncio
import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from adapters_store.domain import now
from adapters_store.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError, QuotaError
from adapters_store.files import File, Files
from adapters_store.grant import Grant
from adapters_store.ledger import Ledger
from adapters_store.names import is_name, require_name, shown
from adapters_store.tasks import Locks, each
from modulation.cache import Cache

TenantAction = Literal["create", "quotas", "suspend", "resume", "purge"]

QUOTA_RACES = 4
DEFAULT_KEYS = 10_000
DEFAULT_HISTORY_BYTES = 1 << 30
RECORD_BYTES = 4096  # the least that a record counts for: a block of a disk
LEASE_BYTES = 1 << 20  # the most history taken at once, so that few changes cost a second write
MAX_LEASES = 50_000


@dataclass(frozen=True, slots=True)
class Quotas:
    """None means no limit."""

    images_per_second: float | None = None
    domains: int | None = None
    stored_bytes: int | None = None
    # These two bound what stays on record for good. They stop no admin.
    keys: int | None = DEFAULT_KEYS
    history_bytes: int | None = DEFAULT_HISTORY_BYTES


@dataclass(frozen=True, slots=True)
class Usage:
    domains: int
    stored_bytes: int


@dataclass(frozen=True, slots=True)
class TenantChange:
    action: TenantAction
    by: str  # a key's id
    at: datetime = field(default_factory=now)


@dataclass(frozen=True, slots=True)
class Tenant:
    """`unused` is a name that has had no key, domain or quota since it was last purged."""

    name: str
    state: Literal["unused", "active", "suspended", "purging"] = "unused"
    quotas: Quotas = Quotas()
    purges: int = 0
    history_bytes: int = 0  # leased to replicas so far
    change: TenantChange | None = None  # None in a record that only counts

    @property
    def suspended(self) -> bool:
        return self.state in ("suspended", "purging")

    def require_active(self) -> None:
        if self.suspended:
            raise ForbiddenError(f"the tenant {self.name!r} is suspended; ask the service's operator")


class Tenants:
    def __init__(self, ledger: Ledger[Tenant], files: Files) -> None:
        self._ledger = ledger
        self._files = files
        self._uploading = Locks()
        self._charging = Locks()
        # Bytes left and bytes used on this replica, by name and purges.
        self._leases: Cache[tuple[str, int], tuple[int, int]] = Cache(MAX_LEASES)

    async def get(self, name: str) -> Tenant:
        """For the request path: from memory when warm. `name` comes from a grant or a domain."""
        return await self._ledger.get(name) or Tenant(name)

    async def show(self, name: str, by: Grant) -> tuple[Tenant, Usage]:
        """A tenant and its use, read afresh. A `manage` key sees only its own."""
        if not _sees(by, name) or (tenant := await self._read(name)).state == "unused":
            raise _no_tenant(name)
        return tenant, _usage(await self._files.of(name))

    async def history(
        self, name: str, by: Grant, *, before: int | None = None, limit: int = 100
    ) -> list[tuple[int, TenantChange, Tenant]]:
        """Changes with their numbers and the state that each left, newest first, back to the last purge."""
        if not _sees(by, name) or not (last := (await self._ledger.read(name)).number):
            raise _no_tenant(name)

        async def event(number: int) -> tuple[int, TenantChange, Tenant] | None:
            past = await self._ledger.journal.read(name, number)
            return (number, past.change, past) if past and past.change else None

        return await each(event, range(last if before is None else min(last, before - 1), 0, -1), limit)

    async def page(self, by: Grant, *, after: str = "", limit: int = 100) -> list[Tenant]:
        """Tenants by name. A full page may have a successor."""
        by.require("admin")

        async def in_use(name: str) -> Tenant | None:
            tenant = await self.get(name)
            return None if tenant.state == "unused" else tenant

        return await each(
            in_use, [name for name in await self._ledger.journal.names() if name > after], limit
        )

    async def put(
        self, name: str, by: Grant, *, quotas: Mapping[str, Any] | None = None, suspended: bool | None = None
    ) -> Tenant:
        """Make or change a tenant; what is not given stays as it is. A lower quota removes nothing."""
        by.require("admin")
        require_name(name, "tenant")
        given = quotas or {}
        if (rate := given.get("images_per_second")) is not None and not 0 < rate < math.inf:
            raise InvalidError("images_per_second must be above 0; to stop a tenant, suspend it")
        if any(quota and quota < 0 for quota in given.values()):
            raise InvalidError("a quota cannot be negative; null means no limit")

        async def change(tenant: Tenant | None, _: int) -> Tenant:
            tenant = tenant or Tenant(name)
            if tenant.state == "purging":
                raise ConflictError(f"the purge of {name!r} has not finished; purge it again")
            stopped = tenant.suspended if suspended is None else suspended
            after = replace(
                tenant, state="suspended" if stopped else "active", quotas=replace(tenant.quotas, **given)
            )
            return (
                tenant
                if after == tenant
                else replace(after, change=TenantChange(_action(tenant, after), by.id))
            )

        return await self._ledger.update(name, change)

    async def enlist(self, name: str, by: Grant) -> Tenant:
        """Before something is made for a tenant. Afterwards `confirm` it, so that no purge can miss it."""

        async def change(tenant: Tenant | None, _: int) -> Tenant:
            tenant = tenant or Tenant(name)
            tenant.require_active()
            if tenant.state != "unused":
                return tenant
            return replace(tenant, state="active", change=TenantChange("create", by.id))

        return await self._ledger.update(name, change)

    async def confirm(self, enlisted: Tenant) -> None:
        if (await self._read(enlisted.name)).purges != enlisted.purges:
            raise ForbiddenError(f"the tenant {enlisted.name!r} was purged meanwhile")

    async def charge_record(self, name: str, by: Grant, nbytes: int = 0) -> None:
        """Before a tenant's own key adds a record, which no clean-up but a purge will remove."""
        if by.role == "admin":
            return
        cost = max(nbytes, RECORD_BYTES)
        async with self._charging[name]:
            tenant = await self.get(name)
            left, used = self._leases.get(key := (name, tenant.purges)) or (0, 0)
            leased = 0

            async def lease(state: Tenant | None, _: int) -> Tenant:
                nonlocal leased
                state = state or Tenant(name)
                if state.purges != tenant.purges:
                    raise ForbiddenError(f"the tenant {name!r} was purged meanwhile")
                quota = state.quotas.history_bytes
                if quota is not None and state.history_bytes - left + cost > quota:
                    raise QuotaError(
                        f"the history of the tenant {name!r} has reached its quota of {quota:,} bytes; "
                        "ask for a higher quota"
                    )
                if left >= cost:
                    return state
                # A restart loses what is left, so a replica takes no more ahead than it has used.
                share = LEASE_BYTES if quota is None else (quota - state.history_bytes) // 64
                leased = max(cost - left, min(used, share, LEASE_BYTES))
                return replace(state, history_bytes=state.history_bytes + leased, change=None)

            await self._ledger.update(name, lease)
            self._leases.put(key, (left + leased - cost, used + cost), 1)

    async def add_file(self, tenant: Tenant, domain: str, data: bytes) -> str:
        """Store a bundle within the tenant's quotas, and return its path."""
        if tenant.quotas.domains is None and tenant.quotas.stored_bytes is None:
            return await self._files.add(tenant.name, domain, data)
        async with self._uploading[tenant.name]:
            for attempt in range(QUOTA_RACES):
                await asyncio.sleep(random.uniform(0, 0.1 * attempt))
                if refusal := _excess(tenant, await self._files.of(tenant.name), domain, len(data)):
                    raise refusal
                path = await self._files.add(tenant.name, domain, data)
                # Of replicas that race for the last room, each writes and then looks, so no two can pass.
                others = [file for file in await self._files.of(tenant.name) if file.path != path]
                if not (refusal := _excess(tenant, others, domain, len(data))):
                    return path
                await self._files.remove(path)
        raise QuotaError(f"other uploads are taking the last of the quota of {tenant.name!r}; try again")

    async def _read(self, name: str) -> Tenant:
        return (await self._ledger.read(name)).state or Tenant(name)


def _sees(by: Grant, name: str) -> bool:
    by.require("manage")
    return is_name(name) and (by.role == "admin" or by.tenant == name)


def _no_tenant(name: str) -> NotFoundError:
    return NotFoundError(f"there is no tenant {shown(name)}; give it a key or quotas to make it")


def _action(before: Tenant, after: Tenant) -> TenantAction:
    if before.state == "unused":
        return "create"
    if before.suspended == after.suspended:
        return "quotas"
    return "suspend" if after.suspended else "resume"


def _usage(files: list[File]) -> Usage:
    return Usage(len({file.domain for file in files}), sum(file.nbytes for file in files))


def _excess(tenant: Tenant, files: list[File], domain: str, nbytes: int) -> QuotaError | None:
    usage, quotas = _usage(files), tenant.quotas
    if (
        quotas.domains is not None
        and usage.domains >= quotas.domains
        and all(f.domain != domain for f in files)
    ):
        return QuotaError(
            f"the tenant {tenant.name!r} has {usage.domains:,} domains, and its quota is {quotas.domains:,}; "
            "delete one, or ask for a higher quota"
        )
    if quotas.stored_bytes is not None and usage.stored_bytes + nbytes > quotas.stored_bytes:
        return QuotaError(
            f"the tenant {tenant.name!r} would store {usage.stored_bytes + nbytes:,} bytes, and its quota is "
            f"{quotas.stored_bytes:,}; delete old versions, or ask for a higher quota"
        )
    return None
