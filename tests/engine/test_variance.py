"""The variance's accuracy, in each way that a device adds it up."""

import math

import numpy
import pytest
from engine.test_masks import check
from engine.test_schedules import DEVICES, device_and_bench
from support import cases

from poolkit import Pool, _reference
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.jobs import Backward, Forward

FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def bench_for(device, pool, x, order=FIRST):
    device, bench = device_and_bench(device)
    problem = pool._problem(x.shape, as_dtype(x.dtype, "x"))
    return bench(cases.Case(0, problem, order, "dense"), device)


def check_each_result(bench, x):
    problem = bench.case.problem
    (y,) = bench.run(Forward(problem), x)
    numpy.testing.assert_allclose(y, _reference.forward(problem, x), rtol=1e-5)
    return y


def hostile_planes():
    """Noise on an offset: plain, with spikes, with runs of them, with a flat part, and with NaN."""
    rng = numpy.random.default_rng(0)
    x = 101325 + 5 * rng.standard_normal((1, 8, 44, 52))
    for plane, length in enumerate([1, 2, 3, 4, 6], 1):
        for row, column in numpy.ndindex(5, 4):
            start = 13 * column + row
            x[0, plane, 9 * row, start : start + length] += 1e7 * (1 + rng.random())
    x[0, 6, :30, :30] = 101325.1
    x[0, 7, 9::20, 7::19] = [math.nan, math.inf, -math.inf]
    return x.astype("float32")


@pytest.mark.parametrize(
    ("kind", "side", "order"), [("var", 7, FIRST), ("var", 13, LAST), ("std", 5, FIRST)]
)
@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_tiles_pivot_costs_no_accuracy(device, kind, side, order):
    x = hostile_planes()
    bench = bench_for(device, Pool(kind, (side, side), 1, side // 2), x, order)
    assert bench.steps()[0].kernel.stencil.rule.pivot_taps
    assert not check_each_result(bench, x)[0, 6, :20, :20].any()
    # A spike in another window would swamp the gradient of the few that have a dy.
    dy, problem = numpy.zeros_like(x), bench.case.problem
    dy[..., ::15, ::15] = 1
    (dx,), expected = bench.run(Backward(problem), dy, x), _reference.backward(problem, x, dy)
    near = Pool("max", (2 * side, 2 * side), 1, "same", nan="skip")(abs(expected))
    assert (numpy.isnan(dx) == numpy.isnan(expected)).all()
    assert not (abs(dx - expected) > 1e-5 * near).any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_deviation_has_the_whole_range_of_float32(device):
    sizes = numpy.array([1e-37, 1e-30, 1, 1e30, 3e38]).reshape(1, 5, 1, 1)
    x = (numpy.random.default_rng(1).uniform(-1, 1, (1, 5, 6, 9)) * sizes).astype("float32")
    check_each_result(bench_for(device, Pool("std", (3, 3), 1, 1), x), x)


@pytest.mark.parametrize(
    ("dtype", "side", "cval"), [("uint8", 15, 255), ("uint8", 17, None), ("int16", 5, -32768)]
)
@pytest.mark.parametrize("device", DEVICES)
def test_small_integers_are_summed_exactly(device, dtype, side, cval):
    limits, rng = numpy.iinfo(dtype), numpy.random.default_rng(2)
    x = numpy.full((1, 2, 40, 40), limits.max, dtype)
    x[0, 1] = cval or 0
    x[rng.random(x.shape) < 0.004] ^= 1
    border = {"border": "constant", "cval": cval} if cval else {}
    bench = bench_for(device, Pool("var", (side, side), 1, side // 2, **border), x)
    assert "exact" in bench.steps()[-1].rule_name
    assert 0 < numpy.count_nonzero(check_each_result(bench, x)) < x.size


@pytest.mark.parametrize(
    "pool",
    [
        Pool("var", (3, 4), 1, "causal", ddof=1),
        Pool("var", (3, 2), 1, (2, 0), dilation=2),
        Pool("var", (9, 3), 1),  # one window spans an axis
    ],
    ids=repr,
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_takes_its_pivots_from_x(device, pool):
    bench = bench_for(device, pool, numpy.zeros((2, 3, 9, 21), "float32"))
    operands = [operand for step in bench.steps() for operand in step.kernel.stencil.operands]
    written = {operand.name for operand in operands if operand.is_written}
    assert "offsets" in written and "pivots" not in written
    assert check(type(bench), bench.case, bench.device)
