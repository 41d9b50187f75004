"""Times whole models with PyTorch's pooling and with poolkit's."""

import contextlib
import copy
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

import poolkit.torch
from poolkit.torch._backend import backend

from .networks import NETWORKS
from .report import BASELINE, ModelResult

_SAMPLE_SECONDS = 0.04
_SUSPECT = 0.99
_REPEATS = 3


class Way(NamedTuple):
    """A way into poolkit: what is done to the model, and the context in which it runs.

    A way with a `backend` of `torch.compile` has that alone when the model is compiled.
    """

    change: Callable[[Any], Any] = lambda model: model
    context: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    backend: Callable[..., Any] | None = None


WAYS = {
    BASELINE: Way(),
    "enable": Way(context=poolkit.torch.enabled),
    "convert": Way(poolkit.torch.convert),
    "fuse": Way(poolkit.torch.fuse, poolkit.torch.enabled, backend),
}


class Settings(NamedTuple):
    """`batch` replaces each model's full one. `passes` has "forward", "training" or both."""

    device: str
    ways: Sequence[str]
    passes: Sequence[str]
    batch: int | None
    rounds: int
    compiled: bool
    threads: int | None


class _Step:
    """One model's inference or training step, run in one way.

    A GPU works in bfloat16, by autocast when it trains. A CPU works in float32.
    """

    def __init__(self, model: Any, x: torch.Tensor, way: Way, trains: bool, compiled: bool) -> None:
        if compiled and way.backend:
            way = Way(backend=way.backend)
        model = way.change(copy.deepcopy(model).train(trains))
        if x.is_cuda and not trains:
            model, x = model.bfloat16(), x.bfloat16()
        forward = torch.compile(model, backend=way.backend or "inductor") if compiled else model
        self._forward = functools.partial(forward, x)
        self._context, self._on_gpu = way.context, x.is_cuda
        self._optimiser = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=True)
        self._run = self._train if trains else torch.no_grad()(self._forward)

    def _train(self) -> None:
        with torch.autocast("cuda", torch.bfloat16) if self._on_gpu else contextlib.nullcontext():
            loss = self._forward().float().square().mean()
        loss.backward()
        self._optimiser.step()
        self._optimiser.zero_grad()

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def seconds(self, count: int) -> float:
        """The mean of so many steps by the wall clock."""
        with self._context():
            if count > 1:
                self._run()  # a short step would feel the caches that the last way left
            self._wait()
            start = time.perf_counter()
            for _ in range(count):
                self._run()
            self._wait()
            return (time.perf_counter() - start) / count

    def on_the_card(self) -> tuple[float, int]:
        """A step's seconds in kernels, and its peak of memory above what is held between steps."""
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            self.seconds(1)
        busy = sum(event.self_device_time_total for event in profiler.key_averages())
        return busy / 1e6, torch.cuda.max_memory_allocated() - held


def _warm_steps(name: str, settings: Settings) -> dict[tuple[str, int], dict[str, _Step]]:
    """For each pass and batch, the step in each way."""
    network, device = NETWORKS[name], settings.device
    form = torch.channels_last if len(network.sample) == 3 else torch.channels_last_3d
    torch.manual_seed(0)
    model: Any = network.build()
    model.to(device, memory_format=form)
    steps = {}
    full = settings.batch or network.batches[device == "cuda"]
    for batch in dict.fromkeys([full] if settings.compiled else [full, 1]):
        x = torch.randn(batch, *network.sample, device=device).contiguous(memory_format=form)
        for name_of_pass in settings.passes:
            trains = name_of_pass == "training"
            steps[name_of_pass, batch] = ways = {
                way: _Step(model, x, WAYS[way], trains, settings.compiled)
                for way in (BASELINE, *settings.ways)
            }
            for step in ways.values():
                step.seconds(2)
    torch.cuda.empty_cache()
    return steps


def _wall_clock(steps: dict[str, _Step], rounds: int) -> dict[str, float]:
    """Median seconds. A way that seems to lose gets more rounds, and all of them count."""
    slowest = max(step.seconds(1) for step in steps.values())
    count = max(round(_SAMPLE_SECONDS / slowest), 1)
    samples: dict[str, list[float]] = {way: [] for way in steps}
    for _ in range(_REPEATS):
        for number in range(rounds):
            for way in list(steps)[:: -1 if number % 2 else 1]:
                samples[way].append(steps[way].seconds(count))
        medians = {way: statistics.median(seconds) for way, seconds in samples.items()}
        if medians[BASELINE] / max(medians.values()) >= _SUSPECT:
            break
    return medians


def _time(
    name: str, settings: Settings, all_warm: Callable[[], object], alone: Any
) -> list[ModelResult]:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    try:
        steps = _warm_steps(name, settings)
    finally:
        all_warm()
    results: list[ModelResult] = []
    with alone:
        for (name_of_pass, batch), ways in steps.items():
            seconds = _wall_clock(ways, settings.rounds)
            on_gpu = settings.device == "cuda"
            card = {way: step.on_the_card() for way, step in ways.items() if on_gpu}
            results.append(
                {
                    "name": name,
                    "pass": name_of_pass,
                    "batch": batch,
                    "seconds": seconds,
                    "busy": {way: busy for way, (busy, _) in card.items()},
                    "peak": {way: peak for way, (_, peak) in card.items()},
                }
            )
        torch.cuda.empty_cache()
    return results


def run(names: Sequence[str], settings: Settings, jobs: int) -> Iterator[list[ModelResult]]:
    """Each model's results. So many `jobs` warm up side by side, and are then timed one by one.

    A job has a process for each pass, since compiling keeps one core busy for minutes.
    """
    if jobs == 1:
        for name in names:
            yield _time(name, settings, lambda: None, contextlib.nullcontext())
        return
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager:
        for first in range(0, len(names), jobs):
            group = names[first : first + jobs]
            passes = [settings._replace(passes=[each]) for each in settings.passes]
            count = len(group) * len(passes)
            guards = manager.Barrier(count).wait, manager.Lock()
            with ProcessPoolExecutor(count, spawn) as pool:
                submitted = [
                    [pool.submit(_time, name, each, *guards) for each in passes] for name in group
                ]
                for futures in submitted:
                    yield [result for future in futures for result in future.result()]
