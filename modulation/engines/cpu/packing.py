"""Modulate a filter straight into oneDNN's packed layout, whatever that layout is."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from modulation.engines.cpu import kernels, onednn
from modulation.engines.cpu.kernels import RUN, Array
from modulation.errors import EngineError
from modulation.plan import Conv, Pair

_ELEMENTS: dict[torch.dtype, type] = {
    torch.float32: np.float32,
    torch.bfloat16: np.uint16,
    torch.int8: np.int8,
}
_DIGIT_BITS = 7  # the most that both int8 and bf16 hold exactly


def learn_order(conv: Conv, dtype: torch.dtype, size: Pair) -> Array:
    """For each packed position, the flat index of the weight that lies there, or -1 for padding.

    Found by having oneDNN pack the digits of each weight's own index.
    """
    numbers = torch.arange(1, math.prod(conv.shape) + 1, dtype=torch.int32).view(conv.shape)
    order = torch.tensor(-1, dtype=torch.int32)
    for shift in range(0, numbers.numel().bit_length(), _DIGIT_BITS):
        packed = onednn.pack(conv, (numbers >> shift & (1 << _DIGIT_BITS) - 1).to(dtype), size)
        order = order + (torch.from_numpy(onednn.memory_of(packed)).view(dtype).int() << shift)
    found = order.numpy()
    seen = np.zeros(numbers.numel() + 1, bool)
    seen[found.clip(-1, numbers.numel() - 1)] = True
    if not seen[:-1].all() or (found != -1).sum() != numbers.numel():
        raise EngineError(f"oneDNN's layout for {conv.name} is not a reordering of its weights")
    return found


class Packing:
    """A recipe for writing α · f in one packed order.

    The buffer is cut into runs. In a blocked layout the runs for a block's K × K taps need the same α, so
    they form a group; and nearly all groups pick their α by one pattern of offsets from a base.
    """

    def __init__(self, order: Array, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self._element = _ELEMENTS[dtype]
        self._length = len(order)
        runs = np.pad(order, (0, -len(order) % RUN), constant_values=-1).reshape(-1, RUN)
        pairs = runs.clip(0) // (shape[2] * shape[3])  # indices into α; padding has f = 0, so any will do
        # int8 layouts keep four input channels together, which can then be gathered as one 16-byte number.
        fours = pairs.reshape(len(runs), -1, 4)
        together = not (fours[..., 0] % 4).any() and (np.diff(fours) == 1).all()
        self._unit: type = np.complex128 if together else np.float32
        pairs = fours[..., 0] // 4 if together else pairs
        first, group_of = _distinct_rows(pairs)
        bases = pairs[first].min(1)
        relative = pairs[first] - bases[:, None]
        distinct, patterns = _distinct_rows(relative)
        targets = group_of.argsort(kind="stable")
        self._sources = runs[targets]
        # Unsigned indices spare the kernel a test for negative ones.
        recipe = bases, patterns, relative[distinct], np.bincount(group_of).cumsum(), targets
        self._recipe = [part.astype(np.uint32) for part in recipe]

    def arrange(self, f: Tensor) -> Array:
        """A filter's taps in the order in which `write` reads them."""
        flat = f.flatten().numpy()
        arranged: Array = np.append(flat, flat.dtype.type(0))[self._sources]
        return arranged

    def write(self, alpha: Array, taps: Array, memory: Array) -> None:
        """Overwrite every byte of a packed filter's memory with α, fp32 [M, N], times arranged taps."""
        self._fill(memory, kernels.modulate, alpha.reshape(-1).view(self._unit), *self._recipe, taps)

    def place(self, weights: Tensor, memory: Array) -> None:
        """The same with finished weights, of the packed type and in their own shape."""
        flat: Array = weights.flatten().view(torch.uint8).numpy().view(self._element)
        self._fill(memory, kernels.reorder, flat, self._sources, self._recipe[-1])

    def _fill(self, memory: Array, kernel: Callable[..., None], *arguments: Array) -> None:
        packed: Array = memory.view(self._element)
        if packed.size != self._length:
            raise EngineError(f"a packed filter has {packed.size} weights where {self._length} were expected")
        whole = packed if packed.size == self._sources.size else np.empty(self._sources.size, self._element)
        kernel(*arguments, whole.reshape(-1, RUN))
        if whole is not packed:
            packed[:] = whole[: packed.size]


def _distinct_rows(rows: Array) -> tuple[Array, Array]:
    """Where each distinct row first stands, and which of them each row is."""
    as_bytes = (
        np.ascontiguousarray(rows, ">u4").view(f"V{4 * rows.shape[1]}").ravel()
    )  # big-endian, so they sort by value
    _, first, inverse = np.unique(as_bytes, return_index=True, return_inverse=True)
    return first, inverse
