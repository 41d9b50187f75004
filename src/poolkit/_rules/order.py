"""Quantiles and the mode: rules that need all the elements of a window at once."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from poolkit._ir.builder import State
from poolkit._ir.convert import arithmetic, float_dtype, narrow, round_even, storage, widen
from poolkit._ir.values import (
    F64,
    I64,
    Number,
    Type,
    Value,
    clamp,
    compare,
    equal,
    is_nan,
    maximum,
    minimum,
    negate,
    select,
)
from poolkit._problem.dtypes import BOOL, DType
from poolkit._stencil.rule import Operand, Output, Rule, source
from poolkit._stencil.sites import Site

from .max_derivatives import add_where, is_tap


class Element(NamedTuple):
    """One tap of a window. It is not `present` if it is padding or is masked."""

    value: Value
    present: Number
    tap: Number = 0


class Elements(Protocol):
    """The elements of one window in each lane, as a schedule offers them to a rule."""

    @property
    def counter(self) -> Type:
        """The type that counts them, with the window's lanes."""

    @property
    def count(self) -> Value:
        """How many are present and not skipped."""

    @property
    def has_nan(self) -> Number:
        """Whether one of those is NaN."""

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        """The elements of two equal or neighbouring ranks, which count from 0."""

    def commonest(self) -> Value:
        """The smallest of the values that occur most often."""

    def tap(self, value: Value, rank: Value, type: Type) -> Value:
        """The tap of the element of a rank, which has that value, or else of the first NaN."""


def tally(count: Value, mask: Number) -> Value:
    """`count`, and one more where `mask` holds."""
    return select(mask, count.wrapping() + 1, count.wrapping())


@dataclass(frozen=True)
class WholeWindow(Rule):
    """A rule with no state: its schedules hand each window's `Elements` to `reduce`.

    masked: an element is left out if "where" is false.
    least, empty: a window with fewer elements has no gradient, and its result has these bits.
    """

    dtype: DType
    skip_nan: bool
    masked: bool
    least: int
    empty: int

    associative = False
    whole_window = True

    @property
    def outputs(self) -> tuple[Output, ...]:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Operand, ...]:
        mask = [source("where", BOOL)] if self.masked else []
        return source("x", self.dtype), *mask, *(output.operand for output in self.outputs)

    @property
    def state(self) -> tuple[Type, ...]:
        return ()

    @property
    def takes_any_order(self) -> bool:
        return True

    @property
    def leaves_out(self) -> bool:
        """Whether a tap that is not padding may yet not count."""
        return self.skip_nan or self.masked

    def type(self, lanes: int) -> Type:
        """The type in which elements are compared. A scalar register has at least 32 bits."""
        if self.dtype.is_float:
            return arithmetic(self.dtype).times(lanes)
        stored = storage(self.dtype)
        return Type(stored.kind, max(stored.bits, 32)) if lanes == 1 else stored.times(lanes)

    @property
    def lowest(self) -> float:
        return -float("inf") if self.dtype.is_float else self.dtype.lowest

    @property
    def highest(self) -> float:
        return float("inf") if self.dtype.is_float else self.dtype.largest

    def element(self, site: Site) -> Element:
        value = widen(site.load("x"), self.dtype)
        value = value.to(self.type(value.lanes))
        return Element(value, site.load("where") > 0 if self.masked else True)

    def keeps(self, element: Element) -> Number:
        """Whether the element is present and not skipped."""
        return element.present & negate(is_nan(element.value)) if self.skip_nan else element.present

    def key(self, value: Value) -> Value:
        """An unsigned integer as wide as an element, which sorts as the values do."""
        type, sign = Type("uint", self.dtype.bits), 1 << self.dtype.bits - 1
        bits = narrow(value, self.dtype).bitcast(type)
        if self.dtype.is_float:
            return select(bits >= sign, bits ^ -1, bits ^ sign)
        return bits ^ sign if self.dtype.kind == "int" else bits

    def value(self, key: Value) -> Value:
        """The inverse of `key`."""
        sign, stored = 1 << self.dtype.bits - 1, storage(self.dtype)
        if self.dtype.is_float:
            return widen(select(key >= sign, key ^ sign, key ^ -1).bitcast(stored), self.dtype)
        bits = key ^ sign if self.dtype.kind == "int" else key
        return bits.to(stored).to(self.type(key.lanes))

    def reduce(self, elements: Elements, site: Site) -> dict[str, Value]:
        """The bits of each output."""
        raise NotImplementedError

    def _is_short(self, elements: Elements) -> Number:
        if not self.least:
            return False
        return self.least > elements.counter.range[1] or elements.count < self.least

    def _unless_void(self, bits: Value, elements: Elements, result: DType) -> Value:
        """`bits`, unless the window is short, empty or holds NaN. An integer has 0 for NaN."""
        builder = bits.builder
        nan = narrow(builder.constant(arithmetic(result), float("nan")), result)
        bits = select(elements.has_nan | equal(elements.count, 0), nan, bits)
        empty = builder.constant(Type("int", result.bits), self.empty).wrapping()
        chosen: Value = select(self._is_short(elements), empty.bitcast(storage(result)), bits)
        return chosen


def _stored(number: Value, dtype: DType, result: DType) -> Value:
    """A number within `dtype`'s range as an element of `result`, which it saturates."""
    if not (number.is_float or result.is_float or result is dtype):
        number = clamp(number, max(result.lowest, dtype.lowest), min(result.largest, dtype.largest))
    return narrow(number, result)


@dataclass(frozen=True)
class Mode(WholeWindow):
    output: Output

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (self.output,)

    def reduce(self, elements: Elements, site: Site) -> dict[str, Value]:
        bits = narrow(elements.commonest(), self.dtype)
        return {self.output.name: self._unless_void(bits, elements, self.dtype)}


class Position(NamedTuple):
    """A quantile lies `weight` of the way from one rank to another, which may be the same."""

    lower: Number
    upper: Number
    weight: Number


def position(q: Number, method: str, count: Number) -> Position:
    """Where NumPy's `method` puts a quantile of `count` elements. Both may be generated values."""
    if isinstance(count, Value):
        exact = (maximum(count.to(I64), 1) - 1).to(F64) * q
        floor, nearest = exact.to(I64), round_even(exact).to(I64)
        fraction = exact - floor.to(F64)
    else:
        exact = (count - 1) * q
        floor, nearest = int(exact), round(exact)
        fraction = exact - floor
    ceiling = select(fraction > 0, floor + 1, floor)
    if method in ("linear", "midpoint"):
        return Position(floor, ceiling, fraction if method == "linear" else 0.5)
    rank = {"lower": floor, "higher": ceiling, "nearest": nearest}[method]
    return Position(rank, rank, 0.0)


@dataclass(frozen=True)
class Ranking(WholeWindow):
    """A rule about the quantile `q`. It is `single` if that never lies between two ranks."""

    q: float
    method: str
    single: bool

    def position(self, elements: Elements) -> Position:
        lower, upper, weight = position(self.q, self.method, elements.count)
        if not isinstance(weight, Value):
            weight = lower.builder.constant(F64, weight)
        lower, upper = lower.to(elements.counter), upper.to(elements.counter)
        return Position(lower, lower if self.single else upper, weight)


@dataclass(frozen=True)
class Quantile(Ranking):
    """The quantile itself, interpolated in the type `real`."""

    output: Output
    real: Type

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (self.output,)

    def reduce(self, elements: Elements, site: Site) -> dict[str, Value]:
        lower, upper, weight = self.position(elements)
        low, high = elements.ranked(lower, upper)
        result = self.output.dtype
        bits = _stored(low, self.dtype, result)
        if high is not low:
            a, b, weight = low.to(self.real), high.to(self.real), weight.to(self.real)
            # Unlike b - a, neither product overflows. NaN, between infinities, passes the clamp.
            between = minimum(b, maximum(a, a * (1.0 - weight) + b * weight))
            rounded = narrow(between, result)
            if not (result.is_float or self.dtype.is_float):  # 64-bit integers lose bits as floats
                rounded = clamp(rounded, bits, _stored(high, self.dtype, result))
            bits = select(equal(low, high), bits, rounded)
        return {self.output.name: self._unless_void(bits, elements, result)}


@dataclass(frozen=True)
class QuantileTaps(Ranking):
    """The taps that a quantile picks, or -1, and unless it is `single` the upper one's weight.

    Equal elements rank in row-major order. A window that gives NaN picks its first NaN.
    """

    taps: DType

    @property
    def takes_any_order(self) -> bool:
        return False

    @property
    def outputs(self) -> tuple[Output, ...]:
        upper = Output("upper", self.taps), Output("weights", float_dtype(arithmetic(self.dtype)))
        return Output("winners", self.taps), *(() if self.single else upper)

    def reduce(self, elements: Elements, site: Site) -> dict[str, Value]:
        lower, upper, weight = self.position(elements)
        low, high = elements.ranked(lower, upper)
        short = self._is_short(elements)
        winners = select(short, -1, self._tap(elements, low, lower))
        if self.single:
            return {"winners": winners}
        between = compare("ne", lower, upper) & negate(elements.has_nan | short)
        return {
            "winners": winners,
            "upper": select(between, self._tap(elements, high, upper), -1),
            "weights": select(between, weight.to(arithmetic(self.dtype)), 0.0),
        }

    def _tap(self, elements: Elements, value: Value, rank: Value) -> Value:
        type = Type("uint", max(self.taps.bits, elements.counter.bits), elements.counter.lanes)
        return elements.tap(value, rank, type).wrapping().to(storage(self.taps))


@dataclass(frozen=True)
class QuantileBackward(Rule):
    """Each input adds up its shares of `dy` over the windows that picked it."""

    result: DType
    taps: DType
    output: Output
    total: Type

    associative = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        picks = source("winners", self.taps), source("upper", self.taps)
        weights = source("weights", float_dtype(arithmetic(self.output.dtype)))
        return source("dy", self.result), *picks, weights, self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,)

    @property
    def numbering(self) -> str | None:
        return "window"

    @property
    def code_size(self) -> int:
        return 2

    def read(self, site: Site) -> State:
        dy = widen(site.load("dy"), self.result).to(self.total)
        weight = site.load("weights").to(self.total)
        type = Type(self.taps.kind, max(self.taps.bits, self.total.bits))
        lower, upper = site.load("winners").to(type), site.load("upper").to(type)
        return dy * (1.0 - weight), lower, dy * weight, upper

    def mask(self, state: State, valid: Value) -> State:
        return state[0], select(valid, state[1], -1), state[2], select(valid, state[3], -1)

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        state = add_where(is_tap(item[1], tap), state, item[0])
        return add_where(is_tap(item[3], tap), state, item[2])

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.output.write(state[0], site)
