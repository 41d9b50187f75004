"""The schedule for the gradient of a max along one axis of long windows."""

from dataclasses import dataclass, replace

from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.argmax_runs import ArgmaxRuns
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.splits import Split

from .shifted import ShiftedOperands

# With fewer windows over each input, comparing all their winners in vectors is quicker.
_MIN_OVERLAP = 25
# From this stride on, outputs are so few that the work is little more than clearing the inputs.
_LONG_STRIDE = 16
_LANES = 32


@dataclass(frozen=True)
class ArgmaxRunsKernel(CpuKernel):
    """A kernel that reduces the runs of `lanes` neighbouring lines at a time."""

    runs: ArgmaxRuns
    lanes: int
    contiguous: bool
    """Whether each segment is one run of memory."""

    @property
    def grid(self) -> list[Number]:
        stencil, last = self.stencil, len(self.stencil.dims) - 1
        strips = ceil_div(stencil.dims[last].targets, self.lanes)
        return stencil.grid({last: strips, self.runs.dim_index: self.runs.segments(stencil)})

    @property
    def takes_any_window(self) -> bool:
        return self.stencil.loops_any_window

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[-1] = self.lanes
        tile[self.runs.dim_index] = self.runs.length
        return self._summarise(tile, self.lanes)

    @property
    def cost(self) -> int:
        return 32 * self.stencil.targets

    def finalised(self) -> "ArgmaxRunsKernel":
        """This kernel with its grain.

        A last vector of lines overlaps its neighbour, so one thread must have both.
        """
        kernel = super().finalised()
        if self.stencil.dims[-1].targets % self.lanes == 0:
            return kernel
        return replace(kernel, grain=(*kernel.grain[:-1], self.grid[-1]))

    def prepare(self, frame: Frame) -> Operands:
        return ShiftedOperands(frame, self.stencil, self.lanes, prefetch_distance=self.lanes)

    def _clear(self, operands: Operands, line: list[Index]) -> None:
        """Zero a segment, in vectors along it if it is one run of memory."""
        stencil, builder = self.stencil, operands.frame.builder
        if not self.contiguous:
            self.runs.clear(operands, line)
            return
        (result,), rule = stencil.at_target, stencil.rule
        zero = rule.finish(rule.identity(builder), Site(operands, line))[result.name]

        def store(count: int, position: Value, nothing: State) -> State:
            at = [*line[:-1], Index(position, position)]
            operands.locate(result.name, at, 1).store(zero.broadcast(count))
            return nothing

        first, end = self.runs.inputs(stencil, line)
        builder.fold_in_batches(first, end, (), store, 1, LINE // result.size)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        def segment(at: list[Value]) -> None:
            line = [Index(n, n) for n in at]
            if self.lanes > 1:
                walk = Split(lanes=self.lanes).start(operands.frame, self.stencil.dims[-1], at[-1])
                line[-1] = walk.targets[0]
            self._clear(operands, line)
            self.runs.accumulate(operands, line, batch=4 if self.lanes == 1 else 1)

        loop_nest(operands.frame.builder, ranges, segment)


def argmax_runs(stencil: Stencil, isa: Target) -> CpuKernel | str:
    inner = stencil.dims[-1]
    # Across many lines a gather has whole vectors, where runs store a lane at a time.
    lines = 1 if inner.access else inner.targets
    strides = [axis.stride for dim in stencil.dims if (axis := dim.regular)]
    sparse = min(strides, default=1) >= _LONG_STRIDE * lines
    runs = ArgmaxRuns.of(stencil, 2 if sparse else _MIN_OVERLAP, windows=8)
    if isinstance(runs, str):
        return runs
    across = not inner.access and not stencil.why_not_contiguous(stencil.operands)
    along = bool(inner.access) and not stencil.why_not_contiguous(stencil.at_target)
    lanes = min(_LANES, power_of_two_up_to(inner.targets)) if across else 1
    return ArgmaxRunsKernel(stencil, runs, lanes, along)
