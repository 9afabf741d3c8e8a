"""Whether a mirror image is as good an example of its class as the image itself.

If it is, an image and its mirror image are equally likely, and the difference between their features points
either way at random. In a class of letters or arrows the differences agree. That agreement is measured.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from modulation.adapters import Adapter
from modulation.backbone import Backbone
from modulation.plan import Conv, Norm
from training.batches import Examples
from training.network import Network

SIDE = 64
FEWEST, MOST = 12, 48  # images of a class that are looked at: fewer could hide a reason to say no
# In standard deviations of chance, for FEWEST images
SUSPECT, LIMIT_FOR_ONE, LIMIT_FOR_ALL = 2.5, 4.5, 3.5


@torch.no_grad()
def objection_to_flips(images: Examples, backbone: Backbone, device: torch.device) -> str | None:
    """Why mirror images may be wrong to train on, if they may. Any doubt is an objection."""
    targets = images.targets
    if targets.ndim == 1:
        classes = list(targets.argsort(stable=True).split(targets.unique(return_counts=True)[1].tolist()))
    else:
        classes = [column.nonzero()[:, 0] for column in targets.T if column.any()]
    if min(map(len, classes), default=0) < FEWEST:
        return f"a class has under {FEWEST} training images, too few to judge its mirror images by"
    generator = torch.Generator().manual_seed(0)
    network = Network(backbone, Adapter(trains_norms=False), 0, device, generator)
    total = torch.zeros(())
    for indices in classes:
        chosen = indices[torch.randperm(len(indices), generator=generator)[:MOST]]
        agreement = _agreement(network, images.pixels(chosen[:FEWEST]))
        total = total + agreement
        if agreement.max() > SUSPECT and len(chosen) > FEWEST:
            # A real agreement grows with the number of images, and one by chance does not.
            agreement = _agreement(network, images.pixels(chosen)) * math.sqrt(FEWEST / len(chosen))
        if agreement.max() > LIMIT_FOR_ONE or total.max() > LIMIT_FOR_ALL * math.sqrt(len(classes)):
            return "the images differ from their mirror images, as signs and letters do"
    return None


def _agreement(network: Network, pixels: Tensor) -> Tensor:
    """How far beyond chance these images' differences from their mirror images agree, by kind of feature."""
    planes = pixels.to(network.device).permute(0, 3, 1, 2).float()
    small = functional.interpolate(planes, SIDE, mode="bilinear", antialias=True).permute(0, 2, 3, 1)
    kinds = _features(network, torch.cat([small, small.flip(2)]))
    return torch.stack([_beyond_chance(torch.sub(*kind.chunk(2))) for kind in kinds]).cpu()


def _features(network: Network, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """From every layer, [B, n]: what the image shows wherever it is, and what it shows on either side."""
    layers = {step.name for step in network.backbone.plan.steps if isinstance(step, Conv | Norm)}
    whole, placed = [], []

    def look(name: str, y: Tensor) -> Tensor:
        if name in layers:
            cells = functional.adaptive_avg_pool2d(y, min(4, y.shape[3]))
            whole.append(functional.normalize(cells.mean((2, 3))))
            placed.append(functional.normalize(cells.flatten(1)))
        return y

    network.features(pixels, network.filters(), tap=look)
    return torch.cat(whole, 1), torch.cat(placed, 1)


def _beyond_chance(differences: Tensor) -> Tensor:
    """The sum of the cosines between rows, over its standard deviation if their signs were random."""
    directions = functional.normalize(differences.sign())  # or a few large features would drown the rest
    cosines = (directions @ directions.T).triu(1)
    return cosines.sum() / cosines.square().sum().sqrt().clamp_min(1e-6)
