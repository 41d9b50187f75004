"""Max and min of 16-bit floats with their winners, in one integer maximum a step.

A word holds the element's key above its index, counted downwards, so that of two equal elements the
earlier is the larger. A GPU compares and selects at half its rate, and choosing between two
(key, index) pairs takes four such instructions.
"""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import half_name, widen
from poolkit._ir.values import I16, I32, Number, Type, Value, all_of, maximum, select
from poolkit._problem.dtypes import BFLOAT16
from poolkit._problem.problem import Problem
from poolkit._stencil.access import Window
from poolkit._stencil.sites import Site

from .extremum import Extremum, Winners

_TAP_ZERO = 0x7FFF
_NOTHING = -0x7FF0_0000  # below minus infinity, with any index

# On the way, taps are numbered from the start of a tile, which has at most this many outputs.
_LONGEST_TILE = 64


def packs(problem: Problem) -> bool:
    """Whether the problem's elements and every index that a tap may have fit in one word."""
    reduction, furthest = problem.reduction, 0
    if not (problem.dtype.is_float and problem.dtype.bits == 16):
        return False
    for axis in [axis.regular for axis in problem.axes]:
        if not axis:
            return False
        tile = _LONGEST_TILE * axis.stride + 2 * axis.span + abs(axis.before)
        furthest = furthest * axis.window + tile
    return not reduction.skip_nan and not reduction.finite and furthest < _TAP_ZERO


@dataclass(frozen=True)
class PackedExtremum(Extremum):
    """An extremum with a `HalfComparator`, whose winners' indices count within their window."""

    @property
    def state(self) -> tuple[Type, ...]:
        return (I32,)

    def identity(self, builder: Builder) -> State:
        return (builder.constant(I32, _NOTHING).wrapping(),)

    def _signed(self, bits: Value) -> Value:
        """The floats, negated for a min, with one pattern for zero and one for NaN."""
        return bits.builder.half_from_zero(self.comparator.largest, half_name(self.dtype), bits)

    def _keys(self, bits: Value) -> Value:
        """Integers that compare as the floats do, made two to an instruction."""
        bits, builder = self._signed(bits), bits.builder
        zero = builder.constant(bits.type, 0)
        negative = builder.half_test("lt", half_name(self.dtype), bits, zero)
        return (bits.bitcast(I32) ^ (negative.bitcast(I32) & 0x7FFF_7FFF)).bitcast(I16)

    def read(self, site: Site) -> State:
        bits = site.load("x")
        if bits.lanes == 1:  # the lower half is a zero, and stays one
            keys = self._keys(widen(bits, BFLOAT16).bitcast(I16))
        else:
            keys = widen(self._keys(bits), BFLOAT16)
        return (keys.bitcast(I32) + _TAP_ZERO,)

    def mask(self, state: State, valid: Value) -> State:
        # Constants wait in the offset, where `offset_index` adds to them.
        (key,) = state
        return (select(valid, key - key.offset, _NOTHING) + key.offset,)

    def offset_index(self, state: State, offset: Number) -> State:
        offset = offset.wrapping().to(I32) if isinstance(offset, Value) else offset
        return ((state[0] - offset).wrapping(),)

    def combine(self, a: State, b: State) -> State:
        return (maximum(a[0], b[0]),)

    merge = combine

    def wins(self, b: State, a: State, ordered: bool) -> Number:
        return b[0] > a[0]

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        (key,) = state
        flipped = (key >> 31) & 0x7FFF_0000  # the magnitude's bits, if the float is negative
        bits = ((key ^ flipped) >> 16).to(I16)
        bits = bits if self.comparator.largest else self._signed(bits)
        found = all_of([w.pooled.none_empty or w.count("real") > 0 for w in site.windows])
        bits = select(found, bits, self.comparator.worst(site.builder))
        return super().finish((bits, _TAP_ZERO - (key & 0xFFFF)), site)

    def _index(self, state: State, windows: list[Window], winners: Winners, counted: bool) -> Value:
        return state[1]  # padding loses even to minus infinity
