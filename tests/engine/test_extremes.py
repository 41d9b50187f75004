"""Sizes, strides and values far outside what the random cases draw."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from api.common import check_pool, equal, problem_of, run_on
from support.cases import Case
from support.checks import Bench, assert_same
from support.emulator import emulator
from support.gpu import GpuBench

from poolkit import Pool, _reference, adaptive_avg_pool, max_pool
from poolkit._cpu.device import host
from poolkit._gpu.device import gpu_at
from poolkit._plan.plan import FIRST_SHAPES
from poolkit._problem.dtypes import DTYPES
from poolkit._problem.jobs import Backward, Forward

TEN = numpy.arange(1, 11, dtype="float32")


@pytest.fixture(params=[host, emulator])
def device(request):
    return request.param()


def forward(device, pool, x):
    return run_on(device, Forward(problem_of(pool, x)), x)[0]


def train(device, pool, x, dy=1.0):
    """y, and dx where every output's gradient is `dy`."""
    problem = problem_of(pool, x)
    y, *winners = run_on(device, Forward(problem, train=True), x)
    residual = [x] if problem.residual == "input" else winners
    return y, run_on(device, Backward(problem), numpy.full_like(y, dy), *residual)[0]


def check_training(device, pool, x):
    problem, (y, dx) = problem_of(pool, x), train(device, pool, x)
    equal(y, _reference.forward(problem, x))
    equal(dx, _reference.backward(problem, x, numpy.ones_like(y)))


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_a_stride_past_32_bits_with_one_window(device, kind):
    check_training(device, Pool(kind, 3, 2**32, 1), TEN)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_a_dilation_past_32_bits_with_one_tap(device, kind):
    check_training(device, Pool(kind, 1, 1, 1, dilation=2**32), TEN)


def test_the_gradient_of_a_window_that_nearly_fills_32_bit_indices(device):
    y, dx = train(device, Pool("max", 2**28 + 1, 1, "same"), TEN)
    assert y.tolist() == [10] * 10
    assert dx.tolist() == [0] * 9 + [10]


def run_apart(script):
    """For what would crash, or could not be interrupted."""
    tests = Path(__file__).parents[1]
    seconds = 10 * int(os.environ.get("POOLKIT_TEST_SLOWDOWN", 1))  # of an emulator
    subprocess.run([sys.executable, "-c", script], cwd=tests, check=True, timeout=seconds)


def test_a_gpu_reads_nothing_for_a_window_past_the_end():
    run_apart("""
import numpy, poolkit
from api.common import problem_of, run_on
from poolkit._problem.jobs import Forward
from support.emulator import emulator
x = numpy.ones(64)
pool = poolkit.Pool("sum", 64, 2**40 - 1, [(0, 2**40 - 1)])
assert run_on(emulator(), Forward(problem_of(pool, x)), x)[0].tolist() == [64, 0]
""")


def test_a_gpu_stages_a_row_inside_a_huge_padding():
    run_apart("""
import numpy, poolkit
from api.common import problem_of, run_on
from poolkit._problem.jobs import Forward
from support.emulator import emulator
x = numpy.ones((2, 150, 3), "float32")
pool = poolkit.Pool("sum", 2**30 - 2, 2**29, 2**29 - 1, axes=1)
assert (run_on(emulator(), Forward(problem_of(pool, x)), x)[0] == 150).all()
""")


def test_a_shared_kernel_knows_its_empty_windows():
    pool = Pool("max", (2, 3), (1, 3), ((0, 8), (0, 4)), return_indices=True)
    for rows in range(7, 8 + FIRST_SHAPES):
        check_pool(pool, numpy.ones((2, rows, 2), "float32"))


def test_padding_costs_no_time():
    run_apart("""
import numpy, poolkit
x = numpy.arange(200.0)
assert (poolkit.max_pool(x, 2**40, 1, [(2**40 - 1, 0)]) == x).all()
y, backward = poolkit.Pool("sum", 2**34 + 1, 32, [(0, 33 << 34)], dilation=33).vjp(x[:10])
assert backward(numpy.ones(1)).tolist() == [1] + [0] * 9
""")


@pytest.mark.parametrize(("window", "stride"), [(255, 1), (250, 6)])
def test_a_window_with_no_winner_gives_its_neighbour_no_gradient(device, window, stride):
    x = numpy.full(300, numpy.nan, "float32")
    x[255] = 1
    check_training(device, Pool("max", window, stride, nan="skip"), x)


@pytest.mark.parametrize("size", [60_000, 70_000])
def test_indices_past_31_and_32_bits(size):
    x = numpy.broadcast_to(numpy.arange(size, dtype="float32")[:, None], (size, size))
    _, indices = max_pool(x, (2, 2), size - 2, return_indices=True)
    assert indices.tolist() == [[size, 2 * size - 2], [size * size - size, size * size - 2]]


@pytest.mark.parametrize(
    ("values", "given", "divisor", "wanted", "mean"),
    [
        ([-4, -6], "int64", None, "uint64", 0),
        ([2**64 - 1] * 2, "uint64", None, "int64", 2**63 - 1),
        ([2**64 - 1] * 2, "uint64", None, "uint64", 2**64 - 1),
        ([2**64 - 1] * 2, "uint64", 1, "uint64", 2**64 - 1),
        ([2**64 - 1, 2**64 - 1, 1], "uint64", 2, "uint64", 2**64 - 1),
        ([2**63 - 1] * 2, "int64", 1, "int64", 2**63 - 1),
        ([2**63 - 1] * 2, "int64", -1, "int64", -(2**63)),
        ([-(2**63)] * 2, "int64", None, "int64", -(2**63)),
    ],
)
def test_a_64_bit_mean_saturates(device, values, given, divisor, wanted, mean):
    pool = Pool("avg", len(values), divisor=divisor, dtype=wanted)
    assert forward(device, pool, numpy.array(values, given)).tolist() == [mean]


@pytest.mark.parametrize("divisor", [0.5, -0.5])
def test_a_mean_that_overflows_is_infinite(device, divisor):
    x = numpy.array([3e38, -3e38, numpy.inf, -numpy.inf], "float32")
    equal(forward(device, Pool("avg", 1, divisor=divisor), x), x * (numpy.inf * divisor))


@pytest.mark.parametrize(
    "pool", [Pool("max", 20_000, 1), Pool("max", output_size=800_000)], ids=str
)
def test_the_gradient_of_an_element_that_wins_many_windows(pool):
    x = numpy.zeros(40_000 if pool.window else 4, "float32")
    x[len(x) // 2] = 1
    wins = 20_000 if pool.window else 200_000
    dx = train(host(), pool, x, dy=0.1)[1]
    assert dx[len(x) // 2] == pytest.approx(wins / 10, rel=2e-6)


def test_a_global_mean_is_as_accurate_channels_last():
    x = numpy.full((128, 128, 8), 0.1, "float32")
    numpy.testing.assert_allclose(adaptive_avg_pool(x, 1, axes=(0, 1)), 0.1, rtol=3e-6)


def test_a_long_max_with_one_output_has_a_gradient():
    x = numpy.zeros((16, 8), "float32")
    x[5] = 1
    y, backward = Pool("max", 31, 1, [(15, 0)], axes=0).vjp(x)
    numpy.testing.assert_array_equal(backward(numpy.ones_like(y)), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("where", ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_every_16_bit_pattern_against_its_likes(where, kind, dtype):
    """Packed keys count on a GPU's addition leaving one NaN and one zero."""
    patterns = numpy.arange(1 << 16, dtype="uint16")
    rivals = [patterns ^ 0x8000, patterns + 1, patterns, patterns[::-1]]
    taps = numpy.stack([numpy.tile(patterns, 4), numpy.concatenate(rivals)])
    for x in taps.view(DTYPES[dtype].numpy), taps.T.copy().view(DTYPES[dtype].numpy).T:
        problem = problem_of(Pool(kind, 2, axes=0), x)
        case = Case(0, problem, (0, 1) if x.flags.c_contiguous else (1, 0), "dense")
        bench = Bench(case, emulator()) if where == "emulator" else GpuBench(case, gpu_at(0))
        y, winners = bench.run(Forward(problem, train=True), x)
        with numpy.errstate(invalid="ignore"):
            wide = x.astype("float32")
        assert_same(y[0].astype("float32"), getattr(wide, kind)(axis=0), exact=True)
        assert (winners[0] == getattr(wide, f"arg{kind}")(axis=0)).all()


@pytest.mark.parametrize("window", [(3, 3), (5, 5), (41,)])
def test_winners_that_were_tampered_with_write_nothing_outside(device, window):
    x = numpy.zeros((3, 12, 50), "float32")
    problem = problem_of(Pool("max", window, 1, "same"), x)
    winners = numpy.random.default_rng(0).integers(0, 256, x.shape, "uint8")
    bench = Bench(Case(0, problem, (0, 1, 2), "dense"), device)
    (dx,) = bench.run(Backward(problem), numpy.ones_like(x), winners)
    assert 0 < dx.sum() <= x.size
