"""The schedule for a max's gradient along one axis of long windows."""

from dataclasses import dataclass, replace

from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.sites import Memory, Point
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.target import Target
from poolkit._codegen.tiling import power_of_two_up_to
from poolkit._codegen.trail import Trail
from poolkit._codegen.values import Number, Value, ceil_div

from .kernel import CpuKernel, nest
from .shifted import ShiftedMemory

# Below this many windows an input, comparing all their winners in vectors is quicker.
_MIN_OVERLAP = 25
_LANES = 32


@dataclass(frozen=True)
class Trails(CpuKernel):
    """Follows `lanes` neighbouring lines at a time."""

    trail: Trail
    lanes: int

    @property
    def grid(self) -> list[Number]:
        stencil, last = self.stencil, len(self.stencil.dims) - 1
        strips = ceil_div(stencil.dims[last].targets, self.lanes)
        return stencil.grid({last: strips, self.trail.number: self.trail.segments(stencil)})

    @property
    def effort(self) -> int:
        return 32 * self.stencil.targets

    def completed(self) -> "Trails":
        """A last vector of lines lies over its neighbour, so no other thread may clear that."""
        kernel = super().completed()
        if self.stencil.dims[-1].targets % self.lanes == 0:
            return kernel
        return replace(kernel, runs=(*kernel.runs[:-1], self.grid[-1]))

    def prepare(self, frame: Frame) -> Memory:
        return ShiftedMemory(frame, self.stencil, self.lanes, ahead=self.lanes)

    def emit(self, memory: Memory, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        def segment(at: list[Value]) -> None:
            line = [Point(n, n) for n in at]
            if self.lanes > 1:
                walk = Cut(lanes=self.lanes).start(memory.frame, self.stencil.dims[-1], at[-1])
                line[-1] = walk.targets[0]
            self.trail.clear(memory, line)
            self.trail.follow(memory, line, batch=4 if self.lanes == 1 else 1)

        nest(memory.frame.builder, ranges, segment)


def trails(stencil: Stencil, target: Target) -> CpuKernel | str:
    trail, inner = Trail.of(stencil, _MIN_OVERLAP, windows=8), stencil.dims[-1]
    if isinstance(trail, str):
        return trail
    across = not inner.reach and not stencil.gap(stencil.operands)
    return Trails(stencil, trail, min(_LANES, power_of_two_up_to(inner.targets)) if across else 1)
