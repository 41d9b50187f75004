"""The schedule for a contiguous innermost axis that is not pooled, as in NHWC.

Each thread loads and stores vectors of up to 16 bytes along that axis, straight from global memory.
"""

from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._stencil.stencil import Stencil

from .direct import DirectKernel, cheapest, most_lanes


def channels(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    lanes = most_lanes(stencil)
    if lanes > 1:
        return DirectKernel.of(stencil, cheapest(stencil, chip, lanes)[1])
    if stencil.dims[-1].access:
        return "the innermost axis is pooled"
    reason = stencil.why_not_contiguous(stencil.operands)
    return reason or "the innermost axis has no aligned vectors"
