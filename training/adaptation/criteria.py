"""Without target labels: whether there is a shift to adapt to, and whether adapting has gone wrong."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from training.adaptation.survey import Survey, directions, neighbours

FEWEST_HELD_OUT = 20  # fewer source images could not show a shift, however large
MARGIN = 0.02
NEIGHBOURS = 3
TWIN = 0.98  # frames this alike get the same answer from any model, so their agreement shows nothing
TOLERANCE = 0.02
FEWEST_CLASSES = 1 / 3  # as a share of those that the source stream uses


class Shift(NamedTuple):
    chance: float  # that a target image looks stranger than a held-out source image: 0.5 with no shift
    error: float  # its standard error

    @property
    def found(self) -> bool:
        return self.chance - 2 * self.error > 0.5 + MARGIN


def measure_shift(source: Survey, target: Survey) -> Shift:
    """The larger of two signs: less confident answers, and features far from those of any `source` image."""
    centre = source.features.mean(0)
    known, new = (directions(seen.features, centre) for seen in (source, target))
    nearness = neighbours(known, 1)[0][:, 0], (new @ known.T).amax(1)
    confidence = source.logits.softmax(1).amax(1), target.logits.softmax(1).amax(1)
    return max(_rank_test(*sign, source.answers, target.answers) for sign in (nearness, confidence))


def _rank_test(source: Tensor, target: Tensor, source_classes: Tensor, target_classes: Tensor) -> Shift:
    """Mann and Whitney's, between images with the same answer, so that a new mix of classes is no shift."""
    peers = target_classes[:, None] == source_classes
    peers[~peers.any(1)] = True
    weights = peers / peers.sum(1, keepdim=True) / len(target)
    lower = ((source - target[:, None]).sign() + 1) / 2
    variance = (1 / len(target) + weights.sum(0).square().sum().item()) / 12
    return Shift((weights * lower).sum().item(), math.sqrt(variance))


class Standing(NamedTuple):
    coherence: float  # Cohen's kappa between the answers of images that look alike: 0 by chance, at most 1
    classes: float  # the number in use: the exponential of the entropy of the answers' shares

    def collapsed(self, safe: "Standing") -> bool:
        """Splitting a class lowers coherence. Merging classes may raise it, but leaves fewer in use."""
        return self.coherence < safe.coherence - TOLERANCE or self.classes < FEWEST_CLASSES * safe.classes


class Judge:
    """Knows which target images look alike to the bare backbone, which no training here can influence."""

    def __init__(self, features: Tensor) -> None:
        _, self._nearest = neighbours(directions(features, features.mean(0)), NEIGHBOURS, TWIN)

    def standing(self, seen: Survey) -> Standing:
        if not seen.logits.isfinite().all():
            return Standing(0, 0)
        answers, shares = seen.answers, seen.counts / len(seen.logits)
        agreement = (answers[self._nearest] == answers[:, None]).float().mean().item()
        chance = shares.square().sum().item()
        coherence = (agreement - chance) / (1 - chance) if chance < 1 else 0
        return Standing(coherence, torch.special.entr(shares).sum().exp().item())
