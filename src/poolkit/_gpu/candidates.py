"""The search space of thread tiles, which the cost model then ranks."""

import itertools
import math
from collections.abc import Iterator

from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import (
    MAX_UNROLLED,
    OpCounts,
    count_ops,
    shares_loop,
    slides,
    unrolled,
    unrolls,
)
from poolkit._tiles.pivots import has_pivot
from poolkit._tiles.splits import Split

from .kernel import Chip

Splits = tuple[Split, ...]
"""A thread tile: one split for each dimension of a stencil."""

# The lengths that a tile may have along one dimension, in cells.
_SHORT_DIM_COUNTS = (1, 2, 3, 4, 5, 7, 8, 10, 14, 16)
_LONG_DIM_COUNTS = (1, 2, 4, 7, 14)
_THIRD_DIM_COUNTS = (1, 2, 4)
# Windows that share a pivot lie close together. Odd widths start in different banks.
_PIVOTED_COUNTS = (1, 3, 5, 7), (1, 2, 3, 4, 6, 7)
# Of the states in one column of such a tile. With more, an H200 took 45% longer.
_MOST_PIVOTED_BYTES = 64
_SLIDING_COUNTS = (8, 15, 31)
# Threads' tiles of so many bytes start in different banks of shared memory.
_SLIDING_BYTE_COUNTS = (12, 28, 60)

# A count that divides its dimension matters only up to this many targets.
_SHORT_DIM = 128

# A pass has few targets if a small one's traffic is so many bytes for each. Tiles would then leave
# most of the GPU idle.
_FEW_TARGETS = 256

# Networks' windows are no longer than this.
_COMMON_WINDOW = 7

# A tile at either limit takes about 1.5 s to compile. Loads at 64-bit indices count fourfold.
_MAX_CODE = 2400
_MAX_LOADS = 512


def only_loops(stencil: Stencil, chip: Chip) -> bool:
    """Whether long windows are so little work that the launch would hide any tile's gain.

    Plain loops then let one kernel serve every window.
    """
    axes = [axis for dim in stencil.dims if (axis := dim.regular)]
    work = stencil.targets * stencil.volume * len(axes)
    return work < chip.small_traffic and any(axis.window > _COMMON_WINDOW for axis in axes)


def _default_count(stencil: Stencil, dim: Dim) -> int:
    """Neighbouring threads lie along the innermost dimension, so tiles extend along the others."""
    if stencil.rule.pivot_taps:  # its windows share half their taps along each dimension
        return 1 if dim is stencil.dims[-1] else (dim.length + 1) // 2
    if dim is stencil.dims[stencil.windowed[-1]]:
        return 1 if dim.overlap <= 3 else 7
    return 4 if len(stencil.windowed) == 2 else 2


def is_default(stencil: Stencil, splits: Splits) -> bool:
    """Whether this is the tile that all sizes of a layer get unless another is clearly better."""
    return all(
        split.count == _default_count(stencil, dim)
        for dim, split in zip(stencil.dims, splits, strict=True)
        if split.walk == "unrolled"
    )


def _looped(stencil: Stencil, dim: Dim) -> Split:
    """The split of one target, whose innermost loop keeps several loads in flight."""
    if dim is stencil.dims[stencil.windowed[-1]] and dim.length >= 4:
        return Split(unroll=8 if dim.length >= 32 and len(stencil.sources) == 1 else 4)
    return Split()


def _splits(stencil: Stencil, dim: Dim, counts: tuple[int, ...]) -> Iterator[Split]:
    """The candidate splits of one pooled dimension."""
    assert dim.access
    if unrolls(dim):
        cells = Split("unrolled").tiles(dim)
        fitting = [count for count in counts if count <= cells]
        yield from (unrolled(dim, count) for count in fitting or [1])
    if slides(stencil, dim) and dim.overlap > 12:
        most = min(dim.length // dim.access.step, dim.targets)
        lengths = _SLIDING_BYTE_COUNTS if stencil.rule.state_bytes == 1 else _SLIDING_COUNTS
        for count in filter(most.__ge__, lengths):
            yield Split("sliding", count, unroll=8 if dim.length - count >= 32 else 4)
    if not unrolls(dim) or (dim.length > 9 and dim.overlap < 4):
        yield _looped(stencil, dim)
        if shares_loop(dim):
            yield from (Split(count=count) for count in (4, 7) if count <= dim.targets)


def _compiles_quickly(stencil: Stencil, counts: OpCounts) -> bool:
    loads = counts.loads * len(stencil.sources) * (4 if stencil.wide else 1)
    return counts.code <= _MAX_CODE and loads <= _MAX_LOADS


def _counts(stencil: Stencil, chip: Chip, dim: Dim, depth: int) -> tuple[int, ...]:
    """The tile lengths to try along a pooled dimension that has `depth` others inside it."""
    if stencil.traffic < chip.small_traffic:
        few = stencil.targets < chip.small_traffic // _FEW_TARGETS and not stencil.rule.pivot_taps
        return (1 if few else _default_count(stencil, dim),)
    if depth == 2:
        return _THIRD_DIM_COUNTS
    if stencil.rule.pivot_taps:
        most = _MOST_PIVOTED_BYTES // stencil.rule.state_bytes if depth else math.inf
        return tuple(count for count in _PIVOTED_COUNTS[depth] if count <= most)
    counts = _SHORT_DIM_COUNTS if dim.targets <= _SHORT_DIM else _LONG_DIM_COUNTS
    if dim.targets <= MAX_UNROLLED and dim.targets not in counts and not depth:
        return *counts, int(dim.targets)  # a whole line, whose padding is known as it is compiled
    return counts


def candidates(stencil: Stencil, chip: Chip, lanes: int) -> list[tuple[Splits, OpCounts]]:
    """The tiles with so many lanes, and their work. Only three pooled dimensions are tiled."""
    options = [[Split()] for _ in stencil.dims[:-1]] + [[Split(lanes=lanes)]]
    untiled = tuple(splits[0] for splits in options)
    if only_loops(stencil, chip):
        dims = zip(stencil.dims, untiled, strict=True)
        looped = tuple(_looped(stencil, d) if d.access and s.lanes == 1 else s for d, s in dims)
        return [(looped, count_ops(stencil, looped))]
    for depth, dim_index in enumerate(stencil.windowed[::-1][:3]):
        dim = stencil.dims[dim_index]
        if options[dim_index][0].lanes == 1:
            options[dim_index] = list(_splits(stencil, dim, _counts(stencil, chip, dim, depth)))
    if len(stencil.dims) > 1 and not all(unrolls(stencil.dims[n]) for n in stencil.windowed):
        # Several planes at once share a loop's index arithmetic.
        options[0] += [Split(count=count) for count in (4, 8) if count <= stencil.dims[0].targets]
    tiles = [s for s in itertools.product(*options) if has_pivot(stencil, [n.count for n in s])]
    counted = [(splits, count_ops(stencil, splits)) for splits in tiles]
    quick = [(splits, counts) for splits, counts in counted if _compiles_quickly(stencil, counts)]
    return quick or [(untiled, count_ops(stencil, untiled))]
