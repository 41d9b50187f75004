"""Schedules in which each thread reads and writes main memory for a tile of its own."""

import functools
import math
from dataclasses import dataclass

from poolkit._codegen.parameters import Sizes
from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.tile import Cut, Memory, Tile, unravel
from poolkit._codegen.tiling import Tally, shares_loop, tiles
from poolkit._codegen.values import Number, Value, ceil_div

from . import costs
from .block import Block
from .kernel import Chip, GpuKernel, aligned_lanes, counted_grid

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
    def of(stencil: Stencil, cuts: costs.Cuts) -> "Direct":
        return Direct(stencil, counted_grid(tiles(stencil, cuts)), cuts)

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        steps = zip(self.cuts, self.stencil.dims, at, strict=True)
        walks = [cut.start(frame, dim, tile) for cut, dim, tile in steps]
        Tile(Memory(frame, self.stencil, self.cuts[-1].lanes), walks).run()


def _rereads(stencil: Stencil, cuts: costs.Cuts) -> float:
    """Sources that neighbouring blocks both load, as a share of the traffic."""
    ratio, neighbours = 1.0, 1
    for dim, cut in zip(stencil.dims[::-1], cuts[::-1], strict=True):
        if dim.overlap > 1:
            halo = cut.reads(dim) * dim.targets / (cut.width(dim) * dim.sources) - 1
            ratio *= 1 + max(halo, 0) / min(max(_THREADS / neighbours, 1), cut.tiles(dim))
        neighbours *= cut.tiles(dim)
    return (ratio - 1) * sum(costs.share(stencil, operand) for operand in stencil.sources)


def _estimate(stencil: Stencil, chip: Chip, cuts: costs.Cuts, counted: Tally) -> float:
    dim, cut = stencil.dims[-1], cuts[-1]
    step = cut.width(dim) * dim.sources / dim.targets
    # A warp's access takes a cycle for each 128 bytes that it spans, and far more once those
    # lie too far apart for the cache to keep until the next tap.
    spans = [max(step * operand.size / 4, 1) for operand in stencil.sources]
    read = sum(10 + 1.1 * span + 8 * max(span - 4, 0) for span in spans)
    write = sum(17 * max(cut.width(dim) * operand.size / 4, 1) for operand in stencil.at_target)
    memory = sum(costs.ragged(stencil, cuts, tiles(stencil, cuts), o) for o in stencil.at_target)
    memory += 0.13 * _rereads(stencil, cuts)
    memory += 1.1e-4 * counted.code * costs.state_registers(stencil, cut.lanes)
    demand = costs.Demand(read * counted.reads + write * counted.targets, memory, registers=0.9)
    return costs.estimate(stencil, chip, cuts, counted, demand)


def _lanes(stencil: Stencil) -> int:
    """Lanes may lie along an unpooled dimension, or along the inputs of one whole window."""
    inner = stencil.dims[-1]
    if not inner.reach:
        return aligned_lanes(stencil, stencil.operands, repeats=True)
    return aligned_lanes(stencil, stencil.at_target) if inner.is_whole and shares_loop(inner) else 1


@functools.lru_cache(maxsize=4)
def _cheapest(stencil: Stencil, chip: Chip, lanes: int) -> tuple[float, costs.Cuts]:
    if not stencil.rule.state:
        return 1.0, (*[Cut()] * (len(stencil.dims) - 1), Cut(lanes=lanes))
    size = stencil.operands[0].size
    options = [
        (_estimate(stencil, chip, cuts, counted), cuts)
        for width in [n for n in (lanes, lanes // 2, lanes // 4) if n * size >= 4] or [lanes]
        for cuts, counted in costs.candidates(stencil, width)
    ]
    return min(options, key=lambda option: option[0])


def cheapest(stencil: Stencil, chip: Chip) -> tuple[float, costs.Cuts]:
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
