"""The derivative and batching rules of jobs, which every framework shares."""

import numpy
import pytest

from poolkit import Pool, _engine
from poolkit._problem.dtypes import FLOAT64, INT64
from poolkit._problem.jobs import Backward
from poolkit._problem.unpool import Unpool, UnpoolBackward

SHAPE = (2, 12, 11)
PIECEWISE_LINEAR = [
    Pool("avg", (3, 2), 2, 1),
    Pool("max", (3, 3), 2, 1, return_indices=True),
    Pool("min", (7, 7), 1, 3),  # crowded, so each axis has its own winners
]


def integers(rng, shape):
    """Multiples of every divisor here, so that each sum is exact."""
    return rng.integers(-9, 10, shape) * 12.0


def assert_adjoint(job, positions, rng):
    u, v = integers(rng, job.inputs[0].shape), integers(rng, job.outputs[0].shape)
    (image,) = _engine.run(job, u, *positions)
    (back,) = _engine.run(job.transposed(), v, *positions)
    assert numpy.vdot(image, v) == pytest.approx(numpy.vdot(u, back), rel=1e-12)
    assert image.any() and job.transposed().transposed() == job


@pytest.mark.parametrize("pool", PIECEWISE_LINEAR, ids=repr)
def test_the_tangent_is_the_pool_near_x_and_its_transpose_is_the_gradient(pool):
    rng = numpy.random.default_rng(0)
    x, job = rng.random(SHAPE), pool._forward(SHAPE, FLOAT64, train=True)
    outputs = _engine.run(job, x)
    residuals = job.residuals(x, outputs)
    numpy.testing.assert_array_equal(_engine.run(job.tangent(), x, *residuals)[0], outputs[0])
    assert job.tangent().transposed() == Backward(job.problem)
    assert_adjoint(job.tangent(), residuals, rng)


def test_unpooling_and_its_gradient_are_transposes():
    rng = numpy.random.default_rng(0)
    job = Unpool((2, 9), (1,), (12,), FLOAT64, INT64)
    assert_adjoint(job.tangent(), [rng.integers(0, 12, (2, 9))], rng)
    with pytest.raises(NotImplementedError, match="no unpooling adds"):
        UnpoolBackward(job, every_source=True).transposed()


@pytest.mark.parametrize("dim", range(4))
def test_a_batched_job_pools_each_member_alone(dim):
    pool, batch = PIECEWISE_LINEAR[1], numpy.random.default_rng(0).random((3, *SHAPE))
    job = pool._forward(SHAPE, FLOAT64).batched(dim, 3)
    outputs = _engine.run(job, numpy.moveaxis(batch, 0, dim))
    for found, wanted in zip(outputs, zip(*map(pool, batch), strict=True), strict=True):
        numpy.testing.assert_array_equal(found, numpy.stack(wanted, dim))


@pytest.mark.parametrize("pool", [Pool("lp", (2, 2)), Pool("avg", (2, 2), nan="skip")], ids=repr)
def test_a_job_that_reads_x_again_has_no_linear_tangent(pool):
    job = pool._forward(SHAPE, FLOAT64)
    for rule in job.tangent, job.transposed, Backward(job.problem).tangent:
        with pytest.raises(NotImplementedError):
            rule()
