"""The training loop, and what readies its result for int8."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from modulation.quantisation import zero_points
from training import int8
from training.augmentation import centre
from training.batches import Batches, Examples
from training.checkpoint import Checkpoint, identify_run
from training.console import note, progress
from training.errors import DivergenceError, TrainingError
from training.learner import Learner
from training.network import Network
from training.recipe import Recipe
from training.rounding import balance_rounding
from training.team import Team

NORM_IMAGES = 512
CALIBRATION_IMAGES = 256
REPORTS = 10


@dataclass(frozen=True)
class Plain:
    """Batches of training images as the bundle will see them, read afresh on each pass."""

    images: Examples
    indices: Tensor  # [batches, B]
    recipe: Recipe
    device: torch.device

    def __iter__(self) -> Iterator[Tensor]:
        for indices in self.indices:
            yield centre(self.images.pixels(indices), self.recipe).to(self.device, non_blocking=True)


def fit(
    network: Network,
    images: Examples,
    recipe: Recipe,
    generator: torch.Generator,
    *,
    checkpoint: Path | None = None,
    team: Team | None = None,
) -> dict[str, float]:
    """`learn`, then `ready_for_int8`. Returns the int8 scales, of which a backbone without int8 has none."""
    sample = learn(network, images, recipe, generator, checkpoint=checkpoint, team=team)
    return ready_for_int8(network, sample, generator) if recipe.int8 else {}


def learn(
    network: Network,
    images: Examples,
    recipe: Recipe,
    generator: torch.Generator,
    *,
    checkpoint: Path | None = None,
    team: Team | None = None,
) -> Plain:
    """Train `network` in place. Returns images to calibrate it on.

    The `checkpoint` is written every minute, and continued from if it is of this same run.
    """
    team = team or Team(network.device)
    saves = _open_checkpoint(network, images, recipe, checkpoint, team)
    batches = Batches(images.targets, network.backbone.width, recipe, generator)
    for_norms, for_int8 = (
        Plain(images, batches.sample(count), recipe, network.device)
        for count in (NORM_IMAGES, CALIBRATION_IMAGES)
    )
    steps, done = batches.steps, 0
    _set_out(network, images.targets, recipe)
    head_rate = recipe.head_rate_for(network.backbone.width, steps)
    learner = Learner(network, images, replace(recipe, head_rate=head_rate), team)
    if state := team.leaders(saves and saves.load()):
        learner.restore(state)
        done = int(state["steps"])
        note(f"resuming after step {done} of {steps}")

    losses = []
    remaining = enumerate(batches.starting_at(done), done + 1)
    for step, batch in progress(remaining, "training", steps - done, "step"):
        losses.append(learner.step(batch, recipe.share_of_peak(step - 1, steps)))
        saving = saves and saves.due
        if saving or len(losses) * REPORTS >= steps or step == steps:
            note(f"step {step} of {steps}: loss {_finite_mean(losses):.3f}")
            losses.clear()
        if saves and saving:
            saves.save(learner.state() | {"steps": torch.tensor(step)})
    settle_norms(network, network.filters(), for_norms)
    return for_int8


def ready_for_int8(
    network: Network, batches: Iterable[Tensor], generator: torch.Generator
) -> dict[str, float]:
    """Balance the filters' rounding, and return the activations' scales. `batches` is passed over twice."""
    if not zero_points(network.backbone.plan):
        return {}
    balance_rounding(network, batches, generator)
    return int8.calibrate(network, batches)


@torch.no_grad()
def settle_norms(network: Network, filters: Mapping[str, Tensor], batches: Iterable[Tensor]) -> None:
    """Replace statistics that trail the weights and come from augmented images by those of plain ones."""
    if network.adapter.trains_norms:
        for count, pixels in enumerate(batches, 1):
            network.features(pixels, filters, momentum=1 / count)


def _open_checkpoint(
    network: Network, images: Examples, recipe: Recipe, path: Path | None, team: Team
) -> Checkpoint | None:
    """Only the leader has one, so machines need share no disk. All must be set for the same run, though."""
    if not path and team.size == 1:
        return None
    run = identify_run(network, images, recipe)
    if team.leaders(run) != run:
        raise TrainingError("this process has other images or options than the first; give all the same")
    return Checkpoint(path, run) if path and team.leads else None


@torch.no_grad()
def _set_out(network: Network, targets: Tensor, recipe: Recipe) -> None:
    """Choose what learns, and where it starts."""
    convs = network.backbone.plan.convs
    sizes = torch.tensor([math.prod(conv.shape) for conv in convs])
    for conv, share in zip(convs, sizes.cumsum(0) / sizes.sum(), strict=True):
        for key, parameter in network.layers[conv.name].items():
            parameter.requires_grad_(bool(share > recipe.frozen_share) or recipe.method == "finetune")
            if key in ("alpha", "beta") and not network.head["weight"].any():
                parameter *= recipe.start
    if targets.ndim == 2:  # A new label starts at its own odds, which the head's low rate would never reach.
        odds = ((targets.count_nonzero(0) + 0.5) / (len(targets) + 1)).logit().to(network.device)
        new = ~network.head["weight"].any(1)
        network.head["bias"][new] = odds[new]


def _finite_mean(losses: list[Tensor]) -> float:
    if not math.isfinite(loss := torch.stack(losses).mean().item()):
        raise DivergenceError("training diverged: its loss is not finite; try a lower --rate")
    return loss
