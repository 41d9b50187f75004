"""Runs cases in a process of their own, so that a crash can be laid at its seed."""

import faulthandler
import functools
import itertools
import math
import multiprocessing
import signal
import traceback
from typing import NamedTuple
from unittest import mock

from poolkit._ir import cache
from poolkit._plan import Plan

from . import layers
from .fronts import fronts_on

PATIENCE = 300
"""A case that takes more seconds than this has hung."""

SPECIALISED_EVERY = 100
"""A layer's first shape, and one in so many after it, have their sizes compiled in."""


class Failure(Exception):
    """A mismatch, an error or the death of a worker."""


class Outcome(NamedTuple):
    """`kernels` has those that this process had not loaded before."""

    reduction: str
    dtype: str
    results: set
    schedules: set
    kernels: list


@functools.lru_cache(1)
def _layer(front, number):
    """The layer, its cases so far, and the rest."""
    layer = layers.draw(front, number)
    return layer, [], layer.cases()


def check(front, seed):
    number, shape = divmod(seed, layers.SEEDS_A_LAYER)
    loaded = len(cache._loaded)
    layer, drawn, rest = _layer(front, number)
    drawn += itertools.islice(rest, max(shape + 1 - len(drawn), 0))
    case, shared = drawn[shape], shape % SPECIALISED_EVERY > 0
    schedules, compile = set(), Plan.compile

    # The seed says which kernels are specialised, and not what the process happened to run before.
    def by_seed(plan, allowed=None, windows=None):
        schedules.update(step.schedule for step in plan.steps)
        any_window = shared and shape % 2 == 0
        return compile(plan, 0 if shared else math.inf, 0 if any_window else math.inf)

    try:
        with mock.patch.object(Plan, "compile", by_seed):
            results, ran = front.check(case, layer, shared)
    except Exception as error:
        error.add_note(str(case))
        raise
    newest = itertools.islice(reversed(cache._loaded), len(cache._loaded) - loaded)
    problem, kernels = case.problem, [symbol for _, symbol in newest]
    return Outcome(
        problem.reduction.kind, problem.dtype.name, set(results), {*ran, *schedules}, kernels
    )


def _serve(pipe, device):
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command hears it, and stops its workers
    for name, seed in iter(pipe.recv, None):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        try:
            pipe.send(check(fronts_on(device)[name], seed))
        except Exception:
            pipe.send(traceback.format_exc())
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self, device):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, device), daemon=True)
        self._process.start()
        theirs.close()

    def check(self, front, seed):
        try:
            self._pipe.send((front, seed))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise Failure(f"the worker died with status {self._process.exitcode}") from None
        if isinstance(answer, str):
            raise Failure(answer)
        return answer

    def stop(self):
        """Its exit status."""
        if self._process.is_alive():
            self._pipe.send(None)
        self._process.join()
        return self._process.exitcode
