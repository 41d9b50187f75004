"""The schedule for a max's gradient along one axis of long windows."""

from dataclasses import dataclass, replace

from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.argmax_runs import ArgmaxRuns
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.splits import Split

from .shifted import ShiftedOperands

# Below this many windows an input, comparing all their winners in vectors is quicker.
_MIN_OVERLAP = 25
_LANES = 32


@dataclass(frozen=True)
class ArgmaxRunsKernel(CpuKernel):
    """Follows `lanes` neighbouring lines at a time."""

    trail: ArgmaxRuns
    lanes: int

    @property
    def grid(self) -> list[Number]:
        stencil, last = self.stencil, len(self.stencil.dims) - 1
        strips = ceil_div(stencil.dims[last].targets, self.lanes)
        return stencil.grid({last: strips, self.trail.dim_index: self.trail.segments(stencil)})

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[-1] = self.lanes
        tile[self.trail.dim_index] = self.trail.length
        return self._summarise(tile, self.lanes)

    @property
    def cost(self) -> int:
        return 32 * self.stencil.targets

    def finalised(self) -> "ArgmaxRunsKernel":
        """A last vector of lines lies over its neighbour, so no other thread may clear that."""
        kernel = super().finalised()
        if self.stencil.dims[-1].targets % self.lanes == 0:
            return kernel
        return replace(kernel, grain=(*kernel.grain[:-1], self.grid[-1]))

    def prepare(self, frame: Frame) -> Operands:
        return ShiftedOperands(frame, self.stencil, self.lanes, ahead=self.lanes)

    def emit(self, memory: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        def segment(at: list[Value]) -> None:
            line = [Index(n, n) for n in at]
            if self.lanes > 1:
                walk = Split(lanes=self.lanes).start(memory.frame, self.stencil.dims[-1], at[-1])
                line[-1] = walk.targets[0]
            self.trail.clear(memory, line)
            self.trail.accumulate(memory, line, batch=4 if self.lanes == 1 else 1)

        loop_nest(memory.frame.builder, ranges, segment)


def argmax_runs(stencil: Stencil, target: Target) -> CpuKernel | str:
    trail, inner = ArgmaxRuns.of(stencil, _MIN_OVERLAP, windows=8), stencil.dims[-1]
    if isinstance(trail, str):
        return trail
    across = not inner.access and not stencil.why_not_contiguous(stencil.operands)
    return ArgmaxRunsKernel(
        stencil, trail, min(_LANES, power_of_two_up_to(inner.targets)) if across else 1
    )
