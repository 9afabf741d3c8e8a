"""Which parameter moves how fast, and by which rule."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from modulation.adapters import MASK
from training.network import Network
from training.recipe import HEAD_RATE, NORM_RATE, RATES, USUAL_BATCH, Recipe

MOMENTUM = 0.85
MATRICES = ("alpha", "beta", "gamma")


class Muon(Optimizer):
    """Momentum, made orthogonal (Jordan et al., 2024), so that a matrix learns in all its directions at once.

    torch has one too, which works through the matrices one by one in bf16: slow on a GPU, and on most CPUs.
    Here the iteration runs on their small Gram matrices, all of one size together.
    """

    SIZE = 0.28  # the root mean square of a step, relative to the rate; Adam's is about the same
    QUINTIC = 3.4445, -4.7750, 2.0315  # five rounds of it bring every singular value near 1

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        by_size = defaultdict(list)
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                ahead = parameter.grad.lerp(state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM), MOMENTUM)
                if group["weight_decay"]:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                wide, ahead = (x.T if len(x) > x.shape[1] else x for x in (parameter, ahead))
                by_size[len(wide)].append((wide, ahead, group["lr"]))
        for alike in by_size.values():
            roots = self._inverse_roots(torch.stack([ahead @ ahead.T for _, ahead, _ in alike]))
            for (wide, ahead, rate), root in zip(alike, roots, strict=True):
                wide.addcmul_(root @ ahead, rate, value=-self.SIZE * math.sqrt(wide.shape[1]))

    def _inverse_roots(self, grams: Tensor) -> Tensor:
        """For each X × Xᵀ, [n, k, k], the matrix that makes X's rows about orthonormal."""
        a, b, c = self.QUINTIC
        identity = torch.eye(grams.shape[1], device=grams.device)
        squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
        # Rounding can leave an eigenvalue below zero, which the rounds would blow up.
        grams, roots = grams / squared_norms + 1e-6 * identity, identity * squared_norms.rsqrt()
        for _ in range(5):
            polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(identity, alpha=a)
            grams, roots = polynomial @ grams @ polynomial, polynomial @ roots
        return roots


def make_optimisers(network: Network, recipe: Recipe) -> list[Optimizer]:
    """For all that requires gradients. `set_rates` has to be called before each step."""
    matrices: dict[float, list[Tensor]] = defaultdict(list)
    others: dict[float, list[Tensor]] = defaultdict(list)
    for name, tensor in network.tensors().items():
        if tensor.requires_grad:
            orthogonal = (
                recipe.optimiser == "muon" and name.startswith("adapter.") and name.endswith(MATRICES)
            )
            (matrices if orthogonal else others)[peak_rate(name, recipe)].append(tensor)

    def groups(by_peak: dict[float, list[Tensor]]) -> list[dict[str, Any]]:
        return [{"params": tensors, "peak": peak} for peak, tensors in by_peak.items()]

    decay = recipe.weight_decay
    if recipe.optimiser == "sgd":
        return [SGD(groups(others), momentum=0.9, weight_decay=decay, fused=True)]
    betas = (0.9, 0.999) if recipe.one_rate else (MOMENTUM, 0.99)
    on_gpu = network.device.type == "cuda"
    adam = AdamW(groups(others), betas=betas, weight_decay=decay, fused=True, capturable=on_gpu)
    return [adam, Muon(groups(matrices), decay)] if matrices else [adam]


def set_rates(optimisers: Iterable[Optimizer], share_of_peak: Tensor) -> None:
    """The rates are tensors on the device, so that a recorded step follows the schedule too."""
    for optimiser in optimisers:
        for group in optimiser.param_groups:
            group["lr"] = group["peak"] * share_of_peak


def peak_rate(name: str, recipe: Recipe) -> float:
    """For one of `Network.tensors`. A rate that the recipe gives is used as it is."""
    for_batch = math.sqrt(recipe.batch_size / USUAL_BATCH)  # a larger batch's gradient is that much surer
    rate = recipe.rate or for_batch * RATES[recipe.method]
    kind, key = name.partition(".")[0], name.rpartition(".")[2]
    if recipe.one_rate or (kind, recipe.method) in (("head", "head"), ("norm", "bn")):
        return rate
    if kind == "head":
        return recipe.head_rate or HEAD_RATE
    if kind == "norm":
        return recipe.norm_rate or for_batch * recipe.pace_for_side * NORM_RATE
    if not recipe.rate and key != MASK:  # slower scores would never reach their threshold
        rate *= recipe.pace_for_side * recipe.pace_for_epochs
    # γ is of one size in every method, and each half of a hybrid keeps the pace of its own method.
    like = recipe.method
    if key == "gamma":
        like = "mad"
    elif name.endswith(f".parallel.{key}") or key in ("left", "right"):
        like = "parallel"
    elif key in (MASK, "k") and recipe.method == "mad+wtpb":
        like = "wtpb"
    return rate * RATES[like] / RATES[recipe.method]
