"""The schedule for a quantile or the mode of a long window: lanes are the taps of that one window.

Its elements are first gathered into the thread's workspace, which every count then sweeps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.convert import widen
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import (
    MASK,
    Number,
    Type,
    Value,
    ceil_div,
    equal,
    is_nan,
    maximum,
    minimum,
    negate,
    select,
    shuffle,
)
from poolkit._problem.axis import Size
from poolkit._rules.order import Element, WholeWindow
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.elements import Looped

from .selection import SMALL_COST, selection

_FEW_TAPS = 32
_MOST_TAPS = 1 << 27
# A count takes the bits of a vector's mask as one integer.
_LEAST_LANES, _MOST_LANES = 8, 64
# A search mostly ends after the exponent, and as many bits as the number of taps has.
_USUAL_SWEEPS = 24
# In instructions: each sweep waits for the count of the one before.
_SWEEP_LATENCY = 40

Test = Callable[[Element], Number]


class _Gathered(Looped):
    """A window whose elements that count lie side by side from `workspace` on."""

    def __init__(
        self, operands: Operands, at: Sequence[Number], workspace: Pointer, kernel: "Bisection"
    ):
        super().__init__(operands, at)
        self._workspace, self._vector, self._run = workspace, kernel.vector, kernel.run_lanes
        self.type = self._vector.times(1)
        (self._length,) = self._gather({}, (self.builder.index(0),))
        self.count = self._length.to(self.counter)

    def _gather(self, positions: dict[int, Number], length: State) -> State:
        """Append the elements at `positions` along the outer dimensions, in memory order."""
        if len(positions) == len(self.windows):
            element = self.read(positions)
            self._workspace.step(length[0], self.type.size).store(element.value.to(self.type))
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
            self._workspace.step(length[0], self.type.size).store(widen(bits, self.rule.dtype))
            return (length[0] + self._run,)

        if dim == len(self.at) - 1 and self._run > 1:
            rest = first + maximum(end - first, 0) // self._run * self._run
            length, first = self.builder.fold(first, rest, length, several, self._run), rest
        return self.builder.fold(first, end, length, one)

    def _sweep(self, start: Value, step: Callable[[Value, Element], Value]) -> Value:
        lanes, length = self._vector.lanes, self._length

        def visit(at: Value, result: Value, present: Number) -> Value:
            vector = self._workspace.step(at, self.type.size).load(self._vector)
            return step(result, Element(vector, present))

        whole = length // lanes * lanes
        (result,) = self.builder.fold(
            0, whole, (start,), lambda at, state: (visit(at, state[0], True),), lanes
        )
        narrow = Type("int", self.type.bits)
        ramp = self.builder.vector(range(lanes), narrow).wrapping()
        return visit(whole, result, ramp < (length - whole).to(narrow))

    def _count(self, test: Test) -> Value:
        def add(count: Value, element: Element) -> Value:
            passed = test(element)
            if isinstance(passed, bool):
                passed = self.builder.constant(MASK.times(self._vector.lanes), passed)
            bits = passed.bitcast(Type("uint", passed.lanes))
            return count + self.builder.intrinsic("ctpop", bits).to(count.type)

        return self._sweep(self.builder.index(0), add).to(self.counter)

    def _least(self, test: Test) -> Value:
        def lower(least: Value, element: Element) -> Value:
            return select(test(element), minimum(element.value, least), least)

        least = self._sweep(self.builder.constant(self._vector, self.rule.highest), lower)
        while half := least.lanes // 2:
            least = minimum(*[shuffle([least], list(range(n, n + half))) for n in (0, half)])
        return least

    def _bisect(self, rank: Value) -> Value:
        """It stops at the first value that has exactly `rank` elements below it."""
        rule, builder, key = self.rule, self.builder, Type("uint", self.rule.dtype.bits)
        highest = rule.key(self._constant(self.type, rule.highest))

        def try_bit(found: Value, bit: Value) -> State:
            tried = found | bit
            value = rule.value(tried).to(self.type)
            below = self._count(lambda each: each.present & (each.value < value))
            fits = (below <= rank) & (tried <= highest)
            done = fits & equal(below, rank)
            if value.is_float:
                done &= negate(is_nan(value))
            return select(fits, tried, found), select(done, 0, bit >> 1)

        def step(_: Value, state: State) -> State:
            return builder.choose(state[1] > 0, lambda: try_bit(*state), lambda: state)

        start = builder.constant(key, 0), builder.constant(key, 1 << key.bits - 1)
        value = rule.value(builder.fold(0, key.bits, start, step)[0]).to(self.type)
        return self._least(lambda each: each.present & (each.value >= value))


@dataclass(frozen=True)
class Bisection(CpuKernel):
    """A kernel that takes one window at a time, of at most `taps` real taps.

    It gathers `run_lanes` of them at once.
    """

    lanes: int
    run_lanes: int
    taps: Size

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
    kernel = Bisection(stencil, lanes, _run_lanes(stencil, rule, isa), taps)
    if taps > _FEW_TAPS and kernel.cost < SMALL_COST:
        return kernel
    return kernel if kernel.cost < selection(stencil, isa).cost else "`selection` is quicker"
