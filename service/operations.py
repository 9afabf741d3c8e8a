"""The core's side of the routes that describe and manage. The store itself checks each key's reach."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from adapters_store import schemas
from adapters_store.domain import Canary, Domain, Version
from adapters_store.errors import ConflictError, DamagedError, VersionGoneError
from adapters_store.grant import Grant
from adapters_store.keys import Key
from adapters_store.names import BUILT_IN_DOMAIN
from adapters_store.tasks import Locks
from adapters_store.tenants import Tenant
from modulation.allocator import release_freed_memory
from modulation.bundle import Bundle, read_bundle
from modulation.errors import BadBundleError, DeviceLostError, ModserveError
from modulation.manifest import PrecisionChoice
from service.core import Core
from service.overview import Overview


class Operations:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._store = core.store
        self._domains = core.store.domains
        # Uploads are checked on one thread, which tenants take in turns, so they never starve inference.
        self._checker = ThreadPoolExecutor(1, "upload-check")
        self._turns = Locks()
        self._overview = Overview(core)

    async def list_domains(
        self, by: Grant, tenant: str | None, search: str, after: str, limit: int
    ) -> schemas.DomainPage:
        found, last = await self._domains.page(by, tenant=tenant, search=search, after=after, limit=limit)
        name, built_in = BUILT_IN_DOMAIN, self._core.built_in_domain
        if built_in and tenant is None and by.matches(name) and search.lower() in name and after < name:
            found = sorted([*found, built_in], key=lambda domain: domain.name)
            if len(found) > limit:
                found, last = found[:limit], found[limit - 1].name
        return schemas.DomainPage(domains=[self._summary(domain) for domain in found], next=last)

    async def bytes_to_describe(self, by: Grant, name: str) -> int:
        """The labels lie in the bundle, which may have to be read."""
        version = _described(await self._core.domain(name, by))
        return 0 if self._core.resident(version) else version.nbytes

    async def describe(self, by: Grant, name: str) -> schemas.DomainView:
        domain = await self._core.domain(name, by)
        summary, labels = self._summary(domain), None
        with contextlib.suppress(DamagedError, VersionGoneError):
            bundle = await self._core.bundle(name, _described(domain))
            labels = list(bundle.manifest.labels)
        versions = [
            schemas.VersionView(
                version=v.number,
                digest=v.digest,
                bytes=v.nbytes,
                classes=v.classes,
                task=v.task,
                method=v.method,
                accuracy=v.accuracy,
                preprocessing=v.preprocessing,
                created_at=v.at,
                created_by=v.by,
            )
            for v in domain.versions.values()
        ]
        previous = domain.earlier[-1] if domain.earlier else None
        return schemas.DomainView(**dict(summary), labels=labels, versions=versions, previous=previous)

    async def require_uploadable(self, by: Grant, name: str, tenant: str | None) -> None:
        self._domains.require_uploadable(name, by, tenant)

    async def upload(
        self,
        by: Grant,
        token: str | None,
        name: str,
        data: bytes,
        tenant: str | None,
        activate: bool,
        force: bool,
    ) -> tuple[schemas.Uploaded, bool]:
        """Also whether a version was made."""
        async with self._turns[by.acting_for(tenant)]:
            bundle = await asyncio.get_running_loop().run_in_executor(self._checker, self._check, data)
        try:
            await self._core.require_still_valid(token)
            domain, version, created = await self._domains.upload(
                name, data, bundle, by, tenant=tenant, activate=activate, force=force
            )
        except ModserveError:
            if bundle.digest not in self._store.bundles:
                self._core.free_slots(bundle.digest)  # no record has it, so no purge would find it
            raise
        if live := domain.live == version.number:
            self._store.bundles.put(bundle)
        return schemas.Uploaded(
            domain=name, version=version.number, digest=version.digest, live=live
        ), created

    async def stored_bytes(self, by: Grant, name: str, number: int) -> int:
        return (await self._domains.get(_stored(name), by, number)).version(number).nbytes

    async def download(self, by: Grant, name: str, number: int) -> bytes:
        return (await self._domains.download(_stored(name), number, by))[1]

    async def delete_version(self, by: Grant, name: str, number: int) -> None:
        await self._domains.delete_version(_stored(name), number, by)

    async def delete_domain(self, by: Grant, name: str) -> None:
        await self._domains.delete(_stored(name), by)

    async def set_traffic(
        self, by: Grant, name: str, traffic: schemas.NewTraffic, force: bool
    ) -> schemas.DomainSummary:
        canary = Canary(traffic.canary.version, traffic.canary.percent) if traffic.canary else None
        return self._summary(
            await self._domains.set_traffic(_stored(name), traffic.version, canary, by, force=force)
        )

    async def rollback(self, by: Grant, name: str, force: bool) -> schemas.DomainSummary:
        return self._summary(await self._domains.rollback(_stored(name), by, force=force))

    async def set_precision(self, by: Grant, name: str, precision: PrecisionChoice) -> schemas.DomainSummary:
        return self._summary(await self._domains.set_precision(_stored(name), precision, by))

    async def history(self, by: Grant, name: str, before: int | None, limit: int) -> schemas.History:
        found = await self._domains.history(_stored(name), by, before=before, limit=limit + 1)
        events = [
            schemas.Event(
                number=event.number,
                **asdict(event.change),
                traffic=_traffic(event.live, event.canary),
                precision=event.precision,
            )
            for event in found[:limit]
        ]
        return schemas.History(events=events, next=events[-1].number if len(found) > limit else None)

    async def stats(self, by: Grant, name: str) -> schemas.Stats:
        if name == BUILT_IN_DOMAIN:
            by.require("admin")  # it mixes every tenant's answers
        versions, read = (await self._core.domain(name, by)).versions, self._core.tallies.read
        return schemas.Stats(
            versions=[schemas.VersionStats(version=n, **asdict(read(name, v))) for n, v in versions.items()]
        )

    async def activity(self, by: Grant, tenant: str | None) -> schemas.Activity:
        return await self._overview.activity(by, tenant)

    async def create_key(self, by: Grant, wanted: schemas.NewKey) -> schemas.MadeKey:
        key, token = await self._store.keys.create(
            by,
            role=wanted.role,
            tenant=wanted.tenant,
            domains=wanted.domains or (),
            expires=wanted.expires,
            note=wanted.note,
        )
        return schemas.MadeKey(**dict(_key_view(key)), key=token)

    async def list_keys(self, by: Grant, tenant: str | None, after: str, limit: int) -> schemas.KeyPage:
        found = await self._store.keys.page(by, tenant=tenant, after=after, limit=limit + 1)
        keys = [_key_view(key) for key in found[:limit]]
        return schemas.KeyPage(keys=keys, next=keys[-1].id if len(found) > limit else None)

    async def revoke_key(self, by: Grant, id: str) -> None:
        await self._store.keys.revoke(id, by)

    async def list_tenants(self, by: Grant, after: str, limit: int) -> schemas.TenantPage:
        found = await self._store.tenants.page(by, after=after, limit=limit + 1)
        tenants = [_tenant_summary(tenant) for tenant in found[:limit]]
        return schemas.TenantPage(tenants=tenants, next=tenants[-1].tenant if len(found) > limit else None)

    async def show_tenant(self, by: Grant, name: str) -> schemas.TenantView:
        tenant, usage = await self._store.tenants.show(name, by)
        keys = await self._store.keys.count(name)
        used = schemas.Usage(**asdict(usage), keys=keys, history_bytes=tenant.history_bytes)
        return schemas.TenantView(**dict(_tenant_summary(tenant)), usage=used)

    async def tenant_history(
        self, by: Grant, name: str, before: int | None, limit: int
    ) -> schemas.TenantHistory:
        found = await self._store.tenants.history(name, by, before=before, limit=limit + 1)
        events = [
            schemas.TenantEvent(
                number=number, **asdict(change), suspended=tenant.suspended, quotas=_quotas(tenant)
            )
            for number, change, tenant in found[:limit]
        ]
        return schemas.TenantHistory(events=events, next=events[-1].number if len(found) > limit else None)

    async def put_tenant(self, by: Grant, name: str, change: schemas.TenantChange) -> schemas.TenantView:
        quotas = change.quotas.model_dump() if change.quotas else None
        await self._store.tenants.put(name, by, quotas=quotas, suspended=change.suspended)
        return await self.show_tenant(by, name)

    async def set_quotas(self, by: Grant, name: str, changes: schemas.QuotaChanges) -> schemas.TenantView:
        await self._store.tenants.put(name, by, quotas=changes.model_dump(exclude_unset=True))
        return await self.show_tenant(by, name)

    async def purge_tenant(self, by: Grant, name: str) -> schemas.Purged:
        purged = await self._store.cleanup.purge(name, by)
        return schemas.Purged(tenant=name, domains=purged.domains, keys=purged.keys)

    async def collect_garbage(self, by: Grant) -> schemas.Collected:
        collected = await self._store.cleanup.collect_garbage(by)
        return schemas.Collected(files=collected.files, bytes=collected.nbytes)

    def _check(self, data: bytes) -> Bundle:
        engine = self._core.engine
        bundle = read_bundle(data, engine.backbone)
        try:
            engine.check(bundle)
        except BadBundleError:
            engine.forget([bundle.digest])
            raise
        except DeviceLostError as error:
            self._core.scheduler.lost = error
            raise
        finally:
            release_freed_memory()  # the trial's filters leave holes among the blocks that outlive them
        return bundle

    def _summary(self, domain: Domain) -> schemas.DomainSummary:
        return schemas.DomainSummary(
            domain=domain.name,
            tenant=domain.tenant or None,
            traffic=_traffic(domain.live, domain.canary),
            precision=domain.precision,
            resident=domain.live is not None and self._core.resident(domain.versions[domain.live]),
        )


def _described(domain: Domain) -> Version:
    return domain.version(domain.live or max(domain.versions))


def _stored(name: str) -> str:
    if name == BUILT_IN_DOMAIN:
        raise ConflictError(f"{name!r} is built in, and has no stored versions to manage")
    return name


def _traffic(live: int | None, canary: Canary | None) -> schemas.Traffic:
    return schemas.Traffic(version=live, canary=schemas.Canary.model_validate(canary) if canary else None)


def _key_view(key: Key) -> schemas.KeyView:
    return schemas.KeyView(
        **asdict(key.grant),
        note=key.note,
        created_at=key.created_at,
        created_by=key.created_by,
        revoked_at=key.revoked_at,
        revoked_by=key.revoked_by,
    )


def _tenant_summary(tenant: Tenant) -> schemas.TenantSummary:
    return schemas.TenantSummary(tenant=tenant.name, suspended=tenant.suspended, quotas=_quotas(tenant))


def _quotas(tenant: Tenant) -> schemas.Quotas:
    return schemas.Quotas.model_construct(**asdict(tenant.quotas))
