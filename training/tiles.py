"""Linear maps of an image's tiles, in fp32 or bf16."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import config, njit, prange, set_num_threads
from torch import Tensor

from modulation.engines.cpu.kernels import ON_DISK, Array, narrowed


class Transform(NamedTuple):
    matrix: Array  # [points, pixels] along a tile's side, and at most six of each
    step: int  # from one tile to the next
    margin: int = 0  # how far the first tile starts outside the image

    def tiles(self, size: Sequence[int]) -> tuple[int, int]:
        """How many cover an image, down and across."""
        return math.ceil(size[0] / self.step), math.ceil(size[1] / self.step)


def to_points(maps: Tensor, transform: Transform) -> Tensor:
    """[B, C, H, W] to [points², B · tiles, C]: matrix · tile · matrixᵀ, of maps padded with zeros."""
    images, channels, *size = maps.shape
    points, (down, across) = len(transform.matrix), transform.tiles(size)
    tiles = maps.new_empty(points, points, images * down * across, channels)
    _spread(_array(maps.permute(0, 2, 3, 1).contiguous()), *transform, down, across, _array(tiles))
    return tiles.flatten(0, 1)


def to_pixels(tiles: Tensor, transform: Transform, images: int, size: torch.Size) -> Tensor:
    """The transpose of `to_points`, so tiles add up where they overlap. The result is channels last."""
    points, maps = len(transform.matrix), tiles.new_empty(images, *size, tiles.shape[2])
    transposed = np.ascontiguousarray(transform.matrix.T)
    square = _array(tiles.unflatten(0, (points, points)))
    _collect(square, transposed, *transform[1:], *transform.tiles(size), _array(maps))
    return maps.permute(0, 3, 1, 2)


def use_torchs_threads() -> None:
    """Give the kernels as many threads as torch has."""
    threads = torch.get_num_threads()
    set_num_threads(min(threads, config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != threads:  # numba starts by giving their common OpenMP every core
        torch.set_num_threads(threads)


def _array(x: Tensor) -> Array:
    """numba has no bf16, so that goes as its bits."""
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).detach().numpy()


_inline = njit(fastmath=True, error_model="numpy", forceinline=True)


@_inline
def _widened(value: Any) -> np.float32:
    if isinstance(value, np.uint16):
        return np.uint32(np.uint32(value) << 16).view(np.float32)
    return np.float32(value)


@_inline
def _term(weights: Array, k: int, first: int, rows: int) -> tuple[np.float32, np.uint64]:
    """A weight and the row that it is for. One that has no row is zero, for a row that has been written."""
    last = min(len(weights), rows - first) - 1
    inside = max(0, -first) <= k <= last
    return weights[k] if inside else np.float32(0), np.uint64(first + (k if inside else last))


@_inline
def _mix(target: Array, keep: bool, weights: Array, source: Array, first: int, at: int) -> None:
    """target = Σ weights[k] · source[first + k, at], plus what it was if `keep`. One pass writes it."""
    (a, i), (b, j) = _term(weights, 0, first, len(source)), _term(weights, 1, first, len(source))
    (c, k), (d, m) = _term(weights, 2, first, len(source)), _term(weights, 3, first, len(source))
    (e, n), (f, p) = _term(weights, 4, first, len(source)), _term(weights, 5, first, len(source))
    t = np.uint64(at)
    for x in range(np.uint64(len(target))):
        total = a * _widened(source[i, t, x]) + b * _widened(source[j, t, x]) + c * _widened(source[k, t, x])
        total += d * _widened(source[m, t, x]) + e * _widened(source[n, t, x]) + f * _widened(source[p, t, x])
        if keep:
            total += _widened(target[x])
        target[x] = narrowed(total, target[x])


_kernel = njit(parallel=True, nogil=True, fastmath=True, error_model="numpy", cache=ON_DISK)


@_kernel
def _spread(maps: Array, matrix: Array, step: int, margin: int, down: int, across: int, tiles: Array) -> None:
    images, height, width, channels = maps.shape
    rows = maps.reshape(images, height, 1, width * channels)
    for image in prange(images):
        line = np.empty(width * channels, np.float32)
        pixels = line.reshape(width, 1, channels)
        for row in range(down):
            for i in range(len(matrix)):
                _mix(line, False, matrix[i], rows[image], row * step - margin, 0)
                for column in range(across):
                    tile = (image * down + row) * across + column
                    for j in range(len(matrix)):
                        _mix(tiles[i, j, tile], False, matrix[j], pixels, column * step - margin, 0)


@_kernel
def _collect(
    tiles: Array, matrix: Array, step: int, margin: int, down: int, across: int, maps: Array
) -> None:
    images, height, width, channels = maps.shape
    side, points = matrix.shape
    rows, shared = maps.reshape(images, height, width * channels), side - step
    for image in prange(images):
        lines = np.empty((points, 1, width * channels), np.float32)
        pixels = lines.reshape(points, width, channels)
        for row in range(down):
            for i in range(points):
                for column in range(across):
                    tile, left = (image * down + row) * across + column, column * step - margin
                    for q in range(max(0, -left), min(side, width - left)):
                        _mix(pixels[i, left + q], column > 0 and q < shared, matrix[q], tiles[i], 0, tile)
            top = row * step - margin
            for p in range(max(0, -top), min(side, height - top)):
                _mix(rows[image, top + p], row > 0 and p < shared, matrix[p], lines, 0, 0)
