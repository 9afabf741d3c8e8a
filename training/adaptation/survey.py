"""What a network makes of a set of plain images, and which of them it finds alike."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from training.images import Images
from training.network import Network

COMPARED_AT_ONCE = 1024


class Survey(NamedTuple):
    """On the CPU, whatever ran the network."""

    features: Tensor  # [n, width]
    logits: Tensor  # [n, classes]

    @property
    def answers(self) -> Tensor:
        return self.logits.argmax(1)

    @property
    def counts(self) -> Tensor:
        """The images given to each class."""
        return self.answers.bincount(minlength=self.logits.shape[1]).float()


def batches(network: Network, images: Images, size: int) -> Iterator[Tensor]:
    """Pixels on the network's device, in even batches of at most `size`."""
    for indices in torch.arange(len(images)).tensor_split(max(1, -(-len(images) // size))):
        yield images.pixels(indices).to(network.device, non_blocking=True)


@torch.no_grad()
def survey(network: Network, filters: Mapping[str, Tensor], images: Images, batch_size: int) -> Survey:
    features = torch.cat([network.features(x, filters) for x in batches(network, images, batch_size)])
    return Survey(features.cpu(), network.classify(features).cpu())


def directions(features: Tensor, centre: Tensor) -> Tensor:
    """Unit vectors, whose products are cosines. Features after a ReLU all point one way until centred."""
    return functional.normalize(features - centre)


def neighbours(points: Tensor, count: int, twin: float = math.inf) -> tuple[Tensor, Tensor]:
    """For each of these directions, the cosines and indices of the nearest others: both [n, count].

    Those with a cosine over `twin` count as the farthest.
    """
    found = []
    for rows in torch.arange(len(points)).split(COMPARED_AT_ONCE):
        cosines = points[rows] @ points.T
        cosines.masked_fill_(cosines > twin, -1).scatter_(1, rows[:, None], -math.inf)
        found.append(cosines.topk(count))
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])
