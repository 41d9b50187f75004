"""Tells whether a call ran poolkit's Python, and whether it ran its kernels."""

import sys
import weakref
from pathlib import Path

import pytest

import poolkit

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

_PACKAGE = str(Path(poolkit.__file__).parent)


def our_python_calls(function):
    """The names of poolkit's Python functions that ran on this thread meanwhile."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


_plans = weakref.WeakSet()
"""Every plan that is still alive. A bound call keeps using one that has left the cache."""


def _count_runs():
    _plans.update(poolkit._plans._plans.values())
    return {plan: plan.table.calls for plan in _plans}


def kernels_run_by(function):
    """The function's result, and how many times it ran a plan, from Python or natively."""
    before = _count_runs()
    result = function()
    return result, sum(calls - before.get(plan, 0) for plan, calls in _count_runs().items())


def kernel_runs():
    """How many times the plans have been run so far."""
    return sum(_count_runs().values())
