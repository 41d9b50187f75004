"""The schedule that accepts everything: scalar loops, one target at a time, with any strides.

Only the copy of a view, which readies it for the other schedules, has vectors.
"""

from poolkit._cpu.kernel import CpuKernel
from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.splits import Split

from .compaction import Compaction
from .tiled_kernel import Tiled


def general(stencil: Stencil, isa: Target) -> CpuKernel:
    return Compaction.of(stencil, isa) or Tiled(stencil, tuple(Split() for _ in stencil.dims))
