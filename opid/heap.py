"""Settings of the allocator and the collector that save time."""

import ctypes
import gc
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # from malloc.h
# Larger blocks are still unmapped, since an aligned block may not fit the hole left by another of its size.
LARGEST_KEPT = 120 << 20


def set_allocator(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def keep_freed_memory() -> None:
    """For tensors on a CPU. By default glibc unmaps it, and page faults add a third to a pass."""
    set_allocator(TRIM_THRESHOLD, -1)
    set_allocator(MMAP_THRESHOLD, 32 << 20)  # the most that glibc takes before 2.35
    set_allocator(MMAP_THRESHOLD, LARGEST_KEPT)


def collect_rarely() -> None:
    """Walking the objects of torch and transformers again and again slows starting up."""
    gc.set_threshold(100_000)
