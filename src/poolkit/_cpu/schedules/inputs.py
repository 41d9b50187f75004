"""The schedule for a gradient along the innermost axis: lanes are neighbouring inputs.

A loop visits each window that covers any of the lanes, and broadcasts its gradient to them all.
"""

from poolkit._cpu import costs
from poolkit._cpu.kernel import CpuKernel
from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import power_of_two_up_to, shares_loop
from poolkit._tiles.splits import Split

from .tiled_kernel import Tiled


def inputs(stencil: Stencil, isa: Target) -> CpuKernel | str:
    inner = stencil.dims[-1]
    if not shares_loop(inner):
        return "it takes a gradient along the innermost axis, with dilation at most the stride"
    if reason := stencil.why_not_contiguous(stencil.at_target):
        return reason
    lanes = min(costs.native_lanes(stencil, isa), power_of_two_up_to(inner.targets))
    splits = [Split() for _ in stencil.dims]
    splits[-1] = Split(lanes=lanes)
    if not inner.is_whole:
        planes = costs.vectors_per_loop(stencil, isa, lanes, stencil.dims[0].targets)
        splits[0] = Split(count=planes)
    ahead = costs.planes_ahead(stencil, stencil.at_target[-1], splits[0].count)
    return Tiled(stencil, tuple(splits), ahead)
