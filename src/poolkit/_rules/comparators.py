"""How max and min compare elements: as keys that the target processor is quick on.

For every comparator a propagating NaN beats all else, a skipped one loses to all else, and where
ties matter the two zeros are equal.
"""

import math
from dataclasses import dataclass

from poolkit._ir.builder import Builder
from poolkit._ir.convert import half_name, narrow, storage, widen
from poolkit._ir.target import Target
from poolkit._ir.values import (
    F32,
    Number,
    Type,
    Value,
    compare,
    equal,
    is_nan,
    maximum,
    minimum,
    select,
    unify,
)
from poolkit._problem.dtypes import DType


@dataclass(frozen=True)
class Comparator:
    """The comparator of integers, and the base of the others. A max looks for the `largest`."""

    dtype: DType
    largest: bool
    skip_nan: bool

    @property
    def type(self) -> Type:
        return storage(self.dtype)

    def key(self, bits: Value) -> Value:
        """An element as it is compared."""
        return minimum(bits, 1) if self.dtype.kind == "bool" else bits

    def bits(self, key: Value) -> Value:
        """The element that has this key."""
        return key

    def element(self, builder: Builder, number: float) -> Value:
        """The key of a number that the dtype holds exactly."""
        return self.key(builder.constant(self.type, self._pattern(number)))

    def _pattern(self, number: float) -> float:
        return number

    @property
    def empty(self) -> float:
        """The result of a window with no element."""
        if self.dtype.is_float:
            return -math.inf if self.largest else math.inf
        return self.dtype.lowest if self.largest else self.dtype.largest

    def worst(self, builder: Builder) -> Value:
        """The key that beats none."""
        return self.element(builder, math.nan if self.skip_nan else self.empty)

    def is_worst(self, key: Value) -> Number:
        return equal(key, self.worst(key.builder))

    def best(self, a: Value, b: Value) -> Value:
        return maximum(a, b) if self.largest else minimum(a, b)

    def beats(self, b: Value, a: Value) -> Number:
        """Whether key `b` is strictly better than `a`."""
        return b > a if self.largest else b < a

    def best_pair(self, a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        """The better of two (key, index) pairs, and on a tie the first."""
        return self.best(a[0], b[0]), select(self.beats(b[0], a[0]), b[1], a[1])


@dataclass(frozen=True)
class FloatComparator(Comparator):
    """Floats that are their own keys."""

    def is_worst(self, key: Value) -> Number:
        return is_nan(key) if self.skip_nan else super().is_worst(key)

    def best(self, a: Value, b: Value) -> Value:
        a, b = unify(a, b)
        target = a.builder.target
        if target.is_gpu and self.skip_nan:
            return a.builder.intrinsic("maxnum" if self.largest else "minnum", a, b)
        if self.skip_nan:
            return select(is_nan(b), a, super().best(a, b))
        if target.nan_extremes and not (target.is_gpu and a.type.bits == 64):
            return a.builder.intrinsic("maximum" if self.largest else "minimum", a, b)
        if target.is_gpu or a.lanes == 1:
            return select(is_nan(a), a, super().best(a, b))
        if target.predicates:  # the max itself then leaves a NaN in `a` alone
            return select(equal(a, a), super().best(a, b), a)
        # x86's max gives b when either is NaN, and all ones is a NaN: cheaper than a blend.
        word = Type("int", a.type.bits)
        return (super().best(a, b).bitcast(word) | is_nan(a).spread(word)).bitcast(a.type)

    def beats(self, b: Value, a: Value) -> Number:
        ahead = compare("gt" if self.largest else "lt", b, a, unordered=True)
        decider = b if self.skip_nan else a
        return ahead & equal(decider, decider)

    def best_pair(self, a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        wins = self.beats(b[0], a[0])
        return select(wins, b[0], a[0]), select(wins, b[1], a[1])


@dataclass(frozen=True)
class MaskedComparator(FloatComparator):
    """Floats whose best key is one masked max, which need not wait for the choice of an index.

    Of two zeros that tie, the key may then have the other's sign.
    """

    def best_pair(self, a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        return Comparator.best_pair(self, a, b)


@dataclass(frozen=True)
class WidenedComparator(FloatComparator):
    """16-bit floats as float32: on a GPU, single halves cost more than their conversion."""

    @property
    def type(self) -> Type:
        return F32

    def key(self, bits: Value) -> Value:
        return widen(bits, self.dtype)

    def bits(self, key: Value) -> Value:
        return narrow(key, self.dtype)

    def element(self, builder: Builder, number: float) -> Value:
        return builder.constant(F32, number)


@dataclass(frozen=True)
class _FloatBits(Comparator):
    """Floats held as signed integers of the same width."""

    @property
    def type(self) -> Type:
        return Type("int", self.dtype.bits)

    @property
    def _top(self) -> int:
        return self.type.range[1]

    @property
    def _infinity(self) -> int:
        return (self._top >> self.dtype.mantissa) << self.dtype.mantissa

    def _pattern(self, number: float) -> float:
        if math.isnan(number):
            return self._top
        # The only finite numbers that are asked for are the largest and the lowest.
        magnitude = self._infinity - 1 if math.isfinite(number) else self._infinity
        return magnitude - (self._top + 1) if number < 0 else magnitude


@dataclass(frozen=True)
class HalfComparator(_FloatBits):
    """16-bit floats on a GPU that compares them two to an instruction."""

    def _test(self, test: str, a: Value, b: Value) -> Value:
        return a.builder.half_test(test, half_name(self.dtype), *unify(a, b))

    def _wins(self, b: Value, a: Value) -> Value:
        decider = b if self.skip_nan else a
        ahead = self._test("gtu" if self.largest else "ltu", b, a)
        return ahead & self._test("eq", decider, decider)

    def is_worst(self, key: Value) -> Number:
        return (key & self._top) > self._infinity if self.skip_nan else super().is_worst(key)

    def best(self, a: Value, b: Value) -> Value:
        name = ("max" if self.largest else "min") + ("num" if self.skip_nan else "imum")
        return a.builder.half_extreme(name, half_name(self.dtype), *unify(a, b))

    def beats(self, b: Value, a: Value) -> Number:
        return compare("ne", self._wins(b, a), 0)

    def best_pair(self, a: tuple[Value, Value], b: tuple[Value, Value]) -> tuple[Value, Value]:
        if a[1].type.bits != 16:
            return super().best_pair(a, b)
        wins = self._wins(b[0], a[0]).to(a[1].type)
        return self.best(a[0], b[0]), a[1] ^ ((a[1] ^ b[1]) & wins)


@dataclass(frozen=True)
class RotatedComparator(_FloatBits):
    """Keys in the floats' total order, rotated so that NaNs of both signs lie at one end."""

    @property
    def _rotation(self) -> int:
        nans = self._top - self._infinity
        return -nans if self.largest != self.skip_nan else nans

    def _flip(self, word: Value) -> Value:
        """The word with its magnitude's bits inverted if it is negative."""
        sign = word >> (self.dtype.bits - 1)
        return word ^ (sign & self._top)

    def key(self, bits: Value) -> Value:
        return (self._flip(bits.bitcast(self.type)) + self._rotation).wrapping()

    def bits(self, key: Value) -> Value:
        return self._flip(key - self._rotation).bitcast(storage(self.dtype))

    def worst(self, builder: Builder) -> Value:
        if self.skip_nan:
            lowest, highest = self.type.range
            return builder.constant(self.type, lowest if self.largest else highest)
        return super().worst(builder)


@dataclass(frozen=True)
class SignedComparator(_FloatBits):
    """Keys that are the magnitude with the sign, so that zeros tie, and one key for every NaN."""

    def key(self, bits: Value) -> Value:
        word = bits.bitcast(self.type)
        magnitude, sign = word & self._top, word >> (self.dtype.bits - 1)
        nan = self._top if self.largest != self.skip_nan else -self._top
        return select(magnitude > self._infinity, nan, (magnitude ^ sign) - sign)

    def bits(self, key: Value) -> Value:
        sign_bit = -self._top - 1
        return (abs(key) | (key & sign_bit)).bitcast(storage(self.dtype))


def comparator_for(
    dtype: DType,
    largest: bool,
    skip_nan: bool,
    target: Target,
    ties: bool,
    paired: bool,
    indexed: bool = False,
) -> Comparator:
    """The quickest comparator on `target`.

    `ties` says that equal elements need equal keys, and `paired` that a GPU thread will have
    several lanes. The results that are `indexed` for the caller keep the bits of their elements.
    """
    if not dtype.is_float:
        return Comparator(dtype, largest, False)
    if dtype.bits > 16:
        masks = target.predicates and ties and not (skip_nan or indexed)
        return (MaskedComparator if masks else FloatComparator)(dtype, largest, skip_nan)
    if target.half_extremes and (paired or not ties):
        return HalfComparator(dtype, largest, skip_nan)
    if target.is_gpu:
        return WidenedComparator(dtype, largest, skip_nan)
    return (SignedComparator if ties else RotatedComparator)(dtype, largest, skip_nan)
