"""Unpooling and its two gradients."""

import math
import random

import numpy
import pytest
from api.common import equal, run_on, sample
from engine.test_plans import plan_of
from support.emulator import emulator

import poolkit
from poolkit import max_pool, max_unpool, max_unpool_vjp
from poolkit._cpu.device import host
from poolkit._gpu.schedules import planes
from poolkit._problem.dtypes import DTYPES, INT32, INT64
from poolkit._problem.unpool import Unpool, UnpoolBackward


def by_loops(job, y, indices, dx):
    """x, the true dy and PyTorch's, one element at a time."""
    x = numpy.zeros(job.out_shape, y.dtype)
    last, every, owners = numpy.zeros_like(y), numpy.zeros_like(y), {}
    for source in numpy.ndindex(job.shape):
        if 0 <= indices[source] < math.prod(job.sizes):
            at = dict(zip(job.dims, numpy.unravel_index(indices[source], job.sizes), strict=True))
            place = tuple(at.get(dim, position) for dim, position in enumerate(source))
            x[place], every[source], owners[place] = y[source], dx[place], source
    for source in owners.values():
        last[source] = every[source]
    return x, last, every


def shuffled(rng, array):
    """The same values in a random memory order, with one axis running backwards."""
    order, flipped = rng.sample(range(array.ndim), array.ndim), rng.randrange(array.ndim)
    stored = numpy.flip(array, flipped).transpose(order).copy()
    return numpy.flip(stored.transpose(numpy.argsort(order)), flipped)


# The limits under which a GPU's block takes whole planes, a few places of each, or none.
BLOCKS = {
    "planes": {},
    "ranges": {"_USUAL_OWNERS": 9, "_MOST_OWNERS": 9, "_INDICES_A_PLACE": 10**6},
    "none": {"_INDICES_A_PLACE": 0},
}


@pytest.mark.parametrize(
    ("device", "blocks"), [(host, "planes"), *[(emulator, blocks) for blocks in BLOCKS]]
)
@pytest.mark.parametrize("seed", range(len(DTYPES)))
def test_random_problems_with_repeated_and_wild_indices(monkeypatch, device, blocks, seed):
    for name, limit in BLOCKS[blocks].items():
        monkeypatch.setattr(planes, name, limit)
    rng, dtype = random.Random(seed), list(DTYPES.values())[seed]
    shape = tuple(rng.choice([1, 2, 3, 5, 9]) for _ in range(1 + seed % 4))
    dims = tuple(sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape)))))
    sizes = tuple(rng.choice([1, 2, 4, 7]) for _ in dims)
    job = Unpool(shape, dims, sizes, dtype, rng.choice([INT32, INT64]))
    limits, places = numpy.iinfo(job.index_dtype.numpy), math.prod(sizes)
    choices = [*range(-2, places + 2), limits.min, limits.max, limits.max // 2 + 1]
    indices = numpy.random.default_rng(seed).choice(choices, shape).astype(limits.dtype)
    y, dx = (sample(each, dtype.name, seed) for each in (shape, job.out_shape))
    x, last, every = by_loops(job, y, indices, dx)
    if seed % 3:
        y, indices, dx = (shuffled(rng, array) for array in (y, indices, dx))
    equal(run_on(device(), job, y, indices)[0], x)
    equal(run_on(device(), UnpoolBackward(job), dx, indices)[0], last)
    equal(run_on(device(), UnpoolBackward(job, every_source=True), dx, indices)[0], every)


@pytest.mark.parametrize("channels", [24, 256])
def test_channels_last_in_slabs(channels):
    job = Unpool((2, 3, 4, channels), (1, 2), (4, 5), DTYPES["float32"], INT64)
    indices = numpy.random.default_rng(0).integers(-1, 21, job.shape)
    y, dx = sample(job.shape), sample(job.out_shape)
    x, last, _ = by_loops(job, y, indices, dx)
    equal(run_on(host(), job, y, indices)[0], x)
    equal(run_on(host(), UnpoolBackward(job), dx, indices)[0], last)


@pytest.mark.parametrize("dims", [(1, 2), (2, 3)])
def test_a_cpu_unpools_in_one_pass(dims):
    job = Unpool((8, 56, 56, 56), dims, (112, 112), DTYPES["float32"], INT64)
    for each in job, UnpoolBackward(job):
        assert [step.schedule for step in plan_of(each, host()).steps] == ["planes"]
    assert plan_of(job, host()).scratch == 0


@pytest.mark.parametrize(
    ("shape", "dims", "sizes", "passes"),
    [
        ((301, 3, 3), (1, 2), (7, 7), 1),
        ((2, 90, 90), (1, 2), (181, 181), 1),
        ((2, 30, 30, 19), (1, 2), (61, 61), 1),
        ((1, 200, 200), (1, 2), (400, 400), 3),
    ],
    ids=["small planes", "ranges of places", "channels last", "a large plane"],
)
def test_a_gpu_unpools_all_but_large_planes_in_one_pass(shape, dims, sizes, passes):
    job = Unpool(shape, dims, sizes, DTYPES["float32"], INT64)
    assert len(plan_of(job, emulator()).steps) == passes
    y, dx = sample(shape), sample(job.out_shape)
    indices = numpy.random.default_rng(0).integers(-1, math.prod(sizes) + 1, shape)
    equal(run_on(emulator(), job, y, indices)[0], by_loops(job, y, indices, dx)[0])


def test_a_stream_of_sizes():
    for rows in range(9, 15):
        x = sample((2, 2 * rows, 6, 3))
        y, indices = max_pool(x, 2, axes=(1, 2), return_indices=True)
        job = Unpool.of(y, indices, {1: 2 * rows, 2: 6})
        expected, last, _ = by_loops(job, y, indices, x)
        unpooled, backward = max_unpool_vjp(y, indices, x.shape, axes=(1, 2))
        equal(unpooled, expected)
        equal(backward(x), last)


def test_the_ways_to_give_the_size_agree():
    x = sample((6, 8, 3))
    y, indices = max_pool(x, 2, axes=(0, 1), return_indices=True)
    expected = max_unpool(y, indices, (6, 8), axes=(0, 1))
    assert ((expected == x) | (expected == 0)).all() and expected.any()
    equal(max_unpool(y, indices, [8, 6], axes=numpy.array([-2, 0])), expected)
    equal(max_unpool(y, indices, x.shape, axes=(0, 1)), expected)
    equal(max_unpool(y.astype(">f4"), indices.astype(">i4"), (6, 8), axes=(0, 1)), expected)


def test_an_empty_batch():
    y, indices = max_pool(numpy.zeros((0, 4, 4)), (2, 2), return_indices=True)
    x, backward = max_unpool_vjp(y, indices, (0, 4, 4), axes=(1, 2))
    assert (x.shape, backward(x).shape) == ((0, 4, 4), (0, 2, 2))


def test_the_last_of_many_sources_wins_on_any_number_of_threads():
    y, expected = numpy.arange(10.0**6), numpy.arange(10.0**6 - 5, 10**6)
    try:
        for count in (1, 2, 5):
            poolkit.set_num_threads(count)
            equal(max_unpool(y, y.astype("int64") % 5, 5), expected)
    finally:
        poolkit.set_num_threads(None)


def test_the_gradient_is_the_finite_difference():
    rng = numpy.random.default_rng(0)
    y, indices, dx = rng.normal(size=12), rng.integers(-1, 7, 12), rng.normal(size=7)
    x, backward = max_unpool_vjp(y, indices, 7)
    slopes = [(max_unpool(y + nudge, indices, 7) - x) @ dx for nudge in numpy.eye(12)]
    numpy.testing.assert_allclose(backward(dx), slopes, atol=1e-12)


@pytest.mark.parametrize("index", [-2, 4, 2**32, -(2**63)])
def test_an_index_out_of_range_is_an_error_or_else_skipped(index):
    arguments = [5.0, 6.0, 7.0], [index, 3, -1], 4
    with pytest.raises(ValueError, match=f"indices holds {index}, but .* from 0 to 3"):
        max_unpool(*arguments)
    equal(max_unpool(*arguments, check_indices=False), [0.0, 0, 0, 6])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": numpy.zeros((2, 2, 2))}, TypeError, "indices has dtype float64"),
        ({"indices": numpy.zeros((2, 2), int)}, ValueError, r"indices has shape \(2, 2\)"),
        ({"y": numpy.zeros((2, 2, 2), complex)}, TypeError, "y's dtype is complex128"),
        ({"y": numpy.ma.zeros((2, 2, 2))}, TypeError, "y is a NumPy masked array"),
        ({"output_size": 4}, ValueError, r"output_size=\(4, 4\)"),
        ({"output_size": ()}, ValueError, "output_size is .* at least one entry"),
        ({"output_size": (4, 0)}, ValueError, r"output_size is \(4, 0\)"),
        ({"output_size": (4, 4.0)}, TypeError, "output_size is .* integers"),
        ({"output_size": (2, 4, 4)}, ValueError, "looks like a whole shape"),
        ({"output_size": (3, 4, 4), "axes": (1, 2)}, ValueError, "must agree with y's shape"),
        ({"output_size": (2**40, 2**40)}, ValueError, r"fewer than 2\*\*60"),
        ({"axes": (1, 3)}, ValueError, r"axes is \(1, 3\)"),
        ({"check_indices": "yes"}, TypeError, "check_indices is 'yes'"),
    ],
)
def test_a_wrong_argument_is_named(options, error, message):
    y = numpy.zeros((2, 2, 2))
    with pytest.raises(error, match=message):
        max_unpool(**{"y": y, "indices": y.astype(int), "output_size": (4, 4), **options})
