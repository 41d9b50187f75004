"""The gradient of a max along one axis of long windows, at a constant cost for each element.

Along a line, the winner (the argmax) never moves backwards, so the outputs that share a winner form
a run. A segmented reduction over the outputs sums each run's gradients and stores the sum at its
winner. Each thread has its own segment of the inputs, so no atomics are needed and the order of
each sum is fixed. Dilated windows fall into phases that share no input, which go one after another.
"""

import functools
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Type, Value, any_lane, ceil_div, compare, minimum, select
from poolkit._problem.axis import Length
from poolkit._rules.max_derivatives import MaxBackward
from poolkit._stencil.access import TransposedTaps, Window
from poolkit._stencil.sites import Index, Operands, Site, with_index
from poolkit._stencil.stencil import Stencil


@dataclass(frozen=True)
class ArgmaxRuns:
    """The emitter for segments of `length` inputs along dimension `dim_index`.

    A `line` holds an index for each dimension, and along this one the index counts segments.
    """

    dim_index: int
    length: Length

    @staticmethod
    def of(stencil: Stencil, overlap: int, windows: int) -> "ArgmaxRuns | str":
        """The emitter whose segments are about so many `windows` long, or why there is none."""
        rule, windowed = stencil.rule, stencil.windowed
        if not (isinstance(rule, MaxBackward) and rule.monotone and len(windowed) == 1):
            return "it takes the gradient of a max along one axis"
        access = stencil.dims[windowed[0]].access
        if not (access and access.regular and access.length >= overlap):
            return "windows are short or irregular"
        if rule.epilogue.reads_input:
            return "the gradient depends on its input's own value"
        return ArgmaxRuns(windowed[0], min(max(windows * access.windows.span, 256), 1 << 29))

    def segments(self, stencil: Stencil) -> Number:
        return ceil_div(stencil.dims[self.dim_index].targets, self.length)

    def inputs(self, stencil: Stencil, line: list[Index]) -> tuple[Number, Number]:
        first = line[self.dim_index].position * self.length
        return first, minimum(first + self.length, stencil.dims[self.dim_index].targets)

    def clear(
        self, operands: Operands, line: list[Index], skip: Number = 0, step: int = 1, batch: int = 1
    ) -> None:
        """Zero every `step`-th input of a segment, leaving out the first `skip`."""
        builder, rule = operands.frame.builder, operands.stencil.rule

        def zero(count: int, position: Value, nothing: State) -> State:
            for at in [with_index(line, self.dim_index, position + n * step) for n in range(count)]:
                operands.store(at, rule.finish(rule.identity(builder), Site(operands, at)))
            return nothing

        first, end = self.inputs(operands.stencil, line)
        builder.fold_in_batches(first + skip, end, (), zero, step, batch)

    def accumulate(self, operands: Operands, line: list[Index], batch: int = 1) -> None:
        """Store the sum of each run in a cleared segment, reading `batch` outputs at once."""
        stencil, builder, rule = operands.stencil, operands.frame.builder, operands.stencil.rule
        access = stencil.dims[self.dim_index].access
        assert isinstance(access, TransposedTaps)
        axis, (first, end) = access.windows, self.inputs(stencil, line)
        spacing = axis.spacing
        start, stop = access.outputs(first, end - 1)

        def read(output: Value) -> State:
            """An output's winner, as a position or -1 for none, and its gradient."""
            dy, tap = rule.read(Site(operands, with_index(line, self.dim_index, output)))
            found = tap.to(Type("uint", tap.type.bits)) < axis.window
            offset = tap.to(builder.index_type) * axis.dilation
            return select(found, Window(access.pooled, output).start + offset, -1), dy

        def write(run: State, ended: Number) -> None:
            winner, total = run
            stores = (winner >= first) & (winner < end) & ended
            if stores is not False:
                self._store(operands, line, winner, total, stores)

        def extend(run: State, item: State) -> State:
            (before, total), (winner, dy) = run, item
            ended = compare("ne", winner, before)
            write(run, ended)
            return winner, select(ended, dy, total + dy)

        def reduce_phase(phase: Value) -> None:
            def extend_batch(count: int, output: Value, run: State) -> State:
                items = [read(output + n * spacing) for n in range(count)]
                return functools.reduce(extend, items, run)

            run = tuple(
                value.broadcast(operands.lanes)
                for value in (builder.index(-1), *rule.identity(builder))
            )
            write(builder.fold_in_batches(phase, stop, run, extend_batch, spacing, batch), True)

        if spacing == 1:
            reduce_phase(builder.index(start))
        else:
            builder.loop(start, minimum(start + spacing, stop), reduce_phase)

    def _store(
        self, operands: Operands, line: list[Index], winner: Value, total: Value, stores: Number
    ) -> None:
        """Store `total` at `winner`, in the lanes where `stores` is true."""
        builder, rule = operands.frame.builder, operands.stencil.rule
        (result,) = operands.stencil.at_target

        def element(position: Value) -> Pointer:
            return operands.locate(result.name, with_index(line, self.dim_index, position), 1)

        with builder.when(stores if operands.lanes == 1 else any_lane(stores)):
            bits = rule.finish((total,), Site(operands, line))[result.name]
            if operands.lanes == 1:
                return element(winner).store(bits)
            # A branch for each lane would be mispredicted, so the others store to a dummy address.
            dummy = Pointer.on_stack(builder, result.size).address
            for lane in range(operands.lanes):
                address = (element(winner.lane(lane)) + lane * result.size).address
                Pointer.at(select(stores.lane(lane), address, dummy)).store(bits.lane(lane))
        return None
