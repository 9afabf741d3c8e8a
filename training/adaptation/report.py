"""A page on what an adaptation did: its verdict, each layer's ranks, and both domains' features."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from training.adaptation.selection import Candidate, Outcome
from training.description import facts
from training.reports.page import BLUE, GREY, ORANGE, chart, new_axes, write_page

POINTS = 400  # of each domain, in a chart
NAMES = {"source": "Source model", "statistics": "With the target's statistics", "transfer": "Transfer"}


def write_report(path: Path, outcome: Outcome, name: str, bundle: bytes) -> None:
    candidates, (start, end) = outcome.candidates, outcome.ranks
    planes = {"Before": _plane(candidates["source"])}
    if adapted := outcome.transferred:
        planes["After the transfer"] = _plane(candidates["transfer"])
    reach = torch.cat([points for plane in planes.values() for points in plane]).abs().amax(0)
    before = candidates["source"].target.answers
    write_page(
        path,
        Path(__file__).with_name("report.html"),
        name=name,
        outcome=outcome,
        names=NAMES,
        changed={kind: (c.target.answers != before).float().mean().item() for kind, c in candidates.items()},
        features={title: _features(plane, reach) for title, plane in planes.items()},
        layers=[(layer, start[layer], end[layer]) for layer in start] if adapted else [],
        ranks=_ranks(outcome) if adapted else None,
        facts=facts(bundle),
    )


def _plane(candidate: Candidate) -> list[Tensor]:
    """Each domain's features, [n, 2]: along the line between the domains' means, and across it.

    Principal components alone would show how classes differ, which is far more than domains do.
    """
    surveys = candidate.source, candidate.target
    source, target = (functional.normalize(seen.features[:POINTS]).nan_to_num() for seen in surveys)
    line = functional.normalize(target.mean(0) - source.mean(0), dim=0)
    joint = torch.cat([source, target])
    joint -= joint.mean(0)
    along = joint @ line
    left, sizes, _ = torch.linalg.svd(joint - along.outer(line), full_matrices=False)
    return list(torch.column_stack([along, left[:, 0] * sizes[0]]).split([len(source), len(target)]))


def _features(plane: list[Tensor], reach: Tensor) -> str:
    """`reach` is how far from the centre both axes must go, so that all charts have one scale."""
    axes, (width, height) = new_axes(5.3, 3.6), (1.05 * reach).clamp(min=1e-3).tolist()
    for points, name, colour, marker in zip(plane, ("source", "target"), (ORANGE, BLUE), "xo", strict=True):
        x, y = points.numpy().T
        axes.scatter(x, y, s=12, c=colour, marker=marker, alpha=0.7, linewidths=0.9, label=name)
    axes.set(xlim=(-width, width), ylim=(-height, height), xticks=[], yticks=[])
    axes.set(xlabel="from the source's mean to the target's", ylabel="largest other variation")
    axes.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return chart(axes)


def _ranks(outcome: Outcome) -> str:
    start, end = (torch.tensor(list(ranks.values())).numpy() for ranks in outcome.ranks)
    places, axes = torch.arange(1, len(start) + 1).numpy(), new_axes(11, 2.6)
    for side, (offset, name, colour) in enumerate(((-0.2, "rows, l", ORANGE), (0.2, "columns, r", BLUE))):
        axes.bar(
            places + offset, start[:, side], 0.4, color=GREY, alpha=0.3, label=None if side else "before"
        )
        axes.bar(places + offset, end[:, side], 0.4, color=colour, label=name)
    axes.set(xlim=(0.4, len(start) + 0.6), xlabel="layer, numbered as in the table", ylabel="rank")
    axes.locator_params(integer=True)
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return chart(axes)
