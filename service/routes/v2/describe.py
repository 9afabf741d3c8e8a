"""The protocol's routes for health, metadata, model configuration and the repository's index."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Depends, FastAPI

from adapters_store.errors import ConflictError, NotFoundError
from adapters_store.schemas import MAX_BATCH_IMAGES, DomainSummary, DomainView, VersionView
from service.messages import Briefing
from service.problems import Problem
from service.routes.contract import keyed_operation, problems
from service.routes.manage import By, KeyedRoute, Number, domain_view
from service.routes.v2 import documents
from service.routes.v2.documents import OUTPUTS, IndexEntry, TensorMetadata

if TYPE_CHECKING:
    from service.desk import Desk

PLATFORM = "modserve"
EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration"]
INDEX_PAGE = 1000
STAGED = "it has only staged versions"
TAGS: Any = ["Open Inference Protocol"]

Domain = Annotated[DomainView, Depends(domain_view)]


def add_routes(app: FastAPI, desk: "Desk", briefing: Briefing) -> None:
    @app.get("/v2/health/live", tags=TAGS, responses=problems(503, plain=True))
    async def v2_live() -> documents.ServerLive:
        """As /healthz."""
        await desk.health(False)
        return documents.ServerLive(live=True)

    @app.get("/v2/health/ready", tags=TAGS, responses=problems(503, plain=True))
    async def v2_ready() -> documents.ServerReady:
        """As /readyz."""
        await desk.health(True)
        return documents.ServerReady(live=True, ready=True)

    @app.get("/v2", tags=TAGS)
    async def server_metadata() -> documents.ServerMetadata:
        """The server's version, and the extensions of the protocol that it has."""
        return documents.ServerMetadata(name=PLATFORM, version=app.version, extensions=EXTENSIONS)

    router = APIRouter(route_class=KeyedRoute, generate_unique_id_function=lambda route: route.name)

    @router.post("/v2/repository/index", **_keyed(400, 408))
    async def repository_index(by: By, wanted: documents.IndexRequest | None = None) -> list[IndexEntry]:
        """The versions that take traffic, of every domain that this key may use."""
        entries: list[IndexEntry] = []
        after: str | None = ""
        while after is not None:
            page = await desk.operations.list_domains(by, None, "", after, INDEX_PAGE)
            entries += (entry for domain in page.domains for entry in _index_entries(domain))
            after = page.next
        return [entry for entry in entries if entry.state == "READY" or not (wanted and wanted.ready)]

    async def unpinned() -> None:
        """A path that names no version."""

    async def pinned(version: Number) -> int:
        return version

    for path, suffix, version in (
        ("{domain}", "", unpinned),
        ("{domain}/versions/{version}", "_version", pinned),
    ):
        _add_model_routes(router, f"/v2/models/{path}", suffix, version, briefing)
    app.router.routes += router.routes


def _add_model_routes(router: APIRouter, path: str, suffix: str, version: Any, briefing: Briefing) -> None:
    @router.get(f"{path}/ready", name=f"model_ready{suffix}", **_keyed(404, 409))
    async def ready(domain: Domain, number: Annotated[int | None, Depends(version)]) -> documents.ModelReady:
        """200 if a request for this model would find a version to answer it."""
        if number is None and domain.traffic.version is None:
            raise ConflictError(f"{domain.domain!r} is not ready: {STAGED}; send traffic to one, or name one")
        if _version(domain, number) == _version(domain, None) and domain.labels is None:
            raise Problem(503, f"{domain.domain!r} is not ready: its bundle is damaged; upload it again")
        return documents.ModelReady(name=domain.domain, ready=True)

    @router.get(path, name=f"model_metadata{suffix}", **_keyed(404))
    async def metadata(
        domain: Domain, number: Annotated[int | None, Depends(version)]
    ) -> documents.ModelMetadata:
        """A domain's versions, and the tensors of the named, else the live, else the newest one."""
        chosen = _version(domain, number)
        return documents.ModelMetadata(
            name=domain.domain,
            versions=[str(each.version) for each in domain.versions],
            platform=PLATFORM,
            inputs=[tensor for tensor, _ in _inputs(chosen)],
            outputs=_outputs(chosen),
        )

    @router.get(f"{path}/config", name=f"model_config{suffix}", **_keyed(404))
    async def config(
        domain: Domain, number: Annotated[int | None, Depends(version)]
    ) -> documents.ModelConfig:
        """The same tensors in the form of Triton's model configuration, with the preprocessing."""
        chosen = _version(domain, number)
        own = chosen.preprocessing
        facts = {
            "task": chosen.task,
            **dict(own),
            "mean": own.mean or briefing.mean,
            "std": own.std or briefing.std,
        }
        return documents.ModelConfig(
            name=domain.domain,
            platform=PLATFORM,
            backend=PLATFORM,
            max_batch_size=MAX_BATCH_IMAGES,
            input=[
                documents.InputConfig(**_config(tensor), format=layout, optional=True)
                for tensor, layout in _inputs(chosen)
            ],
            output=[documents.OutputConfig(**_config(tensor)) for tensor in _outputs(chosen)],
            parameters={
                name: documents.ConfigValue(string_value=fact if isinstance(fact, str) else json.dumps(fact))
                for name, fact in facts.items()
            },
        )


def _keyed(*statuses: int) -> dict[str, Any]:
    return keyed_operation(TAGS[0], *statuses, plain=True)


def _version(domain: DomainView, number: int | None) -> VersionView:
    versions = {version.version: version for version in domain.versions}
    if (found := versions.get(number or domain.traffic.version or max(versions))) is None:
        raise NotFoundError(f"{domain.domain!r} has no version {number}; its metadata lists those it has")
    return found


def _inputs(version: VersionView) -> list[tuple[TensorMetadata, str]]:
    """Each with its layout."""
    sides = version.preprocessing.height, version.preprocessing.width
    return [
        (TensorMetadata(name="image", datatype="BYTES", shape=[-1, 1]), "FORMAT_NONE"),
        (TensorMetadata(name="pixels", datatype="UINT8", shape=[-1, *sides, 3]), "FORMAT_NHWC"),
        (TensorMetadata(name="normalised", datatype="FP32", shape=[-1, 3, *sides]), "FORMAT_NCHW"),
    ]


def _outputs(version: VersionView) -> list[TensorMetadata]:
    return [TensorMetadata(name=name, datatype="FP32", shape=[-1, version.classes]) for name in OUTPUTS]


def _config(tensor: TensorMetadata) -> dict[str, Any]:
    data_type = "TYPE_STRING" if tensor.datatype == "BYTES" else f"TYPE_{tensor.datatype}"
    return {"name": tensor.name, "data_type": data_type, "dims": tensor.shape[1:]}


def _index_entries(domain: DomainSummary) -> list[IndexEntry]:
    live, canary = domain.traffic.version, domain.traffic.canary
    if live is None:
        return [IndexEntry(name=domain.domain, version="", state="UNAVAILABLE", reason=STAGED)]
    numbers = [live, canary.version] if canary else [live]
    return [IndexEntry(name=domain.domain, version=str(n), state="READY", reason="") for n in numbers]
