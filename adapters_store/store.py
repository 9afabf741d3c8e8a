"""The store, put together.

    async with open_store("./store", backbone, cache_bytes=1 << 30, forget=engine.forget) as store:
        grant = await store.keys.authenticate(token)
        tenant = await store.tenants.get(grant.tenant)
        tenant.require_active()
        domain = await store.domains.get(name, grant, pinned)
        version = domain.pick(pinned)
        retry_after = await store.limits.take(tenant, images)
        bundle = await store.domains.bundle(name, version)

Warm, none of these suspends or touches storage. Any call that does may raise StoreUnavailableError.
"""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from adapters_store.backends import open_objects
from adapters_store.bundles import BundleCache
from adapters_store.cleanup import Cleanup, Forgetting
from adapters_store.cluster import Cluster
from adapters_store.domain import Domain
from adapters_store.domains import Domains
from adapters_store.files import Files
from adapters_store.identity import identify
from adapters_store.journal import Journal
from adapters_store.keys import Keys, KeyState
from adapters_store.ledger import Ledger
from adapters_store.limits import RateLimits
from adapters_store.objects import Objects
from adapters_store.tasks import Tasks
from adapters_store.tenants import Tenant, Tenants
from modulation.backbone import Backbone


@dataclass(frozen=True)
class Store:
    domains: Domains
    keys: Keys
    tenants: Tenants
    bundles: BundleCache
    limits: RateLimits
    cleanup: Cleanup
    cluster: Cluster | None


@asynccontextmanager
async def open_store(
    location: str | Path | Objects,
    backbone: Backbone,
    *,
    cache_bytes: int,
    redis_url: str | None = None,
    forget: Callable[[Collection[str]], None] = lambda digests: None,
) -> AsyncIterator[Store]:
    """Open a folder or an s3://, gs:// or az:// URL, making the store if it is new. Reads no domain.

    `forget` is called on the loop with the digests of bundles that this or another replica has purged.
    """
    objects = open_objects(location) if isinstance(location, str | Path) else location
    async with AsyncExitStack() as stack:
        stack.callback(objects.close)
        await objects.tidy()
        identity = await identify(objects, backbone.id)
        tasks = Tasks()
        cluster = Cluster(redis_url, identity.id, tasks) if redis_url else None
        if cluster:
            stack.push_async_callback(cluster.close)
        stack.push_async_callback(tasks.close)

        def changed(kind: str, name: str) -> None:
            if cluster:
                cluster.announce(kind, name)

        def forget_everywhere(digests: Collection[str]) -> None:
            bundles.forget(digests)
            forget(digests)

        domain_ledger = Ledger(Journal(objects, "domains", Domain), tasks, changed, budget=64 << 20)
        key_ledger = Ledger(Journal(objects, "keys", KeyState), tasks, changed, budget=32 << 20)
        tenant_ledger = Ledger(
            Journal(objects, "tenants", Tenant), tasks, changed, budget=16 << 20, absence_lasts=True
        )
        bundles = BundleCache(Files(objects), tasks, backbone, cache_bytes)
        stack.callback(bundles.close)
        tenants = Tenants(tenant_ledger, Files(objects))
        keys = Keys(key_ledger, objects, tenants, identity.salt)
        forgetting = Forgetting(objects, forget_everywhere, changed)
        await forgetting.start()
        tasks.spawn(forgetting.follow())
        if cluster:
            hearers = {
                h.journal.kind: h.notice for h in (domain_ledger, key_ledger, tenant_ledger, forgetting)
            }
            tasks.spawn(cluster.listen(hearers))
        yield Store(
            Domains(domain_ledger, objects, tenants, bundles, tasks),
            keys,
            tenants,
            bundles,
            RateLimits(cluster),
            Cleanup(objects, domain_ledger, tenant_ledger, keys, forgetting),
            cluster,
        )
