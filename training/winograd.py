"""3×3 convolutions for training on a CPU, with a quarter of the multiplications (Lavin and Gray, 2016).

A tile d of the input and a kernel g give the tile Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A of the output. Summed over the
channels, the ⊙ is one matrix product for each of its points. All three transforms are `to_points` or its
transpose, `to_pixels`, and so are their gradients. oneDNN has no such algorithm for training.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modulation.plan import Conv
from modulation.unfused import convolve
from training.tiles import Transform, to_pixels, to_points, use_torchs_threads

FEWEST_CHANNELS = 32
"""With fewer, the transforms take longer than the products that they save."""
CACHED = 1 << 18  # weights that a thread works on at a time


class _Scheme(NamedTuple):
    input: Transform
    kernel: Transform
    output: Transform


def _toom_cook(*finite: float) -> _Scheme:
    """The scheme that evaluates polynomials at these points and at infinity."""
    points = len(finite) + 1

    def powers(terms: int) -> np.ndarray[Any, Any]:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(powers(points)).T.round(12), powers(3), powers(points - 2)
    inputs, kernel, output = (np.ascontiguousarray(matrix, np.float32) for matrix in matrices)
    return _Scheme(Transform(inputs, points - 2, 1), Transform(kernel, 3), Transform(output, points - 2))


# These points magnify rounding about a third less than the usual whole numbers.
_FOURS, _THREES = _toom_cook(0, 2 / 3, -2 / 3, 1.5, -1.5), _toom_cook(0, 0.7, -0.7, 1.5)
# An image of two pixels a side is one tile whose margin is all zeros, and three points are enough.
_WHOLE_TWOS = _Scheme(
    Transform(np.array([[1, 1], [0, 1], [1, 0]], np.float32), 2),
    Transform(np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]], np.float32), 3),
    Transform(np.array([[1, 1], [1, 0], [0, 1]], np.float32), 2),
)


class Frozen:
    """A filter that never changes, and so is transformed once for each scheme."""

    def __init__(self, f: Tensor) -> None:
        self.f = f
        self._kernels: dict[tuple[int, torch.dtype], Tensor] = {}

    def kernels(self, scheme: _Scheme, dtype: torch.dtype) -> Tensor:
        """[points², M, N]."""
        key = len(scheme.kernel.matrix), dtype
        if key not in self._kernels:
            self._kernels[key] = to_points(self.f, scheme.kernel).to(dtype)
        return self._kernels[key]


class Multiplied(NamedTuple):
    """The filter α · f, not yet multiplied out."""

    alpha: Tensor  # [M, N]
    frozen: Frozen

    def dense(self) -> Tensor:
        return self.frozen.f * self.alpha[:, :, None, None]


Filter = Tensor | Multiplied


def fast_convolve(conv: Conv, x: Tensor, g: Filter) -> Tensor:
    """As `modulation.unfused.convolve`, to within fp32's rounding, or about 2% in bf16."""
    plain = (conv.shape[2:], conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    wide = conv.groups == 1 and min(conv.shape[:2]) >= FEWEST_CHANNELS
    if not (plain and wide and x.is_cpu and _gains(x, g)):
        return convolve(conv, x, g.dense() if isinstance(g, Multiplied) else g)
    use_torchs_threads()
    side = max(x.shape[2:])
    scheme = _WHOLE_TWOS if side <= 2 else _THREES if side in (3, 5, 6, 9) else _FOURS
    if isinstance(g, Multiplied):
        # Only this pass's copy of α is rounded, so small steps still add up.
        alpha, kernels = g.alpha.to(x.dtype), g.frozen.kernels(scheme, x.dtype)
        y: Tensor = _MultipliedConvolution.apply(x, alpha, kernels, scheme)
    else:
        y = _Convolution.apply(x, g, scheme)
    return y


def _gains(x: Tensor, g: Filter) -> bool:
    """In bf16 only frozen kernels are worth transforming. AMX is unmeasured, and so left to oneDNN."""
    if x.dtype == torch.bfloat16:
        return isinstance(g, Multiplied) and not torch.cpu._is_amx_tile_supported()
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, g: Tensor, scheme: _Scheme) -> Tensor:
        tiles, kernels = to_points(x, scheme.input), to_points(g, scheme.kernel)
        ctx.save_for_backward(tiles, kernels)
        ctx.scheme = scheme
        return to_pixels(tiles @ kernels.mT, scheme.output, len(x), x.shape[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (tiles, kernels), scheme = ctx.saved_tensors, ctx.scheme
        products, dx, dg = to_points(dy, scheme.output), None, None
        if ctx.needs_input_grad[0]:
            dx = to_pixels(products @ kernels, scheme.input, len(dy), dy.shape[2:])
        if ctx.needs_input_grad[1]:
            dg = to_pixels(products.mT @ tiles, scheme.kernel, dy.shape[1], torch.Size((3, 3)))
        return dx, dg, None


class _MultipliedConvolution(torch.autograd.Function):
    """α commutes with the transform, so it can scale the frozen kernels, a few points at a time.

    Those stay in the cache. Late layers' kernels and their gradients, made whole, would go through memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, kernels: Tensor, scheme: _Scheme) -> Tensor:
        tiles = to_points(x, scheme.input)
        ctx.save_for_backward(tiles, alpha, kernels)
        ctx.scheme = scheme
        products = tiles.new_empty(*tiles.shape[:2], len(alpha))
        for scratch, frozen, own_tiles, own_products in _in_turns(kernels, tiles, products):
            torch.bmm(own_tiles, torch.mul(frozen, alpha, out=scratch).mT, out=own_products)
        return to_pixels(products, scheme.output, len(x), x.shape[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (tiles, alpha, kernels), scheme = ctx.saved_tensors, ctx.scheme
        products, d_tiles = to_points(dy, scheme.output), torch.empty_like(tiles)
        for_x, for_alpha = ctx.needs_input_grad[:2]
        sums = alpha.new_zeros(_points_a_turn(kernels), *alpha.shape)
        for scratch, frozen, own_tiles, own_products, own_d in _in_turns(kernels, tiles, products, d_tiles):
            if for_x:
                torch.bmm(own_products, torch.mul(frozen, alpha, out=scratch), out=own_d)
            if for_alpha:
                sums[: len(frozen)].addcmul_(torch.bmm(own_products.mT, own_tiles, out=scratch), frozen)
        dx = to_pixels(d_tiles, scheme.input, len(dy), dy.shape[2:]) if for_x else None
        return dx, sums.sum(0) if for_alpha else None, None, None


def _points_a_turn(kernels: Tensor) -> int:
    return min(len(kernels), max(1, torch.get_num_threads() * CACHED // kernels[0].numel()))


def _in_turns(kernels: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Room for a few points' kernels, and those points' part of each tensor."""
    scratch = torch.empty_like(kernels[: _points_a_turn(kernels)])
    for parts in zip(*(x.split(len(scratch)) for x in (kernels, *others)), strict=True):
        yield scratch[: len(parts[0])], *parts
