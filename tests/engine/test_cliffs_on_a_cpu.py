"""Everyday problems on which a CPU would be far slower with another plan."""

import itertools
import random
from dataclasses import replace

import numpy
import pytest
from api.common import run_on
from engine.test_schedules import CASES
from support import cases, masks
from support.checks import Bench, assert_same

from poolkit import Pool
from poolkit._cpu import costs
from poolkit._cpu.device import Cpu, host
from poolkit._cpu.targets import runnable
from poolkit._problem.axis import padded_windows
from poolkit._problem.borders import MODES
from poolkit._problem.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT32, FLOAT64, UINT8
from poolkit._problem.jobs import Backward
from poolkit._problem.problem import Problem, Reduction


def strided_bytes(seed):
    rng, dtype = random.Random(seed), [UINT8, UINT8, DTYPES["int8"], BOOL][seed % 4]
    kind = rng.choice(["max", "min"] if dtype is BOOL else ["max", "min", "avg", "sum"])
    case, channels = (
        masks.draw(seed, kind, False, seed % 7 == 0, dtype=dtype),
        rng.choice([1, 3, 3]),
    )
    axes = []
    for least, strides in (20, [2, 3, 4]), (70, [3, 5, 6] if channels == 1 else [2, 3, 4, 8]):
        window, dilation = rng.choice([4, 5, 7]), rng.choice([1, 1, 1, 2])
        sides = [rng.choice([0, window // 2]) for _ in range(2)]
        size, stride = rng.randrange(least, 3 * least), rng.choice(strides)
        axes.append(padded_windows(size, window, stride, dilation, *sides))
    problem = replace(
        case.problem,
        shape=(rng.choice([1, 2]), channels, *[axis.size for axis in axes]),
        dims=(2, 3),
        axes=tuple(axes),
        borders=(rng.choice(MODES),) * 2 * (seed % 5 == 0),
    )
    return cases.Case(seed, problem, (0, 2, 3, 1), rng.choice(["dense", "dense", "gapped"]))


def test_strided_bytes_are_reduced_across_their_rows_first(monkeypatch):
    explanation = Pool("min", 5, 2, axes=(0, 1)).explain(numpy.zeros((256, 256, 3), "uint8"))
    assert "pass 1: bands" in explanation
    assert explanation.index("    channels: ") < explanation.index("    rows: ")
    monkeypatch.setattr(costs, "_LEAST_SHUFFLED_SIDE", 1)
    devices, count, ran = itertools.cycle(map(Cpu, runnable())), max(CASES // 2, 6), 0
    for seed in range(count):
        ran += "bands" in masks.check(Bench(strided_bytes(seed), next(devices), seed % 3 == 1))
    assert ran >= count // 3


def long_max(seed):
    rng, dtype = random.Random(seed), [FLOAT32, BFLOAT16, FLOAT64][seed % 3]
    axes = []
    for window in [7, 7, 6] if seed % 4 == 0 else [17, 16]:
        dilation, padding = rng.choice([1, 1, 2]), rng.choice([0, 3, window * 2])
        size, stride = dilation * window + rng.randrange(12), dilation * window // 3 + 1
        axes.append(padded_windows(size, window, stride, dilation, padding, rng.randrange(4)))
    dims = tuple(range(2, 2 + len(axes)))
    shape = 2, rng.choice([3, 9]), *[axis.size for axis in axes]
    problem = Problem(shape, dims, tuple(axes), Reduction("max"), dtype, dtype)
    return cases.Case(seed, problem, rng.choice([(0, 1, *dims), (0, *dims, 1)]), "dense")


def test_the_gradient_of_a_max_of_over_255_taps_is_scattered():
    count, ran = max(CASES // 3, 2), 0
    for seed in range(1, 1 + count):
        ran += "scatter" in masks.check(Bench(long_max(seed), host(), shared=seed % 2 == 0))
    assert ran > count // 2


def test_a_wide_winner_that_names_no_tap_gets_no_gradient():
    problem = Pool("max", (17, 17), 8)._problem((1, 41, 41), FLOAT32)
    winners = numpy.resize([-1, 17 * 17, 2**31 - 1, -(2**31)], problem.out_shape).astype("int32")
    (dx,) = run_on(host(), Backward(problem), numpy.ones(problem.out_shape, "float32"), winners)
    assert not dx.any()


@pytest.mark.parametrize("kind", ["min", "avg", "var"])
def test_a_transposed_array_is_reduced_as_one_run(kind):
    x = numpy.random.default_rng(0).standard_normal((40, 30, 19), "float32").T
    pool = Pool(kind, output_size=(1, 1, 1))
    assert f"(1 x {x.size} -> " in pool.explain(x)
    assert_same(pool(x), pool(x.copy()))


def test_an_axis_that_is_mostly_edges_is_padded_whole():
    pool = Pool("std", 21, 1, 10, axes=0, border="constant")
    passes = [pool.explain(numpy.zeros((size, 64))).count("rule extend") for size in (30, 300)]
    assert passes == [1, 2]
