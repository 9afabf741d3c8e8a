"""Scores for the target stream to learn from, made of its own predictions and of which images are alike."""

import torch
from torch import Tensor
from torch.nn import functional

from training.adaptation.survey import Survey, directions, neighbours

NEIGHBOURS = 4
SPREAD = 0.5  # the share of a guess that comes from the neighbours' guesses
ITERATIONS = 10
CLUSTER_TEMPERATURE = 0.1
SHARPNESS = 3
ALIGNMENT = 1.0
ALIKE, UNLIKE = 1.15, 1.35  # of `concentration`: trust in the source's shares fades from one to the other


def guess(seen: Survey, shares: Tensor) -> Tensor:
    """[n, classes], given the classes' `shares` of the source.

    Clustering and those shares mend many answers where the target has about the same mix of classes.
    Elsewhere they would cut its common classes up among the rare ones, so there they are not used.
    """
    trust = min(max((UNLIKE - concentration(seen.counts, shares)) / (UNLIKE - ALIKE), 0), 1)
    points, scores = directions(seen.features, seen.features.mean(0)), seen.logits.softmax(1)
    scores = spread(scores.lerp(_clustered(scores, points), trust), points)
    return align(functional.normalize(scores**SHARPNESS, 1), shares, ALIGNMENT * trust)


def is_another_mix(shares: Tensor, *seen: Survey) -> bool:
    """Whether all these find some classes far commoner than `shares`. A shift alone can mislead one."""
    return all(concentration(survey.counts, shares) > UNLIKE for survey in seen)


def concentration(counts: Tensor, shares: Tensor) -> float:
    """An unbiased Σ p² / share for the mix p that gave `counts`: 1 if p is `shares`, and else more."""
    total = counts.sum()
    return ((counts * (counts - 1) / shares).sum() / (total * (total - 1))).item()


def spread(scores: Tensor, points: Tensor) -> Tensor:
    """Label propagation on the graph that joins each point to its nearest, in both directions."""
    cosines, nearest = neighbours(points, NEIGHBOURS)
    weights = cosines.clamp(min=0.01) ** 3

    def gather(values: Tensor) -> Tensor:
        sums = torch.zeros_like(values)
        for weight, other in zip(weights.T[..., None], nearest.T, strict=True):
            sums.addcmul_(weight, values[other]).index_add_(0, other, weight * values)
        return sums

    degrees, result = gather(torch.ones(len(scores), 1)), scores
    for _ in range(ITERATIONS):
        result = scores.lerp(gather(result) / degrees, SPREAD)
    return result


def align(scores: Tensor, shares: Tensor, strength: float) -> Tensor:
    """Sinkhorn's iteration: reweigh classes so that the scores' mean nears `shares`, fully at strength 1."""
    weights = torch.ones_like(shares)
    for _ in range(ITERATIONS):
        means = (scores / (scores @ weights)[:, None]).mean(0)
        weights = (shares / (means + 1e-6)) ** strength
    return functional.normalize(scores * weights, 1)


def _clustered(scores: Tensor, points: Tensor) -> Tensor:
    """Scores by nearness to each class's centre among the target's own images."""
    centres = functional.normalize(functional.normalize(scores**2, 1).T @ points)
    return (points @ centres.T / CLUSTER_TEMPERATURE).softmax(1)
