"""How many windows each rounding gives an axis."""

import itertools

import numpy

import poolkit
from poolkit._problem.axis import padded_windows


def test_ceil_mode_keeps_the_windows_of_a_long_end_padding():
    y = poolkit.max_pool(numpy.arange(6.0), 2, 1, ((0, 5),), ceil_mode=True)
    assert y.tolist() == [1, 2, 3, 4, 5, 5, *[-numpy.inf] * 4]


def test_ceil_mode_adds_only_a_window_that_overhangs_and_starts_before_the_end():
    small = range(1, 5)
    for steps in itertools.product(range(1, 8), small, small, (1, 2), range(4), range(9)):
        size, _, stride, _, before, after = steps
        floor = padded_windows(*steps)
        next_start = floor.out * stride - before
        has_leftover = next_start - stride + floor.span < size + after
        added = has_leftover and next_start < size
        assert padded_windows(*steps, "ceil_drop").out == floor.out + added, steps
