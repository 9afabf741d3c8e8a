"""The loops that torch has no single operator for. numba vectorises them, and they run without the GIL."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit

from modulation.quantisation import ACTIVATION_LEVELS, WEIGHT_LEVELS

Array = np.ndarray[Any, Any]

RUN = 64
"""Packed weights are written in runs of this many."""
TAP_LEVELS = 32767
"""For int8, the backbone's taps are kept as int16, with this for the largest in each kernel."""

_kernel = njit(nogil=True, error_model="numpy")
_inline = njit(inline="always")


@_inline
def _to_fp32(value: np.float32) -> np.float32:
    return value


@_inline
def _to_bf16(value: np.float32) -> np.uint16:
    bits = np.float32(value).view(np.uint32)
    return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)  # to nearest, ties to even


@_inline
def _to_int8(value: np.float32) -> np.int8:
    # No value is out of range, but x86 narrows with saturation in a quarter of the instructions.
    return np.int8(min(max(np.int32(np.rint(value)), np.int32(-128)), np.int32(127)))


def _modulator(convert: Callable[[Any], Any]) -> Callable[..., None]:
    @_kernel
    def modulate(
        alpha: Array,
        bases: Array,
        patterns: Array,
        offsets: Array,
        ends: Array,
        targets: Array,
        taps: Array,
        packed: Array,
    ) -> None:
        """packed = α · f. Each group of runs gathers its α once, for all its taps; see packing.Packing."""
        gathered = np.empty(RUN, np.float32)
        units = gathered.view(alpha.dtype)  # α may come as units of several values that move together
        start = 0
        for group in range(len(bases)):
            base, pattern = bases[group], patterns[group]
            for j in range(len(units)):
                units[j] = alpha[base + offsets[pattern, j]]
            for run in range(start, ends[group]):
                source, target = np.uint64(run), targets[run]
                for j in range(RUN):
                    packed[target, j] = convert(gathered[j] * np.float32(taps[source, j]))
            start = ends[group]

    return modulate


modulate_fp32, modulate_bf16, modulate_int8 = map(_modulator, (_to_fp32, _to_bf16, _to_int8))


@_kernel
def reorder(weights: Array, sources: Array, targets: Array, packed: Array) -> None:
    """Fill each run of `packed` with the weights at its sources, and with zeros where those are -1."""
    for run in range(len(targets)):
        target = targets[run]
        for j in range(RUN):
            source = sources[run, j]
            packed[target, j] = weights[np.uint32(source)] if source >= 0 else 0


@_inline
def _levels_per_unit(row: Array, gains: Array, scales: Array, m: int) -> float:
    """What puts the largest of channel m's weights on the last int8 level, with the sign of its gain.

    `scales` receives the step between levels times the size of BatchNorm's gain.
    """
    largest = np.int32(0)
    for n in range(len(row)):
        # Magnitudes have the same order as integers, whose maximum vectorises.
        largest = max(largest, np.int32(np.float32(row[n]).view(np.int32) & 0x7FFFFFFF))
    step = max(float(np.int32(largest).view(np.float32)), 1e-30) / WEIGHT_LEVELS
    scales[m] = max(step * abs(gains[m]), 1e-30)
    return float(np.sign(gains[m]) / step)


@_kernel
def spread_over_levels(alpha: Array, peaks: Array, gains: Array, scales: Array) -> None:
    """Rescale α, [M, N], so that times the int16 taps it gives levels. `peaks` is max|f| over the taps."""
    for m in range(len(alpha)):
        row = alpha[m]
        for n in range(len(row)):
            row[n] *= peaks[m, n]
        factor = np.float32(_levels_per_unit(row, gains, scales, m) / TAP_LEVELS)
        for n in range(len(row)):
            row[n] *= factor


@_kernel
def round_to_levels(g: Array, gains: Array, scales: Array, levels: Array) -> None:
    """A whole filter, [M, N · K · K], in int8."""
    for m in range(len(g)):
        factor = np.float32(_levels_per_unit(g[m], gains, scales, m))
        for n in range(g.shape[1]):
            levels[m, n] = _to_int8(g[m, n] * factor)


@_kernel
def normalise_to_levels(x: Array, scale: Array, shift: Array, step: float, levels: Array) -> None:
    """levels = relu(x · scale + shift) / step, on [pixels, channels]. x may have further channels."""
    inverse, top = np.float32(1 / step), np.float32(ACTIVATION_LEVELS)
    for pixel in range(levels.shape[0]):
        for c in range(levels.shape[1]):
            value = (x[pixel, c] * scale[c] + shift[c]) * inverse
            value = value if value > 0 else np.float32(0)
            levels[pixel, c] = np.int32(np.rint(value if value < top else top))


@_kernel
def max_pool_levels(
    x: Array, kernel: tuple[int, int], stride: tuple[int, int], padding: tuple[int, int], y: Array
) -> None:
    """Max pooling of uint8 [B, H, W, C]: down the rows, then across them, each in one long loop."""
    images, height, width, channels = x.shape
    rows = x.reshape(images, height, width * channels)
    tallest = np.zeros((width + 2 * padding[1]) * channels, np.uint8)  # no level is below the padding's 0
    inside = tallest[padding[1] * channels :][: width * channels]
    widest = np.empty(len(tallest) - (kernel[1] - 1) * channels, np.uint8)
    for image in range(images):
        for row in range(y.shape[1]):
            top = row * stride[0] - padding[0]
            inside[:] = 0
            for i in range(max(top, 0), min(top + kernel[0], height)):
                _raise_to(inside, rows[image, i])
            widest[:] = 0
            for j in range(kernel[1]):
                _raise_to(widest, tallest[j * channels :])
            for column in range(y.shape[2]):
                first = np.uint64(column * stride[1] * channels)
                for c in range(np.uint64(channels)):
                    y[image, row, column, c] = widest[first + c]


@_inline
def _raise_to(best: Array, values: Array) -> None:
    for i in range(len(best)):
        best[i] = max(best[i], values[i])
