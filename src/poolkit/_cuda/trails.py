"""The schedule for a max's gradient along one axis of long windows: a thread takes a segment."""

import math
from dataclasses import dataclass

from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.tile import Memory, unravel
from poolkit._codegen.tiling import MAX_UNROLLED
from poolkit._codegen.trail import Trail
from poolkit._codegen.values import Number, Value, minimum
from poolkit._codegen.walks import Point

from .block import Block
from .direct import PerThread
from .kernel import Chip, GpuKernel
from .staged import Staged

_WARP = 32


@dataclass(frozen=True)
class Trails(PerThread):
    trail: Trail

    @property
    def grid(self) -> list[Number]:
        grid = [dim.targets for dim in self.stencil.dims]
        grid[self.trail.number] = self.trail.segments(self.stencil)
        return grid

    @property
    def _is_innermost(self) -> bool:
        return self.trail.number == len(self.stencil.dims) - 1

    def emit(self, block: Block, frame: Frame) -> None:
        def clear_together(thread: Value) -> None:
            """Each warp clears its threads' segments one by one, so that it writes whole lines."""

            def clear(number: Value) -> None:
                line = [Point(n, n) for n in unravel(number, self.grid)]
                self.trail.clear(Memory(frame, self.stencil), line, thread % _WARP, _WARP)

            first = block.number(self.blocks) * self.threads + thread // _WARP * _WARP
            block.loop(first, minimum(first + _WARP, math.prod(self.grid)), clear)

        if self._is_innermost:
            block.phase(self.threads, clear_together)
        super().emit(block, frame)

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        memory, line = Memory(frame, self.stencil), [Point(n, n) for n in at]
        if not self._is_innermost:
            self.trail.clear(memory, line)
        self.trail.follow(memory, line, batch=8)


@dataclass(frozen=True)
class StagedTrails(Staged):
    """A tile is a segment."""

    scatters = True

    def work(self, memory: Memory, at: list[Value]) -> None:
        (number,), line = self.stencil.reaching, [Point(n, n) for n in at]
        trail = Trail(number, self.cuts[number].width(self.stencil.dims[number]))
        trail.clear(memory, line, batch=8)
        trail.follow(memory, line, batch=8)


def trails(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    trail = Trail.of(stencil, MAX_UNROLLED + 1, windows=4)
    return trail if isinstance(trail, str) else Trails(stencil, trail)
