"""Cuts a forward pass into slices of its outputs, which take turns with one smaller scratch."""

import math
from dataclasses import replace

from poolkit._codegen.geometry import Pooled, Taps
from poolkit._codegen.stencil import Dim, Place, Stencil
from poolkit._codegen.values import ceil_div, clamp
from poolkit._problem.axis import Windows

# Slices that are a multiple of this long start where vectors are aligned.
_GRAIN = 16


def sliced(stencil: Stencil, count: int) -> list[Stencil]:
    """About `count` slices along the axis that goes first, so that no work is done twice."""
    if count == 1:
        return [stencil]
    ranks = {n: dim.pooled.rank for n, dim in enumerate(stencil.dims) if dim.pooled}
    number = max(ranks, key=ranks.__getitem__)
    dim = stencil.dims[number]
    if not (dim.reach and dim.reach.periodic):
        return [stencil]
    length = ceil_div(dim.targets, count)
    length = ceil_div(length, _GRAIN) * _GRAIN if length > 4 * _GRAIN else length
    return [
        _slice(stencil, number, first, min(length, dim.targets - first))
        for first in range(0, dim.targets, length)
    ]


def _slice(stencil: Stencil, number: int, first: int, count: int) -> Stencil:
    """Its reach sees only the sources that it needs, while the rule still counts in the whole."""
    dims = list(stencil.dims)
    pooled, strides = dims[number].pooled, dims[number].strides
    assert pooled and isinstance(pooled.axis, Windows)
    axis = pooled.axis
    start = first * axis.stride - axis.before
    low = clamp(start, 0, axis.size - 1)
    high = clamp(start + (count - 1) * axis.stride + axis.span, low + 1, axis.size)
    seen = replace(axis, size=high - low, out=count, before=low - start)
    counted = replace(pooled, skipped=first) if first else pooled
    dims[number] = Dim(seen.size, count, strides, Taps(Pooled.of(seen, pooled.rank)), counted)
    moves = [
        stride * (low if operand.is_source else first)
        for operand, stride in zip(stencil.operands, strides, strict=True)
    ]
    places = [Place(p.slot, p.offset + move) for p, move in zip(stencil.places, moves, strict=True)]
    align = math.gcd(stencil.align, *moves)
    return Stencil(stencil.rule, tuple(dims), tuple(places), align).tidied()
