"""A bundle's answers on labelled images, exactly as it is served, and what they add up to."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from modulation.bundle import Bundle
from modulation.engines.base import Engine
from modulation.manifest import Precision
from training.console import note, progress
from training.errors import DataError
from training.inference import classify_files
from training.reliability import Reliability
from training.sources import Sample, evaluation_samples
from training.sources.samples import composed

EXTRAS_KEPT = 5
"""Of an image's wrong labels. A poor multi-label bundle may give thousands."""


class Outcome(NamedTuple):
    """One image's answer, against its true labels. A wrong single label is one miss and one extra."""

    sample: Sample
    missed: tuple[str, ...]  # true, but not given
    extra: tuple[str, ...]  # given, but not true; the highest scored first
    score: float  # of the first extra label, if there is one
    uncertain: bool

    @property
    def right(self) -> bool:
        return not (self.missed or self.extra)


@dataclass(frozen=True)
class Tally:
    """One class's counts."""

    images: int  # that have the label
    answers: int  # that gave it
    correct: int  # both

    @property
    def recall(self) -> float:
        return self.correct / self.images

    @property
    def precision(self) -> float | None:
        return self.correct / self.answers if self.answers else None

    @property
    def f1(self) -> float:
        return 2 * self.correct / (self.images + self.answers)


@dataclass(frozen=True)
class Evaluation:
    bundle: Bundle
    precision: Precision
    folder: str  # the part of the data set that was used
    outcomes: list[Outcome]
    unreadable: list[tuple[Sample, str]]  # with the reason; they have no outcome
    classes: dict[str, Tally]  # those that have images
    answers: int  # all labels given
    reliability: Reliability

    @property
    def images(self) -> int:
        return len(self.outcomes)

    @cached_property
    def correct(self) -> int:
        """Images that got all their labels and no other."""
        return sum(outcome.right for outcome in self.outcomes)

    @property
    def accuracy(self) -> float:
        return self.correct / self.images

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.correct, self.images)

    @property
    def balanced_accuracy(self) -> float:
        return fmean(tally.recall for tally in self.classes.values())

    @property
    def macro_f1(self) -> float:
        return fmean(tally.f1 for tally in self.classes.values())

    @property
    def micro_f1(self) -> float:
        """Over all labels of all images. Where each image has one, it is the accuracy."""
        tallies = self.classes.values()
        return Tally(sum(t.images for t in tallies), self.answers, sum(t.correct for t in tallies)).f1

    @property
    def calibration_error(self) -> float | None:
        """Over the labels that were given, which a multi-label bundle may never do."""
        return self.reliability.error if self.reliability.bins else None

    @property
    def uncertain(self) -> int:
        return sum(outcome.uncertain for outcome in self.outcomes)

    @property
    def certain_accuracy(self) -> float | None:
        """Over the answers that are not marked as uncertain."""
        certain = [outcome.right for outcome in self.outcomes if not outcome.uncertain]
        return fmean(certain) if certain else None

    def weakest(self) -> list[tuple[str, Tally]]:
        """The classes by F1, the lowest first."""
        return sorted(self.classes.items(), key=lambda item: (item[1].f1, item[0]))

    def summary(self) -> dict[str, Any]:
        """The figures, as JSON values."""
        return {
            "accuracy": self.accuracy,
            "interval": self.interval,
            "balanced_accuracy": self.balanced_accuracy,
            "macro_f1": self.macro_f1,
            "micro_f1": self.micro_f1,
            "calibration_error": self.calibration_error,
            "uncertain": self.uncertain,
            "certain_accuracy": self.certain_accuracy,
            "images": self.images,
            "unreadable": len(self.unreadable),
            "task": self.bundle.manifest.task,
            "precision": self.precision,
            "folder": self.folder,
            "classes": {label: asdict(tally) for label, tally in self.classes.items()},
        }


def evaluate(engine: Engine, bundle: Bundle, data: Path) -> Evaluation:
    """On the part of a data set that training has seen least of. Raises DataError."""
    folder, samples = evaluation_samples(data, bundle.manifest.task == "multi-label")
    train, val = (bundle.manifest.training.get(f"{role}_images") for role in ("train", "val"))
    if isinstance(train, int) and isinstance(val, int) and len(samples) in (train, train + val):
        note(f"if the bundle was trained on {folder}, as its size suggests, these figures flatter it")
    return evaluate_samples(engine, bundle, folder, samples)


def evaluate_samples(
    engine: Engine, bundle: Bundle, folder: str, samples: Sequence[Sample], subject: str = "the bundle"
) -> Evaluation:
    """Images that the bundle cannot get right count as mistakes. Notes call the bundle `subject`."""
    labels = data_labels(bundle)
    _check_labels(bundle, folder, samples, subject)
    precision = engine.precision(bundle.manifest)
    answers = classify_files(engine, bundle, precision, [sample.path for sample in samples], 1, strict=True)
    outcomes, unreadable, reliability = [], [], Reliability()
    images, given, missed = Counter[str](), Counter[str](), Counter[str]()
    for sample, answer in zip(samples, progress(answers, "evaluating", len(samples)), strict=True):
        if isinstance(answer, str):
            note(f"skipped {sample.path}: {answer}")
            unreadable.append((sample, answer))
            continue
        scores = {labels[label]: score for label, score in answer.predictions}
        extra = [label for label in scores if label not in sample.labels]
        outcome = Outcome(
            sample,
            missed=tuple(label for label in sample.labels if label not in scores),
            extra=tuple(extra[:EXTRAS_KEPT]),
            score=scores[extra[0]] if extra else 0,
            uncertain=answer.uncertain,
        )
        outcomes.append(outcome)
        images.update(sample.labels)
        given.update(scores.keys())
        missed.update(outcome.missed)
        reliability.add(list(scores.values()), [label in sample.labels for label in scores])
    if not images:
        raise DataError(f"none of the labelled images in {folder} can be read")
    classes = {label: Tally(count, given[label], count - missed[label]) for label, count in images.items()}
    return Evaluation(bundle, precision, folder, outcomes, unreadable, classes, given.total(), reliability)


def data_labels(bundle: Bundle) -> dict[str, str]:
    """Each of the bundle's labels, as a data set spells it."""
    return {label: composed(label) for label in bundle.manifest.labels}


def wilson(hits: int, trials: int, z: float = 1.96) -> tuple[float, float]:
    """The 95% interval of a share."""
    centre = hits + z**2 / 2
    margin = z * math.sqrt(hits * (trials - hits) / trials + z**2 / 4)
    return max(0, (centre - margin) / (trials + z**2)), min(1, (centre + margin) / (trials + z**2))


def _check_labels(bundle: Bundle, folder: str, samples: Sequence[Sample], subject: str) -> None:
    known = data_labels(bundle).values()
    found = {label for sample in samples for label in sample.labels}
    if found.isdisjoint(known):
        raise DataError(
            f"no class in {folder} is one of {subject}'s labels, such as {bundle.manifest.labels[0]!r}; "
            "name the class folders as in training"
        )
    for label in sorted(found.difference(known)):
        note(f"{subject} has no label {label}, so all images of that class count as mistakes")
    if bundle.manifest.task == "single-label" and (others := sum(len(s.labels) != 1 for s in samples)):
        note(f"{subject} gives one label, so the {others} image(s) with none or several count as mistakes")
