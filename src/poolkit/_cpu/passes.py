"""The schedules that make a single pass over memory, in the order in which they are asked."""

from poolkit._codegen.stencil import Stencil
from poolkit._codegen.target import Target

from . import doubling, rows, scans, tiled, trails
from .kernel import CpuKernel

FITS = (
    doubling.doubling,
    scans.scans,
    trails.trails,
    tiled.taps,
    rows.rows,
    tiled.channels,
    tiled.covers,
    tiled.general,
)


def one_pass(stencil: Stencil, target: Target) -> CpuKernel:
    """The kernel of the first that accepts."""
    return next(k for fit in FITS if isinstance(k := fit(stencil, target), CpuKernel))
