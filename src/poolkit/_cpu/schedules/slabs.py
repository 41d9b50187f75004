"""The schedule for small planes with much overlap: one pass an axis, within cached slabs.

With channels first, narrow rows would leave lanes empty and be mostly border. So as many planes as
a vector has lanes are first transposed to lie channels last.
"""

import math
from dataclasses import replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel
from poolkit._ir.target import Target
from poolkit._problem.layout import dense_strides
from poolkit._stencil.parameters import Static
from poolkit._stencil.passes import Scratch, by_axis
from poolkit._stencil.stencil import SCRATCH, BufferRef, Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to

from .slab_kernel import (
    SlabPass,
    Slabs,
    StencilPass,
    entry_of,
    plane_elements,
    slab_of,
    why_slabs_cannot_overlap,
)
from .tiled_kernel import Tiled
from .transpose import PIECE_BYTES, Transpose

# Measured on Zen 3, whose level 2 cache is twice this size.
_CACHE_BUDGET = 256 << 10
_CHANNELS = 64
_MIN_OVERLAP = 16
_TRANSPOSING_OVERLAP = 12
_STRIDED_OVERLAP = 9
_MANY_TAPS = 48
_NARROW_VECTORS = 4


def _passes(slab: Stencil, isa: Target, scratch: Scratch) -> list[StencilPass]:
    passes = by_axis(slab, scratch) if len(slab.windowed) > 1 else [slab]
    return [StencilPass.of(each.canonicalised(), isa) for each in passes]


def _overlaps_by(stencil: Stencil, overlap: int) -> bool:
    """Whether enough windows overlap. Large windows outgrow the registers, so need less."""
    return stencil.overlap >= (_STRIDED_OVERLAP if stencil.volume >= _MANY_TAPS else overlap)


def _is_worth_transposing(stencil: Stencil, lanes: int) -> bool:
    row, plane = stencil.dims[-1], len(stencil.dims) - 1
    moved = [*stencil.sources, *stencil.at_target]
    element = stencil.rule.state_bytes + sum(operand.size for operand in moved)
    return (
        bool(row.access and row.access.periodic)
        and _overlaps_by(stencil, _TRANSPOSING_OVERLAP)
        and max(row.sources, row.targets) <= _NARROW_VECTORS * lanes
        and stencil.dims[0].targets >= lanes
        and lanes * plane_elements(stencil) * element <= 2 * _CACHE_BUDGET
        and not stencil.why_not_contiguous(stencil.operands, depth=plane)
        and all(math.prod(stencil.shape(o)[1:]) >= PIECE_BYTES // o.size for o in moved)
    )


def _transposed(stencil: Stencil, isa: Target, lanes: int) -> Slabs:
    slab, scratch = slab_of(stencil, lanes, None), Scratch()
    transposes, refs, strides = [], [], []
    for operand, ref, pitch in zip(slab.operands, slab.refs, slab.dims[0].strides, strict=True):
        if operand.is_uniform:  # its planes lie side by side already
            refs.append(ref)
            strides.append((*slab.strides(operand.name)[1:], pitch))
            continue
        shape = [*slab.shape(operand)[1:], lanes]
        vectors = BufferRef(SCRATCH, scratch.take(math.prod(shape) * operand.size))
        length, bits = math.prod(shape[:-1]), operand.type.bits
        transposes.append(
            Transpose(ref, vectors, pitch, length, bits, lanes, not operand.is_written)
        )
        refs.append(vectors)
        strides.append(dense_strides(shape, range(len(shape)), operand.size))
    dims = [*slab.dims[1:], Dim(Static(lanes), Static(lanes), ())]
    dims = [replace(d, strides=s) for d, s in zip(dims, zip(*strides, strict=True), strict=True)]
    inner = replace(slab, dims=tuple(dims), refs=tuple(refs))
    passes: list[SlabPass] = [
        *[each for each in transposes if each.inwards],
        *_passes(inner.canonicalised(), isa, scratch),
        *[each for each in transposes if not each.inwards],
    ]
    return Slabs.of(stencil, lanes, None, passes, scratch.size)


def _strided(kernel: CpuKernel, channels: int) -> CpuKernel:
    """`kernel`, adapted to a slab that has only some `channels` of each pixel.

    Pixels that lie far apart evict each other, so it takes whole cache lines, and prefetches.
    """
    if not isinstance(kernel, Tiled):
        return kernel
    *outer, split = kernel.splits
    state = kernel.stencil.rule.state
    count = LINE // (split.lanes * state[0].size) if len(state) == 1 and split.lanes > 1 else 1
    return replace(
        kernel,
        splits=(*outer, replace(split, count=max(count, split.count))),
        prefetch_distance=channels,
    )


def _fitting(stencil: Stencil) -> int:
    """How many planes or channels of states the cache holds."""
    return _CACHE_BUDGET // (plane_elements(stencil) * stencil.rule.state_bytes)


def _is_batched(stencil: Stencil) -> bool:
    """Whether the batch and the channels, which come first, could not be merged into planes.

    A prologue's operands keep them apart, and so does a max on some of an array's channels.
    """
    apart = len(stencil.dims) > 2 and not (stencil.dims[1].access or stencil.dims[1].pooled)
    return apart and (bool(stencil.uniforms) or stencil.rule.idempotent)


def declines(stencil: Stencil, isa: Target) -> str | None:
    """Why this schedule does not take the stencil, if it does not."""
    return _declines(entry_of(stencil) if _is_batched(stencil) else stencil, isa)


def _declines(stencil: Stencil, isa: Target) -> str | None:
    if not stencil.windowed or not (stencil.rule.associative or len(stencil.windowed) == 1):
        return "it takes windows that can go one axis at a time"
    if reason := why_slabs_cannot_overlap(stencil):
        return reason
    if _is_worth_transposing(stencil, costs.native_lanes(stencil, isa)):
        return None
    if len(stencil.windowed) < 2 or not _overlaps_by(stencil, _MIN_OVERLAP):
        return "few windows overlap"
    inner = stencil.dims[-1]
    if _fitting(stencil) < (1 if inner.access else min(_CHANNELS // 2, inner.targets)):
        return "a plane does not fit in the cache"
    return None


def slabs(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if reason := declines(stencil, isa):
        return reason
    if _is_batched(stencil):
        return replace(_in_slabs(entry_of(stencil), isa), stencil=stencil, batched=True)
    return _in_slabs(stencil, isa)


def _in_slabs(stencil: Stencil, isa: Target) -> Slabs:
    lanes, inner, fitting = costs.native_lanes(stencil, isa), stencil.dims[-1], _fitting(stencil)
    if _is_worth_transposing(stencil, lanes):
        return _transposed(stencil, isa, lanes)
    channels = None
    if not inner.access and inner.targets > min(fitting, 2 * _CHANNELS):
        channels = min(power_of_two_up_to(fitting), _CHANNELS)
    scratch = Scratch()
    passes = _passes(slab_of(stencil, 1, channels).canonicalised(), isa, scratch)
    if channels:
        passes = [replace(each, kernel=_strided(each.kernel, channels)) for each in passes]
    return Slabs.of(stencil, 1, channels, passes, scratch.size)
