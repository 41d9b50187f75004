"""Where an array's elements lie. Strides are in bytes throughout."""

import math
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy

from .dtypes import DType

_MAX_WORK: Any = 100_000  # NumPy's stubs admit only 0 and -1

SHORT_STEPS = -1, 2, 3, 4
"""The steps between elements, such as a flip's or one channel's, that a CPU's vectors can take."""

Order = tuple[int, ...]
"""Dimensions from the outermost in memory to the innermost."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @property
    def order(self) -> Order:
        return memory_order(self.shape, self.strides)

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte and the one past the last, relative to element 0."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + self.dtype.size

    @property
    def has_gaps(self) -> bool:
        """Its extent has more bytes than its elements do."""
        return self.extent[1] - self.extent[0] > math.prod(self.shape) * self.dtype.size

    @property
    def overlaps_itself(self) -> bool:
        """Some dimension steps by less than the ones inside it cover."""
        covered = self.dtype.size
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return 0 not in self.shape
            covered += (size - 1) * stride
        return False


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Broadcast and length-1 dimensions, whose strides say nothing, keep their places."""
    telling = [dim for dim in range(len(shape)) if shape[dim] > 1 and strides[dim] != 0]
    ranked = iter(sorted(telling, key=lambda dim: -abs(strides[dim])))
    return tuple(next(ranked) if dim in telling else dim for dim in range(len(shape)))


def innermost(shape: Sequence[int], order: Order) -> int | None:
    """The last dimension in `order` that has more than one element."""
    return next((dim for dim in reversed(order) if shape[dim] > 1), None)


def dense_strides(shape: Sequence[int], order: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for dim in reversed(order):
        strides[dim] = itemsize
        itemsize *= max(shape[dim], 1)
    return tuple(strides)


def dense(shape: tuple[int, ...], order: Sequence[int], dtype: DType) -> Layout:
    return Layout(shape, dense_strides(shape, order, dtype.size), dtype)


Align = int | Sequence[int]
"""The alignment of all of a job's arrays, or of each."""


def each_alignment(align: Align, arrays: int, most: int) -> tuple[int, ...]:
    """The alignment of each of so many arrays, up to `most`."""
    return tuple(
        [min(each, most) for each in ([align] * arrays if isinstance(align, int) else align)]
    )


def alignment(addresses: Iterable[int], most: int) -> int:
    """The largest power of two, up to `most`, that divides them all."""
    for address in addresses:
        most |= address
    return most & -most


def same_places(a: Layout, b: Layout) -> bool:
    """Whether two layouts are equal, but for the strides of dimensions of length 1."""
    if a == b:
        return True
    steps = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(n == 1 or s == t for n, s, t in steps)


def share_memory(a: Layout, a_address: int, b: Layout, b_address: int) -> bool:
    """Whether two arrays on one device may have a byte in common. Neither is read."""
    (a_first, a_end), (b_first, b_end) = a.extent, b.extent
    if max(a_address + a_first, b_address + b_first) >= min(a_address + a_end, b_address + b_end):
        return False
    try:
        return numpy.shares_memory(_phantom(a, a_address), _phantom(b, b_address), _MAX_WORK)
    except numpy.exceptions.TooHardError:
        return True


def _phantom(layout: Layout, address: int) -> Any:
    interface = {
        "version": 3,
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"|V{layout.dtype.size}",
        "data": (address, True),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
