"""`Pool.vjp` against finite differences, and what its `backward` takes."""

import math

import numpy
import pytest
from api.common import equal

from poolkit import Pool

LAYERS = [
    Pool("max", (3, 3), 2, 1),
    Pool("max", (7, 7), 1, 3),
    Pool("min", (2, 3), 1, dilation=2, nan="skip"),
    Pool("max", output_size=(3, 4)),
    Pool("avg", (3, 3), 2, 1, ceil_mode=True),
    Pool("avg", (3, 2), 1, "same", count_include_pad=True),
    Pool("avg", (3, 3), 1, 1, nan="skip"),
    Pool("avg", (2, 2), 3, divisor=3),
    Pool("avg", output_size=(5, 11)),
    Pool("sum", (15,), 1, 7),
    Pool("lp", (3, 3), 2, p=1),
    Pool("lp", (2, 2), 1, nan="skip"),
    Pool("lp", (2, 3), p=0.7),
    Pool("lp", output_size=(1, 1), p=3.5),
    Pool("lp", (3, 3), 2, p=math.inf),
]


@pytest.mark.parametrize("pool", LAYERS, ids=repr)
def test_the_gradient_is_the_finite_difference(pool):
    rng, shape, step = numpy.random.default_rng(0), (8, 9), 1e-6
    # Magnitudes that are well apart, and away from 0, keep every step off the kinks.
    x = (1 + rng.permutation(72).reshape(shape)) / 20 * rng.choice([-1, 1], shape)
    if pool.nan == "skip":
        x[::3, ::4] = math.nan
    y, backward = pool.vjp(x[None])
    dy, nudges = rng.normal(size=y.shape), step * numpy.eye(72).reshape(72, *shape)
    slopes = ((pool(x + nudges) - pool(x - nudges)) * dy).sum((1, 2)) / (2 * step)
    numpy.testing.assert_allclose(backward(dy).ravel(), slopes, rtol=1e-6, atol=1e-7)


def test_backward_of_a_max_runs_again_and_needs_neither_x_nor_y():
    x = numpy.array([2.0, 2.0, 1.0, 3.0])
    (y, indices), backward = Pool("max", 2, return_indices=True).vjp(x)
    x[:], y[:], indices[:] = 0, 0, 0
    for scale in (1.0, 5.0):
        equal(backward([scale, 2 * scale]), [scale, 0, 0, 2 * scale])


def test_an_infinite_dy_reaches_only_the_winner():
    _, backward = Pool("max", 2, 1).vjp(numpy.array([1.0, 2.0, 3.0]))
    equal(backward([math.inf, math.nan]), [0, math.inf, math.nan])


@pytest.mark.parametrize(
    ("dy", "error", "message"),
    [
        (numpy.ones(3), ValueError, r"dy has shape \(3,\), but must have shape \(2,\)"),
        (numpy.ones(2, "float32"), TypeError, "dy has dtype float32, but must have dtype float64"),
    ],
)
def test_a_wrong_dy_is_named(dy, error, message):
    _, backward = Pool("max", 2).vjp(numpy.ones(4))
    with pytest.raises(error, match=message):
        backward(dy)


def test_integers_have_no_gradient():
    with pytest.raises(TypeError, match="only floats have gradients"):
        Pool("avg", 2).vjp(numpy.ones(4, "uint8"))
