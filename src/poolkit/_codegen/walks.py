"""The ways in which a tile of targets visits its sources along one dimension."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from poolkit._problem.axis import Windows

from .builder import Builder, State
from .geometry import Reach, Taps
from .rules.base import Rule
from .sites import Point
from .stencil import Dim
from .values import Number, clamp, maximum, minimum

Slots = tuple[int, ...]
"""A target's place in its tile, along each of some dimensions."""

States = dict[Slots, State]


class Algebra(NamedTuple):
    """A rule's operations on the states of all the targets along the dimensions further in."""

    rule: Rule
    identity: States
    weight: Number

    def combine(self, a: States, b: States) -> States:
        return {slots: self.rule.combine(a[slots], b[slots]) for slots in a}

    def tag(self, states: States, tap: Number) -> States:
        return {slots: self.rule.tag(state, tap * self.weight) for slots, state in states.items()}

    def mask(self, states: States, valid: Number) -> States:
        if isinstance(valid, bool):
            return states if valid else self.identity
        return {slots: self.rule.mask(state, valid) for slots, state in states.items()}


_Turn = tuple[Point, Number]

Partial = Callable[[Point], States]
"""Folds the dimensions further in, at one source."""

Visitor = Callable[[States, Point, list[tuple[int, Number]]], States]
"""Takes what is carried, a source, and the (slot, tap) of each target that reads it."""


class Walk:
    """`reduce` serves separable rules, and gives each slot's states as soon as they are whole.

    `visit` serves the others; `start` gives what a loop carries before anything is visited.
    """

    targets: list[Point]

    def reduce(self, partial: Partial, algebra: Algebra) -> Iterator[tuple[int, States]]:
        raise NotImplementedError

    def visit(self, carried: States, start: Callable[[States], States], see: Visitor) -> States:
        raise NotImplementedError


def carry(
    builder: Builder,
    first: Number,
    stop: Number,
    states: States,
    body: Callable[[Number, States], States],
    step: int = 1,
    unroll: int = 1,
) -> States:
    """A loop that carries states. Unrolling keeps its order, and puts several loads in flight."""
    width = len(next(iter(states.values())))

    def flat(states: States) -> State:
        return tuple(value for slots in sorted(states) for value in states[slots])

    def nested(values: State) -> States:
        return {
            slots: values[n * width : (n + 1) * width] for n, slots in enumerate(sorted(states))
        }

    def several(count: int, turn: Number, values: State) -> State:
        carried = nested(values)
        for extra in range(count):
            carried = body(turn + extra * step, carried)
        return flat(carried)

    return nested(builder.fold_in_batches(first, stop, flat(states), several, step, unroll))


def _targets(first: Number, offsets: range, size: Number, lane_offsets: Number) -> list[Point]:
    """A tile's first target always exists, unless tiles interleave."""
    places = [first + offset for offset in offsets]
    points = [Point(minimum(at, size - 1), at + lane_offsets, at < size) for at in places]
    return points if offsets.step > 1 else [Point(first, first + lane_offsets), *points[1:]]


def _vectors(builder: Builder, dim: Dim, first: Number, count: int, lanes: int) -> list[Point]:
    """The last vector of a dimension shifts inwards, over its neighbour."""
    points = []
    for slot in range(count):
        at = first + slot * lanes
        inside = at if slot == 0 and lanes == 1 else minimum(at, dim.targets - lanes)
        valid = slot == 0 or at < dim.targets
        points.append(Point(inside, inside + builder.vector(range(lanes)), valid))
    return points


class Same(Walk):
    """An unpooled dimension: `count` vectors of `lanes` targets from `first` on."""

    def __init__(self, builder: Builder, dim: Dim, first: Number, count: int, lanes: int) -> None:
        self.targets = _vectors(builder, dim, first, count, lanes)

    def reduce(self, partial: Partial, algebra: Algebra) -> Iterator[tuple[int, States]]:
        for slot, target in enumerate(self.targets):
            yield slot, partial(target)

    def visit(self, carried: States, start: Callable[[States], States], see: Visitor) -> States:
        for slot, target in enumerate(self.targets):
            carried = see(carried, target._replace(valid=True), [(slot, 0)])
        return carried


class Looped(Walk):
    """A run-time loop over real sources. Going backward, it may serve several vectors at once."""

    def __init__(
        self, builder: Builder, dim: Dim, first: Number, count: int, lanes: int, unroll: int
    ) -> None:
        assert dim.reach
        self._builder, self._reach, self._unroll = builder, dim.reach, unroll
        self.targets = _vectors(builder, dim, first, count, lanes)
        last = self.targets[-1].position + (lanes - 1)
        self._turns = dim.reach.turns(self.targets[0].position, last)
        self._alone = count * lanes == 1

    def _loop(self, carried: States, body: Callable[[States, list[_Turn]], States]) -> States:
        def turn(number: Number, states: States) -> States:
            turns = [self._reach.turn(at.coordinate, number, self._alone) for at in self.targets]
            return body(states, [(Point(at, at, valid), tap) for at, tap, valid in turns])

        return carry(self._builder, *self._turns, carried, turn, unroll=self._unroll)

    def reduce(self, partial: Partial, algebra: Algebra) -> Iterator[tuple[int, States]]:
        def joined(each: list[States]) -> States:
            return {(n, *slots): s for n, states in enumerate(each) for slots, s in states.items()}

        def add(states: States, turns: list[_Turn]) -> States:
            read = partial(turns[0][0])
            terms = [algebra.tag(algebra.mask(read, at.valid), tap) for at, tap in turns]
            return algebra.combine(states, joined(terms))

        folded = self._loop(joined([algebra.identity] * len(self.targets)), add)
        for slot in range(len(self.targets)):
            yield slot, {slots: folded[slot, *slots] for slots in algebra.identity}

    def visit(self, carried: States, start: Callable[[States], States], see: Visitor) -> States:
        def see_all(states: States, turns: list[_Turn]) -> States:
            for slot, (at, tap) in enumerate(turns):
                states = see(states, at, [(slot, tap)])
            return states

        return self._loop(start(carried), see_all)


class _Periodic(Walk):
    """`count` cells, `spacing` apart from cell `first` on, each lane `lane_cells` further still.

    Unless it `clamps`, it loads past the dimension's ends, and the schedule must allow for that.
    """

    def __init__(
        self,
        dim: Dim,
        first: Number,
        count: int,
        clamps: bool,
        lane_cells: Number = 0,
        spacing: int = 1,
    ) -> None:
        assert dim.reach
        self._dim, self._count, self._clamps = dim, count, clamps
        self._reach: Reach = dim.reach
        self._origin, self._lane_steps = first * dim.reach.step, lane_cells * dim.reach.step
        cell = dim.reach.cell
        assert cell == 1 or spacing == 1
        self._cells = range(0, count * spacing, spacing)
        offsets = range(0, count * cell * spacing, spacing)
        self.targets = _targets(first * cell, offsets, dim.targets, lane_cells * cell)

    def source(self, offset: int) -> Point:
        position, size = self._origin + offset, self._dim.sources
        coordinate = position + self._lane_steps
        # A real window's taps are all real, and what is computed for other targets is not stored.
        real = isinstance(self._reach, Taps) and self._reach.pooled.all_real
        valid = real or (coordinate >= 0) & (self._is_early(offset) or coordinate < size)
        return Point(clamp(position, 0, size - 1) if self._clamps else position, coordinate, valid)

    def _is_early(self, offset: int) -> bool:
        """Whether every window of the tile that has this source has it before the input's end."""
        reach = self._reach
        if not isinstance(reach, Taps):
            return False
        late = reach.offsets[reach.pooled.early_taps :]
        return not any(offset - cell * reach.step in late for cell in self._cells)

    def _read(self, partial: Partial, algebra: Algebra, offset: Number) -> States:
        source, reach = self.source(offset), self._reach
        # A clamped tap repeats one of its window's real taps, which an idempotent rule ignores.
        repeats = self._clamps and reach.pooled.none_empty and reach.axis.dilation == 1
        if repeats and algebra.rule.idempotent and not algebra.rule.numbering:
            return partial(source)
        return algebra.mask(partial(source), source.valid)


def _tile_windows(reach: Reach, cells: range) -> list[list[tuple[int, int]]]:
    """For each target of some cells, its (source offset, tap) pairs."""
    patterns = [reach.pattern(phase) for phase in range(reach.cell)]
    return [
        [(cell * reach.step + offset, tap) for offset, tap in pattern]
        for cell in cells
        for pattern in patterns
    ]


class Unrolled(_Periodic):
    """Straight-line code that reads each source once."""

    def reduce(self, partial: Partial, algebra: Algebra) -> Iterator[tuple[int, States]]:
        """Windows over a common pivot share their folds of what lies before and after it."""
        reach, dilation = self._reach, self._reach.axis.dilation
        windows = [tuple(at for at, _ in taps) for taps in _tile_windows(reach, self._cells)]

        @functools.cache
        def fold(offsets: tuple[int, ...], pivot: int) -> States:
            if len(offsets) == 1:
                return read(offsets[0])
            if offsets[-1] > pivot >= offsets[0]:
                cut = offsets.index(pivot) + 1
            else:
                cut = 1 if offsets[-1] <= pivot else len(offsets) - 1
            return algebra.combine(fold(offsets[:cut], pivot), fold(offsets[cut:], pivot))

        @functools.cache
        def read(offset: int) -> States:
            return algebra.tag(self._read(partial, algebra, offset), offset // dilation)

        pivots: list[int] = []
        for slot, window in enumerate(windows):
            if not window:
                yield slot, algebra.identity
                continue
            shared = [pivot for pivot in pivots if pivot in window[1:]]
            if not shared:
                overlapped = any(window[-1] in later[1:] for later in windows[slot + 1 :])
                shared = [window[-1] if overlapped else window[0] - 1]
                pivots += shared * overlapped
            yield slot, algebra.tag(fold(window, shared[0]), -(window[0] // dilation))

    def visit(self, carried: States, start: Callable[[States], States], see: Visitor) -> States:
        readers: dict[int, list[tuple[int, Number]]] = {}
        for slot, window in enumerate(_tile_windows(self._reach, self._cells)):
            for offset, tap in window:
                readers.setdefault(offset, []).append((slot, tap))
        for offset in sorted(readers):
            carried = see(carried, self.source(offset), readers[offset])
        return carried


class Sliding(_Periodic):
    """Long undilated windows: one loop over the taps that all `count` share, then the fringes."""

    def __init__(
        self, builder: Builder, dim: Dim, first: Number, count: int, clamps: bool, unroll: int
    ) -> None:
        super().__init__(dim, first, count, clamps)
        self._builder, self._unroll = builder, unroll

    def reduce(self, partial: Partial, algebra: Algebra) -> Iterator[tuple[int, States]]:
        axis = self._reach.axis
        assert isinstance(axis, Windows)
        fringe = (self._count - 1) * axis.stride

        def read(tap: Number) -> States:
            return algebra.tag(self._read(partial, algebra, tap - axis.before), tap)

        def add_real(tap: Number, states: States) -> States:
            at = self._origin + (tap - axis.before)
            return algebra.combine(states, algebra.tag(partial(Point(at, at)), tap))

        start = self._origin - axis.before
        first, stop = maximum(fringe, -start), minimum(axis.window, axis.size - start)
        core = carry(self._builder, first, stop, algebra.identity, add_real, unroll=self._unroll)
        suffixes = [core]
        for tap in reversed(range(fringe)):
            suffixes.append(algebra.combine(read(tap), suffixes[-1]))
        yield 0, suffixes[-1]
        prefix = None
        for done in range(1, fringe + 1):
            states = read(axis.window + done - 1)
            prefix = algebra.combine(prefix, states) if prefix else states
            if done % axis.stride == 0:
                whole = algebra.combine(suffixes[fringe - done], prefix)
                yield done // axis.stride, algebra.tag(whole, -done)


class Shared(Walk):
    """One window, dealt out in vectors of `lanes` taps to `team` members; this is one `member`.

    Vectors start at multiples of `lanes` if `aligned`. Each lane ends with a state of its own.
    """

    def __init__(
        self,
        builder: Builder,
        dim: Dim,
        target: Number,
        lanes: int,
        unroll: int,
        aligned: bool = False,
        member: Number = 0,
        team: int = 1,
    ) -> None:
        assert dim.reach
        self._builder, self._lanes, self._unroll, self._size = builder, lanes, unroll, dim.sources
        self._aligned, self._member, self._team = aligned, member, team
        self.targets = [Point(target, target)]
        self._start = dim.reach.turn(target, 0, alone=True)[0]
        self._first, self._stop = (self._start + tap for tap in dim.reach.turns(target, target))

    def reduce(self, partial: Partial, algebra: Algebra) -> Iterator[tuple[int, States]]:
        lanes, first, stop = self._lanes, self._first, self._stop
        ramp = self._builder.vector(range(lanes))

        def add(states: States, at: Number, valid: Number) -> States:
            read = algebra.mask(partial(Point(at, at + ramp)), valid)
            return algebra.combine(states, algebra.tag(read, at - self._start + ramp))

        def whole(at: Number, states: States) -> States:
            inside = not self._aligned or lanes == 1 or (at + ramp >= first) & (at + ramp < stop)
            return add(states, at, inside)

        def last(at: Number, states: States) -> States:
            shifted = minimum(at, self._size - lanes)
            return add(states, shifted, (shifted + ramp >= at) & (shifted + ramp < stop))

        begin = maximum(first, 0) // lanes * lanes if self._aligned else first
        if self._aligned:
            end = minimum(stop, self._size)  # an empty window may lie anywhere past the row
        else:
            end = first + maximum(stop - first, 0) // lanes * lanes
        mine, step = begin + self._member * lanes, self._team * lanes
        states = carry(self._builder, mine, end, algebra.identity, whole, step, self._unroll)
        if not self._aligned and lanes > 1:
            states = carry(self._builder, end, stop, states, last, lanes)
        yield 0, states
