"""A tile's pivot: the mean of some elements that all of its windows hold.

Deviations from it are small in each of those windows, and 0 if the window is constant.
"""

import itertools
import math
from collections.abc import Sequence

from poolkit._ir.elementary import multiply_add
from poolkit._ir.values import Value, maximum, minimum
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Dim, Stencil

from .walks import Walk

# More elements make an outlier among them matter less, and each costs a load.
_SPARE = 2


def _shared_taps(dim: Dim, targets: int) -> int:
    """The taps that so many neighbouring windows have in common."""
    return dim.length - (targets - 1) * dim.windows.stride if dim.access else 2 - targets


def has_pivot(stencil: Stencil, tile: Sequence[int]) -> bool:
    """Whether the rule can use a tile that has so many targets along each dimension."""
    wanted = stencil.rule.pivot_taps
    if not wanted:
        return True
    shared = [_shared_taps(dim, count) for dim, count in zip(stencil.dims, tile, strict=True)]
    return min(shared) > 0 and math.prod(shared) >= wanted


def _shared_sources(dim: Dim, walk: Walk, most: int) -> list[Index]:
    """Up to `most` real sources that all of a walk's targets read. At an end, some repeat."""
    if not dim.access:
        return walk.targets[:1]
    axis, first, last = dim.windows, walk.targets[0].position, walk.targets[-1].position
    start = maximum(axis.start(last), 0)
    end = minimum(axis.start(first) + axis.span, axis.size)
    count = min(_shared_taps(dim, len(walk.targets)), most)
    positions = [minimum(start + tap, end - 1) for tap in range(count)]
    return [Index(position, position) for position in positions]


def pivot_of(operands: Operands, walks: Sequence[Walk]) -> Value | None:
    """The pivot of the tile that has a walk for each dimension, if its rule takes one."""
    rule, lines = operands.stencil.rule, list[list[Index]]()
    if not rule.pivot_taps:
        return None
    most = 1 if rule.pivot_taps == 1 else _SPARE * rule.pivot_taps
    for dim, walk in reversed(list(zip(operands.stencil.dims, walks, strict=True))):
        lines.insert(0, _shared_sources(dim, walk, math.ceil(most / math.prod(map(len, lines)))))
    first, *others = (Site(operands, at) for at in itertools.product(*lines))
    element = rule.read(first)[0]
    if not others:
        return element
    deviation, *rest = (rule.read(site)[0] - element for site in others)
    return multiply_add(sum(rest, deviation), 1 / (len(others) + 1), element)
