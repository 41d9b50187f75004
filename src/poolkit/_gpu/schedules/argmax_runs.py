"""The schedule for a max's gradient along one axis of long windows: a thread takes a segment."""

import math
from dataclasses import dataclass

from poolkit._gpu.builder import WARP, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel, counted_grid, describe_segments
from poolkit._ir.values import Value, ceil_div, minimum, unravel
from poolkit._problem.axis import Windows
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.argmax_runs import ArgmaxRuns
from poolkit._tiles.counts import MAX_UNROLLED
from poolkit._tiles.splits import Split

from . import shared
from .direct import PerThread
from .shared_kernel import SharedKernel

# Measured on an H200. Below this overlap, comparing every winner in a tile is as quick.
_MIN_OVERLAP = 12
# A staged segment's length, and the longest span that gets it.
_SEGMENTS = ((31, 64), (47, 128), (95, 256))
_ENOUGH_THREADS = 96
_MOST_STRIDE = 4


@dataclass(frozen=True)
class ArgmaxRunsKernel(PerThread):
    trail: ArgmaxRuns

    @property
    def _is_innermost(self) -> bool:
        return self.trail.number == len(self.stencil.dims) - 1

    @property
    def tiling(self) -> str:
        return describe_segments(self.stencil, self.trail.number, self.trail.length)

    def emit(self, block: PtxBuilder, frame: Frame) -> None:
        def clear_together(thread: Value) -> None:
            """Each warp clears its threads' segments one by one, so that it writes whole lines."""

            def clear(number: Value) -> None:
                line = [Index(n, n) for n in unravel(number, self.grid)]
                self.trail.clear(Operands(frame, self.stencil), line, thread % WARP, WARP)

            first = block.number(self.blocks) * self.threads + thread // WARP * WARP
            block.loop(first, minimum(first + WARP, math.prod(self.grid)), clear)

        if self._is_innermost:
            block.phase(self.threads, clear_together)
        super().emit(block, frame)

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        memory, line = Operands(frame, self.stencil), [Index(n, n) for n in at]
        if not self._is_innermost:
            self.trail.clear(memory, line)
        self.trail.follow(memory, line, batch=8)


@dataclass(frozen=True)
class SharedArgmaxRuns(SharedKernel):
    """A tile is a segment, whose results are written in no order."""

    stages_results = True

    def work(self, memory: Operands, at: list[Value]) -> None:
        (number,), line = self.stencil.windowed, [Index(n, n) for n in at]
        trail = ArgmaxRuns(number, self.splits[number].width(self.stencil.dims[number]))
        trail.clear(memory, line, batch=8)
        trail.follow(memory, line, batch=8)


def _staged(stencil: Stencil, number: int, chip: Chip) -> SharedKernel | None:
    """With segments about as long as a window, in the smallest box that has enough threads."""
    dim = stencil.dims[number]
    assert dim.access and isinstance(dim.access.axis, Windows)
    span = dim.access.axis.span
    if shared.unstageable(stencil) or dim.access.cell > _MOST_STRIDE or span > _SEGMENTS[-1][1]:
        return None
    # Neighbouring threads' segments start in different banks if their length is odd.
    length = next(n for n, most in _SEGMENTS if span <= most)
    count = ceil_div(min(length, dim.targets | 1), dim.access.cell)
    splits = tuple(Split("unrolled", count) if other is dim else Split() for other in stencil.dims)
    fitting = [
        k for k in shared.growing(SharedArgmaxRuns(stencil, splits), chip) if shared.fits(k, chip)
    ]
    full = [kernel for kernel in fitting if math.prod(kernel.box) >= _ENOUGH_THREADS]
    return next(iter(full or fitting[-1:]), None)


def argmax_runs(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    trail = ArgmaxRuns.of(stencil, _MIN_OVERLAP, windows=4)
    if isinstance(trail, str):
        return trail
    if staged := _staged(stencil, trail.number, chip):
        return staged
    if stencil.volume <= MAX_UNROLLED:
        return "segments cannot be staged, and a tile beats walking main memory"
    grid = stencil.grid({trail.number: trail.segments(stencil)})
    return ArgmaxRunsKernel(stencil, counted_grid(grid), trail)
