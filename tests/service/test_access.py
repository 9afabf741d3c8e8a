import asyncio
import contextlib
import functools
import time
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import httpx
import pytest

from adapters_store.store import open_store
from service.app import route_table
from service.core import Core
from service.desk import Desk
from service.problems import Problem
from service.settings import Settings
from service.tallies import Tallies
from tests.server import bearer, eventually, png
from tests.service import calls
from tests.service.calls import begin, classify, status_on
from tests.service.stand_in import StandInEngine

PUBLIC = {
    *("/healthz", "/readyz", "/metrics", "/v2", "/v2/health/live", "/v2/health/ready"),
    *("/openapi.json", "/docs", "/", "/console/{name}"),
}
ABOUT_ITS_OWN_KEY = {"own_key", "repository_index"}
BODIES = {
    "set_traffic": {"version": 1},
    "set_precision": {"precision": "fp32"},
    "put_tenant": {},
    "set_quotas": {},
    "repository_index": {},
}


@functools.cache
def routes():
    """The application's own table, with what the OpenAPI document leaves out. A mount has no methods."""
    table = route_table(Mock(), Mock(), Mock()).routes
    return [(method, route.path, route.name) for route in table for method in route.methods]


def walk(server, key, bundle, domain, tenant, id):
    """Call every route that is not named as public, with a valid request."""
    bodies = BODIES | {"create_key": {"tenant": tenant}}
    with httpx.Client(
        base_url=server.url, headers=key and bearer(key), timeout=60, trust_env=False
    ) as client:
        for method, path, route in routes():
            if path not in PUBLIC:
                url = path.format(domain=domain, version=1, tenant=tenant, id=id)
                body = {"content": bundle if route == "upload" else png()}
                body = {"json": bodies[route]} if route in bodies else body
                yield route, client.request(method, url, params={"tenant": tenant}, **body)


def refusal(response, status):
    """In the form of the route's own protocol."""
    if response.headers["content-type"] == "application/json":
        assert response.status_code == status, response.text
        return response.json()["error"]
    return calls.refusal(response, status)


def test_public_routes_only_read_and_name_no_tenant_or_domain(plain, name, bundles):
    plain.push(name, bundles[0], tenant=name)
    assert classify(plain, name).status_code == 200
    assert {method for method, path, _ in routes() if path in PUBLIC} == {"GET", "HEAD"}
    for path in PUBLIC:
        response = httpx.get(plain.url + path.format(name="index.html"), timeout=60, trust_env=False)
        assert response.status_code == 200, path
        assert name not in response.text


def test_every_route_refuses_a_missing_unknown_revoked_or_expired_key(server, name, bundles):
    server.push(name, bundles[0], tenant=name)
    expiry = datetime.now(UTC) + timedelta(seconds=2)
    expired, revoked = (
        server.new_key(name, "admin", expires=expiry.isoformat()),
        server.new_key(name, "admin"),
    )
    assert classify(server, name, key=revoked).status_code == 200
    assert server.client.delete(f"/v1/admin/keys/{revoked.split('_')[1]}").status_code == 204
    time.sleep(max(0, expiry.timestamp() - time.time()))
    for cause, key in {
        "needs a key": None,
        "unknown": "guess",
        "revoked": revoked,
        "expired": expired,
    }.items():
        responses = dict(walk(server, key, bundles[0], name, name, "0" * 20))
        assert len(responses) == sum(path not in PUBLIC for _, path, _ in routes()) > 30
        for response in responses.values():
            assert cause in refusal(response, 401)
            assert response.headers["www-authenticate"] == "Bearer"


def test_every_route_refuses_another_tenants_key_as_if_nothing_were_there(server, name, bundles):
    server.push("acme-labs-1", bundles[0], tenant="acme-labs")
    theirs = server.new_key("acme-labs").split("_")[1]
    for role in ("classify", "manage"):
        key = server.new_key("acme", role, domains=["acme-*"])
        real = dict(walk(server, key, bundles[0], "acme-labs-1", "acme-labs", theirs))
        unreal = dict(walk(server, key, bundles[0], "acme-none-1", "acme-none", "0" * 20))
        for route in ABOUT_ITS_OWN_KEY:
            assert "labs" not in real.pop(route).raise_for_status().text
        for route, response in real.items():
            assert (status := response.status_code) in (403, 404), route
            assert refusal(response, status).replace("labs", "none") == refusal(unreal[route], status)
        assert server.client.get("/v1/domains", headers=bearer(key)).json()["domains"] == []
    assert classify(server, "acme-labs-1").status_code == 200


def test_every_domain_route_refuses_a_key_whose_patterns_leave_the_domain_out(plain, name, bundles):
    plain.push(name, bundles[0], tenant=name)
    key = plain.new_key(name, "manage", domains=["other-*"])
    of_a_domain = {route for _, path, route in routes() if "{domain}" in path}
    for route, response in walk(plain, key, bundles[0], name, name, "0" * 20):
        if route in of_a_domain:
            refusal(response, 403 if route == "upload" else 404)


def test_a_manage_key_runs_its_own_tenant_and_makes_no_wider_key(plain, name, bundles):
    own = bearer(plain.new_key(name, "manage", domains=["own-*"]))
    assert plain.client.post("/v1/admin/domains/own-1/versions", content=bundles[0], headers=own).is_success
    made = plain.client.post("/v1/admin/keys", json={}, headers=own).json()
    assert classify(plain, "own-1", key=made["key"]).status_code == 200
    for wider in ({"role": "admin"}, {"domains": ["*"]}, {"tenant": "default"}):
        refusal(plain.client.post("/v1/admin/keys", json=wider, headers=own), 403)
    assert "domain" in refusal(
        plain.client.post("/v1/admin/keys", json={"domain": ["own-1"]}, headers=own), 422
    )
    refusal(plain.client.get("/v1/admin/domains/imagenet/stats", headers=own), 403)
    listed = plain.client.get("/v1/admin/keys", headers=own)
    assert made["id"] in listed.text
    assert made["key"] not in listed.text
    assert "sha256" not in listed.text


@pytest.mark.parametrize("path", ["domains/any/classify", "admin/domains/any/versions", "admin/keys"])
def test_the_key_and_the_length_are_checked_before_the_body_is_sent(server, path):
    with begin(server, f"/v1/{path}", {"Content-Length": 1000}) as connection:
        assert status_on(connection) == 401
    with begin(server, f"/v1/{path}", bearer(server.admin_key) | {"Content-Length": 10**10}) as connection:
        assert status_on(connection) == 413


def test_patch_keeps_the_quotas_that_it_leaves_out_and_put_resets_them(plain, name):
    url, client = f"/v1/admin/tenants/{name}", plain.client
    client.patch(f"{url}/quotas", json={"keys": 7}).raise_for_status()
    patched = client.patch(f"{url}/quotas", json={"domains": 2}).json()["quotas"]
    replaced = client.put(url, json={"quotas": {"domains": 1}}).json()["quotas"]
    assert [(quotas["domains"], quotas["keys"]) for quotas in (patched, replaced)] == [(2, 7), (1, 10_000)]
    fields = client.get("/openapi.json").json()["components"]["schemas"]["QuotaChanges"]["properties"]
    assert {name for name, field in fields.items() if "default" not in field} == patched.keys()


def test_a_tenant_is_limited_suspended_and_purged(server, name, bundles):
    url, client, key = f"/v1/admin/tenants/{name}", server.client, server.new_key(name, "manage")
    data = bundles[6][:-2] + b"\2\0"
    server.push(name, data, tenant=name)
    changed = client.put(url, json={"quotas": {"images_per_second": 0.001, "domains": 1}}).json()
    assert changed["usage"] == {"domains": 1, "stored_bytes": len(data), "keys": 1, "history_bytes": 0}
    second = client.post(f"/v1/admin/domains/{name}-2/versions", content=bundles[0], headers=bearer(key))
    assert "quota" in refusal(second, 403)

    batch = client.post(f"/v1/domains/{name}/classify-batch", files=[("f", png())] * 3, headers=bearer(key))
    assert batch.status_code == 200
    assert "images a second" in refusal(limited := classify(server, name, key=key), 429)
    assert 2900 < int(limited.headers["retry-after"]) <= 3000

    client.put(url, json={"suspended": True})
    assert "suspended" in refusal(classify(server, name, key=key), 403)
    assert "suspended" in refusal(client.get("/v1/domains", headers=bearer(key)), 403)
    assert {"tenant": name, "suspended": True, "quotas": changed["quotas"]} in (
        client.get("/v1/admin/tenants").json()["tenants"]
    )

    page = client.get(f"{url}/history", params={"limit": 2}).json()
    older = client.get(f"{url}/history", params={"before": page["next"]}).json()
    events = [
        (event["action"], event["by"], event["suspended"]) for event in page["events"] + older["events"]
    ]
    assert events == [("suspend", "admin", True), ("quotas", "admin", False), ("create", "admin", False)]

    entries = server.metric("modserve_cache_entries", cache="bundles")
    assert client.delete(url).json() == {"tenant": name, "domains": 1, "keys": 1}
    assert server.metric("modserve_cache_entries", cache="bundles") == entries - 1
    assert name not in client.get("/metrics").text
    refusal(classify(server, name, key=key), 401)
    refusal(classify(server, name), 404)


def test_a_slow_body_carries_no_change_past_a_purge_and_leaves_nothing_cached(server, name, bundles):
    data, key = bundles[5][:-2] + b"\3\0", server.new_key(name, "manage")
    server.push(name, data, tenant=name)
    bodies = {
        "/v1/admin/keys": b"{}",
        f"/v1/admin/domains/{name}-2/versions": data[:-2] + b"\4\0",
        f"/v1/domains/{name}/classify": png(),
    }
    with contextlib.ExitStack() as stack:
        slow = [
            stack.enter_context(begin(server, path, bearer(key) | {"Content-Length": len(body)}, body[:-1]))
            for path, body in bodies.items()
        ]
        eventually(lambda: server.metric("modserve_requests_in_progress") == 3)
        slots = server.metric("modserve_cache_entries", cache="slots")
        assert server.client.delete(f"/v1/admin/tenants/{name}").status_code == 200
        for connection, body in zip(slow, bodies.values(), strict=True):
            connection.sendall(body[-1:])
        assert [*map(status_on, slow)] == [401, 401, 200]
    refusal(server.client.get(f"/v1/admin/tenants/{name}"), 404)
    assert server.metric("modserve_tenant_images_total", tenant=name) == 0
    eventually(lambda: server.metric("modserve_cache_entries", cache="slots") <= max(0, slots - 1))
    (event,) = eventually(lambda: [e for e in server.events("usage") if e.get("subject") == name])
    assert (event["route"], event["key_id"]) == ("purge_tenant", "admin")


def test_the_first_start_keeps_its_key_in_a_private_file_and_says_where(plain):
    file = plain.folder / "home" / "admin.key"
    assert file.stat().st_mode & 0o777 == 0o600
    assert str(file) in plain.ready["message"]
    assert plain.url.startswith("http://127.0.0.1:")


def test_imagenet_needs_no_key_on_loopback(server):
    response = httpx.post(
        f"{server.url}/v1/domains/imagenet/classify", content=png(), timeout=60, trust_env=False
    )
    assert len(response.json()["predictions"]) == 5
    refusal(classify(server, "imagenet", key="guess"), 401)


def test_imagenet_needs_a_key_on_any_other_address(backbone, tmp_path):
    async def admit():
        async with open_store(tmp_path, backbone, cache_bytes=1) as store:
            core = Core(Settings(), "0.0.0.0", "key", StandInEngine(backbone, None), store, Tallies())
            core.scheduler.close()
            await Desk(core, None).admit(0, None, "imagenet", None, 0, False)

    with pytest.raises(Problem, match="401"):
        asyncio.run(admit())


def test_metrics_name_tenants_only_to_an_admin_and_logs_hold_usage_but_no_key(server, name, bundles):
    key = server.new_key(name, "manage")
    server.push(name, bundles[0], tenant=name)
    headers = bearer(key) | {"X-Request-Id": name}
    response = server.client.post(
        f"/v1/domains/{name}/classify-batch", files=[("f", png())] * 2, headers=headers
    )
    assert response.headers["x-request-id"] == name
    assert server.metric("modserve_tenant_images_total", tenant=name) == 2
    for headers in ({}, bearer(key)):
        public = httpx.get(f"{server.url}/metrics", headers=headers, timeout=60, trust_env=False).text
        assert 'modserve_stage_seconds_count{stage="run"}' in public
        assert name not in public

    (event,) = eventually(lambda: [e for e in server.events("usage") if e["request_id"] == name])
    billed = {"tenant": name, "key_id": key.split("_")[1], "domain": name, "version": 1, "images": 2}
    assert billed.items() <= event.items()
    assert event["ms"] >= event["run_ms"] > 0
    log = (server.folder / "stdout").read_text() + server.stderr
    assert key not in log
    assert server.admin_key not in log


def test_a_tenant_reads_its_own_key_and_activity_and_nobody_elses(server, name, bundles):
    key, url = server.new_key(name, "manage"), "/v1/admin/activity"
    server.push(name, bundles[0], tenant=name)
    grant = {"id": key.split("_")[1], "tenant": name, "role": "manage", "domains": ["*"], "expires": None}
    assert server.client.get("/v1/key", headers=bearer(key)).json() == grant
    assert [classify(server, name, image, key).status_code for image in (png(), b"no image")] == [200, 400]
    assert classify(server, "imagenet").status_code == 200
    eventually(lambda: server.client.get(url, headers=bearer(key)).json()["requests"] == 2)
    own, everyone = server.client.get(url, headers=bearer(key)).json(), server.client.get(url).json()
    expected = {"tenant": name, "failed": 1, "refused": 0, "images": 1, "domains": 1, "caches": None}
    assert expected.items() <= own.items()
    assert sum(own["latency"]["counts"]) == own["resident_domains"] == 1
    assert everyone["requests"] > 2
    assert everyone["caches"].keys() == {"bundles", "slots"}


def test_a_strange_name_stays_text_in_the_log(plain):
    response = classify(plain, "a%0A%22%7B%FF%00", key=plain.admin_key)
    refusal(response, 404)
    id = response.json()["request_id"]
    (event,) = eventually(lambda: [e for e in plain.events("usage") if e["request_id"] == id])
    assert event["domain"] == 'a\n"{\ufffd\0'
