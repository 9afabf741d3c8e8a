"""int8 as training sees it: scales fitted to the activations, and the engine's rounding of filters."""

from collections.abc import Iterable

import torch
from torch import Tensor

from modulation.plan import Conv
from modulation.quantisation import ACTIVATION_LEVELS, weight_scales, zero_points
from training.network import Network

# A magnitude's bf16 bit pattern is its bin: 128 bins an octave, with no range to be known beforehand.
BINS = 1 << 15
CLIPS_TRIED = 512


@torch.no_grad()
def calibrate(network: Network, batches: Iterable[Tensor]) -> dict[str, float]:
    """For each quantised activation, the scale with the least squared error on these pixels."""
    points = zero_points(network.backbone.plan)
    counts = {name: torch.zeros(BINS, dtype=torch.long, device=network.device) for name in points}

    def count(name: str, y: Tensor) -> Tensor:
        if name in counts:
            bins = (y.bfloat16().view(torch.int16) & (BINS - 1)).flatten().int()
            # Unlike bincount, this does not wait for a GPU.
            counts[name].index_add_(0, bins, counts[name].new_ones(1).expand(len(bins)))
        return y

    filters = network.filters()
    for pixels in batches:
        network.features(pixels, filters, tap=count)
    return {name: best_scale(counts[name].cpu(), ACTIVATION_LEVELS - points[name]) for name in points}


def rounded_filter(conv: Conv, g: Tensor) -> Tensor:
    """The values that g's int8 levels stand for. It is not the stem's."""
    step = weight_scales(conv, g)[:, None, None, None]
    return (g / step).round_().mul_(step)


def best_scale(counts: Tensor, levels: int) -> float:
    """For a histogram of magnitudes. A lower clip harms the values above it and rounds the others finer."""
    magnitudes = torch.arange(BINS, dtype=torch.int16).view(torch.bfloat16).double()
    seen = (counts > 0) & (magnitudes > 1e-6) & (magnitudes < 1e9)
    if not seen.any():
        return 1 / levels
    magnitudes, weights = magnitudes[seen], counts[seen].double()
    clips = magnitudes[-CLIPS_TRIED:, None]
    errors = torch.where(magnitudes > clips, (magnitudes - clips) ** 2, (clips / levels) ** 2 / 12)
    return float(clips[(errors @ weights).argmin()]) / levels
