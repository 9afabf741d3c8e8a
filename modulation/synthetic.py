"""Seeded random bundles and images, for proving engines, timing them and testing."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from modulation.adapters import RANKED, make_adapter
from modulation.backbone import Backbone
from modulation.bundle import write_bundle
from modulation.image import Pixels
from modulation.manifest import Int8, Manifest, Method, Preprocessing, Rounding
from modulation.plan import NORM_FIELDS, BatchNorm, Conv, Norm, Step
from modulation.quantisation import ACTIVATION_LEVELS, zero_points
from modulation.unfused import convolve, run_step


def random_pixels(images: int, height: int, width: int, seed: int = 0) -> Pixels:
    """Smooth blobs under fine noise. Noise alone would pool to the same features for every image."""
    generator = torch.Generator().manual_seed(seed)
    blobs = functional.interpolate(
        torch.rand(images, 3, 5, 5, generator=generator), (height, width), mode="bilinear"
    )
    grain = torch.rand(images, 3, height, width, generator=generator)
    return (200 * blobs + 55 * grain).byte().permute(0, 2, 3, 1).contiguous().numpy()


@torch.no_grad()
def random_bundle(
    backbone: Backbone,
    seed: int = 0,
    *,
    size: tuple[int, int] = (64, 64),
    classes: int = 10,
    method: Method = "mad",
    rank: int | None = 8,
    rounding: Rounding = "fine",
) -> bytes:
    """A bundle far from the identity, with some negative BatchNorm scales.

    Its statistics and int8 scales fit `random_pixels` of that size. It has no evidence for int8.
    """
    generator = torch.Generator().manual_seed(seed)
    ranks = {conv.name: 3 for conv in backbone.plan.convs[::2] if method == "rpt"}
    adapter, points = make_adapter(method, rank, ranks), zero_points(backbone.plan)
    tensors: dict[str, Tensor] = {}
    scales = {}

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def modulated(conv: Conv, x: Tensor) -> Tensor:
        parameters = adapter.initial(conv, generator)
        spread = 0.1 if adapter.multiplies(conv) else 0.02  # what is added must not drown f
        for key, value in parameters.items():
            tensors[f"adapter.{conv.name}.{key}"] = value.add_(spread * noise(*value.shape))
        return convolve(conv, x, adapter.apply(conv, backbone.filters[conv.name], parameters))

    def normalised(norm: BatchNorm, x: Tensor) -> Tensor:
        values = list(backbone.norms[:, norm.span])
        if adapter.trains_norms:
            channels = x.shape[1]
            # Second moments about a shrunken mean keep a deep random network from amplifying rounding errors.
            mean = 0.2 * x.mean((0, 2, 3))
            variance = (x - mean[:, None, None]).square().mean((0, 2, 3))
            weight = (1 + 0.1 * noise(channels)) * (noise(channels) + 1).sign()
            drawn = weight, 0.3 + 0.2 * noise(channels), mean, (variance + variance.mean()) / 2
            for field, key in norm.keys.items():
                row = NORM_FIELDS.index(field)
                tensors[f"norm.{key}"] = values[row] = drawn[row]
        return functional.batch_norm(x, values[2], values[3], values[0], values[1], eps=norm.eps)

    def execute(step: Step, inputs: list[Tensor]) -> Tensor:
        y = run_step(step, inputs, modulated, normalised)
        if isinstance(step, Conv | Norm) and step.name in points:
            scales[step.name] = (
                1.2 * max(y.abs().max().item(), 1e-6) / (ACTIVATION_LEVELS - points[step.name])
            )
        return y

    images = max(2, min(16, 128 * 128 // math.prod(size)))
    backbone.plan.run(backbone.normalise(torch.from_numpy(random_pixels(images, *size, seed))), execute)
    tensors["head.weight"] = noise(classes, backbone.width) / math.sqrt(backbone.width)
    tensors["head.bias"] = 0.1 * noise(classes)
    manifest = Manifest(
        backbone=backbone.id,
        method=method,
        rank=rank if method in RANKED else None,
        residual_ranks=ranks,
        labels=tuple(f"class-{seed}-{index}" for index in range(classes)),
        preprocessing=Preprocessing(height=size[0], width=size[1]),
        int8=Int8(scales=scales, rounding=rounding) if scales else None,
    )
    return write_bundle(manifest, tensors)
