"""What glibc does with memory that has been freed."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and faulting it back takes a fifth of a training step.

    This holds for the whole process, and cannot be undone.
    """
    if GLIBC:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Give free pages back to the kernel. glibc by itself keeps all that lie below a block still in use."""
    if GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
