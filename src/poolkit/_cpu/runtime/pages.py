"""Large pages for fresh outputs. On small ones, the first touch costs more than the kernel."""

import ctypes
import mmap
import sys

LARGE = 2 << 20


def prefer_large(address: int, size: int) -> None:
    """What NumPy does for its own arrays. It is advice, so a refusal does not matter."""
    if sys.platform == "linux":
        start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        _madvise(start, address + size - start, mmap.MADV_HUGEPAGE)


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
