"""Quantiles and the mode on each of their schedules, against the reference."""

import itertools
import math
import os
import random
import re
import shutil
import subprocess
from dataclasses import replace

import numpy
import pytest
from support import cases, masks
from support.checks import Bench, assert_same
from support.emulator import emulator
from support.gpu import GpuBench
from support.memory import guarded_array

import poolkit
from poolkit import _reference
from poolkit._cpu import device as cpu
from poolkit._cpu.schedules import bisection, histograms, insertion, staging, tournaments
from poolkit._cpu.targets import runnable
from poolkit._gpu import device as gpu
from poolkit._gpu.kernel import Chip
from poolkit._gpu.schedules import long_windows
from poolkit._gpu.targets import target_for
from poolkit._plan import Plan
from poolkit._problem import dtypes
from poolkit._problem.axis import Bins, padded_windows, same_windows
from poolkit._problem.borders import MODES, REPEATING
from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.layout import dense
from poolkit._problem.problem import Problem, Reduction
from poolkit._tiles import selection
from poolkit._tiles.networks import Span, network

CASES = int(os.environ.get("POOLKIT_TEST_CASES", 13))
DTYPES = list(dtypes.DTYPES.values())
BYTES = [dtype for dtype in DTYPES if dtype.bits == 8]
METHODS = ["linear", "lower", "higher", "midpoint", "nearest"]
DEVICES = ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)]

# For each way of selecting: the ranks of a problem, and the choices of a window's side.
WINDOWS = {
    "small": ([1, 2, 2, 2, 3], [1, 2, 3, 3, 4]),
    "middle": ([2], [5, 6, 7]),
    "large": ([2], [17, 18, 20]),
    "bins": ([1, 2], None),
    "long": ([1], [33, 40, 64, 130]),
}


def draw_axis(rng, size, windows, sliding):
    if not windows:
        return Bins(size, rng.choice([1, 1, 2, 3, size + 1]))
    window = rng.choice(windows)
    stride = rng.choice([1, 1, 1, 2, 3] if sliding else [1, 1, 1, 1, 2, 3, window])
    dilation = 1 if sliding else rng.choice([1, 1, 1, 2])
    pads = [rng.choice([0, 0, window // 2, window // 2, window + 1])] * 2
    if rng.random() < 0.2:
        pads[1] = rng.randrange(window)
    size += dilation * (window - 1) * (not all(pads) or rng.random() < 0.5)
    size = max(size, dilation * (window - 1) + 1 - sum(pads))
    return padded_windows(size, window, stride, dilation, *pads, rng.choice(["floor", "ceil"]))


def draw(seed, kind, dtype, family, sliding=False):
    rng = random.Random(seed)
    ranks, windows = WINDOWS[family]
    rank = rng.choice(ranks)
    limits = {1: [200], 2: [9, 12 if family == "large" else 80], 3: [3, 4, 20]}[rank]
    sizes = [rng.randint(limit // 3, limit) for limit in limits]
    axes = tuple(draw_axis(rng, size, windows, sliding) for size in sizes)
    last = rng.random() < 0.35
    channels = rng.choice([2, 3, 3, 17] if last and family != "large" else [1, 2])
    shape, dims = (1, channels, *[axis.size for axis in axes]), tuple(range(2, 2 + rank))
    reduction, result = Reduction(kind, skip_nan=rng.random() < 0.3), dtype
    if kind == "quantile":
        q = rng.choice([0.5, 0.5, 0.5, 0.0, 1.0, 0.25, 0.9, rng.random()])
        reduction = replace(reduction, q=q, method=rng.choice(["linear", *METHODS]))
        result = dtypes.mean_dtype(dtype) if reduction.interpolates else dtype
    if rng.random() < 0.3:
        least = rng.choice([0, 0, 2, 5, 300])
        empty = rng.choice([None, 1]) if result.is_float else 1
        reduction = replace(reduction, masked=rng.random() < 0.7, min_count=least, empty=empty)
    bordered = windows and rng.random() < 0.15
    borders = tuple(rng.choice(MODES) for _ in axes) if bordered else ()
    order = (0, *dims, 1) if last else (0, 1, *dims)
    style = rng.choice(["dense"] * 8 + ["gapped", "wild"])
    problem = Problem(shape, dims, axes, reduction, dtype, result, borders)
    return cases.Case(seed, problem, order, style)


def values(case):
    """In turn: many ties; NaN and infinities or the whole range; and mostly distinct numbers."""
    seed, shape, dtype = case.seed, case.problem.shape, case.problem.dtype
    if seed % 3 == 2 and dtype.is_float:
        return numpy.random.default_rng(seed).standard_normal(shape).astype(dtype.numpy)
    return cases.values(seed, shape, dtype, special=seed % 3 > 0)


def check(case, device, bench=Bench):
    """Compare the results and any gradient, and give the schedules that ran."""
    bench, problem, x = bench(case, device, shared=case.seed % 4 == 0), case.problem, values(case)
    reduction = problem.reduction
    where, masked = masks.mask_for(case.seed, problem.shape), reduction.masked
    job, inputs = masks.job_of(problem, where, train=False), [x, where] if masked else [x]
    try:
        (y,) = bench.run(job, *inputs)
        expected = _reference.forward(problem, x, where)
        assert_same(y, expected, exact=reduction.kind == "mode" or not reduction.interpolates)
        if problem.dtype.is_float and reduction.row.differentiable:
            dy = cases.values(case.seed + 1, problem.out_shape, problem.result)
            (dx,) = bench.run(job.gradient() if masked else Backward(problem), dy, *inputs)
            assert_same(dx, _reference.backward(problem, x, dy, where))
    except AssertionError as error:
        raise AssertionError(f"{case} on {device.name}") from error
    return bench.ran


def forced(device, name):
    """The device with that schedule, the last, and on a CPU the only one that takes a border."""
    kept = name, "selection", "staging"
    schedules = tuple(each for each in device.whole_window_schedules if each.name in kept)
    return replace(device, whole_window_schedules=schedules)


def is_quick(problem):
    outputs = math.prod(problem.out_shape)
    return outputs < 700 and outputs * problem.volume < 40_000


def quick_cases(first, kind, types, families, sliding=False, count=CASES):
    """`count` cases that the reference does not take long over, with each dtype in turn."""
    seeds = itertools.count(first)
    for number in range(count):
        dtype, family = types[number % len(types)], families[number % len(families)]
        drawn = (draw(seed, kind, dtype, family, sliding) for seed in seeds)
        yield next(case for case in drawn if is_quick(case.problem))


@pytest.mark.parametrize(
    ("kind", "families"),
    [
        ("quantile", ["small"]),
        ("quantile", ["middle", "large", "bins", "long"]),
        ("mode", ["small", "middle", "small", "large", "bins"]),
    ],
    ids=["small quantiles", "other quantiles", "modes"],
)
@pytest.mark.parametrize("name", DEVICES)
def test_selection(monkeypatch, name, kind, families):
    monkeypatch.setattr(selection, "_FREE_WIRES", 2000)  # so that small arrays get large tiles
    device = gpu.gpu_at(0) if name == "gpu" else cpu.host() if name == "cpu" else emulator()
    device = forced(device, "selection")
    for case in quick_cases(1000 * len(name + kind) * len(families), kind, DTYPES, families):
        ran = check(case, device, GpuBench if name == "gpu" else Bench)
        assert "selection" in ran or (case.problem.borders and "staging" in ran)


@pytest.mark.parametrize("split", [False, True], ids=["one block", "several blocks"])
@pytest.mark.parametrize(("kind", "schedule"), [("quantile", "radix"), ("mode", "hashing")])
@pytest.mark.parametrize("name", DEVICES[1:])
def test_threads_that_share_a_window(monkeypatch, name, kind, schedule, split):
    monkeypatch.setattr(long_windows, "_SHORT_WINDOW", 0)
    if split:
        monkeypatch.setattr(long_windows, "_TAPS_A_PART", 1)
        monkeypatch.setattr(long_windows, "_LEAST_PARTS", 2)
        monkeypatch.setattr(long_windows, "_BLOCKS_AN_SM", 1500)
    device, bench = (gpu.gpu_at(0), GpuBench) if name == "gpu" else (emulator(), Bench)
    families = ["large", "bins", "long", "middle", "bins"]
    ran = [check(case, device, bench) for case in quick_cases(7000 + split, kind, DTYPES, families)]
    assert sum(schedule in schedules for schedules in ran) >= CASES * 0.7


@pytest.mark.parametrize(
    ("module", "types", "families"),
    [(tournaments, DTYPES, ["long"]), (histograms, BYTES, ["large", "middle"])],
    ids=["tournaments", "histograms"],
)
def test_sliding_schedule(monkeypatch, module, types, families):
    monkeypatch.setattr(module, "_OUTPUT_COST", 0)
    name = module.__name__.rpartition(".")[2]
    count = max(CASES, 6)  # among fewer, one that is declined would be over a fifth
    drawn = quick_cases(7000, "quantile", types, families, sliding=True, count=count)
    device = forced(cpu.host(), name)
    assert sum(name in check(case, device) for case in drawn) > 0.8 * count


@pytest.mark.parametrize("short_sweep", [0, 100], ids=["searched", "swept"])
def test_insertion(monkeypatch, short_sweep):
    monkeypatch.setattr(insertion, "_SHORT_SWEEP", short_sweep)
    monkeypatch.setattr(insertion.Insertion, "cost", 1)
    monkeypatch.setattr(tournaments, "_OUTPUT_COST", 1)
    targets = itertools.cycle(runnable())
    starts = range(7500 + short_sweep, 7900 + short_sweep, 100)
    drawn = (case for n in starts for case in quick_cases(n, "quantile", DTYPES, ["long"], True))
    taken = (case for case in drawn if "insertion" in check(case, cpu.Cpu(next(targets))))
    assert len(list(itertools.islice(taken, CASES))) == CASES


def test_a_long_moving_median_is_the_same_in_every_segment():
    x = numpy.random.default_rng(0).integers(-500, 500, 12000).astype("float32")
    # With narrow vectors, `tournaments` takes over from a shorter window on.
    window = 501 if cpu.host().target.vector_bytes > 16 else 245
    pool = poolkit.Pool("median", window, 1)
    assert "pass 1: insertion" in pool.explain(x)
    windows = numpy.lib.stride_tricks.sliding_window_view(x, window)
    assert_same(pool(x), numpy.median(windows, axis=1), exact=True)


@pytest.mark.parametrize("kind", ["quantile", "mode"])
def test_staging(monkeypatch, kind):
    monkeypatch.setattr(staging, "_BLOCK_BYTES", 2000)  # so that small arrays have several blocks
    monkeypatch.setattr(staging, "_CHANNEL_BYTES", 16)
    ran = 0
    for case in quick_cases(8000 + len(kind), kind, DTYPES, ["small"], sliding=True):
        modes = [REPEATING[(case.seed + n) % 4] for n in range(len(case.problem.axes))]
        axes = tuple(
            same_windows(max(axis.size, 5), axis.window, min(axis.stride, axis.window), 1, False)
            for axis in case.problem.axes
        )
        shape = *case.problem.shape[:2], *[axis.size for axis in axes]
        problem = replace(case.problem, shape=shape, axes=axes, borders=tuple(modes))
        ran += "staging" in check(replace(case, problem=problem), cpu.host())
    assert ran > 0.8 * CASES


@pytest.mark.parametrize("kind", ["quantile", "mode"])
def test_bisection(monkeypatch, kind):
    monkeypatch.setattr(bisection.Bisection, "cost", 1)
    targets = itertools.cycle(runnable())
    for case in quick_cases(9000 + len(kind), kind, DTYPES, ["bins", "long", "large", "middle"]):
        assert "bisection" in check(case, forced(cpu.Cpu(next(targets)), "bisection"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_bisection_finds_the_least_and_the_greatest_floats(dtype):
    largest = numpy.finfo(dtype).max
    ends = numpy.array([-math.inf, -largest, -0.0, largest, math.inf], dtype)
    x = numpy.ones((len(ends), 700), dtype)
    x[:, 333] = ends
    for q, expected in (0, x.min(1)), (1, x.max(1)):
        pool = poolkit.Pool("quantile", output_size=1, axes=1, q=q)
        assert "pass 1: bisection" in pool.explain(x)
        assert_same(pool(x)[:, 0], expected, exact=True)


def long_lines(dtype, size):
    """Lines that a sample describes well, that it misjudges, and that repeat their values."""
    rng, ramp = numpy.random.default_rng(0), numpy.arange(size)
    noise, sampled = rng.random(size) * 1e4, ramp % bisection._SAMPLE_STRIDE == 0
    lines = [noise, ramp / 4, ramp[::-1] / 4, ramp % 2, ramp * 0, rng.integers(0, 8, size)]
    lines += [noise * sampled, noise * ~sampled, noise + 2e4 * sampled, noise * (ramp % 3 == 0)]
    if dtype.startswith("float"):
        lines += [noise - 5e3, rng.choice([-math.inf, -0.0, 0.0, 1e-45, math.inf], size)]
        lines += [numpy.where(ramp % 5 == 0, math.nan, noise), numpy.where(ramp > 9, math.nan, 1)]
    return numpy.array([lines]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int16", "uint32", "int64"])
def test_bisection_of_a_window_that_is_long_enough_to_sample(dtype):
    x, targets = (
        long_lines(dtype, bisection._SAMPLED_TAPS[dtypes.DTYPES[dtype].bits] + 37),
        itertools.cycle(runnable()),
    )
    options = [
        (0.5, "linear"),
        (0.0, "linear"),
        (1.0, "lower"),
        (0.003, "midpoint"),
        (0.9, "higher"),
    ]
    for (q, method), nan in zip(options, itertools.cycle(["skip", "propagate"]), strict=False):
        pool = poolkit.Pool("quantile", output_size=1, axes=2, q=q, method=method, nan=nan)
        job = pool._forward(x.shape, dtypes.DTYPES[dtype])
        bench = Bench(cases.Case(0, job.problem, (0, 1, 2), "dense"), cpu.Cpu(next(targets)))
        (y,) = bench.run(job, x)
        assert_same(y, _reference.forward(job.problem, x), exact=method in ("lower", "higher"))
        assert "bisection" in bench.ran


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint64"])
@pytest.mark.parametrize("name", DEVICES)
def test_a_narrowed_search_of_extreme_and_neighbouring_values(name, dtype):
    if dtype.startswith("float"):
        limits = numpy.finfo(dtype)
        sizes = [0.0, limits.smallest_subnormal, limits.tiny, 1, limits.max, math.inf]
        choices = numpy.array([sign * size for size in sizes for sign in (1, -1)], dtype)
    else:
        limits = numpy.iinfo(dtype)
        choices = numpy.array([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype)
    # Each window holds a few of those values, so that each pair is alone in some.
    rng = numpy.random.default_rng(0)
    x = numpy.array([[rng.choice(rng.choice(choices, 1 + n % 4), 70) for n in range(600)]])
    device = cpu.host()
    if name != "cpu":
        device = forced(gpu.gpu_at(0) if name == "gpu" else emulator(), "selection")
    for q in 0.0, 0.3, 1.0:
        pool = poolkit.Pool("quantile", output_size=1, axes=2, q=q, method="lower")
        job = pool._forward(x.shape, dtypes.DTYPES[dtype])
        case = cases.Case(0, job.problem, (0, 1, 2), "dense")
        (y,) = (GpuBench if name == "gpu" else Bench)(case, device).run(job, x)
        assert_same(y, numpy.quantile(x, q, 2, method="lower", keepdims=True), exact=True)
        assert ((x == y) & (numpy.signbit(x) == numpy.signbit(y))).any(2).all()


@pytest.mark.parametrize(
    "device",
    [*map(cpu.Cpu, runnable()[1:]), emulator(recent=False)],
    ids=lambda device: device.name,
)
def test_other_targets(device):
    drawn = [
        draw(11, "quantile", dtypes.FLOAT32, "small"),
        draw(13, "mode", dtypes.UINT16, "small"),
        draw(14, "quantile", dtypes.UINT8, "large", sliding=True),
        draw(15, "quantile", dtypes.INT64, "long", sliding=True),
    ]
    assert all(check(case, device) for case in drawn)


@pytest.mark.parametrize(
    "spans",
    [
        (Span(2, 3), Span(2, 3)),
        (Span(4, 5), Span(1, 2)),
        (Span(2, 2), Span(2, 3, stride=2)),
        (Span(4, 5, dilation=2),),
        (Span(8, 9),),
    ],
)
def test_a_network_selects_from_all_inputs_of_zeros_and_ones(spans):
    """A comparison network that is right for these is right for any numbers."""
    points = list(
        itertools.product(*[range(span.taps(span.outputs - 1)[-1] + 1) for span in spans])
    )
    inputs = {point: numpy.arange(1 << len(points)) >> n & 1 for n, point in enumerate(points)}
    volume = math.prod(span.window for span in spans)
    for ranks in range(1), range(volume // 2, volume // 2 + 2), range(volume):
        found = network(spans, ranks).run(
            inputs.get, lambda name, a, b: a & b if name == "min" else a | b
        )
        assert len(found) == math.prod(span.outputs for span in spans)
        for output, selected in found.items():
            ones = sum(inputs[point] for point in itertools.product(*map(Span.taps, spans, output)))
            numpy.testing.assert_array_equal(selected, [ones >= volume - rank for rank in ranks])


@pytest.mark.parametrize("generation", [75, 90])
def test_gpu_code_has_no_undefined_symbol_and_assembles(generation, tmp_path):
    device, count = gpu.Gpu(0, "any", target_for(generation), Chip(1, 64 << 10)), 0
    families = ["small", "bins", "small", "large"]
    for number, dtype in enumerate(DTYPES):
        kind = "mode" if (number + generation) % 3 == 0 else "quantile"
        problem = draw(number + generation, kind, dtype, families[number % 4]).problem
        problem = replace(problem, borders=(), reduction=replace(problem.reduction, masked=False))
        for job in [Forward(problem), *[Backward(problem)] * (dtype.is_float and kind != "mode")]:
            specs = *job.inputs, *job.outputs
            strides = [dense(s.shape, range(len(s.shape)), s.dtype).strides for s in specs]
            text = Plan(job, strides, device).steps[0].code(device, "asm")
            assert not re.findall(r"\.func|\bcall\b", text)
            if shutil.which("ptxas"):
                (tmp_path / "kernel.ptx").write_text(text)
                command = ["ptxas", "-O0", f"-arch=sm_{generation}", "kernel.ptx"]
                subprocess.run(command, cwd=tmp_path, check=True)
            count += 1
    assert count > len(DTYPES)


@pytest.mark.parametrize("distinct", [3, 5000])
def test_tournaments_over_many_steps(distinct):
    x = numpy.random.default_rng(0).integers(0, distinct, 6000).astype("float64")
    x[3000:4500] += numpy.arange(1500) // 100
    pool = poolkit.Pool("quantile", 2501, 1, q=0.35, method="lower")
    assert "pass 1: tournaments" in pool.explain(x)
    windows = numpy.lib.stride_tricks.sliding_window_view(x, 2501)
    assert_same(pool(x), numpy.quantile(windows, 0.35, axis=1, method="lower"), exact=True)


@pytest.mark.parametrize(("stride", "outputs"), list(itertools.product([2, 3, 4], [2, 4])))
def test_strided_vectors_end_with_their_last_window(stride, outputs):
    size = (outputs - 1) * stride + 3
    x, _ = guarded_array(dense((2, size), (0, 1), dtypes.FLOAT32), True, 4)
    x[...] = cases.values(stride, x.shape, dtypes.FLOAT32)
    windows = numpy.lib.stride_tricks.sliding_window_view(x, 3, axis=1)[:, ::stride]
    assert_same(poolkit.median_pool(x, 3, stride, axes=1), numpy.median(windows, axis=2))
