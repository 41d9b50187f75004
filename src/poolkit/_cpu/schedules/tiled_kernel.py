"""The kernel of `channels`, `inputs` and `general`: a loop nest over register tiles."""

import math
from dataclasses import dataclass

from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.values import Number, Value
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Static
from poolkit._stencil.sites import Operands
from poolkit._tiles.counts import count_ops, loops_any_window, tiles
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile

from .shifted import ShiftedOperands

_NO_PREFETCH = Static(0)


@dataclass(frozen=True)
class Tiled(CpuKernel):
    """A kernel with one split for each dimension, and lanes along the last.

    `ShiftedOperands` says how it prefetches, by `prefetch_distance`.
    """

    splits: tuple[Split, ...]
    prefetch_distance: Size = _NO_PREFETCH

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self.splits)

    @property
    def takes_any_window(self) -> bool:
        return loops_any_window(self.stencil, self.splits)

    @property
    def summary(self) -> str:
        tile = [split.width(dim) for split, dim in zip(self.splits, self.stencil.dims, strict=True)]
        return self._summarise(tile, self.splits[-1].lanes, self.splits)

    @property
    def cost(self) -> int:
        counts = count_ops(self.stencil, self.splits)
        operations = (counts.reads + counts.combines) * math.prod(self.grid)
        return max(self.stencil.traffic, 8 * operations)

    def prepare(self, frame: Frame) -> Operands:
        return ShiftedOperands(frame, self.stencil, self.splits[-1].lanes, self.prefetch_distance)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        def tile(at: list[Value]) -> None:
            entries = zip(self.splits, self.stencil.dims, at, strict=True)
            walks = [split.start(operands.frame, dim, index) for split, dim, index in entries]
            Tile(operands, walks).run()

        loop_nest(operands.frame.builder, ranges, tile)
