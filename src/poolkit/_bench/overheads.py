"""The costs that large rows hide: calls, compiling, generic kernels and threads."""

import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import poolkit
from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._native.launches import NEVER
from poolkit._plan import plan
from poolkit._problem.jobs import Backward, Forward, Job

from . import chains, contenders
from .devices import Call, Harness, harness_for
from .registry import entry_of
from .report import Overhead
from .rows import Row

_WORST = 3


def _seconds(name: str, values: dict[str, float]) -> Overhead:
    return Overhead(name=name, unit="seconds", values=values)


def _entries(harness: Harness, row: Row, names: Sequence[str]) -> dict[str, contenders.Entry]:
    """Of the contenders that can say the row."""
    x, entries = harness.input(row), {}
    for name in names:
        try:
            entries[name] = entry_of(name, row, x)
        except contenders.Unsupported:
            continue
    return entries


def _with_batch(row: Row, batch: int) -> Row:
    return replace(row, shape=(batch, *row.shape[1:]))


def _warm_calls(harness: Harness, rows: Sequence[Row], names: Sequence[str]) -> Iterator[Overhead]:
    tiny = Row("8x8", poolkit.Pool("max", (2, 2)), (1, 1, 8, 8), "float32", "first")
    if harness.device == "cpu":
        x = harness.input(replace(tiny, layout="image"))
        calls = {"max_pool": lambda: poolkit.max_pool(x, (2, 2)), "Pool": lambda: tiny.pool(x)}
        yield _seconds("warm call, 8x8 array", harness.by_wall_clock(calls, 2000))
    if harness.torch:
        row = tiny if harness.device == "cpu" else _with_batch(rows[0], 1)
        entries = _entries(harness, row, names)
        forwards = {name: entry.forward for name, entry in entries.items()}
        # Few enough that a GPU's queue never fills.
        seconds = harness.by_wall_clock(forwards, 300)
        yield _seconds(f"warm call, {row.name} tensor at batch 1, host time", seconds)


def _steps(harness: Harness, rows: Sequence[Row], names: Sequence[str]) -> Iterator[Overhead]:
    for batch in (1, 32):
        row = _with_batch(rows[0], batch)
        dy, count = harness.gradient(row), 100 if harness.device == "cuda" else 3
        steps = {
            name: functools.partial(entry.training, dy)
            for name, entry in _entries(harness, row, names).items()
            if entry.training
        }
        seconds = harness.by_wall_clock(steps, count, wait=True)
        yield _seconds(f"training step, {row} at batch {batch}, wall clock", seconds)


def _imports(harness: Harness, rows: Sequence[Row], names: Sequence[str]) -> Iterator[Overhead]:
    script = (
        "import time, numpy; start = time.perf_counter(); import poolkit; "
        "print(time.perf_counter() - start)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script]) for _ in range(harness.rounds)]
    yield _seconds("import, after NumPy's", {"poolkit": min(map(float, runs))})


def _first_calls(harness: Harness, rows: Sequence[Row], names: Sequence[str]) -> Iterator[Overhead]:
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("an empty", "the disk"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                arguments = folder, harness.device, bool(harness.torch), rows
                seconds = process.submit(_time_first_calls, *arguments).result()
            worst, row = max(zip(seconds, map(str, rows), strict=True))
            yield _seconds(
                f"first call from {cache} cache, less a warm one",
                {"median": statistics.median(seconds), "a process's first": seconds[0]}
                | {f"worst ({row})": worst},
            )


def _time_first_calls(folder: str, device: str, tensors: bool, rows: Sequence[Row]) -> list[float]:
    os.environ.update(POOLKIT_CACHE_DIR=folder, CUDA_CACHE_PATH=os.path.join(folder, "driver"))
    harness, extras = harness_for(device, 1, tensors), []
    for row in rows:
        plan.forget_shapes()
        forward, times = contenders.ours(row, harness.input(row)).forward, []
        for _ in range(2):
            harness.wait()
            start = time.perf_counter()
            forward()
            harness.wait()
            times.append(time.perf_counter() - start)
        extras.append(max(times[0] - times[1], 0))
    return extras


def _generic_kernels(
    harness: Harness, rows: Sequence[Row], names: Sequence[str]
) -> Iterator[Overhead]:
    ratios: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for row in rows:
        x, problem = harness.input(row), row.problem
        jobs: dict[str, tuple[Job, list[Array]]] = {"forward": (Forward(problem), [x])}
        if problem.dtype.is_float:
            training = Forward(problem, train=True)
            residuals = training.residuals(x, _engine.run(training, x))
            jobs["backward"] = Backward(problem), [harness.gradient(row), *residuals]
        for name, (job, inputs) in jobs.items():
            calls = {"generic": _pinned(job, inputs, row, 0), "own": _pinned(job, inputs, row, 1)}
            seconds = harness.time(calls)
            ratios[name].append((seconds["generic"] / seconds["own"], str(row)))
    for name, found in ratios.items():
        values = {"geometric mean": statistics.geometric_mean(ratio for ratio, _ in found)}
        values |= {row: ratio for ratio, row in sorted(found, reverse=True)[:_WORST]}
        yield Overhead(name=f"generic kernel / specialised, {name}", unit="ratio", values=values)


def _pinned(job: Job, inputs: list[Array], row: Row, specialised: int) -> Call:
    """A call with a plan of its own, whose kernels stay generic or specialised however hot."""
    plan.forget_shapes()
    call = _engine.Call(job, inputs, order=row.order)
    align, strides = call.device.align, [layout.strides for layout in call.layouts]
    own = plan.Plan(job, strides, call.device, align)
    own.compile(specialised * plan.HOT_SHAPES)
    own.table.hot_calls = NEVER
    call.plans[align] = own, call.plans[align][1]
    call(inputs)
    return functools.partial(call, inputs)


def _thread_scaling(
    harness: Harness, rows: Sequence[Row], names: Sequence[str]
) -> Iterator[Overhead]:
    most = poolkit.get_num_threads()
    if harness.device != "cpu" or most == 1:
        return
    gains = defaultdict(list)
    for row in rows:
        plan.forget_shapes()
        forward = contenders.ours(row, harness.input(row)).forward
        forward()
        one, many = (_on_threads(harness, count, forward, row.bytes) for count in (1, most))
        for name in one:
            gains[name].append(one[name] / many[name])
    means = {name: statistics.geometric_mean(values) for name, values in gains.items()}
    yield Overhead(name=f"gain from {most} threads", unit="ratio", values=means)
    shares = {name: gain / means["copy"] for name, gain in means.items() if name != "copy"}
    yield Overhead(name="that gain / the copy's", unit="ratio", values=shares)


def _on_threads(harness: Harness, count: int, forward: Call, size: int) -> dict[str, float]:
    harness.set_threads(count)
    seconds, floor = harness.time_beside_copy({"poolkit": forward}, size)
    if harness.torch:
        # Large enough that PyTorch wakes every worker, and leaves them spinning.
        operator, times = harness.torch.ones(count << 16).neg_, []
        for _ in range(4 * harness.rounds):
            operator()
            start = time.perf_counter()
            forward()
            times.append(time.perf_counter() - start)
        seconds["poolkit after a PyTorch operator"] = min(times)
    return {"copy": floor, **seconds}


PARTS: dict[str, Callable[[Harness, Sequence[Row], Sequence[str]], Iterator[Overhead]]] = {
    "calls": _warm_calls,
    "chain": chains.measure,
    "steps": _steps,
    "import": _imports,
    "first": _first_calls,
    "shared": _generic_kernels,
    "threads": _thread_scaling,
}
