"""glibc allocator settings for training and inference on a CPU."""

import ctypes
import os
import platform

# Parameters of `mallopt`, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def configure_allocator() -> None:
    """Stop glibc from returning large blocks to the OS, which causes page faults in every step.

    Also limit oneDNN's cache to the kernels of one or two steps. The default of about 1,000 kernels
    fragments the heap.
    """
    for variable_name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable_name, "96")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)


def release_memory() -> None:
    """Return free heap pages to the OS with `malloc_trim`. Variable batch shapes fragment the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
