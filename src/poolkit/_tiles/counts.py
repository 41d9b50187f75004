"""Static counts of a tile's operations, and tests of which splits a dimension allows."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from poolkit._stencil.access import Access
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Dim, Stencil

from .splits import Split
from .tile import fold_order

# A longer period is not worth its straight-line code.
MAX_UNROLLED = 32
_MAX_SPACING = 8


class OpCounts(NamedTuple):
    """What one tile does, counted in vectors.

    targets: the results that it stores.
    reads, combines: how often it reads a source, and combines or gathers a state.
    live: the states that are alive at once.
    code: the reads, combines and stores in its emitted code, where a loop's body counts once.
    loads: the reads alone in that code.
    iterations: the iterations of all its loops.
    """

    targets: int
    reads: int
    combines: int
    live: int
    code: int
    loads: int
    iterations: float


def unrolls(dim: Dim) -> bool:
    """Whether the dimension's windows are regular, and short enough for straight-line code."""
    access = dim.access
    return bool(access and access.periodic and max(access.axis.window, access.cell) <= MAX_UNROLLED)


def unrolled(dim: Dim, count: int) -> Split:
    """The split that unrolls `count` cells, spaced so that they share taps where that fits."""
    assert dim.access
    spacing = dim.access.windows.spacing
    spaced = count > 1 and dim.access.cell == 1 and dim.overlap > 1 and spacing <= _MAX_SPACING
    return Split(
        "unrolled", count, spacing=spacing if spaced and count * spacing <= dim.targets + 1 else 1
    )


def slides(stencil: Stencil, dim: Dim) -> bool:
    """Whether the dimension allows the `Sliding` walk."""
    access = dim.access
    plain = access and access.forward and access.periodic and access.axis.dilation == 1
    return bool(plain and stencil.rule.associative)


def shares_loop(dim: Dim) -> bool:
    """Whether neighbouring targets can go through one loop over their sources together."""
    return bool(dim.access and dim.access.shares_loop)


def loops_any_window(stencil: Stencil, splits: Sequence[Split]) -> bool:
    """Whether a tile's code would be the same for other windows and strides."""
    return stencil.loops_any_window and all(split.walk == "looped" for split in splits)


def has_regular_footprint(dim: Dim, split: Split) -> bool:
    """Whether consecutive tiles read ranges of sources that are equally long and spaced."""
    access = dim.access
    if access and access.border and not access.border.enclosed:
        return False
    return not access or (access.periodic and (access.forward or split.walk != "looped"))


def operand_footprint(dim: Dim, split: Split, operand: Operand) -> tuple[int, int, int]:
    """A tile's first and last element of an operand, and the step to the next tile's."""
    if operand.is_source:
        return split.footprint(dim)
    return 0, split.width(dim) - 1, split.width(dim)


class _DimCounts(NamedTuple):
    """A tile's counts along one dimension.

    `pairs` counts (source, target) pairs, and `folds` the combines that an associative rule needs
    for them. The `emitted` counts are of code, and `live` is of states.
    """

    targets: int
    reads: int
    pairs: int
    folds: int
    emitted: int
    emitted_pairs: int
    emitted_folds: int
    live: int
    iterations: float


@functools.lru_cache(maxsize=256)
def _unpadded_counts(access: Access, sources: int, targets: int) -> tuple[int, int]:
    """The reads and (source, target) pairs of a dimension's only tile, which omits padding."""
    read = [
        source
        for cell, phase in (divmod(target, access.cell) for target in range(targets))
        for offset, _ in access.pattern(phase)
        if 0 <= (source := cell * access.step + offset) < sources
    ]
    return max(len(set(read)), 1), len(read)


def _folds(targets: int, reads: int, pairs: int, length: int) -> int:
    """The combines for each window alone, or for scans around shared pivots if that is fewer."""
    return max(min(pairs - targets, 2 * reads + targets - length), 0)


def _count_dim(dim: Dim, split: Split) -> _DimCounts:
    targets, length, reads = split.width(dim) // split.lanes, dim.length, split.reads(dim)
    if split.walk == "looped" and dim.access:
        pairs = targets * length
        emitted = split.unroll + 1 if split.unroll > 1 else 1  # with a remainder loop
        combines = targets * emitted
        return _DimCounts(
            targets, reads, pairs, pairs, emitted, combines, combines, targets, 1 / split.unroll
        )
    pairs = split.count * dim.access.axis.window if dim.access else targets
    emitted = 2 * (reads - length) + split.unroll if split.walk == "sliding" else reads
    emitted_folds, emitted_pairs = min(_folds(targets, reads, pairs, length), 3 * emitted), pairs
    if dim.access and split.walk == "unrolled" and split.tiles(dim) == 1:
        targets, reads, pairs = dim.targets, *_unpadded_counts(dim.access, dim.sources, dim.targets)
    live = min(length, targets + 1) if split.walk == "unrolled" else targets
    folds = _folds(targets, reads, pairs, length)
    return _DimCounts(targets, reads, pairs, folds, emitted, emitted_pairs, emitted_folds, live, 0)


def count_ops(stencil: Stencil, splits: Sequence[Split]) -> OpCounts:
    """Count from the innermost loop out: each read along a dimension repeats all within."""
    targets = reads = pairs = emitted = emitted_pairs = live = 1
    folds, emitted_folds, iterations = 0, 0, 0.0
    for index in reversed(fold_order(stencil)):
        along = _count_dim(stencil.dims[index], splits[index])
        iterations = along.reads * (iterations + along.iterations)
        folds = folds * along.reads + along.folds * targets
        emitted_folds = emitted_folds * along.emitted + along.emitted_folds * targets
        pairs *= along.pairs
        emitted_pairs *= along.emitted_folds if iterations else along.emitted_pairs
        live += along.live * targets
        targets, reads, emitted = (
            targets * along.targets,
            reads * along.reads,
            emitted * along.emitted,
        )
    if stencil.rule.associative:
        return OpCounts(
            targets, reads, folds, live, emitted_folds + emitted + targets, emitted, iterations
        )
    code = max(emitted_pairs, targets) + emitted + targets
    return OpCounts(targets, reads, pairs, targets, code, emitted, iterations)


def tiles(stencil: Stencil, splits: Sequence[Split]) -> list[int]:
    """The number of tiles along each dimension."""
    return [split.tiles(dim) for split, dim in zip(splits, stencil.dims, strict=True)]


def power_of_two_up_to(limit: float) -> int:
    return 1 << (max(math.floor(limit), 1).bit_length() - 1)


def long_run_declines(
    stencil: Stencil, length: int, overlap: float = 3, any_stride: bool = False
) -> str | None:
    """Why lanes cannot lie along the taps of one window, at least `length` of them.

    At most `overlap` windows may share an element, since each reads it anew.
    """
    dim = stencil.dims[-1]
    if not (dim.access and dim.access.forward and stencil.rule.associative):
        return "the innermost axis is not reduced"
    if dim.length < length or dim.access.axis.dilation > 1 or dim.overlap > overlap:
        return "windows are short, dilated or overlapping on the innermost axis"
    if dim.access.scattered or dim.access.border:
        return "a window's taps are not one run of memory"
    return None if any_stride else stencil.why_not_contiguous(stencil.sources)
