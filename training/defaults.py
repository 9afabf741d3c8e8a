"""The choices that a recipe leaves to the data."""

import dataclasses
import math
import statistics
from collections.abc import Iterable

import torch

from modulation.backbone import Backbone
from training.batches import Examples
from training.console import note
from training.mirrors import objection_to_flips
from training.recipe import SMALL_SIZE, USUAL_SIZE, Recipe

STRIDE = 32  # of most backbones; a side between its multiples pays for a row that it half fills


def image_size(sizes: Iterable[tuple[int, int]]) -> int:
    """The side that keeps most of a typical image's detail, given the files' widths and heights."""
    typical = statistics.median([math.sqrt(width * height) for width, height in sizes] or [USUAL_SIZE])
    return min(max(int(typical // STRIDE) * STRIDE, SMALL_SIZE), USUAL_SIZE)


def complete(recipe: Recipe, images: Examples, backbone: Backbone, device: torch.device) -> Recipe:
    """`recipe` with its epochs, flips and frozen share chosen, where they were left open."""
    flip = recipe.flip
    if flip is None:
        objection = objection_to_flips(images, backbone, device)
        note(f"no flips: {objection}" if objection else "with flips: mirror images look like their classes")
        flip = not objection
    epochs = recipe.epochs_for(len(images))
    return dataclasses.replace(recipe, epochs=epochs, flip=flip, frozen=recipe.frozen_share)
