"""A domain's trainable parameters around the frozen backbone."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from modulation.adapters import Adapter
from modulation.backbone import Backbone
from modulation.bundle import Bundle
from modulation.plan import NORM_FIELDS, BatchNorm, Conv, Step
from modulation.unfused import run_step
from training.winograd import Filter, Frozen, Multiplied, fast_convolve

Tap = Callable[[str, Tensor], Tensor]
"""Sees each step's name and output, and returns what the following steps get."""


class Network:
    """Starts as the backbone itself under an empty head. The backbone's own tensors are only read."""

    def __init__(
        self,
        backbone: Backbone,
        adapter: Adapter,
        classes: int,
        device: torch.device,
        generator: torch.Generator,
    ) -> None:
        def place(tensor: Tensor) -> Tensor:
            layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
            return tensor.to(device, memory_format=layout)

        self.backbone, self.adapter, self.device = backbone, adapter, device
        self.mean, self.std = (x.to(device)[:, None, None] for x in (backbone.mean, backbone.std))
        self._frozen = {name: Frozen(place(f)) for name, f in backbone.filters.items()}
        self.layers = {
            conv.name: {
                key: place(value).requires_grad_() for key, value in adapter.initial(conv, generator).items()
            }
            for conv in backbone.plan.convs
        }
        self.norms = {
            norm.name: {
                field: row.to(device, copy=True).requires_grad_(
                    adapter.trains_norms and "running" not in field
                )
                for field, row in zip(NORM_FIELDS, backbone.norms[:, norm.span], strict=True)
                if field in norm.keys
            }
            for norm in backbone.plan.norms
        }
        self.head = {
            "weight": torch.zeros(classes, backbone.width, device=device, requires_grad=True),
            "bias": torch.zeros(classes, device=device, requires_grad=True),
        }

    def tensors(self) -> dict[str, Tensor]:
        """All that the bundle holds, as `write_bundle` takes it."""
        named = {
            f"adapter.{name}.{key}": x for name, layer in self.layers.items() for key, x in layer.items()
        }
        for norm in self.backbone.plan.norms if self.adapter.trains_norms else ():
            named |= {f"norm.{key}": self.norms[norm.name][field] for field, key in norm.keys.items()}
        return named | {f"head.{key}": x for key, x in self.head.items()}

    @torch.no_grad()
    def load(self, bundle: Bundle) -> None:
        """Continue from a bundle, whose classes are the first of these. What it lacks keeps its start."""
        statistics = self.backbone.statistics(bundle.manifest.preprocessing)
        self.mean, self.std = (x.to(self.device)[:, None, None] for x in statistics)
        own = self.tensors()
        for name, saved in bundle.tensors(self.backbone).items():
            own[name][: len(saved)] = saved

    def filter(self, conv: Conv) -> Tensor:
        """The convolution's g. Call it outside autocast: bf16 would round away small changes to α."""
        return self.adapter.apply(conv, self._frozen[conv.name].f, self.layers[conv.name])

    def filters(self) -> dict[str, Tensor]:
        return {conv.name: self.filter(conv) for conv in self.backbone.plan.convs}

    def factors(self) -> dict[str, Filter]:
        """`filters`, for a single pass: on a CPU, multipliers are left for the convolutions to apply."""

        def factor(conv: Conv) -> Filter:
            layer = self.layers[conv.name]
            if layer and self.adapter.multiplies(conv) and self.device.type == "cpu":
                return Multiplied(self.adapter.multiplier(conv, layer), self._frozen[conv.name])
            return self.filter(conv)

        return {conv.name: factor(conv) for conv in self.backbone.plan.convs}

    def normalise(self, pixels: Tensor) -> Tensor:
        """As `Backbone.normalise`, but with constants already on the device: a copy would stall a GPU."""
        return (pixels.permute(0, 3, 1, 2) - self.mean) / self.std

    def features(
        self,
        pixels: Tensor,
        filters: Mapping[str, Filter],
        *,
        momentum: float | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        """[B, H, W, 3] pixel levels to [B, width].

        With a `momentum`, BatchNorm uses the batch's statistics and moves its own towards them by that share.
        """
        learning = momentum is not None and self.adapter.trains_norms

        def normalise(norm: BatchNorm, x: Tensor) -> Tensor:
            weight, bias, mean, variance = map(self.norms[norm.name].get, NORM_FIELDS)
            if norm.has_statistics:
                return functional.batch_norm(
                    x, mean, variance, weight, bias, learning, momentum or 0, norm.eps
                )
            x = x if weight is None else x * weight[:, None, None]
            return x if bias is None else x + bias[:, None, None]

        def execute(step: Step, inputs: list[Tensor]) -> Tensor:
            y = run_step(step, inputs, lambda conv, x: fast_convolve(conv, x, filters[conv.name]), normalise)
            return tap(step.name, y) if tap else y

        return self.backbone.plan.run(self.normalise(pixels), execute)

    def classify(self, features: Tensor) -> Tensor:
        return functional.linear(features, self.head["weight"], self.head["bias"])

    def logits(
        self,
        pixels: Tensor,
        filters: Mapping[str, Tensor],
        *,
        momentum: float | None = None,
        tap: Tap | None = None,
    ) -> Tensor:
        """`features`, classified: [B, classes]."""
        return self.classify(self.features(pixels, filters, momentum=momentum, tap=tap))
