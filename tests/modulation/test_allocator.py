import platform

import psutil
import pytest

from modulation.allocator import release_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked")
def test_holes_among_blocks_in_use_go_back_to_the_kernel():
    blocks = [b"x" * 50_000 for _ in range(2000)]  # each too small to be mapped by itself
    blocks = blocks[::-50]
    before = psutil.Process().memory_info().rss
    release_freed_memory()
    assert before - psutil.Process().memory_info().rss > 50_000_000
