"""How a bundle is adapted."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from training.recipe import FIRST_STAGE, Recipe

SOURCE = Recipe(
    optimiser="adam",
    rate=0.003,
    norm_rate=0.001,
    head_rate=0.003,
    warm_up=0.2,
    dropout=0.0,
    frozen=FIRST_STAGE,
)
"""The source stream's recipe. `train`'s rates fit the source better, and forget what the target needs."""

LARGEST_SIZE = 192  # that the data may choose; it keeps a run on two cores within minutes
SOURCE_EPOCHS, SOURCE_STEPS = 2, 140  # by default, whichever is more
TARGET_EPOCHS, TARGET_STEPS, ANCHORED_STEPS = 3, 120, 48
ANCHORED_PACE = 0.3  # of the usual rates, since no batch's statistics steady the activations


@dataclass(frozen=True)
class Transfer:
    """The second stage, in which both streams learn. Its losses' weights are relative to the source's."""

    steps: int | None = None  # None follows from the number of target images
    rounds: int = 6  # each ends with a look at the target
    force: bool = False  # adapt even if the target looks like the source

    residual_rank: int = 32  # l and r at the start
    shrink: float = 0.4  # the share of the transforms' parameters that the lasso removes
    discrepancy: float = 0.1
    stream: float = 0.003

    tuning: float = 0.1  # the source stream's rates, relative to those it was trained with
    a_rate: float = 0.01
    b_rate: float = 0.03
    d_rate: float = 0.002
    discriminator_rate: float = 0.001
    momentum: float = 0.9

    # What follows is not in the paper.
    guesses: float = 1.0
    information: float = 1.5
    norm_rate: float = 0.004  # for the target's own scales and biases
    balance: float = 0.5  # as a recipe's, for the target's guessed classes
    distortion: float = 2.0  # the target's augmentation, relative to the source's
    anchored: bool = False  # keep the source model's BatchNorm statistics, and its guesses

    def steps_for(self, batches: int) -> int:
        """Given the batches in one pass over the target. Every round gets the same number."""
        steps = self.steps or max(ANCHORED_STEPS if self.anchored else TARGET_STEPS, TARGET_EPOCHS * batches)
        return self.rounds * math.ceil(steps / self.rounds)

    def for_another_mix(self) -> "Transfer":
        """For a target whose classes are in far other shares than the source's.

        Its statistics, the discriminator and the information loss would each force it into those shares.
        Without them, renewed guesses would merge its classes.
        """
        names = "a_rate", "b_rate", "d_rate", "norm_rate"
        rates = {name: ANCHORED_PACE * getattr(self, name) for name in names}
        return dataclasses.replace(self, anchored=True, discrepancy=0, information=0, **rates)

    def target_recipe(self, recipe: Recipe) -> Recipe:
        """How target images are drawn and distorted."""
        views = {name: self.distortion * getattr(recipe, name) for name in ("warp", "light", "colour")}
        return dataclasses.replace(recipe, balance=self.balance, **views)


PRESETS: Mapping[str, Transfer] = MappingProxyType(
    {
        "default": Transfer(),
        # With no guesses to hold the target stream, its game with the discriminator has to be slow.
        "paper": Transfer(
            stream=0.1,
            a_rate=0.003,
            b_rate=0.005,
            d_rate=0.0003,
            momentum=0.0,
            guesses=0,
            information=0,
            norm_rate=0,
            balance=0,
            distortion=1,
        ),
    }
)


def source_epochs(batches: int) -> int:
    return max(SOURCE_EPOCHS, math.ceil(SOURCE_STEPS / batches))
