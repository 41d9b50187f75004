"""The Lp norm and its gradient, with no overflow or underflow on the way."""

import math
from dataclasses import dataclass
from typing import Literal

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import round_even, widen
from poolkit._ir.elementary import (
    exp2_parts,
    is_ordinary,
    log2_near_one,
    multiply_add,
    power_of_two,
    rough_power,
    scale,
    split,
)
from poolkit._ir.values import F64, Number, Type, Value, equal, is_nan, maximum, negate, select
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, Rule, pointwise, source
from poolkit._stencil.sites import Site

from . import squares

_ZERO_EXPONENT = -1e300

SLOPE = "slopes", "exponents"
"""The arrays that hand each window's slope to the gradient. Extended powers use both."""


def _integer_power(base: Value, exponent: int) -> Value:
    return math.prod([base] * exponent, start=base.builder.constant(base.type, 1))


@dataclass(frozen=True)
class Powers:
    """The arithmetic of sums of p-th powers. `whole` is p if that is a small integer.

    Where powers could leave the range of `type`, they are `extended`: (m, k) stands for m * 2**k.
    They are `rough` where nine digits are more than the result shows. If `half_more` is given, p is
    that integer and a half.
    """

    p: float
    whole: int | None
    type: Type
    extended: bool
    rough: bool = False
    half_more: int | None = None

    @staticmethod
    def of(p: float, dtype: DType, total: Type, result: DType) -> "Powers":
        """The powers of elements of `dtype`, whose plain sum would be taken in `total`."""
        whole = int(p) if p.is_integer() and p <= 8 else None
        exponents = math.log2(dtype.largest + 1) + dtype.mantissa
        if p == 1 or (whole and p * exponents <= 64):
            return Powers(p, whole, total, extended=False, rough=result.bits <= 32)
        extended = max(p, 1) * exponents > 800
        # The root of a small order magnifies errors, and could overflow.
        rough = not extended and result.bits <= 32 and p >= 0.25
        half_more = int(p) if rough and p % 1 == 0.5 and p > 1 else None
        return Powers(p, whole, F64, extended, rough, half_more)

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.type, self.type) if self.extended else (self.type,)

    def zero(self, builder: Builder) -> State:
        both = builder.constant(self.type, 0), builder.constant(self.type, _ZERO_EXPONENT)
        return both[: len(self.state)]

    def raised(self, base: Value, less: int = 0) -> State:
        """`base ** (p - less)`, for an ordinary base."""
        if self.whole and not self.extended:
            return (_integer_power(base, self.whole - less),)
        if self.half_more:
            root = base.builder.intrinsic("sqrt", base)
            return (_integer_power(base, self.half_more - less) * root,)
        if self.rough:
            return (rough_power(base, self.p - less),)
        fraction, whole = split(base)
        if self.whole:
            return _integer_power(fraction, self.whole - less), whole * (self.whole - less)
        exponent: Number = self.p - less
        coarse = round_even(whole * exponent)
        rest = multiply_add(whole, exponent, -coarse) + log2_near_one(fraction) * exponent
        fraction, fine = exp2_parts(rest)
        return (fraction, coarse + fine) if self.extended else (scale(fraction, coarse + fine),)

    def unless(self, special: Number, number: Number, state: State) -> State:
        """`state`, or where `special` a zero, an infinity or a NaN."""
        fraction = select(special, number, state[0])
        if not self.extended:
            return (fraction,)
        return fraction, select(special | equal(fraction, 0), _ZERO_EXPONENT, state[1])

    def add(self, a: State, b: State) -> State:
        if not self.extended:
            return (a[0] + b[0],)
        top = maximum(a[1], b[1])
        x, y = (fraction * power_of_two(maximum(k - top, -1000.0)) for fraction, k in (a, b))
        return x + y, top

    def root(self, state: State) -> Value:
        total = state[0]
        if self.whole == 1:
            return total
        if self.whole == 2:
            root = total.builder.intrinsic("sqrt", total)
            if not self.extended:
                return root
            return select(is_ordinary(total), scale(root, state[1] * 0.5), root)
        if self.rough:
            total = total.to(F64)
            return select(is_ordinary(total), rough_power(total, 1 / self.p), total)
        fraction, whole = split(total.to(F64))
        whole = whole + state[1] if self.extended else whole
        coarse = round_even(whole / self.p)
        rest = (multiply_add(-coarse, self.p, whole) + log2_near_one(fraction)) / self.p
        fraction, fine = exp2_parts(rest)
        return select(is_ordinary(total), scale(fraction, coarse + fine), total.to(F64))

    def slope(self, state: State, dy: Value) -> State:
        """`dy / norm**(p-1)`, from a sum of powers. It is NaN if the norm is not finite."""
        slope: State
        if self.rough and not self.whole:
            norm, slope = state[0], (dy * rough_power(state[0], 1 / self.p - 1),)
        else:
            norm = self.root(state).to(self.type)
            power = self.raised(norm, less=1)
            slope = (dy / power[0], *[-whole for whole in power[1:]])
        return self.unless(negate(is_ordinary(norm)), norm - norm, slope)

    def slopes(self, role: Literal["source", "result"]) -> list[Operand]:
        """The arrays of the fields of each window's `slope`."""
        return [Operand(name, self.type, role) for name in SLOPE[: len(self.state)]]


@dataclass(frozen=True)
class _OfPowers(Rule):
    dtype: DType
    powers: Powers
    skip_nan: bool

    @property
    def state(self) -> tuple[Type, ...]:
        return self.powers.state

    @property
    def code_size(self) -> int:
        return 1 if self.powers.whole in (1, 2) and not self.powers.extended else 8

    def identity(self, builder: Builder) -> State:
        return self.powers.zero(builder)

    def combine(self, a: State, b: State) -> State:
        return self.powers.add(a, b)

    def _x(self, site: Site) -> Value:
        x = widen(site.load("x"), self.dtype).to(self.powers.type)
        return select(is_nan(x), 0, x) if self.skip_nan else x


@dataclass(frozen=True)
class _SumOfPowers(_OfPowers):
    @property
    def _in_ranges(self) -> bool:
        """Whether it sums extended squares, for which three plain sums are far quicker."""
        return self.powers.extended and self.powers.whole == 2

    @property
    def state(self) -> tuple[Type, ...]:
        return (F64,) * 3 if self._in_ranges else self.powers.state

    def identity(self, builder: Builder) -> State:
        return Rule.identity(self, builder) if self._in_ranges else self.powers.zero(builder)

    def combine(self, a: State, b: State) -> State:
        return Rule.combine(self, a, b) if self._in_ranges else self.powers.add(a, b)

    @property
    def costly_read(self) -> bool:
        return self.powers.whole is None

    def _sum(self, state: State) -> State:
        return squares.joined(state) if self._in_ranges else state

    def read(self, site: Site) -> State:
        magnitude = abs(self._x(site))
        if self._in_ranges:
            return squares.squared(magnitude)
        power = self.powers.raised(magnitude)
        if self.powers.whole and not self.powers.extended:
            return power
        return self.powers.unless(negate(is_ordinary(magnitude)), magnitude, power)


@dataclass(frozen=True)
class Norm(_SumOfPowers):
    """The p-th root of the sum of the magnitudes' p-th powers."""

    output: Output

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("x", self.dtype), self.output.operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.output.write(self.powers.root(self._sum(state)), site)


@dataclass(frozen=True)
class NormSlopes(_SumOfPowers):
    """Each window's `SLOPE`, from x and the window's "dy"."""

    dy: DType

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("x", self.dtype), pointwise("dy", self.dy), *self.powers.slopes("result")

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        dy = widen(site.load("dy"), self.dy).to(self.powers.type)
        return dict(zip(SLOPE, self.powers.slope(self._sum(state), dy), strict=False))


@dataclass(frozen=True)
class NormGradient(_OfPowers):
    """dx is `sign(x) * |x|**(p-1)` times the sum of its windows' slopes.

    A zero gets no gradient. Other elements of a window whose norm is not finite get NaN.
    """

    output: Output

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *self.powers.slopes("source"), pointwise("x", self.dtype), self.output.operand

    def read(self, site: Site) -> State:
        slope = tuple(site.load(each.name) for each in self.powers.slopes("source"))
        # A short window's fields are both 0, which is not how an extended zero is written.
        return self.powers.unless(False, 0, slope)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        x = self._x(site)
        power = self.powers.raised(abs(x), less=1)
        gradient = state[0] * power[0]
        if self.powers.extended:
            gradient = scale(gradient, state[1] + power[1])
        nothing = equal(x, 0) | equal(state[0], 0)
        return self.output.write(select(nothing, 0, select(x < 0, -gradient, gradient)), site)
