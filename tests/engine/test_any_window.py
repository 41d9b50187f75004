"""A stream of window sizes shares kernels, which give the same bits as specialised ones."""

import itertools
import math
from dataclasses import replace

import numpy
import pytest
from engine.test_plans import plan_of
from support import cases
from support.checks import Bench
from support.emulator import Emulator, emulator

import poolkit
from poolkit._cpu.device import Cpu, host
from poolkit._gpu.candidates import only_loops
from poolkit._gpu.device import Gpu
from poolkit._gpu.kernel import Chip
from poolkit._gpu.ptx import ptx
from poolkit._gpu.targets import target_for
from poolkit._native.launches import Launch
from poolkit._plan.plan import FIRST_WINDOWS, HOT_CALLS, forget_shapes
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.jobs import Backward, Forward
from poolkit._stencil.parameters import abstract


def card():
    """The emulator, with the sizes of an H200."""
    return replace(emulator(), chip=Chip(132, 227 << 10, 132 << 17))


def problem_of(kind, shape, window, stride, padding, dtype="float32", **options):
    """The first two axes are pooled, or the only one. A stride of None is the window's length."""
    axes = range(min(len(shape), 2))
    pool = poolkit.Pool(kind, [window for _ in axes], stride, padding, axes=(*axes,), **options)
    return pool._forward(shape, as_dtype(dtype, "dtype")).problem


@pytest.fixture
def templates(monkeypatch):
    """The kernels that plans ask for, of which none is compiled."""
    asked = []

    def launch(device, label, kernel, template, arguments):
        asked.append(repr(template))
        return Launch()

    monkeypatch.setattr(Cpu, "launch", launch)
    monkeypatch.setattr(Emulator, "launch", launch)
    forget_shapes()
    yield asked
    forget_shapes()


@pytest.mark.parametrize("device", [host, card])
@pytest.mark.parametrize(
    ("kind", "shape", "stride", "padding", "most"),
    [
        ("max", (10000,), 1, 0, 20),
        ("min", (10000,), 1, "causal", 20),
        ("avg", (10000,), 1, "same", 20),
        ("sum", (10000,), None, 0, 20),
        ("std", (10000,), None, "same", 20),
        ("lp", (10000,), 1, "causal", 20),
        ("max", (256, 256), 1, "same", 40),
        ("avg", (256, 256), 1, 0, 40),
        ("sum", (256, 256), None, "same", 40),
    ],
)
def test_200_windows_need_few_kernels(templates, device, kind, shape, stride, padding, most):
    for window in range(2, 202):
        plan_of(Forward(problem_of(kind, shape, window, stride, padding)), device()).prepare()
    assert len(templates) >= 200
    assert len(set(templates)) <= most


@pytest.mark.parametrize(
    ("kind", "shape", "stride", "most"),
    [("median", (10000,), 1, 25), ("mode", (10000,), None, 45), ("avg", (32, 32), 1, 25)],
)
def test_small_arrays_spare_a_cpu_straight_line_code(templates, kind, shape, stride, most):
    for window in range(2, 202):
        plan_of(Forward(problem_of(kind, shape, window, stride, "same")), host()).prepare()
    assert len(set(templates)) <= most


def test_first_windows_and_hot_ones_are_specialised(templates):
    plans = [plan_of(Forward(problem_of("max", (999,), n, 1, 0)), host()) for n in range(20, 30)]
    own = [repr(abstract(plan.steps[0].kernel, specialise=True)[0]) for plan in plans]
    for plan in plans:
        plan.prepare()
    assert templates[:FIRST_WINDOWS] == own[:FIRST_WINDOWS]
    assert len(set(templates[FIRST_WINDOWS:])) == 1
    plans[-1].table.calls += HOT_CALLS
    plans[-1].prepare()
    assert templates[-1] == own[-1]


def run(job, device, inputs, generic):
    plan = plan_of(job, device)
    assert any(step.kernel.takes_any_window for step in plan.steps)
    forget_shapes()
    plan.compile(*[0, 0] if generic else [math.inf, math.inf])
    outputs = [numpy.zeros(spec.shape, spec.dtype.numpy) for spec in job.outputs]
    scratch = numpy.zeros(plan.scratch + 16, "uint8")
    plan.run([array.ctypes.data for array in [*inputs, *outputs]], scratch.ctypes.data)
    return outputs


@pytest.mark.parametrize("device", [host, card])
@pytest.mark.parametrize(
    ("kind", "shape", "window", "stride", "padding", "options"),
    [
        ("avg", (999,), 27, 1, "same", {}),
        ("avg", (999,), 300, 1, "causal", {"min_count": 200}),
        ("sum", (999,), 75, 2, 0, {}),
        ("max", (999,), 75, 1, "same", {}),
        ("std", (999,), 45, 1, "causal", {"min_count": 40}),
        ("lp", (999,), 45, None, "same", {"p": 1.5}),
        ("median", (999,), 301, 1, "same", {}),
        ("avg", (90, 90), 21, 1, 0, {"dtype": "float16"}),
        ("avg", (90, 90), 37, None, 0, {}),
        ("var", (80, 80, 8), 35, 1, "same", {}),
    ],
)
def test_results_repeat_bit_for_bit(device, kind, shape, window, stride, padding, options):
    problem = problem_of(kind, shape, window, stride, padding, **options)
    rng = numpy.random.default_rng(0)
    x, dy = (rng.normal(size=n).astype(problem.dtype.numpy) for n in (shape, problem.out_shape))
    results = []
    for generic in False, True:
        y, *winners = run(Forward(problem, train=True), device(), [x], generic)
        residual = [x] if problem.residual == "input" else winners
        (dx,) = run(Backward(problem), device(), [dy, *residual], generic)
        assert numpy.nan_to_num(dx).any()
        results.append([array.tobytes() for array in (y, dx, *winners)])
    assert results[0] == results[1]


def test_a_gpus_plain_loops_give_the_references_results():
    drawn = (cases.draw(seed, family="long") for seed in itertools.count())
    quick = (case for case in drawn if 0 < math.prod(case.problem.out_shape) < 3000)
    looped = 0
    for case in itertools.islice(quick, 12):
        bench = Bench(case, card(), shared=True)
        looped += any(only_loops(step.kernel.stencil, card().chip) for step in bench.steps())
        bench.check()
    assert looped >= 8


@pytest.mark.parametrize("kind", ["max", "avg", "std", "median"])
def test_kernels_for_any_window_compile_for_a_gpu(kind):
    gpu = Gpu(0, "h200", target_for(90), card().chip)
    for window, stride in (301, 1), (301, None):
        problem = problem_of(kind, (9999,), window, stride, "same")
        steps = [*plan_of(Forward(problem), gpu).steps, *plan_of(Backward(problem), gpu).steps]
        kernels = [step.kernel for step in steps if step.kernel.takes_any_window]
        assert kernels
        for kernel in kernels:
            assert "st.global" in ptx(abstract(kernel, False, True)[0], "kernel", gpu.target)


def test_a_variance_repeats_where_only_the_specialised_kernel_knows_its_taps_to_be_real():
    job = Forward(problem_of("var", (33, 33, 3), 22, 14, 0, "float64"))
    for x in numpy.random.default_rng(0).normal(size=(30, 33, 33, 3)):
        specialised, generic = (run(job, host(), [x], generic)[0] for generic in (False, True))
        assert specialised.tobytes() == generic.tobytes()
