"""What the OpenAPI document says of errors, and of the routes that read their own requests."""

from typing import Any

from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from adapters_store.schemas import MAX_BATCH_IMAGES, MAX_VERSION
from modulation.manifest import MAX_CLASSES, Precision, Task

MAX_TIMEOUT = 3600

BINARY = {"schema": {"type": "string", "format": "binary"}}
BASE64 = {"type": "string", "description": "Base64, or a data URL"}
KEY_SCHEME = {"key": {"type": "http", "scheme": "bearer", "description": "The admin key, or a tenant's key"}}
KEYED: dict[str, Any] = {"security": [{"key": []}]}

_MEANINGS = {
    400: "The body is not an image, or is malformed",
    401: "The key is missing, unknown, revoked or expired",
    403: "The key's role does not allow this, the tenant is suspended, or a quota is used up",
    404: "There is no such thing that this key may see",
    408: "The body came too slowly",
    409: "The change conflicts with the present state",
    413: "The body, or something in it, is past a limit",
    422: "A parameter or a bundle is invalid",
    429: "The tenant's queue is full, or its rate is used up; see Retry-After",
    503: "The store or the device is unavailable; see Retry-After",
    504: "The deadline passed",
}


class ProblemDetails(BaseModel):
    """RFC 9457."""

    type: str
    title: str
    status: int
    detail: str = Field(description="The cause and, where there is one, the cure")
    request_id: str | None = None


class PlainError(BaseModel):
    """What the clients of Triton and of Hugging Face read."""

    error: str = Field(description="The cause and, where there is one, the cure")


class Prediction(BaseModel):
    label: str
    score: float = Field(ge=0, le=1)


class Ranking(BaseModel):
    uncertain: bool = Field(description="Whether the answer's confidence is under the bundle's threshold")
    predictions: list[Prediction] = Field(
        description="Best first. Of a multi-label domain, all labels that pass their thresholds, or none"
    )


class Failure(BaseModel):
    error: ProblemDetails


class Served(BaseModel):
    domain: str
    version: int
    precision: Precision
    task: Task


class ClassifyAnswer(Ranking, Served):
    pass


class BatchAnswer(Served):
    results: list[Ranking | Failure] = Field(description="In the order of the images")


class EmbedAnswer(Served):
    embedding: list[float]


def reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{model.__name__}"}


def components(*models: type[BaseModel]) -> dict[str, Any]:
    """What `reference` points to, for models that FastAPI does not see in a signature."""
    inputs: Any = [(model, "validation") for model in (ProblemDetails, PlainError, *models)]
    return dict(models_json_schema(inputs, ref_template="#/components/schemas/{model}")[1]["$defs"])


def problems(*statuses: int, plain: bool = False) -> dict[int | str, dict[str, Any]]:
    kind, model = ("application/json", PlainError) if plain else ("application/problem+json", ProblemDetails)
    content = {kind: {"schema": reference(model)}}
    return {status: {"description": _MEANINGS[status], "content": content} for status in sorted(statuses)}


def keyed_operation(tag: str, *statuses: int, plain: bool = False, **extra: Any) -> dict[str, Any]:
    """The arguments of a route that needs a key and runs no engine."""
    responses = problems(401, 403, 413, 422, 429, 503, *statuses, plain=plain) | extra.pop("responses", {})
    return {"tags": [tag], "responses": responses, "openapi_extra": KEYED | extra}


def engine_operation(
    answer: Any, content: dict[str, Any], *, top_k: bool = False, plain: bool = False, pinned: bool = False
) -> dict[str, Any]:
    """The arguments of a route that runs the engine. `pinned` says that its path names the version."""
    in_path = {"in": "path", "required": True}
    version = _count("version", MAX_VERSION, "Use this version, whatever the domain's traffic says")
    parameters = [
        {"name": "domain", "schema": {"type": "string"}, "example": "imagenet"} | in_path,
        version | in_path if pinned else version,
        _count("timeout", MAX_TIMEOUT, "Seconds after which to give up, if sooner than the server would"),
    ]
    if top_k:
        meaning = "How many labels to return, unless the domain is multi-label"
        parameters.append(_count("top_k", MAX_CLASSES, meaning, default=5))
    return {
        "tags": ["classify"],
        "response_model": answer,
        "responses": problems(400, 401, 403, 404, 408, 409, 413, 422, 429, 503, 504, plain=plain),
        "openapi_extra": KEYED
        | {"parameters": parameters, "requestBody": {"required": True, "content": content}},
    }


def image_operation(answer: type[Served]) -> dict[str, Any]:
    """The arguments of a native one."""

    def images(one: dict[str, Any]) -> dict[str, Any]:
        many = {"type": "array", "items": one, "minItems": 1, "maxItems": MAX_BATCH_IMAGES}
        fields = {"images": many} if answer is BatchAnswer else {"image": one}
        return {"schema": {"type": "object", "properties": fields, "required": [*fields]}}

    content = {
        "multipart/form-data": images(BINARY["schema"]),
        "application/octet-stream": BINARY,
        "application/json": images(BASE64),
    }
    return engine_operation(answer, content, top_k=answer is not EmbedAnswer)


def _count(name: str, most: int, description: str, **schema: int) -> dict[str, Any]:
    bounds = {"type": "integer", "minimum": 1, "maximum": most}
    return {"name": name, "in": "query", "description": description, "schema": bounds | schema}
