"""Passes that a CPU runs as one kernel: slabs, bands, and the stages of a max's gradient."""

import os
import random
from dataclasses import replace

import numpy
import pytest
from support import cases
from support.checks import Bench, assert_same

from poolkit import _reference
from poolkit._cpu.device import Cpu, host
from poolkit._cpu.schedules import SCHEDULES
from poolkit._cpu.targets import runnable
from poolkit._plan import Plan
from poolkit._problem.axis import padded_windows
from poolkit._problem.dtypes import FLOAT32
from poolkit._problem.jobs import Backward, Forward, Indices
from poolkit._problem.layout import dense
from poolkit._problem.problem import Problem, Reduction
from poolkit._problem.pyramid import PyramidBackward, PyramidForward

CASES = int(os.environ.get("POOLKIT_TEST_CASES", 8))
FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def maximum(shape, window, dtype=FLOAT32):
    axes = [padded_windows(size, window, 1, 1, window // 2, window // 2) for size in shape[2:]]
    return Problem(shape, (2, 3), tuple(axes), Reduction("max"), dtype, dtype)


def plan(job, order):
    specs = *job.inputs, *job.outputs
    return Plan(job, [dense(spec.shape, order, spec.dtype).strides for spec in specs], host())


def crowded(seed):
    """A max or min at stride 1, with sizes that leave a last slab and a last band partial."""
    rng = random.Random(seed)
    rank, dtype = rng.choice([2, 2, 2, 3]), rng.choice([FLOAT32, *cases.FLOATS])
    axes = []
    for _ in range(rank):
        window = rng.choice([1, 2, 4, 5, 5, 7, 13, 17, 22, 31, 70] if rank == 2 else [2, 3, 4])
        dilation, size = rng.choice([1, 1, 1, 2]), rng.randint(2, 33 if rank == 2 else 9)
        span = (window - 1) * dilation + 1
        before = rng.choice([0, span // 2, span // 2, span])
        after = max(rng.choice([0, span // 2]), span - size - before)
        axes.append(padded_windows(size, window, 1, dilation, before, after))
    shape = rng.choice([1, 2]), rng.choice([1, 3, 17, 17, 37]), *[axis.size for axis in axes]
    kind, dims = rng.choice(["max", "max", "min"]), tuple(range(2, 2 + rank))
    finite = kind == "max" and rng.random() < 0.2
    reduction = Reduction(kind, skip_nan=rng.random() < 0.3, finite=finite)
    problem = Problem(shape, dims, tuple(axes), reduction, dtype, dtype)
    order = rng.choice([(0, 1, *dims), (0, *dims, 1)])
    return cases.Case(seed, problem, order, rng.choice(["dense", "dense", "gapped"]))


@pytest.mark.parametrize("schedule", ["slabs", "bands"])
def test_a_gradient_in_stages_finds_the_first_winner(schedule):
    other, ran = "bands" if schedule == "slabs" else "slabs", 0
    for seed in range(1000 * (schedule == "bands"), 100_000):
        case, target = crowded(seed), runnable()[ran % len(runnable())]
        device = Cpu(target, tuple(each for each in SCHEDULES if each.name != other))
        bench, problem = Bench(case, device, shared=ran % 4 == 3), case.problem
        if numpy.prod(problem.out_shape[2:]) > 1500 or bench.schedules() != [schedule] * 2:
            continue
        x = cases.values(seed, problem.shape, problem.dtype, special=seed % 2)
        if seed % 3 == 0:  # with few ties, winners lie anywhere in their windows
            x = x + numpy.random.default_rng(seed).integers(0, 99, x.shape).astype(x.dtype)
        y, *winners = bench.run(Forward(problem, train=True), x)
        assert_same(y, _reference.forward(problem, x), exact=True)
        dy = cases.values(seed + 1, y.shape, problem.dtype, special=seed % 5 == 0)
        assert_same(
            bench.run(Backward(problem), dy, *winners)[0], _reference.backward(problem, x, dy)
        )
        if (ran := ran + 1) == CASES:
            break
    assert ran == CASES


@pytest.mark.parametrize(
    ("shape", "window", "order", "schedule"),
    [
        ((8, 512, 20, 20), 5, FIRST, "slabs"),
        ((8, 512, 20, 20), 13, FIRST, "slabs"),
        ((8, 528, 20, 20), 13, LAST, "slabs"),
        ((8, 512, 20, 20), 5, LAST, "slabs"),
        ((8, 256, 40, 40), 5, LAST, "bands"),
        ((1, 1, 900, 2048), 31, FIRST, "bands"),
    ],
)
def test_crowded_maxima_take_one_kernel_each_way(shape, window, schedule, order):
    problem = maximum(shape, window)
    for job in Forward(problem), Forward(problem, train=True), Backward(problem):
        (step,) = plan(job, order).steps
        assert step.schedule == schedule and step.kernel.thread_bytes <= 1 << 20


@pytest.mark.parametrize("cores", [1, 3, 64])
@pytest.mark.parametrize(("shape", "order"), [((1, 1, 190, 70), FIRST), ((1, 17, 100, 5), LAST)])
def test_rings_wrap_round_and_stretches_join(shape, order, cores, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    device = Cpu(host().target, tuple(each for each in SCHEDULES if each.name != "slabs"))
    problem = maximum(shape, 19 if order == FIRST else 7)
    bench = Bench(cases.Case(cores, problem, order, "dense"), device, shared=True)
    x = numpy.random.default_rng(0).standard_normal(shape, "float32")
    y, *winners = bench.run(Forward(problem, train=True), x)
    dy = cases.values(1, y.shape, FLOAT32)
    assert_same(y, _reference.forward(problem, x), exact=True)
    assert_same(bench.run(Backward(problem), dy, *winners)[0], _reference.backward(problem, x, dy))
    assert bench.ran == ["bands", "bands"]


@pytest.mark.parametrize(("cores", "units"), [(1, 4), (8, 8), (16, 16), (64, 16)])
def test_a_small_input_has_a_slab_for_each_core(cores, units, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr("poolkit._cpu.schedules.slabs._NARROW_BUDGET", 1 << 20)
    job = Forward(maximum((1, 256, 20, 20), 5), Indices("plane"))
    (step,) = plan(job, LAST).steps
    assert (step.kernel.units, step.kernel.most_threads) == (units, min(units, cores))


@pytest.mark.parametrize(
    ("shape", "window", "order", "schedule"),
    [
        ((2, 19, 7, 9), 5, FIRST, "slabs"),
        ((2, 150, 7, 9), 5, LAST, "slabs"),
        ((1, 3, 9, 8), 7, FIRST, "slabs"),
        ((2, 17, 6, 6), 3, FIRST, "slabs"),
        ((4, 256, 130, 4), 5, LAST, "bands"),
    ],
)
def test_a_pyramid_is_one_kernel(shape, window, order, schedule):
    problem = maximum(shape, window)
    bench = Bench(cases.Case(0, problem, order, "dense"), host())
    parts = [numpy.random.default_rng(0).integers(0, 500, shape).astype("float32")]
    for _ in range(3):
        parts.append(_reference.forward(problem, parts[-1]))
    job = PyramidForward(problem, 3, 1)
    y, *winners = bench.run(replace(job, train=True), parts[0])
    assert_same(y, numpy.concatenate(parts, 1), exact=True)
    assert_same(bench.run(job, parts[0])[0], y, exact=True)
    dy = cases.values(1, y.shape, FLOAT32)
    *earlier, expected = numpy.split(dy, 4, 1)
    for part, direct in zip(parts[2::-1], earlier[::-1], strict=True):
        expected = _reference.backward(problem, part, expected) + direct
    assert_same(bench.run(PyramidBackward(problem, 3, 1), dy, *winners)[0], expected)
    assert bench.ran == [schedule] * 3
