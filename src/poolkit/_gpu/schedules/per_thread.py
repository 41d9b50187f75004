"""The base of kernels whose threads work independently, without shared memory."""

import math
from dataclasses import dataclass

from poolkit._gpu.builder import PtxBuilder
from poolkit._gpu.kernel import GpuKernel
from poolkit._ir.values import Number, Value, ceil_div, unravel
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes

THREADS = 128


@dataclass(frozen=True)
class PerThreadKernel(GpuKernel):
    """A kernel with a thread for each point of `grid`, whose last dimension varies fastest."""

    grid: Sizes

    @property
    def threads(self) -> Number:
        return THREADS

    @property
    def blocks(self) -> Number:
        return ceil_div(math.prod(self.grid), self.threads)

    def emit_thread(self, frame: Frame, at: list[Value], thread_id: Value) -> None:
        """Write the work of the thread `at` a point. `thread_id` counts through all blocks."""
        raise NotImplementedError

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        def run(thread: Value) -> None:
            thread_id = builder.block_id(self.blocks) * self.threads + thread
            with builder.when(thread_id < math.prod(self.grid)):
                self.emit_thread(frame, unravel(thread_id, self.grid), thread_id)

        builder.phase(self.threads, run)
