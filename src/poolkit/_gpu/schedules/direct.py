"""Schedules in which each thread reads and writes main memory for a tile of its own."""

import functools
import math
from dataclasses import dataclass

from poolkit._gpu import costs
from poolkit._gpu.builder import SECTOR, WARP, PtxBuilder
from poolkit._gpu.candidates import Splits, candidates
from poolkit._gpu.kernel import Chip, GpuKernel, aligned_lanes, counted_grid, describe_splits
from poolkit._ir.values import Number, Value, ceil_div, unravel
from poolkit._problem.axis import Windows
from poolkit._stencil.access import Taps
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import OpCounts, shares_loop, tiles
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile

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

    def emit(self, block: PtxBuilder, frame: Frame) -> None:
        def run(thread: Value) -> None:
            number = block.number(self.blocks) * self.threads + thread
            with block.when(number < math.prod(self.grid)):
                self.work(frame, unravel(number, self.grid), number)

        block.phase(self.threads, run)


@dataclass(frozen=True)
class Direct(PerThread):
    splits: tuple[Split, ...]

    @staticmethod
    def of(stencil: Stencil, splits: Splits) -> "Direct":
        return Direct(stencil, counted_grid(tiles(stencil, splits)), splits)

    @property
    def tiling(self) -> str:
        return describe_splits(self.stencil, self.splits)

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        steps = zip(self.splits, self.stencil.dims, at, strict=True)
        walks = [split.start(frame, dim, tile) for split, dim, tile in steps]
        Tile(Operands(frame, self.stencil, self.splits[-1].lanes), walks).run()


def _rereads(stencil: Stencil, splits: Splits) -> float:
    """Sources that neighbouring blocks both load, as a share of the traffic."""
    ratio, neighbours = 1.0, 1
    for dim, split in zip(stencil.dims[::-1], splits[::-1], strict=True):
        if dim.overlap > 1:
            halo = split.reads(dim) * dim.targets / (split.width(dim) * dim.sources) - 1
            ratio *= 1 + max(halo, 0) / min(max(_THREADS / neighbours, 1), split.tiles(dim))
        neighbours *= split.tiles(dim)
    return (ratio - 1) * costs.source_share(stencil)


def _unread(stencil: Stencil) -> float:
    """Sources that lie between windows, in whole sectors, as a share of the traffic."""
    read = 1.0
    for dim in stencil.dims:
        axis = dim.access.axis if isinstance(dim.access, Taps) else None
        if isinstance(axis, Windows) and abs(dim.strides[0]) >= 2 * SECTOR:
            read *= min(axis.window / axis.stride, axis.spacing / axis.dilation)
    return (1 - read) * costs.source_share(stencil)


def _wasted(stencil: Stencil, lanes: int, operand: Operand, access: costs.WarpAccess) -> float:
    """The bytes in an access's sectors that are not the warp's own, for each that is."""
    useful, row = (n * operand.size for n in (WARP * lanes, stencil.shape(operand)[-1]))
    straddled = (SECTOR - math.gcd(row, SECTOR)) / min(row, useful) if row > SECTOR else 0
    return min(max(access.sectors * SECTOR / useful - 1, straddled), 3)


def _estimate(stencil: Stencil, chip: Chip, splits: Splits, counted: OpCounts) -> float:
    lanes, share, grid = splits[-1].lanes, costs.source_share(stencil), tiles(stencil, splits)
    reads, writes = (
        [costs.warp_access(stencil, splits, grid, o, stencil.strides(o.name)) for o in operands]
        for operands in (stencil.sources, stencil.at_target)
    )
    memory = 1 - _unread(stencil) + 0.22 * _rereads(stencil, splits)
    memory += 0.4 * share * _wasted(stencil, lanes, stencil.sources[0], reads[0])
    memory += (1 - share) * _wasted(stencil, lanes, stencil.at_target[0], writes[0])
    # Long straight code leaves few warps to hide its loads, and so do narrow loads.
    memory += 1.7e-4 * counted.code * costs.state_registers(stencil, lanes)
    narrow = 1.15 if lanes * stencil.operands[0].size < 8 else 1
    load = costs.CostTerms(
        1.3 * sum(access.lines for access in reads),
        5.5 * sum(access.sectors for access in writes),
        addressing=6.0,
        memory=memory,
        block=costs.BlockTerms(ceil_div(math.prod(grid), _THREADS), _THREADS, _THREADS),
    )
    return costs.estimate(stencil, chip, splits, counted, load) * narrow


def most_lanes(stencil: Stencil) -> int:
    """Lanes may lie along an unpooled dimension, or along the inputs of one whole window."""
    inner = stencil.dims[-1]
    if not inner.access:
        return aligned_lanes(stencil, stencil.operands, repeats=True)
    return aligned_lanes(stencil, stencil.at_target) if inner.is_whole and shares_loop(inner) else 1


@functools.lru_cache(maxsize=4)
def cheapest(stencil: Stencil, chip: Chip, lanes: int) -> tuple[float, Splits]:
    if not stencil.rule.state:
        return 1.0, (*[Split()] * (len(stencil.dims) - 1), Split(lanes=lanes))
    size = stencil.operands[0].size
    options = [
        (_estimate(stencil, chip, splits, counted), splits)
        for width in [n for n in (lanes, lanes // 2, lanes // 4) if n * size >= 4] or [lanes]
        for splits, counted in candidates(stencil, chip, width)
    ]
    return min(options, key=lambda option: option[0])
