"""Cuts a forward pass into slices of its outputs, which take turns with one smaller scratch."""

import math
from collections.abc import Iterator
from dataclasses import replace

from poolkit._ir.values import ceil_div
from poolkit._stencil.access import Pooled, Taps
from poolkit._stencil.stencil import BufferRef, Dim, Stencil
from poolkit._tiles.tile import fold_order

# Slices that are a multiple of this long start where vectors are aligned.
_GRAIN = 16
_COUNTS = (2, 3, 4, 8, 16, 64)


def slicings(stencil: Stencil) -> Iterator[list[Stencil]]:
    """The pass whole, and then in ever more slices.

    Along an unpooled dimension or the axis that goes first, no work is done twice.
    """
    yield [stencil]
    first, *later = fold_order(stencil)[: len(stencil.windowed)][::-1]
    unpooled = [n for n, dim in enumerate(stencil.dims) if not dim.access and not dim.pooled][:1]
    for number in [*unpooled, first, *later]:
        dim = stencil.dims[number]
        for count in _COUNTS if not dim.access or dim.access.periodic else ():
            length = ceil_div(dim.targets, count)
            length = ceil_div(length, _GRAIN) * _GRAIN if length > 4 * _GRAIN else length
            if count <= dim.targets:
                starts = range(0, dim.targets, length)
                yield [_slice(stencil, number, at, min(length, dim.targets - at)) for at in starts]


def _cropped(dim: Dim, first: int, count: int) -> tuple[Dim, int]:
    """So many targets of it, and their first source.

    Its reach sees only the sources that it needs, while the rule still counts in the whole.
    """
    pooled = dim.pooled
    if not pooled:
        return Dim(count, count, dim.strides), first
    start, axis = pooled.axis.cropped(first, count)
    # With the whole axis's end padding, the last slices of all input sizes share a kernel.
    if axis.regular and pooled.axis.regular:
        axis = replace(axis.regular, after=pooled.axis.regular.after)
    counted = replace(pooled, skipped=first) if first else pooled
    return Dim(axis.size, count, dim.strides, Taps(Pooled.of(axis, pooled.rank)), counted), start


def _slice(stencil: Stencil, number: int, first: int, count: int) -> Stencil:
    dims, strides = list(stencil.dims), stencil.dims[number].strides
    dims[number], low = _cropped(dims[number], first, count)
    moves = [
        stride * (low if operand.is_source else first)
        for operand, stride in zip(stencil.operands, strides, strict=True)
    ]
    refs = [BufferRef(p.slot, p.offset + move) for p, move in zip(stencil.refs, moves, strict=True)]
    align = math.gcd(stencil.align, *moves)
    return Stencil(stencil.rule, tuple(dims), tuple(refs), align).canonicalised()
