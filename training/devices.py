"""Where training runs, and in which precision."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from modulation.allocator import keep_freed_memory
from modulation.cores import usable_cores
from training.errors import TrainingError


def find_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise TrainingError(f"there is no device {name!r}; choose auto, cpu, cuda or cuda:N")
    index, gpus = int(match[1] or 0), torch.cuda.device_count()
    if index >= gpus:
        raise TrainingError(f"cannot train on {name}: PyTorch sees {gpus} GPU(s); try --device auto")
    return torch.device("cuda", index)


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Train within the container's cores, and repeatably. Running out of memory raises TrainingError."""
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if device.type == "cpu":
        keep_freed_memory()
    try:
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            yield
    except (MemoryError, RuntimeError) as error:
        # torch's allocator for the CPU has no type of error of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise TrainingError(f"{device} ran out of memory; lower --batch-size or --image-size") from error
        raise


def fast_dtype(device: torch.device) -> torch.dtype:
    """The narrowest type that the device multiplies in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
