"""The routes that describe and manage domains, keys and tenants."""

from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Path, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message

from adapters_store import schemas
from adapters_store.grant import Grant, Role
from modulation.manifest import MAX_BUNDLE_BYTES
from service.exchange import Exchange
from service.messages import Caller
from service.routes.contract import BINARY, keyed_operation

if TYPE_CHECKING:
    from service.operations import Operations

MAX_JSON_BYTES = 64 << 10


class KeyedRoute(APIRoute):
    """Checks the key before any of the body is read, which a dependency cannot: FastAPI reads it first."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        role: Role = "manage" if self.path.startswith("/v1/admin/") else "classify"
        limit = MAX_BUNDLE_BYTES if self.name == "upload" else MAX_JSON_BYTES

        async def checked(request: Request) -> Response:
            exchange: Exchange = request.state.exchange
            exchange.details |= {
                name: str(value)[:128] for name, value in request.path_params.items() if name == "domain"
            }
            declared = exchange.length if exchange.length <= limit else 0
            grant = request.state.grant = await exchange.desk.enter(
                exchange.number, exchange.token, role, declared
            )
            exchange.caller = Caller(grant.tenant, grant.id)
            exchange.check_length(limit)
            response = await handle(await _with_json(request, exchange) if self.body_field else request)
            # Only on success: what was sent as a key's id may be the key itself.
            if subject := request.path_params.get("tenant") or request.path_params.get("id"):
                exchange.details["subject"] = subject
            return response

        return checked


async def _with_json(request: Request, exchange: Exchange) -> Request:
    body = await exchange.read(MAX_JSON_BYTES)
    await exchange.desk.require_still_valid(exchange.token)

    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    # `curl -d` calls its JSON a form. No browser adds a key by itself, so the label protects nothing.
    request.scope["headers"] = [(b"content-type", b"application/json")]
    return Request(request.scope, replay)


async def _grant(request: Request) -> Grant:
    grant: Grant = request.state.grant
    return grant


By = Annotated[Grant, Depends(_grant)]
Number = Annotated[int, Path(ge=1, le=schemas.MAX_VERSION)]
Limit = Annotated[int, Query(ge=1, le=1000)]
After = Annotated[str, Query(description="The last page's `next`")]
Before = Annotated[int | None, Query(ge=1, description="The last page's `next`")]
Force = Annotated[
    bool, Query(description="Go live even if labels are removed or reordered, or the task changes")
]
ForTenant = Annotated[str | None, Query(description="Only an admin may name another than its own")]


async def domain_view(by: By, request: Request, domain: str) -> schemas.DomainView:
    exchange: Exchange = request.state.exchange
    desk = exchange.desk
    await desk.reserve(exchange.number, await desk.operations.bytes_to_describe(by, domain))
    return await desk.operations.describe(by, domain)


def add_routes(app: FastAPI, operations: "Operations") -> None:
    router = APIRouter(route_class=KeyedRoute, generate_unique_id_function=lambda route: route.name)
    _add_domain_routes(router, operations)
    _add_access_routes(router, operations)
    app.router.routes += router.routes


def _add_domain_routes(router: APIRouter, operations: "Operations") -> None:
    path = "/v1/admin/domains/{domain}"
    bundle = {"application/octet-stream": BINARY}
    unchanged = {200: {"model": schemas.Uploaded, "description": "These bytes were already live"}}

    @router.get("/v1/domains", **keyed_operation("domains"))
    async def list_domains(
        by: By, tenant: ForTenant = None, search: str = "", after: After = "", limit: Limit = 100
    ) -> schemas.DomainPage:
        """The domains that this key may use, by name."""
        return await operations.list_domains(by, tenant, search, after, limit)

    @router.get("/v1/domains/{domain}", **keyed_operation("domains", 404))
    async def describe_domain(by: By, request: Request, domain: str) -> schemas.DomainView:
        """A domain's labels, versions and traffic."""
        return await domain_view(by, request, domain)

    @router.post(
        f"{path}/versions",
        status_code=201,
        **keyed_operation(
            "versions", 404, 408, 409, responses=unchanged, requestBody={"required": True, "content": bundle}
        ),
    )
    async def upload(
        by: By,
        request: Request,
        response: Response,
        domain: str,
        tenant: ForTenant = None,
        activate: bool = True,
        force: Force = False,
    ) -> schemas.Uploaded:
        """Check a bundle and add it as a new version, making the domain if need be."""
        await operations.require_uploadable(by, domain, tenant)
        exchange: Exchange = request.state.exchange
        data = await exchange.read(MAX_BUNDLE_BYTES)
        uploaded, created = await operations.upload(by, exchange.token, domain, data, tenant, activate, force)
        exchange.details["version"] = uploaded.version
        response.status_code = 201 if created else 200
        return uploaded

    @router.get(
        f"{path}/versions/{{version}}",
        response_class=Response,
        **keyed_operation(
            "versions", 404, 409, responses={200: {"description": "The bundle", "content": bundle}}
        ),
    )
    async def download(by: By, request: Request, domain: str, version: Number) -> Response:
        """A version's bundle, as it was uploaded."""
        exchange: Exchange = request.state.exchange
        await exchange.desk.reserve(exchange.number, await operations.stored_bytes(by, domain, version))
        data = await operations.download(by, domain, version)
        headers = {"content-disposition": f'attachment; filename="{domain}-{version}.safetensors"'}
        return Response(data, headers=headers, media_type="application/octet-stream")

    @router.delete(f"{path}/versions/{{version}}", status_code=204, **keyed_operation("versions", 404, 409))
    async def delete_version(by: By, domain: str, version: Number) -> None:
        """Remove a version that takes no traffic. Its number is never used again."""
        await operations.delete_version(by, domain, version)

    @router.put(f"{path}/traffic", **keyed_operation("versions", 400, 404, 408, 409))
    async def set_traffic(
        by: By, domain: str, traffic: schemas.NewTraffic, force: Force = False
    ) -> schemas.DomainSummary:
        """Choose the live version, and a canary."""
        return await operations.set_traffic(by, domain, traffic, force)

    @router.post(f"{path}/rollback", **keyed_operation("versions", 404, 409))
    async def rollback(by: By, domain: str, force: Force = False) -> schemas.DomainSummary:
        """End the canary if there is one; otherwise go back to the version that was live before."""
        return await operations.rollback(by, domain, force)

    @router.put(f"{path}/precision", **keyed_operation("versions", 400, 404, 408, 409))
    async def set_precision(by: By, domain: str, pin: schemas.NewPrecision) -> schemas.DomainSummary:
        """Pin the domain's precision; `auto` removes the pin."""
        return await operations.set_precision(by, domain, pin.precision)

    @router.get(f"{path}/history", **keyed_operation("versions", 404, 409))
    async def history(by: By, domain: str, before: Before = None, limit: Limit = 100) -> schemas.History:
        """Who changed what, and when."""
        return await operations.history(by, domain, before, limit)

    @router.get(f"{path}/stats", **keyed_operation("versions", 404))
    async def stats(by: By, domain: str) -> schemas.Stats:
        """Each version's errors and mix of labels on this replica."""
        return await operations.stats(by, domain)

    @router.delete(path, status_code=204, **keyed_operation("versions", 404, 409))
    async def delete_domain(by: By, domain: str) -> None:
        """Remove a domain and all its versions."""
        await operations.delete_domain(by, domain)

    @router.post("/v1/admin/gc", **keyed_operation("versions"))
    async def collect_garbage(by: By) -> schemas.Collected:
        """Remove stored bundles that no version refers to. Safe beside uploads."""
        return await operations.collect_garbage(by)


def _add_access_routes(router: APIRouter, operations: "Operations") -> None:
    @router.get("/v1/key", **keyed_operation("keys"))
    async def own_key(by: By) -> schemas.GrantView:
        """What the calling key allows."""
        return schemas.GrantView(**asdict(by))

    @router.post("/v1/admin/keys", status_code=201, **keyed_operation("keys", 400, 408))
    async def create_key(by: By, wanted: schemas.NewKey, response: Response) -> schemas.MadeKey:
        """Make a key that is no wider than this one."""
        response.headers["cache-control"] = "no-store"
        return await operations.create_key(by, wanted)

    @router.get("/v1/admin/keys", **keyed_operation("keys"))
    async def list_keys(
        by: By, tenant: ForTenant = None, after: After = "", limit: Limit = 100
    ) -> schemas.KeyPage:
        """The keys that this one covers, revoked ones too."""
        return await operations.list_keys(by, tenant, after, limit)

    @router.delete("/v1/admin/keys/{id}", status_code=204, **keyed_operation("keys", 404))
    async def revoke_key(by: By, id: str) -> None:
        """Revoke a key."""
        await operations.revoke_key(by, id)

    @router.get("/v1/admin/tenants", **keyed_operation("tenants"))
    async def list_tenants(by: By, after: After = "", limit: Limit = 100) -> schemas.TenantPage:
        """All tenants, by name."""
        return await operations.list_tenants(by, after, limit)

    @router.get("/v1/admin/tenants/{tenant}", **keyed_operation("tenants", 404))
    async def show_tenant(by: By, tenant: str) -> schemas.TenantView:
        """A tenant's quotas and use."""
        return await operations.show_tenant(by, tenant)

    @router.get("/v1/admin/tenants/{tenant}/history", **keyed_operation("tenants", 404))
    async def tenant_history(
        by: By, tenant: str, before: Before = None, limit: Limit = 100
    ) -> schemas.TenantHistory:
        """Who made, limited, suspended, resumed or purged a tenant, and when."""
        return await operations.tenant_history(by, tenant, before, limit)

    @router.get("/v1/admin/activity", **keyed_operation("tenants"))
    async def activity(by: By, tenant: ForTenant = None) -> schemas.Activity:
        """Running totals of a tenant's requests for answers or, for an admin, of everyone's."""
        return await operations.activity(by, tenant)

    @router.put("/v1/admin/tenants/{tenant}", **keyed_operation("tenants", 400, 404, 408, 409))
    async def put_tenant(by: By, tenant: str, change: schemas.TenantChange) -> schemas.TenantView:
        """Make a tenant, set its quotas, suspend it or resume it."""
        return await operations.put_tenant(by, tenant, change)

    @router.patch("/v1/admin/tenants/{tenant}/quotas", **keyed_operation("tenants", 400, 404, 408, 409))
    async def set_quotas(by: By, tenant: str, changes: schemas.QuotaChanges) -> schemas.TenantView:
        """Change some of a tenant's quotas, making the tenant if it is new."""
        return await operations.set_quotas(by, tenant, changes)

    @router.delete("/v1/admin/tenants/{tenant}", **keyed_operation("tenants", 404))
    async def purge_tenant(by: By, tenant: str) -> schemas.Purged:
        """Erase a tenant's keys, bundles and history, for good."""
        return await operations.purge_tenant(by, tenant)
