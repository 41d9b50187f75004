"""Predicts a kernel's time as a multiple of a copy's, to choose among tiles and schedules.

The weights were fitted to 3,500 timed tiles of 100 layers, in float32 and 16-bit floats, on an
H200. Among those, the cheapest by this estimate was 3 to 6% slower than the fastest.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poolkit._codegen.rules.base import Operand
from poolkit._codegen.stencil import Dim, Stencil
from poolkit._codegen.tile import Cut
from poolkit._codegen.tiling import Tally, shares_loop, slides, tally, tiles, unrolls

from .kernel import Chip

Cuts = tuple[Cut, ...]

_COUNTS = (1, 2, 3, 4, 5, 7, 8, 10, 14, 16)
_FEW_COUNTS = (1, 2, 4)
_LONG_COUNTS = (1, 2, 4, 7, 14)
_SLIDING_COUNTS = (8, 15, 31)

# Counts that divide a dimension matter only where it is short. Elsewhere sizes share kernels.
_SHORT = 128

# About a second and a half to compile.
_MAX_CODE = 2400

_SECTOR = 32


class Demand(NamedTuple):
    """What a schedule adds to a tile's own work."""

    access: float
    """Instructions a tile, to reach its operands."""
    memory: float
    """Memory time beyond a copy's."""
    registers: float = 0
    """Held by a source of a rule that is not separable."""
    stretch: float = 1
    """Compute time over that of a full processor with no idle lane."""
    overhead: float = 0
    """Instructions in all, outside the tiles."""


def _ways(stencil: Stencil, dim: Dim, few: bool) -> Iterator[Cut]:
    """The cuts worth a look on one pooled dimension."""
    assert dim.reach
    if unrolls(dim):
        counts = _FEW_COUNTS if few else _COUNTS if dim.targets <= _SHORT else _LONG_COUNTS
        cells = Cut("unrolled").tiles(dim)
        if dim.length > 16 and not stencil.rule.separable:
            cells = min(cells, 8)  # or the assembler runs out of predicates
        yield from (Cut("unrolled", count) for count in counts if count <= cells)
    if slides(stencil, dim) and dim.overlap > 12:
        most = min(dim.length // dim.reach.step, dim.targets)
        yield from (Cut("sliding", count, unroll=4) for count in _SLIDING_COUNTS if count <= most)
    if not unrolls(dim) or (dim.length > 9 and dim.overlap < 4):
        innermost = not any(other.reach for other in stencil.dims[stencil.dims.index(dim) + 1 :])
        yield Cut(unroll=(8 if dim.length >= 32 else 4) if innermost and dim.length >= 4 else 1)
        if shares_loop(dim):
            yield from (Cut(count=count) for count in (4, 7) if count <= dim.targets)


def candidates(stencil: Stencil, lanes: int) -> Iterator[tuple[Cuts, Tally]]:
    reaching = [dim for dim in stencil.dims if dim.reach]
    options = [[Cut()] for _ in stencil.dims[:-1]] + [[Cut(lanes=lanes)]]
    plainest = tuple(ways[0] for ways in options)
    for number, dim in enumerate(stencil.dims):
        if (
            dim.reach
            and options[number][0].lanes == 1
            and (outer := len(reaching) - reaching.index(dim)) <= 3
        ):
            options[number] = list(_ways(stencil, dim, few=outer > 2))
    if len(stencil.dims) > 1 and not all(map(unrolls, reaching)):
        # Several planes at once share a loop's index arithmetic.
        options[0] += [Cut(count=count) for count in (4, 8) if count <= stencil.dims[0].targets]
    short = [
        (c, n) for c in itertools.product(*options) if (n := tally(stencil, c)).code <= _MAX_CODE
    ]
    yield from short or [(plainest, tally(stencil, plainest))]


def share(stencil: Stencil, operand: Operand) -> float:
    """Of the stencil's traffic."""
    return float(math.prod(stencil.shape(operand)) * operand.size / stencil.traffic)


def ragged(stencil: Stencil, cuts: Cuts, box: Sequence[int], operand: Operand) -> float:
    """Memory time lost where neighbouring threads write only a part of a sector together."""
    run = operand.size
    for dim, cut, count in reversed(list(zip(stencil.dims, cuts, box, strict=True))):
        if cut.width(dim) > cut.lanes:
            break
        run *= min(count * cut.lanes, dim.targets)
        if count < cut.tiles(dim):
            break
    return 3.2 * (_SECTOR - math.gcd(run, _SECTOR)) / max(run, _SECTOR) * share(stencil, operand)


def state_registers(stencil: Stencil, lanes: int) -> int:
    return sum(max(type.size * lanes // 4, 1) for type in stencil.rule.state)


def registers(stencil: Stencil, cuts: Cuts, counted: Tally, each_source: float) -> float:
    lanes = cuts[-1].lanes
    held = not stencil.rule.separable and not counted.turns
    return (
        32
        + 1.4 * counted.live * state_registers(stencil, lanes)
        + held * each_source * counted.reads * lanes
    )


def estimate(stencil: Stencil, chip: Chip, cuts: Cuts, counted: Tally, demand: Demand) -> float:
    rule, width = stencil.rule, state_registers(stencil, cuts[-1].lanes)
    step = 2.0 if rule.numbering or not rule.separable else 0.6
    finish = 7.5 * len(stencil.at_target) + 2.7 * width * rule.needs_windows
    tile = 34 + 41 * counted.turns + step * width * counted.steps + finish * counted.targets
    tile += 4 * width * counted.reads * (not rule.separable)
    threads = math.prod(tiles(stencil, cuts))
    instructions = (tile + demand.access) * threads + demand.overhead
    spills = max(registers(stencil, cuts, counted, demand.registers) / 255, 1) ** 0.6
    slowdown = demand.stretch * spills * (1 + 2e-4 * counted.code * width)
    compute = 0.097 * instructions / stencil.traffic * slowdown
    unfilled = max(256 * chip.processors / threads, 1) ** 0.5
    return float(((1 + demand.memory) ** 2.7 + compute**2.7) ** (1 / 2.7) * unfilled)
