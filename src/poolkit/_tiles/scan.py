"""Windows of any length at a constant cost, by van Herk's and Gil and Werman's block scans.

The windows of a block all hold one pivot. A scan down from it leaves each window's first part in
spare memory, and a scan up from it adds the second. Nothing is ever subtracted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum
from poolkit._problem.axis import Windows
from poolkit._stencil.access import Taps
from poolkit._stencil.sites import Index, Operands, Site, with_index
from poolkit._stencil.stencil import Stencil

from .tile import tap_weight


@dataclass(frozen=True)
class Scan:
    """Along dimension `number`, a block is `length` outputs, `spacing` apart.

    Each of its windows is the one before, moved by `shift` taps.
    """

    dim_index: int
    spacing: int
    shift: int
    length: int

    @staticmethod
    def of(stencil: Stencil, overlap: int) -> "Scan | str":
        windowed = stencil.windowed
        if len(windowed) != 1 or not stencil.rule.associative:
            return "it takes one axis of a separable rule"
        access = stencil.dims[windowed[0]].access
        if not (isinstance(access, Taps) and access.periodic and access.axis.overlap >= overlap):
            return f"fewer than {overlap} windows overlap"
        assert isinstance(access.axis, Windows)
        shift = access.axis.stride * access.axis.spacing // access.axis.dilation
        return Scan(windowed[0], access.axis.spacing, shift, access.length // shift)

    def blocks(self, stencil: Stencil) -> Number:
        targets = stencil.dims[self.dim_index].targets
        return ceil_div(targets, self.length * self.spacing) * minimum(self.spacing, targets)

    def held(self, stencil: Stencil) -> Number:
        """The outputs of a block, at most."""
        return minimum(self.length, ceil_div(stencil.dims[self.dim_index].targets, self.spacing))

    def emit(
        self,
        memory: Operands,
        lines: list[list[Index]],
        block: Value,
        spare: Callable[[Number, int, int], Pointer],
    ) -> None:
        """One block of each of `lines`. `spare(output, line, field)` is room for a state."""
        stencil, builder = memory.stencil, memory.frame.builder
        rule, dim, shift = stencil.rule, stencil.dims[self.dim_index], self.shift
        assert dim.access and isinstance(dim.access.axis, Windows)
        axis, weight = dim.access.axis, tap_weight(stencil, dim)
        phases = minimum(self.spacing, dim.targets)
        first = block // phases * (self.length * self.spacing) + block % phases
        count = minimum(
            ceil_div(clamp(dim.targets - first, 0, dim.targets), self.spacing), self.length
        )
        start = first * axis.stride - axis.before
        identity = tuple(value.broadcast(memory.lanes) for value in rule.identity(builder))
        blank = identity * len(lines)

        def each(states: State, change: Callable[[int, State], State]) -> State:
            width = len(identity)
            changed = [change(n, states[n * width : (n + 1) * width]) for n in range(len(lines))]
            return tuple(value for state in changed for value in state)

        def take(first_tap: Number, taps: Number, states: State, down: bool) -> State:
            """Fold in `taps` taps, from `first_tap` down or up."""

            def one(turn: Value, states: State) -> State:
                tap = first_tap - turn if down else first_tap + turn
                at = start + tap * axis.dilation

                def add(line: int, state: State) -> State:
                    read = rule.read(Site(memory, with_index(lines[line], self.dim_index, at)))
                    read = rule.offset_index(read, tap * weight)
                    return rule.combine(read, state) if down else rule.combine(state, read)

                real = (at >= 0) & (at < axis.size)
                return builder.choose(real, lambda: each(states, add), lambda: states)

            if isinstance(taps, int) and taps == 1:
                return builder.fold(0, 1, states, one)
            # Padding may be far longer than the input, so the loop keeps to the real taps.
            low, high = (ceil_div(maximum(n - start, 0), axis.dilation) for n in (0, axis.size))
            if down:
                begin, end = first_tap + 1 - high, first_tap + 1 - low
            else:
                begin, end = low - first_tap, high - first_tap
            return builder.fold(maximum(begin, 0), minimum(end, taps), states, one)

        def descend(turn: Value, states: State) -> State:
            output = count - 1 - turn

            def keep(line: int, state: State) -> State:
                for field, value in enumerate(state):
                    spare(output, line, field).store(value)
                return state

            return each(take(output * shift + (shift - 1), shift, states, down=True), keep)

        def ascend(output: Value, states: State) -> State:
            def finish(line: int, state: State) -> State:
                kept = tuple(spare(output, line, n).load(v.type) for n, v in enumerate(identity))
                whole = rule.offset_index(rule.combine(kept, state), -(output * shift * weight))
                target = first + output * self.spacing
                at = with_index(lines[line], self.dim_index, target)
                memory.store(at, rule.finish(whole, Site(memory, at)))
                return state

            return take(output * shift + axis.window, shift, each(states, finish), down=False)

        with builder.when(count > 0):
            builder.fold(0, count, blank, descend)
            middle = take(count * shift, axis.window - count * shift, blank, down=False)
            builder.fold(0, count, middle, ascend)
