"""A max's gradient along one axis of long windows, at a constant cost.

Along a line the winners never move backwards, so the windows that one input won are neighbours.
One walk over the outputs adds up each such trail and writes it to its winner. A thread owns a
segment of the inputs, so nothing is shared and the order of each sum is fixed. Dilated windows
fall into phases that share no input, and each phase has a walk of its own.
"""

import functools
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Type, Value, any_lane, ceil_div, compare, minimum, select
from poolkit._problem.axis import Windows
from poolkit._rules.max_derivatives import MaxBackward
from poolkit._stencil.access import TransposedTaps, Window
from poolkit._stencil.sites import Index, Operands, Site, with_index
from poolkit._stencil.stencil import Stencil


@dataclass(frozen=True)
class ArgmaxRuns:
    """Segments of `length` inputs along dimension `number`."""

    dim_index: int
    length: int

    @staticmethod
    def of(stencil: Stencil, overlap: int, windows: int) -> "ArgmaxRuns | str":
        """With segments about so many `windows` long."""
        rule, windowed = stencil.rule, stencil.windowed
        if not (isinstance(rule, MaxBackward) and rule.monotone and len(windowed) == 1):
            return "it takes the gradient of a max along one axis"
        access = stencil.dims[windowed[0]].access
        if not (access and isinstance(access.axis, Windows) and access.length >= overlap):
            return "windows are short or irregular"
        if rule.epilogue.reads_input:
            return "the gradient depends on its input's own value"
        return ArgmaxRuns(windowed[0], min(max(windows * access.axis.span, 256), 1 << 29))

    def segments(self, stencil: Stencil) -> Number:
        return ceil_div(stencil.dims[self.dim_index].targets, self.length)

    def _inputs(self, stencil: Stencil, line: list[Index]) -> tuple[Number, Number]:
        first = line[self.dim_index].position * self.length
        return first, minimum(first + self.length, stencil.dims[self.dim_index].targets)

    def clear(
        self, memory: Operands, line: list[Index], skip: Number = 0, step: int = 1, batch: int = 1
    ) -> None:
        """Zero a segment, which `line` names by its number, from `skip` on in steps of `step`."""
        builder, rule = memory.frame.builder, memory.stencil.rule

        def zero(count: int, position: Value, nothing: State) -> State:
            for at in [with_index(line, self.dim_index, position + n * step) for n in range(count)]:
                memory.store(at, rule.finish(rule.identity(builder), Site(memory, at)))
            return nothing

        first, end = self._inputs(memory.stencil, line)
        builder.fold_in_batches(first + skip, end, (), zero, step, batch)

    def accumulate(self, memory: Operands, line: list[Index], batch: int = 1) -> None:
        """Write the trails of a segment that has been cleared, reading `batch` outputs at once."""
        stencil, builder, rule = memory.stencil, memory.frame.builder, memory.stencil.rule
        access = stencil.dims[self.dim_index].access
        assert isinstance(access, TransposedTaps) and isinstance(access.axis, Windows)
        axis, (first, end) = access.axis, self._inputs(stencil, line)
        spacing = axis.spacing
        start, stop = access.outputs(first, end - 1)

        def read(output: Value) -> State:
            """The winner's position, or -1, and its gradient."""
            dy, tap = rule.read(Site(memory, with_index(line, self.dim_index, output)))
            found = tap.to(Type("uint", tap.type.bits)) < axis.window
            offset = tap.to(builder.index_type) * axis.dilation
            return select(found, Window(access.pooled, output).start + offset, -1), dy

        def write(trail: State, ended: Number) -> None:
            winner, total = trail
            due = (winner >= first) & (winner < end) & ended
            if due is not False:
                self._store(memory, line, winner, total, due)

        def extend(trail: State, item: State) -> State:
            (before, total), (winner, dy) = trail, item
            ended = compare("ne", winner, before)
            write(trail, ended)
            return winner, select(ended, dy, total + dy)

        def walk(phase: Value) -> None:
            def steps(count: int, output: Value, trail: State) -> State:
                items = [read(output + n * spacing) for n in range(count)]
                return functools.reduce(extend, items, trail)

            trail = tuple(
                value.broadcast(memory.lanes)
                for value in (builder.index(-1), *rule.identity(builder))
            )
            write(builder.fold_in_batches(phase, stop, trail, steps, spacing, batch), True)

        if spacing == 1:
            walk(builder.index(start))
        else:
            builder.loop(start, minimum(start + spacing, stop), walk)

    def _store(
        self, memory: Operands, line: list[Index], winner: Value, total: Value, due: Number
    ) -> None:
        builder, rule, (result,) = (
            memory.frame.builder,
            memory.stencil.rule,
            memory.stencil.at_target,
        )

        def place(position: Value) -> Pointer:
            return memory.locate(result.name, with_index(line, self.dim_index, position), 1)

        with builder.when(due if memory.lanes == 1 else any_lane(due)):
            bits = rule.finish((total,), Site(memory, line))[result.name]
            if memory.lanes == 1:
                return place(winner).store(bits)
            # A branch for each lane would be mispredicted, so the others store to a spare place.
            spare = Pointer.on_stack(builder, result.size).address
            for lane in range(memory.lanes):
                address = (place(winner.lane(lane)) + lane * result.size).address
                Pointer.at(select(due.lane(lane), address, spare)).store(bits.lane(lane))
        return None
