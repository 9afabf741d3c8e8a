"""Which packed layouts oneDNN wants, and the backbone's filters made ready for them.

oneDNN chooses by the input's size, the batch and the number of threads. Given a filter in another layout it
still answers rightly, but reorders it on every call, which can take longer than the convolution.
"""

import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from modulation.engines.cpu import onednn
from modulation.engines.cpu.kernels import Array
from modulation.engines.cpu.packing import Packing, learn_order
from modulation.plan import Conv, Pair

BUDGET_IN_BACKBONES = 5
"""Tenants choose their sizes, so what is learned is bounded: by so many copies of the fp32 filters."""


class PackedFilter(NamedTuple):
    """One of the backbone's filters, made ready for one packed order."""

    packing: Packing
    taps: Array
    blank: Tensor  # a packed filter for slots to copy


@dataclass(frozen=True)
class Layout:
    """Slots with equal layouts can take each other's domains."""

    identity: bytes
    nbytes: int  # of a slot's filters
    # By name. Past the budget a filter is None, and left to oneDNN's own slower packing.
    filters: dict[str, PackedFilter | None] = field(default_factory=dict, compare=False)
    calls: dict[str, tuple[Conv, Pair]] = field(default_factory=dict, compare=False)


class Layouts:
    """Answers hold for the calling thread's number of OpenMP threads."""

    def __init__(
        self,
        dtype: torch.dtype,
        backbone_bytes: int,
        calls: Callable[[Pair], list[tuple[Conv, Pair]]],
        taps: Callable[[Conv], Tensor],
    ) -> None:
        """`calls` gives each convolution and its input's size, as oneDNN gets them for an image's size."""
        self._dtype, self._calls, self._taps = dtype, calls, taps
        self._room = BUDGET_IN_BACKBONES * backbone_bytes
        self._packings: dict[bytes, tuple[Packing, Tensor]] = {}
        self._filters: dict[tuple[str, bytes], PackedFilter] = {}
        self._learning = threading.Lock()
        self._layouts = lru_cache(maxsize=256)(self._learn)
        self._identities = lru_cache(maxsize=4096)(self._identify)

    def of(self, size: Pair) -> Layout:
        """The layout for one image of this size."""
        return self._layouts(size, torch.get_num_threads())

    def serves(self, size: Pair, images: int) -> bool:
        """Whether that layout is also the one for a batch."""
        return self._identities(size, images, torch.get_num_threads()) == self.of(size).identity

    def _probe(self, size: Pair, images: int) -> list[tuple[bytes, int]]:
        """Each filter's packed order and bytes."""
        found: dict[object, tuple[bytes, int]] = {}
        orders = []
        for conv, extent in self._calls(size):
            if (
                key := (conv.shape, conv.stride, conv.padding, conv.dilation, conv.groups, extent)
            ) not in found:
                packed = onednn.pack(conv, torch.zeros(conv.shape, dtype=self._dtype), extent, images)
                found[key] = onednn.layout_of(packed), onednn.memory_of(packed).size
            orders.append(found[key])
        return orders

    def _identify(self, size: Pair, images: int, threads: int) -> bytes:
        return _identity(self._probe(size, images))

    def _learn(self, size: Pair, threads: int) -> Layout:
        orders, calls = self._probe(size, 1), {call[0].name: call for call in self._calls(size)}
        with self._learning:
            filters = {
                name: self._filter(*calls[name], order)
                for name, (order, _) in zip(calls, orders, strict=True)
            }
        return Layout(_identity(orders), sum(nbytes for _, nbytes in orders), filters, calls)

    def _filter(self, conv: Conv, extent: Pair, order: bytes) -> PackedFilter | None:
        if (conv.name, order) not in self._filters and self._room > 0:
            if order not in self._packings:
                sources = learn_order(conv, self._dtype, extent)
                blank = onednn.pack(conv, torch.zeros(conv.shape, dtype=self._dtype), extent)
                self._packings[order] = Packing(sources, conv.shape, self._dtype), blank
                self._room -= sources.nbytes + onednn.memory_of(blank).size
            packing, blank = self._packings[order]
            taps = packing.arrange(self._taps(conv))
            self._filters[conv.name, order] = PackedFilter(packing, taps, blank)
            self._room -= taps.nbytes
        return self._filters.get((conv.name, order))


def _identity(orders: list[tuple[bytes, int]]) -> bytes:
    return hashlib.sha256(b"".join(order for order, _ in orders)).digest()
