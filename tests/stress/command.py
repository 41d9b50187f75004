"""Runs random cases through poolkit's fronts and schedules, and compares with the reference."""

import argparse
import collections
import fnmatch
import itertools
import math
import os
import queue
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from .fronts import fronts_on
from .layers import SEEDS_A_LAYER
from .worker import Failure, Worker

DEFAULTS = {"cpu": (100_000, 500), "cuda": (5_000, 40), "emulator": (5_000, 40)}
"""The cases in all, and the shapes of each layer."""

MOST_FAILURES = 20


def parse(arguments):
    parser = argparse.ArgumentParser("python -m stress", description=__doc__)
    add = parser.add_argument
    add("--device", choices=DEFAULTS, default="cpu", help="emulator: a GPU's schedules on the host")
    add("--cases", type=int, help="by default 100,000 on the CPU and 5,000 elsewhere")
    add("--shapes", type=int, help="the cases of each layer: by default 500 or 40")
    add("--jobs", type=int, default=os.cpu_count(), help="worker processes")
    add("--seed", type=int, default=0, help="the first case's")
    add("--seconds", type=float, default=math.inf, help="start no case after this long")
    add("--fronts", default="*", help="names or patterns with commas between, as in 'plan.*,cudnn'")
    options = parser.parse_args(arguments)
    for name, default in zip(("cases", "shapes"), DEFAULTS[options.device], strict=True):
        if getattr(options, name) is None:
            setattr(options, name, default)
    if min(options.cases, options.shapes, options.jobs, options.seed + 1) < 1:
        parser.error("--cases, --shapes and --jobs must be at least 1, and --seed at least 0")
    known, patterns, options.fronts = fronts_on(options.device), options.fronts.split(","), []
    for pattern in patterns:
        if not (names := fnmatch.filter(known, pattern)):
            parser.error(f"no front is called {pattern!r}; there are {', '.join(known)}")
        options.fronts += [known[name] for name in names]
    return options


def batches(options):
    """A front and some seeds of one layer, for each layer in turn."""
    left, first = options.cases, options.seed
    for front in itertools.cycle(options.fronts):
        end = (first // SEEDS_A_LAYER + 1) * SEEDS_A_LAYER
        seeds = range(first, end)[: min(math.ceil(options.shapes * front.share), left)]
        if not seeds:
            return
        yield front.name, seeds
        left, first = left - len(seeds), end


class Run:
    def __init__(self, options):
        self._options, self._start = options, time.monotonic()
        self._batches = queue.SimpleQueue()
        for batch in [*batches(options), *[None] * options.jobs]:
            self._batches.put(batch)
        self.passed, self.failures, self.interrupted = [], [], False

    @property
    def seconds(self):
        return time.monotonic() - self._start

    @property
    def _must_stop(self):
        late = self.seconds > self._options.seconds
        return late or self.interrupted or len(self.failures) >= MOST_FAILURES

    def drive_a_worker(self):
        """A failure ends its layer, and its worker too, whose memory or GPU it may have spoiled."""
        worker = None
        for front, seeds in iter(self._batches.get, None):
            for seed in itertools.takewhile(lambda _: not self._must_stop, seeds):
                worker = worker or Worker(self._options.device)
                try:
                    self.passed.append((front, seed, worker.check(front, seed)))
                except Failure as failure:
                    options = f"--device {self._options.device} --fronts {front} --seed {seed}"
                    self._fail(f"python -m stress {options} --cases 1", failure)
                    worker.stop()
                    worker = None
                    break
        if worker and (status := worker.stop()):
            self._fail("a worker's exit", f"its status was {status}")

    def _fail(self, what, why):
        self.failures.append(what)
        print(f"FAILED: {what}\n{why}\n", flush=True)

    def tally(self):
        counts = collections.defaultdict(collections.Counter)
        for front, _, outcome in self.passed:
            counts["front"][front] += 1
            counts["reduction"][outcome.reduction] += 1
            counts["dtype"][outcome.dtype] += 1
            counts["schedule"].update(outcome.schedules)
            counts["result"].update(outcome.results)
        for title, counter in counts.items():
            yield f"by {title}: " + ", ".join(f"{name} {n}" for name, n in sorted(counter.items()))
        layers = {seed // SEEDS_A_LAYER for _, seed, _ in self.passed}
        kernels = {kernel for *_, outcome in self.passed for kernel in outcome.kernels}
        yield f"{len(layers)} layers, {len(kernels)} distinct kernels"
        yield from (f"FAILED: {what}" for what in self.failures)
        yield (
            f"{len(self.passed)} of {self._options.cases} cases ran and passed on "
            f"{self._options.device} in {self.seconds:.0f} s, with {len(self.failures)} failures"
        )


def main(arguments=None):
    """The exit status: 0 if some cases ran and none failed."""
    options = parse(arguments)
    run = Run(options)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as threads:
        # Thousands of kernels would push the user's own out of their cache.
        os.environ.setdefault("POOLKIT_CACHE_DIR", folder)
        # Each worker would otherwise start a thread for every core.
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("POOLKIT_TEST_PTX", "1")
        drivers = [threads.submit(run.drive_a_worker) for _ in range(options.jobs)]
        try:
            for driver in drivers:
                driver.result()
        except KeyboardInterrupt:
            run.interrupted = True
    print(*run.tally(), sep="\n")
    return int(bool(run.failures) or run.interrupted or not run.passed)
