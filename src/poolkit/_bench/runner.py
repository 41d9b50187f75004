"""Checks and times the contenders on one row after another."""

import contextlib
import functools
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import poolkit
from poolkit._arrays.base import Array
from poolkit._plan.plan import forget_shapes

from .check import Corner, difference
from .contenders import Entry, Unsupported, require
from .devices import Call, Harness, harness_for
from .registry import CONTENDERS, entry_of, is_ours
from .report import Result
from .rows import Row

PASSES = ("forward", "training")


def _call(entry: Entry, dy: Array | None) -> Call:
    if dy is None:
        return entry.forward
    require(entry.training, "gradient")
    assert entry.training
    return functools.partial(entry.training, dy)


@dataclass(frozen=True)
class Runner:
    """`names` are the contenders, ours first."""

    harness: Harness
    names: Sequence[str]
    passes: Sequence[str]

    def run(self, row: Row) -> Iterator[Result]:
        with poolkit.torch.enabled() if row.enabled else contextlib.nullcontext():
            yield from self._run(row)

    def _run(self, row: Row) -> Iterator[Result]:
        x, gradients = self._arrays(row)
        dy = gradients.get("forward" if row.unpools else "training")
        corner = Corner(row.problem, x, dy, row.where(x))
        enter = functools.cache(lambda name: entry_of(name, row, x))
        for name_of_pass, dy in gradients.items():
            calls, unsupported, faults = {}, {}, {}
            unconfirmed: dict[str, Array] = {}
            for name in self.names:
                try:
                    call = _call(enter(name), dy)
                    answer = call()
                    fault = corner.fault(answer, dy is not None)
                except Unsupported as reason:
                    unsupported[name] = str(reason)
                    continue
                except Exception as error:  # one library's failure must not end the run
                    faults[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
                    continue
                calls[name] = call
                if fault:
                    faults[name] = fault
                elif is_ours(name):
                    unconfirmed[name] = answer
                elif enter(name).judges:
                    faults.update(self._confirm(row, unconfirmed, name, answer, dy is not None))
                del answer
            unconfirmed.clear()
            # A peer that is wrong keeps its time, so that no fault of its can flatter poolkit.
            calls = {n: call for n, call in calls.items() if not (is_ours(n) and n in faults)}
            copies = 2 if name_of_pass == "training" else 1
            seconds, floor = self.harness.time_beside_copy(calls, row.bytes, copies)
            yield {
                "name": row.name,
                "pool": repr(row.pool),
                "shape": list(row.shape),
                "layout": row.layout,
                "dtype": row.dtype,
                "overlap": math.prod(axis.overlap for axis in row.problem.axes),
                "pass": name_of_pass,
                "bytes": copies * row.bytes,
                "floor": floor,
                "seconds": seconds,
                "unsupported": unsupported,
                "faults": faults,
            }

    def _arrays(self, row: Row) -> tuple[Array, dict[str, Array | None]]:
        """x, and each pass's dy, or the y to unpool."""
        forget_shapes()  # each row stands for a program of its own
        trains = row.problem.dtype.is_float and row.problem.reduction.row.differentiable
        gradients = {
            name: self.harness.gradient(row) if name == "training" or row.unpools else None
            for name in ([row.only] if row.only else self.passes)
            if name == "forward" or trains
        }
        return self.harness.input(row), gradients

    def _confirm(
        self, row: Row, ours: dict[str, Array], peer: str, answer: Array, gradient: bool
    ) -> dict[str, str]:
        """Compare the whole of our answers, once, with one that the reference has accepted."""
        faults = {}
        while ours:
            name, mine = ours.popitem()
            if fault := difference(row.problem, mine, answer, gradient, peer):
                faults[name] = fault
        return faults

    def precompile(self, rows: Sequence[Row], jobs: int) -> None:
        """Fill poolkit's, the driver's, CuPy's and Inductor's caches from several processes."""
        names = [name for name in self.names if is_ours(name) or CONTENDERS[name].compiles]
        # The processes are the parallelism; Inductor would start a pool of its own in each.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        task = functools.partial(
            _compile, self.harness.device, bool(self.harness.torch), names, self.passes
        )
        spawn = multiprocessing.get_context("spawn")
        # Whatever fails there fails again in the timed run, which reports it.
        with contextlib.suppress(Exception), ProcessPoolExecutor(jobs, spawn) as pool:
            list(pool.map(task, rows))


def _compile(device: str, tensors: bool, names: list[str], passes: Sequence[str], row: Row) -> None:
    harness = harness_for(device, 1, tensors)
    x, gradients = Runner(harness, names, passes)._arrays(row)
    for name in names:
        with contextlib.suppress(Exception):
            entry = entry_of(name, row, x)
            for dy in gradients.values():
                _call(entry, dy)()
    harness.wait()
