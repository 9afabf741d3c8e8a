"""What the server and the client share: limits, and the bodies of the routes that describe and manage."""

from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from adapters_store.domain import Action
from adapters_store.grant import MAX_PATTERNS, Role
from adapters_store.names import NAME_PATTERN
from adapters_store.tenants import DEFAULT_HISTORY_BYTES, DEFAULT_KEYS, TenantAction
from modulation.manifest import PrecisionChoice, Preprocessing, Task

MAX_BATCH_IMAGES = 256
MAX_VERSION = 2**31 - 1
MAX_QUOTA = 2**53


class Body(BaseModel):
    """A misspelt field is an error: ignoring it could make a key wider than was meant."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, from_attributes=True)


class Canary(Body):
    version: int = Field(ge=1, le=MAX_VERSION, strict=True)
    percent: float = Field(ge=0, le=100, strict=True)


class NewTraffic(Body):
    version: int | None = Field(
        None, ge=1, le=MAX_VERSION, strict=True, description="Leave it out to keep the one that is live"
    )
    canary: Canary | None = Field(None, description="Leave it out to end a canary")


class NewPrecision(Body):
    precision: PrecisionChoice


class NewKey(Body):
    role: Role = "classify"
    tenant: str | None = Field(None, pattern=f"^{NAME_PATTERN}$", description="By default the maker's")
    domains: list[str] | None = Field(
        None,
        min_length=1,
        max_length=MAX_PATTERNS,
        description="Patterns like `acme-*`; by default the maker's",
    )
    expires: AwareDatetime | None = None
    note: str = ""


class Quotas(Body):
    """Null means no limit."""

    images_per_second: float | None = Field(None, ge=1e-6, le=1e9, strict=True)
    domains: int | None = Field(None, ge=0, le=MAX_QUOTA, strict=True)
    stored_bytes: int | None = Field(None, ge=0, le=MAX_QUOTA, strict=True)
    keys: int | None = Field(
        DEFAULT_KEYS, ge=0, le=MAX_QUOTA, strict=True, description="Revoked and expired ones count too"
    )
    history_bytes: int | None = Field(
        DEFAULT_HISTORY_BYTES, ge=0, le=MAX_QUOTA, strict=True, description="Of the records of its changes"
    )


def _drop_defaults(schema: dict[str, Any]) -> None:
    """A client that is generated from the schema would send them."""
    for field in schema["properties"].values():
        field.pop("default", None)


class QuotaChanges(Quotas):
    """A quota that is left out stays as it is. Null means no limit."""

    model_config = ConfigDict(json_schema_extra=_drop_defaults)


class TenantChange(Body):
    """A part that is left out stays as it is."""

    quotas: Quotas | None = Field(
        None, description="Replaces them all; one that is left out gets its default"
    )
    suspended: bool | None = Field(None, strict=True)


class Traffic(BaseModel):
    version: int | None = Field(description="Null while every version is staged")
    canary: Canary | None


class DomainSummary(BaseModel):
    domain: str
    tenant: str | None = Field(description="Null for the built-in domain")
    traffic: Traffic
    precision: PrecisionChoice
    resident: bool = Field(description="Whether this replica has the live bundle in memory")


class DomainPage(BaseModel):
    domains: list[DomainSummary]
    next: str | None = Field(description="The `after` of the next page")


class VersionView(BaseModel):
    version: int
    digest: str
    bytes: int
    classes: int
    task: Task = "single-label"
    method: str | None = Field(None, description="Null if an earlier release stored it")
    accuracy: float | None = Field(None, description="On validation images, as the bundle says of itself")
    preprocessing: Preprocessing
    created_at: datetime
    created_by: str


class DomainView(DomainSummary):
    labels: list[str] | None = Field(
        description="The live or else the newest version's; null if it is damaged"
    )
    versions: list[VersionView]
    previous: int | None = Field(None, description="The version that a rollback with no canary makes live")


class Uploaded(BaseModel):
    domain: str
    version: int
    digest: str
    live: bool


class Act(BaseModel):
    """Who changed something, and when."""

    number: int
    by: str = Field(description="A key's id")
    at: datetime


A = TypeVar("A", bound=Act)


class Acts(BaseModel, Generic[A]):
    events: list[A] = Field(description="Newest first")
    next: int | None = Field(description="The `before` of the next page")


class Event(Act):
    action: Action
    version: int | None
    forced: bool
    traffic: Traffic
    precision: PrecisionChoice


class History(Acts[Event]):
    """A page of a domain's changes."""


class VersionStats(BaseModel):
    version: int
    requests: int
    failed_requests: int
    images: int
    failed_images: int
    uncertain: int
    labels: dict[str, int] = Field(description="How often each label came top or, if multi-label, was given")
    other_labels: int = Field(description="Answers whose labels came after the first 128 that were seen")
    unlabelled: int = Field(0, description="Multi-label answers in which no label passed its threshold")


class Stats(BaseModel):
    """This replica's, since it started."""

    versions: list[VersionStats]


class GrantView(BaseModel):
    id: str
    tenant: str
    role: Role
    domains: list[str]
    expires: datetime | None


class KeyView(GrantView):
    note: str
    created_at: datetime
    created_by: str
    revoked_at: datetime | None
    revoked_by: str | None = None


class MadeKey(KeyView):
    key: str = Field(description="Shown only this once")


class KeyPage(BaseModel):
    keys: list[KeyView]
    next: str | None = Field(description="The `after` of the next page")


class TenantSummary(BaseModel):
    tenant: str
    suspended: bool
    quotas: Quotas


class Usage(BaseModel):
    domains: int
    stored_bytes: int
    keys: int = 0
    history_bytes: int = Field(0, description="Counted ahead, in steps of up to 1 MiB")


class TenantView(TenantSummary):
    usage: Usage


class TenantPage(BaseModel):
    tenants: list[TenantSummary]
    next: str | None = Field(description="The `after` of the next page")


class TenantEvent(Act):
    action: TenantAction
    suspended: bool
    quotas: Quotas


class TenantHistory(Acts[TenantEvent]):
    """A page of a tenant's changes."""


class Latency(BaseModel):
    bounds: list[float] = Field(description="Seconds")
    counts: list[int] = Field(description="Successful requests up to each bound in turn, and past the last")


class CacheView(BaseModel):
    entries: int
    bytes: int
    budget_bytes: int
    hits: int
    misses: int
    evictions: int


class Activity(BaseModel):
    """Requests for answers on this replica, since it started. Take differences for rates."""

    replica: str = Field(description="Another value means other totals")
    seconds: float = Field(description="Since it started")
    tenant: str | None = Field(description="Null for all")
    requests: int
    refused: int = Field(description="With a 429")
    failed: int = Field(description="With any other error")
    images: int
    latency: Latency
    domains: int | None = Field(
        description="Stored ones that this key reaches; past 100 up to a minute old, and past 2,000 null"
    )
    resident_domains: int | None = Field(description="Those of them whose live bundle is in memory")
    caches: dict[str, CacheView] | None = Field(description="Only for an admin, since tenants share them")


class Purged(BaseModel):
    tenant: str
    domains: int
    keys: int


class Collected(BaseModel):
    files: int
    bytes: int


class Health(BaseModel):
    status: str
