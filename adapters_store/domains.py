"""Domains on storage: looking them up, listing them and changing them.

A method that takes `by` checks that key's role, tenant and patterns against the very record that it replaces.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from adapters_store.bundles import BundleCache
from adapters_store.domain import (
    MAX_VERSIONS,
    Action,
    Canary,
    Change,
    Domain,
    Event,
    Version,
    label_break,
    no_domain,
    now,
)
from adapters_store.errors import (
    ConflictError,
    DamagedError,
    ForbiddenError,
    StoreUnavailableError,
    UnknownOutcomeError,
    VersionGoneError,
)
from adapters_store.files import Files
from adapters_store.grant import Grant
from adapters_store.index import EVERYONE, Index
from adapters_store.ledger import Ledger
from adapters_store.names import BUILT_IN_DOMAIN, is_name, require_name
from adapters_store.objects import Objects
from adapters_store.tasks import Tasks, each
from adapters_store.tenants import Tenants
from modulation.bundle import Bundle
from modulation.errors import ModserveError
from modulation.manifest import PrecisionChoice

T = TypeVar("T")

UPLOAD_ATTEMPTS = 10
NAMES_A_STEP = 2000  # searched between two turns of the loop


class Upload(NamedTuple):
    domain: Domain
    version: Version
    created: bool  # False if these bytes were already live


class Page(NamedTuple):
    domains: list[Domain]
    next: str | None  # the `after` of the next page


class FencedError(ModserveError):
    """A clean-up may have taken this upload's file."""


class Domains:
    def __init__(
        self, ledger: Ledger[Domain], objects: Objects, tenants: Tenants, bundles: BundleCache, tasks: Tasks
    ) -> None:
        self._ledger = ledger
        self._objects = objects
        self._files = Files(objects)
        self._index = Index(self._files, tasks)
        self._tenants = tenants
        self._bundles = bundles
        self._tasks = tasks

    async def get(self, name: str, by: Grant, pinned: int | None = None) -> Domain:
        """For the request path: from memory when warm. Then `Domain.pick(pinned)` gives the version.

        A pinned version that this replica has not heard of makes it ask the store.
        """
        if not is_name(name):
            raise no_domain(name)
        domain = await self._ledger.get(name)
        if pinned is not None and pinned > (domain.last_version if domain else 0):
            domain = (await self._ledger.read(name)).state
        return _reached(name, domain, by)

    async def bundle(self, name: str, version: Version) -> Bundle:
        """From the cache or the store. Raises VersionGoneError if it was deleted since `get`."""
        return await self._unless_gone(name, version, self._bundles.get(version))

    async def download(self, name: str, number: int, by: Grant) -> tuple[Version, bytes]:
        by.require("manage")
        version = (await self.get(name, by, number)).version(number)
        return version, await self._unless_gone(name, version, self._files.verified(version))

    async def page(
        self, by: Grant, *, tenant: str | None = None, search: str = "", after: str = "", limit: int = 100
    ) -> Page:
        """The domains that a key reaches and whose names contain `search`, in order of name."""
        scope = _scope(by, tenant)
        names, search = await self._index.names(scope), search.lower()

        async def listed(name: str) -> Domain | None:
            with suppress(DamagedError):  # one bad record must not hide the other domains
                domain = await self._ledger.get(name)
                if domain and domain.versions and scope in (EVERYONE, domain.tenant):
                    return domain
            return None

        found: list[Domain] = []
        while len(found) <= limit and (start := bisect_right(names, after)) < len(names):
            step = names[start : start + NAMES_A_STEP]
            hits = [name for name in step if search in name and by.matches(name)]
            found += await each(listed, hits, limit + 1 - len(found))
            after = step[-1]
            await asyncio.sleep(0)
        return Page(found[:limit], found[limit - 1].name if len(found) > limit else None)

    async def all(self, by: Grant, tenant: str | None, most: int) -> list[Domain] | None:
        """The domains that a key reaches, unless the tenant has more than `most`."""
        if len(await self._index.names(_scope(by, tenant))) > most:
            return None
        return (await self.page(by, tenant=tenant, limit=most)).domains

    async def history(
        self, name: str, by: Grant, *, before: int | None = None, limit: int = 100
    ) -> list[Event]:
        """Changes since the domain was last created, newest first, with numbers below `before`."""
        by.require("manage")
        if not is_name(name):
            raise no_domain(name)
        last, state, _ = await self._ledger.read(name)
        born = _reached(name, state, by).born

        async def event(record: int) -> Event | None:
            past = await self._ledger.journal.read(name, record)
            if past is None or past.change is None:
                return None
            return Event(record - born + 1, past.change, past.live, past.canary, past.precision)

        first = last if before is None else min(last, born + before - 2)
        return await each(event, range(first, born - 1, -1), limit)

    async def upload(
        self,
        name: str,
        data: bytes,
        bundle: Bundle,
        by: Grant,
        *,
        tenant: str | None = None,
        activate: bool = True,
        force: bool = False,
    ) -> Upload:
        """Add a version, making the domain if need be. `bundle` is `await store.bundles.parse(data)`.

        Going live ends any canary. An admin who names no tenant adds to the domain whoever owns it.
        """
        self.require_uploadable(name, by, tenant)
        return await self._tasks.finish(self._upload(name, data, bundle, by, tenant, activate, force))

    def require_uploadable(self, name: str, by: Grant, tenant: str | None = None) -> None:
        """The refusals of `upload` that need neither the body nor the store."""
        by.require("manage")
        by.acting_for(tenant)
        require_name(name, "domain")
        if not by.matches(name):
            raise ForbiddenError(f"this key manages only domains that match {', '.join(by.domains)}")
        if name == BUILT_IN_DOMAIN:
            raise ConflictError(f"{name!r} is built in; choose another name")

    async def set_traffic(
        self, name: str, version: int | None, canary: Canary | None, by: Grant, *, force: bool = False
    ) -> Domain:
        return await self._change(name, by, "traffic", lambda d: d.with_traffic(version, canary), force=force)

    async def rollback(self, name: str, by: Grant, *, force: bool = False) -> Domain:
        """End the canary if there is one; otherwise go back one live version. Each call goes further back."""
        return await self._change(name, by, "rollback", Domain.rolled_back, force=force)

    async def set_precision(self, name: str, precision: PrecisionChoice, by: Grant) -> Domain:
        return await self._change(name, by, "precision", lambda d: replace(d, precision=precision))

    async def delete_version(self, name: str, number: int, by: Grant) -> None:
        """Remove a version that takes no traffic, and its file. A domain ends with its last version."""
        await self._tasks.finish(
            self._change(name, by, "delete-version", lambda d: d.without_version(number), number)
        )

    async def delete(self, name: str, by: Grant) -> None:
        await self._tasks.finish(self._change(name, by, "delete", lambda d: d.tombstone(d.tenant)))

    async def _change(
        self,
        name: str,
        by: Grant,
        action: Action,
        rule: Callable[[Domain], Domain],
        version: int | None = None,
        force: bool = False,
    ) -> Domain:
        by.require("manage")
        if not is_name(name):
            raise no_domain(name)
        dropped: list[Version] = []

        async def change(state: Domain | None, _: int) -> Domain:
            before = _reached(name, state, by)
            after = rule(before)
            dropped[:] = [v for number, v in before.versions.items() if number not in after.versions]
            if after == before:
                return before
            for old, new in zip(before.serving, after.serving, strict=True):
                if new and new != old and not force:
                    await self._require_labels_kept(before, after.versions[new])
            if action in ("traffic", "precision"):  # the others only undo, so they end by themselves
                await self._tenants.charge_record(before.tenant, by, after.record_bytes)
            if not after.versions:  # with its files gone, only this tells a purge where the history is
                await self._objects.blank(f"tenant-deleted/{before.tenant}/{name}")
            return replace(after, change=Change(action, version or after.live, by.id, force))

        domain = await self._ledger.update(name, change)
        with suppress(StoreUnavailableError):  # the change stands, and garbage collection finds the rest
            for gone in dropped:
                await self._files.remove(gone.location)
        return domain

    async def _upload(
        self,
        name: str,
        data: bytes,
        bundle: Bundle,
        by: Grant,
        tenant: str | None,
        activate: bool,
        force: bool,
    ) -> Upload:
        draft = Version.of(bundle, len(data), by.id)
        seen = (await self._ledger.read(name)).state or Domain(name)
        inherits = seen.versions and tenant is None and by.role == "admin"
        owner = await self._tenants.enlist(seen.tenant if inherits else by.acting_for(tenant), by)

        async def applied(before: Domain, record: int) -> Domain:
            if before.versions and before.tenant != owner.name:
                raise ConflictError(f"the name {name!r} belongs to another tenant; choose another")
            live = before.versions.get(before.live or 0)
            if live and live.digest == bundle.digest and await self._bundles.is_intact(live):
                return before  # over a damaged file, the same bytes make a version that cures it
            if len(before.versions) >= MAX_VERSIONS:
                raise ConflictError(f"{name!r} has {MAX_VERSIONS:,} versions, the limit; delete old ones")
            version = replace(draft, number=before.last_version + 1, at=now())
            if activate and not force:
                await self._require_labels_kept(before, version, bundle)
            after = before if before.versions else replace(before.tombstone(owner.name), born=record)
            after = after.with_version(version)
            after = after.with_traffic(version.number) if activate else after
            return replace(after, change=Change("upload", version.number, by.id, force))

        async def commit(state: Domain | None, record: int) -> Domain:
            state = state or Domain(name)
            if state.fence != seen.fence:
                raise FencedError
            return await applied(state, record)

        for _ in range(UPLOAD_ATTEMPTS):
            if await applied(seen, 0) is seen:  # a dry run, so that a refusal costs no write
                return Upload(seen, seen.version(seen.live or 0), False)
            await self._tenants.charge_record(owner.name, by, seen.record_bytes)
            draft = replace(draft, location=await self._tenants.add_file(owner, name, data))
            try:
                await self._tenants.confirm(owner)
                domain = await self._ledger.update(name, commit)
            except UnknownOutcomeError:
                raise  # the record may yet land, so its file stays
            except ModserveError as error:
                with suppress(StoreUnavailableError):
                    await self._files.remove(draft.location)
                if not isinstance(error, FencedError):
                    raise
                seen = (await self._ledger.read(name)).state or Domain(name)
                continue
            self._index.add(owner.name, name)
            if (newest := domain.versions.get(domain.last_version)) and newest.location == draft.location:
                return Upload(domain, newest, True)
            await self._files.remove(draft.location)  # the same bytes went live meanwhile
            return Upload(domain, domain.version(domain.live or 0), False)
        raise StoreUnavailableError(
            "garbage collection keeps interrupting this upload; try again when it ends"
        )

    async def _require_labels_kept(self, domain: Domain, new: Version, bundle: Bundle | None = None) -> None:
        if domain.live is None:
            return
        live, problem = domain.versions[domain.live], None
        if live.task != new.task:
            problem = f"is {new.task} in place of {live.task}"
        elif live.labels_digest != new.labels_digest:
            labels = bundle.manifest.labels if bundle else await self._bundles.labels(new)
            try:
                problem = label_break(await self._bundles.labels(live), labels)
            except DamagedError:
                problem = "has other labels, and the live bundle is too damaged to compare"
        if problem:
            raise ConflictError(
                f"against live version {live.number} of {domain.name!r}, this one {problem}; "
                "if callers are ready for that, send it again with force"
            )

    async def _unless_gone(self, name: str, version: Version, reading: Awaitable[T]) -> T:
        try:
            return await reading
        except DamagedError:
            domain = (await self._ledger.read(name)).state
            if domain and version.number in domain.versions:
                raise
            raise VersionGoneError(f"version {version.number} of {name!r} has just been deleted") from None


def _scope(by: Grant, tenant: str | None) -> str:
    return EVERYONE if tenant is None and by.role == "admin" else by.acting_for(tenant)


def _reached(name: str, domain: Domain | None, by: Grant) -> Domain:
    if domain and domain.versions and by.reaches(name, domain.tenant):
        return domain
    raise no_domain(name)
