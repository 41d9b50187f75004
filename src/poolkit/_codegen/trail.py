"""A max's gradient along one axis of long windows, at a constant cost.

Along a line the winners never move backwards, so the windows that one input won are neighbours.
One walk over the outputs adds up each such trail and writes it to its winner. A thread owns a
segment of the inputs, so nothing is shared and the order of each sum is fixed.
"""

from dataclasses import dataclass

from .builder import State
from .geometry import Window
from .memory import Pointer
from .rules.routes import Route
from .stencil import Stencil
from .tile import Memory, Site
from .values import Number, Type, Value, any_lane, ceil_div, compare, equal, minimum, select
from .walks import Point, States, carry, placed


@dataclass(frozen=True)
class Trail:
    """Segments of `length` inputs along dimension `number`."""

    number: int
    length: int

    @staticmethod
    def of(stencil: Stencil, overlap: int, windows: int) -> "Trail | str":
        """With segments about so many `windows` long."""
        rule, reaching = stencil.rule, stencil.reaching
        if not (isinstance(rule, Route) and rule.monotone and len(reaching) == 1):
            return "it takes the gradient of a max along one axis"
        reach = stencil.dims[reaching[0]].reach
        if not (reach and reach.periodic and reach.length >= overlap and reach.axis.dilation == 1):
            return "windows are short, irregular or dilated"
        if [operand.role for operand in stencil.at_target] != ["result"]:
            return "the gradient depends on its input's own value"
        return Trail(reaching[0], min(max(windows * reach.axis.window, 256), 1 << 29))

    def segments(self, stencil: Stencil) -> Number:
        return ceil_div(stencil.dims[self.number].targets, self.length)

    def _inputs(self, stencil: Stencil, line: list[Point]) -> tuple[Number, Number]:
        first = line[self.number].position * self.length
        return first, minimum(first + self.length, stencil.dims[self.number].targets)

    def clear(self, memory: Memory, line: list[Point], skip: Number = 0, step: Number = 1) -> None:
        """Zero a segment, which `line` names by its number, from `skip` on in steps of `step`."""
        builder, rule = memory.frame.builder, memory.stencil.rule

        def zero(position: Value) -> None:
            at = placed(line, self.number, position)
            memory.store(at, rule.finish(rule.identity(builder), Site(memory, at)))

        first, end = self._inputs(memory.stencil, line)
        builder.loop(first + skip, end, zero, step)

    def follow(self, memory: Memory, line: list[Point], unroll: int = 1) -> None:
        """Write the trails of a segment that has been cleared."""
        stencil, builder, rule = memory.stencil, memory.frame.builder, memory.stencil.rule
        reach, (result,) = stencil.dims[self.number].reach, stencil.at_target
        assert reach
        first, end = self._inputs(stencil, line)
        origin = memory.locate(result.name, placed(line, self.number, 0), 1)
        stride = stencil.strides(result.name)[self.number]

        def write(winner: Value, total: Value, ended: Number) -> None:
            bits = rule.finish((total,), Site(memory, placed(line, self.number, first)))[
                result.name
            ]
            due = (winner >= first) & (winner < end) & ended
            if due is False:
                return
            if memory.lanes == 1:
                with builder.when(due):
                    origin.step(winner, stride).store(bits)
                return
            # A branch for each lane would be mispredicted, so the others store to a spare place.
            with builder.when(any_lane(due)):
                spare = Pointer.on_stack(builder, result.size).address
                for lane in range(memory.lanes):
                    address = (origin.step(winner.lane(lane), stride) + lane * result.size).address
                    Pointer.at(select(due.lane(lane), address, spare)).store(bits.lane(lane))

        def step(output: Number, carried: States) -> States:
            before, total = carried[()]
            dy, tap = rule.read(Site(memory, placed(line, self.number, output)))
            found = tap.to(Type("uint", tap.type.bits)) < reach.axis.window
            start = Window(reach.pooled, output).start
            winner = select(found, start + tap.to(builder.index_type), -1)
            ended = compare("ne", winner, before)
            if memory.lanes == 1 and not builder.target.is_gpu:  # trails are long: branch once

                def restart() -> State:
                    write(before, total, True)
                    return (dy,)

                return {(): (winner, *builder.choose(ended, restart, lambda: (total + dy,)))}
            write(before, total, ended)
            return {(): (winner, select(equal(winner, before), total, 0) + dy)}

        blank = tuple(
            v.broadcast(memory.lanes) for v in (builder.index(-1), *rule.identity(builder))
        )
        last = carry(builder, *reach.turns(first, end - 1), {(): blank}, step, unroll=unroll)
        winner, total = last[()]
        write(winner, total, True)
