"""A tile: the targets that one thread computes together, in registers.

A schedule says how each dimension is cut and where operands are; the rule does the arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from .builder import State
from .geometry import Window, tap_weights
from .memory import Pointer
from .rules.base import Rule
from .stencil import Dim, Frame, Stencil
from .values import Number, Value, all_of, ceil_div, lanes_of, shuffle
from .walks import (
    Algebra,
    Looped,
    Point,
    Same,
    Sliding,
    Slots,
    States,
    Unrolled,
    Walk,
)


@dataclass(frozen=True)
class Cut:
    """How tiles cover one dimension: `count` cells or vectors each, walked in the given way.

    Dilated windows share taps only with those `spacing` cells on, so that many tiles interleave.
    """

    walk: Literal["looped", "unrolled", "sliding"] = "looped"
    count: int = 1
    lanes: int = 1
    unroll: int = 1
    spacing: int = 1

    def width(self, dim: Dim) -> int:
        """The targets of one tile."""
        cell = dim.reach.cell if dim.reach and self.walk != "looped" else 1
        return self.count * self.lanes * cell

    def tiles(self, dim: Dim) -> Number:
        return ceil_div(dim.targets, self.width(dim) * self.spacing) * self.spacing

    def reads(self, dim: Dim) -> int:
        """The sources that one tile loads."""
        if not dim.reach:
            return self.count
        if self.walk == "unrolled":
            return _distinct(dim.reach.offsets, dim.reach.step * self.spacing, self.count)
        return dim.length + (self.count - 1) * (dim.reach.step if self.walk == "sliding" else 0)

    def reach(self, dim: Dim) -> tuple[int, int, int]:
        """A periodic tile's first and last source, and the step to the next tile's.

        For tiles that interleave, this holds of whole groups of them.
        """
        if not dim.reach:
            return 0, self.width(dim) - 1, self.width(dim)
        offsets, step = dim.reach.offsets, dim.reach.step
        return offsets[0], offsets[-1] + (self.count - 1) * step, self.count * step

    def first_cell(self, tile: Number) -> Number:
        return tile // self.spacing * (self.count * self.lanes * self.spacing) + tile % self.spacing

    def start(self, frame: Frame, dim: Dim, tile: Number, clamps: bool = True) -> Walk:
        builder, first = frame.builder, self.first_cell(tile)
        if not dim.reach:
            return Same(builder, dim, first, self.count, self.lanes)
        if self.walk == "unrolled":
            return Unrolled(dim, first, self.count, clamps, spacing=self.spacing)
        if self.walk == "sliding":
            return Sliding(builder, dim, first, self.count, clamps, self.unroll)
        return Looped(builder, dim, first, self.count, self.lanes, self.unroll)


@functools.lru_cache(maxsize=1024)
def _distinct(offsets: Sequence[int], step: int, count: int) -> int:
    return len({offset + cell * step for offset in offsets for cell in range(count)})


class Memory:
    """Operands where the caller has them, read and written as vectors along the last dimension."""

    def __init__(self, frame: Frame, stencil: Stencil, lanes: int = 1) -> None:
        self.frame, self.stencil, self.lanes = frame, stencil, lanes

    def locate(self, name: str, at: Sequence[Point], lanes: int) -> Pointer:
        return self.frame.locate(self.stencil, name, [point.position for point in at], lanes)

    def load(self, name: str, at: Sequence[Point]) -> Value:
        number = self.stencil.number(name)
        operand, stride = self.stencil.operands[number], self.stencil.dims[-1].strides[number]
        repeats = isinstance(stride, int) and stride == 0
        lanes = 1 if repeats else lanes_of(at[-1].coordinate)
        return self.locate(name, at, lanes).load(operand.type.times(lanes))

    def store(self, at: Sequence[Point], results: dict[str, Value]) -> None:
        builder, lanes = self.frame.builder, lanes_of(at[-1].coordinate)
        valid = all_of([point.valid for point in at])
        if valid is not True:
            results = {name: builder.pinned(value) for name, value in results.items()}
        with builder.when(valid):
            for name, value in results.items():
                self.locate(name, at, lanes).store(value.broadcast(lanes))


class Site:
    """One source or target, as a rule sees it."""

    def __init__(self, memory: Memory, at: Sequence[Point]) -> None:
        self._memory, self._loaded = memory, dict[str, Value]()
        self.at, self.frame, self.builder = at, memory.frame, memory.frame.builder

    def load(self, name: str) -> Value:
        if name not in self._loaded:
            self._loaded[name] = self._memory.load(name, self.at)
        return self._loaded[name]

    def pointer(self, name: str) -> Pointer:
        return self._memory.locate(name, self.at, 1)

    @property
    def inside(self) -> Number:
        return all_of([point.valid for point in self.at])

    @property
    def alpha(self) -> Value:
        return self.frame.alpha

    @property
    def beta(self) -> Value:
        return self.frame.beta

    @property
    def windows(self) -> list[Window]:
        dims = zip(self._memory.stencil.dims, self.at, strict=True)
        windows = [
            Window(dim.pooled, point.coordinate + dim.pooled.skipped)
            for dim, point in dims
            if dim.pooled
        ]
        return sorted(windows, key=lambda window: window.pooled.rank)


class Tile:
    """`walks` has one entry for each dimension of the stencil."""

    def __init__(self, memory: Memory, walks: Sequence[Walk]) -> None:
        self._memory, self._rule, dims = memory, memory.stencil.rule, memory.stencil.dims
        self._order = fold_order(memory.stencil)
        self._walks = [walks[n] for n in self._order]
        self._weights = [tap_weight(memory.stencil, dims[n]) for n in self._order]
        identity = self._rule.identity(memory.frame.builder)
        self._identity = tuple(value.broadcast(memory.lanes) for value in identity)

    def run(self) -> None:
        for at, state in self.states():
            self._memory.store(at, self._rule.finish(state, Site(self._memory, at)))

    def states(self) -> Iterator[tuple[list[Point], State]]:
        """Each target with its fold, as early as possible, so that few stay in registers."""
        for slots, state in self._reduce([]) if self._rule.separable else self._gather():
            yield self._target(slots), state

    def _in_memory_order(self, points: list[Point]) -> list[Point]:
        return [points[self._order.index(n)] for n in range(len(points))]

    def _target(self, slots: Slots) -> list[Point]:
        pairs = zip(self._walks, slots, strict=True)
        return self._in_memory_order([walk.targets[slot] for walk, slot in pairs])

    def _blank(self, level: int) -> States:
        slots = [range(len(walk.targets)) for walk in self._walks[level:]]
        return dict.fromkeys(itertools.product(*slots), self._identity)

    def _read(self, points: list[Point]) -> State:
        return self._rule.read(Site(self._memory, self._in_memory_order(points)))

    def _reduce(self, outer: list[Point]) -> Iterator[tuple[Slots, State]]:
        level = len(outer)
        if level == len(self._walks):
            yield (), self._read(outer)
            return
        algebra = Algebra(self._rule, self._blank(level + 1), self._weights[level])
        folds = self._walks[level].reduce(lambda at: dict(self._reduce([*outer, at])), algebra)
        for slot, states in folds:
            for slots, state in states.items():
                yield (slot, *slots), state

    def _gather(self) -> Iterator[tuple[Slots, State]]:
        rule, blank = self._rule, self._blank(0)
        own = {slots: rule.own(Site(self._memory, self._target(slots))) for slots in blank}

        def visit(
            carried: States, outer: list[Point], readers: list[tuple[Slots, Number]]
        ) -> States:
            level = len(outer)
            if level == len(self._walks):
                item, valid = self._read(outer), all_of([point.valid for point in outer])
                if valid is False:
                    return carried
                item = item if valid is True else rule.mask(item, valid)
                return carried | {
                    slots: rule.gather(carried.get(slots), item, number, own[slots])
                    for slots, number in readers
                }

            def see(carried: States, at: Point, taps: list[tuple[int, Number]]) -> States:
                extended = [
                    ((*slots, slot), number + tap * self._weights[level])
                    for slots, number in readers
                    for slot, tap in taps
                ]
                return visit(carried, [*outer, at], extended)

            return self._walks[level].visit(carried, lambda carried: blank | carried, see)

        yield from (blank | visit({}, [], [((), 0)])).items()


def fold_order(stencil: Stencil) -> list[int]:
    """Pooled axes nest in logical order whatever the strides, so that the first tie wins."""
    ranks = [dim.reach.pooled.rank if dim.reach else math.inf for dim in stencil.dims]
    return sorted(range(len(ranks)), key=ranks.__getitem__)


def tap_weight(stencil: Stencil, dim: Dim) -> Number:
    """What one tap along `dim` adds to a winner's number."""
    if not (dim.reach and dim.reach.numbered and dim.pooled and stencil.rule.numbering):
        return 0
    pooled = sorted([d.pooled for d in stencil.dims if d.pooled], key=lambda entry: entry.rank)
    ranks = [entry.rank for entry in pooled]
    return tap_weights(pooled, stencil.rule.numbering)[ranks.index(dim.pooled.rank)]


def merge_lanes(rule: Rule, state: State) -> State:
    """One state from those of all the lanes."""
    while (half := state[0].lanes // 2) > 0:
        low, high = (
            tuple(shuffle([field], list(range(first, first + half))) for field in state)
            for first in (0, half)
        )
        state = rule.merge(low, high)
    return state


def unravel(number: Value, extents: Sequence[Number]) -> list[Value]:
    """The coordinates of item `number` of a grid, which must have that many items."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(number % extent)
        number = number // extent
    coordinates.append(number)
    index = number.builder.index_type
    pairs = zip(coordinates[::-1], extents, strict=True)
    return [at.within(0, extent - 1).to(index) for at, extent in pairs]
