"""Everyday problems on which a GPU would be far slower with another plan."""

import itertools
from dataclasses import replace

import numpy
import pytest
from engine.test_masks import check
from engine.test_prologue import H200
from engine.test_schedules import CASES, DEVICES, device_and_bench
from support import cases, masks

from poolkit import Pool
from poolkit._plan import Plan
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import alignment, dense

WHOLE, VOLUME = (Pool("avg", output_size=(1,) * rank) for rank in (2, 3))
ALL, FLIPPED, STEPPED, CROPPED = (
    slice(*ends) for ends in [[None], [-1, 0, -1], [0, -1, 2], [5, -5]]
)
STEPPED_PLANES = ALL, STEPPED, STEPPED


def schedules(pool, shape, dtype, index=()):
    """Those of a forward pass over a view of an aligned array, into a new one."""
    base = numpy.empty(shape, dtype)
    x = base[index]
    job = pool._forward(x.shape, as_dtype(x.dtype, "x"))
    (y,) = job.outputs
    strides = x.strides, dense(y.shape, range(x.ndim), y.dtype).strides
    aligns = alignment([x.ctypes.data - base.ctypes.data], 16), 16
    return [step.schedule for step in Plan(job, strides, H200, aligns).steps]


@pytest.mark.parametrize(
    ("pool", "shape", "dtype", "index", "expected"),
    [
        (Pool("avg", 50, 1), 500_000, "int16", FLIPPED, "general shared"),
        (Pool("avg", 100, 1), 500_000, "int16", (), "block_scans"),
        (Pool("avg", 100, 1), 8_000_000, "int16", (), "shared"),
        (Pool("max", 4000, 1), 8_000_000, "float32", (), "block_scans"),
        (Pool("avg", 365, 1, axes=0), (100_000, 60), "float64", (), "block_scans"),
        (Pool("lp", 40, 1, p=3), 8_000_000, "float64", (), "block_scans"),
        (Pool("lp", 40, 1, p=3, axes=1), (100_000, 64), "float64", (), "shared"),
        (Pool("max", output_size=(1, 1)), (192, 16, 16), "float32", STEPPED_PLANES, "block_reduce"),
        (WHOLE, (1920, 2560), "uint8", (STEPPED, STEPPED), "block_reduce block_reduce"),
        (WHOLE, (4096, 122, 122), "float32", (ALL, CROPPED, CROPPED), "block_reduce"),
        (Pool("max", output_size=1, axes=1), (10_000, 219), "uint64", (), "block_reduce"),
        (Pool("max", output_size=1, axes=1), (100_000, 219), "uint64", (), "shared"),
        (Pool("min", 1024, 256, axes=0), (280_000, 10), "int16", (), "block_reduce"),
        (Pool("avg", (4, 4, 4)), (44, 228, 228), "float64", (), "shared"),
        (Pool("lp", output_size=1, axes=0), (108, 16384), "float32", (), "block_reduce"),
        (
            VOLUME,
            (160, 648, 648),
            "uint8",
            (STEPPED,) * 3,
            "block_reduce block_reduce block_reduce",
        ),
        (Pool("median", (3, 3), 1, 1, border="mirror"), (99, 99), "uint8", (), "general selection"),
        (Pool("median", (17, 17), 1), (64, 64), "float64", (), "radix"),
        (Pool("median", (17, 17), 1), (256, 256), "float64", (), "selection"),
    ],
    ids=[
        "the copy of an unaligned view is aligned",
        "a moving window on a small array",
        "the same on a large one",
        "a very long moving window",
        "a moving window down a table",
        "costly reads",
        "costly reads of short lines",
        "few small planes",
        "parts keep a window's rows whole",
        "a cropped plane is too large for one thread",
        "few short rows",
        "many short rows",
        "frames of a table",
        "a short window is not split",
        "the columns of a small array take one launch",
        "a stepped volume goes an axis at a time",
        "a small array is padded whole",
        "few long medians",
        "many long medians",
    ],
)
def test_schedules(pool, shape, dtype, index, expected):
    assert schedules(pool, shape, dtype, index) == expected.split()


@pytest.mark.parametrize("kind", masks.KINDS)
@pytest.mark.parametrize("device", DEVICES[1:])
def test_small_arrays_with_borders(device, kind):
    device, bench = device_and_bench(device)
    device = replace(device, chip=device.chip._replace(small_traffic=H200.chip.small_traffic))
    seeds = itertools.count(70_000 + 1000 * masks.KINDS.index(kind))
    drawn = (masks.draw(seed, kind, True, seed % 2 == 0) for seed in seeds)
    quick = (
        c for c in drawn if c.problem.borders and all(c.problem.shape) and masks.is_quick(c, 1500)
    )
    for case in itertools.islice(quick, max(CASES // 8, 1)):
        assert check(bench, case, device)


@pytest.mark.parametrize(
    ("pool", "shape", "dtype", "schedule"),
    [
        (Pool("max", (255,), 1, 127), (1, 2, 2500), "float16", "block_scans"),
        (Pool("min", (256,), 1, [(3, 300)]), (1, 3, 1500), "float32", "block_scans"),
        (Pool("max", (700,), 3, 350), (1, 1, 5000), "uint8", "block_scans"),
        (Pool("avg", (76,), 1, "causal", nan="skip"), (2, 11, 700), "float64", "block_scans"),
        (Pool("std", (130,), 1), (1, 3, 900), "float32", "block_scans"),
        (Pool("lp", (32,), 1, p=3), (1, 1, 3000), "float64", "block_scans"),
        (Pool("max", (8, 8)), (2, 1, 20, 27), "float32", "block_reduce"),
        (Pool("avg", output_size=(2, 3)), (3, 1, 23, 14), "bfloat16", "block_reduce"),
        (Pool("max", (9, 6), (7, 5), 2), (1, 1, 30, 31), "int16", "block_reduce"),
    ],
)
@pytest.mark.parametrize("last", [False, True], ids=["channels first", "channels last"])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_small_arrays_in_several_blocks(device, last, pool, shape, dtype, schedule):
    device, bench = device_and_bench(device)
    device = replace(device, chip=H200.chip)
    order = (0, *range(2, len(shape)), 1) if last else tuple(range(len(shape)))
    case = cases.Case(len(shape) + last, pool._problem(shape, as_dtype(dtype, "x")), order, "dense")
    plain = pool.kind != "std"
    assert schedule in (bench(case, device).check() if plain else check(bench, case, device))


@pytest.mark.parametrize("kind", ["max", "avg", "lp"])
@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_view_that_is_pooled_whole_along_three_axes(device, kind):
    device, bench = device_and_bench(device)
    device = replace(device, chip=H200.chip)
    problem = Pool(kind, output_size=(1, 1, 1))._problem((1, 2, 20, 19, 70), as_dtype("f4", "x"))
    bench = bench(cases.Case(1, problem, tuple(range(5)), "gapped"), device)
    assert len([step for step in bench.steps() if step.rule_name.startswith("partial")]) >= 3
    bench.check()
