"""Borders that a pass resolves as it reads, on each device's schedules, against the reference."""

import random
from dataclasses import replace

import pytest
from engine.test_masks import IMAGES, check, forward_steps
from engine.test_prologue import H200, every_schedule, plan_of
from engine.test_schedules import CASES, DEVICES, device_and_bench, forced
from support import cases, masks
from support.checks import assert_same

from poolkit import Pool, _reference
from poolkit._cpu.device import host
from poolkit._problem.axis import padded_windows
from poolkit._problem.borders import MODES
from poolkit._problem.dtypes import DTYPES, FLOAT32, mean_dtype
from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.problem import Problem, Reduction

# These take a long run of taps as vectors, so their borders go to strips.
ALONG_TAPS = "taps", "block_reduce"


def as_filter(case):
    """The case with an output for each input, and most of its windows centred."""
    rng, axes = random.Random(case.seed), []
    for axis in case.problem.axes:
        window = axis.window | 1 if rng.random() < 0.8 else axis.window
        span = axis.dilation * (window - 1)
        before = span // 2 if rng.random() < 0.85 else rng.randint(0, span)
        axes.append(padded_windows(axis.size, window, 1, axis.dilation, before, span - before))
    return replace(case, problem=replace(case.problem, axes=tuple(axes)))


@pytest.mark.parametrize(
    ("device", "schedule"),
    [each for each in every_schedule() if getattr(each, "values", each)[1] not in ALONG_TAPS],
)
def test_schedule_resolves_a_border(device, schedule):
    long = "long" if device == "cpu" else "huge"
    family = long if schedule in ("doubling", "scans", "block_scans") else None
    device, bench = device_and_bench(device)
    device, wanted, ran = forced(device, schedule), max(CASES // 12, 2), 0
    for seed in range(7000 * len(schedule), 7000 * len(schedule) + 1000 * wanted):
        case = masks.draw(seed, masks.KINDS[seed % 7], True, seed % 5 == 0, family=family)
        if not (case.problem.borders and masks.is_quick(case, 1500)):
            continue
        case = as_filter(case) if seed % 4 else case
        steps = forward_steps(case, device)
        if any(step.schedule == schedule and step.kernel.stencil.has_border for step in steps):
            ran += bool(check(bench, case, device))
        if ran == wanted:
            break
    assert ran == wanted


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("device", DEVICES)
def test_a_filter_and_its_gradient(device, mode):
    """The plane spans several of a GPU's blocks, and the last of them has a single row."""
    device, bench = device_and_bench(device)
    axes = padded_windows(29, 5, 1, 1, 2, 2), padded_windows(70, 3, 1, 1, 1, 1)
    kinds = (
        ["max", "avg", "var"]
        if mode == "mirror" or device.name.startswith("cuda")
        else ["max", "avg"]
    )
    for seed, kind in enumerate(kinds, 3 * MODES.index(mode)):
        reduction, order = Reduction(kind, cval=1), (0, 2, 3, 1) if seed % 4 == 3 else (0, 1, 2, 3)
        problem = Problem((1, 3, 29, 70), (2, 3), axes, reduction, FLOAT32, FLOAT32, (mode, mode))
        assert check(bench, cases.Case(seed + seed // 3, problem, order, "dense"), device)


@pytest.mark.parametrize(
    ("kind", "borders"),
    [("max", ("mirror", "reflect")), ("avg", ("reflect", "mirror")), ("avg", ("mirror", "wrap"))],
)
@pytest.mark.parametrize("device", DEVICES)
def test_crowded_windows_whose_axes_share_a_kernel(device, kind, borders):
    device, bench = device_and_bench(device)
    chains = device.target.is_gpu and "wrap" not in borders
    device = forced(device, "chain") if chains else device
    axes = padded_windows(40, 7, 1, 1, 3, 3), padded_windows(150, 7, 1, 1, 3, 3)
    problem = Problem((1, 2, 40, 150), (2, 3), axes, Reduction(kind), FLOAT32, FLOAT32, borders)
    ran = check(bench, cases.Case(1, problem, (0, 1, 2, 3), "dense"), device)
    assert ran and (not chains or ran[:2] == ["chain", "chain"])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float16", "float64"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_cval_whose_top_bit_is_set(device, dtype):
    (device, bench), dtype = device_and_bench(device), DTYPES[dtype]
    axes, cval = (padded_windows(9, 3, 2, 1, 3, 1),), 200 if dtype.lowest == 0 else -3
    for kind, result in ("min", dtype), ("avg", mean_dtype(dtype)):
        problem = Problem((1, 2, 9), (2,), axes, Reduction(kind, cval=cval), dtype, result)
        case = cases.Case(1, replace(problem, borders=("constant",)), (0, 1, 2), "dense")
        x = cases.values(0, problem.shape, dtype)
        (y,) = bench(case, device).run(Forward(case.problem), x)
        assert_same(y, _reference.forward(case.problem, x))


@pytest.mark.parametrize(
    ("kind", "side", "mode"),
    [
        *[("avg", 3, mode) for mode in MODES],
        *[("max", 7, mode) for mode in ("nearest", "reflect", "mirror")],
        ("max", 3, "wrap"),
        ("var", 5, "mirror"),
    ],
)
@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_filters_border_adds_no_pass(on_gpu, kind, side, mode):
    def passes(border):
        problem = Pool(kind, (side, side), 1, side // 2, border=border)._problem(IMAGES, FLOAT32)
        jobs = Forward(problem), Forward(problem, train=True), Backward(problem)
        return [len(plan_of(job, range(4), H200 if on_gpu else host()).steps) for job in jobs]

    assert passes(mode) == passes(None)


@pytest.mark.parametrize("kind", ["sum", "max", "median"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_border_beside_axes_that_are_pooled_whole(device, kind):
    device, bench = device_and_bench(device)
    axes = padded_windows(6, 3, 1, 1, 1, 1), padded_windows(3, 3, 1), padded_windows(5, 5, 1)
    mode, cval = ("reflect", 0) if kind == "median" else ("constant", 1000)
    reduction, borders = Reduction(kind, cval=cval), (mode, None, None)
    problem = Problem((1, 2, 6, 3, 5), (2, 3, 4), axes, reduction, FLOAT32, FLOAT32, borders)
    x = cases.values(0, problem.shape, FLOAT32)
    (y,) = bench(cases.Case(1, problem, (0, 1, 2, 3, 4), "dense"), device).run(Forward(problem), x)
    assert_same(y, _reference.forward(problem, x))
