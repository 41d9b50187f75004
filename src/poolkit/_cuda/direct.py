"""Schedules in which each thread reads and writes main memory for a tile of its own."""

import math
from dataclasses import dataclass

from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.tile import Cut, Memory, Tile, unravel
from poolkit._codegen.tiling import tiles
from poolkit._codegen.values import Number, Value, ceil_div

from . import costs
from .block import Block
from .kernel import Chip, GpuKernel, aligned_lanes


@dataclass(frozen=True)
class PerThread(GpuKernel):
    """A thread for each point of a grid; neighbouring threads differ along its last dimension."""

    @property
    def grid(self) -> list[Number]:
        raise NotImplementedError

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        raise NotImplementedError

    @property
    def threads(self) -> Number:
        return 128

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

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self.cuts)

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        steps = zip(self.cuts, self.stencil.dims, at, strict=True)
        walks = [cut.start(frame, dim, tile) for cut, dim, tile in steps]
        Tile(Memory(frame, self.stencil, self.cuts[-1].lanes), walks).run()


def choices(stencil: Stencil, chip: Chip, lanes: list[int]) -> list[tuple[float, costs.Cuts]]:
    def access(cuts: costs.Cuts) -> tuple[float, float]:
        """A cycle for each 128 bytes that a warp's access spans."""
        dim, cut = stencil.dims[-1], cuts[-1]
        step = cut.count * dim.reach.step if dim.reach and dim.reach.periodic else cut.width(dim)
        read = sum(max(step * operand.size / 4, 1) for operand in stencil.sources)
        return read, sum(max(cut.width(dim) * operand.size / 4, 1) for operand in stencil.at_target)

    return costs.ranked(stencil, chip, lanes, access)


def channels(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    """Vectors along an unpooled innermost dimension."""
    if stencil.dims[-1].reach:
        return "the innermost axis is pooled"
    lanes, size = aligned_lanes(stencil), stencil.operands[0].size
    if lanes * size < 8:
        return stencil.gap(stencil.operands) or "the innermost axis has no aligned 8-byte vectors"
    options = [n for n in (lanes, lanes // 2, lanes // 4) if n * size >= 4]
    return Direct(stencil, choices(stencil, chip, options)[0][1])


def general(stencil: Stencil, chip: Chip) -> GpuKernel:
    """One element at a time, with any strides."""
    if not stencil.rule.state:
        return Direct(stencil, (Cut(),) * len(stencil.dims))
    return Direct(stencil, choices(stencil, chip, [1])[0][1])
