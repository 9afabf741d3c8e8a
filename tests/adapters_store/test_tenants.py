import time

import pytest

from adapters_store.domains import Upload
from adapters_store.errors import ForbiddenError, InvalidError, NotFoundError, QuotaError
from adapters_store.grant import ADMIN
from adapters_store.tenants import DEFAULT_HISTORY_BYTES, RECORD_BYTES, Usage
from tests.adapters_store.parts import ACME, RIVAL, bundle_files, eventually, outcomes, small_bundle

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("limit", ["domains", "stored_bytes"])
async def test_concurrent_uploads_never_pass_a_quota(replica, push, backbone, root, limit, replicas):
    stores, size = [await replica() for _ in range(replicas)], len(small_bundle(backbone, 0))
    await stores[0].tenants.put("acme", ADMIN, quotas={limit: 4 if limit == "domains" else 4 * size})
    results = await outcomes(*(push(stores[n % replicas], n, f"d{n}") for n in range(12)))
    assert {type(result) for result in results} == {Upload, QuotaError}
    stored = sum(isinstance(result, Upload) for result in results)
    assert stored == len(bundle_files(root)) <= 4
    assert stored == 4 or replicas > 1
    assert (await stores[0].tenants.show("acme", ACME))[1] == Usage(stored, stored * size)


async def test_a_full_tenant_still_updates_its_domains_and_a_delete_makes_room(store, push):
    await store.tenants.put("acme", ADMIN, quotas={"domains": 1})
    await push(store, 1)
    await push(store, 2)
    with pytest.raises(QuotaError, match="has 1 domains, and its quota is 1"):
        await push(store, name="cars", by=ADMIN, tenant="acme")
    await store.domains.delete("pets", ACME)
    assert (await push(store, name="cars")).created


async def test_a_suspended_tenant_makes_nothing_and_keeps_its_quotas(store, push):
    await store.tenants.put("acme", ADMIN, quotas={"domains": 5})
    await store.tenants.put("acme", ADMIN, suspended=True)
    refusals = await outcomes(push(store), store.keys.create(ACME, role="classify"))
    assert [type(refusal) for refusal in refusals] == [ForbiddenError] * 2
    assert (await store.tenants.put("acme", ADMIN, quotas={"domains": 6})).suspended
    assert (await store.tenants.put("acme", ADMIN, suspended=False)).quotas.domains == 6
    assert (await push(store)).created


async def test_only_an_admin_changes_or_sees_other_tenants(store, push):
    await push(store)
    await store.keys.create(RIVAL, role="classify")
    assert [tenant.name for tenant in await store.tenants.page(ADMIN)] == ["acme", "rival"]
    refusals = await outcomes(
        store.tenants.show("acme", RIVAL),
        store.tenants.put("acme", ACME, quotas={"keys": None}),
        store.tenants.page(ACME),
        store.cleanup.purge("acme", ACME),
        store.cleanup.collect_garbage(ACME),
    )
    assert [type(refusal) for refusal in refusals] == [NotFoundError] + [ForbiddenError] * 4


@pytest.mark.parametrize(
    "quotas", [*({"images_per_second": rate} for rate in (0, float("nan"), float("inf"))), {"domains": -1}]
)
async def test_a_senseless_quota_is_refused(store, quotas):
    with pytest.raises(InvalidError):
        await store.tenants.put("acme", ADMIN, quotas=quotas)


async def test_a_tenant_makes_no_more_keys_than_its_quota_but_an_admin_can(store):
    await store.tenants.put("acme", ADMIN, quotas={"keys": 3})
    results = await outcomes(*(store.keys.create(ACME, role="classify") for _ in range(6)))
    assert [type(result) for result in results].count(QuotaError) == 3
    await store.keys.revoke((await store.keys.page(ACME))[0].grant.id, ACME)
    with pytest.raises(QuotaError, match="3 keys, revoked"):
        await store.keys.create(ACME, role="classify")
    await store.keys.create(ADMIN, role="manage", tenant="acme")
    assert await store.keys.count("acme") == 4


async def test_history_stops_at_its_quota_on_all_replicas_but_undoing_never_does(replica, push):
    first, second = await replica(), await replica()
    await first.tenants.put("acme", ADMIN, quotas={"history_bytes": 5 * RECORD_BYTES})
    await push(first, 1)
    await push(second, 2)
    key, _ = await first.keys.create(ACME, role="classify")
    await second.domains.set_precision("pets", "fp32", ACME)
    await first.domains.set_traffic("pets", 1, None, ACME)
    refusals = await outcomes(
        push(first, 3),
        second.domains.set_traffic("pets", 2, None, ACME),
        second.domains.set_precision("pets", "auto", ACME),
        first.keys.create(ACME, role="classify"),
    )
    assert [type(refusal) for refusal in refusals] == [QuotaError] * 4
    await first.keys.revoke(key.grant.id, ACME)
    assert (await first.domains.rollback("pets", ACME)).live == 2
    await first.domains.delete_version("pets", 1, ACME)
    assert (await push(first, 3, by=ADMIN)).created
    await first.tenants.put("acme", ADMIN, quotas={"history_bytes": DEFAULT_HISTORY_BYTES})
    assert (await push(second, 4)).created


async def test_counting_history_takes_few_writes_for_many_changes(store, objects):
    for _ in range(100):
        await store.tenants.charge_record("acme", ACME)
    assert objects.calls["create", "tenants"] == 8


async def test_restarts_cost_a_tenant_less_history_than_its_changes_do(replica):
    changes = 0
    for between_restarts in (1, 1, 1, 3, 9):
        store = await replica()
        for _ in range(between_restarts):
            await store.tenants.charge_record("acme", ACME)
        changes += between_restarts
        assert changes <= (await store.tenants.get("acme")).history_bytes / RECORD_BYTES < 2 * changes


async def test_each_change_of_a_tenant_records_who_and_when_and_a_purge_leaves_only_itself(store, push):
    async def history(by=ADMIN, **options):
        return [
            (change.action, change.by) for _, change, _ in await store.tenants.history("acme", by, **options)
        ]

    await push(store)
    for change in (
        {"quotas": {"domains": 5}},
        {"suspended": True},
        {"suspended": True},
        {"suspended": False},
    ):
        await store.tenants.put("acme", ADMIN, **change)
    changes = [("resume", "admin"), ("suspend", "admin"), ("quotas", "admin"), ("create", ACME.id)]
    assert await history(ACME) == changes
    number, change, state = (await store.tenants.history("acme", ADMIN))[1]
    assert (state.suspended, state.quotas.domains) == (True, 5)
    assert abs(change.at.timestamp() - time.time()) < 600
    assert await history(before=number, limit=1) == changes[2:3]
    with pytest.raises(NotFoundError):
        await history(RIVAL)
    await store.cleanup.purge("acme", ADMIN)
    assert await history() == [("purge", "admin")]


async def test_every_replica_hears_which_tenant_was_purged(store, replica, push, monkeypatch):
    monkeypatch.setattr("adapters_store.cleanup.WATCH_SECONDS", 0.01)
    await push(store)
    (await replica()).cleanup.on_purge((heard := []).append)
    await store.cleanup.purge("acme", ADMIN)
    await eventually(lambda: heard == ["acme"])
