"""Sums and means, and their gradient."""

import math
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import round_even, widen
from poolkit._ir.elementary import divide, inverse
from poolkit._ir.values import (
    F64,
    I16,
    I64,
    U16,
    U64,
    Number,
    Type,
    Value,
    equal,
    is_nan,
    maximum,
    minimum,
    negate,
    select,
)
from poolkit._problem.dtypes import DType
from poolkit._problem.problem import Divisor
from poolkit._stencil.rule import Operand, Output, Rule, pointwise, source
from poolkit._stencil.sites import Site

from .elementwise import Elementwise
from .narrow import narrow

_LOW_LIMB = 0xFFFF_FFFF


def count(site: Site, divisor: Divisor, type: Type) -> Value:
    """What the window at `site` is divided by, as `type`."""
    if not isinstance(divisor, str):
        return site.builder.index(divisor).to(type)
    return site.builder.index(math.prod(w.count(divisor) for w in site.windows)).to(type)


def share(site: Site, divisor: Divisor, type: Type) -> Value:
    """About 1 / `count`, as a product of factors that neighbouring windows mostly share."""
    if not isinstance(divisor, str):
        return inverse(count(site, divisor, type))
    # The factors must not depend on which sizes are compiled in, or the last bit would.
    fixed = math.prod(w.count(divisor) for w in site.windows if w.counts_alike(divisor))
    varying = [w.count(divisor) for w in site.windows if not w.counts_alike(divisor)]
    first, *rest = (inverse(site.builder.index(n).to(type)) for n in (fixed, *varying))
    return math.prod(rest, start=first)


def _kept_divisor(site: Site, divisor: Divisor, kept: Value) -> Value:
    """What a window is divided by, of whose real taps so many were `kept`."""
    if divisor == "real":
        return kept
    whole, real = count(site, divisor, kept.type.times(1)), count(site, "real", kept.type.times(1))
    whole = whole - (real - kept) if isinstance(divisor, str) else whole
    return select(equal(kept, 0) & (real > 0), math.nan, whole)


@dataclass(frozen=True)
class Sum(Rule):
    """A sum in `total`, or with a `divisor` a mean, divided once in `quotient`.

    A mean that skips NaN also counts what it kept; with `writes_divisor` it stores what it would
    divide by.
    """

    dtype: DType
    total: Type
    output: Output
    divisor: Divisor | None = None
    quotient: Type = F64
    skip_nan: bool = False
    truncate: bool = False
    writes_divisor: bool = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("x", self.dtype), self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        counts = self.skip_nan and self.divisor is not None
        return (self.total, self.total) if counts else (self.total,)

    @property
    def needs_windows(self) -> bool:
        return isinstance(self.divisor, str) or len(self.state) > 1

    @property
    def linear_fields(self) -> tuple[int, ...]:
        return tuple(range(len(self.state)))

    def read(self, site: Site) -> State:
        number = widen(site.load("x"), self.dtype).to(self.total)
        if not self.skip_nan:
            return (number,)
        missing, one = is_nan(number), site.builder.constant(self.total, 1)
        return (select(missing, 0, number), select(missing, 0, one))[: len(self.state)]

    def narrowed(self, sources: int) -> Rule:
        return narrow(self, self.dtype, sources) if len(self.state) == 1 else self

    def _whole_mean(self, total: Value, divisor: Value) -> Value | None:
        """An integer mean in integer arithmetic, if that keeps its lanes narrow."""
        plain = self.output == Output(self.output.name, self.dtype) and not self.truncate
        constant = isinstance(self.divisor, str) and divisor.name is None and divisor.offset > 1
        if not (plain and constant and self.state == (self.total,) and self.total.kind == "int"):
            return None
        count = int(divisor.offset)
        if count.bit_count() == 1:
            shift = count.bit_length() - 1
            odd = (total >> shift) & 1  # a tie rounds up only from an odd quotient
            return (total + (count // 2 - 1) + odd) >> shift
        if self.total != I16 or total.builder.target.is_gpu:
            return None
        lowest = int(self.dtype.lowest)
        raised = (total.wrapping().to(U16) + (count // 2 - count * lowest)).materialised()
        mean = raised // count
        if count % 2 == 0:
            mean = select(equal(mean * count, raised), mean & -2, mean)
        return mean + lowest

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        if self.divisor is None:
            return self.output.write(state[0], site)
        result, kept = self.output.dtype, state[1] if self.skip_nan else site.kept
        if result.is_float and result.bits == 16 and kept is None:  # hides the last bits
            total = state[0].to(self.quotient)
            return self.output.write(total * share(site, self.divisor, self.quotient), site)
        divisor = count(site, self.divisor, self.quotient)
        if kept is None and (whole := self._whole_mean(state[0], divisor)) is not None:
            return self.output.write(whole, site)
        if kept is not None:
            divisor = _kept_divisor(site, self.divisor, kept.to(self.quotient))
        if self.writes_divisor:
            return self.output.write(divisor, site)
        mean = divide(state[0].to(self.quotient), divisor)
        return self.output.write(_towards_zero(mean) if self.truncate else mean, site)


def _towards_zero(number: Value) -> Value:
    whole = round_even(abs(number))
    return number.builder.intrinsic(
        "copysign", select(whole > abs(number), whole - 1, whole), number
    )


@dataclass(frozen=True)
class LongSum(Sum):
    """A sum of integers that a float64 may not hold exactly, as two sums of 32-bit halves.

    If `exact`, the divisor is a whole number below 2**31 and the mean is a 64-bit integer.
    """

    exact: bool = False

    @property
    def state(self) -> tuple[Type, ...]:
        return I64, I64

    def read(self, site: Site) -> State:
        bits = site.load("x")
        number = bits.to(Type(bits.type.kind, 64))
        return (number >> 32).to(I64), (number & _LOW_LIMB).to(I64)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        high, low = state[0] + (state[1] >> 32), state[1] & _LOW_LIMB
        if not self.exact or self.divisor is None:
            return super().finish((high.to(F64) * 2.0**32 + low.to(F64),), site)
        negative, signed = high < 0, count(site, self.divisor, I64).wrapping()
        if site.kept is not None and isinstance(self.divisor, str):
            signed = signed - count(site, "real", I64).wrapping() + site.kept.to(I64)
        high = select(negative, (-low >> 32) - high, high)
        low, divisor = select(negative, -low & _LOW_LIMB, low), maximum(abs(signed), 1)
        rest = ((high % divisor) << 32) | low
        mean: Number = ((high // divisor) << 32) + rest // divisor
        if not self.truncate:
            mean = select(rest % divisor * 2 + (mean & 1) > divisor, mean + 1, mean)
        flipped = (negative & (signed > 0)) | (negate(negative) & (signed < 0))
        dtype = self.output.dtype
        limit = select(flipped, site.builder.constant(U64, -dtype.lowest), dtype.largest)
        past_64_bits = (high // divisor > _LOW_LIMB) | ((high // divisor > 0) & equal(mean, 0))
        mean = select(past_64_bits, limit, minimum(mean.wrapping().to(U64), limit))
        return self.output.write(select(flipped, -mean, mean), site)


@dataclass(frozen=True)
class Divisors(Rule):
    """What each window is divided by, inside a `Counted` wrapper, which does all the counting.

    It has the source "x", of type `skipped`, only so that the wrapper can look for NaN there.
    """

    total: Type
    divisor: Divisor
    skipped: DType | None

    @property
    def operands(self) -> tuple[Operand, ...]:
        x = [source("x", self.skipped)] if self.skipped else []
        return *x, Operand("divisors", self.total, "result")

    @property
    def state(self) -> tuple[Type, ...]:
        return ()

    def read(self, site: Site) -> State:
        return ()

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        if site.kept is None:
            return {"divisors": count(site, self.divisor, self.total)}
        return {"divisors": _kept_divisor(site, self.divisor, site.kept.to(self.total))}


@dataclass(frozen=True)
class Shares(Elementwise):
    """`dy / divisors`. A short window's divisor is 0, and so is its share, whatever its dy."""

    dy: DType
    total: Type

    @property
    def operands(self) -> tuple[Operand, ...]:
        divisors = Operand("divisors", self.total, "pointwise")
        return pointwise("dy", self.dy), divisors, Operand("shares", self.total, "result")

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        dy, divisor = widen(site.load("dy"), self.dy).to(self.total), site.load("divisors")
        return {"shares": select(equal(divisor, 0), 0, dy / divisor)}


@dataclass(frozen=True)
class SumGradient(Rule):
    """Each input adds up `dy` over its windows, each divided as its mean was.

    Where NaN was skipped, a mean's divisors come as an operand of type `divisors`.
    """

    dy: DType
    total: Type
    output: Output
    divisor: Divisor | None = None
    skip_nan: bool = False
    divisors: DType | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        divisors = [source("divisors", self.divisors)] if self.divisors else []
        x = [pointwise("x", self.output.dtype)] if self.skip_nan else []
        return source("dy", self.dy), *divisors, *x, self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,)

    @property
    def needs_windows(self) -> bool:
        return isinstance(self.divisor, str)

    @property
    def linear_fields(self) -> tuple[int, ...]:
        return (0,)

    def read(self, site: Site) -> State:
        dy = widen(site.load("dy"), self.dy).to(self.total)
        if self.divisors:
            return (dy / site.load("divisors").to(self.total),)
        if self.divisor is None:
            return (dy,)
        return (dy * share(site, self.divisor, self.total),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        (total,) = state
        if self.skip_nan:
            total = select(is_nan(widen(site.load("x"), self.output.dtype)), 0, total)
        return self.output.write(total, site)
