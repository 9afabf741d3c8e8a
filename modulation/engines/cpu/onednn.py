"""Every private torch operator that the CPU engine uses. The start-up check guards them all."""

import ctypes
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from modulation.plan import Conv, Pair


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. oneDNN's emulation is slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def pack(conv: Conv, weight: Tensor, size: Pair, images: int = 1) -> Tensor:
    """Reorder a filter into the opaque layout that oneDNN wants for inputs of this size."""
    geometry = conv.dilation, conv.groups, (images, conv.groups * conv.shape[1], *size)
    if weight.dtype == torch.int8:
        scales = torch.ones(len(weight))
        packed = torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, conv.stride, conv.padding, *geometry)
    else:
        weight = weight.contiguous(memory_format=torch.channels_last)
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, conv.padding, conv.stride, *geometry)
    return cast(Tensor, packed)


def layout_of(packed: Tensor) -> bytes:
    """Equal for packed filters whose weights lie in the same order."""
    return bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy())


def memory_of(packed: Tensor) -> np.ndarray[Any, np.dtype[np.uint8]]:
    """A packed filter's own bytes, writable, and valid for as long as it lives."""
    address, nbytes = torch.ops.mkldnn.data_ptr(packed), torch.ops.mkldnn._nbytes(packed)
    return np.frombuffer((ctypes.c_char * nbytes).from_address(address), np.uint8)


def convolve(conv: Conv, x: Tensor, packed: Tensor, bias: Tensor, residual: Tensor | None) -> Tensor:
    """A whole step in fp32 or bf16, channels last. The result overwrites `residual`."""
    arguments = packed, bias, conv.padding, conv.stride, conv.dilation, conv.groups
    if residual is None:
        y = torch.ops.mkldnn._convolution_pointwise.default(
            x, *arguments, "relu" if conv.relu else "none", [], ""
        )
    else:
        activation = "relu" if conv.relu else None
        y = torch.ops.mkldnn._convolution_pointwise_.binary(
            residual, x, *arguments, "add", None, activation, [], None
        )
    return cast(Tensor, y)


class Levels:
    """An activation whose value is scale · (tensor - zero): uint8 levels, or fp32 with the defaults."""

    __slots__ = ("scale", "tensor", "zero")

    def __init__(self, tensor: Tensor, scale: float = 1.0, zero: int = 0) -> None:
        self.tensor, self.scale, self.zero = tensor, scale, zero

    def values(self) -> Tensor:
        if self.tensor.is_floating_point():
            return self.tensor
        levels = self.tensor.float()
        return (levels.sub_(self.zero) if self.zero else levels).mul_(self.scale)


def convolve_int8(
    conv: Conv,
    x: Levels,
    weights: tuple[Tensor, Tensor, Tensor],
    bias: Tensor,
    residual: Levels | None,
    output: tuple[float, int] | None,
) -> Levels:
    """A whole step on packed int8 weights, their scales and their zero points.

    `output` is the result's scale and zero point, or None for fp32. The result overwrites `residual`,
    which must have its type.
    """
    scale, zero = output or (1.0, 0)
    rest = (
        bias,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.groups,
        scale,
        zero,
        None if output else torch.float32,
    )
    activation: tuple[str, list[float], str] = "relu" if conv.relu else "none", [], ""
    operator = torch.ops.onednn.qconv2d_pointwise
    if residual is None:
        y = operator.default(x.tensor, x.scale, 0, *weights, *rest, *activation)
    else:
        addition = residual.scale, residual.zero, "sum", None
        y = operator.binary(x.tensor, x.scale, 0, *weights, residual.tensor, *rest, *addition, *activation)
    return Levels(y, scale, zero)
