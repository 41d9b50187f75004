"""The schedule for a quantile of overlapping windows of middling length along one axis.

The window's keys are kept in order. One sweep of vectors, with no branch, takes an old key out and
puts a new one in. The largest key stands in for padding and for elements that do not count.
"""

from dataclasses import dataclass

from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import (
    Number,
    Type,
    Value,
    ceil_div,
    clamp,
    is_nan,
    maximum,
    minimum,
    select,
    shuffle,
)
from poolkit._problem.axis import Length, Windows
from poolkit._rules.order import QuantileTaps, Ranking
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.elements import Looped

from .selection import SMALL_COST, selection
from .tournaments import tournaments, why_not_sliding

# Measured on Zen 5, in `selection`'s instructions: a step, each vector of its sweep, and a search.
_STEP_COST = 30
_VECTOR_COST = 5
_SEARCH_COST = 80
# The vectors that are quicker to sweep than to search.
_SHORT_SWEEP = 22
_SHORT_WINDOW = 16


class _SortedKeys:
    """So many `vectors` of keys in ascending order, and after them one of the largest key.

    If there are `halvings`, a search of so many steps first narrows each sweep.
    """

    def __init__(self, memory: Pointer, type: Type, vectors: Number, halvings: int) -> None:
        self._memory, self._type, self._vectors, self._halvings = memory, type, vectors, halvings
        self._builder = memory.base.builder
        self.largest = self._builder.constant(type.times(1), type.range[1]).wrapping()

    def _vector(self, number: Number) -> Pointer:
        return self._memory.step(number, self._type.size)

    def clear(self) -> None:
        blank = self.largest.broadcast(self._type.lanes)
        self._builder.loop(0, self._vectors + 1, lambda n: self._vector(n).store(blank))

    def at(self, rank: Value) -> Value:
        key = self._type.times(1)
        return self._memory.step(rank, key.size).load(key)

    def _vectors_below(self, key: Value) -> Value:
        """The last vector that starts with a smaller key, or 0."""
        found = self._builder.index(0)
        for bit in reversed(range(self._halvings)):
            tried = minimum(found + (1 << bit), self._vectors)
            found = select(self.at(tried * self._type.lanes) < key, tried, found)
        return found

    def replace(self, old: Value, new: Value) -> None:
        lanes = self._type.lanes

        def sweep(number: Value, state: State) -> State:
            (keys, before), following = state, self._vector(number + 1).load(self._type)
            left = select(keys < old, keys, shuffle([keys, following], [*range(1, lanes + 1)]))
            below = shuffle([before, left], [*range(lanes - 1, 2 * lanes - 1)])
            self._vector(number).store(minimum(maximum(below, new), left))
            return following, left

        first, end = 0, self._vectors
        if self._halvings:
            ends = [self._vectors_below(key) for key in (old, new)]
            first, end = minimum(*ends), minimum(maximum(*ends) + 2, end)
        start = self._vector(first).load(self._type), self._builder.constant(self._type, 0)
        self._builder.fold(first, end, start, sweep)


class _InOrder(Looped):
    """A window whose elements are the first of some sorted keys."""

    def __init__(self, operands: Operands, at: list[Value], keys: _SortedKeys, state: State):
        super().__init__(operands, at)
        count, nans = state
        self._keys, self.count = keys, count.to(self.counter)
        self.has_nan = nans > 0 if self.rule.dtype.is_float and not self.rule.skip_nan else False

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        low = self.rule.value(self._keys.at(lower))
        return low, low if upper is lower else self.rule.value(self._keys.at(upper))


@dataclass(frozen=True)
class Insertion(CpuKernel):
    """A kernel that slides along `dim_index`, and starts afresh every `segment` outputs."""

    dim_index: int
    segment: Length
    key: Type
    halvings: int

    @property
    def _axis(self) -> Windows:
        return self.stencil.dims[self.dim_index].windows

    @property
    def _vectors(self) -> Number:
        return ceil_div(self._axis.window, self.key.lanes)

    @property
    def grid(self) -> list[Number]:
        return self.stencil.grid({self.dim_index: ceil_div(self._axis.out, self.segment)})

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        tile = [self.segment if dim == self.dim_index else 1 for dim in range(len(self.grid))]
        return self._summarise(tile, self.key.lanes)

    @property
    def thread_bytes(self) -> Number:
        return ceil_div((self._vectors + 1) * self.key.size, LINE) * LINE

    @property
    def cost(self) -> int:
        axis = self._axis
        steps = self.stencil.targets * (axis.stride + axis.window / min(axis.out, self.segment))
        sweep = _VECTOR_COST * self._vectors
        sweep = _SEARCH_COST + sweep / 4 if self.halvings else sweep
        return int(4 * (_STEP_COST + sweep) * steps)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        memory = self.thread_workspace(operands.frame, thread)
        keys = _SortedKeys(memory, self.key, self._vectors, self.halvings)
        loop_nest(operands.frame.builder, ranges, lambda at: self._slide(operands, keys, at))

    def _slide(self, operands: Operands, keys: _SortedKeys, at: list[Value]) -> None:
        builder, dim, axis = operands.frame.builder, self.dim_index, self._axis
        line, first = Looped(operands, at), at[dim] * self.segment
        rule, start = line.rule, axis.start(first)

        def read(position: Value) -> State:
            """An element's key, and 1 or 0 for whether it counts and whether it is NaN."""
            element = line.read({dim: clamp(position, 0, axis.size - 1)})
            counts = (position >= maximum(start, 0)) & (position < axis.size) & rule.keeps(element)
            nan = counts & is_nan(element.value) if rule.dtype.is_float else False
            key = select(counts, rule.key(element.value), keys.largest)
            return key, *(builder.index(select(each, 1, 0)) for each in (counts, nan))

        def enter(position: Value, state: State) -> State:
            old, new = read(position - axis.window), read(position)
            keys.replace(old[0], new[0])
            changes = zip(state, old[1:], new[1:], strict=True)
            return tuple(total - lost + gained for total, lost, gained in changes)

        def step(output: Value, state: State) -> State:
            end = axis.start(output) + axis.window
            counts = builder.fold(state[0], end, state[1:], enter)
            _InOrder(operands, [*at[:dim], output, *at[dim + 1 :]], keys, counts).store()
            return end, *counts

        keys.clear()
        zero = builder.index(0)
        builder.fold(first, minimum(first + self.segment, axis.out), (start, zero, zero), step)


def insertion(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if reason := why_not_sliding(stencil):
        return reason
    (dim,) = stencil.windowed
    axis = stencil.dims[dim].windows
    rule = stencil.rule
    assert isinstance(rule, Ranking)
    key = Type("uint", rule.dtype.bits, isa.vector_bytes // rule.dtype.size)
    vectors = ceil_div(axis.window, key.lanes)
    halvings = vectors.bit_length() if vectors > _SHORT_SWEEP else 0
    kernel = Insertion(stencil, dim, max(16 * axis.overlap, 4096), key, halvings)
    # The gradient also searches each window for its taps, which `selection` does in vectors.
    searches = isinstance(rule, QuantileTaps)
    if axis.window > _SHORT_WINDOW and kernel.cost < SMALL_COST and not searches:
        return kernel
    rival = tournaments(stencil, isa)
    if isinstance(rival, str) and not searches:
        rival = selection(stencil, isa)
    wins = not isinstance(rival, str) and kernel.cost < rival.cost
    return kernel if wins else "a later schedule is quicker"
