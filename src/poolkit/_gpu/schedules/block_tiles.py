"""Chooses the block tile of a shared-memory kernel, and lays it out in shared memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from poolkit._gpu.builder import CHUNK, MAX_THREADS, SECTOR, WARP, WORD
from poolkit._gpu.kernel import Chip, dynamic_grid, static_ones
from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import has_regular_footprint, operand_footprint, tiles

from .shared_kernel import SharedKernel
from .shared_layout import Interval, SharedLayout

# Bytes of shared memory. Several blocks must fit on an SM, so that some load while others compute.
_BUDGETS = (16 << 10, 27 << 10, 44 << 10, 72 << 10)


def why_not_copyable(stencil: Stencil) -> str | None:
    """Why a pass cannot go through shared memory, if it cannot."""
    if not stencil.windowed:
        return "no axis is pooled"
    if any(dim.access and dim.access.scattered for dim in stencil.dims):
        return "it reads only the ends of an axis"
    for operand in stencil.operands:
        steps = stencil.ref(operand.name).align, *stencil.strides(operand.name)
        if any(step % operand.size for step in steps):
            return f"{operand.name} is not aligned to its elements"
    return stencil.why_not_contiguous(stencil.operands)


def spans_of(kernel: SharedKernel, block_tile: Sequence[int]) -> list[Interval]:
    """The thread tiles that a block takes along each dimension, if blocks do not overlap."""
    pairs = zip(block_tile, tiles(kernel.stencil, kernel.splits), strict=True)
    return [Interval(0, count, count, whole=count >= most) for count, most in pairs]


def intervals(kernel: SharedKernel, spans: Sequence[Interval], operand: Operand) -> list[Interval]:
    """The part of an operand that a block's thread tiles cover, by dimension."""
    parts = []
    for dim, split, span in zip(kernel.stencil.dims, kernel.splits, spans, strict=True):
        if span.whole:
            parts.append(Interval(0, 0, int(dim.extent(operand)), whole=True))
        else:
            first, last, step = operand_footprint(dim, split, operand)
            extent = (span.extent - 1) * step + last - first + 1
            parts.append(Interval(span.first * step + first, span.step * step, extent, whole=False))
    return parts


def coalesces(kernel: SharedKernel, operand: Operand) -> bool:
    """Whether neighbouring threads would access whole words, and whole sectors together."""
    run = operand.size
    for dim, split in zip(kernel.stencil.dims[::-1], kernel.splits[::-1], strict=True):
        if split.width(dim) > split.lanes:
            break
        run *= dim.targets
    return operand.size * kernel.splits[-1].lanes >= WORD and run % SECTOR == 0


def copied_at_target(kernel: SharedKernel) -> list[Operand]:
    """The operands at the targets that go through shared memory, since they would not coalesce."""
    return [
        operand
        for operand in kernel.stencil.at_target
        if operand.role in ("result", "pointwise")
        and (kernel.copies_all_results or not coalesces(kernel, operand))
    ]


def margins(kernel: SharedKernel, layout: SharedLayout) -> tuple[int, int]:
    """The bytes before and after a source that tiles load, though they do not use them."""
    dim_index = kernel.stencil.windowed[-1]
    dim, split = kernel.stencil.dims[dim_index], kernel.splits[dim_index]
    beyond = 0, 0
    if kernel.whole[dim_index] and not kernel.clamps[dim_index] and split.walk != "looped":
        first, last, step = split.footprint(dim)
        beyond = -first, (split.tiles(dim) - 1) * step + last + 1 - dim.sources
    extra = 2 * WORD * kernel.in_words
    before, after = (max(n, 0) * layout.pitches[dim_index] + extra for n in beyond)
    return ceil_div(before, CHUNK) * CHUNK, ceil_div(after, CHUNK) * CHUNK


def with_spans(kernel: SharedKernel, spans: Sequence[Interval]) -> SharedKernel:
    """The kernel with its block tile, but with nothing in shared memory yet."""
    # Tiles load past the ends of the innermost pooled dimension, so their offsets are constant.
    # Where blocks divide a dimension, shared memory spans all that their tiles load.
    unclamped = kernel.stencil.windowed[-1]
    return replace(
        kernel,
        block_tile=static_ones([span.extent for span in spans]),
        whole=tuple(span.whole for span in spans),
        clamps=tuple(span.whole and dim != unclamped for dim, span in enumerate(spans)),
    )


def with_copies(
    kernel: SharedKernel, spans: Sequence[Interval], operands: Sequence[Operand], allocated: int = 0
) -> SharedKernel:
    """The kernel with those operands in shared memory, after the bytes that are `allocated`."""
    layouts = []
    for operand in operands:
        layout = SharedLayout.of(kernel.stencil, operand, intervals(kernel, spans, operand))
        layout, allocated = layout.placed(
            allocated, *margins(kernel, layout) if operand.is_source else ()
        )
        layouts.append(layout)
    return replace(kernel, layouts=tuple(layouts), allocated=allocated)


def threads_for(thread_tiles: int) -> int:
    """The threads of a block that has so many tiles, each of which takes equally many."""
    return max(ceil_div(thread_tiles, WARP * ceil_div(thread_tiles, MAX_THREADS)), 2) * WARP


def grid_of(kernel: SharedKernel) -> tuple[int, ...]:
    grid = list(map(ceil_div, tiles(kernel.stencil, kernel.splits), kernel.block_tile))
    return dynamic_grid(static_ones(grid))


def with_block_tile(kernel: SharedKernel, block_tile: Sequence[int]) -> SharedKernel:
    """The kernel in which a block takes so many thread tiles along each dimension."""
    spans = spans_of(kernel, block_tile)
    kernel = with_spans(kernel, spans)
    kernel = with_copies(kernel, spans, [*kernel.stencil.sources, *copied_at_target(kernel)])
    return replace(kernel, grid=grid_of(kernel), block_threads=threads_for(math.prod(block_tile)))


class _Blocked(Protocol):
    @property
    def block_tile(self) -> tuple[int, ...]: ...

    @property
    def layouts(self) -> tuple[SharedLayout, ...]: ...

    @property
    def shared_bytes(self) -> int: ...

    @property
    def blocks(self) -> int: ...


Blocked = TypeVar("Blocked", bound=_Blocked)


def _longer(now: int, most: int, granule: int, dim: int, rank: int) -> Iterator[int]:
    """The lengths to which a block tile may grow along a dimension, the longest first."""
    counts = [2 * now, now * 5 // 4 + 1] if now < most else []
    if dim == 0 and counts:
        # The block tile must not depend on the first dimension's size, which is never compiled in.
        counts = [min(count, most) for count in (4 * now, *counts)]
    else:
        # Blocks share the dimension equally.
        counts = [ceil_div(most, max(most // count, 1)) for count in counts]
    for count in counts:
        if dim == rank - 1 and WARP // 2 < count < most:
            count = ceil_div(count, WARP // 2) * (WARP // 2)  # whole sectors
        yield min(ceil_div(count, granule) * granule, most)


def grown(
    lay_out: Callable[[Sequence[int]], Blocked],
    granules: Sequence[int],
    all_tiles: Sequence[int],
    traffic: int,
    chip: Chip,
) -> Iterator[Blocked]:
    """A kernel with one block tile for each budget of shared memory, the smallest first.

    A block tile consists of whole `granules`. It grows greedily, along the dimension that saves
    the most halo and runs.
    """

    def copied_bytes(option: Blocked) -> float:
        run_bytes = chip.weights.growth_run_bytes
        size = sum(layout.size + run_bytes * layout.runs for layout in option.layouts)
        return float(size * option.blocks)

    def longer(dim: int, budget: int) -> Blocked | None:
        now = best.block_tile
        for count in _longer(now[dim], all_tiles[dim], granules[dim], dim, len(now)):
            larger = lay_out([*now[:dim], count, *now[dim + 1 :]])
            if larger.shared_bytes <= budget:
                return larger
        return None

    best = lay_out(granules)
    inner_dims = range(len(granules) - 1, 0, -1)
    largest_budget = max(traffic // (4 * chip.sm_count), 4096)  # four blocks for each SM
    for budget in sorted({min(budget, largest_budget) for budget in _BUDGETS}):
        while options := [larger for dim in inner_dims if (larger := longer(dim, budget))]:
            best = min(options, key=copied_bytes)
        while larger := longer(0, budget):
            best = larger
        if best.shared_bytes <= min(chip.shared_bytes, _BUDGETS[-1]):
            yield best


def candidate_kernels(kernel: SharedKernel, chip: Chip) -> Iterator[SharedKernel]:
    """The kernel with each block tile that is worth trying."""
    stencil, splits = kernel.stencil, kernel.splits
    granules = [
        split.spacing if has_regular_footprint(dim, split) else split.tiles(dim)
        for dim, split in zip(stencil.dims, splits, strict=True)
    ]
    lay_out = functools.partial(with_block_tile, kernel)
    return grown(lay_out, granules, tiles(stencil, splits), stencil.traffic, chip)
