"""The loops that torch has no single operator for. numba vectorises them, and they run without the GIL."""

import os
from typing import Any

import numpy as np
from numba import njit

from modulation.quantisation import ACTIVATION_LEVELS, PAIR_LEVELS, STEM_LEVELS, WEIGHT_LEVELS

Array = np.ndarray[Any, Any]

RUN = 64
"""Packed weights are written in runs of this many."""
TAP_LEVELS = 32767
"""For int8, the backbone's taps are kept as int16, with this for the largest in each kernel."""
ON_DISK = "TESTS_SHARE_KERNELS" in os.environ
"""numba's cache takes no locks and misses changes in other files, so it suits only a fresh folder."""

_kernel = njit(nogil=True, error_model="numpy", cache=ON_DISK)
_inline = njit(inline="always")


@_inline
def _to_bf16(value: np.float32) -> np.uint16:
    bits = np.float32(value).view(np.uint32)
    return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)  # to nearest, ties to even


@_inline
def _to_int8(value: np.float32) -> np.int8:
    # No value is out of range, but x86 narrows with saturation in a quarter of the instructions.
    return np.int8(min(max(np.int32(np.rint(value)), np.int32(-128)), np.int32(127)))


@njit(forceinline=True)
def narrowed(value: np.float32, like: Any) -> Any:
    """`value` in the type of `like`, where uint16 stands for bf16."""
    if isinstance(like, np.uint16):
        return _to_bf16(value)
    if isinstance(like, np.int8):
        return _to_int8(value)
    return value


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
                packed[target, j] = narrowed(gathered[j] * np.float32(taps[source, j]), packed[target, j])
        start = ends[group]


@_kernel
def reorder(weights: Array, sources: Array, targets: Array, packed: Array) -> None:
    """Fill each run of `packed` with the weights at its sources, and with zeros where those are -1."""
    for run in range(len(targets)):
        target = targets[run]
        for j in range(RUN):
            source = sources[run, j]
            packed[target, j] = weights[np.uint32(source)] if source >= 0 else 0


@_inline
def _magnitude(value: np.float32) -> np.int32:
    """As an integer, which has the same order and whose maximum vectorises."""
    return np.int32(np.float32(value).view(np.int32) & 0x7FFFFFFF)


@_inline
def _largest(row: Array) -> float:
    largest = np.int32(0)
    for n in range(len(row)):
        largest = max(largest, _magnitude(row[n]))
    return float(np.int32(largest).view(np.float32))


@_inline
def _largest_pair(row: Array) -> float:
    largest = np.int32(0)
    for n in range(len(row) // 2):
        largest = max(largest, _magnitude(abs(row[2 * n]) + abs(row[2 * n + 1])))
    return float(np.int32(largest).view(np.float32))


@_inline
def _levels_per_unit(largest: float, last_level: int, gains: Array, scales: Array, m: int) -> float:
    """What puts channel m's `largest` on the `last_level`, with the sign of its gain.

    `scales` receives the step between levels times the size of BatchNorm's gain.
    """
    step = max(largest, 1e-30) / last_level
    scales[m] = max(step * abs(gains[m]), 1e-30)
    return float(np.sign(gains[m]) / step)


@_inline
def _levels_for(row: Array, paired: bool, gains: Array, scales: Array, m: int) -> float:
    """The same for a row's largest value, or its largest pair of neighbours."""
    largest, last = (_largest_pair(row), PAIR_LEVELS) if paired else (_largest(row), WEIGHT_LEVELS)
    return _levels_per_unit(largest, last, gains, scales, m)


@_kernel
def spread_over_levels(alpha: Array, peaks: Array, paired: bool, gains: Array, scales: Array) -> None:
    """Rescale α, [M, N], so that times the int16 taps it gives levels. `peaks` is max|f| over the taps."""
    for m in range(len(alpha)):
        row = alpha[m]
        for n in range(len(row)):
            row[n] *= peaks[m, n]
        factor = np.float32(_levels_for(row, paired, gains, scales, m) / TAP_LEVELS)
        for n in range(len(row)):
            row[n] *= factor


@_kernel
def round_to_levels(g: Array, paired: bool, gains: Array, scales: Array, levels: Array) -> None:
    """A whole filter, [M, N, K, K], in int8."""
    peaks, taps = np.empty(g.shape[1], np.int32), np.uint64(g.shape[2] * g.shape[3])
    for m in range(len(g)):
        row, rounded = g[m].reshape(-1), levels[m].reshape(-1)
        if paired:
            for n in range(np.uint64(len(peaks))):
                peak = np.int32(0)
                for tap in range(taps):
                    peak = max(peak, _magnitude(row[n * taps + tap]))
                peaks[n] = peak
        factor = np.float32(_levels_for(peaks.view(np.float32) if paired else row, paired, gains, scales, m))
        for n in range(len(row)):
            rounded[n] = _to_int8(row[n] * factor)


@_kernel
def diffuse_to_levels(g: Array, gains: Array, scales: Array, levels: Array) -> None:
    """A stem, [M, N, K, K], in int8. Each tap makes up for the errors of those above it and to its left.

    So a kernel's errors cancel wherever the image is smooth.
    """
    errors = np.zeros((g.shape[2] + 1, g.shape[3] + 1), np.float32)  # of the sum of the taps up to each
    for m in range(len(g)):
        factor = np.float32(_levels_per_unit(_largest(g[m].reshape(-1)), STEM_LEVELS, gains, scales, m))
        for n, i, j in np.ndindex(g.shape[1:]):
            wanted = g[m, n, i, j] * factor + errors[i, j + 1] - errors[i, j] + errors[i + 1, j]
            levels[m, n, i, j] = _to_int8(wanted)
            errors[i + 1, j + 1] = wanted - np.rint(wanted)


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
