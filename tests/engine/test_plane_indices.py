"""A max's gradient from indices in the plane, against the reference."""

import math
import shutil
import subprocess
from dataclasses import replace

import numpy
import pytest
from support import cases
from support.checks import Bench, assert_same
from support.emulator import emulator
from support.gpu import GpuBench

from poolkit import Pool, _reference
from poolkit._cpu.device import host
from poolkit._gpu.device import Gpu, gpu_at
from poolkit._gpu.kernel import Chip
from poolkit._gpu.ptx import ptx
from poolkit._gpu.targets import GENERATIONS, target_for
from poolkit._plan import Plan
from poolkit._problem.dtypes import FLOAT16, FLOAT32, FLOAT64
from poolkit._problem.layout import dense
from poolkit._problem.plane_indices import BackwardFromIndices
from poolkit._stencil.parameters import abstract

LAYERS = {
    "padded": (Pool("max", (3, 3), 2, 1), (2, 5, 11, 19), FLOAT32),
    "dilated": (
        Pool("max", (2, 3), (1, 2), 1, dilation=(3, 2), ceil_mode=True),
        (2, 3, 9, 12),
        FLOAT16,
    ),
    "gaps": (Pool("max", (2,), 5), (3, 4, 38), FLOAT64),
    "volume": (Pool("max", (2, 3, 2), (2, 1, 2), (1, 1, 0)), (2, 2, 5, 6, 7), FLOAT32),
    "crowded": (Pool("max", (9, 9), 1, 4), (1, 3, 12, 13), FLOAT32),
    "over 256 taps": (Pool("max", (17, 18), 9), (1, 2, 30, 37), FLOAT32),
    "one tap": (Pool("max", (1, 1)), (2, 3, 4, 5), FLOAT32),
    "one row": (Pool("max", (1, 3), (1, 2)), (2, 3, 1, 20), FLOAT32),
    "only padding": (Pool("max", (2, 2), 1, 1, dilation=3), (2, 3, 2, 6), FLOAT32),
    "bins": (Pool("max", output_size=(4, 5)), (2, 3, 10, 13), FLOAT32),
    "more bins than inputs": (Pool("max", output_size=(7, 3)), (2, 3, 4, 9), FLOAT32),
    "global": (Pool("max", output_size=(1, 1)), (2, 3, 6, 7), FLOAT32),
}
DEVICES = ["cpu", "emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def job_for(name):
    pool, shape, dtype = LAYERS[name]
    return BackwardFromIndices(pool._forward(shape, dtype).problem)


def bench_for(problem, device, generic):
    order = list(range(len(problem.shape)))
    if generic:
        order.append(order.pop(1))
    case = replace(cases.draw(0), problem=problem, order=tuple(order), style="dense")
    if device == "gpu":
        return GpuBench(case, gpu_at(0), generic)
    return Bench(case, host() if device == "cpu" else emulator(), generic)


def scattered(problem, dy, indices):
    """dx for any indices. A window holds an element if a 1 there, among zeros, is its max."""
    plane = math.prod(problem.shape[2:])
    dx = numpy.zeros((*problem.shape[:2], plane))
    for position in range(plane):
        probe = numpy.zeros(dx.shape, dy.dtype)
        probe[..., position] = 1
        holds = _reference.forward(problem, probe.reshape(problem.shape)) == 1
        passed = numpy.where(holds & (indices == position), dy, 0)
        dx[..., position] = passed.reshape(*problem.shape[:2], -1).sum(-1)
    return dx.reshape(problem.shape).astype(dy.dtype)


@pytest.mark.parametrize("generic", [False, True], ids=["specialised", "generic, channels last"])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_only_an_index_in_its_own_window_passes_a_gradient(name, device, generic):
    job, rng = job_for(name), numpy.random.default_rng(0)
    problem, bench = job.problem, bench_for(job.problem, device, generic)
    x = rng.random(problem.shape).astype(problem.dtype.name)
    dy = rng.integers(1, 9, problem.out_shape).astype(x.dtype)
    indices = _reference.indices(problem, x)
    assert_same(bench.run(job, dy, indices)[0], _reference.backward(problem, x, dy), exact=True)

    width, plane = problem.shape[-1], math.prod(problem.shape[2:])
    moves = [0, 1, -1, 2, width, -width, plane, -plane, 1 << 30, 1 << 32, -1 << 32, 1 << 62]
    moved = indices + rng.choice(moves, indices.shape)
    moved.flat[:3] = -1, numpy.iinfo("int64").min, numpy.iinfo("int64").max
    assert_same(bench.run(job, dy, moved)[0], scattered(problem, dy, moved), exact=True)


@pytest.mark.parametrize("generic", [False, True], ids=["specialised", "generic, channels last"])
@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (Pool("max", (13, 13), 1, 6), (2, 3, 20, 20)),
        (Pool("max", (13, 13), 1, 6), (1, 2, 1, 20)),
        (Pool("max", (11, 15), 1, (5, 3), dilation=(1, 2)), (1, 2, 25, 40)),
        (Pool("max", (7, 7, 7), 1, 3), (1, 2, 9, 8, 10)),
    ],
    ids=["square", "one row", "dilated", "volume"],
)
def test_a_gpu_takes_crowded_windows_an_axis_at_a_time(pool, shape, device, generic):
    problem = pool._forward(shape, FLOAT32).problem
    x, dy = (
        cases.values(1, shape, FLOAT32, special=True),
        cases.values(2, problem.out_shape, FLOAT32),
    )
    bench = bench_for(problem, device, generic)
    (dx,) = bench.run(BackwardFromIndices(problem), dy, _reference.indices(problem, x))
    assert_same(dx, _reference.backward(problem, x, dy))
    assert len(bench.ran) == 2 * len(problem.axes)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("generation", [min(GENERATIONS), 90])
def test_the_gpus_code_assembles(generation, tmp_path):
    device, count = Gpu(0, "any", target_for(generation), Chip(1, 64 << 10)), 0
    for number, job in enumerate(map(job_for, LAYERS)):
        specs = *job.inputs, *job.outputs
        strides = [dense(s.shape, range(len(s.shape)), s.dtype).strides for s in specs]
        step = Plan(job, strides, device, 16).steps[0]
        template = abstract(step.kernel, specialise=number % 2 == 0)[0]
        (tmp_path / "kernel.ptx").write_text(ptx(template, "kernel", device.target))
        subprocess.run(["ptxas", f"-arch=sm_{generation}", "kernel.ptx"], cwd=tmp_path, check=True)
        count += 1
    assert count == 12
