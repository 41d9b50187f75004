"""Typed scalars and vectors with Python's operators.

Python numbers mix freely with values, so one piece of index arithmetic serves a size that is a
constant and one that is a kernel argument. Indices carry their bounds: a comparison that the
bounds decide becomes a Python bool, which is how border checks vanish where no border can be.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from .builder import Builder

Number = Any
"""A `Value`, or a Python int, float or bool."""

Bounds = tuple[int, int]


class Type(NamedTuple):
    """An LLVM scalar or vector type, with the signedness that LLVM leaves out."""

    kind: str  # "int", "uint", "float" or "mask"
    bits: int
    lanes: int = 1

    def __str__(self) -> str:
        scalar = f"i{self.bits}" if self.kind != "float" else {32: "float", 64: "double"}[self.bits]
        return scalar if self.lanes == 1 else f"<{self.lanes} x {scalar}>"

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def size(self) -> int:
        return self.bits * self.lanes // 8

    @property
    def range(self) -> Bounds:
        least = -(1 << (self.bits - 1)) if self.kind == "int" else 0
        return least, least + (1 << self.bits) - 1

    def rounded(self, number: float) -> float:
        """The nearest float of this type."""
        return float(struct.unpack("f", struct.pack("f", number))[0]) if self.bits == 32 else number

    def literal(self, number: float) -> str:
        """One lane's constant in LLVM's spelling."""
        if self.kind == "float":
            return "0x" + struct.pack(">d", self.rounded(number)).hex()
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


MASK = Type("mask", 1)
I16, I32, I64 = (Type("int", bits) for bits in (16, 32, 64))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
F32, F64 = Type("float", 32), Type("float", 64)


class Value:
    """An SSA value: the LLVM register `name`, plus the constant `offset`.

    The addition waits for a use, so that constants gather in addresses. A constant has no name and
    is all offset. `bounds` is set on indices only, which never wrap.
    """

    __slots__ = ("bounds", "builder", "depth", "name", "offset", "type")

    def __init__(
        self,
        builder: Builder,
        type: Type,
        name: str | None,
        depth: int = 0,
        offset: Any = 0,
        bounds: Bounds | None = None,
    ) -> None:
        self.builder, self.type, self.name = builder, type, name
        self.depth, self.offset, self.bounds = depth, offset, bounds

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth while its kernel is being built")

    @property
    def lanes(self) -> int:
        return self.type.lanes

    @property
    def is_float(self) -> bool:
        return self.type.kind == "float"

    def materialised(self) -> Value:
        """This value as one LLVM operand, with its offset added."""
        if self.name is None:
            literal = self.type.literal(self.offset)
            text = literal if self.lanes == 1 else f"splat ({self.type.times(1)} {literal})"
            return Value(self.builder, self.type, text)
        if not self.offset:
            return self
        return _binary("add", self._base(), self.builder.constant(self.type, self.offset))

    def _base(self) -> Value:
        bounds = self.bounds and (self.bounds[0] - self.offset, self.bounds[1] - self.offset)
        return Value(self.builder, self.type, self.name, self.depth, 0, bounds)

    def _with(self, offset: Any, bounds: Bounds | None) -> Value:
        if bounds:
            least, most = self.type.range
            bounds = max(bounds[0], least), min(bounds[1], most)
        return Value(self.builder, self.type, self.name, self.depth, offset, bounds)

    def assume(self, least: int, most: Number) -> Value:
        """This value, which the caller knows to lie from `least` to `most`."""
        low, high = self.bounds or self.type.range
        return self._with(self.offset, (max(least, low), min(bounds_of(most)[1], high)))

    def wrapping(self) -> Value:
        """This value as modular arithmetic may use it: with no bounds."""
        return self._with(self.offset, None)

    def __add__(self, other: Number) -> Value:
        a, b = unify(self, other)
        if a.is_float:
            return _binary("fadd", a, b)
        if a.name and b.name:
            total = _binary("add", a._base(), b._base())
        elif b.name:
            total = b
        else:
            total = a
        return total._with(a.offset + b.offset, _corners(operator.add, a, b))

    __radd__ = __add__

    def __sub__(self, other: Number) -> Value:
        a, b = unify(self, other)
        if a.is_float:
            return _binary("fsub", a, b)
        if a.name == b.name:
            return a.builder.constant(a.type, a.offset - b.offset)
        rest = _binary("sub", a._base(), b._base()) if b.name else a
        return rest._with(a.offset - b.offset, _corners(operator.sub, a, b))

    def __rsub__(self, other: Number) -> Value:
        return unify(self, other)[1] - self

    def __neg__(self) -> Value:
        if self.is_float:
            return self.builder.pure(self.type, "fneg {0.type} {0.name}", self)
        return 0 - self

    def __mul__(self, other: Number) -> Value:
        a, b = unify(self, other)
        if b.name:
            a, b = b, a
        if a.is_float:
            return a if b.name is None and b.offset == 1 else _binary("fmul", a, b)
        bounds = _corners(operator.mul, a, b)
        if b.name:
            return _binary("mul", a, b)._with(0, bounds)
        if a.name is None or b.offset == 0:
            return a.builder.constant(a.type, a.offset * b.offset)
        product = a if b.offset == 1 else _binary("mul", a._base(), b)
        return product._with(a.offset * b.offset, bounds)

    __rmul__ = __mul__

    def __truediv__(self, other: Number) -> Value:
        return _binary("fdiv", *unify(self, other))

    def __rtruediv__(self, other: Number) -> Value:
        return unify(self, other)[1] / self

    def __floordiv__(self, other: Number) -> Value:
        """Floor division, for which both sides must be non-negative."""
        a, b = unify(self, other)
        if b.name is None and b.offset == 1:
            return a
        bounds = None
        if a.bounds and b.bounds:
            bounds = max(a.bounds[0], 0) // max(b.bounds[1], 1), a.bounds[1] // max(b.bounds[0], 1)
            if bounds[0] == bounds[1]:
                return a.builder.constant(a.type, bounds[0])
        if b.name in a.builder.reciprocals and not b.offset:
            multiplier, shift = a.builder.reciprocals[b.name]
            product = (a.wrapping().to(U32) << 1).to(U64) * multiplier.to(U64)
            return ((product >> 32).to(U32) >> shift).to(a.type)._with(0, bounds)
        return _binary("udiv", a, b)._with(0, bounds)

    def __rfloordiv__(self, other: Number) -> Value:
        return unify(self, other)[1] // self

    def __mod__(self, other: Number) -> Value:
        a, b = unify(self, other)
        if b.name is None and b.offset == 1:
            return a.builder.constant(a.type, 0)
        rest = a - a // b * b
        return rest.assume(0, b - 1) if a.bounds and b.bounds else rest

    def _bitwise(self, opcode: str, other: Number) -> Value:
        return _binary(opcode, *unify(self, other))

    def __and__(self, other: Number) -> Number:
        if isinstance(other, bool):
            return self if other else False
        return self._bitwise("and", other)

    def __or__(self, other: Number) -> Number:
        if isinstance(other, bool):
            return True if other else self
        return self._bitwise("or", other)

    def __xor__(self, other: Number) -> Value:
        return self._bitwise("xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lshift__(self, other: Number) -> Value:
        return self._bitwise("shl", other)

    def __rshift__(self, other: Number) -> Value:
        return self._bitwise("ashr" if self.type.kind == "int" else "lshr", other)

    def __lt__(self, other: Number) -> Number:
        return compare("lt", self, other)

    def __le__(self, other: Number) -> Number:
        return compare("le", self, other)

    def __gt__(self, other: Number) -> Number:
        return compare("gt", self, other)

    def __ge__(self, other: Number) -> Number:
        return compare("ge", self, other)

    def __abs__(self) -> Value:
        if self.is_float:
            return self.builder.intrinsic("fabs", self)
        return self.builder.intrinsic("smax", self, -self) if self.type.kind == "int" else self

    def to(self, scalar: Type) -> Value:
        """The same number in another type; a float must be in an integer type's range."""
        old, new = self.type, scalar.times(self.lanes)
        if old == new:
            return self
        if self.name is None:
            return self.builder.constant(new, self.offset)
        if "float" in (old.kind, new.kind):
            if old.kind == new.kind and old.lanes > 1 and self.builder.target.is_gpu:
                # LLVM 20 would fold a widened vector into its load, as PTX that does not assemble.
                lanes = range(old.lanes)
                return shuffle([self.lane(n).to(scalar) for n in lanes], list(lanes))
            if old.kind == new.kind:
                return self._cast("fpext" if new.bits > old.bits else "fptrunc", new)
            if self.is_float:
                return self._cast("fptosi" if new.kind == "int" else "fptoui", new)
            return self._cast("sitofp" if old.kind == "int" else "uitofp", new)
        least, most = new.range
        fits = self.bounds and least <= self.bounds[0] and self.bounds[1] <= most
        bounds = self.bounds if fits else None
        if new.bits == old.bits:
            return Value(self.builder, new, self.name, self.depth, self.offset, bounds)
        if new.bits < old.bits:
            return self._base()._cast("trunc", new)._with(self.offset, bounds)
        if old.kind == "int" and self.bounds:
            return self._base()._cast("sext", new)._with(self.offset, bounds)
        return self._cast("sext" if old.kind == "int" else "zext", new)._with(0, bounds)

    def bitcast(self, scalar: Type) -> Value:
        """The same bits, as however many lanes of `scalar` they fill."""
        new = scalar.times(self.type.bits * self.lanes // scalar.bits)
        if str(new) == str(self.type):
            return self.to(scalar)
        return self._cast("bitcast", new)

    def spread(self, scalar: Type) -> Value:
        """A mask as all ones or all zeros in each lane."""
        return self._cast("sext", scalar.times(self.lanes))

    def _cast(self, opcode: str, new: Type) -> Value:
        return self.builder.pure(new, f"{opcode} {{0.type}} {{0.name}} to {new}", self)

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, (self.type, lanes)
        type = self.type.times(lanes)
        if self.name is None:
            return self.builder.constant(type, self.offset)
        first = self.builder.pure(
            type, f"insertelement {type} poison, {{0.type}} {{0.name}}, i32 0", self._base()
        )
        return shuffle([first], [0] * lanes)._with(self.offset, self.bounds)

    def lane(self, index: int) -> Value:
        if self.lanes == 1:
            return self
        template = f"extractelement {{0.type}} {{0.name}}, i32 {index}"
        return self.builder.pure(self.type.times(1), template, self)


def lanes_of(number: Number) -> int:
    return number.lanes if isinstance(number, Value) else 1


def bounds_of(number: Number) -> Bounds:
    if isinstance(number, Value):
        return number.bounds or number.type.range
    return number, number


def _corners(op: Callable[[int, int], int], a: Value, b: Value) -> Bounds | None:
    """The bounds of `op(a, b)`, by interval arithmetic."""
    if not (a.bounds and b.bounds):
        return None
    results = [op(x, y) for x in a.bounds for y in b.bounds]
    return min(results), max(results)


def unify(a: Number, b: Number) -> tuple[Value, Value]:
    """Convert both numbers to one type: the wider, with the more lanes."""
    if not isinstance(a, Value):
        return b.builder.constant(b.type, a), b
    if not isinstance(b, Value):
        return a, a.builder.constant(a.type, b)
    if a.type == b.type:
        return a, b
    assert a.is_float == b.is_float, (a.type, b.type)
    scalar, lanes = (a if a.type.bits >= b.type.bits else b).type, max(a.lanes, b.lanes)
    return a.to(scalar).broadcast(lanes), b.to(scalar).broadcast(lanes)


def _binary(opcode: str, a: Value, b: Value) -> Value:
    return a.builder.pure(a.type, opcode + " {0.type} {0.name}, {1.name}", a, b)


def compare(test: str, a: Number, b: Number, unordered: bool = False) -> Number:
    """Compare by "lt", "le", "gt", "ge", "eq" or "ne". With a NaN the answer is `unordered`."""
    decide = getattr(operator, test)
    if not isinstance(a, Value) and not isinstance(b, Value):
        return decide(a, b)
    a, b = unify(a, b)
    if a.is_float:
        opcode = f"fcmp {'u' if unordered else 'o'}{test}"
    else:
        if a.bounds and b.bounds:
            least, most = a.bounds[0] - b.bounds[1], a.bounds[1] - b.bounds[0]
            possible = {decide(gap, 0) for gap in (least, most, min(max(0, least), most))}
            if len(possible) == 1:
                return possible.pop()
            if a.builder.target.is_gpu and (a.offset or (b.name and b.offset)):
                a, b = _gap_and_constant(a, b)
        sign = "s" if a.type.kind == "int" else "u"
        opcode = f"icmp {test}" if test in ("eq", "ne") else f"icmp {sign}{test}"
    return a.builder.pure(MASK.times(a.lanes), opcode + " {0.type} {0.name}, {1.name}", a, b)


def _gap_and_constant(a: Value, b: Value) -> tuple[Value, Value]:
    """Indices that compare as these do. The first has no offset, so a tile's tests share it."""
    gap = a - b
    least, most = a.type.range
    exact = _corners(operator.sub, a._base(), b._base())
    fits = exact and all(least <= number <= most for number in (*exact, -gap.offset))
    return (gap._base(), a.builder.constant(a.type, -gap.offset)) if fits and a.name else (a, b)


def equal(a: Number, b: Number) -> Number:
    return compare("eq", a, b)


def is_nan(value: Value) -> Number:
    return compare("ne", value, value, unordered=True)


def negate(mask: Number) -> Number:
    return not mask if isinstance(mask, bool) else mask ^ 1


def all_of(masks: list[Number]) -> Number:
    return functools.reduce(operator.and_, masks, True)


def any_lane(mask: Value) -> Number:
    return compare("ne", mask.bitcast(Type("uint", mask.lanes)), 0)


def select(mask: Number, a: Number, b: Number) -> Number:
    if isinstance(mask, bool):
        if isinstance(a, Value) or isinstance(b, Value):
            a, b = unify(a, b)
        return a if mask else b
    if not isinstance(a, Value) and not isinstance(b, Value):
        a = mask.builder.index(a)
    a, b = unify(a, b)
    lanes = max(mask.lanes, a.lanes)
    a, b = a.broadcast(lanes), b.broadcast(lanes)
    if mask.lanes > 1 and a.type.bits == 8 and a.builder.target.is_gpu:
        # LLVM's own splitting of these can end in a failed assertion.
        each = [select(mask.lane(n), a.lane(n), b.lane(n)) for n in range(lanes)]
        return shuffle(each, list(range(lanes)))
    template = "select {0.type} {0.name}, {1.type} {1.name}, {2.type} {2.name}"
    if a.bounds and b.bounds:
        bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
        return a.builder.pure(a.type, template, mask, a, b)._with(0, bounds)
    return a.builder.pure(a.type, template, mask, a, b)


def _extreme(pick: Callable[[int, int], int], a: Number, b: Number) -> Number:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return pick(a, b)
    a, b = unify(a, b)
    if a.is_float:
        return select(a > b if pick is max else a < b, a, b)
    if a.bounds and b.bounds:
        for low, high in ((a, b), (b, a)):
            if bounds_of(low)[1] <= bounds_of(high)[0]:
                return high if pick is max else low
    name = ("s" if a.type.kind == "int" else "u") + pick.__name__
    if a.type.bits == 8 and a.lanes % 4 == 0 and a.builder.target.pair_extremes:
        return a.builder.byte_extreme(name, a, b)
    return a.builder.intrinsic(name, a, b)._with(0, _corners(pick, a, b))


def maximum(a: Number, b: Number) -> Number:
    """The larger number, or `b` if either is NaN."""
    return _extreme(max, a, b)


def minimum(a: Number, b: Number) -> Number:
    """The smaller number, or `b` if either is NaN."""
    return _extreme(min, a, b)


def clamp(value: Number, least: Number, most: Number) -> Number:
    return minimum(maximum(value, least), most)


def ceil_div(a: Number, b: Number) -> Number:
    """`a / b` rounded up, for non-negative `a`."""
    return (a + (b - 1)) // b


def shuffle(vectors: list[Value], picks: list[int]) -> Value:
    """Lanes `picks` of `vectors` laid end to end. The vectors have one type."""
    if len(picks) == 1:
        return vectors[picks[0] // vectors[0].lanes].lane(picks[0] % vectors[0].lanes)
    if len(vectors) == 1 and picks == list(range(vectors[0].lanes)):
        return vectors[0]
    if vectors[0].lanes == 1:
        type = vectors[0].type.times(len(picks))
        built = Value(vectors[0].builder, type, "poison")
        for lane, pick in enumerate(picks):
            template = f"insertelement {type} {{0.name}}, {{1.type}} {{1.name}}, i32 {lane}"
            built = built.builder.pure(type, template, built, vectors[pick])
        return built
    while len(vectors) > 2:
        both = list(range(2 * vectors[0].lanes))
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [shuffle(list(pair), both) for pair in pairs]
    order = ", ".join(f"i32 {pick}" for pick in picks)
    template = f"shufflevector {{0.type}} {{0.name}}, {{1.type}} {{1.name}}, <{len(picks)} x i32> "
    type = vectors[0].type.times(len(picks))
    return vectors[0].builder.pure(type, f"{template}<{order}>", vectors[0], vectors[-1])


def unravel(flat: Value, extents: Sequence[Number]) -> list[Value]:
    """The coordinates of item `flat` of a row-major grid, which must have such an item."""
    coordinates = []
    for extent in reversed(extents[1:]):
        coordinates.append(flat % extent)
        flat = flat // extent
    coordinates.append(flat)
    index = flat.builder.index_type
    pairs = zip(coordinates[::-1], extents, strict=True)
    return [at.assume(0, extent - 1).to(index) for at, extent in pairs]
