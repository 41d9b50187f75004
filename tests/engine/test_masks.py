"""Borders, masks and variances on each device's schedules, against the reference."""

import itertools
import math
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy
import pytest
from engine.test_prologue import H200, every_schedule, plan_of
from engine.test_schedules import CASES, DEVICES, FAMILIES, device_and_bench, forced
from support import cases, masks
from support.checks import assert_same

from poolkit import Pool, _reference
from poolkit._cpu.schedules.row_scans import RowScans
from poolkit._gpu.ptx import ptx
from poolkit._problem.axis import Bins, padded_windows
from poolkit._problem.borders import MODES
from poolkit._problem.dtypes import FLOAT32, FLOAT64, as_dtype
from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.problem import Problem, Reduction
from poolkit._stencil.parameters import abstract


def check(bench, case, device):
    try:
        return masks.check(bench(case, device, shared=case.seed % 3 == 0))
    except AssertionError as error:
        raise AssertionError(f"{case} on {device.name}") from error


def forward_steps(case, device):
    job = masks.job_of(case.problem, masks.mask_for(case.seed, case.problem.shape), train=False)
    return plan_of(job, case.order, device).steps


@pytest.mark.parametrize(("device", "schedule"), list(every_schedule()))
def test_schedule_counts_what_is_kept(device, schedule):
    family = "huge" if "scans" in schedule and device != "cpu" else FAMILIES.get(schedule)
    device, bench = device_and_bench(device)
    device, wanted, ran = forced(device, schedule), max(CASES // 12, 2), 0
    for seed in range(3000 * len(schedule), 3000 * len(schedule) + 400 * wanted):
        case = masks.draw(seed, masks.KINDS[seed % 7], False, True, family=family)
        if not (masks.is_quick(case, 1500) and case.style == "dense"):
            continue
        if any(step.schedule == schedule for step in forward_steps(case, device)):
            ran += schedule in check(bench, case, device)
        if ran == wanted:
            break
    assert ran == wanted


@pytest.mark.parametrize("kind", masks.KINDS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_reduction_with_borders(device, kind):
    device, bench = device_and_bench(device)
    seeds = itertools.count(50_000 + 1000 * masks.KINDS.index(kind))
    drawn = (masks.draw(seed, kind, True, seed % 2 == 0) for seed in seeds)
    bordered = (case for case in drawn if case.problem.borders and 0 not in case.problem.shape)
    # Each axis's strips have kernels of their own, so only a longer run takes more than two axes.
    most_axes = max(CASES // 12, 2)
    quick = (c for c in bordered if masks.is_quick(c, 1500) and len(c.problem.axes) <= most_axes)
    for case in itertools.islice(quick, max(CASES // 24, 1)):
        assert check(bench, case, device)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("device", DEVICES)
def test_padding_of_any_length(device, mode):
    device, bench = device_and_bench(device)
    for size, before, after in (1, 3, 2), (2, 9, 4), (7, 1, 7), (19, 21, 18):
        axis = padded_windows(size, 4, 1, 1, before, after)
        problem = Problem((2, 3, size), (2,), (axis,), Reduction("sum", cval=1), FLOAT32, FLOAT32)
        case = cases.Case(3 * size, replace(problem, borders=(mode,)), (0, 1, 2), "dense")
        assert check(bench, case, device)


@pytest.mark.parametrize(
    ("kind", "window", "size", "sides"),
    [
        ("avg", 33, 101, (32, 0)),
        ("std", 40, 67, (45, 3)),
        ("var", 64, 200, (0, 0)),
        ("std", 301, 120, (170, 170)),
    ],
)
def test_long_windows_that_count_are_scanned_in_vectors(kind, window, size, sides):
    device, bench = device_and_bench("cpu")
    axis, masked = padded_windows(size, window, 1, 1, *sides), kind != "var"
    reduction = Reduction(kind, skip_nan=masked, masked=masked, min_count=5 * masked)
    problem = Problem((1, 2, size), (2,), (axis,), reduction, FLOAT64, FLOAT64)
    case = cases.Case(window, problem, (0, 1, 2), "dense")
    assert [type(step.kernel) for step in forward_steps(case, device)] == [RowScans]
    check(bench, case, device)


@pytest.mark.parametrize("mode", ["constant", "mirror", "wrap"])
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_a_stream_of_sizes_shares_the_stencils_of_its_strips(device, mode):
    device, pool = device_and_bench(device)[0], Pool("avg", (3, 3), 1, 1, border=mode)

    def stencils(size):
        problem = pool._problem((2, 3, size, size), FLOAT32)
        plans = [plan_of(job(problem), range(4), device) for job in (Forward, Backward)]
        return {
            repr(abstract(step.kernel.stencil, False)[0]) for plan in plans for step in plan.steps
        }

    assert stencils(161) == stencils(177)


@pytest.mark.parametrize("kind", ["avg", "max", "var"])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_threads_share_the_columns_of_masked_tokens(device, kind):
    device, bench = device_and_bench(device)
    shape, reduction = (3, 70, 1600), Reduction(kind, masked=True)
    problem = Problem(shape, (1,), (Bins(70, 1),), reduction, FLOAT32, FLOAT32)
    x, where = cases.values(0, shape, FLOAT32), cases.values(1, (3, 70, 1), FLOAT32) > -1
    x, where[2] = numpy.where(where, x, math.nan), False
    bench = bench(cases.Case(1, problem, (0, 1, 2), "dense"), device)
    (y,) = bench.run(masks.job_of(problem, where, train=False), x, where)
    assert bench.ran == ["block_reduce"]
    assert_same(y, _reference.forward(problem, x, where))


IMAGES, TOKENS = (96, 3, 192, 640), (256, 512, 768)


def training_plans(pool, shape, dtype, mask=None):
    if mask:
        arrays = {"x": (shape, dtype), "where": (mask, "bool")}
        named = {name: SimpleNamespace(shape=s, dtype=d) for name, (s, d) in arrays.items()}
        forward = pool._fused_forward(named, train=True)
    else:
        forward = pool._forward(shape, as_dtype(dtype, "dtype"), train=True)
    jobs = forward, forward.gradient() if mask else Backward(forward.problem)
    return [plan_of(job, range(len(shape)), H200) for job in jobs]


@pytest.mark.parametrize(
    ("layer", "schedules", "most"),
    [
        ((Pool("avg", (3, 3), 1, 1, border="mirror"), IMAGES, "float32"), {"shared"}, (2, 2)),
        ((Pool("var", (7, 7), 1, 3), IMAGES, "float32"), {"shared", "chain"}, (2, 9)),
        (
            (Pool("avg", output_size=1, axes=1), TOKENS, "bfloat16", (256, 512, 1)),
            {"block_reduce", "channels"},
            (1.05, 1.05),
        ),
    ],
)
def test_an_h200_moves_few_bytes_in_kernels_that_assemble(layer, schedules, most, tmp_path):
    """`most` bounds each direction's traffic, in multiples of the bytes of x."""
    plans, size = training_plans(*layer), math.prod(layer[1]) * as_dtype(layer[2], "dtype").size
    large = set()
    for plan, bound in zip(plans, most, strict=True):
        traffic = {step: step.kernel.stencil.traffic for step in plan.steps}
        assert sum(traffic.values()) <= bound * size
        large |= {step.schedule for step in traffic if traffic[step] > size / 20}
    assert large == schedules
    if not shutil.which("ptxas"):
        pytest.skip("ptxas is not installed")
    for step in [step for plan in plans for step in plan.steps]:
        source = tmp_path / "kernel.ptx"
        source.write_text(ptx(abstract(step.kernel, True)[0], "kernel", H200.target))
        subprocess.run(["ptxas", "-arch=sm_90", source, "-o", tmp_path / "kernel.o"], check=True)
