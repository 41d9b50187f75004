"""What the tests of the public functions share."""

import numpy
from support import cases
from support.checks import assert_same

from poolkit import _reference
from poolkit._plan import Plan
from poolkit._problem.dtypes import as_dtype


def sample(shape, dtype="float32", seed=0, special=False):
    return cases.values(seed, shape, as_dtype(dtype, "dtype"), special)


def problem_of(pool, x):
    return pool._problem(x.shape, as_dtype(x.dtype, "dtype"))


def check_pool(pool, x):
    """The layer's result, indices and gradient on `x` are the reference's."""
    problem = problem_of(pool, x)
    trains = problem.dtype.is_float and problem.result.is_float
    y, backward = pool.vjp(x) if trains else (pool(x), None)
    if pool.return_indices:
        y, indices = y
        assert_same(indices, _reference.indices(problem, x))
    assert_same(y, _reference.forward(problem, x), exact=pool.kind in ("max", "min"))
    if trains:
        dy = sample(y.shape, y.dtype, seed=1)
        assert_same(backward(dy), _reference.backward(problem, x, dy))


def run_on(device, job, *inputs):
    """A job's outputs on a device that works on the host's memory."""
    outputs = [numpy.full(spec.shape, 99, spec.dtype.numpy) for spec in job.outputs]
    arrays = [*inputs, *outputs]
    addresses = [array.ctypes.data for array in arrays]
    align = numpy.gcd.reduce([16, *addresses]).item()
    plan = Plan(job, [array.strides for array in arrays], device, align)
    scratch = numpy.empty(plan.scratch, "uint8")
    plan.run(addresses, scratch.ctypes.data)
    return outputs


def equal(actual, expected):
    """Also in shape and dtype."""
    numpy.testing.assert_array_equal(actual, expected, strict=True)
