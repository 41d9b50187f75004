"""What plans promise beside their results."""

import itertools
import math
import os
import random
from dataclasses import replace

import numpy
import pytest
from support import cases
from support.checks import Bench, assert_same
from support.emulator import emulator

import poolkit
from poolkit._cpu.device import host
from poolkit._cpu.schedules import bands, slabs
from poolkit._gpu.kernel import Chip
from poolkit._plan import Plan, program
from poolkit._problem.dtypes import FLOAT16, FLOAT32, UINT8
from poolkit._problem.jobs import Backward, Blend, Forward
from poolkit._problem.layout import dense
from poolkit._stencil.parameters import abstract


def plan_of(job, device):
    specs = [*job.inputs, *job.outputs]
    strides = [dense(spec.shape, range(len(spec.shape)), spec.dtype).strides for spec in specs]
    return Plan(job, strides, device, 16)


def passes_of(planned):
    """The stencil of each pass, also of those that share a kernel of `bands`."""
    kernels = [step.kernel for step in planned.steps]
    stages = [[stage.work.kernel for stage in getattr(each, "stages", ())] for each in kernels]
    return [
        each.stencil
        for kernel, own in zip(kernels, stages, strict=True)
        for each in own or [kernel]
    ]


def plan(pool, shape, device, dtype=FLOAT32):
    return plan_of(pool._forward(shape, dtype), device)


@pytest.mark.parametrize("device", [host, emulator])
@pytest.mark.parametrize(
    ("kind", "options", "dtype", "state_bytes"),
    [
        ("max", {}, FLOAT32, 4),
        ("max", {"return_indices": True}, FLOAT32, 12),
        ("avg", {}, FLOAT16, 4),
        ("avg", {"nan": "skip"}, FLOAT32, 16),
        ("lp", {}, FLOAT32, 8),
    ],
)
@pytest.mark.parametrize(
    ("shape", "window", "padding"),
    [
        ((2000, 2000), 101, "same"),
        ((2000, 2000), 301, "same"),
        ((2000, 2000), 301, 300),
        ((2000, 200), 101, (0, 10**6)),
        ((200, 200, 200), 101, "same"),
        ((900, 900, 1), 101, "same"),
        ((2000000, 1), 3001, "same"),
    ],
)
def test_scratch_is_one_state_an_element(
    device, kind, options, dtype, state_bytes, shape, window, padding
):
    pool = poolkit.Pool(kind, (window,) * len(shape), 1, padding, **options)
    planned = plan(pool, shape, device(), dtype)
    threads_own = max(step.kernel.workspace for step in planned.steps) * (device is host)
    assert planned.scratch - threads_own <= state_bytes * math.prod(shape) + 512
    # A thread's rows grow with the window.
    assert threads_own <= os.cpu_count() << (21 if window == 3001 else 20)
    assert padding != "same" or all(len(each.windowed) == 1 for each in passes_of(planned))


@pytest.mark.parametrize("device", [host, emulator])
def test_slices_give_the_whole_pass_results(device, monkeypatch):
    monkeypatch.setattr(program, "SMALL_SCRATCH", 0)
    monkeypatch.setattr(slabs, "_CACHE_BUDGET", 0)
    monkeypatch.setattr(bands, "_RING_BUDGET", 0)
    drawn = (cases.draw(seed, family="long") for seed in range(3000))
    small = (case for case in drawn if math.prod(case.problem.out_shape[2:]) < 1500)
    chosen = (case for case in small if is_sliced(case, device()))
    ran = [Bench(case, device(), case.seed % 2).check() for case in itertools.islice(chosen, 6)]
    assert len(ran) == 6


@pytest.mark.parametrize(
    ("kind", "options"),
    [("max", {"return_indices": True}), ("avg", {"nan": "skip"}), ("std", {"ceil_mode": True})],
)
def test_rows_too_wide_for_rings_are_sliced_to_fit(kind, options, monkeypatch):
    pool = poolkit.Pool(kind, (15, 17), 1, "same", **options)
    x = numpy.random.default_rng(0).integers(0, 999, (67, 3001)).astype("float32")
    whole = pool(x[None])
    monkeypatch.setattr(program, "_CACHED_SCRATCH", 0)
    monkeypatch.setattr(bands, "MOST_WORKSPACE", 1 << 18)
    explanation = pool.explain(x)
    assert explanation.count(": bands (") == explanation.count("\npass ") > 1
    assert_same(numpy.squeeze(pool(x)), numpy.squeeze(whole))


def is_sliced(case, device):
    problem = case.problem
    if len(problem.axes) < 2 or not math.prod(problem.shape) < math.prod(problem.out_shape):
        return False
    return len(plan_of(Forward(problem), device).steps) in range(4, 9)


@pytest.mark.parametrize("device", [host, emulator])
@pytest.mark.parametrize(
    ("pool", "blend"),
    [
        (poolkit.Pool("max", (101, 101), 1, "same", dilation=3), Blend.PLAIN),
        (poolkit.Pool("max", (101, 101), 1, "same"), Blend.ADD),
        (poolkit.Pool("lp", (101, 101), 1, "same", p=math.inf), Blend.PLAIN),
    ],
)
def test_a_long_max_gradient_does_not_test_each_tap(device, pool, blend):
    job = Backward(pool._forward((900, 900), FLOAT32).problem, blend=blend)
    planned = plan_of(job, device())
    if planned.steps[-1].schedule == "bands":
        assert [each.volume for each in passes_of(planned)] == [4, 4, 8] * 2
    else:
        assert sum(step.schedule in ("argmax_runs", "scatter") for step in planned.steps) == 2


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_one_large_plane_is_shared_out(kind):
    pool = poolkit.Pool(kind, output_size=1)
    assert plan(pool, (4096, 4096), host()).steps[0].kernel.units >= 64
    assert plan(pool, (4096, 4096), emulator()).steps[0].kernel.blocks >= 4


@pytest.mark.parametrize("pool", [poolkit.Pool("max", (3, 3), 2, 1), poolkit.Pool("avg", (2, 2))])
@pytest.mark.parametrize(("planes", "most"), [(3, 8), (64, 16)])
def test_a_stream_of_sizes_shares_gpu_kernels(pool, planes, most):
    """Only large passes have their tiles fitted to their sizes."""
    rng, card = random.Random(0), replace(emulator(), chip=Chip(132, 227 << 10, 132 << 17))
    shapes = [(planes, rng.randint(40, 800), rng.randint(40, 800)) for _ in range(50)]
    kernels = [plan(pool, shape, card).steps[0].kernel for shape in shapes]
    assert len({repr(abstract(kernel, specialise=False)[0]) for kernel in kernels}) <= most


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, UINT8])
@pytest.mark.parametrize("kind", ["max", "sum"])
def test_small_windows_take_at_most_1_mb_a_thread(kind, dtype):
    sizes = [(20, 20), (400, 24), (230, 230), (2000, 2000), (30, 30, 20)]
    for size, window in itertools.product(sizes, (2, 3, 5)):
        if window ** len(size) <= 27:
            planned = plan(poolkit.Pool(kind, (window,) * len(size), 1), (64, *size), host(), dtype)
            (step,) = planned.steps
            assert planned.scratch == step.kernel.workspace
            assert step.kernel.thread_bytes <= 1 << 20
