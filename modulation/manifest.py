"""What a bundle says about itself, and the limits on it."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from modulation.precisions import Precision as Precision
from modulation.precisions import PrecisionChoice as PrecisionChoice

Method = Literal[
    "mad",
    "head",
    "bn",
    "finetune",
    "parallel",
    "series",
    "piggyback",
    "wtpb",
    "ba2",
    "centre",
    "additive",
    "mad+parallel",
    "mad+wtpb",
    "rpt",
]
Task = Literal["single-label", "multi-label"]
Rounding = Literal["plain", "fine"]

MAX_BUNDLE_BYTES = 256 << 20
MAX_HEADER_BYTES = 4 << 20
MAX_CLASSES = 25_000
MAX_LABEL_LENGTH = 256
MAX_RANK = 256
MIN_SIDE, MAX_SIDE = 32, 1024

Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
Share = Annotated[float, Field(ge=0, le=1)]
Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]
Spread = Annotated[float, Field(ge=1 / 256, le=1)]
Label = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH)]
Note = bool | int | float | Annotated[str, Field(max_length=1024)] | None


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class BackboneId(Section):
    name: str = Field(max_length=256)
    digest: str = Field(pattern="^[0-9a-f]{64}$")


class Preprocessing(Section):
    """How an image becomes pixels. Only `crop`, or a `crop_fraction`, loses part of the frame."""

    height: Side
    width: Side
    fit: Literal["stretch", "pad", "crop"] = "stretch"
    crop_fraction: float = Field(
        1.0, ge=0.25, le=1, description="The share of the frame's sides that is kept, about its centre"
    )
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[Share, Share, Share] | None = Field(
        None, description="RGB from 0 to 1; null is the backbone's"
    )
    std: tuple[Spread, Spread, Spread] | None = None


class Evidence(Section):
    """int8 against fp32, measured on the saved bundle."""

    views: int = Field(ge=0, description="Validation images, or views of them, that were compared")
    fp32_accuracy: Share | None = Field(None, description="Null where the images had no labels")
    int8_accuracy: Share | None = None
    agreement: Share = Field(description="The share of views with equal top-1 answers")
    classes_harmed: int = Field(ge=0, description="Classes that lost over one image and over 2% of recall")

    @property
    def shortfalls(self) -> list[str]:
        """Why int8 is not earned; empty if it is."""
        loss = 100 * ((self.fp32_accuracy or 0) - (self.int8_accuracy or 0))
        rules = {
            f"only {self.views} validation views, and 200 are needed": self.views >= 200,
            f"accuracy falls by {loss:.2f} points, and 0.5 is allowed": round(loss, 6) <= 0.5,
            f"{self.agreement:.1%} of answers equal fp32's, and 97% must": self.agreement >= 0.97,
            f"recall falls in {self.classes_harmed} of the classes": self.classes_harmed == 0,
        }
        return [reason for reason, holds in rules.items() if not holds]


class Int8(Section):
    scales: dict[str, Annotated[float, Field(ge=1e-12, le=1e12)]] = Field(
        max_length=4096,
        description="The step between levels of each quantised activation, by the layer that makes it",
    )
    rounding: Rounding = Field("plain", description="How weights are rounded, as they were for the evidence")
    evidence: Evidence | None = None

    @property
    def earned(self) -> bool:
        return self.evidence is not None and not self.evidence.shortfalls


class Manifest(Section):
    format_version: Literal[1, 2] = 2
    backbone: BackboneId
    method: Method
    rank: Rank | None = Field(None, description="Of a factorised adapter; null means full")
    residual_ranks: dict[Label, Rank] = Field({}, max_length=4096, description="Of `rpt`, by layer")
    task: Task = "single-label"
    labels: tuple[Label, ...] = Field(min_length=2, max_length=MAX_CLASSES)
    preprocessing: Preprocessing
    temperature: float = Field(1.0, ge=1e-3, le=1e3, description="Logits are divided by it")
    threshold: Share = Field(0.0, description="An answer whose confidence is lower is uncertain")
    thresholds: tuple[Share, ...] | None = Field(
        None, max_length=MAX_CLASSES, description="Multi-label: the score that each label must pass"
    )
    int8: Int8 | None = None
    training: dict[Label, Note] = Field({}, max_length=128, description="How it was trained; only for people")

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(labels)) < len(labels):
            raise ValueError(f"{Counter(labels).most_common(1)[0][0]!r} names two classes")
        return labels

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.thresholds or ()) != (len(self.labels) if self.task == "multi-label" else 0):
            raise ValueError("a multi-label bundle has a threshold for each label, and no other has any")
        if self.residual_ranks and self.method != "rpt":
            raise ValueError("only the method rpt has residual ranks")
        if self.int8 and (self.preprocessing.mean or self.preprocessing.std):
            raise ValueError("int8 needs the backbone's own mean and std")
        return self
