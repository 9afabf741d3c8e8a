"""3×3 convolutions for training on a CPU, with a quarter of the multiplications (Lavin and Gray, 2016).

A tile d of the input and a kernel g give the tile Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A of the output. Summed over the
channels, the ⊙ is one matrix product for each of its points. All three transforms are `_spread`, and all
their gradients are its transpose, `_collect`. oneDNN has no such algorithm for AVX2, nor any for training.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import config, njit, prange, set_num_threads
from torch import Tensor

from modulation.plan import Conv
from modulation.unfused import convolve

Array = np.ndarray[Any, Any]

FEWEST_CHANNELS = 32
"""With fewer, the transforms take longer than the products that they save."""
CACHED = 1 << 18  # weights that a thread works on at a time


class _Transform(NamedTuple):
    matrix: Array  # [points, pixels along a tile's side]
    step: int  # from one tile to the next
    margin: int = 0  # how far the first tile starts outside the image


class _Scheme(NamedTuple):
    input: _Transform
    kernel: _Transform
    output: _Transform


def _toom_cook(*finite: float) -> _Scheme:
    """The scheme that evaluates polynomials at these points and at infinity."""
    points = len(finite) + 1

    def powers(terms: int) -> Array:
        return np.vstack([np.vander(finite, terms, increasing=True), np.eye(terms)[-1]])

    matrices = np.linalg.inv(powers(points)).T.round(12), powers(3), powers(points - 2)
    inputs, kernel, output = (np.ascontiguousarray(matrix, np.float32) for matrix in matrices)
    return _Scheme(_Transform(inputs, points - 2, 1), _Transform(kernel, 3), _Transform(output, points - 2))


_FOURS, _THREES = _toom_cook(0, 1, -1, 2, -0.5), _toom_cook(0, 1, -1, 2)
# An image of two pixels a side is one tile whose margin is all zeros, and three points are enough.
_WHOLE_TWOS = _Scheme(
    _Transform(np.array([[1, 1], [0, 1], [1, 0]], np.float32), 2),
    _Transform(np.array([[0, 1, 0], [0, -1, 1], [1, -1, 0]], np.float32), 3),
    _Transform(np.array([[1, 1], [1, 0], [0, 1]], np.float32), 2),
)


class Frozen:
    """A filter that never changes, and so is transformed once for each scheme."""

    def __init__(self, f: Tensor) -> None:
        self.f = f
        self._kernels: dict[int, Tensor] = {}

    def kernels(self, scheme: _Scheme) -> Tensor:
        """[points², M, N]."""
        points = len(scheme.kernel.matrix)
        if points not in self._kernels:
            self._kernels[points] = _to_points(self.f, scheme.kernel)
        return self._kernels[points]


class Multiplied(NamedTuple):
    """The filter α · f, not yet multiplied out."""

    alpha: Tensor  # [M, N]
    frozen: Frozen

    def dense(self) -> Tensor:
        return self.frozen.f * self.alpha[:, :, None, None]


Filter = Tensor | Multiplied


def fast_convolve(conv: Conv, x: Tensor, g: Filter) -> Tensor:
    """As `modulation.unfused.convolve`, to within fp32's rounding."""
    plain = (conv.shape[2:], conv.stride, conv.padding, conv.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))
    wide = conv.groups == 1 and min(conv.shape[:2]) >= FEWEST_CHANNELS
    if not (plain and wide and x.is_cpu and x.dtype == torch.float32) or torch.is_autocast_enabled("cpu"):
        return convolve(conv, x, g.dense() if isinstance(g, Multiplied) else g)
    use_torchs_threads()
    side = max(x.shape[2:])
    scheme = _WHOLE_TWOS if side <= 2 else _THREES if side in (3, 5, 6, 9) else _FOURS
    if isinstance(g, Multiplied):
        y: Tensor = _MultipliedConvolution.apply(x, g.alpha, g.frozen.kernels(scheme), scheme)
    else:
        y = _Convolution.apply(x, g, scheme)
    return y


def use_torchs_threads() -> None:
    """Give the kernels as many threads as torch has."""
    threads = torch.get_num_threads()
    set_num_threads(min(threads, config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # numba starts by giving their common OpenMP every core
        torch.set_num_threads(threads)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, g: Tensor, scheme: _Scheme) -> Tensor:
        tiles, kernels = _to_points(x, scheme.input), _to_points(g, scheme.kernel)
        ctx.save_for_backward(tiles, kernels)
        ctx.scheme = scheme
        return _to_pixels(tiles @ kernels.mT, scheme.output, len(x), x.shape[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (tiles, kernels), scheme = ctx.saved_tensors, ctx.scheme
        products, dx, dg = _to_points(dy, scheme.output), None, None
        if ctx.needs_input_grad[0]:
            dx = _to_pixels(products @ kernels, scheme.input, len(dy), dy.shape[2:])
        if ctx.needs_input_grad[1]:
            dg = _to_pixels(products.mT @ tiles, scheme.kernel, dy.shape[1], torch.Size((3, 3)))
        return dx, dg, None


class _MultipliedConvolution(torch.autograd.Function):
    """α commutes with the transform, so it can scale the frozen kernels, a few points at a time.

    Those stay in the cache. Late layers' kernels and their gradients, made whole, would go through memory.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, kernels: Tensor, scheme: _Scheme) -> Tensor:
        tiles = _to_points(x, scheme.input)
        ctx.save_for_backward(tiles, alpha, kernels)
        ctx.scheme = scheme
        products = tiles.new_empty(*tiles.shape[:2], len(alpha))
        for scratch, frozen, own_tiles, own_products in _in_turns(kernels, tiles, products):
            torch.bmm(own_tiles, torch.mul(frozen, alpha, out=scratch).mT, out=own_products)
        return _to_pixels(products, scheme.output, len(x), x.shape[2:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (tiles, alpha, kernels), scheme = ctx.saved_tensors, ctx.scheme
        products, d_tiles = _to_points(dy, scheme.output), torch.empty_like(tiles)
        for_x, for_alpha = ctx.needs_input_grad[:2]
        sums = alpha.new_zeros(_points_a_turn(kernels), *alpha.shape)
        for scratch, frozen, own_tiles, own_products, own_d in _in_turns(kernels, tiles, products, d_tiles):
            if for_x:
                torch.bmm(own_products, torch.mul(frozen, alpha, out=scratch), out=own_d)
            if for_alpha:
                sums[: len(frozen)].addcmul_(torch.bmm(own_products.mT, own_tiles, out=scratch), frozen)
        dx = _to_pixels(d_tiles, scheme.input, len(dy), dy.shape[2:]) if for_x else None
        return dx, sums.sum(0) if for_alpha else None, None, None


def _points_a_turn(kernels: Tensor) -> int:
    return min(len(kernels), max(1, torch.get_num_threads() * CACHED // kernels[0].numel()))


def _in_turns(kernels: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Room for a few points' kernels, and those points' part of each tensor."""
    scratch = torch.empty_like(kernels[: _points_a_turn(kernels)])
    for parts in zip(*(x.split(len(scratch)) for x in (kernels, *others)), strict=True):
        yield scratch[: len(parts[0])], *parts


def _to_points(maps: Tensor, transform: _Transform) -> Tensor:
    """[B, C, H, W] to [points², B · tiles, C]."""
    images, channels, height, width = maps.shape
    points, down, across = len(transform.matrix), -(-height // transform.step), -(-width // transform.step)
    spread = torch.empty(points, points, images, down, across, channels)
    _spread(maps.detach().permute(0, 2, 3, 1).contiguous().numpy(), *transform, spread.numpy())
    return spread.view(points * points, -1, channels)


def _to_pixels(spread: Tensor, transform: _Transform, images: int, size: torch.Size) -> Tensor:
    """The transpose of `_to_points`. The result is channels last."""
    points, channels = len(transform.matrix), spread.shape[2]
    maps = torch.empty(images, channels, *size, memory_format=torch.channels_last)
    tiles = spread.view(points, points, images, -(-size[0] // transform.step), -1, channels)
    _collect(tiles.numpy(), *transform, maps.permute(0, 2, 3, 1).numpy())
    return maps


_kernel = njit(parallel=True, nogil=True, fastmath=True, error_model="numpy")


@njit(inline="always")
def _add(target: Array, weight: np.float32, source: Array) -> None:
    for k in range(len(target)):
        target[k] += weight * source[k]


@_kernel
def _spread(maps: Array, matrix: Array, step: int, margin: int, tiles: Array) -> None:
    """tiles[:, :, image, row, column] = matrix · tile · matrixᵀ, for maps [B, H, W, C] padded with zeros."""
    images, height, width, channels = maps.shape
    points, side = matrix.shape
    for image in prange(images):
        line = np.empty((width, channels), np.float32)
        for row in range(tiles.shape[3]):
            top = row * step - margin
            for i in range(points):
                line[:] = 0
                for p in range(max(0, -top), min(side, height - top)):
                    if matrix[i, p]:
                        _add(line.reshape(-1), matrix[i, p], maps[image, top + p].reshape(-1))
                for column in range(tiles.shape[4]):
                    left = column * step - margin
                    for j in range(points):
                        point = tiles[i, j, image, row, column]
                        point[:] = 0
                        for q in range(max(0, -left), min(side, width - left)):
                            if matrix[j, q]:
                                _add(point, matrix[j, q], line[left + q])


@_kernel
def _collect(tiles: Array, matrix: Array, step: int, margin: int, maps: Array) -> None:
    """Each tile of the maps = matrixᵀ · its points · matrix. Where tiles overlap, they add up."""
    images, height, width, channels = maps.shape
    points, side = matrix.shape
    for image in prange(images):
        line = np.empty((width, channels), np.float32)
        maps[image] = 0
        for row in range(tiles.shape[3]):
            top = row * step - margin
            for i in range(points):
                line[:] = 0
                for column in range(tiles.shape[4]):
                    left = column * step - margin
                    for j in range(points):
                        for q in range(max(0, -left), min(side, width - left)):
                            if matrix[j, q]:
                                _add(line[left + q], matrix[j, q], tiles[i, j, image, row, column])
                for p in range(max(0, -top), min(side, height - top)):
                    if matrix[i, p]:
                        _add(maps[image, top + p].reshape(-1), matrix[i, p], line.reshape(-1))
