"""The schedule for channels-last arrays: lanes lie along an unpooled innermost dimension."""

from poolkit._cpu import costs
from poolkit._cpu.kernel import WAY_BYTES, CpuKernel
from poolkit._ir.target import Target
from poolkit._ir.values import ceil_div
from poolkit._stencil.parameters import Static
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to, unrolls
from poolkit._tiles.splits import Split

from .compaction import Compaction
from .row_operands import MAX_CHANNELS
from .tiled_kernel import Tiled

# On Zen 3, anything from 1 to 4 KiB saved a quarter of the time on layers of 192 channels.
# This is no multiple of a likely pitch, so what it fetches lies in other sets of the cache.
_PREFETCH_BYTES = 2304
# A long window would evict those bytes before a later tile used them, so it fetches its own taps.
_PREFETCH_TAPS = 32
_SHORT_WINDOW = 8
_WAYS = 12  # of a level 1 cache


def _prefers_loop(stencil: Stencil, dim: Dim) -> bool:
    """Whether windows share so little that a loop is as quick as straight-line code.

    One kernel can then serve any window. A loop also takes a run of cache lines from each tap,
    which is quicker where the taps are too many for the one set of the cache in which they lie.
    """
    if not (dim.access and dim.access.forward and dim.overlap <= 2):
        return False
    pitch = stencil.dims[stencil.windowed[-1]].strides[0]
    crowds_a_set = pitch % WAY_BYTES == 0 and stencil.volume > _WAYS
    return dim.length > _SHORT_WINDOW or crowds_a_set


def _prefetch_distance(stencil: Stencil) -> int:
    size = stencil.operands[0].size
    for index in stencil.windowed[-1:]:
        dim = stencil.dims[index]
        if _prefers_loop(stencil, dim) and dim.length >= 4 * _PREFETCH_TAPS:
            return int(max(_PREFETCH_TAPS * dim.strides[0], _PREFETCH_BYTES) // size)
    return Static(_PREFETCH_BYTES // size)


def channels(stencil: Stencil, isa: Target) -> CpuKernel | str:
    inner = stencil.dims[-1]
    if inner.access:
        return "the innermost axis is pooled"
    if reason := stencil.why_not_contiguous(stencil.operands, repeats=True):
        return reason
    if inner.targets <= MAX_CHANNELS and Compaction.of(stencil, isa):
        return "a copy of few channels is quicker in shuffles"
    lanes = min(costs.native_lanes(stencil, isa), power_of_two_up_to(inner.targets))
    given = {n: Split() for n in stencil.windowed if _prefers_loop(stencil, stencil.dims[n])}
    count = 1
    if given or any(dim.access and not unrolls(dim) for dim in stencil.dims):
        vectors = ceil_div(inner.targets, lanes)
        most = costs.vectors_per_loop(stencil, isa, lanes, 2 * vectors)
        count = ceil_div(vectors, ceil_div(vectors, most))  # a last tile costs as much as any
    elif stencil.windowed and costs.aliases(stencil.dims[stencil.windowed[-1]]):
        count = min(costs.vectors_per_line(stencil, lanes), inner.targets // lanes)
    given[len(stencil.dims) - 1] = Split(count=count, lanes=lanes)
    splits = costs.cheapest_splits(stencil, isa, lanes, given)
    return Tiled(stencil, splits, _prefetch_distance(stencil))
