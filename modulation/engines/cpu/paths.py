"""The float paths: plain PyTorch for any processor, and fused oneDNN on packed filters."""

import torch
from torch import Tensor
from torch.nn import functional

from modulation.adapters import Adapter, Parameters
from modulation.backbone import Backbone
from modulation.engines.base import DTYPES
from modulation.engines.concat import concatenate
from modulation.engines.cpu import onednn
from modulation.engines.cpu.kernels import Array
from modulation.engines.cpu.layouts import Layout, Layouts
from modulation.engines.cpu.slot import Slot
from modulation.manifest import Precision
from modulation.plan import Concat, Conv, Norm, Pair, Pause, Step, run_weightless


class PlainPath:
    """Channels-last convolutions with BatchNorm folded in, through public operators alone."""

    name = "plain"

    def __init__(self, backbone: Backbone, precision: Precision) -> None:
        self.backbone = backbone
        self.precision = precision
        self.dtype = self.bias_dtype = DTYPES[precision]
        self._weights = sum(f.numel() for f in backbone.filters.values())

    def layout(self, size: Pair) -> Layout:
        """That of a slot for images of this size, under the calling thread's number of OpenMP threads."""
        return Layout(self.precision.encode(), self._weights * self.dtype.itemsize)

    def takes_batch(self, size: Pair, images: int) -> bool:
        """Whether such a slot runs so many images at once at full speed."""
        return True

    def prepare(self, conv: Conv, adapter: Adapter, parameters: Parameters, slot: Slot) -> None:
        """Modulate one filter into a slot that has its BatchNorms already."""
        folded = self._folded(conv, adapter.apply(conv, self.backbone.filters[conv.name], parameters), slot)
        slot.filters[conv.name] = folded.to(memory_format=torch.channels_last)

    def run(self, pixels: Tensor, slot: Slot, pause: Pause) -> Tensor:
        """uint8 [B, H, W, 3] to fp32 features, [B, D]."""
        images = self.backbone.normalise(pixels, slot.preprocessing).to(self.dtype)
        return self.backbone.plan.run(
            images, lambda step, inputs: self._step(step, inputs, slot), pause
        ).float()

    def _folded(self, conv: Conv, g: Tensor, slot: Slot) -> Tensor:
        """The weights that are run: g with BatchNorm's gain in it, in this path's type."""
        return g.mul(slot.gains[conv.name][:, None, None, None]).to(self.dtype)

    def _step(self, step: Step, inputs: list[Tensor], slot: Slot) -> Tensor:
        match step:
            case Conv():
                return self._convolve(step, inputs, slot)
            case Norm():
                gain, bias = slot.gains[step.name], slot.biases[step.name]
                y = torch.addcmul(bias[:, None, None], inputs[0], gain[:, None, None].to(bias.dtype))
                return y.relu_() if step.relu else y
            case Concat():
                return concatenate(step, inputs)
        return run_weightless(step, inputs)

    def _convolve(self, conv: Conv, inputs: list[Tensor], slot: Slot) -> Tensor:
        window = conv.stride, conv.padding, conv.dilation, conv.groups
        y = functional.conv2d(inputs[0], slot.filters[conv.name], slot.biases[conv.name], *window)
        if len(inputs) == 2:
            y += inputs[1]
        return y.relu_() if conv.relu else y


class FusedPath(PlainPath):
    """One oneDNN call for each convolution with its BatchNorm, add and ReLU."""

    name = "oneDNN"

    def __init__(self, backbone: Backbone, precision: Precision) -> None:
        super().__init__(backbone, precision)
        self._layouts = Layouts(self.dtype, 4 * self._weights, self._calls, self._taps)

    def layout(self, size: Pair) -> Layout:
        return self._layouts.of(size)

    def takes_batch(self, size: Pair, images: int) -> bool:
        return self._layouts.serves(size, images)

    def prepare(self, conv: Conv, adapter: Adapter, parameters: Parameters, slot: Slot) -> None:
        name, packed = conv.name, slot.layout.filters[conv.name]
        if conv.is_stem or not adapter.multiplies(conv):  # the stem is tiny, and int8 folds more into it
            weights = self._folded(conv, adapter.apply(conv, self.backbone.filters[name], parameters), slot)
        else:
            multiplier = self._multiplier(conv, adapter.multiplier(conv, parameters), slot)
            if packed:
                packed.packing.write(multiplier, packed.taps, slot.memory[name])
                return
            weights = self._taps(conv) * torch.from_numpy(multiplier)[:, :, None, None]
            weights = (weights if self.dtype.is_floating_point else weights.round()).to(self.dtype)
        if packed:
            packed.packing.place(weights, slot.memory[name])
        else:
            call, size = slot.layout.calls[name]
            slot.filters[name] = onednn.pack(call, weights, size)

    def _multiplier(self, conv: Conv, alpha: Tensor, slot: Slot) -> Array:
        """What to multiply the `_taps` by. May overwrite α."""
        return alpha.mul_(slot.gains[conv.name][:, None]).numpy()

    def _taps(self, conv: Conv) -> Tensor:
        return self.backbone.filters[conv.name]

    def _as_run(self, conv: Conv, size: Pair) -> tuple[Conv, Pair]:
        """The convolution and input size that oneDNN is given."""
        return conv, size

    def _convolve(self, conv: Conv, inputs: list[Tensor], slot: Slot) -> Tensor:
        residual = self._accumulator(conv, inputs[1]) if len(inputs) == 2 else None
        return onednn.convolve(conv, inputs[0], slot.filters[conv.name], slot.biases[conv.name], residual)

    def _accumulator(self, conv: Conv, residual: Tensor) -> Tensor:
        """The residual itself if it may be overwritten, or a copy."""
        if self.backbone.plan.may_overwrite_residual(conv):
            return residual.contiguous(memory_format=torch.channels_last)
        return residual.clone(memory_format=torch.channels_last)

    def _calls(self, size: Pair) -> list[tuple[Conv, Pair]]:
        sizes = self.backbone.plan.input_sizes(size)
        return [self._as_run(conv, sizes[conv.name]) for conv in self.backbone.plan.convs]
