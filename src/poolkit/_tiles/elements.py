"""The ways to find a rank or the commonest value among the elements of one window."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from poolkit._ir.builder import State
from poolkit._ir.values import (
    Number,
    Type,
    Value,
    all_of,
    any_lane,
    clamp,
    equal,
    is_nan,
    maximum,
    minimum,
    negate,
    select,
)
from poolkit._problem.memo import cached_property
from poolkit._rules.order import Element, WholeWindow, tally
from poolkit._stencil.access import Pooled, Window, tap_weights
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil

from .networks import Span, network

Step = Callable[[State, Element], State]

# A loop over so many taps or fewer is written out.
_SHORT_LOOP = 32
# In a longer one, so many of a GPU's loads share one address and are in flight together.
_GPU_BATCH = 8


def pooled_dims(stencil: Stencil) -> dict[int, Pooled]:
    """The axis of each windowed dimension, in logical order."""
    pooled = {dim: each.access.pooled for dim, each in enumerate(stencil.dims) if each.access}
    return dict(sorted(pooled.items(), key=lambda entry: entry[1].rank))


def _propagates_nan(value: Value) -> bool:
    target = value.builder.target
    return value.is_float and target.nan_extremes and not (target.is_gpu and value.type.bits == 64)


def extreme(name: str, a: Value, b: Value) -> Value:
    """The "min" or "max", in one instruction. Whether a NaN comes through depends on the target."""
    if _propagates_nan(a):
        return a.builder.intrinsic(f"{name}imum", a, b)
    if a.is_float and a.builder.target.is_gpu:
        return a.builder.intrinsic(f"{name}num", a, b)
    # For a GPU, LLVM would spend minutes on trying to reassociate a network of integers.
    return a.builder.opaque(minimum(a, b) if name == "min" else maximum(a, b))


class Looped:
    """The window of the target `at`, in loops that read it again for every question.

    It needs no memory and little code, whatever its size. Along the dimensions that are `inside`,
    the window is known to hold no padding.
    """

    def __init__(self, operands: Operands, at: Sequence[Number], inside: Sequence[int] = ()):
        stencil = operands.stencil
        assert isinstance(stencil.rule, WholeWindow)
        self.operands, self.at, self.rule = operands, at, stencil.rule
        self.builder, self.type = operands.frame.builder, self.rule.type(operands.lanes)
        self.pooled = pooled_dims(stencil)
        self.inside = {dim for dim, each in self.pooled.items() if each.all_real or dim in inside}
        self.windows = {dim: Window(each, at[dim]) for dim, each in self.pooled.items()}
        self.weights = tap_weights(list(self.pooled.values()), "window")

    @property
    def counter(self) -> Type:
        """As wide as an element if that is enough, so that one mask serves both."""
        bits = self.builder.index_type.bits
        if all(each.axis.regular for each in self.pooled.values()):
            most = math.prod(each.axis.window for each in self.pooled.values())
            if not isinstance(most, Value):
                bits = next(n for n in (8, 16, 32, 64) if most < 1 << n)
        return Type("uint", max(bits, self.type.bits), self.type.lanes)

    def store(self) -> None:
        """Reduce the window, and store the results."""
        at = [Index(position, position) for position in self.at]
        self.operands.store(at, self.rule.reduce(self, Site(self.operands, at)))

    def read(self, positions: dict[int, Number]) -> Element:
        """The element at these positions along the windowed dimensions."""
        at = [positions.get(dim, position) for dim, position in enumerate(self.at)]
        return self.rule.element(Site(self.operands, [Index(each, each) for each in at]))

    def _real_taps(self, dim: int) -> tuple[Number, Number]:
        window = self.windows[dim]
        if dim in self.inside:
            return 0, window.pooled.axis.taps(window.index)
        return window.first_real, window.real_end

    def fold(self, state: State, step: Step) -> State:
        """`state = step(state, element)` for the elements in row-major order."""
        dims = list(self.windows)

        def enter(positions: dict[int, Number], number: Number, state: State) -> State:
            if len(positions) == len(dims):
                return step(state, self.read(positions)._replace(tap=number))
            dim, weight = dims[len(positions)], self.weights[len(positions)]
            window, (first, end) = self.windows[dim], self._real_taps(dim)

            def visit(tap: Number, state: State) -> State:
                position = window.start + tap * window.pooled.axis.dilation
                return enter(positions | {dim: position}, number + tap * weight, state)

            def several(count: int, tap: Number, state: State) -> State:
                for step in range(count):
                    state = visit(tap + step, state)
                return state

            inner = dim == dims[-1]
            if inner and isinstance(first, int) and isinstance(end, int) and end <= _SHORT_LOOP:
                return several(end - first, first, state)
            batch = _GPU_BATCH if inner and self.builder.target.is_gpu else 1
            return self.builder.fold_in_batches(first, end, state, several, 1, batch)

        return enter({}, 0, state)

    def _constant(self, type: Type, number: float) -> Value:
        return self.builder.constant(type.times(self.type.lanes), number)

    def _count(self, test: Callable[[Element], Number]) -> Value:
        start = (self._constant(self.counter, 0),)
        return self.fold(start, lambda state, element: (tally(state[0], test(element)),))[0]

    def _least(self, test: Callable[[Element], Number]) -> Value:
        """The smallest element that passes a test, which NaN must fail."""

        def step(state: State, element: Element) -> State:
            return (select(test(element), minimum(element.value, state[0]), state[0]),)

        return self.fold((self._constant(self.type, self.rule.highest),), step)[0]

    @cached_property
    def count(self) -> Value:
        if self.rule.leaves_out:
            return self._count(self.rule.keeps)
        ranges = [self._real_taps(dim) for dim in self.windows]
        count = self.builder.index(math.prod(maximum(end - first, 0) for first, end in ranges))
        return count.to(self.counter)

    @cached_property
    def has_nan(self) -> Number:
        if self.rule.skip_nan or not self.rule.dtype.is_float:
            return False
        return self._count(lambda element: element.present & is_nan(element.value)) > 0

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        # A GPU's sweeps wait for their loads, so fewer of them may each do more.
        narrows = self.builder.target.is_gpu and self.rule.dtype.bits >= 32
        low = self._narrow(lower) if narrows else self._bisect(lower)
        if upper is lower:
            return low, low
        repeats = self._count(lambda each: each.present & (each.value <= low)) > upper
        above = self._least(lambda each: each.present & (each.value > low))
        return low, select(repeats, low, above)

    def _bisect(self, rank: Value) -> Value:
        """Bit by bit, the largest value that has at most `rank` elements below it."""
        rule = self.rule
        key = Type("uint", rule.dtype.bits)
        highest = rule.key(self._constant(self.type, rule.highest))

        def try_bit(_: Value, state: State) -> State:
            found, bit = state
            tried = found | bit
            value = rule.value(tried)
            below = self._count(lambda each: each.present & (each.value < value))
            return select((below <= rank) & (tried <= highest), tried, found), bit >> 1

        start = self._constant(key, 0), self.builder.constant(key, 1 << key.bits - 1)
        value = rule.value(self.builder.fold(0, key.bits, start, try_bit)[0])
        if not rule.dtype.is_float:
            return value
        # It equals an element, but may be another zero, or a subnormal where those count as 0.
        return self._least(lambda each: each.present & (each.value >= value))

    def _around(self, value: Number) -> State:
        """How many elements lie below a value, the largest of those, and the smallest other."""

        def step(state: State, each: Element) -> State:
            count, under, over = state
            below, rest = each.present & (each.value < value), each.present & (each.value >= value)
            return (
                tally(count, below),
                select(below & (each.value > under), each.value, under),
                select(rest & (each.value < over), each.value, over),
            )

        ends = [self._constant(self.type, end) for end in (self.rule.lowest, self.rule.highest)]
        return self.fold((self._constant(self.counter, 0), *ends), step)

    def _narrow(self, rank: Value) -> Value:
        """Halve a range of keys that holds the rank, and move its ends to the nearest elements.

        That takes about as many sweeps as the window's length has bits, and at most a key's bits.
        """
        rule, builder = self.rule, self.builder

        def halve(first: Value, last: Value) -> State:
            tried = last - (last - first >> 1)
            count, *nearest = self._around(rule.value(tried))
            under, over = (rule.key(each).wrapping() for each in nearest)
            onward = maximum(over, tried)  # -0 is not below +0, though its key is
            return (
                select(count <= rank, onward, select(equal(count, rank + 1), under, first)),
                select(count > rank, under, select(equal(count, rank), over, last)),
            )

        def step(_: Value, ends: State) -> State:
            return builder.choose(ends[0] < ends[1], lambda: halve(*ends), lambda: ends)

        ends = [self._constant(self.type, end) for end in (rule.lowest, rule.highest)]
        # A window keeps its start, which must therefore be worked out before any branch.
        start = halve(*[rule.key(end).wrapping() for end in ends])
        return rule.value(builder.fold(1, rule.dtype.bits, start, step)[1])

    def tap(self, value: Value, rank: Value, type: Type) -> Value:
        has_nan = self.has_nan

        def find(state: State, element: Element) -> State:
            seen, found = state
            matches = equal(element.value, value)
            if has_nan is not False:
                matches = has_nan & is_nan(element.value) | negate(has_nan) & matches
            matches &= element.present
            tap = self.builder.index(element.tap).wrapping().to(type)
            return tally(seen, matches), select(matches & equal(seen, rank), tap, found)

        smaller = self._count(lambda each: each.present & (each.value < value))
        start = select(has_nan, rank, smaller), self.builder.constant(type, -1)
        return self.fold(start, find)[1]

    def commonest(self) -> Value:
        """It counts each distinct value in turn, until those that are left cannot win."""
        count = self.count.broadcast(self.type.lanes).wrapping()

        def count_next(_: Value, state: State) -> State:
            value, left, best, most = state

            def advance() -> State:
                run = self._count(lambda each: each.present & equal(each.value, value))
                above = self._least(lambda each: each.present & (each.value > value))
                # A lane that has finished, or has only NaN left, must not go on.
                wins, stuck = (run > most) & (left > most), (run > left) | equal(run, 0)
                rest = select(stuck, 0, left - run)
                return above, rest, select(wins, value, best), select(wins, run, most)

            open = left > most
            going = any_lane(open) if open.lanes > 1 else open
            return self.builder.choose(going, advance, lambda: state)

        least = self._least(lambda each: each.present & equal(each.value, each.value))
        start = least, count, least, self._constant(self.counter, 0)
        ranges = [self._real_taps(dim) for dim in self.windows]
        taps = math.prod(maximum(end - first, 0) for first, end in ranges)
        return self.builder.fold(0, taps, start, count_next)[2]


class Sorted(Looped):
    """A small regular window, sorted in registers. Elements that do not count go to its end."""

    @cached_property
    def elements(self) -> list[Element]:
        elements = []
        axes = [window.pooled.axis for window in self.windows.values()]
        for number, taps in enumerate(itertools.product(*[range(axis.window) for axis in axes])):
            positions, real = {}, []
            for (dim, window), axis, tap in zip(self.windows.items(), axes, taps, strict=True):
                positions[dim] = window.start + tap * axis.dilation
                if dim not in self.inside:
                    real += [positions[dim] >= 0, positions[dim] < axis.size]
                    positions[dim] = clamp(positions[dim], 0, axis.size - 1)
            value, present, _ = self.read(positions)
            elements.append(Element(value, all_of([present, *real]), number))
        return elements

    def fold(self, state: State, step: Step) -> State:
        return functools.reduce(step, self.elements, state)

    @cached_property
    def has_nan(self) -> Number:
        if self.rule.skip_nan or not self.rule.dtype.is_float:
            return False
        return functools.reduce(operator.or_, [e.present & is_nan(e.value) for e in self.elements])

    def _in_order(self) -> list[Value]:
        rule, size = self.rule, len(self.elements)
        values = [select(rule.keeps(each), each.value, rule.highest) for each in self.elements]
        sorter = network((Span(1, size),), range(size))
        return sorter.run(lambda point: values[point[0]], extreme)[0,]

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        values = self._in_order()

        def pick(rank: Value) -> Value:
            picked = values[0]
            for number, value in enumerate(values[1:], 1):
                picked = select(equal(rank, number), value, picked)
            return picked

        low = pick(lower)
        return low, low if upper is lower else pick(upper)

    def commonest(self) -> Value:
        values = self._in_order()
        best, run = values[0], self._constant(self.counter, 0)
        most = run
        for number, (before, value) in enumerate(itertools.pairwise(values), 1):
            run = select(equal(before, value) & (self.count > number), run.wrapping() + 1, 0)
            best, most = select(run > most, value, best), maximum(run, most)
        return best


class Selected(Sorted):
    """A full window whose two ranks a tile's network has found."""

    def __init__(
        self, operands: Operands, at: Sequence[Number], elements: list[Element], found: list[Value]
    ) -> None:
        super().__init__(operands, at, range(len(at)))
        self.elements, self._found = elements, found

    @cached_property
    def has_nan(self) -> Number:
        if not self.rule.dtype.is_float:
            return False
        if _propagates_nan(self._found[0]):  # every element has a path to every rank
            return is_nan(self._found[0])
        # Row by row, since neighbouring windows share those.
        length = [1, *(each.axis.window for each in self.pooled.values())][-1]
        nans = [is_nan(element.value) for element in self.elements]
        rows = [nans[first : first + length] for first in range(0, len(nans), length)]
        return functools.reduce(operator.or_, [functools.reduce(operator.or_, row) for row in rows])

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        return self._found[0], self._found[-1]
