"""Schedules whose lanes lie along the innermost dimension of the targets, and the general one."""

import math
from dataclasses import dataclass

from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.tile import Cut, Memory, Tile
from poolkit._codegen.values import Number, Value

from .kernel import CpuKernel, nest, runs_for


@dataclass(frozen=True)
class Tiled(CpuKernel):
    cuts: tuple[Cut, ...]

    @staticmethod
    def of(stencil: Stencil, cuts: list[Cut]) -> "Tiled":
        grid = Tiled(stencil, (), tuple(cuts)).grid
        return Tiled(stencil, runs_for(stencil, grid), tuple(cuts))

    @property
    def grid(self) -> list[Number]:
        return [cut.tiles(dim) for cut, dim in zip(self.cuts, self.stencil.dims, strict=True)]

    @property
    def effort(self) -> int:
        reads = math.prod(
            cut.reads(dim) for cut, dim in zip(self.cuts, self.stencil.dims, strict=True)
        )
        return max(self.stencil.traffic, 8 * reads * math.prod(self.grid))

    def emit(self, frame: Frame, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        memory = Memory(frame, self.stencil, self.cuts[-1].lanes)

        def tile(at: list[Value]) -> None:
            steps = zip(self.cuts, self.stencil.dims, at, strict=True)
            Tile(memory, [cut.start(frame, dim, number) for cut, dim, number in steps]).run()

        nest(frame.builder, ranges, tile)


def general(stencil: Stencil, _: object) -> Tiled:
    """One target at a time."""
    return Tiled.of(stencil, [Cut()] * len(stencil.dims))
