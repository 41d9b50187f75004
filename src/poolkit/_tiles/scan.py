"""Windows of any length at a constant cost, by the van Herk/Gil-Werman algorithm.

The windows of a block all hold one pivot. A suffix scan down from the pivot saves each window's
first part in a workspace, and a prefix scan up from it adds the second. Nothing is subtracted.
"""

from collections.abc import Callable
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum
from poolkit._problem.axis import Length
from poolkit._stencil.sites import Index, Operands, Site, with_index
from poolkit._stencil.stencil import Stencil

from .tile import merge_lanes, tap_weight
from .vectors import fold_vectors


@dataclass(frozen=True)
class Scan:
    """The emitter for blocks of `length` outputs, `spacing` apart along dimension `dim_index`.

    Each window of a block is the one before it, moved by `shift` taps. With several `tap_lanes`,
    vectors lie along the taps of one line, and their lanes are merged for each output.
    """

    dim_index: int
    spacing: int
    shift: Length
    length: Length
    tap_lanes: int = 1

    @staticmethod
    def of(stencil: Stencil, overlap: int) -> "Scan | str":
        windowed = stencil.windowed
        if len(windowed) != 1 or not stencil.rule.associative:
            return "it takes one axis of an associative rule"
        access = stencil.dims[windowed[0]].access
        if not (access and access.forward and access.periodic and access.axis.overlap >= overlap):
            return f"fewer than {overlap} windows overlap"
        axis = access.windows
        shift = axis.stride * axis.spacing // axis.dilation
        return Scan(windowed[0], axis.spacing, shift, access.length // shift)

    def blocks(self, stencil: Stencil) -> Number:
        targets = stencil.dims[self.dim_index].targets
        return ceil_div(targets, self.length * self.spacing) * minimum(self.spacing, targets)

    def held(self, stencil: Stencil) -> Number:
        """The most outputs in a block, each of which saves one state."""
        return minimum(self.length, ceil_div(stencil.dims[self.dim_index].targets, self.spacing))

    def emit(
        self,
        operands: Operands,
        lines: list[list[Index]],
        block: Value,
        saved: Callable[[Number, int, int], Pointer],
    ) -> None:
        """Emit one block of each of `lines`.

        `saved(output, line, field)` is where one field of an output's suffix is kept.
        """
        stencil, builder = operands.stencil, operands.frame.builder
        rule, dim, shift = stencil.rule, stencil.dims[self.dim_index], self.shift
        access = dim.access
        assert access and not (access.border and self.tap_lanes > 1)
        axis, weight = access.windows, tap_weight(stencil, dim)
        phases = minimum(self.spacing, dim.targets)
        first = block // phases * (self.length * self.spacing) + block % phases
        count = minimum(
            ceil_div(clamp(dim.targets - first, 0, dim.targets), self.spacing), self.length
        )
        start = first * axis.stride - axis.before
        identity = tuple(value.broadcast(operands.lanes) for value in rule.identity(builder))
        identities = identity * len(lines)

        def map_lines(states: State, change: Callable[[int, State], State]) -> State:
            width = len(identity)
            changed = [change(n, states[n * width : (n + 1) * width]) for n in range(len(lines))]
            return tuple(value for state in changed for value in state)

        def add_vector(state: State, at: Index) -> State:
            read = rule.read(Site(operands, [*lines[0][:-1], at]))
            read = read if at.valid is True else rule.mask(read, at.valid)
            return rule.extend(state, rule.offset_index(read, (at.coordinate - start) * weight))

        def fold_taps(first_tap: Number, taps: Number, states: State, down: bool) -> State:
            """Fold in `taps` taps, from `first_tap` down or up."""
            if self.tap_lanes > 1:
                lowest = start + (first_tap + 1 - taps if down else first_tap)
                run = maximum(lowest, 0), minimum(lowest + taps, axis.size)
                new = fold_vectors(builder, run, axis.size, self.tap_lanes, identity, add_vector)
                return rule.combine(new, states) if down else rule.combine(states, new)

            def fold_tap(iteration: Value, states: State) -> State:
                tap = first_tap - iteration if down else first_tap + iteration
                at = start + tap * axis.dilation
                at = access.repeated(at) if access.border else at

                def add(line: int, state: State) -> State:
                    read = rule.read(Site(operands, with_index(lines[line], self.dim_index, at)))
                    read = rule.offset_index(read, tap * weight)
                    return rule.combine(read, state) if down else rule.extend(state, read)

                real = bool(access.border) or (at >= 0) & (at < axis.size)
                return builder.choose(real, lambda: map_lines(states, add), lambda: states)

            if isinstance(taps, int) and taps == 1:
                return builder.fold(0, 1, states, fold_tap)
            if access.border:
                return builder.fold(0, taps, states, fold_tap)
            # Padding may be far longer than the input, so the loop keeps to the real taps.
            low, high = (ceil_div(maximum(n - start, 0), axis.dilation) for n in (0, axis.size))
            if down:
                begin, end = first_tap + 1 - high, first_tap + 1 - low
            else:
                begin, end = low - first_tap, high - first_tap
            return builder.fold(maximum(begin, 0), minimum(end, taps), states, fold_tap)

        def suffix_scan(iteration: Value, states: State) -> State:
            output = count - 1 - iteration

            def save(line: int, state: State) -> State:
                for field, value in enumerate(state):
                    saved(output, line, field).store(value)
                return state

            return map_lines(
                fold_taps(output * shift + (shift - 1), shift, states, down=True), save
            )

        def prefix_scan(output: Value, states: State) -> State:
            def finish(line: int, state: State) -> State:
                suffix = tuple(saved(output, line, n).load(v.type) for n, v in enumerate(identity))
                whole = rule.combine(suffix, state)
                whole = merge_lanes(rule, whole) if self.tap_lanes > 1 else whole
                whole = rule.offset_index(whole, -(output * shift * weight))
                target = first + output * self.spacing
                at = with_index(lines[line], self.dim_index, target)
                operands.store(at, rule.finish(whole, Site(operands, at)))
                return state

            return fold_taps(
                output * shift + axis.window, shift, map_lines(states, finish), down=False
            )

        with builder.when(count > 0):
            builder.fold(0, count, identities, suffix_scan)
            middle = fold_taps(count * shift, axis.window - count * shift, identities, down=False)
            builder.fold(0, count, middle, prefix_scan)
