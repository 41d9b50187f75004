"""The variance and the standard deviation of windows, and their gradient.

Only differences between nearby elements are ever rounded, so an offset costs no accuracy.
"""

import math
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import storage, widen
from poolkit._ir.elementary import divide, multiply_add
from poolkit._ir.values import U64, Type, Value, equal, is_nan, maximum, select
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, Rule, pointwise, source
from poolkit._stencil.sites import Site

from .moments import Deviations


@dataclass(frozen=True)
class _Spread(Deviations):
    """The sum of squared deviations over `count - ddof`, or with `root` the square root of that."""

    ddof: float
    root: bool

    def _spread(self, state: State, site: Site) -> tuple[Value, Value]:
        """The result, and the count less `ddof`."""
        count, pivot, deviations, squares = state
        freedom = count - site.builder.index(self.ddof).to(self.total)
        scaled = maximum(0.0, multiply_add(squares, count, -(deviations * deviations)))
        if pivot.is_float:  # an infinity or a NaN gives NaN even if it is alone
            scaled += pivot - pivot
        variance = divide(scaled, count * freedom)
        return site.builder.intrinsic("sqrt", variance) if self.root else variance, freedom


@dataclass(frozen=True)
class Variance(_Spread):
    output: Output

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("x", self.dtype), self.output.operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        spread, freedom = self._spread(state, site)
        return self.output.write(select(freedom > 0, spread, math.nan), site)


@dataclass(frozen=True)
class LongVariance(Variance):
    """That of 64-bit integers, which are subtracted before they are rounded."""

    @property
    def state(self) -> tuple[Type, ...]:
        return self.total, storage(self.dtype), self.total, self.total

    def _gap(self, other: Value, pivot: Value) -> Value:
        above, below = ((a - b).to(U64).to(self.total) for a, b in ((other, pivot), (pivot, other)))
        return select(other >= pivot, above, -below)


LINE = "slopes", "pivots", "levels"
"""A window gives each of its elements the gradient `slope * (x - pivot) + level`."""


@dataclass(frozen=True)
class VarianceLines(_Spread):
    """Each window's `LINE`, in the type `line`, from x and the window's "dy"."""

    dy: DType
    line: Type

    @property
    def operands(self) -> tuple[Operand, ...]:
        results = [Operand(name, self.line, "result") for name in LINE]
        return source("x", self.dtype), pointwise("dy", self.dy), *results

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        (count, pivot, deviations, _), (spread, freedom) = state, self._spread(state, site)
        dy = widen(site.load("dy"), self.dy).to(self.total)
        # The one division, of which the slope and the level are both multiples.
        unit = divide(dy, count * freedom * (spread if self.root else 0.5))
        unit = (
            select(equal(spread, 0), 0, unit)
            if self.root
            else select(is_nan(spread), math.nan, unit)
        )
        fields = zip(LINE, (unit * count, pivot, -unit * deviations), strict=True)
        return {name: select(freedom > 0, value, 0).to(self.line) for name, value in fields}


@dataclass(frozen=True)
class VarianceGradient(Rule):
    """Each input adds up the lines of its windows, as one line about the steeper one's pivot."""

    line: Type
    total: Type
    output: Output
    skip_nan: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        lines = [Operand(name, self.line, "source") for name in LINE]
        return *lines, pointwise("x", self.output.dtype), self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,) * len(LINE)

    def read(self, site: Site) -> State:
        return tuple(site.load(name).to(self.total) for name in LINE)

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
