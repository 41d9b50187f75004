"""exp, log and division on float32 and float64 lanes, in plain arithmetic: a GPU has no libm."""

import math

from .convert import round_even
from .values import Number, Type, Value, maximum, minimum, select, unify

_LN2 = math.log(2)
# ln 2 in two parts; the first is short enough to be multiplied by any exponent exactly.
_LN2_HIGH = {32: 0.693359375, 64: 0.6931471803691238}
_LN2_LOW = {32: -2.1219444005469057e-4, 64: 1.9082149292705877e-10}


def _format(value: Value) -> tuple[Type, int, int]:
    """The integer type of the same width, the mantissa's bits and the exponent's bias."""
    return (Type("int", 32), 23, 127) if value.type.bits == 32 else (Type("int", 64), 52, 1023)


def multiply_add(a: Value, b: Number, c: Number) -> Value:
    """`a * b + c`, fused where the target can."""
    if not a.builder.target.fma:
        return a * b + c
    a, c = unify(a, c)
    a, b = unify(a, b)
    return a.builder.intrinsic("fma", a, b, c.broadcast(a.lanes))


def polynomial(x: Value, coefficients: list[float]) -> Value:
    """A polynomial by Horner's rule. The coefficients start with the lowest power."""
    total = x.builder.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def _shallow_polynomial(x: Value, coefficients: list[float]) -> Value:
    """The same by Estrin's scheme, whose chain of dependent operations is far shorter."""
    terms = [x.builder.constant(x.type, coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [terms[n : n + 2] for n in range(0, len(terms), 2)]
        terms = [multiply_add(high[0], x, low) if high else low for low, *high in pairs]
        x = x * x
    return terms[0]


def nearest_whole(x: Value) -> Value:
    """`x` rounded to a whole float, for `|x| < 2**(mantissa - 1)`."""
    shifter = 1.5 * 2.0 ** _format(x)[1]
    return x + shifter - shifter


def power_of_two(whole: Value) -> Value:
    """`2**whole` for a whole float in the range of normal exponents."""
    integer, mantissa, bias = _format(whole)
    return ((whole + (2.0**mantissa + bias)).bitcast(integer) << mantissa).bitcast(whole.type)


def scale(x: Value, whole: Value) -> Value:
    """`x * 2**whole` for any whole float, where `x` is within a few powers of two of 1."""
    limit = 2.0 * (_format(x)[2] - 1)
    whole = minimum(maximum(whole, -limit), limit)
    half = nearest_whole(whole * 0.5)
    return x * power_of_two(half) * power_of_two(whole - half)


def _expm1_near_zero(x: Value) -> Value:
    """`e**x - 1` for `|x| <= ln(2) / 2`."""
    degree = 7 if x.type.bits == 32 else 13
    tail = polynomial(x, [1 / math.factorial(n) for n in range(2, degree + 1)])
    return multiply_add(x * x, tail, x)


def _reduce(x: Value) -> tuple[Value, Value]:
    """`(k, e**r - 1)` where `x = k ln 2 + r`. NaN stays in the second."""
    limit = 1.5 * _format(x)[2]
    x = minimum(limit, maximum(-limit, x))
    whole = nearest_whole(x * (1 / _LN2))
    rest = multiply_add(whole, -_LN2_HIGH[x.type.bits], x)
    return whole, _expm1_near_zero(multiply_add(whole, -_LN2_LOW[x.type.bits], rest))


def exp(x: Value) -> Value:
    whole, rest = _reduce(x)
    return scale(rest + 1.0, whole)


def expm1(x: Value) -> Value:
    """`e**x - 1`, with `x` clamped to the range from -40 to 40."""
    whole, rest = _reduce(minimum(40.0, maximum(-40.0, x)))
    power = power_of_two(whole)
    return multiply_add(power, rest, power - 1.0)


def exp2_parts(x: Value) -> tuple[Value, Value]:
    """`(m, k)` with `2**x = m * 2**k`, `k` whole and `m` within a factor of 1.42 of 1."""
    whole = round_even(x)
    return _expm1_near_zero((x - whole) * _LN2) + 1.0, whole


def split(x: Value) -> tuple[Value, Value]:
    """`(m, k)` with `x = m * 2**k` and `m` within a factor of 1.42 of 1, for finite `x > 0`."""
    integer, mantissa, bias = _format(x)
    subnormal = x < 2.0 ** (1 - bias)
    bits = select(subnormal, x * 2.0**mantissa, x).bitcast(integer)
    carry = round((2 - math.sqrt(2)) * 2**mantissa)
    biased = ((bits + carry).to(Type("uint", integer.bits)) >> mantissa).to(integer)
    fraction = (bits - ((biased - bias) << mantissa)).bitcast(x.type)
    whole = (biased | ((bias + mantissa) << mantissa)).bitcast(x.type) - (2.0**mantissa + bias)
    return fraction, select(subnormal, whole - mantissa, whole)


def log2_near_one(m: Value, terms: int | None = None) -> Value:
    """`log2(m)` for `m` as `split` gives it, from so many `terms` or else to its last bits."""
    ratio = (m - 1.0) / (m + 1.0)
    terms = terms or (5 if m.type.bits == 32 else 11)
    return ratio * polynomial(ratio * ratio, [2 / (2 * n + 1) / _LN2 for n in range(terms)])


def rough_power(x: Value, exponent: Number) -> Value:
    """`x**exponent` to 9 digits, where it and `x` are both positive normal float64s."""
    integer, mantissa, bias = _format(x)
    bits = x.bitcast(integer)
    biased = (bits + round((2 - math.sqrt(2)) * 2**mantissa)) >> mantissa
    fraction = (bits - (biased << mantissa) + (bias << mantissa)).bitcast(x.type)
    whole = (biased | ((bias + mantissa) << mantissa)).bitcast(x.type) - (2.0**mantissa + bias)
    logarithm = (whole + log2_near_one(fraction, terms=6)) * exponent
    # Adding the shifter rounds to a whole number, and leaves that in the lowest bits.
    shifter = 1.5 * 2.0**mantissa
    shifted = logarithm + shifter
    series = [_LN2**n / math.factorial(n) for n in range(9)]
    power = _shallow_polynomial(logarithm - (shifted - shifter), series)
    return (power.bitcast(integer) + (shifted.bitcast(integer) << mantissa)).bitcast(x.type)


def is_ordinary(magnitude: Value) -> Number:
    """Whether a magnitude is neither zero, infinite nor NaN."""
    return (magnitude > 0.0) & (magnitude < math.inf)


def inverse(b: Value) -> Value:
    """`1 / b`. A GPU divides by a subroutine, so an ordinary float32 takes a Newton step there."""
    if b.name is None and b.offset:
        return b.builder.constant(b.type, 1 / b.type.rounded(b.offset))
    if not b.builder.target.is_gpu or b.type.bits == 64:
        return 1.0 / b
    guess = b.builder.reciprocal(b)
    return multiply_add(multiply_add(-b, guess, 1.0), guess, guess)


def divide(a: Value, b: Value) -> Value:
    """`a / b`, rounded as it should be, where many `a` share one `b`."""
    if b.name is None and abs(math.frexp(b.offset)[0]) == 0.5:
        return a * inverse(b)
    if not a.builder.target.is_gpu:
        return a / b
    # One correction of the product gives the rounded quotient.
    estimate = a * inverse(b)
    rest = multiply_add(-estimate, b, a)
    return select(abs(estimate) < math.inf, multiply_add(rest, inverse(b), estimate), estimate)
