"""The schedule for a max's gradient along one axis of long windows.

Each thread zeroes a segment of dx, and then adds up the runs of outputs whose argmax lies in it.
"""

import math
from dataclasses import dataclass

from poolkit._gpu.builder import WARP, PtxBuilder
from poolkit._gpu.candidates import only_loops
from poolkit._gpu.kernel import Chip, GpuKernel, describe_segments, dynamic_grid
from poolkit._ir.values import Value, ceil_div, minimum, unravel
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.argmax_runs import ArgmaxRuns
from poolkit._tiles.counts import MAX_UNROLLED
from poolkit._tiles.splits import Split

from .block_tiles import candidate_kernels, why_not_copyable
from .per_thread import PerThreadKernel
from .shared_kernel import SharedKernel

# Measured on an H200. Below this overlap, comparing every winner in a tile is as quick.
_MIN_OVERLAP = 12
# The length of a segment in shared memory, and the longest window span that gets it.
_SEGMENTS = ((31, 64), (47, 128), (95, 256))
_ENOUGH_THREADS = 96
_MAX_STRIDE = 4


@dataclass(frozen=True)
class ArgmaxRunsKernel(PerThreadKernel):
    """The kernel whose segments lie in global memory."""

    runs: ArgmaxRuns

    @property
    def _is_innermost(self) -> bool:
        return self.runs.dim_index == len(self.stencil.dims) - 1

    @property
    def takes_any_window(self) -> bool:
        return self.stencil.loops_any_window

    @property
    def tiling(self) -> str:
        return describe_segments(self.stencil, self.runs.dim_index, self.runs.length)

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        def clear_together(thread: Value) -> None:
            """Each warp clears its threads' segments one by one, so that it writes whole lines."""

            def clear(thread_id: Value) -> None:
                line = [Index(n, n) for n in unravel(thread_id, self.grid)]
                self.runs.clear(Operands(frame, self.stencil), line, thread % WARP, WARP)

            first = builder.block_id(self.blocks) * self.threads + thread // WARP * WARP
            builder.loop(first, minimum(first + WARP, math.prod(self.grid)), clear)

        if self._is_innermost:
            builder.phase(self.threads, clear_together)
        super().emit(builder, frame)

    def emit_thread(self, frame: Frame, at: list[Value], thread_id: Value) -> None:
        operands, line = Operands(frame, self.stencil), [Index(n, n) for n in at]
        if not self._is_innermost:
            self.runs.clear(operands, line)
        self.runs.accumulate(operands, line, batch=8)


@dataclass(frozen=True)
class SharedArgmaxRunsKernel(SharedKernel):
    """The kernel whose segments are tiles in shared memory, where scattered stores are cheap."""

    copies_all_results = True

    def emit_tile(self, operands: Operands, at: list[Value]) -> None:
        (dim,) = self.stencil.windowed
        line = [Index(n, n) for n in at]
        runs = ArgmaxRuns(dim, self.splits[dim].width(self.stencil.dims[dim]))
        runs.clear(operands, line, batch=8)
        runs.accumulate(operands, line, batch=8)


def in_segments(stencil: Stencil) -> SharedKernel | None:
    """The kernel with segments about a window long in shared memory, if there can be one."""
    runs = ArgmaxRuns.of(stencil, _MIN_OVERLAP, windows=4)
    if isinstance(runs, str):
        return None
    dim = stencil.dims[runs.dim_index]
    assert dim.access
    span = dim.access.windows.span
    if why_not_copyable(stencil) or dim.access.cell > _MAX_STRIDE or span > _SEGMENTS[-1][1]:
        return None
    # Neighbouring threads' segments start in different banks if their length is odd.
    length = next(n for n, most in _SEGMENTS if span <= most)
    count = ceil_div(min(length, dim.targets | 1), dim.access.cell)
    splits = tuple(Split("unrolled", count) if other is dim else Split() for other in stencil.dims)
    return SharedArgmaxRunsKernel(stencil, splits)


def _shared_kernel(stencil: Stencil, chip: Chip) -> SharedKernel | None:
    """That kernel, with the smallest block of enough threads."""
    segments = in_segments(stencil)
    kernels = list(candidate_kernels(segments, chip)) if segments else []
    for kernel in kernels:
        if math.prod(kernel.block_tile) >= _ENOUGH_THREADS:
            return kernel
    return kernels[-1] if kernels else None


def argmax_runs(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    runs = ArgmaxRuns.of(stencil, _MIN_OVERLAP, windows=4)
    if isinstance(runs, str):
        return runs
    if only_loops(stencil, chip):
        return "the windows are too little work to be worth a kernel of their own"
    if kernel := _shared_kernel(stencil, chip):
        return kernel
    if stencil.volume <= MAX_UNROLLED:
        return "segments cannot use shared memory, and in global memory a tile is faster"
    grid = stencil.grid({runs.dim_index: runs.segments(stencil)})
    return ArgmaxRunsKernel(stencil, dynamic_grid(grid), runs)
