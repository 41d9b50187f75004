"""Predicts a kernel's time as a multiple of a copy's, to choose among tiles and schedules.

Four things can set it: main memory, issuing instructions, the pipe to shared memory and the level 1
cache, and the latency of too few blocks. Work is counted in instructions of one thread.

The weights, here and in the schedules' `CostTerms`s, were fitted to 5,500 timed tiles of 90 layers
on an H200. Among those, the cheapest by this estimate was 2 to 5% slower than the fastest.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from poolkit._ir.values import ceil_div
from poolkit._stencil.access import Taps
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import OpCounts, divides, span, tiles
from poolkit._tiles.splits import Split

from .builder import LINE, SECTOR, WARP
from .candidates import Splits, is_usual
from .kernel import Chip

# What a copy moves while a processor issues one instruction of one thread.
_BYTES_AN_INSTRUCTION = 0.143
_LANES_A_CYCLE = 128
# Limits that are nearly met together cost more than the largest alone.
_SOFTNESS = 3.4
# Sizes that share a tile share a kernel, which is worth this much.
_USUAL = 0.97


class BlockTerms(NamedTuple):
    """So many `blocks` of `threads` each take `tiles` and `room` bytes of shared memory.

    Beside those a block issues `copying` instructions, and it must `wait` so many cycles.
    """

    blocks: int
    threads: int
    tiles: int
    room: int = 0
    copying: float = 0
    wait: int = 0


class CostTerms(NamedTuple):
    """What a schedule adds to a tile's own work."""

    read: float
    """The pipe's time for one source."""
    write: float
    """The same for one target."""
    addressing: float = 1.4
    """Instructions for one operand of a source."""
    memory: float = 1
    """Main memory's time, over a copy's."""
    block: BlockTerms | None = None


def source_share(stencil: Stencil) -> float:
    """Of the stencil's traffic."""
    sizes = [math.prod(stencil.shape(operand)) * operand.size for operand in stencil.sources]
    return float(sum(sizes) / stencil.traffic)


def state_registers(stencil: Stencil, lanes: int) -> int:
    return sum(max(type.size * lanes // 4, 1) for type in stencil.rule.state)


class WarpAccess(NamedTuple):
    """What one access of a warp meets: sectors, cache lines, and the most words of one bank."""

    sectors: int
    lines: int
    conflicts: int


def warp_access(
    stencil: Stencil, splits: Splits, box: Sequence[int], operand: Operand, pitches: Sequence[int]
) -> WarpAccess:
    """Of a box's first warp to an operand."""
    spread, threads = [], 1
    for dim, split, count, pitch in reversed(
        [*zip(stencil.dims, splits, box, pitches, strict=True)]
    ):
        if threads < WARP and count > 1:
            regular = divides(dim, split)
            step = (
                span(dim, split, operand)[2] if regular else dim.extent(operand) / split.tiles(dim)
            )
            spread.append((split, min(count, ceil_div(WARP, threads)), step, pitch))
            threads *= count
    return _warp_access(tuple(spread))


@functools.lru_cache(maxsize=1024)
def _warp_access(spread: tuple[tuple[Split, int, float, int], ...]) -> WarpAccess:
    addresses = [0]
    for split, count, step, pitch in spread:
        cell = step / (split.count * split.lanes)
        offsets = [int(split.first_cell(tile) * cell) * pitch for tile in range(count)]
        addresses = [at + offset for offset in offsets for at in addresses][:WARP]
    sectors, lines, words = ({at // unit for at in addresses} for unit in (SECTOR, LINE, 4))
    banks = collections.Counter(word % WARP for word in words)
    return WarpAccess(len(sectors), len(lines), max(banks.values()))


def _padding(dim: Dim, split: Split) -> float:
    """The share of a tile's sources that may be padding, and so are masked."""
    access = dim.access
    real = not access or (isinstance(access, Taps) and access.pooled.all_real)
    if real or split.walk == "looped" or split.tiles(dim) == 1:
        return 0
    first, last, step = split.footprint(dim)
    beyond = (split.tiles(dim) - 1) * step + last + 1 - dim.sources
    return min((max(-first, 0) + max(beyond, 0)) / (last - first + 1), 1)


def _instructions(stencil: Stencil, splits: Splits, counted: OpCounts, load: CostTerms) -> float:
    """Of one tile."""
    rule, lanes = stencil.rule, splits[-1].lanes
    width = state_registers(stencil, lanes)
    padding = [_padding(stencil.dims[n], splits[n]) for n in stencil.windowed]
    if not rule.associative:
        read, step = 0.7 + 2 * (1 - math.prod(1 - n for n in padding)), 1.5 if lanes == 1 else 1.9
    else:
        packs = bool(rule.numbering) and len(rule.state) == 1
        read, step = (
            0.7 + 3.6 * packs + 2 * sum(padding[-1:]),
            0.75 if len(rule.state) == 1 else 1.1,
        )
    total = 23 + 25 * counted.turns + 4.6 * len(stencil.at_target) * counted.targets
    total += 40 * sum(splits[n].walk == "looped" for n in stencil.windowed)
    total += (load.addressing * len(stencil.sources) + read * width) * counted.reads
    return (total + step * width * counted.steps) * (1 + 1e-4 * counted.code * width)


def estimate(
    stencil: Stencil, chip: Chip, splits: Splits, counted: OpCounts, load: CostTerms
) -> float:
    tile = _instructions(stencil, splits, counted, load)
    pipe = load.read * counted.reads + load.write * counted.targets
    block = load.block or BlockTerms(ceil_div(math.prod(tiles(stencil, splits)), WARP), WARP, WARP)
    wanted = 32 + 1.1 * counted.live * state_registers(stencil, splits[-1].lanes)
    registers = min(wanted, 255)
    resident = min(
        chip.shared_bytes // (block.room + 1024) or 1,
        min(2048, 65536 / registers) / block.threads,
        32,
        ceil_div(block.blocks, chip.sm_count),
    )
    serial = tile * ceil_div(block.tiles, block.threads) + block.copying / block.threads
    busy = ceil_div(block.tiles, WARP) * WARP
    blocks = max(block.blocks, chip.sm_count)  # the others idle meanwhile
    limits = [
        busy * tile + block.copying,
        busy * pipe,
        (block.wait + 3 * serial) * _LANES_A_CYCLE / resident,
    ]
    times = [load.memory, *(n * blocks * _BYTES_AN_INSTRUCTION / stencil.traffic for n in limits)]
    total: float = sum(time**_SOFTNESS for time in times) ** (1 / _SOFTNESS)
    total *= (wanted / registers) ** 2  # the rest spill
    total *= 1 + 0.12 * (3 * block.room / chip.shared_bytes) ** 3  # few blocks take turns
    return total * (_USUAL if is_usual(stencil, splits) else 1)
