"""Conversions between an element's bits in memory and the number that it stands for.

16-bit floats travel as integers. Left to itself, LLVM would convert them by calling a runtime
library that neither our loader nor a GPU has.
"""

from poolkit._problem.dtypes import BFLOAT16, FLOAT32, FLOAT64, DType

from .values import (
    F32,
    F64,
    I16,
    I32,
    U16,
    U32,
    Type,
    Value,
    compare,
    is_nan,
    maximum,
    minimum,
    select,
    shuffle,
)


def storage(dtype: DType) -> Type:
    """The type in which elements of `dtype` are loaded and stored."""
    if dtype.is_float and dtype.bits == 16:
        return I16
    return Type("uint" if dtype.kind == "bool" else dtype.kind, dtype.bits)


def arithmetic(dtype: DType) -> Type:
    """The float type in which to compute with elements of `dtype`."""
    return F32 if dtype.bits <= (32 if dtype.is_float else 16) else F64


def float_dtype(type: Type) -> DType:
    return FLOAT32 if type == F32 else FLOAT64


def half_name(dtype: DType) -> str:
    return "bfloat" if dtype is BFLOAT16 else "half"


def half_type(half: str, lanes: int) -> str:
    return half if lanes == 1 else f"<{lanes} x {half}>"


def widen(bits: Value, dtype: DType) -> Value:
    """The element as an integer, a float32 or a float64, exactly."""
    if dtype.kind == "bool":
        return minimum(bits, 1)
    if not dtype.is_float or dtype.bits > 16:
        return bits
    builder = bits.builder
    if dtype is BFLOAT16 and builder.target.is_gpu and bits.lanes > 1:
        words = bits.bitcast(U32)  # a register holds two
        halves = [(words << 16).bitcast(F32), (words & 0xFFFF_0000).bitcast(F32)]
        return shuffle(halves, [n % 2 * words.lanes + n // 2 for n in range(bits.lanes)])
    if dtype is BFLOAT16:
        return (bits.to(U16).to(U32) << 16).bitcast(F32)
    if dtype.name in builder.target.native_halves:
        half, wide = half_type("half", bits.lanes), F32.times(bits.lanes)
        cast = builder.pure(bits.type, f"bitcast {{0.type}} {{0.name}} to {half}", bits)
        return builder.pure(wide, f"fpext {half} {{0.name}} to {wide}", cast)
    word = bits.to(I32)
    magnitude = word & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, 0x7000_0000, 0x3800_0000).to(I32)
    subnormal = (magnitude.to(F32) * 2.0**-24).bitcast(I32)
    return (select(magnitude < 0x400, subnormal, normal) | (word & -(1 << 31))).bitcast(F32)


def narrow(number: Value, dtype: DType) -> Value:
    """`number` as an element, rounded once to the nearest, ties to even.

    A float saturates an integer type, and NaN gives 0. An integer wraps, as in NumPy.
    """
    if not dtype.is_float:
        return _round_into(number, dtype) if number.is_float else number.to(storage(dtype))
    if dtype.bits > 16:
        return number.to(storage(dtype))
    if not number.is_float:
        number = number.to(F32 if number.type.bits <= 16 else F64)
    single = _round_to_odd(number) if number.type.bits == 64 else number
    builder = single.builder
    if dtype.name in builder.target.native_halves:
        half, result = half_type(half_name(dtype), single.lanes), I16.times(single.lanes)
        cast = builder.pure(result, f"fptrunc {{0.type}} {{0.name}} to {half}", single)
        return builder.pure(result, f"bitcast {half} {{0.name}} to {result}", cast)
    word = single.bitcast(I32)
    if dtype is BFLOAT16:
        rounded = select(is_nan(single), 0x7FC0_0000, word + 0x7FFF + ((word >> 16) & 1))
        return (rounded >> 16).to(I16)
    magnitude = word & 0x7FFF_FFFF
    normal = (magnitude + (0xFFF - 0x3800_0000) + ((magnitude >> 13) & 1)) >> 13
    # Adding 0.5 leaves the value in units of 2**-24 in the low bits, already rounded.
    subnormal = (abs(single) + 0.5).bitcast(I32) - 0x3F00_0000
    finite = select(magnitude < 0x3880_0000, subnormal, minimum(normal, 0x7C00))
    return (select(is_nan(single), 0x7E00, finite) | ((word >> 16) & 0x8000)).to(I16)


def _round_to_odd(double: Value) -> Value:
    """A float32 that rounds to 16 bits as `double` itself would."""
    single = double.to(F32)
    back, word = single.to(F64), single.bitcast(I32)
    truncated = select(abs(back) > abs(double), word - 1, word)
    return select(compare("ne", back, double), truncated | 1, word).bitcast(F32)


def round_even(number: Value) -> Value:
    """The nearest whole float. SSE2 has no instruction for it."""
    whole_from = 2.0 ** (23 if number.type.bits == 32 else 52)
    rounded = number.builder.intrinsic("copysign", abs(number) + whole_from - whole_from, number)
    return select(abs(number) < whole_from, rounded, number)


def _round_into(number: Value, dtype: DType) -> Value:
    """A float rounded and saturated to an integer dtype."""
    number = select(is_nan(number), 0.0, number)
    if dtype.bits <= 16:
        # Within this range, adding 1.5 * 2**mantissa leaves the rounded value in the low bits.
        bounded = minimum(maximum(number, dtype.lowest), dtype.largest)
        shifted = bounded + 1.5 * 2.0 ** (23 if number.type.bits == 32 else 52)
        return shifted.bitcast(Type("int", number.type.bits)).to(storage(dtype))
    whole = maximum(round_even(number), dtype.lowest)
    too_large = whole >= dtype.largest + 1
    return select(too_large, dtype.largest, select(too_large, 0.0, whole).to(storage(dtype)))
