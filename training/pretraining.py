"""A backbone of one's own, trained from random weights."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from modulation.architectures import create_network
from modulation.backbone import Backbone
from modulation.bundle import read_bundle, write_bundle
from modulation.manifest import Manifest
from training.pipeline import train
from training.recipe import Recipe

FROM_SCRATCH = Recipe(
    method="finetune",
    epochs=60,
    batch_size=64,
    flip=False,  # measuring it takes a backbone that has been trained
    optimiser="adam",
    rate=0.002,
    one_rate=True,
    warm_up=0.1,
    int8=False,
    smoothing=0.1,
)


def pretrain(
    data: Path, output: Path, architecture: str, recipe: Recipe = FROM_SCRATCH, device: str = "auto"
) -> Manifest | None:
    """Write a file for `load_backbone`. Returns the measurements of the classifier, whose head is dropped.

    Like `train`, it resumes, and under torchrun only the first process writes and returns them.
    """
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(recipe.seed)
        untrained = Backbone(architecture, create_network(architecture))

    def as_backbone(manifest: Manifest, tensors: dict[str, Tensor]) -> bytes:
        """The weights that were measured, which are those that a bundle holds."""
        state = read_bundle(write_bundle(manifest, tensors), untrained).state(untrained)
        weights = {name: x.clone(memory_format=torch.contiguous_format) for name, x in state.items()}
        return safetensors.torch.save(weights, {"architecture": architecture})

    return train(data, output, untrained, recipe, device, encode=as_backbone)
