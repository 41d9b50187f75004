"""The schedule for small planes with much overlap or short bins: one pass an axis, in cached slabs.

With channels first, narrow rows would leave lanes empty and be mostly border. So as many planes as
a vector has lanes are first transposed to lie channels last.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel
from poolkit._ir.target import Target
from poolkit._problem.axis import SHORT_BIN, Bins
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import power_of_two_up_to

from .bands import beats_slabs
from .chain import Chain
from .slab_kernel import MOST_WORKSPACE, Slabs, StencilPass
from .slab_passes import SlabPasses

# Measured on Zen 3, whose level 2 cache is twice this size.
_CACHE_BUDGET = 256 << 10
# A slab of some of the channels is quickest if it nearly fits the level 1 cache. Measured on Zen 4.
_NARROW_BUDGET = 32 << 10
_CHANNELS = 64
_CORES = 32
_MIN_OVERLAP = 16
_TRANSPOSING_OVERLAP = 12
_STRIDED_OVERLAP = 9
_MANY_TAPS = 48
_NARROW_VECTORS = 4


def _overlaps_by(chain: Chain, overlap: int) -> bool:
    """Whether enough windows overlap. Large windows outgrow the registers, so need less."""
    return chain.overlap >= (_STRIDED_OVERLAP if chain.volume >= _MANY_TAPS else overlap)


def _lanes(chain: Chain, isa: Target) -> int:
    return min(costs.native_lanes(each, isa) for each in chain.passes)


def _can_transpose(chain: Chain, isa: Target) -> bool:
    first, lanes = chain.leading, _lanes(chain, isa)
    if chain.channels or chain.extents[first - 1] < lanes:
        return False
    for stencil in chain.passes:
        moved = [*stencil.sources, *stencil.at_target]
        element = stencil.rule.state_bytes + sum(operand.size for operand in moved)
        if (
            lanes * chain.plane_elements * element > 2 * _CACHE_BUDGET
            or stencil.why_not_contiguous(stencil.operands, depth=len(stencil.dims) - first)
            or any(math.prod(stencil.shape(o)[first:]) < lanes for o in moved)
        ):
            return False
    return True


def _has_short_bins(stencil: Stencil) -> bool:
    """Whether a row's adaptive bins, which go one at a time, would leave most lanes empty."""
    access = stencil.dims[-1].access
    if not (access and isinstance(access.axis, Bins) and access.axis.window < SHORT_BIN):
        return False
    return access.forward or len(stencil.windowed) > 1


def _is_worth_transposing(chain: Chain, isa: Target) -> bool:
    rows = [access for each in chain.passes if (access := each.dims[-1].access)]
    crowded = (
        bool(rows)
        and all(row.periodic for row in rows)
        and _overlaps_by(chain, _TRANSPOSING_OVERLAP)
        and chain.extents[-1] <= _NARROW_VECTORS * _lanes(chain, isa)
    )
    return (crowded or any(map(_has_short_bins, chain.passes))) and _can_transpose(chain, isa)


def _fitting(chain: Chain, budget: int) -> int:
    """How many planes or channels of states fit in `budget` bytes."""
    state = max(each.rule.state_bytes for each in chain.passes)
    return budget // (chain.plane_elements * state)


def _slab_channels(chain: Chain, channels: int) -> int:
    """How many of the `channels` a slab takes: as many as fit, if every core still gets a slab."""
    taken, fitting = channels, _fitting(chain, _CACHE_BUDGET)
    if channels > min(fitting, 2 * _CHANNELS):
        line = LINE // chain.passes[0].operands[0].size
        narrow = max(_fitting(chain, _NARROW_BUDGET), line)
        taken = power_of_two_up_to(min(narrow, fitting, _CHANNELS))
    # Two threads that wrote to one cache line would take it from each other.
    results = [use for use in chain.uses if use.operand.is_written and use.slot in chain.outside]
    fewest = LINE // min(use.operand.size for use in results)
    planes, wanted = math.prod(chain.extents[: chain.leading]), min(os.cpu_count() or 1, _CORES)
    while taken >= 2 * fewest and planes * (channels // taken) < wanted:
        taken = power_of_two_up_to(taken - 1)
    return taken


def _in_slabs(chain: Chain, isa: Target) -> Slabs | str:
    block, lanes = dict.fromkeys(range(chain.leading), 1), _lanes(chain, isa)
    transposes = _is_worth_transposing(chain, isa)
    if transposes:
        block[chain.leading - 1] = lanes
    elif len(chain.by_axis().passes) < 2 or not _overlaps_by(chain, _MIN_OVERLAP):
        return "few windows overlap"
    elif beats_slabs(chain, isa):
        return "pixels lie far apart, and `bands` is quicker"
    elif _fitting(chain, _CACHE_BUDGET) < min(_CHANNELS // 2, chain.channels or 1):
        return "a plane does not fit in the cache"
    elif chain.channels and (channels := _slab_channels(chain, chain.channels)) < chain.channels:
        block[len(chain.extents) - 1] = channels
    slab = SlabPasses(chain, block, isa)
    for stencil in slab.chain.passes:
        slab.add(stencil, transposes and bool(stencil.windowed or slab.chain.has_locals(stencil)))
    slab.spread_prefetches()
    kernel = Slabs.of(chain, block, slab.passes, *slab.offsets())
    if kernel.thread_bytes > MOST_WORKSPACE:
        return "a plane does not fit in the cache"
    return kernel


def slabs(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if not stencil.windowed or not (stencil.rule.associative or len(stencil.windowed) == 1):
        return "it takes windows that can go one axis at a time"
    if stencil.overlap < _STRIDED_OVERLAP and not _has_short_bins(stencil):
        return "few windows overlap"
    chain = Chain.of([stencil])
    kernel = chain if isinstance(chain, str) else _in_slabs(chain, isa)
    return kernel if isinstance(kernel, str) else replace(kernel, stencil=stencil)


def chained(stencils: Sequence[Stencil], isa: Target) -> CpuKernel | str:
    chain = Chain.of(stencils)
    kernel = chain if isinstance(chain, str) else _in_slabs(chain, isa)
    if isinstance(kernel, Slabs) and any(
        isinstance(each, StencilPass) and each.is_slow for each in kernel.passes
    ):
        return "a pass would have no vectors"
    return kernel
