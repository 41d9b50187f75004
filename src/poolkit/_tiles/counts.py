"""What a tile would cost, counted without writing it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from poolkit._problem.axis import Windows
from poolkit._stencil.access import Access, Taps
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Dim, Stencil

from .splits import Split
from .tile import fold_order

# A longer period is not worth its straight-line code.
MAX_UNROLLED = 32
_MOST_SPACING = 8


class OpCounts(NamedTuple):
    """In vectors: a tile's targets, sources read, steps of the rule, and states alive at once.

    `code` counts reads and steps as they are written out, `loads` those reads alone,
    and `turns` the turns of its loops.
    """

    targets: int
    reads: int
    combines: int
    live: int
    code: int
    loads: int
    iterations: float


def unrolls(dim: Dim) -> bool:
    access = dim.access
    return bool(access and access.periodic and max(access.axis.window, access.cell) <= MAX_UNROLLED)


def unrolled(dim: Dim, count: int) -> Split:
    """With its cells spaced so that they share taps, if the dimension has room for that."""
    assert dim.access and isinstance(dim.access.axis, Windows)
    spacing = dim.access.axis.spacing
    spaced = count > 1 and dim.access.cell == 1 and dim.overlap > 1 and spacing <= _MOST_SPACING
    return Split(
        "unrolled", count, spacing=spacing if spaced and count * spacing <= dim.targets + 1 else 1
    )


def slides(stencil: Stencil, dim: Dim) -> bool:
    access = dim.access
    plain = isinstance(access, Taps) and access.periodic and access.axis.dilation == 1
    return plain and stencil.rule.associative


def shares_loop(dim: Dim) -> bool:
    """Neighbouring targets can go through one loop together."""
    return bool(dim.access and dim.access.shares_loop)


def has_regular_footprint(dim: Dim, split: Split) -> bool:
    """Whether each run of tiles has a regular span of sources."""
    access = dim.access
    return not access or (access.periodic and (isinstance(access, Taps) or split.walk != "looped"))


def operand_footprint(dim: Dim, split: Split, operand: Operand) -> tuple[int, int, int]:
    """Of an operand, as `Cut.reach` gives it of the sources."""
    return (
        split.footprint(dim) if operand.is_source else (0, split.width(dim) - 1, split.width(dim))
    )


class _Along(NamedTuple):
    """A tile along one dimension. `shown` counts the reads that are written out as code."""

    targets: int
    reads: int
    pairs: int
    folds: int
    shown: int
    shown_pairs: int
    shown_folds: int
    held: int
    turns: float


@functools.lru_cache(maxsize=256)
def _real(access: Access, sources: int, targets: int) -> tuple[int, int]:
    """The reads and (source, target) pairs of a lone tile, whose own kernel omits its padding."""
    read = [
        source
        for cell, phase in (divmod(target, access.cell) for target in range(targets))
        for offset, _ in access.pattern(phase)
        if 0 <= (source := cell * access.step + offset) < sources
    ]
    return max(len(set(read)), 1), len(read)


def _folds(targets: int, reads: int, pairs: int, length: int) -> int:
    """Each window on its own, or prefixes and suffixes around shared pivots."""
    return max(min(pairs - targets, 2 * reads + targets - length), 0)


def _along(dim: Dim, split: Split) -> _Along:
    targets, length, reads = split.width(dim) // split.lanes, dim.length, split.reads(dim)
    if split.walk == "looped" and dim.access:
        pairs, shown = targets * length, split.unroll + (split.unroll > 1)
        steps = targets * shown
        return _Along(targets, reads, pairs, pairs, shown, steps, steps, targets, 1 / split.unroll)
    pairs = split.count * dim.access.axis.window if dim.access else targets
    shown = 2 * (reads - length) + split.unroll if split.walk == "sliding" else reads
    shown_folds, shown_pairs = min(_folds(targets, reads, pairs, length), 3 * shown), pairs
    if dim.access and split.walk == "unrolled" and split.tiles(dim) == 1:
        targets, reads, pairs = dim.targets, *_real(dim.access, dim.sources, dim.targets)
    held = min(length, targets + 1) if split.walk == "unrolled" else targets
    folds = _folds(targets, reads, pairs, length)
    return _Along(targets, reads, pairs, folds, shown, shown_pairs, shown_folds, held, 0)


def count_ops(stencil: Stencil, splits: Sequence[Split]) -> OpCounts:
    """From the inside out: each read along a dimension repeats all that lies within."""
    targets = reads = pairs = shown = shown_pairs = live = 1
    folds, shown_folds, turns = 0, 0, 0.0
    for number in reversed(fold_order(stencil)):
        along = _along(stencil.dims[number], splits[number])
        turns = along.reads * (turns + along.turns)
        folds = folds * along.reads + along.folds * targets
        shown_folds = shown_folds * along.shown + along.shown_folds * targets
        pairs *= along.pairs
        shown_pairs *= along.shown_folds if turns else along.shown_pairs
        live += along.held * targets
        targets, reads, shown = targets * along.targets, reads * along.reads, shown * along.shown
    if stencil.rule.associative:
        return OpCounts(targets, reads, folds, live, shown_folds + shown + targets, shown, turns)
    code = max(shown_pairs, targets) + shown + targets
    return OpCounts(targets, reads, pairs, targets, code, shown, turns)


def tiles(stencil: Stencil, splits: Sequence[Split]) -> list[int]:
    return [split.tiles(dim) for split, dim in zip(splits, stencil.dims, strict=True)]


def power_of_two_up_to(limit: float) -> int:
    return 1 << max(math.floor(limit), 1).bit_length() - 1


def long_run_declines(stencil: Stencil, length: int) -> str | None:
    """Why lanes cannot lie along the taps of one window, at least `length` of them."""
    dim = stencil.dims[-1]
    if not (isinstance(dim.access, Taps) and stencil.rule.associative):
        return "the innermost axis is not reduced"
    if dim.length < length or dim.access.axis.dilation > 1 or dim.overlap > 3:
        return "windows are short, dilated or overlapping on the innermost axis"
    return stencil.why_not_contiguous(stencil.sources)
