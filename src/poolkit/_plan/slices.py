"""Splits a forward pass into slices of its outputs, which share one smaller scratch."""

from collections.abc import Iterator
from dataclasses import replace

from poolkit._ir.values import ceil_div
from poolkit._stencil.access import Pooled, Taps
from poolkit._stencil.stencil import BufferRef, Dim, Stencil
from poolkit._tiles.tile import fold_order

# Slices that are a multiple of this long start where vectors are aligned.
_GRAIN = 16
_COUNTS = (2, 3, 4, 8, 16, 64)
_WIDE_SPANS = 2


def slicings(stencil: Stencil) -> Iterator[list[Stencil]]:
    """The pass whole, and then in ever more slices.

    Along an unpooled dimension or the axis that goes first, no work is done twice.
    """
    yield [stencil]
    unpooled = [dim for dim, each in enumerate(stencil.dims) if not (each.access or each.pooled)]
    for dim in [*unpooled[:1], *_in_turn(stencil)]:
        yield from _along(stencil, dim, 1)


def wide_slicings(stencil: Stencil) -> Iterator[list[Stencil]]:
    """Ever more slices of 2-d windows along the axis that goes first, while halos stay small."""
    first, *later = _in_turn(stencil)
    if len(later) == 1 and (axis := stencil.dims[first].regular):
        yield from _along(stencil, first, ceil_div(_WIDE_SPANS * axis.span, axis.stride))


def _in_turn(stencil: Stencil) -> list[int]:
    """The windowed dimensions, in the order in which they are reduced."""
    return [*reversed(fold_order(stencil)[: len(stencil.windowed)])]


def _along(stencil: Stencil, dim: int, shortest: int) -> Iterator[list[Stencil]]:
    access, targets = stencil.dims[dim].access, stencil.dims[dim].targets
    # Under a border, the rule's axis is not the one that the access reads.
    if access and (access.pooled != stencil.dims[dim].pooled or not access.periodic):
        return
    for count in _COUNTS:
        length = ceil_div(targets, count)
        if length > 4 * _GRAIN:
            length = ceil_div(length, _GRAIN) * _GRAIN
        if count * shortest <= targets:
            starts = range(0, targets, length)
            yield [_slice(stencil, dim, at, min(length, targets - at)) for at in starts]


def _cropped(dim: Dim, first: int, count: int) -> tuple[Dim, int]:
    """The dimension of `count` targets from `first` on, and their first source.

    Its access sees only the sources that it needs, while the rule still counts in the whole axis.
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


def _slice(stencil: Stencil, dim: int, first: int, count: int) -> Stencil:
    dims, strides = list(stencil.dims), stencil.dims[dim].strides
    dims[dim], start = _cropped(dims[dim], first, count)
    moves = [
        stride * (start if operand.is_source else first)
        for operand, stride in zip(stencil.operands, strides, strict=True)
    ]
    refs = tuple(map(BufferRef.moved, stencil.refs, moves))
    return Stencil(stencil.rule, tuple(dims), refs).canonicalised()
