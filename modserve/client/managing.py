"""The calls that describe and manage domains, keys and tenants."""

import functools
import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, TypedDict, Unpack

from pydantic import BaseModel

from adapters_store import schemas
from adapters_store.grant import Role
from modserve.client.session import Session
from modserve.client.steps import Blocking, Emit, Plan, Stream, call, stream
from modulation.files import read_bundle_file
from modulation.manifest import PrecisionChoice

PAGE = 1000

DOMAINS = "/v1/domains"
DOMAIN = "/v1/admin/domains/{}"
VERSION = DOMAIN + "/versions/{}"
KEYS = "/v1/admin/keys"
TENANTS = "/v1/admin/tenants"
TENANT = TENANTS + "/{}"


class Pushed(schemas.Uploaded):
    created: bool = True
    """False if these bytes were already live."""


class QuotaChanges(TypedDict, total=False):
    images_per_second: float | None
    domains: int | None
    stored_bytes: int | None
    keys: int | None
    history_bytes: int | None


class Managing(Session):
    @stream
    def domains(
        self, *, search: str | None = None, tenant: str | None = None
    ) -> Stream[schemas.DomainSummary]:
        """Those that this key may use, by name."""
        return self._pages(schemas.DomainPage, "domains", DOMAINS, search=search, tenant=tenant)

    @call
    def domain(self, domain: str) -> Plan[schemas.DomainView]:
        """Its labels, versions and traffic."""
        return self._call(schemas.DomainView, "GET", DOMAINS + "/{}", domain)

    @call
    def push(
        self,
        domain: str,
        bundle: str | os.PathLike[str] | bytes,
        *,
        activate: bool = True,
        force: bool = False,
        tenant: str | None = None,
    ) -> Plan[Pushed]:
        """Add a bundle as the next version. `force` lets it go live with labels removed or reordered."""
        if not isinstance(bundle, bytes):
            bundle = yield Blocking(functools.partial(read_bundle_file, Path(bundle)))
        query = {"activate": activate, "force": force, "tenant": tenant}
        request = self._request("POST", DOMAIN + "/versions", domain, query=query, content=bundle)
        response = yield from self._send(request, changes=True)
        return self._parsed(Pushed, response).model_copy(update={"created": response.status_code == 201})

    @call
    def download(self, domain: str, version: int) -> Plan[bytes]:
        """A version's bundle, as it was pushed."""
        return (yield from self._send(self._request("GET", VERSION, domain, version), changes=False)).content

    @call
    def set_traffic(self, domain: str, version: int, *, force: bool = False) -> Plan[schemas.DomainSummary]:
        """Send all traffic to a version, which ends any canary."""
        return self._change("PUT", "/traffic", domain, json={"version": version}, query={"force": force})

    @call
    def canary(
        self, domain: str, version: int, percent: float, *, force: bool = False
    ) -> Plan[schemas.DomainSummary]:
        """Send a share of the traffic to a version, and the rest to the one that is live."""
        traffic = {"canary": {"version": version, "percent": percent}}
        return self._change("PUT", "/traffic", domain, json=traffic, query={"force": force})

    @call
    def rollback(self, domain: str, *, force: bool = False) -> Plan[schemas.DomainSummary]:
        """End the canary, or else go back to the version that was live before."""
        return self._change("POST", "/rollback", domain, query={"force": force})

    @call
    def set_precision(self, domain: str, precision: PrecisionChoice) -> Plan[schemas.DomainSummary]:
        """`auto` removes the pin."""
        return self._change("PUT", "/precision", domain, json={"precision": precision})

    @stream
    def history(self, domain: str) -> Stream[schemas.Event]:
        """Who changed what, newest first."""
        return self._pages(schemas.History, "events", DOMAIN + "/history", domain, cursor="before")

    @call
    def stats(self, domain: str) -> Plan[list[schemas.VersionStats]]:
        """Each version's requests, errors and labels, on the replica that answers."""
        return (yield from self._call(schemas.Stats, "GET", DOMAIN + "/stats", domain)).versions

    @call
    def delete_version(self, domain: str, version: int) -> Plan[None]:
        """One that takes no traffic."""
        return self._delete(VERSION, domain, version)

    @call
    def delete_domain(self, domain: str) -> Plan[None]:
        """With all its versions, for good."""
        return self._delete(DOMAIN, domain)

    @call
    def collect_garbage(self) -> Plan[schemas.Collected]:
        """Remove stored bundles that no version refers to."""
        return self._call(schemas.Collected, "POST", "/v1/admin/gc")

    @call
    def own_key(self) -> Plan[schemas.GrantView]:
        """What this client's key allows."""
        return self._call(schemas.GrantView, "GET", "/v1/key")

    @call
    def create_key(
        self,
        *,
        tenant: str | None = None,
        role: Role = "classify",
        domains: Sequence[str] | None = None,
        expires: datetime | None = None,
        note: str = "",
    ) -> Plan[schemas.MadeKey]:
        """The answer's `key` is shown only this once. `domains` are patterns, and `expires` needs a zone."""
        wanted = {"tenant": tenant, "role": role, "domains": domains, "note": note}
        return self._call(
            schemas.MadeKey, "POST", KEYS, json=wanted | {"expires": expires and expires.isoformat()}
        )

    @stream
    def keys(self, *, tenant: str | None = None) -> Stream[schemas.KeyView]:
        """Revoked ones too, and none with its secret."""
        return self._pages(schemas.KeyPage, "keys", KEYS, tenant=tenant)

    @call
    def revoke_key(self, id: str) -> Plan[str]:
        """Takes a key's id, or the key itself. Returns the id."""
        id = id.removeprefix("msk_").partition("_")[0]  # a key's secret must not go into a path
        yield from self._delete(KEYS + "/{}", id)
        return id

    @stream
    def tenants(self) -> Stream[schemas.TenantSummary]:
        return self._pages(schemas.TenantPage, "tenants", TENANTS)

    @call
    def tenant(self, tenant: str) -> Plan[schemas.TenantView]:
        """Its quotas and use."""
        return self._call(schemas.TenantView, "GET", TENANT, tenant)

    @stream
    def tenant_history(self, tenant: str) -> Stream[schemas.TenantEvent]:
        """Who made, limited, suspended, resumed or purged it, newest first."""
        return self._pages(schemas.TenantHistory, "events", TENANT + "/history", tenant, cursor="before")

    @call
    def set_quotas(self, tenant: str, **changes: Unpack[QuotaChanges]) -> Plan[schemas.TenantView]:
        """Make a tenant, or change the quotas that are given. None means no limit."""
        return self._call(schemas.TenantView, "PATCH", TENANT + "/quotas", tenant, json=changes)

    @call
    def suspend(self, tenant: str) -> Plan[schemas.TenantView]:
        """Refuse all of its keys."""
        return self._set_suspended(tenant, True)

    @call
    def resume(self, tenant: str) -> Plan[schemas.TenantView]:
        return self._set_suspended(tenant, False)

    @call
    def purge(self, tenant: str) -> Plan[schemas.Purged]:
        """Erase its keys, bundles and history, for good."""
        return self._call(schemas.Purged, "DELETE", TENANT, tenant)

    @call
    def activity(self, *, tenant: str | None = None) -> Plan[schemas.Activity]:
        """Running totals of requests and latency, on the replica that answers."""
        return self._call(schemas.Activity, "GET", "/v1/admin/activity", query={"tenant": tenant})

    def _change(self, method: str, route: str, domain: str, **rest: Any) -> Plan[schemas.DomainSummary]:
        return self._call(schemas.DomainSummary, method, DOMAIN + route, domain, **rest)

    def _delete(self, route: str, *names: str | int) -> Plan[None]:
        yield from self._send(self._request("DELETE", route, *names), changes=True)

    def _set_suspended(self, tenant: str, suspended: bool) -> Plan[schemas.TenantView]:
        yield from self._call(schemas.TenantView, "GET", TENANT, tenant)  # or a misspelt name would be made
        return (
            yield from self._call(schemas.TenantView, "PUT", TENANT, tenant, json={"suspended": suspended})
        )

    def _pages(
        self, model: type[BaseModel], field: str, route: str, *names: str, cursor: str = "after", **query: Any
    ) -> Stream[Any]:
        query["limit"] = PAGE
        while True:
            page: Any = yield from self._call(model, "GET", route, *names, query=query)
            yield Emit(getattr(page, field))
            if page.next is None:
                return
            query[cursor] = page.next
