"""The schedule for a quantile or the mode of a long window: lanes are the taps of that one window.

Its elements are first gathered into the thread's workspace, which every count then sweeps.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.convert import widen
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import (
    F64,
    MASK,
    Number,
    Type,
    Value,
    ceil_div,
    clamp,
    equal,
    maximum,
    minimum,
    select,
    shuffle,
)
from poolkit._problem.axis import Size
from poolkit._rules.order import Element, Ranking, WholeWindow
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.elements import Looped, Step

from .selection import SMALL_COST, selection

_FEW_TAPS = 32
_MOST_TAPS = 1 << 27
# A count takes the bits of a vector's mask as one integer.
_LEAST_LANES, _MOST_LANES = 8, 64
# A search mostly ends after the exponent, and as many bits as the number of taps has.
_USUAL_SWEEPS = 24
# In instructions: each sweep waits for the count of the one before.
_SWEEP_LATENCY = 40
# Narrower elements have so few bits that a sweep for each is quickest.
_WIDE_BITS = 32
# Shrinking a range takes two sweeps, and a float's exponent has a few futile bits as a rule.
_MOST_FUTILE = 4
# By an element's bits, the taps from which a sample saves more sweeps than it costs.
_SAMPLED_TAPS = {16: 1 << 16, 32: 1 << 14, 64: 1 << 14}
# A prime, so that a sample does not keep to a few columns of an image.
_SAMPLE_STRIDE = 61
# Three standard deviations of a rank within a sample, as a multiple of the root of its size.
_SPREAD = 1.5

Test = Callable[[Element], Number]


class _Gathered(Looped):
    """A window whose elements that count lie side by side from `workspace` on."""

    def __init__(
        self, operands: Operands, at: Sequence[Number], workspace: Pointer, kernel: "Bisection"
    ):
        super().__init__(operands, at)
        self._workspace, self._vector, self._run = workspace, kernel.vector, kernel.run_lanes
        self.type, self._samples = self._vector.times(1), kernel.samples
        (self._length,) = self._gather({}, (self.builder.index(0),))
        self.count = self._length.to(self.counter)

    def _gather(self, positions: dict[int, Number], length: State) -> State:
        """Append the elements at `positions` along the outer dimensions, in memory order."""
        if len(positions) == len(self.windows):
            element = self.read(positions)
            self._slot(length[0]).store(element.value.to(self.type))
            return (select(self.rule.keeps(element), length[0] + 1, length[0]),)
        dim = sorted(self.windows)[len(positions)]
        window, (first, end) = self.windows[dim], self._real_taps(dim)

        def one(tap: Number, length: State) -> State:
            position = window.start + tap * window.pooled.axis.dilation
            return self._gather(positions | {dim: position}, length)

        def several(tap: Number, length: State) -> State:
            at = [positions.get(n, position) for n, position in enumerate(self.at[:-1])]
            pointer = self.operands.frame.locate(
                self.operands.stencil, "x", [*at, window.start + tap]
            )
            bits = pointer.load(self.operands.stencil.operands[0].type.times(self._run))
            self._slot(length[0]).store(widen(bits, self.rule.dtype))
            return (length[0] + self._run,)

        if dim == len(self.at) - 1 and self._run > 1:
            rest = first + maximum(end - first, 0) // self._run * self._run
            length, first = self.builder.fold(first, rest, length, several, self._run), rest
        return self.builder.fold(first, end, length, one)

    def _slot(self, number: Number) -> Pointer:
        return self._workspace.step(number, self.type.size)

    def _sweep(self, start: State, step: Step) -> State:
        """`fold` over vectors of elements, each with the number of its first as its `tap`."""
        lanes, length = self._vector.lanes, self._length

        def visit(at: Value, state: State, present: Number = True) -> State:
            return step(state, Element(self._slot(at).load(self._vector), present, at))

        whole = length // lanes * lanes
        state = self.builder.fold(0, whole, start, visit, lanes)
        narrow = Type("int", self.type.bits)
        ramp = self.builder.vector(range(lanes), narrow).wrapping()
        return visit(whole, state, ramp < (length - whole).to(narrow))

    def _bits(self, mask: Number) -> Value:
        """A vector's mask as an integer, with a bit for each lane."""
        lanes = self._vector.lanes
        if not isinstance(mask, Value):
            mask = self.builder.constant(MASK.times(lanes), mask)
        return mask.bitcast(Type("uint", lanes))

    def _ones(self, bits: Value) -> Value:
        return self.builder.intrinsic("ctpop", bits).to(self.builder.index_type)

    def _count(self, test: Test) -> Value:
        def add(count: State, element: Element) -> State:
            return (count[0] + self._ones(self._bits(test(element))),)

        return self._sweep((self.builder.index(0),), add)[0].to(self.counter)

    def _extreme(self, pick: Callable[[Value, Value], Value], start: float, test: Test) -> Value:
        def step(best: State, element: Element) -> State:
            return (select(test(element), pick(element.value, best[0]), best[0]),)

        (best,) = self._sweep((self.builder.constant(self._vector, start),), step)
        while half := best.lanes // 2:
            best = pick(*[shuffle([best], list(range(n, n + half))) for n in (0, half)])
        return best

    def _least(self, test: Test) -> Value:
        return self._extreme(minimum, self.rule.highest, test)

    def _from_key(self, key: Value) -> Value:
        """The smallest element that is at least the value of a key."""
        value = self.rule.value(key).to(self.type)
        return self._least(lambda each: each.present & (each.value >= value))

    def _up_to_key(self, key: Value) -> Value:
        value = self.rule.value(key).to(self.type)
        return self._extreme(
            maximum, self.rule.lowest, lambda each: each.present & (each.value <= value)
        )

    def _bisect(self, rank: Value) -> Value:
        """Halve a range of keys, until exactly `rank` elements lie below it or it is one key.

        Where halving keeps parting no elements, the range shrinks to the elements within it. So
        small integers and repeated values do not take a sweep for each bit.
        """
        rule, builder = self.rule, self.builder

        def halve(first: Value, last: Value, below: Value, up_to: Value, futile: Value) -> State:
            tried = last - (last - first >> 1)
            value = rule.value(tried).to(self.type)
            count = self._count(lambda each: each.present & (each.value < value))
            onward = count <= rank
            ends: State = select(onward, tried, first), select(onward, last, tried - 1)
            futile = select(equal(count, below) | equal(count, up_to), futile + 1, 0)
            shrinks = rule.dtype.bits >= _WIDE_BITS and equal(futile % _MOST_FUTILE, 0) & (
                futile > 0
            )
            ends = builder.choose(shrinks, lambda: shrink(*ends), lambda: ends)
            return *ends, select(onward, count, below), select(onward, up_to, count), futile

        def shrink(first: Value, last: Value) -> State:
            # Equal elements may have other keys: zeros, and subnormals where those count as 0.
            least, largest = rule.key(self._from_key(first)), rule.key(self._up_to_key(last))
            return maximum(least, first), minimum(largest, last)

        def step(_: Value, state: State) -> State:
            state = tuple(each.wrapping() for each in state)
            open = (state[0] < state[1]) & (state[2] < rank)
            return builder.choose(open, lambda: halve(*state), lambda: state)

        ends = [rule.key(self._constant(self.type, end)) for end in (rule.lowest, rule.highest)]
        counts = builder.constant(self.counter, 0), self.count, builder.index(0)
        return self._from_key(builder.fold(0, rule.dtype.bits, (*ends, *counts), step)[0])

    def _front(self, length: Value) -> Self:
        """The first so many elements, as a window of their own."""
        front = copy.copy(self)
        front._length, front.count = length, length.to(self.counter)
        return front

    def _swap(self, a: Number, b: Number) -> None:
        first, second = (self._slot(each).load(self.type) for each in (a, b))
        self._slot(a).store(second)
        self._slot(b).store(first)

    def _bracket(self, rank: Value) -> State:
        """Two values that most likely enclose a rank, from a sample that moves to the front."""
        builder, size = self.builder, self._length // _SAMPLE_STRIDE
        builder.loop(0, size, lambda number: self._swap(number, number * _SAMPLE_STRIDE))
        spread = (builder.intrinsic("sqrt", size.to(F64)) * _SPREAD).to(size.type) + 1
        middle = rank.to(size.type) // _SAMPLE_STRIDE

        def find(side: Value, ends: State) -> State:
            near = clamp(middle + side * spread, 0, size)
            return ends[1], self._front(size)._bisect(near.to(self.counter))

        lowest, highest = (
            self._constant(self.type, end) for end in (self.rule.lowest, self.rule.highest)
        )
        low, high = builder.fold(-1, 2, (lowest, highest), find, 2)
        return select(middle > spread, low, lowest), select(middle + spread < size, high, highest)

    def _partition(self, low: Value, high: Value) -> State:
        """Count the elements below a range and in it. Unless it is one value, bring those first."""

        def step(counts: State, each: Element) -> State:
            def move(slot: Value, left: State) -> State:
                bits = left[0].wrapping()
                self._swap(slot, each.tap + self._ones((bits ^ -1) & bits - 1))
                return (bits & bits - 1,)

            below = self._bits(each.present & (each.value < low))
            within = self._bits(each.present & (each.value >= low) & (each.value <= high))
            end = counts[1] + self._ones(within)
            self.builder.fold(counts[1], select(low < high, end, 0), (within,), move)
            return counts[0] + self._ones(below), end

        return self._sweep((self.builder.index(0),) * 2, step)

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        """A long window is searched only among the elements that a sample brackets."""
        if not self._samples:
            return super().ranked(lower, upper)
        builder = self.builder
        low, high = self._bracket(lower)
        below, within = self._partition(low, high)
        holds = (below <= lower.to(below.type)) & (upper.to(below.type) < below + within)

        def search() -> State:
            skipped = select(holds, below, 0).to(self.counter)
            first = lower.wrapping() - skipped
            last = first if upper is lower else upper.wrapping() - skipped
            return Looped.ranked(self._front(select(holds, within, self._length)), first, last)

        found = builder.choose(holds & equal(low, high), lambda: (low, low), search)
        return found[0], found[upper is not lower]


@dataclass(frozen=True)
class Bisection(CpuKernel):
    """A kernel that takes one window at a time, of at most `taps` real taps.

    It gathers `run_lanes` of them at once. If it `samples`, it first narrows the search as Floyd
    and Rivest's selection does.
    """

    lanes: int
    run_lanes: int
    taps: Size
    samples: bool

    @property
    def vector(self) -> Type:
        assert isinstance(self.stencil.rule, WholeWindow)
        return self.stencil.rule.type(self.lanes)

    @property
    def grid(self) -> list[Number]:
        return self.stencil.grid({})

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        return self._summarise([1 for _ in self.stencil.dims], self.lanes)

    @property
    def thread_bytes(self) -> Number:
        return ceil_div((self.taps // self.lanes + 1) * self.vector.size, LINE) * LINE

    @property
    def cost(self) -> int:
        sweeps = min(self.stencil.sources[0].type.bits + 2, _USUAL_SWEEPS)
        sweep = _SWEEP_LATENCY + 8 * self.taps // self.lanes
        return int(4 * self.stencil.targets * (4 * self.taps + sweeps * sweep))

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        workspace = self.thread_workspace(operands.frame, thread)

        def window(at: list[Value]) -> None:
            _Gathered(operands, at, workspace, self).store()

        loop_nest(operands.frame.builder, ranges, window)


def _run_lanes(stencil: Stencil, rule: WholeWindow, isa: Target) -> int:
    """How many taps one load can gather, which is 1 unless they lie side by side and all count."""
    last = stencil.dims[-1]
    if not last.access or last.access.axis.dilation > 1 or rule.leaves_out:
        return 1
    if stencil.why_not_contiguous(stencil.sources):
        return 1
    return power_of_two_up_to(min(isa.vector_bytes // stencil.sources[0].size, last.length / 2))


def bisection(stencil: Stencil, isa: Target) -> CpuKernel | str:
    rule, taps = stencil.rule, math.prod(min(dim.length, dim.sources) for dim in stencil.dims)
    assert isinstance(rule, WholeWindow)
    if taps > _MOST_TAPS:
        return f"a window has more than {_MOST_TAPS} taps"
    lanes = min(4 * isa.vector_bytes // rule.type(2).times(1).size, power_of_two_up_to(taps // 2))
    lanes = min(max(lanes, _LEAST_LANES), _MOST_LANES)
    samples = isinstance(rule, Ranking) and taps >= _SAMPLED_TAPS.get(rule.dtype.bits, math.inf)
    kernel = Bisection(stencil, lanes, _run_lanes(stencil, rule, isa), taps, samples)
    if taps > _FEW_TAPS and kernel.cost < SMALL_COST:
        return kernel
    return kernel if kernel.cost < selection(stencil, isa).cost else "`selection` is quicker"
