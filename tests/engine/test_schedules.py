"""Each schedule, forced in turn, against the reference.

POOLKIT_TEST_CASES sets how many random cases each gets, for a longer run.
"""

import itertools
import math
import os
import random
from dataclasses import replace

import pytest
from support import cases
from support.checks import Bench, assert_same
from support.emulator import emulator
from support.gpu import GpuBench

from poolkit import _reference
from poolkit._cpu import device as cpu
from poolkit._cpu.targets import runnable
from poolkit._gpu import device as gpu
from poolkit._gpu.schedules import chain as chains
from poolkit._gpu.schedules.block_reduce import ColumnsKernel
from poolkit._gpu.schedules.shared import ranked
from poolkit._problem.axis import padded_windows
from poolkit._problem.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, UINT8
from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.problem import Problem, Reduction
from poolkit._tiles.device import Schedule

CASES = int(os.environ.get("POOLKIT_TEST_CASES", 24))
FAMILIES = dict.fromkeys(["bands", "doubling", "scans", "block_scans", "argmax_runs"], "long")
FAMILIES |= dict.fromkeys(["taps", "inputs", "block_reduce"], "blocks")
FAMILIES["chain"] = "crowded"
DEVICES = [
    "cpu",
    "emulator",
    pytest.param("gpu", marks=pytest.mark.gpu),
]


def device_and_bench(name):
    if name == "gpu":
        card = gpu.gpu_at(0)  # with large problems' tiles for small ones too
        return replace(card, chip=card.chip._replace(small_traffic=0)), GpuBench
    return cpu.host() if name == "cpu" else emulator(), Bench


def forced(device, name):
    """The device with that schedule first, and only the general one behind it."""
    (schedule,) = [schedule for schedule in device.schedules if schedule.name == name]
    if name == "shared":
        schedule = Schedule(shared)
    if name == "chain":
        schedule = Schedule(chain, any_chain)
    return replace(device, schedules=(schedule, device.schedules[-1]))


def shared(stencil, chip):
    """The schedule of this name, but it does not decline in favour of a direct kernel."""
    return any_of(ranked(stencil, chip), stencil)


def chain(stencil, chip):
    return any_chain(chains.axis_passes(stencil), chip)


def any_chain(passes, chip):
    return any_of(chains.ranked(passes, chip), passes and passes[0])


def any_of(kernels, stencil):
    """One of the candidates, whatever its estimate."""
    return kernels if isinstance(kernels, str) else kernels[stencil.traffic % 97 % len(kernels)][1]


def check(bench, case, device):
    try:
        return bench(case, device, shared=case.seed % 3 == 0).check()
    except AssertionError as error:
        raise AssertionError(f"{case} on {device.name}") from error


def every_schedule():
    for schedule in cpu.SCHEDULES:
        yield pytest.param("cpu", schedule.name)
    for schedule in gpu.SCHEDULES:
        yield pytest.param("emulator", schedule.name)
        yield pytest.param("gpu", schedule.name, marks=pytest.mark.gpu)


@pytest.mark.parametrize(("device", "schedule"), list(every_schedule()))
def test_schedule(device, schedule):
    families = [FAMILIES.get(schedule)]
    if families == ["long"] and device != "cpu":
        families = ["huge", "long"]
    kind = "max" if schedule in ("argmax_runs", "scatter") else None
    device, bench = device_and_bench(device)
    device, ran = forced(device, schedule), 0
    for seed in itertools.islice(itertools.count(1000 * len(schedule)), 100 * CASES):
        case = cases.draw(seed, kind, family=families[ran % len(families)])
        quick = math.prod(case.problem.out_shape[2:]) < 1500  # for the reference
        if quick and schedule in bench(case, device).schedules():
            ran += schedule in check(bench, case, device)
        if ran == CASES:
            break
    assert ran == CASES


def long_row(seed):
    rng, dtype = random.Random(seed), [UINT8, FLOAT16, FLOAT32][seed % 3]
    size, window = rng.randrange(800, 1500) * (1 + seed % 2 * 9), rng.choice([33, 70, 101])
    axis = padded_windows(size, window, 1, 1, window // 2, rng.randrange(window))
    problem = Problem((3, 1, size), (2,), (axis,), Reduction("max"), dtype, dtype)
    return cases.Case(seed, problem, (0, 1, 2), "dense")


def strided_halves(seed):
    return cases.draw(seed, dtype=[FLOAT16, BFLOAT16, UINT8][seed % 3])


@pytest.mark.parametrize(
    ("feature", "draw"), [("inner_tiles", long_row), ("in_words", strided_halves)]
)
@pytest.mark.parametrize("device", DEVICES[1:])
def test_the_forms_of_a_shared_memory_kernel(device, feature, draw):
    device, bench = device_and_bench(device)
    device = forced(device, "shared")

    def has_feature(case):
        return any(getattr(step.kernel, feature, False) for step in bench(case, device).steps())

    found = list(itertools.islice(filter(has_feature, map(draw, range(500))), 6))
    assert len(found) == 6
    for case in found:
        assert "shared" in check(bench, case, device)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_long_columns_are_shared_by_a_blocks_threads(device):
    device, bench = device_and_bench(device)

    def has_columns(case):
        return any(isinstance(step.kernel, ColumnsKernel) for step in bench(case, device).steps())

    drawn = (cases.draw(seed, family="blocks") for seed in range(100 * CASES))
    last = (replace(case, order=(0, 2, 1)) for case in drawn if len(case.order) == 3)
    found = list(itertools.islice(filter(has_columns, last), CASES // 2))
    assert len(found) == CASES // 2
    for case in found:
        assert "block_reduce" in check(bench, case, device)


@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.parametrize("device", DEVICES)
def test_each_reduction_with_each_dtype(device, kind):
    device, bench = device_and_bench(device)
    first = 100 * cases.KINDS.index(kind)
    ran = [
        check(bench, cases.draw(seed, kind, dtype), device)
        for seed, dtype in enumerate(DTYPES.values(), first)
    ]
    assert sum(map(bool, ran)) >= 10


@pytest.mark.parametrize("device", DEVICES)
def test_few_large_windows_are_cut_into_parts(device):
    device, bench = device_and_bench(device)
    passes = [len(bench(case, device).schedules()) for case in cases.large_planes()]
    assert sum(count > 1 for count in passes) >= 6
    for case in cases.large_planes():
        check(bench, case, device)


WIDEST = replace(runnable()[0], name="64-byte tiles", vector_bytes=64, registers=32)


@pytest.mark.parametrize("target", [*runnable()[1:], WIDEST], ids=lambda target: target.name)
def test_other_cpu_targets(target):
    assert sum(bool(check(Bench, cases.draw(n), cpu.Cpu(target))) for n in range(CASES)) > CASES / 2


def test_gpus_without_nan_or_half_instructions():
    drawn = [cases.draw(n, dtype=cases.FLOATS[n % 4]) for n in range(CASES)]
    assert sum(bool(check(Bench, case, emulator(recent=False))) for case in drawn) > CASES / 2


@pytest.mark.parametrize("seed", range(6))
def test_generic_runs_clear_a_gradient_of_any_strides(seed):
    axis, device = padded_windows(30, 67, 1, 1, 33, 33), forced(cpu.host(), "argmax_runs")
    problem = Problem((3, 1, 30), (2,), (axis,), Reduction("max"), FLOAT32, FLOAT32)
    bench = Bench(cases.Case(seed, problem, (0, 2, 1), "wild"), device, shared=True)
    x, dy = (cases.values(seed + n, problem.shape, FLOAT32) for n in range(2))
    _, winners = bench.run(Forward(problem, train=True), x)
    assert_same(bench.run(Backward(problem), dy, winners)[0], _reference.backward(problem, x, dy))
    assert bench.ran[-1] == "argmax_runs"
