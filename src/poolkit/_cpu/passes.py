"""The schedules that make a single pass over memory, in the order in which they are asked."""

from poolkit._codegen.device import Schedule, first_fit
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.target import Target

from . import doubling, rows, scans, tiled, trails
from .kernel import CpuKernel

_FITS = (
    doubling.doubling,
    scans.scans,
    trails.trails,
    tiled.taps,
    rows.rows,
    tiled.channels,
    tiled.covers,
    tiled.general,
)
SCHEDULES = tuple(map(Schedule, _FITS))


def one_pass(stencil: Stencil, target: Target) -> CpuKernel:
    return first_fit(SCHEDULES, stencil, target)[1]
