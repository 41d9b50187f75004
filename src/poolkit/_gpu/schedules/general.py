"""The schedule that accepts every pass: threads load single elements, at any strides."""

from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._stencil.stencil import Stencil

from .direct import DirectKernel, cheapest


def general(stencil: Stencil, chip: Chip) -> GpuKernel:
    return DirectKernel.of(stencil, cheapest(stencil, chip, 1)[1])
