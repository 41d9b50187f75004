"""The variance and the standard deviation of windows, and their gradient.

Only differences between nearby elements are ever rounded, so an offset costs no accuracy.
"""

import math
from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import arithmetic, storage, widen
from poolkit._ir.elementary import divide, inverse, multiply_add, nearest_whole
from poolkit._ir.values import (
    F32,
    F64,
    I32,
    I64,
    U64,
    Type,
    Value,
    equal,
    is_nan,
    maximum,
    minimum,
    select,
)
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, Rule, pointwise, source
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper

from .moments import Deviations
from .narrow import narrow
from .sums import share


def _in_single_range(square: Value) -> tuple[Value, Value]:
    """A float32 `m`, and `r` such that `m * r**2` is a float64 whose root a float32 could hold."""
    exponent = ((square.bitcast(I64) >> 52).to(I32) & 0x7FF) - 1023
    half = minimum(maximum(exponent >> 1, -126), 127)
    shrunk = square * ((1023 - 2 * half).to(I64) << 52).bitcast(F64)
    return shrunk.to(F32), ((half + 127) << 23).bitcast(F32)


@dataclass(frozen=True)
class _Spread(Deviations):
    """The sum of squared deviations over `count - ddof`, or with `root` the square root of that.

    It is wanted only in the type `precision`.
    """

    ddof: float
    root: bool
    precision: Type

    def _freedom(self, count: Value) -> Value:
        return count - count.builder.index(self.ddof).to(count.type.times(1))

    def _spread(self, state: State) -> Value:
        count, pivot, deviations, squares = state
        scaled = multiply_add(squares, count, -(deviations * deviations))
        if self.dtype.is_float:  # an infinity or a NaN gives NaN even if it is alone
            scaled += pivot - pivot
        unit = None
        if count.builder.target.is_gpu and self.precision != self.total:
            # There a division and a root take long in float64.
            count, (scaled, unit) = count.to(F32), _in_single_range(scaled)
        spread = divide(maximum(0.0, scaled), count * self._freedom(count))
        if self.root:
            spread = count.builder.intrinsic("sqrt", spread)
        return spread if unit is None else (spread if self.root else spread * unit) * unit


@dataclass(frozen=True)
class Variance(_Spread):
    output: Output

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("x", self.dtype), self.output.operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        spread = self._spread(state).to(self.precision)
        return self.output.write(select(self._freedom(state[0]) > 0, spread, math.nan), site)


@dataclass(frozen=True)
class LongVariance(Variance):
    """That of 64-bit integers, which are subtracted before they are rounded."""

    @property
    def state(self) -> tuple[Type, ...]:
        return self.total, storage(self.dtype), self.total, self.total

    def _gap(self, other: Value, pivot: Value) -> Value:
        above, below = ((a - b).to(U64).to(self.total) for a, b in ((other, pivot), (pivot, other)))
        return select(other >= pivot, above, -below)


def _count(site: Site, type: Type) -> Value:
    """The elements of a target's window, from factors that its neighbours mostly share."""
    if site.kept is not None:
        return site.kept.to(type)
    counts = [site.builder.index(window.count("real")).to(type) for window in site.windows]
    return math.prod(counts, start=site.builder.constant(type, 1))


def _is_zero(value: Value) -> bool:
    return value.name is None and not value.offset


@dataclass(frozen=True)
class Pivoted(Wrapper):
    """A `rule` of `Deviations`, all of whose windows in a tile take them from the tile's pivot.

    States then merge by adding. A state has the sum of the deviations and, if the rule needs them,
    that of their squares. One element's square is left at 0 until it can be fused with an addition.
    """

    shared: int
    squares: bool = True

    counts = False

    @property
    def pivot_taps(self) -> int:
        return self.shared

    @property
    def state(self) -> tuple[Type, ...]:
        return self.rule.state[2 : 3 + self.squares]

    @property
    def needs_windows(self) -> bool:
        return True

    def identity(self, builder: Builder) -> State:
        return Rule.identity(self, builder)

    def read(self, site: Site) -> State:
        _, element, _, zero = self.rule.read(site)
        deviation = element if site.pivot is None else element - site.pivot
        return (deviation, zero)[: len(self.state)]

    def mask(self, state: State, valid: Value) -> State:
        return tuple(field if _is_zero(field) else select(valid, field, 0) for field in state)

    def combine(self, a: State, b: State) -> State:
        if not self.squares:
            return (a[0] + b[0],)
        if _is_zero(a[1]) and not _is_zero(b[1]):
            a, b = b, a
        squares = self._squares(a)
        return a[0] + b[0], multiply_add(b[0], b[0], squares) if _is_zero(b[1]) else squares + b[1]

    merge = combine

    def _squares(self, state: State) -> Value:
        return state[0] * state[0] if _is_zero(state[-1]) else state[-1]

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        assert site.pivot is not None
        count = _count(site, self.state[0])
        return self.rule.finish((count, site.pivot, state[0], self._squares(state)), site)


@dataclass(frozen=True)
class Exact(Wrapper):
    """A `rule` of `Deviations` on small integers, whose sum and sum of squares floats hold exactly.

    Only at a window's end do those become deviations, from the whole number nearest to its mean.
    """

    counts = False

    @property
    def state(self) -> tuple[Type, ...]:
        return self.rule.state[2:]

    @property
    def linear_fields(self) -> tuple[int, ...]:
        return 0, 1

    @property
    def needs_windows(self) -> bool:
        return True

    def identity(self, builder: Builder) -> State:
        return Rule.identity(self, builder)

    def read(self, site: Site) -> State:
        element = self.rule.read(site)[1]
        return element, element * element

    def mask(self, state: State, valid: Value) -> State:
        return Rule.mask(self, state, valid)

    def combine(self, a: State, b: State) -> State:
        return Rule.combine(self, a, b)

    merge = combine

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        (total, squares), count = state, _count(site, self.state[0])
        pivot = nearest_whole(total * inverse(count))
        deviations = multiply_add(-pivot, count, total)
        squares = multiply_add(-pivot, deviations, multiply_add(-pivot, total, squares))
        return self.rule.finish((count, pivot, deviations, squares), site)

    def narrowed(self, sources: int) -> Rule:
        assert isinstance(self.rule, Variance)
        return narrow(self, self.rule.dtype, sources)


@dataclass(frozen=True)
class Lines:
    """The arrays of the windows' lines, by which each gives its elements their gradients.

    A line is `slope * (x - pivot - offset)`, where `pivot + offset` is the window's mean.

    anchored: "pivots" is not written. It is a view of x that has an element of each window.
    sloped: there are "slopes". Otherwise a slope is twice dy over the window's real taps.
    """

    x: DType
    dy: DType
    anchored: bool
    sloped: bool

    @property
    def type(self) -> Type:
        return arithmetic(self.x)

    @property
    def written(self) -> list[str]:
        return ["offsets", *["slopes"] * self.sloped, *["pivots"] * (not self.anchored)]


@dataclass(frozen=True)
class VarianceLines(_Spread):
    """Each window's line, from x and the window's "dy".

    It reads an anchored pivot from the operand `anchor`, at the window's own position.
    """

    lines: Lines
    anchor: str

    @property
    def operands(self) -> tuple[Operand, ...]:
        lines = self.lines
        dy = [pointwise("dy", lines.dy)] if lines.sloped else []
        pivots = [pointwise("pivots", lines.x)] if lines.anchored and self.anchor != "x" else []
        results = [Operand(name, lines.type, "result") for name in lines.written]
        return source("x", self.dtype), *dy, *pivots, *results

    def _slope(self, state: State, site: Site) -> Value:
        dy = widen(site.load("dy"), self.lines.dy).to(self.precision)
        share = dy * inverse(self._freedom(state[0]).to(self.precision))
        if not self.root:
            return share * 2.0
        spread = self._spread(state).to(self.precision)
        return select(equal(spread, 0), 0, share / spread)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        (count, pivot, deviations, _), lines = state, self.lines
        offset = deviations * inverse(count.to(self.precision)).to(self.total)
        offset = multiply_add(pivot + offset, 0.0, offset)  # NaN for an infinity, even a lone one
        if lines.anchored:
            offset += pivot - widen(site.load(self.anchor), lines.x).to(self.total)
        line = {"offsets": offset, "pivots": pivot}
        if lines.sloped:
            line["slopes"] = self._slope(state, site)
        defined = self._freedom(count) > 0
        return {name: select(defined, line[name].to(lines.type), 0) for name in lines.written}


@dataclass(frozen=True)
class VarianceGradient(Rule):
    """Each input adds up the lines of its windows, as one line about the steeper one's pivot.

    The state is that line's slope, its pivot, and its level there.
    """

    lines: Lines
    total: Type
    output: Output
    skip_nan: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        lines = self.lines
        written = [Operand(name, lines.type, "source") for name in lines.written]
        dy = [] if lines.sloped else [source("dy", lines.dy)]
        pivots = [source("pivots", lines.x)] if lines.anchored else []
        return *written, *dy, *pivots, pointwise("x", lines.x), self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,) * 3

    @property
    def needs_windows(self) -> bool:
        return not self.lines.sloped

    @property
    def linear_fields(self) -> tuple[int, ...]:
        return 0, 2

    def _slope(self, site: Site) -> Value:
        if self.lines.sloped:
            return site.load("slopes").to(self.total)
        dy = widen(site.load("dy"), self.lines.dy).to(self.total)
        return dy * (share(site, "real", self.total) * 2.0)

    def read(self, site: Site) -> State:
        slope, pivot = self._slope(site), site.load("pivots")
        pivot = widen(pivot, self.lines.x) if self.lines.anchored else pivot
        return slope, pivot.to(self.total), -slope * site.load("offsets").to(self.total)

    def combine(self, a: State, b: State) -> State:
        first = abs(a[0]) >= abs(b[0])
        moved = select(first, b[0], -a[0])
        level = multiply_add(moved, a[1] - b[1], a[2] + b[2])
        return a[0] + b[0], select(first, a[1], b[1]), level

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        slope, pivot, level = state
        x = widen(site.load("x"), self.output.dtype).to(self.total)
        gradient = select(equal(slope, 0), level, multiply_add(slope, x - pivot, level))
        return self.output.write(
            select(is_nan(x), 0, gradient) if self.skip_nan else gradient, site
        )
