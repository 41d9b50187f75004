"""The schedule for channels-last arrays: lanes lie along an unpooled innermost dimension."""

from poolkit._cpu import costs
from poolkit._cpu.kernel import CpuKernel
from poolkit._ir.target import Target
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to, unrolls
from poolkit._tiles.splits import Split

from .compaction import Compaction
from .row_operands import MAX_CHANNELS
from .tiled_kernel import Tiled

# On Zen 3, anything from 1 to 4 KiB saved a quarter of the time on layers of 192 channels.
_PREFETCH_BYTES = 2048
_SHORT_WINDOW = 8


def _shares_little(dim: Dim) -> bool:
    """Whether a loop is as quick as straight-line code, and so one kernel can serve any window."""
    forward = dim.access and dim.access.forward
    return bool(forward and dim.length > _SHORT_WINDOW and dim.overlap <= 2)


def channels(stencil: Stencil, isa: Target) -> CpuKernel | str:
    inner = stencil.dims[-1]
    if inner.access:
        return "the innermost axis is pooled"
    if reason := stencil.why_not_contiguous(stencil.operands, repeats=True):
        return reason
    if inner.targets <= MAX_CHANNELS and Compaction.of(stencil, isa):
        return "a copy of few channels is quicker in shuffles"
    lanes = min(costs.native_lanes(stencil, isa), power_of_two_up_to(inner.targets))
    given = {n: Split() for n in stencil.windowed if _shares_little(stencil.dims[n])}
    loops = given or any(dim.access and not unrolls(dim) for dim in stencil.dims)
    count = costs.vectors_per_loop(stencil, isa, lanes, inner.targets // lanes) if loops else 1
    given[len(stencil.dims) - 1] = Split(count=count, lanes=lanes)
    # With more overlap a pass is bound by arithmetic, and prefetches only add instructions.
    memory_bound = stencil.overlap <= 4
    prefetch_distance = _PREFETCH_BYTES // stencil.operands[0].size if memory_bound else 0
    return Tiled(stencil, costs.cheapest_splits(stencil, isa, lanes, given), prefetch_distance)
