"""Pools with a prologue or a norm, on each device's schedules, against the reference."""

import itertools
import math
import re
import shutil
import subprocess
from dataclasses import replace

import numpy
import pytest
from engine.test_schedules import CASES, DEVICES, FAMILIES, device_and_bench, forced
from support import cases, prologues
from support.checks import Bench, assert_same

import poolkit
from poolkit import _reference
from poolkit._cpu.device import Cpu, host
from poolkit._cpu.targets import TARGETS
from poolkit._gpu.device import Gpu
from poolkit._gpu.kernel import Chip
from poolkit._gpu.ptx import ptx
from poolkit._gpu.targets import target_for
from poolkit._plan import Plan
from poolkit._problem.axis import Bins, padded_windows
from poolkit._problem.dtypes import BFLOAT16, FLOAT16, FLOAT32
from poolkit._problem.jobs import Spec
from poolkit._problem.layout import dense
from poolkit._problem.problem import Problem, Reduction
from poolkit._problem.prologue import ACTIVATIONS, FusedForward, Norm, Prologue
from poolkit._problem.pyramid import PyramidBackward, PyramidForward
from poolkit._stencil.parameters import abstract

FIRST, LAST = (0, 1, 2, 3), (0, 2, 3, 1)
CPU_SCHEDULES = ["slabs", "doubling", "scans", "taps", "rows", "channels", "general"]
GPU_SCHEDULES = ["block_scans", "scans", "block_reduce", "shared", "channels", "general"]
H200 = Gpu(0, "h200", target_for(90), Chip(132, 227 << 10, 132 << 17))


def plan_of(job, order, device):
    specs = *job.inputs, *job.outputs
    return Plan(job, [dense(spec.shape, order, spec.dtype).strides for spec in specs], device, 16)


def every_schedule():
    yield from (("cpu", name) for name in CPU_SCHEDULES)
    for name in GPU_SCHEDULES:
        yield "emulator", name
        yield pytest.param("gpu", name, marks=pytest.mark.gpu)


def check(bench, case, device):
    try:
        return prologues.check(bench(case, device, shared=case.seed % 3 == 0))
    except AssertionError as error:
        raise AssertionError(f"{case} on {device.name}") from error


@pytest.mark.parametrize(("device", "schedule"), list(every_schedule()))
def test_schedule_loads_the_operands(device, schedule):
    family = "huge" if "scans" in schedule and device != "cpu" else FAMILIES.get(schedule)
    device, bench = device_and_bench(device)
    device, wanted, ran = forced(device, schedule), max(CASES // 8, 1), 0
    for seed in range(1000 * len(schedule), 1000 * len(schedule) + 200 * wanted):
        case = prologues.trainable(cases.draw(seed, dtype=cases.FLOATS[seed % 4], family=family))
        problem = case.problem
        if math.prod(problem.out_shape[2:]) >= 1500 or case.style != "dense":
            continue
        drawn = prologues.draw(seed, problem.shape, problem.dims, problem.dtype)
        steps = plan_of(prologues.job_of(problem, *drawn), case.order, device).steps
        pooling = [step for step in steps if step.kernel.stencil.windowed]
        if any(step.schedule == schedule and step.kernel.stencil.uniforms for step in pooling):
            ran += schedule in check(bench, case, device)
        if ran == wanted:
            break
    assert ran == wanted


@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_reduction_with_each_float(device, kind):
    device, bench = device_and_bench(device)
    seeds = enumerate(cases.FLOATS * max(CASES // 24, 1), 7000 + 1000 * cases.KINDS.index(kind))
    drawn = [prologues.trainable(cases.draw(seed, kind, dtype)) for seed, dtype in seeds]
    assert sum(bool(check(bench, case, device)) for case in drawn) >= 3


def layer(shape, dtype, kind="max", window=3, stride=2):
    axes = [padded_windows(n, window, stride, 1, *[(window - 1) // 2] * 2) for n in shape[2:]]
    if window == shape[-1]:
        axes = [Bins(size, 1) for size in shape[2:]]
    return Problem(shape, (2, 3), tuple(axes), Reduction(kind), dtype, dtype)


def chain(problem, activation="relu", names=("scale", "shift"), norm=False, given=None):
    shape = (1, problem.shape[1], 1, 1)
    operands = tuple(Spec(name, shape, FLOAT32) for name in names)
    norm = Norm(shape, 1e-5, given) if norm else None
    prologue = Prologue(ACTIVATIONS[activation], operands, norm)
    return FusedForward(problem, train=True, prologue=prologue)


@pytest.mark.parametrize(
    ("problem", "order", "activation"),
    [
        (layer((3, 8, 9, 10), FLOAT32), FIRST, "relu"),
        (layer((3, 8, 9, 10), BFLOAT16), LAST, "relu"),
        (layer((9, 24, 31, 30), FLOAT16, window=2), LAST, "relu6"),
        (layer((70, 4, 20, 20), BFLOAT16, window=20), FIRST, "relu"),
        (layer((40, 3, 48, 48), FLOAT16, "avg", 48), FIRST, "relu6"),
        (layer((2, 16, 130, 130), FLOAT32, "avg", 130), LAST, "silu"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_batch_norm(device, problem, order, activation):
    device, bench = device_and_bench(device)
    bench = bench(cases.Case(5, problem, order, "dense"), device)
    job, dtype = chain(problem, activation, norm=True), problem.dtype
    x = cases.values(0, problem.shape, dtype)
    scale, shift = (cases.values(seed, job.inputs[1].shape, FLOAT32) for seed in (1, 2))
    y, *_, mean, variance = outputs = bench.run(job, x, scale, shift)
    wide, others = x.astype("float64"), {"axis": (0, 2, 3), "keepdims": True}
    prologues.assert_near(mean, wide.mean(**others), FLOAT32)
    prologues.assert_near(variance, wide.var(**others), FLOAT32, size=10)
    inverse = 1 / numpy.sqrt(wide.var(**others) + 1e-5)
    standard = (wide - wide.mean(**others)) * inverse
    joint = {"scale": scale * inverse, "shift": shift - wide.mean(**others) * scale * inverse}
    pooled = _reference.prologue(x, **joint, activation=activation)
    prologues.assert_near(y, _reference.forward(problem, pooled), dtype)

    dy, gradient = cases.values(3, problem.out_shape, dtype), job.gradient()
    dx, dscale, dshift = bench.run(gradient, dy, *job.kept(gradient, [x, scale, shift, *outputs]))
    dz = _reference.backward(problem, pooled, dy)
    scaled, of_joint, of_shift = _reference.prologue_backward(dz, x, **joint, activation=activation)
    of_scale = (of_joint - wide.mean(**others) * of_shift) * inverse
    through_moments = joint["scale"] * (of_shift + standard * of_scale) * x.shape[1] / x.size
    prologues.assert_near(dx, scaled - through_moments, dtype)
    prologues.assert_near(dscale, of_scale, dtype)
    prologues.assert_near(dshift, of_shift, dtype)


@pytest.mark.parametrize(
    ("dtype", "order", "activation", "given"),
    [
        (FLOAT32, FIRST, "relu", None),
        (BFLOAT16, LAST, "relu", (FLOAT32, FLOAT32)),
        (FLOAT16, LAST, "elu", None),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_an_infinite_element_wins_several_windows(device, dtype, order, activation, given):
    device, bench = device_and_bench(device)
    problem = layer((2, 5, 6, 7), dtype)
    bench = bench(cases.Case(5, problem, order, "dense"), device, shared=dtype is BFLOAT16)
    job, ones = (
        chain(problem, activation, norm=bool(given), given=given),
        numpy.ones((1, 5, 1, 1), "f"),
    )
    x, dy = cases.values(0, problem.shape, dtype), cases.values(1, problem.out_shape, dtype)
    # Windows (1, 1) to (2, 2) share this element. In the last channel it stays finite.
    x[1, :4, 3, 3] = [math.inf, math.inf, math.inf, math.nan]
    dy[1, :4, 1:, 1:3] = numpy.reshape(
        [2, -1, 0, 0, 1, -2, 0, 0, 1, -1, 2, -2, 1, 1, 1, 1], (4, 2, 2)
    )
    inputs = [x, ones, 0 * ones, *([0 * ones, ones - 1e-5] if given else [])]
    arrays, gradient = [*inputs, *bench.run(job, *inputs)], job.gradient()
    _, dscale, dshift = bench.run(gradient, dy, *job.kept(gradient, arrays))
    dz = _reference.backward(problem, _reference.prologue(x, activation=activation), dy)
    with numpy.errstate(invalid="ignore"):
        _, *expected = _reference.prologue_backward(dz, x, ones, 0 * ones, activation)
    assert dscale.ravel()[:2].tolist() == [math.inf, -math.inf] and numpy.isfinite(dscale[0, 2])
    prologues.assert_near(dscale, expected[0], dtype)
    prologues.assert_near(dshift, expected[1], dtype)


@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("device", DEVICES)
def test_moments_do_not_depend_on_the_offset(device, order):
    device, bench = device_and_bench(device)
    problem = layer((5, 4, 37, 37), FLOAT32, "avg", 37)
    x = (101325 + 5 * numpy.random.default_rng(0).standard_normal(problem.shape)).astype("float32")
    x[:, 1] = 1e30
    bench = bench(cases.Case(5, problem, order, "dense"), device)
    _, mean, variance = bench.run(chain(problem, names=(), norm=True), x)
    expected = (x - x[:1, :, :1, :1]).astype("float64").var((0, 2, 3))
    numpy.testing.assert_allclose(variance.ravel(), expected, rtol=1e-6)
    numpy.testing.assert_allclose(mean.ravel(), x.astype("float64").mean((0, 2, 3)), rtol=1e-7)


@pytest.mark.parametrize(
    ("problem", "order"),
    [
        (layer((2, 19, 9, 7), FLOAT32, window=5, stride=1), FIRST),
        (layer((2, 3, 5, 7), FLOAT16, window=3, stride=1), FIRST),
        (layer((2, 12, 6, 8), BFLOAT16, window=7, stride=1), LAST),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_pyramid(device, problem, order):
    """Its parts start at addresses that are less aligned than the whole."""
    device, bench = device_and_bench(device)
    bench = bench(cases.Case(5, problem, order, "dense"), device)
    parts = [cases.values(0, problem.shape, problem.dtype)]
    parts += [_reference.forward(problem, parts[-1])]
    parts += [_reference.forward(problem, parts[-1])]
    y, *winners = bench.run(PyramidForward(problem, 2, 1, train=True), parts[0])
    assert_same(y, numpy.concatenate(parts, 1), exact=True)
    dy = cases.values(1, y.shape, problem.dtype)
    *earlier, expected = numpy.split(dy, 3, 1)
    for part, direct in zip(parts[1::-1], earlier[::-1], strict=True):
        expected = _reference.backward(problem, part, expected) + direct
    assert_same(bench.run(PyramidBackward(problem, 2, 1), dy, *winners)[0], expected)


def test_small_planes_are_transposed_with_their_operands():
    problem = layer((3, 37, 9, 10), FLOAT32, window=5, stride=1)
    assert "transpose in" in str(plan_of(chain(problem), FIRST, host()))
    for seed in range(4):
        assert "slabs" in check(Bench, cases.Case(seed, problem, FIRST, "dense"), host())


def reads_of_x(plan, job):
    names = [spec.name for spec in job.inputs]
    slot = 2 + names.index("x") if "x" in names else None
    # A recount reads x only after a NaN.
    sweeps = [step for step in plan.steps if step.rule_name != "recount"]
    return sum(any(ref.slot == slot for ref in step.kernel.stencil.refs) for step in sweeps)


@pytest.mark.parametrize("order", [FIRST, LAST])
@pytest.mark.parametrize("device", [Cpu(next(iter(TARGETS))), H200], ids=lambda device: device.name)
def test_chains_stay_on_tuned_schedules_and_read_x_seldom(device, order):
    problem, seen = layer((32, 64, 112, 112), BFLOAT16), 0
    # A job, whether its operands' gradients are wanted, and its reads of x forward and backward.
    for job, of_operands, reads in [
        (chain(problem, names=()), False, [1, 0]),
        (chain(problem, norm=True, given=(FLOAT32, FLOAT32)), False, [1, 0]),
        (chain(problem, names=("shift",)), True, [1, 0]),
        (chain(problem), True, [1, 1]),
        (chain(problem, norm=True), True, [2, 1]),
        (chain(layer(problem.shape, FLOAT32, "avg", 2), "silu"), True, [1, 2]),
    ]:
        for each, expected in zip([job, job.gradient(of_operands)], reads, strict=True):
            plan = plan_of(each, order, device)
            assert reads_of_x(plan, each) == expected
            assert plan.scratch < 0.6 * math.prod(problem.shape)
            large = [step for step in plan.steps if step.kernel.stencil.traffic > 8 << 20]
            assert large and "general" not in [step.schedule for step in large], str(plan)
            seen += 1
    assert seen == 12


def test_a_tile_loads_each_operand_once():
    problem = layer((2, 64, 56, 56), FLOAT32)
    device = Cpu(next(iter(TARGETS)))
    for order in FIRST, LAST:
        (step,) = plan_of(chain(problem), order, device).steps
        code = step.code(device, "llvm")
        loads = re.findall(r"= load (?:<\d+ x )?float.*", code)
        (plain,) = plan_of(chain(problem, names=()), order, device).steps
        assert (
            len(loads)
            == len(re.findall(r"= load (?:<\d+ x )?float", plain.code(device, "llvm"))) + 2
        )


@pytest.mark.parametrize("generation", [75, 90])
def test_gpu_code_has_no_undefined_symbol_and_assembles(generation, tmp_path):
    device, count = replace(H200, target=target_for(generation)), 0
    layers = zip(cases.FLOATS, ["elu", "relu6", "tanh", "relu"], itertools.cycle([FIRST, LAST]))
    for dtype, activation, order in layers:
        problem = layer((4, 16, 24, 24), dtype)
        job = chain(problem, activation, norm=True)
        frozen = chain(problem, activation, norm=True, given=(dtype, dtype))
        jobs = job, job.gradient(), frozen.gradient()
        for step in [step for each in jobs for step in plan_of(each, order, device).steps]:
            text = ptx(abstract(step.kernel, count % 2 == 0)[0], "kernel", device.target)
            assert not re.findall(r"\.func|\bcall\b", text)
            if shutil.which("ptxas"):
                (tmp_path / "kernel.ptx").write_text(text)
                command = ["ptxas", "-O0", f"-arch=sm_{generation}", "kernel.ptx"]
                subprocess.run(command, cwd=tmp_path, check=True)
            count += 1
    assert count > 30


def test_a_saturated_activation_passes_on_a_nan_gradient_and_a_clipped_one_does_not():
    x, dy = numpy.array([[-numpy.inf, numpy.nan]], "float32"), numpy.ones((1, 1), "float32")
    for activation, expected in ("tanh", numpy.nan), ("relu", 0):
        dx = poolkit.Pool("lp", 2, axes=1, p=3, activation=activation).vjp(x)[1](dy)
        spoilt = numpy.full_like(x, numpy.nan)
        specified = _reference.prologue_backward(spoilt, x, activation=activation)[0]
        numpy.testing.assert_equal([dx[0, 0], specified[0, 0]], [expected] * 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("stride", "dilation"), [(2, 3), (3, 2)])
def test_a_scales_gradient_has_a_kernel_for_any_dilated_window(device, stride, dilation):
    axes = (padded_windows(30, 3, stride, dilation, 2, 0),)
    problem = Problem((2, 3, 30), (2,), axes, Reduction("max"), FLOAT32, FLOAT32)
    target, make = device_and_bench(device)
    bench = make(cases.Case(0, problem, (0, 1, 2), "dense"), target, shared=True)
    x = cases.values(0, problem.shape, FLOAT32)
    operands = {"scale": numpy.array([[[1], [-2], [4]]], "float32")}
    job = prologues.job_of(problem, None, operands)
    inputs, gradient = [x, *operands.values()], job.gradient()
    y, *kept = bench.run(job, *inputs)
    dx, dscale = bench.run(gradient, y, *job.kept(gradient, [*inputs, y, *kept]))
    prologues.check_gradients(problem, None, x, operands, y, dx, {"scale": dscale})
