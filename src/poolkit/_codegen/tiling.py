"""What a tile would cost, counted without writing it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .geometry import Covers, Taps
from .stencil import Dim, Stencil
from .tile import Cut, fold_order

# A longer period is not worth its straight-line code.
MAX_UNROLLED = 32


class Tally(NamedTuple):
    """In vectors: a tile's targets, sources read, steps of the rule, and states alive at once.

    `code` counts reads and steps as they are written out, and `turns` the turns of its loops.
    `waste` is the targets that the tiles compute over those that exist.
    """

    targets: int
    reads: int
    steps: int
    live: int
    code: int
    turns: float
    waste: float


def unrolls(dim: Dim) -> bool:
    reach = dim.reach
    return bool(reach and reach.periodic and max(reach.axis.window, reach.cell) <= MAX_UNROLLED)


def slides(stencil: Stencil, dim: Dim) -> bool:
    reach = dim.reach
    plain = isinstance(reach, Taps) and reach.periodic and reach.axis.dilation == 1
    return plain and stencil.rule.separable


def shares_loop(dim: Dim) -> bool:
    """Neighbouring targets can go through one loop together."""
    return isinstance(dim.reach, Covers) and not dim.reach.turns_by_tap


def tally(stencil: Stencil, cuts: Sequence[Cut]) -> Tally:
    targets = reads = written = live = 1
    separable, steps, code, turns, waste = stencil.rule.separable, 0, 0, 0.0, 1.0
    pairs = written_pairs = 1
    for number in reversed(fold_order(stencil)):
        dim, cut = stencil.dims[number], cuts[number]
        width, length, read = cut.width(dim) // cut.lanes, dim.length, cut.reads(dim)
        if cut.walk == "looped" and dim.reach:
            taken, shown, folds = width * length, cut.unroll + (cut.unroll > 1), width * length
            turns, written_folds = read * (turns + 1 / cut.unroll), width * shown
        else:
            taken = cut.count * dim.reach.axis.window if dim.reach else width
            shown = read if cut.walk != "sliding" else 2 * (read - length) + cut.unroll
            folds = max(min(taken - width, 2 * read + width - length), 0)
            turns, written_folds = turns * read, min(folds, 3 * shown)
        steps, code = steps * read + folds * targets, code * shown + written_folds * targets
        pairs, written_pairs = pairs * taken, written_pairs * (written_folds if turns else taken)
        held = min(length, width + 1) if cut.walk == "unrolled" else width
        live = live + held * targets if separable else targets * width
        targets, reads, written = targets * width, reads * read, written * shown
        waste *= cut.tiles(dim) * cut.width(dim) / dim.targets
    if not separable:
        steps, code = pairs, max(written_pairs, targets)
    return Tally(targets, reads, steps, live, code + written + targets, turns, waste)


def tiles(stencil: Stencil, cuts: Sequence[Cut]) -> list[int]:
    return [cut.tiles(dim) for cut, dim in zip(cuts, stencil.dims, strict=True)]


def power_of_two_up_to(limit: float) -> int:
    return 1 << max(math.floor(limit), 1).bit_length() - 1


def long_run_declines(stencil: Stencil, length: int) -> str | None:
    """Why lanes cannot lie along the taps of one window, at least `length` of them."""
    dim = stencil.dims[-1]
    if not (isinstance(dim.reach, Taps) and stencil.rule.separable):
        return "the innermost axis is not reduced"
    if dim.length < length or dim.reach.axis.dilation > 1 or dim.overlap > 3:
        return "windows are short, dilated or overlapping on the innermost axis"
    return stencil.gap(stencil.sources)
