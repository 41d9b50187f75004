"""The schedules that make a single pass over memory, in the order in which they are asked."""

from poolkit._cpu.kernel import CpuKernel
from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.device import Schedule, first_fit

from . import argmax_runs, doubling, rows, scans, tiled

_FITS = (
    doubling.doubling,
    scans.scans,
    argmax_runs.argmax_runs,
    tiled.taps,
    rows.rows,
    tiled.channels,
    tiled.inputs,
    tiled.general,
)
SCHEDULES = tuple(map(Schedule, _FITS))


def one_pass(stencil: Stencil, target: Target) -> CpuKernel:
    return first_fit(SCHEDULES, stencil, target)[1]
