"""A domain's state, and the rules for changing it. Nothing here touches storage."""

import hashlib
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import PlainSerializer

from adapters_store.errors import ConflictError, InvalidError, NotFoundError
from adapters_store.names import shown
from modulation.manifest import PrecisionChoice, Preprocessing, Task

if TYPE_CHECKING:
    from modulation.bundle import Bundle

Action = Literal["upload", "traffic", "rollback", "precision", "delete-version", "delete"]

MAX_VERSIONS = 1000
MAX_ROLLBACKS = 50


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _recorded(preprocessing: Preprocessing) -> dict[str, Any]:
    """Later fields only where they are used: in a rolling upgrade, older replicas refuse unknown ones."""
    always = preprocessing.model_dump(include={"height", "width", "fit", "crop_fraction"})
    return always | preprocessing.model_dump(exclude_defaults=True)


@dataclass(frozen=True, slots=True)
class Version:
    number: int
    digest: str
    location: str
    nbytes: int
    preprocessing: Annotated[Preprocessing, PlainSerializer(_recorded)]
    classes: int
    labels_digest: str
    at: datetime
    by: str
    # Older records lack these, and all of their bundles are single-label.
    task: Task = "single-label"
    method: str | None = None
    accuracy: float | None = None  # on validation images, as the bundle says of itself

    @classmethod
    def of(cls, bundle: "Bundle", nbytes: int, by: str, number: int = 0) -> "Version":
        """One that is not stored yet."""
        manifest = bundle.manifest
        noted = manifest.training.get("val_accuracy")
        is_share = isinstance(noted, int | float) and not isinstance(noted, bool) and 0 <= noted <= 1
        return cls(
            number=number,
            digest=bundle.digest,
            location="",
            nbytes=nbytes,
            preprocessing=manifest.preprocessing,
            classes=len(manifest.labels),
            labels_digest=labels_digest(manifest.labels),
            at=now(),
            by=by,
            task=manifest.task,
            method=manifest.method,
            accuracy=float(noted or 0) if is_share else None,
        )


@dataclass(frozen=True, slots=True)
class Canary:
    version: int
    percent: float


@dataclass(frozen=True, slots=True)
class Change:
    action: Action
    version: int | None  # the one that it concerned
    by: str  # a key's id
    forced: bool = False
    at: datetime = field(default_factory=now)


@dataclass(frozen=True, slots=True)
class Event:
    """A change, counted from the domain's creation, and the traffic and precision that it left."""

    number: int
    change: Change
    live: int | None
    canary: Canary | None
    precision: PrecisionChoice


@dataclass(frozen=True, slots=True)
class Domain:
    """One without versions is a tombstone: it keeps the counters, and its name is free."""

    name: str
    tenant: str = ""
    versions: dict[int, Version] = field(default_factory=dict)
    live: int | None = None
    canary: Canary | None = None
    precision: PrecisionChoice = "auto"
    earlier: tuple[int, ...] = ()  # versions that were live, oldest first
    last_version: int = 0
    born: int = 0  # the record that began this life of the name
    fence: int = 0  # raised before files are cleaned up; an upload that began under another starts again
    change: Change | None = None

    def pick(self, pinned: int | None = None) -> Version:
        """The version for one request: the pinned one, else the canary by chance, else the live one."""
        if pinned is not None:
            return self.version(pinned)
        if self.canary and 100 * random.random() < self.canary.percent:
            return self.versions[self.canary.version]
        if self.live is None:
            raise ConflictError(f"{self.name!r} has only staged versions; send traffic to one, or pin one")
        return self.versions[self.live]

    def version(self, number: int) -> Version:
        if (version := self.versions.get(number)) is None:
            raise NotFoundError(f"{self.name!r} has no version {number}; the domain lists those it has")
        return version

    def with_version(self, version: Version) -> "Domain":
        return replace(self, versions={**self.versions, version.number: version}, last_version=version.number)

    def with_traffic(self, live: int | None, canary: Canary | None = None) -> "Domain":
        """With no `live`, the live version stays."""
        live = self.live if live is None else live
        if live is None:
            raise ConflictError(f"{self.name!r} has no live version; first send all of its traffic to one")
        self.version(live)
        if canary:
            self.version(canary.version)
            if canary.version == live:
                raise InvalidError(f"version {live} cannot be both live and the canary")
            if not 0 <= canary.percent <= 100:
                raise InvalidError(f"a canary takes 0 to 100 percent of the traffic, not {canary.percent}")
        earlier = self.earlier if self.live in (None, live) else (*self.earlier, self.live)
        return replace(
            self,
            live=live,
            canary=canary,
            earlier=tuple(n for n in earlier if n and n != live)[-MAX_ROLLBACKS:],
        )

    def rolled_back(self) -> "Domain":
        """Without its canary if it has one; otherwise with the version that was live before."""
        if self.canary:
            return replace(self, canary=None)
        if not self.earlier:
            raise ConflictError(f"{self.name!r} has no earlier live version to go back to; set its traffic")
        return replace(self, live=self.earlier[-1], earlier=self.earlier[:-1])

    def without_version(self, number: int) -> "Domain":
        self.version(number)
        if number in self.serving:
            raise ConflictError(f"version {number} of {self.name!r} takes traffic; move the traffic first")
        versions = {n: version for n, version in self.versions.items() if n != number}
        return replace(self, versions=versions, earlier=tuple(n for n in self.earlier if n != number))

    def tombstone(self, tenant: str = "") -> "Domain":
        return Domain(self.name, tenant, last_version=self.last_version, fence=self.fence)

    @property
    def serving(self) -> tuple[int | None, int | None]:
        """The live version and the canary."""
        return self.live, self.canary.version if self.canary else None

    @property
    def record_bytes(self) -> int:
        """About what a record of this state takes."""
        return 600 * (1 + len(self.versions))


def no_domain(name: str) -> NotFoundError:
    """The one answer for a domain that is missing and for one that the key may not use."""
    return NotFoundError(
        f"there is no domain {shown(name)} for this key; check the name, or push a bundle to it"
    )


def labels_digest(labels: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(labels).encode()).hexdigest()[:32]


def label_break(old: Sequence[str], new: Sequence[str]) -> str | None:
    """How going from the old labels to the new would surprise callers. Added labels do not."""
    places = {label: place for place, label in enumerate(new)}
    if removed := [label for label in old if label not in places]:
        return f"removes {len(removed):,} of the labels, such as {shown(removed[0])}"
    for first, second in pairwise(old):
        if places[first] > places[second]:
            return f"reorders the labels, such as {shown(first)} and {shown(second)}"
    return None
