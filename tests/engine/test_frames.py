"""Long windows with a stride: audio frames, and gradients that many windows share."""

import random
import re
from dataclasses import replace

import numpy
import pytest
from engine.test_plans import plan_of
from support import cases
from support.checks import Bench
from support.emulator import emulator
from support.gpu import GpuBench

import poolkit
from poolkit import _reference
from poolkit._cpu.device import host
from poolkit._gpu.device import gpu_at
from poolkit._problem.axis import padded_windows
from poolkit._problem.dtypes import FLOAT32, as_dtype
from poolkit._problem.jobs import Backward, Forward
from poolkit._stencil.access import TransposedTaps

DEVICES = [
    pytest.param(host, Bench, id="cpu"),
    pytest.param(emulator, Bench, id="emulator"),
    pytest.param(lambda: gpu_at(0), GpuBench, id="gpu", marks=pytest.mark.gpu),
]


def signal(seed, kinds, strides, overlaps):
    """A random case with one pooled axis, whose windows need not be a multiple of the stride."""
    rng, case = random.Random(seed), cases.draw(seed, kinds[seed % len(kinds)])
    stride = rng.choice(strides)
    window = stride * rng.choice(overlaps) + rng.choice([0, 0, stride // 2, rng.randrange(stride)])
    pads = [rng.choice([0, 0, window // 2, rng.randrange(window)]) for _ in range(2)]
    size = rng.randrange(2 * window, 3 * window)
    axis = padded_windows(size, window, stride, 1, *pads, rng.choice(["floor", "ceil"]))
    problem = replace(case.problem, shape=(1, rng.choice([1, 2]), size), dims=(2,), axes=(axis,))
    return replace(case, problem=problem, order=rng.choice([(0, 1, 2)] * 3 + [(0, 2, 1)]))


@pytest.mark.parametrize(("device", "bench"), DEVICES)
def test_frames(device, bench):
    drawn = [signal(seed, cases.KINDS, (9, 24, 64, 130), (4, 5, 14)) for seed in range(20)]
    ran = [bench(case, device(), shared=case.seed % 3 == 0).check()[0] for case in drawn]
    assert sum(name in ("scans", "block_reduce") for name in ran) >= 6


@pytest.mark.parametrize(("device", "bench"), DEVICES)
def test_gradients_in_stages(device, bench):
    staged = 0
    for seed in range(12):
        case = signal(seed, ["avg", "sum", "lp"], (2, 3, 4, 12), (70, 90))
        problem = replace(case.problem, dtype=cases.FLOATS[seed % 2], result=cases.FLOATS[seed % 2])
        checker = bench(replace(case, problem=problem), device(), shared=seed % 3 == 0)
        x = cases.values(seed, problem.shape, problem.dtype, special=seed % 4 == 3)
        if problem.residual != "winners":
            checker._check_derivatives(x, [])
            staged += len(checker.ran) > 1
    assert staged >= 10


@pytest.mark.parametrize("kind", ["var", "avg"])
def test_a_gradient_in_stages_along_two_axes(kind):
    x = numpy.random.default_rng(0).normal(size=(130, 150))
    pool = poolkit.Pool(kind, (40, 51), (2, 3), "same")
    y, backward = pool.vjp(x)
    problem = pool._forward(x.shape, cases.FLOATS[1]).problem
    expected = _reference.backward(problem, x, y)
    numpy.testing.assert_allclose(backward(y), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("device", [host, emulator])
@pytest.mark.parametrize("kind", ["avg", "sum", "std", "lp"])
@pytest.mark.parametrize(
    ("shape", "window", "stride"),
    [((10**6,), 10**5, 2), ((10**6,), 40001, 7), ((10**6,), 10**5, 100), ((3000, 3000), 999, 2)],
)
def test_no_input_gathers_from_many_windows(device, kind, shape, window, stride):
    pool = poolkit.Pool(kind, (window,) * len(shape), stride)
    steps = plan_of(Backward(pool._forward(shape, FLOAT32).problem), device()).steps
    accesses = [dim.access for step in steps for dim in step.kernel.stencil.dims]
    assert {each.length for each in accesses if isinstance(each, TransposedTaps)} == {1}
    crowded = [step.schedule for step in steps if step.kernel.stencil.overlap >= 256]
    assert crowded and set(crowded) <= {"doubling", "scans", "block_scans"}


@pytest.mark.parametrize("kind", ["max", "avg", "std", "lp", "median"])
@pytest.mark.parametrize("window", [512, 1000, 4096])
def test_frames_are_read_in_vectors(kind, window):
    job = Forward(poolkit.Pool(kind, window, window // 4)._forward((10**6,), FLOAT32).problem)
    (step,) = plan_of(job, host()).steps
    assert " lanes" in step.kernel.summary


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "uint8", "int16", "int64"])
@pytest.mark.parametrize("kind", ["median", "mode"])
def test_order_statistics_of_frames(kind, dtype):
    rng = numpy.random.default_rng(0)
    x = (rng.integers(-100, 100, (2, 900)) * rng.choice([1, 300])).astype(dtype)
    where = rng.random(x.shape) < 0.8
    pool = poolkit.Pool(kind, 203, 50, "same", axes=-1)
    assert " lanes, grid" in pool.explain(x)
    problem = pool._forward(x.shape, as_dtype(dtype, "dtype")).problem
    numpy.testing.assert_array_equal(pool(x), _reference.forward(problem, x))
    masked = replace(problem, reduction=replace(problem.reduction, masked=True))
    numpy.testing.assert_array_equal(pool(x, where=where), _reference.forward(masked, x, where))


def test_the_gradient_of_a_max_of_frames_only_visits_the_winners():
    problem = poolkit.Pool("max", 512, 128)._forward((10**6,), FLOAT32).problem
    assert [step.schedule for step in plan_of(Backward(problem), host()).steps] == ["argmax_runs"]


@pytest.mark.parametrize(
    ("kind", "dtype", "window"),
    [
        ("max", "uint8", 8200),
        ("min", "float32", 8200),
        ("avg", "float32", 300),
        ("avg", "int64", 40),
    ],
)
def test_long_windows_at_every_element_are_scanned_in_vectors(kind, dtype, window):
    x = numpy.cumsum(numpy.random.default_rng(0).integers(-1, 2, 2 * window + 500)) + 128
    pool, x = poolkit.Pool(kind, window, 1), x.astype(dtype)
    assert re.search(r"pass 1: scans .*\n.* lanes", pool.explain(x))
    windows = numpy.lib.stride_tricks.sliding_window_view(x, window)
    reduce = {"max": numpy.max, "min": numpy.min, "avg": numpy.mean}[kind]
    numpy.testing.assert_allclose(pool(x), reduce(windows, axis=1), rtol=2e-7)
