"""Views that are copied before they are pooled, and rows of pixels that are reduced in runs."""

import itertools
import random
import re
from dataclasses import replace

import numpy
import pytest
from support import cases
from support.checks import Bench, assert_same
from support.emulator import emulator
from support.memory import guarded_array

import poolkit
from poolkit import _reference
from poolkit._cpu import device as cpu
from poolkit._cpu.schedules.compaction import Compaction
from poolkit._cpu.schedules.pixel_taps import PixelTaps
from poolkit._cpu.schedules.taps import AlongTaps
from poolkit._cpu.targets import runnable
from poolkit._plan import Plan, views
from poolkit._problem import dtypes
from poolkit._problem.axis import Bins, Windows, padded_windows
from poolkit._problem.jobs import Forward
from poolkit._problem.layout import Layout, dense
from poolkit._problem.problem import Problem, Reduction
from poolkit._problem.pyramid import PyramidForward

VIEWS = {
    "a channel": lambda image: image[..., 1],
    "a flipped channel": lambda image: image[:, ::-1, 1],
    "flipped pixels": lambda image: image[:, ::-1],
    "stepped pixels": lambda image: image[::2, ::2],
    "turned channels": lambda image: image[..., ::-1],
    "two channels": lambda image: image[..., :2],
    "three of twelve channels": lambda image: image[:, :76].reshape(len(image), 19, 12)[..., 4:7],
    "a flipped row": lambda image: image.reshape(len(image), -1)[:, ::-1],
    "a stepped row": lambda image: image.reshape(len(image), -1)[::2, ::2],
}
FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)
POOL = poolkit.Pool("max", 3, 1, 1, axes=(0, 1))


def image(dtype, shape=(40, 77, 3)):
    return numpy.random.default_rng(0).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_a_view_is_shuffled_into_a_copy_without_reading_past_its_ends(name, dtype):
    view = VIEWS[name](image(dtype))
    layout = Layout(view.shape, view.strides, dtypes.DTYPES[dtype])
    for at_end in (False, True):
        x, _ = guarded_array(layout, at_end, 1)
        x[...] = view
        assert_same(POOL(x), POOL(view.copy()), exact=True)
    job = Forward(POOL._problem(view.shape, layout.dtype))
    y = dense(view.shape, layout.order, layout.dtype)
    assert isinstance(Plan(job, [view.strides, y.strides], cpu.host()).steps[0].kernel, Compaction)


def test_other_arrays_are_read_where_they_lie(monkeypatch):
    x = image("uint8")
    sparse = poolkit.Pool("max", 2, 8, axes=(0, 1))
    assert "rule copy" in POOL.explain(x[:, ::-1])
    assert "rule copy" not in sparse.explain(image("uint8", (400, 400))[:, ::-1])
    for each in x[::-1], x[5:, 5:], x[:6, :9, 1], numpy.broadcast_to(x[:1, :, 1], (99, 77)):
        assert "rule copy" not in POOL.explain(each)
    monkeypatch.setattr(views, "_MOST_BYTES", x.size // 4)
    assert "rule copy" not in POOL.explain(x[1:, :, 1])


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_random_views_agree_with_the_reference(monkeypatch, name):
    for limit in "_LEAST_TAPS", "_FEW_READS", "_TAPS_A_LAUNCH":
        monkeypatch.setattr(views, limit, 0)
    copies, copy = [], views.dense_copy
    monkeypatch.setattr(views, "dense_copy", lambda *given: copies.append(1) or copy(*given))
    for seed in range(500, 516):
        case = replace(cases.draw(seed), style=["gapped", "wild"][seed % 2])
        Bench(case, cpu.host() if name == "cpu" else emulator(), shared=seed % 3 == 0).check()
    assert len(copies) >= 6


def test_cropped_planes_of_short_bins_are_copied_for_slabs():
    x = image("float32", (32, 29, 29))[:, 2:-2, 2:-2]
    pool = poolkit.Pool("max", output_size=(16, 16))
    assert "pass 2: slabs" in pool.explain(x)
    assert_same(pool(x), _reference.forward(pool._problem(x.shape, dtypes.FLOAT32), x), exact=True)


def test_a_large_view_is_copied_a_piece_at_a_time():
    x = image("float32", (1080, 1920, 2))[..., 1]
    explanation = POOL.explain(x)
    assert explanation.count("rule copy") == 3
    assert int(re.search(r"scratch: (\d+)", explanation)[1]) < x.nbytes / 2
    assert_same(POOL(x), POOL(x.copy()), exact=True)


@pytest.mark.parametrize("seed", range(24))
def test_the_pieces_of_a_view_give_the_whole_result(monkeypatch, seed):
    monkeypatch.setattr(views, "_PIECE_BYTES", 1 << 12)
    monkeypatch.setattr(views, "_LEAST_TAPS", 0)
    rng = random.Random(seed)
    kind = ["max", "avg", "sum", "lp", "var", "median"][seed % 6]
    options = {
        "window": (rng.randint(2, 6), rng.randint(2, 4)),
        "stride": rng.randint(1, 2),
        "padding": [(rng.randint(0, 7), rng.randint(0, 7)), 1],
        "dilation": (rng.randint(1, 2), 1),
        "ceil_mode": rng.random() < 0.5,
        "border": (None, rng.choice([None, "constant", "wrap", "mirror"])),
        "min_count": rng.choice([0, 3]),
        "nan": rng.choice(["skip", "propagate"]),
        "count_include_pad": kind == "avg" and rng.random() < 0.5,
    }
    pool = poolkit.Pool(kind, axes=rng.choice([(0, 1), (1, 2)]), **options)
    x = image("float32", (rng.randint(200, 230), 12, 22))[::-1, :, ::2]
    x[::7, 3, 4] = numpy.nan
    assert pool.explain(x).count("rule copy") > 1
    assert_same(pool(x), _reference.forward(pool._problem(x.shape, dtypes.FLOAT32), x))


def pixel_cases():
    """Those of the random cases with blocks that, given few channels last, are reduced in runs."""
    for seed in itertools.count(9000):
        case, rng = cases.draw(seed, family="blocks"), random.Random(seed)
        problem = case.problem
        problem = replace(problem, shape=(1, rng.choice([2, 3, 3, 4]), *problem.shape[2:]))
        case = replace(case, problem=problem, order=(0, *problem.dims, 1), style="dense")
        if any(isinstance(step.kernel, PixelTaps) for step in Bench(case, cpu.host()).steps()):
            yield case


def test_long_windows_of_few_channels_agree_with_the_reference():
    devices = itertools.cycle(map(cpu.Cpu, runnable()))
    for case in itertools.islice(pixel_cases(), 18):
        assert "taps" in Bench(case, next(devices), shared=case.seed % 3 == 0).check()


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_a_whole_image_of_pixels_is_reduced_in_parts(kind):
    case = cases.draw(1, kind, dtypes.FLOAT32)
    axes = Bins(131, 1), Bins(257, 1)
    problem = replace(case.problem, shape=(1, 3, 131, 257), dims=(2, 3), axes=axes)
    case = replace(case, problem=problem, order=(0, 2, 3, 1), style="dense")
    steps = Bench(case, cpu.host()).steps()
    assert isinstance(steps[0].kernel, PixelTaps) and steps[0].rule_name.startswith("partial")
    Bench(case, cpu.host()).check()


def test_the_gradient_of_a_mean_of_few_pixels_has_each_windows_own_divisor():
    x, pool = image("float32", (3, 3)), poolkit.Pool("avg", 9, 1, 8, axes=0)
    y, backward = pool.vjp(x)
    problem = pool._problem(x.shape, dtypes.FLOAT32)
    assert_same(backward(y), _reference.backward(problem, x, y))


def test_masks_scales_and_variances_of_few_channels():
    x, scale = image("float32"), numpy.array([1, -2, 3], "float32")
    where = x > 50
    whole = {"output_size": 1, "axes": (0, 1)}
    results = [
        (poolkit.Pool("max", **whole)(x, scale=scale, shift=1), (x * scale + 1).max((0, 1))),
        (poolkit.Pool("sum", **whole)(x, where=where), x.sum((0, 1), where=where)),
        (poolkit.Pool("var", **whole)(x), x.var((0, 1), "float64")),
    ]
    for actual, expected in results:
        numpy.testing.assert_allclose(actual[0, 0], expected, rtol=1e-5)


@pytest.mark.parametrize("family", ["rows", "doubling"])
def test_windows_that_slide_over_three_channels_agree_with_the_reference(family):
    devices, ran = itertools.cycle(map(cpu.Cpu, runnable())), 0
    for seed in range(12):
        case, rng = cases.draw(seed + 300 * len(family)), random.Random(seed)
        window = rng.choice([2, 3, 5] if family == "rows" else [11, 21])
        stride = rng.choice([1, 2, 3]) if family == "rows" else 1 + window // 20
        dilation = rng.choice([1, 1, 2])
        sides = rng.choice([0, window // 2]), window // 2
        across = padded_windows(rng.randrange(64, 140), window, stride, dilation, *sides)
        down = padded_windows(rng.randrange(4, 7), 3, 1, 1, 1, 1)
        shape = 1, 3, down.size, across.size
        problem = replace(case.problem, shape=shape, dims=(2, 3), axes=(down, across))
        case = replace(case, problem=problem, order=(0, 2, 3, 1), style="dense")
        bench = Bench(case, next(devices), shared=seed % 3 == 0)
        ran += any(family in str(step) for step in bench.steps())
        bench.check()
    assert ran >= 10


def test_each_of_three_channels_keeps_its_scale_along_a_row():
    x, scale = image("float32"), numpy.array([1, -2, 3], "float32")
    for pool in POOL, poolkit.Pool("max", 15, 1, 7, axes=1), poolkit.Pool("max", 2, axes=1):
        assert_same(pool(x, scale=scale), pool(x * scale), exact=True)


def test_the_second_pass_of_a_wide_mean_takes_a_row_of_pixels_as_one_run():
    x, pool = image("uint8", (400, 901, 3)), poolkit.Pool("avg", 15, 1, 7, axes=(0, 1))
    assert " 2 lanes" not in pool.explain(x)
    assert_same(pool(x), numpy.stack([pool(x[..., n].copy()) for n in range(3)], -1), exact=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("window", [3, 6, 10, 25, 49, 100, 127])
def test_a_mean_of_bytes_rounds_every_total_half_to_even(dtype, window):
    lowest = numpy.iinfo(dtype).min
    totals = numpy.arange(255 * window + 1)
    x = (totals[:, None] + numpy.arange(window)) // window + lowest
    assert (x.sum(1) == totals + lowest * window).all()
    y = poolkit.avg_pool(x.T.astype(dtype, "C"), window, axes=0, dtype=dtype)
    assert_same(y[0], x.mean(1).round().astype(dtype))


@pytest.mark.parametrize("shape", [(181, 182), (182, 182), (500, 700), (300, 300, 3)])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_global_variance_of_the_largest_bytes_does_not_overflow(shape, dtype):
    limits = numpy.iinfo(dtype)
    x = numpy.full(shape, limits.min or limits.max, dtype)
    x[7, 9] = 3
    pool = poolkit.Pool("var", output_size=1, axes=(0, 1))
    assert "narrow" in pool.explain(x)
    numpy.testing.assert_allclose(pool(x)[0, 0], x.var((0, 1), "float64"), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_sums_of_the_largest_integers_are_narrow_only_while_they_fit(dtype):
    limits, narrow = numpy.iinfo(dtype), []
    for shape in (256, 32768), (256, 32769), (256, 65535), (256, 65537), (1, 1 << 20):
        x = numpy.full(shape, limits.min or limits.max, dtype)
        pool = poolkit.Pool("sum", output_size=1, axes=1)
        narrow.append("narrow" in pool.explain(x))
        assert_same(pool(x), x.sum(1, keepdims=True), exact=True)
    assert any(narrow)


@pytest.mark.parametrize("step", [-1, 2, 3, 4])
def test_long_windows_are_read_from_a_view_with_no_copy(step):
    view = image("float32", (9, 1203 * abs(step)))[:, ::step]
    pools = [
        poolkit.Pool("max", (2, 40), return_indices=True, ceil_mode=True),
        poolkit.Pool("sum", output_size=(1, 2)),
    ]
    for pool, at_end in itertools.product(pools, (False, True)):
        x, _ = guarded_array(Layout(view.shape, view.strides, dtypes.FLOAT32), at_end, 1)
        x[...] = view
        assert "pass 1: taps" in pool.explain(x)
        numpy.testing.assert_array_equal(pool(x), pool(view.copy()))


@pytest.mark.parametrize("seed", range(3))
def test_a_long_window_over_a_short_row_reads_only_that_row(seed):
    case = cases.draw(seed, "avg", dtypes.FLOAT32)
    axes = (padded_windows(21, 700, 300, 1, 500, 500),)
    problem = replace(case.problem, shape=(1, 5, 21), dims=(2,), axes=axes)
    bench = Bench(replace(case, problem=problem, order=(0, 1, 2), style="dense"), cpu.host())
    kernel = bench.steps()[0].kernel
    assert isinstance(kernel, AlongTaps) and kernel.lanes <= 21
    bench.check()


@pytest.mark.parametrize("window", [9, 21])
def test_a_pooled_axis_of_three_keeps_its_counts_in_the_place_of_channels(window):
    case = cases.draw(0, "avg", dtypes.FLOAT32)
    axes = padded_windows(70, window, 1, 1, 0, 0), padded_windows(3, 13, 1, 1, 1, 11)
    reduction = Reduction("avg")
    problem = Problem((1, 2, 70, 3), (2, 3), axes, reduction, dtypes.FLOAT32, dtypes.FLOAT32)
    kept = [each for each in cpu.SCHEDULES if each.name in ("doubling", "rows", "general")]
    device = replace(cpu.host(), schedules=tuple(kept))
    bench = Bench(replace(case, problem=problem, order=(0, 1, 2, 3), style="dense"), device)
    assert bench.steps()[1].kernel.row.parts == 3
    bench.check()


@pytest.mark.parametrize(("shape", "order"), [((9, 3, 16, 16), LAST), ((4, 32, 9, 9), FIRST)])
def test_a_chain_takes_its_views_whole(monkeypatch, shape, order):
    monkeypatch.setattr(views, "_PIECE_BYTES", 1 << 12)
    axes = [padded_windows(size, 5, 1, 1, 2, 2) for size in shape[2:]]
    problem = Problem(shape, (2, 3), tuple(axes), Reduction("max"), dtypes.FLOAT32, dtypes.FLOAT32)
    levels = [image("float32", shape)]
    for _ in range(3):
        levels.append(_reference.forward(problem, levels[-1]))
    for style in "dense", "gapped":
        bench = Bench(cases.Case(0, problem, order, style), cpu.host())
        (y,) = bench.run(PyramidForward(problem, 3, 1), levels[0])
        assert_same(y, numpy.concatenate(levels, 1), exact=True)


def test_a_cropped_axis_keeps_a_negative_end_padding():
    axis = Windows(20, 9, 4, 2, after=-3)
    assert [axis.cropped(first, 3)[1].after for first in (0, 6)] == [0, -3]
