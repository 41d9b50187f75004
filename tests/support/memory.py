"""Arrays of any strides that end at guard pages, so that a stray access faults."""

import ctypes
import mmap
import sys

import numpy

from poolkit._problem.layout import Layout, dense_strides

POISON = 0xA5

if sys.platform == "win32":
    _PAGE_NOACCESS = 1

    def _forbid(page, size):
        was = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(page, size, _PAGE_NOACCESS, was)

else:
    _libc = ctypes.CDLL(None)

    def _forbid(page, size):
        assert _libc.mprotect(page, size, 0) == 0


def guarded_bytes(size, at_end=True, align=1):
    """`size` poisoned bytes that touch an inaccessible page at one end."""
    inner = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = numpy.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), numpy.uint8)
    whole[:] = POISON
    for offset in (0, inner + mmap.PAGESIZE):
        _forbid(ctypes.c_void_p(whole.ctypes.data + offset), ctypes.c_size_t(mmap.PAGESIZE))
    start = mmap.PAGESIZE + ((inner - size) // align * align if at_end else 0)
    return whole[start : start + size]


def guarded_array(layout, at_end=True, align=1):
    """The array, and all the bytes from its first to its last."""
    first, end = layout.extent
    raw = guarded_bytes(end - first, at_end, align)
    if 0 in layout.shape:
        return numpy.empty(layout.shape, layout.dtype.numpy), raw
    return numpy.ndarray(layout.shape, layout.dtype.numpy, raw, -first, layout.strides), raw


def random_layout(rng, shape, order, dtype, style):
    """`style` is "dense", "gapped" (views with the innermost axis whole) or "wild"."""
    padded, steps = list(shape), [1] * len(shape)
    for dim in order if style == "wild" else order[:-1] if style == "gapped" else ():
        steps[dim] = rng.choice([1, 1, 2, -1])
        padded[dim] = shape[dim] * abs(steps[dim]) + rng.choice([0, 0, 1, 4])
    if style == "gapped":
        padded[order[-1]] += rng.choice([0, 3, 8])
    strides = dense_strides(padded, order, dtype.size)
    return Layout(shape, tuple(a * b for a, b in zip(strides, steps, strict=True)), dtype)
