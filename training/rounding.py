"""Make the errors of int8's rounded weights cancel.

Inputs that follow a ReLU are positive, so a filter's rounding errors add up to an offset in its whole
channel, which no pooling averages away. It cannot go into the bias, since fp32 shares that. But a nudge to α
that fp32 hardly notices changes which weights round up, and each channel keeps the nudges that help.

The first layers' inputs also vary together, and their errors weigh most. Being small, they get a longer
search, against real patches as well as the mean.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from modulation.plan import Conv
from training.int8 import rounded_filter
from training.network import Network

NUDGE = 0.015  # relative to the size of a channel's parameters
NUDGED_AT_ONCE = 3  # or a twentieth of a channel's parameters, if that is more
SMALL = 50_000  # weights
TRIES, TRIES_IF_SMALL = 24, 128
PATCHES = 64  # from each batch
OFFSET_WEIGHT = 2  # against an error of the same size that varies from patch to patch


@torch.no_grad()
def balance_rounding(network: Network, batches: Iterable[Tensor], generator: torch.Generator) -> None:
    """Adjust the adapter in place, for inputs like these pixels, and leave what it adjusts exact in fp16."""
    # The engine makes the stem's errors cancel by itself.
    dense = (conv for conv in network.backbone.plan.convs if conv.groups == 1 and not conv.is_stem)
    convs = [conv for conv in dense if _rows(network, conv)]
    if not convs:
        return
    probes = _probes(network, convs, batches, generator)
    for conv in convs:
        _balance(network, conv, probes[conv], generator)


def _rows(network: Network, conv: Conv) -> str | None:
    """The name of the parameter that has a row for each output channel."""
    return next((key for key in ("alpha", "beta", "delta") if key in network.layers[conv.name]), None)


def _is_small(conv: Conv) -> bool:
    return math.prod(conv.shape) <= SMALL


def _probes(
    network: Network, convs: list[Conv], batches: Iterable[Tensor], generator: torch.Generator
) -> dict[Conv, Tensor]:
    """For each convolution, inputs on which its errors should be small: [K · K · N, probes]."""
    means: dict[Conv, list[Tensor]] = {conv: [] for conv in convs}
    samples: dict[Conv, list[Tensor]] = {conv: [] for conv in convs}

    def look(name: str, x: Tensor) -> Tensor:
        for conv in convs:
            if conv.inputs[0] == name:
                means[conv].append(_patches(conv, x.mean(0, keepdim=True)).mean(0))
                if _is_small(conv):
                    patches = _patches(conv, x[:4])
                    chosen = torch.randint(len(patches), (PATCHES,), generator=generator)
                    samples[conv].append(patches[chosen.to(x.device, non_blocking=True)])
        return x

    filters = network.filters()
    for pixels in batches:
        network.features(pixels, filters, tap=look)

    def probes(conv: Conv) -> Tensor:
        mean = torch.stack(means[conv]).mean(0, keepdim=True)
        spread = [(x - mean) / math.sqrt(PATCHES * len(samples[conv])) for x in samples[conv]]
        return torch.cat([OFFSET_WEIGHT * mean, *spread]).T

    return {conv: probes(conv) for conv in convs}


def _patches(conv: Conv, x: Tensor) -> Tensor:
    """What the filter is multiplied by, padding included: [places, K · K · N], as filters lie in memory."""
    patches = functional.unfold(x, conv.shape[2:], conv.dilation, conv.padding, conv.stride)
    return (
        patches.view(len(x), conv.shape[1], -1, patches.shape[2]).permute(0, 3, 2, 1).flatten(2).flatten(0, 1)
    )


def _balance(network: Network, conv: Conv, probes: Tensor, generator: torch.Generator) -> None:
    layer, key = network.layers[conv.name], _rows(network, conv) or ""
    for value in layer.values():
        value.copy_(value.half())
    rows = layer[key]
    start, best, (channels, columns) = rows.clone(), rows.clone(), rows.shape[:2]
    size = network.filter(conv) if key == "delta" else start.square().mean(1, keepdim=True).sqrt()
    by_row = channels, *(1,) * (rows.ndim - 1)

    def errors() -> Tensor:
        g = network.filter(conv)
        error = rounded_filter(conv, g).sub_(g).permute(0, 2, 3, 1).flatten(1)
        return (error @ probes).square().sum(1).view(by_row)

    least = errors()
    for _ in range(TRIES_IF_SMALL if _is_small(conv) else TRIES):
        draws = torch.rand(2, channels, columns, *by_row[2:], generator=generator)
        chance, nudge = draws.to(rows.device, non_blocking=True)
        nudged = torch.addcmul(start, size, 2 * nudge - 1, value=math.sqrt(3) * NUDGE).half()
        rows.copy_(torch.where(chance < max(NUDGED_AT_ONCE / columns, 1 / 20), nudged, best))
        now = errors()
        best, least = torch.where(now < least, rows, best), least.minimum(now)
    rows.copy_(best)
