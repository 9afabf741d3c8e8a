"""The int8 path. modulation.quantisation states the scheme."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modulation.backbone import Backbone
from modulation.engines.concat import channel_rows
from modulation.engines.cpu import kernels, onednn
from modulation.engines.cpu.kernels import TAP_LEVELS, Array
from modulation.engines.cpu.onednn import Levels
from modulation.engines.cpu.paths import FusedPath
from modulation.engines.cpu.slot import Slot
from modulation.plan import Conv, MaxPool, Norm, Pair, Pause, Step, output_size
from modulation.quantisation import shares_levels, zero_points


class Int8Path(FusedPath):
    """The stem reads raw pixels: `std` is folded into its filter and `mean` into its bias.

    Its padding must then be the mean colour and not black, so the image is padded before oneDNN sees it.
    The backbone must have `zero_points`.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone, "int8")
        self.bias_dtype = torch.float32
        self._zeros = zero_points(backbone.plan)
        convs = backbone.plan.convs
        self._peaks = {name: f.abs().amax((2, 3)).numpy() for name, f in backbone.filters.items()}
        self._weight_zeros = {conv.name: torch.zeros(conv.width, dtype=torch.long) for conv in convs}
        self._mean_colour = backbone.mean.round().byte().numpy()

    def run(self, pixels: Tensor, slot: Slot, pause: Pause) -> Tensor:
        images = Levels(pixels.permute(0, 3, 1, 2))
        return self.backbone.plan.run(
            images, lambda step, inputs: self._quantised(step, inputs, slot), pause
        ).values()

    def _folded(self, conv: Conv, g: Tensor, slot: Slot) -> Tensor:
        name, weights = conv.name, g.numpy()
        if conv.is_stem:
            weights = weights / self.backbone.std.numpy()[:, None, None]
        weights, levels = np.ascontiguousarray(weights), np.empty(conv.shape, np.int8)
        gains, scales = slot.gains[name].numpy(), slot.scales[name].numpy()
        if conv.is_stem and slot.fine:
            kernels.diffuse_to_levels(weights, gains, scales, levels)
        else:
            kernels.round_to_levels(weights, slot.fine and shares_levels(conv), gains, scales, levels)
        if conv.is_stem:
            bias = slot.biases[name].numpy()
            bias -= scales * (levels.sum((2, 3), np.float32) @ self.backbone.mean.numpy())
        return torch.from_numpy(levels)

    def _taps(self, conv: Conv) -> Tensor:
        peaks = torch.from_numpy(self._peaks[conv.name]).clamp_min(1e-30)
        return (self.backbone.filters[conv.name] / peaks[:, :, None, None]).mul_(TAP_LEVELS).round_().short()

    def _multiplier(self, conv: Conv, alpha: Tensor, slot: Slot) -> Array:
        name, multiplier = conv.name, alpha.numpy()
        gains, scales = slot.gains[name].numpy(), slot.scales[name].numpy()
        paired = slot.fine and shares_levels(conv)
        kernels.spread_over_levels(multiplier, self._peaks[name], paired, gains, scales)
        return multiplier

    def _as_run(self, conv: Conv, size: Pair) -> tuple[Conv, Pair]:
        if not conv.is_stem:
            return conv, size
        return replace(conv, padding=(0, 0)), (size[0] + 2 * conv.padding[0], size[1] + 2 * conv.padding[1])

    def _quantised(self, step: Step, inputs: list[Levels], slot: Slot) -> Levels:
        x = inputs[0]
        match step:
            case Conv():
                return self._convolve_levels(step, inputs, slot)
            case Norm(relu=True):
                floats = x.values()
                y = _image_levels(floats.shape[0], floats.shape[2:], step.width)
                norm = slot.gains[step.name].numpy(), slot.biases[step.name].numpy()
                scale = slot.steps[step.name]
                kernels.normalise_to_levels(
                    channel_rows(floats).numpy(), *norm, scale, y.reshape(-1, step.width)
                )
                return Levels(_as_tensor(y), scale)
            case MaxPool() if not x.tensor.is_floating_point():
                window = step.kernel, step.stride, step.padding
                y = _image_levels(len(x.tensor), output_size(x.tensor.shape[2:], *window), x.tensor.shape[1])
                kernels.max_pool_levels(x.tensor.permute(0, 2, 3, 1).contiguous().numpy(), *window, y)
                return Levels(_as_tensor(y), x.scale, x.zero)
        return Levels(self._step(step, [value.values() for value in inputs], slot))

    def _convolve_levels(self, conv: Conv, inputs: list[Levels], slot: Slot) -> Levels:
        x, name = inputs[0], conv.name
        output = (slot.steps[name], self._zeros[name]) if name in self._zeros else None
        residual = None
        if len(inputs) == 2:
            residual = inputs[1] if output else Levels(inputs[1].values())
            residual = Levels(self._accumulator(conv, residual.tensor), residual.scale, residual.zero)
        if conv.is_stem:
            conv, x = self._padded(conv, x.tensor)
        weights = slot.filters[name], slot.scales[name], self._weight_zeros[name]
        return onednn.convolve_int8(conv, x, weights, slot.biases[name], residual, output)

    def _padded(self, stem: Conv, images: Tensor) -> tuple[Conv, Levels]:
        (top, left), (height, width) = stem.padding, images.shape[2:]
        unpadded, size = self._as_run(stem, (height, width))
        canvas = _image_levels(len(images), size, 3)
        canvas.reshape(-1, 3 * size[1])[:] = np.tile(self._mean_colour, size[1])
        canvas[:, top : top + height, left : left + width] = images.permute(0, 2, 3, 1).numpy()
        return unpadded, Levels(_as_tensor(canvas))


def _image_levels(images: int, size: tuple[int, ...], channels: int) -> Array:
    return np.empty((images, *size, channels), np.uint8)


def _as_tensor(levels: Array) -> Tensor:
    return torch.from_numpy(levels.transpose(0, 3, 1, 2))
