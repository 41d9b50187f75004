"""Schedules in which each thread reads and writes main memory for a tile of its own."""

import functools
import math
from dataclasses import dataclass

from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.geometry import Taps
from poolkit._codegen.parameters import Sizes
from poolkit._codegen.rules.base import Operand
from poolkit._codegen.sites import Memory
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.tile import Tile
from poolkit._codegen.tiling import Tally, shares_loop, tiles
from poolkit._codegen.values import Number, Value, ceil_div, unravel
from poolkit._problem.axis import Windows

from . import costs
from .block import SECTOR, WARP, Block
from .kernel import Chip, GpuKernel, aligned_lanes, counted_grid
from .menu import Cuts, candidates

_THREADS = 128


@dataclass(frozen=True)
class PerThread(GpuKernel):
    """A thread for each point of a grid; neighbouring threads differ along its last dimension."""

    grid: Sizes

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        raise NotImplementedError

    @property
    def threads(self) -> Number:
        return _THREADS

    @property
    def blocks(self) -> Number:
        return ceil_div(math.prod(self.grid), self.threads)

    def emit(self, block: Block, frame: Frame) -> None:
        def run(thread: Value) -> None:
            number = block.number(self.blocks) * self.threads + thread
            with block.when(number < math.prod(self.grid)):
                self.work(frame, unravel(number, self.grid), number)

        block.phase(self.threads, run)


@dataclass(frozen=True)
class Direct(PerThread):
    cuts: tuple[Cut, ...]

    @staticmethod
    def of(stencil: Stencil, cuts: Cuts) -> "Direct":
        return Direct(stencil, counted_grid(tiles(stencil, cuts)), cuts)

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        steps = zip(self.cuts, self.stencil.dims, at, strict=True)
        walks = [cut.start(frame, dim, tile) for cut, dim, tile in steps]
        Tile(Memory(frame, self.stencil, self.cuts[-1].lanes), walks).run()


def _rereads(stencil: Stencil, cuts: Cuts) -> float:
    """Sources that neighbouring blocks both load, as a share of the traffic."""
    ratio, neighbours = 1.0, 1
    for dim, cut in zip(stencil.dims[::-1], cuts[::-1], strict=True):
        if dim.overlap > 1:
            halo = cut.reads(dim) * dim.targets / (cut.width(dim) * dim.sources) - 1
            ratio *= 1 + max(halo, 0) / min(max(_THREADS / neighbours, 1), cut.tiles(dim))
        neighbours *= cut.tiles(dim)
    return (ratio - 1) * costs.source_share(stencil)


def _unread(stencil: Stencil) -> float:
    """Sources that lie between windows, in whole sectors, as a share of the traffic."""
    read = 1.0
    for dim in stencil.dims:
        axis = dim.reach.axis if isinstance(dim.reach, Taps) else None
        if isinstance(axis, Windows) and abs(dim.strides[0]) >= 2 * SECTOR:
            read *= min(axis.window / axis.stride, axis.spacing / axis.dilation)
    return (1 - read) * costs.source_share(stencil)


def _wasted(stencil: Stencil, lanes: int, operand: Operand, access: costs.Access) -> float:
    """The bytes in an access's sectors that are not the warp's own, for each that is."""
    useful, row = (n * operand.size for n in (WARP * lanes, stencil.shape(operand)[-1]))
    straddled = (SECTOR - math.gcd(row, SECTOR)) / min(row, useful) if row > SECTOR else 0
    return min(max(access.sectors * SECTOR / useful - 1, straddled), 3)


def _estimate(stencil: Stencil, chip: Chip, cuts: Cuts, counted: Tally) -> float:
    lanes, share, grid = cuts[-1].lanes, costs.source_share(stencil), tiles(stencil, cuts)
    reads, writes = (
        [costs.access(stencil, cuts, grid, o, stencil.strides(o.name)) for o in operands]
        for operands in (stencil.sources, stencil.at_target)
    )
    memory = 1 - _unread(stencil) + 0.22 * _rereads(stencil, cuts)
    memory += 0.4 * share * _wasted(stencil, lanes, stencil.sources[0], reads[0])
    memory += (1 - share) * _wasted(stencil, lanes, stencil.at_target[0], writes[0])
    # Long straight code leaves few warps to hide its loads, and so do narrow loads.
    memory += 1.7e-4 * counted.code * costs.state_registers(stencil, lanes)
    narrow = 1.15 if lanes * stencil.operands[0].size < 8 else 1
    load = costs.Load(
        1.3 * sum(access.lines for access in reads),
        5.5 * sum(access.sectors for access in writes),
        addressing=6.0,
        memory=memory,
        block=costs.BlockLoad(ceil_div(math.prod(grid), _THREADS), _THREADS, _THREADS),
    )
    return costs.estimate(stencil, chip, cuts, counted, load) * narrow


def _lanes(stencil: Stencil) -> int:
    """Lanes may lie along an unpooled dimension, or along the inputs of one whole window."""
    inner = stencil.dims[-1]
    if not inner.reach:
        return aligned_lanes(stencil, stencil.operands, repeats=True)
    return aligned_lanes(stencil, stencil.at_target) if inner.is_whole and shares_loop(inner) else 1


@functools.lru_cache(maxsize=4)
def _cheapest(stencil: Stencil, chip: Chip, lanes: int) -> tuple[float, Cuts]:
    if not stencil.rule.state:
        return 1.0, (*[Cut()] * (len(stencil.dims) - 1), Cut(lanes=lanes))
    size = stencil.operands[0].size
    options = [
        (_estimate(stencil, chip, cuts, counted), cuts)
        for width in [n for n in (lanes, lanes // 2, lanes // 4) if n * size >= 4] or [lanes]
        for cuts, counted in candidates(stencil, chip, width)
    ]
    return min(options, key=lambda option: option[0])


def cheapest(stencil: Stencil, chip: Chip) -> tuple[float, Cuts]:
    """Of all direct tiles, with vectors where the innermost dimension allows them."""
    return _cheapest(stencil, chip, _lanes(stencil))


def channels(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    """Vectors along the innermost dimension."""
    if _lanes(stencil) > 1:
        return Direct.of(stencil, cheapest(stencil, chip)[1])
    if stencil.dims[-1].reach:
        return "the innermost axis is pooled"
    return stencil.gap(stencil.operands) or "the innermost axis has no aligned vectors"


def general(stencil: Stencil, chip: Chip) -> GpuKernel:
    """One element at a time, with any strides."""
    return Direct.of(stencil, _cheapest(stencil, chip, 1)[1])
