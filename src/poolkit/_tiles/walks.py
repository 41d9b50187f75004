"""Walks: how the loop over a tile's sources along one dimension is emitted."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from poolkit._ir.builder import Builder, State
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum, select
from poolkit._stencil.access import Access
from poolkit._stencil.rule import Rule
from poolkit._stencil.sites import Index
from poolkit._stencil.stencil import Dim

Slots = tuple[int, ...]
"""A target's place in its tile, along each of some dimensions."""

States = dict[Slots, State]


class TileOps(NamedTuple):
    """A rule's operations on the states of all the targets along the dimensions further in."""

    rule: Rule
    identity: States
    weight: Number

    def combine(self, a: States, b: States) -> States:
        return {slots: self.rule.combine(a[slots], b[slots]) for slots in a}

    def extend(self, states: States, latest: States) -> States:
        return {slots: self.rule.extend(states[slots], latest[slots]) for slots in states}

    def offset_index(self, states: States, tap: Number) -> States:
        return {
            slots: self.rule.offset_index(state, tap * self.weight)
            for slots, state in states.items()
        }

    def mask(self, states: States, valid: Number) -> States:
        if isinstance(valid, bool):
            return states if valid else self.identity
        return {slots: self.rule.mask(state, valid) for slots, state in states.items()}


_Read = tuple[Index, Number]
"""A source, and which tap of its window it is."""

InnerFold = Callable[[Index], States]
"""A function that reduces the dimensions further in, at one source."""

Visitor = Callable[[States, Index, list[tuple[int, Number]]], States]
"""A function of the states so far, a source, and the (slot, tap) of each target that reads it."""


class Walk:
    """A tile's `targets` along one dimension, and the loop over their sources."""

    targets: list[Index]

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        """Emit an associative rule. Yield each target's slot and states once they are final."""
        raise NotImplementedError

    def visit(self, carried: States, start: Callable[[States], States], visitor: Visitor) -> States:
        """Emit any other rule. `start` completes the states that a loop is to carry."""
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
    """Emit a loop that carries states. Unrolling keeps its order, and overlaps its loads."""
    width = len(next(iter(states.values())))

    def flat(states: States) -> State:
        return tuple(value for slots in sorted(states) for value in states[slots])

    def nested(values: State) -> States:
        return {
            slots: values[n * width : (n + 1) * width] for n, slots in enumerate(sorted(states))
        }

    def batch(count: int, iteration: Number, values: State) -> State:
        carried = nested(values)
        for extra in range(count):
            carried = body(iteration + extra * step, carried)
        return flat(carried)

    return nested(builder.fold_in_batches(first, stop, flat(states), batch, step, unroll))


def _targets(first: Number, offsets: range, size: Number, lane_offsets: Number) -> list[Index]:
    """The targets at `offsets` from `first`. The first always exists, unless tiles interleave."""
    positions = [first + offset for offset in offsets]
    points = [Index(minimum(at, size - 1), at + lane_offsets, at < size) for at in positions]
    return points if offsets.step > 1 else [Index(first, first + lane_offsets), *points[1:]]


def _vectors(
    builder: Builder, dim: Dim, first: Number, count: int, lanes: int, spacing: int = 1
) -> list[Index]:
    """The indices of `count` vectors. A dimension's last shifts inwards, over its neighbour."""
    points = []
    for slot in range(count):
        at, exists = first + slot * lanes * spacing, slot == 0 and spacing == 1
        inside = at if exists and lanes == 1 else minimum(at, dim.targets - lanes)
        valid = exists or at < dim.targets
        points.append(Index(inside, inside + builder.vector(range(lanes)), valid))
    return points


class Pointwise(Walk):
    """The walk of an unpooled dimension: `count` vectors of `lanes` targets from `first` on."""

    def __init__(
        self, builder: Builder, dim: Dim, first: Number, count: int, lanes: int, spacing: int = 1
    ) -> None:
        self.targets = _vectors(builder, dim, first, count, lanes, spacing)

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        for slot, target in enumerate(self.targets):
            yield slot, inner(target)

    def visit(self, carried: States, start: Callable[[States], States], visitor: Visitor) -> States:
        for slot, target in enumerate(self.targets):
            carried = visitor(carried, target._replace(valid=True), [(slot, 0)])
        return carried


class Looped(Walk):
    """A run-time loop over real sources. Going backward, it may serve several vectors at once."""

    def __init__(
        self, builder: Builder, dim: Dim, first: Number, count: int, lanes: int, unroll: int
    ) -> None:
        assert dim.access
        self._builder, self._access, self._unroll = builder, dim.access, unroll
        self.targets = _vectors(builder, dim, first, count, lanes)
        last = self.targets[-1].position + (lanes - 1)
        self._range = dim.access.loop_range(self.targets[0].position, last)
        self._alone = count * lanes == 1

    def _loop(self, carried: States, body: Callable[[States, list[_Read]], States]) -> States:
        def iterate(iteration: Number, states: States) -> States:
            reads = [
                self._access.source_at(at.coordinate, iteration, self._alone) for at in self.targets
            ]
            return body(states, [(Index(at, at, valid), tap) for at, tap, valid in reads])

        return carry(self._builder, *self._range, carried, iterate, unroll=self._unroll)

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        def joined(each: list[States]) -> States:
            return {(n, *slots): s for n, states in enumerate(each) for slots, s in states.items()}

        def add(states: States, reads: list[_Read]) -> States:
            read = inner(reads[0][0])
            terms = [ops.offset_index(ops.mask(read, at.valid), tap) for at, tap in reads]
            return ops.extend(states, joined(terms))

        folded = self._loop(joined([ops.identity] * len(self.targets)), add)
        for slot in range(len(self.targets)):
            yield slot, {slots: folded[slot, *slots] for slots in ops.identity}

    def visit(self, carried: States, start: Callable[[States], States], visitor: Visitor) -> States:
        def visit_all(states: States, reads: list[_Read]) -> States:
            for slot, (at, tap) in enumerate(reads):
                states = visitor(states, at, [(slot, tap)])
            return states

        return self._loop(start(carried), visit_all)


class _Periodic(Walk):
    """A walk over `count` cells, `spacing` apart from cell `first` on.

    Each lane lies `lane_cells` cells further on. Unless the walk `clamps`, it loads past the
    dimension's ends, and the schedule must allow for that.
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
        assert dim.access
        self._dim, self._count, self._clamps = dim, count, clamps
        self._access: Access = dim.access
        self._origin, self._lane_steps = first * dim.access.step, lane_cells * dim.access.step
        cell = dim.access.cell
        assert cell == 1 or spacing == 1
        self._cells = range(0, count * spacing, spacing)
        offsets = range(0, count * cell * spacing, spacing)
        self.targets = _targets(first * cell, offsets, dim.targets, lane_cells * cell)

    def source(self, offset: int) -> Index:
        return self._source(offset)._replace(halo=self._is_halo(offset))

    def _is_halo(self, offset: Number) -> bool:
        access, size, cells = self._access, self._dim.targets, self._cells
        if isinstance(offset, Value) or (isinstance(size, int) and size <= len(self.targets)):
            return False
        return any(offset + (cells.stop - cell) * access.step in access.offsets for cell in cells)

    def _source(self, offset: int) -> Index:
        position, size = self._origin + offset, self._dim.sources
        if self._access.border:
            late = not self._is_early(offset)
            position = self._access.repeated(position, late)
            position = minimum(position, size - 1) if self._clamps and not late else position
            return Index(position, position)
        coordinate = position + self._lane_steps
        # A real window's taps are all real, and what is computed for other targets is not stored.
        real = self._access.all_real
        valid = real or ((coordinate >= 0) & (self._is_early(offset) or coordinate < size))
        return Index(clamp(position, 0, size - 1) if self._clamps else position, coordinate, valid)

    def _is_early(self, offset: int) -> bool:
        """Whether every window of the tile that has this source has it before the input's end."""
        access = self._access
        if not access.forward:
            return False
        late = access.late_offsets
        return not any(offset - cell * access.step in late for cell in self._cells)

    def _read(self, inner: InnerFold, ops: TileOps, offset: Number) -> States:
        source, access = self.source(offset), self._access
        # A clamped tap repeats one of its window's real taps, which an idempotent rule ignores.
        repeats = self._clamps and access.pooled.none_empty and access.axis.dilation == 1
        if repeats and ops.rule.idempotent and not ops.rule.numbering:
            return inner(source)
        return ops.mask(inner(source), source.valid)


def _tile_windows(access: Access, cells: range) -> list[list[tuple[int, int]]]:
    """The (source offset, tap) pairs of each target in `cells`."""
    patterns = [access.pattern(phase) for phase in range(access.cell)]
    return [
        [(cell * access.step + offset, tap) for offset, tap in pattern]
        for cell in cells
        for pattern in patterns
    ]


class Unrolled(_Periodic):
    """Straight-line code that reads each source once."""

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        """Windows over a common pivot share their folds of what lies before and after it."""
        access, dilation = self._access, self._access.axis.dilation
        windows = [tuple(at for at, _ in taps) for taps in _tile_windows(access, self._cells)]

        @functools.cache
        def fold(offsets: tuple[int, ...], pivot: int) -> States:
            if len(offsets) == 1:
                return read(offsets[0])
            if offsets[-1] > pivot >= offsets[0]:
                split = offsets.index(pivot) + 1
            else:
                split = 1 if offsets[-1] <= pivot else len(offsets) - 1
            parts = [part for part in (offsets[:split], offsets[split:]) if not is_void(part)]
            if len(parts) == 1:
                return fold(parts[0], pivot)
            join = ops.extend if 1 < split == len(offsets) - 1 else ops.combine
            return join(fold(offsets[:split], pivot), fold(offsets[split:], pivot))

        def is_void(offsets: tuple[int, ...]) -> bool:
            """Whether they are known to be padding, and leaving them out changes no bit."""
            return ops.rule.idempotent and all(is_padding(offset) for offset in offsets)

        @functools.cache
        def is_padding(offset: int) -> bool:
            return self.source(offset).valid is False

        @functools.cache
        def read(offset: int) -> States:
            return ops.offset_index(self._read(inner, ops, offset), offset // dilation)

        pivots: list[int] = []
        for slot, window in enumerate(windows):
            if not window:
                yield slot, ops.identity
                continue
            shared = [pivot for pivot in pivots if pivot in window[1:]]
            if not shared:
                overlapped = any(window[-1] in later[1:] for later in windows[slot + 1 :])
                shared = [window[-1] if overlapped else window[0] - 1]
                if overlapped:
                    pivots += shared
            yield slot, ops.offset_index(fold(window, shared[0]), -(window[0] // dilation))

    def visit(self, carried: States, start: Callable[[States], States], visitor: Visitor) -> States:
        readers: dict[int, list[tuple[int, Number]]] = {}
        for slot, window in enumerate(_tile_windows(self._access, self._cells)):
            for offset, tap in window:
                readers.setdefault(offset, []).append((slot, tap))
        for offset in sorted(readers):
            carried = visitor(carried, self.source(offset), readers[offset])
        return carried


class Sliding(_Periodic):
    """The walk of long undilated windows: a loop over the taps that all share, then the rest."""

    def __init__(
        self, builder: Builder, dim: Dim, first: Number, count: int, clamps: bool, unroll: int
    ) -> None:
        super().__init__(dim, first, count, clamps)
        self._builder, self._unroll = builder, unroll

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        axis = self._access.windows
        fringe = (self._count - 1) * axis.stride

        def read(tap: Number) -> States:
            return ops.offset_index(self._read(inner, ops, tap - axis.before), tap)

        def add_real(tap: Number, states: States) -> States:
            at = self._origin + (tap - axis.before)
            return ops.combine(states, ops.offset_index(inner(Index(at, at)), tap))

        def add_repeated(tap: Number, states: States) -> States:
            at = self._access.repeated(self._origin + (tap - axis.before))
            return ops.combine(states, ops.offset_index(inner(Index(at, at)), tap))

        start = self._origin - axis.before
        first, stop = maximum(fringe, -start), minimum(axis.window, axis.size - start)
        core, builder = ops.identity, self._builder
        if self._access.border:
            core = carry(builder, fringe, minimum(first, axis.window), core, add_repeated)
        core = carry(builder, first, stop, core, add_real, unroll=self._unroll)
        if self._access.border:
            core = carry(builder, maximum(first, stop), axis.window, core, add_repeated)
        suffixes = [core]
        for tap in reversed(range(fringe)):
            suffixes.append(ops.combine(read(tap), suffixes[-1]))
        yield 0, suffixes[-1]
        prefix = None
        for done in range(1, fringe + 1):
            states = read(axis.window + done - 1)
            prefix = ops.combine(prefix, states) if prefix else states
            if done % axis.stride == 0:
                whole = ops.combine(suffixes[fringe - done], prefix)
                yield done // axis.stride, ops.offset_index(whole, -done)


class Cooperative(Walk):
    """The walk of one window by several `threads`, of which this is `thread`.

    They take vectors of `lanes` taps in rotation, which start at multiples of `lanes` if `aligned`.
    Each lane ends with a partial result, which the caller merges. The vectors that `unroll` leaves
    over are loaded `last_batch` at a time, so that a GPU's thread does not wait for each in turn.
    """

    def __init__(
        self,
        builder: Builder,
        dim: Dim,
        target: Number,
        lanes: int,
        unroll: int,
        aligned: bool = False,
        thread: Number = 0,
        threads: int = 1,
        last_batch: int = 1,
    ) -> None:
        assert dim.access
        self._builder, self._lanes, self._unroll, self._size = builder, lanes, unroll, dim.sources
        self._aligned, self._thread, self._threads = aligned, thread, threads
        self._last_batch, self.targets = last_batch, [Index(target, target)]
        self._start = dim.access.source_at(target, 0, alone=True)[0]
        self._first, self._stop = (
            self._start + tap for tap in dim.access.loop_range(target, target)
        )

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        lanes, first, stop = self._lanes, self._first, self._stop
        ramp = self._builder.vector(range(lanes))

        def add(states: States, at: Number, valid: Number) -> States:
            read = ops.mask(inner(Index(at, at + ramp)), valid)
            return ops.extend(states, ops.offset_index(read, at - self._start + ramp))

        def full_vector(at: Number, states: States, exists: Number = True) -> States:
            if self._aligned and lanes > 1:
                return add(states, at, (at + ramp >= first) & (at + ramp < stop) & exists)
            return add(states, at, exists)

        def batch(count: int, may_end: bool, at: Number, states: States) -> States:
            for n in range(count):
                exists = not (may_end and n) or at + n * step < end
                states = full_vector(select(exists, at + n * step, at), states, exists)
            return states

        def remainder(at: Number, states: States) -> States:
            shifted = minimum(at, self._size - lanes)
            return add(states, shifted, (shifted + ramp >= at) & (shifted + ramp < stop))

        begin = maximum(first, 0) // lanes * lanes if self._aligned else first
        if self._aligned:
            end = minimum(stop, self._size)  # an empty window may lie anywhere past the row
        else:
            end = first + maximum(stop - first, 0) // lanes * lanes
        thread_begin, step = begin + self._thread * lanes, self._threads * lanes
        states, middle, unroll = ops.identity, thread_begin, self._unroll
        if unroll > 1:
            rounds = ceil_div(maximum(end - thread_begin, 0), step) // unroll
            middle, whole = (
                thread_begin + rounds * (unroll * step),
                functools.partial(batch, unroll, False),
            )
            last = middle - (unroll - 1) * step
            states = carry(self._builder, thread_begin, last, states, whole, unroll * step)
        rest = functools.partial(batch, self._last_batch, True)
        states = carry(self._builder, middle, end, states, rest, self._last_batch * step)
        if not self._aligned and lanes > 1:
            states = carry(self._builder, end, stop, states, remainder, lanes)
        yield 0, states
