"""Runs one domain at a time on each core, from a cache of slots."""

import platform
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch
from threadpoolctl import ThreadpoolController
from torch.nn import functional

from modulation.backbone import Backbone
from modulation.bundle import Bundle
from modulation.cache import Cache, CacheStats
from modulation.cores import usable_cores
from modulation.engines.base import Engine, Output, Work
from modulation.engines.cpu import onednn
from modulation.engines.cpu.int8 import Int8Path
from modulation.engines.cpu.paths import FusedPath, PlainPath
from modulation.engines.cpu.slot import Slot
from modulation.engines.proof import Proof
from modulation.errors import EngineError
from modulation.manifest import Precision
from modulation.plan import Pair
from modulation.quantisation import zero_points

CHUNK_PIXELS = 4 * 224 * 224
"""Images run together up to this many pixels. More would only push activations out of the caches."""


class CpuEngine(Engine):
    def __init__(self, backbone: Backbone, paths: Sequence[PlainPath], slot_bytes: int) -> None:
        """Takes unproved paths, one for each precision, fastest first. `open_cpu_engine` proves them."""
        self.backbone = backbone
        self.name = f"cpu ({', '.join(f'{path.name} {path.precision}' for path in paths)})"
        self.precisions = tuple(path.precision for path in paths)
        self.lanes = usable_cores()
        self._paths = {path.precision: path for path in paths}
        self._slots: Cache[tuple[str, bytes], Slot] = Cache(slot_bytes)
        self._spare: list[Slot] = []  # allocated ahead of the next new domain, while the cache has room
        self._lock = threading.Lock()
        # A slot's vectors, and the tensors that view them.
        self._slot_overhead = sum(
            20 * len(channels) + 4096 for channels in backbone.plan.norm_channels.values()
        )
        self._openmp = ThreadpoolController().select(user_api="openmp")
        self._idle_cores = ThreadPoolExecutor(
            self.lanes, "modulate", initializer=self._use_threads, initargs=(1,)
        )

    def run(self, batch: Sequence[Work], *, alone: bool = True) -> list[Output]:
        # Denormal weights would slow Intel's processors many times over, and change no answer.
        torch.set_flush_denormal(True)
        try:
            with self._threads(self.lanes if alone else 1), torch.no_grad():
                return [self._run(work, alone) for work in batch]
        finally:
            torch.set_flush_denormal(False)

    def check(self, bundle: Bundle) -> None:
        with self._threads(1):
            super().check(bundle)

    def forget(self, digests: Collection[str]) -> None:
        with self._lock:
            self._slots.discard(lambda key: key[0] in digests)

    def caches(self) -> dict[str, CacheStats]:
        with self._lock:
            return {"slots": self._slots.stats}

    def _run(self, work: Work, alone: bool) -> Output:
        path, pixels = self._paths[work.precision], torch.tensor(work.pixels)
        size = pixels.shape[1], pixels.shape[2]
        with self._slot(work.bundle, path, size) as slot:
            with slot.lock:
                if slot.digest != work.bundle.digest:
                    self._move_in(work.bundle, path, slot, alone)
            features = torch.cat(
                [
                    path.run(chunk, slot, work.pause)
                    for chunk in pixels.split(_chunks(path, size, len(pixels)))
                ]
            )
            return Output(functional.linear(features, *slot.head).numpy(), features.numpy())

    @contextmanager
    def _slot(self, bundle: Bundle, path: PlainPath, size: Pair) -> Iterator[Slot]:
        """The bundle's slot, or an evicted one to overwrite, or a new one. Nobody evicts it meanwhile."""
        layout = path.layout(size)
        nbytes = layout.nbytes + 4 * bundle.head.numel() + self._slot_overhead
        key = bundle.digest, layout.identity
        with self._lock:
            if (entry := self._slots.hold(key)) is None:
                unused, self._spare = [*self._slots.make_room(nbytes), *self._spare], []
                fitting = [slot for slot in unused if slot.layout == layout]
                slot = fitting[0] if fitting else Slot(self.backbone, layout, path.bias_dtype)
                entry = self._slots.add(key, slot, nbytes)
        try:
            yield entry.value
        finally:
            with self._lock:
                self._slots.release(entry)
                if not self._spare and self._slots.has_room(nbytes) and layout.filters:
                    self._spare = [Slot(self.backbone, layout, path.bias_dtype)]
                    self._idle_cores.submit(_allocate, self._spare[0])

    def _move_in(self, bundle: Bundle, path: PlainPath, slot: Slot, alone: bool) -> None:
        slot.digest = None
        with self._threads(1):
            slot.allocate()
            slot.take_norms_and_head(bundle)
            if int8 := bundle.manifest.int8:
                slot.steps, slot.fine = int8.scales, int8.rounding == "fine"
            adapter, parameters = bundle.adapter, bundle.layer_parameters(self.backbone)
            # Largest first, so that the cores finish together.
            convs = reversed(self.backbone.plan.convs)
            each = self._idle_cores.map if alone and self.lanes > 1 else map
            list(each(lambda conv: path.prepare(conv, adapter, parameters[conv.name], slot), convs))
        slot.digest = bundle.digest

    @contextmanager
    def _threads(self, count: int) -> Iterator[None]:
        before = self._use_threads(count)
        try:
            yield
        finally:
            self._use_threads(before)

    def _use_threads(self, count: int) -> int:
        """Set the calling thread's OpenMP team. torch.set_num_threads would also drop oneDNN's caches."""
        # torch sizes a new thread's team on its first such call, so this comes first.
        before = torch.get_num_threads()
        if count != before:
            for library in self._openmp.lib_controllers:
                library.set_num_threads(count)
        return before


def _allocate(slot: Slot) -> None:
    # A domain that is moving in already allocates for itself, and may need this thread.
    if slot.lock.acquire(blocking=False):
        try:
            slot.allocate()
        finally:
            slot.lock.release()


def _chunks(path: PlainPath, size: Pair, images: int) -> list[int]:
    """How many images to run at a time: powers of two, so that oneDNN has few shapes to plan."""
    most, chunks = max(1, CHUNK_PIXELS // (size[0] * size[1])), []
    while images:
        chunk = 1 << (min(images, most).bit_length() - 1)
        while chunk > 1 and not path.takes_batch(size, chunk):
            chunk //= 2
        chunks.append(chunk)
        images -= chunk
    return chunks


def open_cpu_engine(backbone: Backbone, slot_bytes: int) -> CpuEngine:
    """The fastest path that proves itself, for each precision that this processor runs well."""
    candidates: list[tuple[str, Precision, Callable[[], PlainPath]]] = []
    if platform.machine().lower() in ("x86_64", "amd64"):
        if zero_points(backbone.plan):
            candidates.append((Int8Path.name, "int8", partial(Int8Path, backbone)))
        floats: list[Precision] = ["bf16", "fp32"] if onednn.has_bf16() else ["fp32"]
        candidates += [(FusedPath.name, p, partial(FusedPath, backbone, p)) for p in floats]
    candidates.append((PlainPath.name, "fp32", partial(PlainPath, backbone, "fp32")))

    proof = Proof(backbone)
    paths: dict[Precision, PlainPath] = {}

    def attempt(make: Callable[[], PlainPath], batch: Sequence[Work]) -> list[Output]:
        path = paths[batch[0].precision] = make()
        return CpuEngine(backbone, [path], 0).run(batch, alone=False)

    for name, precision, make in candidates:
        if precision not in paths and not proof.holds(name, precision, partial(attempt, make)):
            paths.pop(precision, None)
    if "fp32" not in paths:
        raise EngineError("no CPU path agrees with the reference; the log says why")
    return CpuEngine(backbone, list(paths.values()), slot_bytes)
