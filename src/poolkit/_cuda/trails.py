"""The schedule for a max's gradient along one axis of long windows: a thread takes a segment."""

import math
from dataclasses import dataclass

from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.sites import Memory, Point
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.tiling import MAX_UNROLLED
from poolkit._codegen.trail import Trail
from poolkit._codegen.values import Value, ceil_div, minimum, unravel
from poolkit._problem.axis import Windows

from . import boxes
from .block import WARP, Block
from .direct import PerThread
from .kernel import Chip, GpuKernel, counted_grid
from .staged import Staged

# Measured on an H200. Below this overlap, comparing every winner in a tile is as quick.
_MIN_OVERLAP = 12
# A staged segment's length, and the longest span that gets it.
_SEGMENTS = ((31, 64), (47, 128), (95, 256))
_ENOUGH_THREADS = 96
_MOST_STRIDE = 4


@dataclass(frozen=True)
class Trails(PerThread):
    trail: Trail

    @property
    def _is_innermost(self) -> bool:
        return self.trail.number == len(self.stencil.dims) - 1

    def emit(self, block: Block, frame: Frame) -> None:
        def clear_together(thread: Value) -> None:
            """Each warp clears its threads' segments one by one, so that it writes whole lines."""

            def clear(number: Value) -> None:
                line = [Point(n, n) for n in unravel(number, self.grid)]
                self.trail.clear(Memory(frame, self.stencil), line, thread % WARP, WARP)

            first = block.number(self.blocks) * self.threads + thread // WARP * WARP
            block.loop(first, minimum(first + WARP, math.prod(self.grid)), clear)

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
    """A tile is a segment, whose results are written in no order."""

    stages_results = True

    def work(self, memory: Memory, at: list[Value]) -> None:
        (number,), line = self.stencil.reaching, [Point(n, n) for n in at]
        trail = Trail(number, self.cuts[number].width(self.stencil.dims[number]))
        trail.clear(memory, line, batch=8)
        trail.follow(memory, line, batch=8)


def _staged(stencil: Stencil, number: int, chip: Chip) -> Staged | None:
    """With segments about as long as a window, in the smallest box that has enough threads."""
    dim = stencil.dims[number]
    assert dim.reach and isinstance(dim.reach.axis, Windows)
    span = dim.reach.axis.span
    if boxes.unstageable(stencil) or dim.reach.cell > _MOST_STRIDE or span > _SEGMENTS[-1][1]:
        return None
    # Neighbouring threads' segments start in different banks if their length is odd.
    length = next(n for n, most in _SEGMENTS if span <= most)
    count = ceil_div(min(length, dim.targets | 1), dim.reach.cell)
    cuts = tuple(Cut("unrolled", count) if other is dim else Cut() for other in stencil.dims)
    fitting = [k for k in boxes.growing(StagedTrails(stencil, cuts), chip) if boxes.fits(k, chip)]
    full = [kernel for kernel in fitting if math.prod(kernel.box) >= _ENOUGH_THREADS]
    return next(iter(full or fitting[-1:]), None)


def trails(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    trail = Trail.of(stencil, _MIN_OVERLAP, windows=4)
    if isinstance(trail, str):
        return trail
    if staged := _staged(stencil, trail.number, chip):
        return staged
    if stencil.volume <= MAX_UNROLLED:
        return "segments cannot be staged, and a tile beats walking main memory"
    grid = stencil.grid({trail.number: trail.segments(stencil)})
    return Trails(stencil, counted_grid(grid), trail)
