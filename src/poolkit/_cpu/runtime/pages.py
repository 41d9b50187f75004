"""Large pages for fresh outputs. On small ones, the first touch costs more than the kernel."""

import ctypes
import mmap
import sys

LARGE = 2 << 20

MADV_HUGEPAGE = 14  # several builds of Python lack the name


def prefer_large(address: int, size: int) -> None:
    """Ask for large pages, as NumPy does for its arrays. A refusal does not matter."""
    if sys.platform == "linux":
        start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        _madvise(start, address + size - start, MADV_HUGEPAGE)


if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
