"""The schedule for a max's gradient along one axis of long windows, at a constant cost.

Along a line the winners never move backwards, so the windows that one input won are neighbours.
One walk over the outputs adds up each such trail and writes it to its winner. A thread owns a
segment of the inputs, so nothing is shared and the order of each sum is fixed.
"""

from dataclasses import dataclass, replace

from poolkit._codegen.builder import State
from poolkit._codegen.geometry import Covers, Window
from poolkit._codegen.memory import Pointer
from poolkit._codegen.rules.routes import Route
from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.target import Target
from poolkit._codegen.tile import Cut, Memory, Site
from poolkit._codegen.tiling import power_of_two_up_to
from poolkit._codegen.values import Number, Value, ceil_div, equal, minimum, select
from poolkit._codegen.walks import Point

from .kernel import CpuKernel, nest

# Below this many windows an input, comparing all their winners in vectors is quicker.
_MIN_OVERLAP = 16
_LANES = 16


@dataclass(frozen=True)
class Trails(CpuKernel):
    """Segments of `length` inputs along dimension `number`, `lanes` lines at a time."""

    number: int
    length: int
    lanes: int

    @property
    def grid(self) -> list[Number]:
        grid = [dim.targets for dim in self.stencil.dims]
        grid[-1] = ceil_div(grid[-1], self.lanes)
        grid[self.number] = ceil_div(self.stencil.dims[self.number].targets, self.length)
        return grid

    @property
    def effort(self) -> int:
        return 32 * self.stencil.targets

    def in_units(self) -> "Trails":
        """A last vector of lines lies over its neighbour, so no other thread may clear that."""
        kernel = super().in_units()
        if self.stencil.dims[-1].targets % self.lanes == 0:
            return kernel
        return replace(kernel, runs=(*kernel.runs[:-1], self.grid[-1]))

    def prepare(self, frame: Frame) -> Memory:
        return Memory(frame, self.stencil, self.lanes)

    def emit(self, memory: Memory, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        stencil, builder, rule = self.stencil, memory.frame.builder, self.stencil.rule
        dim, result = stencil.dims[self.number], stencil.operands[-1]
        reach, stride = dim.reach, stencil.strides(result.name)[self.number]
        assert reach
        nowhere = Pointer.on_stack(builder, result.size).address
        zero = tuple(value.broadcast(self.lanes) for value in rule.identity(builder))

        def segment(at: list[Value]) -> None:
            line = [Point(n, n) for n in at]
            if self.lanes > 1:
                (line[-1],) = (
                    Cut(lanes=self.lanes).start(memory.frame, stencil.dims[-1], at[-1]).targets
                )
            first = at[self.number] * self.length
            end = minimum(first + self.length, dim.targets)

            def placed(position: Number) -> list[Point]:
                return [*line[: self.number], Point(position, position), *line[self.number + 1 :]]

            def clear(position: Value) -> None:
                memory.store(placed(position), rule.finish(zero, Site(memory, placed(position))))

            def follow(output: Value, carried: State) -> State:
                before, total = carried
                dy, tap = rule.read(Site(memory, placed(output)))
                winner = Window(reach.pooled, output).start + tap.to(builder.index_type)
                total = select(equal(winner, before), total, 0) + dy
                bits = rule.finish((total,), Site(memory, placed(first)))[result.name]
                mine = (
                    (winner >= first)
                    & (winner < end)
                    & (tap.to(tap.type._replace(kind="uint")) < reach.axis.window)
                )
                for lane in range(self.lanes):
                    base = memory.locate(result.name, placed(0), 1) + lane * result.size
                    address = base.step(winner.lane(lane), stride).address
                    Pointer.at(select(mine.lane(lane), address, nowhere)).store(bits.lane(lane))
                return winner, total

            builder.loop(first, end, clear)
            nobody = builder.index(-1).broadcast(self.lanes)
            builder.fold(*reach.turns(first, end - 1), (nobody, *zero), follow)

        nest(builder, ranges, segment)


def trails(stencil: Stencil, target: Target) -> CpuKernel | str:
    rule, reaching = stencil.rule, [n for n, dim in enumerate(stencil.dims) if dim.reach]
    if not (isinstance(rule, Route) and rule.monotone and len(reaching) == 1):
        return "it takes the gradient of a max along one axis"
    dim, inner = stencil.dims[reaching[0]], stencil.dims[-1]
    assert isinstance(dim.reach, Covers)
    if not dim.reach.periodic or dim.overlap < _MIN_OVERLAP or dim.reach.axis.dilation > 1:
        return "windows are short, irregular or dilated"
    if [operand.role for operand in stencil.at_target] != ["result"]:
        return "the gradient depends on its input's own value"
    across = not inner.reach and not stencil.gap(stencil.operands)
    lanes = min(_LANES, power_of_two_up_to(inner.targets)) if across else 1
    return Trails(stencil, reaching[0], max(8 * dim.reach.axis.window, 256), lanes)
