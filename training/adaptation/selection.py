"""From a source network and unlabelled images to candidates for the target, and the choice among them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from modulation.adapters import Adapter
from training.adaptation.criteria import FEWEST_HELD_OUT, Judge, Shift, Standing, measure_shift
from training.adaptation.descent import Descent
from training.adaptation.guesses import guess, is_another_mix
from training.adaptation.settings import Transfer
from training.adaptation.streams import Ranks, Streams, duplicate
from training.adaptation.survey import Survey, survey
from training.console import note, progress
from training.dataset import Dataset
from training.images import Images
from training.network import Network
from training.recipe import Recipe

SOURCE_IMAGES = 300  # that stand for the source in the test for a shift, and in the report

Kind = Literal["source", "statistics", "transfer"]


class Candidate(NamedTuple):
    residual_ranks: dict[str, int]
    tensors: dict[str, Tensor]  # as an `rpt` bundle holds them
    target: Survey
    source: Survey  # by the source stream of the same moment
    standing: Standing


@dataclass(frozen=True)
class Outcome:
    candidates: dict[Kind, Candidate]
    shift: Shift | None  # None if too few source images were held out to test for one
    ranks: tuple[Ranks, Ranks]  # of each layer's transform, at the start and at the end
    sizes: tuple[int, int]  # their parameters, likewise
    rounds: list[Standing]
    settings: Transfer  # as they were used

    @property
    def transferred(self) -> bool:
        """Whether a transfer ran, which it does not for a target that looks like the source."""
        return "transfer" in self.candidates

    @property
    def kept(self) -> Kind:
        """The transfer, unless it collapsed. Then new statistics have to do better than none."""
        if not self.transferred:
            return "source"
        safe, statistics, transfer = (candidate.standing for candidate in self.candidates.values())
        if not transfer.collapsed(safe):
            return "transfer"
        better = statistics > safe and not statistics.collapsed(safe)
        return "statistics" if better and not self.settings.anchored else "source"

    @property
    def verdict(self) -> str:
        if not self.transferred:
            return "kept the source model: the target images look like the source's; --force adapts anyway"
        before, after = (self.candidates[kind].standing for kind in ("source", "transfer"))
        change = (
            f"coherence went from {before.coherence:.2f} to {after.coherence:.2f}, "
            f"and the classes in use from {before.classes:.1f} to {after.classes:.1f}"
        )
        if self.kept == "transfer":
            care = (
                " with care, since the target's mix of classes is unlike the source's"
                * self.settings.anchored
            )
            return f"adapted{care}: {change}"
        extra = " with the target's BatchNorm statistics" if self.kept == "statistics" else ""
        return f"kept the source model{extra}, because the transfer collapsed: {change}"


def transfer(
    source: Network, dataset: Dataset, target: Images, recipe: Recipe, settings: Transfer
) -> Outcome:
    """Adapt a copy of `source`, which has learned `dataset`, to the unlabelled `target`."""
    generator = torch.Generator().manual_seed(recipe.seed)

    def run(network: Network, images: Images) -> Survey:
        return survey(network, network.filters(), images, recipe.batch_size)

    testable = len(dataset.val) >= FEWEST_HELD_OUT
    known = dataset.val if testable else dataset.train
    known = known.subset(torch.randperm(len(known), generator=generator)[:SOURCE_IMAGES])
    judge = Judge(run(Network(source.backbone, Adapter(), 0, source.device, generator), target).features)
    seen, usual = run(source, target), run(source, known)
    shift = measure_shift(usual, seen) if testable else None
    candidates: dict[Kind, Candidate] = {
        "source": Candidate({}, source.tensors(), seen, usual, safe := judge.standing(seen))
    }
    streams = Streams(source, settings.residual_rank, generator)
    ranks, size = streams.ranks, streams.size
    rounds: list[Standing] = []
    if not shift or shift.found or settings.force:
        descent = Descent(streams, dataset.train, target, recipe, settings, generator)
        guesses = guess(seen, descent.shares)
        plain = duplicate(source)
        seen = descent.look(plain, plain.filters(), guesses, last=True)
        candidates["statistics"] = Candidate({}, plain.tensors(), seen, usual, judge.standing(seen))

        if settings.guesses and is_another_mix(descent.shares, candidates["source"].target, seen):
            settings = settings.for_another_mix()
            descent = Descent(streams, dataset.train, target, recipe, settings, generator)

        pruning = max(1, settings.rounds // 2)  # the later rounds recover from it
        for number in range(1, settings.rounds + 1):
            guesses = guesses if settings.anchored else guess(seen, descent.shares)
            steps = progress(descent.round(guesses), "adapting", descent.steps // settings.rounds, "step")
            loss = torch.stack(list(steps)).mean().item()
            seen = descent.look(
                streams.target, streams.weights().target, guesses, last=number == settings.rounds
            )
            rounds.append(standing := judge.standing(seen))
            note(f"round {number} of {settings.rounds}: loss {loss:.3f}, coherence {standing.coherence:.3f}")
            if not standing.classes or (number > pruning and standing.collapsed(safe)):
                break
            if number <= pruning and number < settings.rounds:
                descent.prune(size * (1 - settings.shrink * number / pruning))
        candidates["transfer"] = Candidate(*streams.tensors(), seen, run(streams.source, known), rounds[-1])
    return Outcome(candidates, shift, (ranks, streams.ranks), (size, streams.size), rounds, settings)
