"""An evaluation in a few lines."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from training.evaluation import Evaluation

if TYPE_CHECKING:  # SciPy takes a second to import
    from training.comparison import Change, Comparison

CLASSES_SHOWN = 5


def evaluation_lines(result: Evaluation) -> Iterator[str]:
    low, high = result.interval
    yield f"accuracy {result.accuracy:.2%} (95% interval {low:.1%} to {high:.1%}) in {result.precision}"
    yield f"on {result.images} images of {len(result.classes)} classes in {result.folder}"
    if result.bundle.manifest.task == "multi-label":
        yield f"an image is right only with all its labels and no other; micro F1 {result.micro_f1:.3f}"
    error = "unknown" if result.calibration_error is None else f"{result.calibration_error:.3f}"
    yield (
        f"balanced accuracy {result.balanced_accuracy:.2%}, macro F1 {result.macro_f1:.3f}, "
        f"calibration error {error}"
    )
    if result.uncertain and result.certain_accuracy is not None:
        yield f"uncertain answers: {result.uncertain}; {result.certain_accuracy:.2%} of the rest are right"
    for label, tally in result.weakest()[:CLASSES_SHOWN]:
        if tally.f1 < 1:
            wrong = tally.answers - tally.correct
            yield f"weak: {label}, {tally.correct} of {tally.images} right, and given to {wrong} other(s)"


def comparison_lines(comparison: "Comparison") -> Iterator[str]:
    yield f"against the old bundle in {comparison.old.precision}: {_change(comparison.overall)}"
    if shared := comparison.shared:
        yield f"on the {shared.images} images of labels that both have: {_change(shared)}"
    for word, labels in (("added", comparison.added), ("removed", comparison.removed)):
        if labels:
            more = f" and {len(labels) - CLASSES_SHOWN} more" if len(labels) > CLASSES_SHOWN else ""
            yield f"{word}: {', '.join(labels[:CLASSES_SHOWN])}{more}"
    for word, sign in (("fell", -1), ("rose", 1)):
        moved = [(label, c) for label, c in comparison.classes.items() if sign * c.difference > 0]
        moved.sort(key=lambda item: (item[1].could_be_chance, -abs(item[1].difference)))
        for label, c in moved[:CLASSES_SHOWN]:
            yield f"{word}: {label}, from {c.old_correct} to {c.new_correct} of {c.images} right: {c.verdict}"
        if len(moved) > CLASSES_SHOWN:
            yield f"{word}: {len(moved) - CLASSES_SHOWN} more, which --report and --json show"


def _change(change: "Change") -> str:
    return (
        f"{change.old_correct / change.images:.2%} to {change.new_correct / change.images:.2%}, "
        f"{change.fixed} fixed and {change.broken} broken: {change.verdict} (p = {change.p_value:.2g})"
    )
