"""The kernel of `scans` along the innermost axis, which scans a vector's lanes in registers.

As in `Scan`, the windows of a block all hold one pivot. Each is a suffix that ends there, a middle
part that all share, and a prefix.
"""

from collections.abc import Callable
from dataclasses import dataclass

from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum, select, shuffle
from poolkit._stencil.rule import Rule
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.tile import merge_lanes

# Measured on Zen 5, where `doubling` is as quick below this for a moving mean or deviation.
_MIN_WINDOW = 32
# The same for a state of one field: a sum of 8 bytes, a narrower one, and an extreme.
_MIN_WIDE_SUM_WINDOW = 64
_MIN_SUM_WINDOW = 256
_MIN_EXTREME_WINDOW = 8193


def _min_window(rule: Rule) -> int:
    if len(rule.state) > 1:
        return _MIN_WINDOW
    if rule.idempotent:
        return _MIN_EXTREME_WINDOW
    return _MIN_WIDE_SUM_WINDOW if rule.state_bytes >= 8 else _MIN_SUM_WINDOW


def scans_rows(stencil: Stencil) -> bool:
    """Whether the pass is long windows at every element of a row, which scans reduce best.

    The cost of `doubling` grows with the window, and sooner if the state has several fields.
    """
    rule, inner = stencil.rule, stencil.dims[-1]
    axis = inner.regular if inner.access and inner.access.forward else None
    return (
        bool(axis and axis.stride == axis.dilation == 1 and axis.window >= _min_window(rule))
        and min(inner.sources, inner.targets) >= _MIN_WINDOW
        and len(stencil.windowed) == 1
        and rule.associative
        and not stencil.has_border
        and not rule.numbering
        and not stencil.why_not_contiguous(stencil.operands, repeats=True)
    )


def _scanned(
    rule: Rule, state: State, blank: State, carried: State, up: bool
) -> tuple[State, State]:
    """Each lane joined with `carried`, and with those below it if `up` or else above it.

    The second result is the last of these in every lane, for the next vector to carry.
    """
    lanes, distance = blank[0].lanes, 1
    while distance < lanes:
        others = [lane - distance if up else lane + distance for lane in range(lanes)]
        picks = [other if 0 <= other < lanes else lanes for other in others]
        moved = tuple(shuffle([*pair], picks) for pair in zip(state, blank, strict=True))
        state, distance = rule.merge(state, moved), 2 * distance

    def last(state: State) -> State:
        return tuple(shuffle([field], [lanes - 1 if up else 0] * lanes) for field in state)

    scanned = rule.merge(carried, state)
    # Where a merge is cheap, a second one keeps the shuffle out of the chain between vectors.
    return scanned, last(scanned) if rule.counts else rule.merge(carried, last(state))


@dataclass(frozen=True)
class RowScans(CpuKernel):
    """A kernel whose grid divides each row into blocks of just under a window's length."""

    lanes: int

    @property
    def _length(self) -> int:
        return (self.stencil.dims[-1].windows.window - 1) // self.lanes * self.lanes

    @property
    def grid(self) -> list[Number]:
        dims = self.stencil.dims
        return self.stencil.grid({len(dims) - 1: ceil_div(dims[-1].targets, self._length)})

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        return self._summarise([*[1] * (len(self.stencil.dims) - 1), self._length], self.lanes)

    @property
    def thread_bytes(self) -> Number:
        held = minimum(self._length, self.stencil.dims[-1].targets) + self.lanes
        return ceil_div(held * self.stencil.rule.state_bytes, LINE) * LINE

    @property
    def cost(self) -> int:
        return max(2 * self.stencil.traffic, 256 * self.stencil.targets // self.lanes)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        workspace = self.thread_workspace(operands.frame, thread)

        def block(at: list[Value]) -> None:
            self._emit_block(_Line(operands, at[:-1], self.lanes), at[-1] * self._length, workspace)

        loop_nest(operands.frame.builder, ranges, block)

    def _emit_block(self, line: "_Line", first: Value, workspace: Pointer) -> None:
        rule, axis, lanes = self.stencil.rule, self.stencil.dims[-1].windows, self.lanes
        builder, blank, start = line.builder, line.blank, first - axis.before
        vectors = ceil_div(minimum(maximum(axis.out - first, 0), self._length), lanes)

        def saved(vector: Number) -> Pointer:
            return workspace.step(vector, rule.state_bytes * lanes)

        def suffix(done: Value, carried: State) -> State:
            vector = vectors - 1 - done
            state, carried = _scanned(
                rule, line.read(start + vector * lanes), blank, carried, up=False
            )
            line.save(saved(vector), state)
            return carried

        def middle(at: Value, carried: State) -> State:
            within = at + line.ramp < last
            pairs = zip(line.read(at), blank, strict=True)
            return rule.merge(carried, tuple(select(within, *pair) for pair in pairs))

        def prefix(vector: Value, carried: State) -> State:
            state, carried = _scanned(
                rule, line.read(last + vector * lanes), blank, carried, up=True
            )
            line.write(first + vector * lanes, rule.merge(line.restore(saved(vector)), state))
            return carried

        last = start + (axis.window - 1)
        builder.fold(0, vectors, blank, suffix)
        real = clamp(start + vectors * lanes, 0, axis.size), minimum(last, axis.size)
        shared = merge_lanes(rule, builder.fold(*real, blank, middle, lanes))
        builder.fold(0, vectors, tuple(field.broadcast(lanes) for field in shared), prefix)


class _Line:
    """Vectors of states along one row. Those over an end of it go a lane at a time."""

    def __init__(self, operands: Operands, outer: list[Value], lanes: int) -> None:
        self._operands, self._outer, self._lanes = operands, outer, lanes
        self._rule, self._dim = operands.stencil.rule, operands.stencil.dims[-1]
        self.builder = operands.frame.builder
        self.ramp = self.builder.vector(range(lanes))
        self._spare = Pointer.on_stack(self.builder, self._rule.state_bytes * lanes)
        # Known zeros would make LLVM shift lanes with an expansion, which is slow on Zen.
        identity = self._rule.identity(self.builder)
        self.save(self._spare, tuple(field.broadcast(lanes) for field in identity))
        self.blank = self.restore(self._spare)

    def _site(self, position: Number, ramp: Number = 0) -> Site:
        at = [*[Index(n, n) for n in self._outer], Index(position, position + ramp)]
        return Site(self._operands, at)

    def _fields(self, at: Pointer, lane: Number) -> list[Pointer]:
        sizes = [type.size for type in self._rule.state]
        return [
            (at + sum(sizes[:n]) * self._lanes).step(lane, size) for n, size in enumerate(sizes)
        ]

    def save(self, at: Pointer, state: State, lane: Number = 0) -> None:
        for pointer, field in zip(self._fields(at, lane), state, strict=True):
            pointer.store(field)

    def restore(self, at: Pointer, lane: Value | None = None) -> State:
        pairs = zip(self._fields(at, 0 if lane is None else lane), self._rule.state, strict=True)
        return tuple(at.load(type.times(self._lanes if lane is None else 1)) for at, type in pairs)

    def _each_lane(self, first: Number, size: Number, visit: Callable[[Value], None]) -> None:
        self.builder.loop(maximum(-first, 0), minimum(size - first, self._lanes), visit)

    def read(self, first: Number) -> State:
        def whole() -> State:
            state = self._rule.read(self._site(first, self.ramp))
            return tuple(field.broadcast(self._lanes) for field in state)

        def one(lane: Value) -> None:
            self.save(self._spare, self._rule.read(self._site(first + lane)), lane)

        def partial() -> State:
            self.save(self._spare, self.blank)
            self._each_lane(first, self._dim.sources, one)
            return self.restore(self._spare)

        inside = (first >= 0) & (first + self._lanes <= self._dim.sources)
        return self.builder.choose(inside, whole, partial)

    def write(self, first: Number, state: State) -> None:
        def finish(site: Site, state: State) -> None:
            self._operands.store(site.at, self._rule.finish(state, site))

        def one(lane: Value) -> None:
            finish(self._site(first + lane), self.restore(self._spare, lane))

        def partial() -> None:
            self.save(self._spare, state)
            self._each_lane(first, self._dim.targets, one)

        inside = first + self._lanes <= self._dim.targets
        self.builder.choose(inside, lambda: finish(self._site(first, self.ramp), state), partial)
