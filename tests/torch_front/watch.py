"""Tells whether a call ran poolkit's Python, and whether it ran its kernels."""

import sys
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


def kernel_runs():
    """How many times any plan in the cache has been run, from Python or natively."""
    return sum(plan.table.calls for plan in poolkit._plans._plans.values())


def kernels_run_by(function):
    """The function's result, and how many times it ran a plan, even if others left the cache."""
    before = {plan: plan.table.calls for plan in poolkit._plans._plans.values()}
    result = function()
    plans = {*before, *poolkit._plans._plans.values()}
    return result, sum(plan.table.calls - before.get(plan, 0) for plan in plans)
