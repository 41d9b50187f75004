"""Sums of float64 squares in three ranges, each scaled to stay in range (Blue, 1978)."""

from poolkit._ir.builder import State
from poolkit._ir.values import Value, compare, select

_BOUND = 2.0**400
_EXPONENT = 600
_UP, _DOWN = 2.0**_EXPONENT, 2.0**-_EXPONENT


def squared(magnitude: Value) -> State:
    """The state of one element: its square among the small, the middling or the large ones."""
    small, large = magnitude < 1 / _BOUND, magnitude > _BOUND
    one = magnitude.builder.constant(magnitude.type, 1)
    scaled = magnitude * select(small, _UP, select(large, _DOWN, one))
    square = scaled * scaled
    return select(small, square, 0), select(small | large, 0, square), select(large, square, 0)


def joined(state: State) -> State:
    """The sum of the three ranges as `(m, k)`, which stands for `m * 2**k`."""
    small, middling, large = state
    has_large, has_middling = large > 0, compare("ne", middling, 0, unordered=True)

    def by_range(*choices: Value | float) -> Value:
        chosen: Value = select(has_large, choices[0], select(has_middling, *choices[1:]))
        return chosen

    zero = small.builder.constant(small.type, 0)
    total = by_range(large, middling, small) + by_range(middling, small, 0) * _DOWN * _DOWN
    return total, by_range(2 * _EXPONENT, zero, -2 * _EXPONENT)
