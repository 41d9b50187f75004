"""Chooses the block tile of a shared-memory kernel, and lays it out in shared memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from poolkit._gpu.builder import CHUNK, MAX_THREADS, SECTOR, WARP
from poolkit._gpu.candidates import Splits
from poolkit._gpu.kernel import Chip, dynamic_grid, static_ones
from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import has_regular_footprint, operand_footprint, tiles

from .shared_kernel import SharedKernel, unclamped_dim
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
        if any(step % operand.size for step in (stencil.align, *stencil.strides(operand.name))):
            return f"{operand.name} is not aligned to its elements"
    return stencil.why_not_contiguous(stencil.operands)


def _intervals(
    stencil: Stencil, splits: Splits, block_tile: Sequence[int], operand: Operand
) -> list[Interval]:
    """The part of an operand that a block tile covers, by dimension."""
    intervals = []
    for dim, split, count in zip(stencil.dims, splits, block_tile, strict=True):
        if count >= split.tiles(dim):
            intervals.append(Interval(0, 0, int(dim.extent(operand)), whole=True))
        else:
            first, last, step = operand_footprint(dim, split, operand)
            extent = (count - 1) * step + last - first + 1
            intervals.append(Interval(first, count * step, extent, whole=False))
    return intervals


def _stores_coalesce(stencil: Stencil, splits: Splits, operand: Operand) -> bool:
    """Whether neighbouring threads would store whole words, and whole sectors together."""
    run = operand.size
    for dim, split in zip(stencil.dims[::-1], splits[::-1], strict=True):
        if split.width(dim) > 1:
            break
        run *= dim.targets
    return operand.size >= 4 and run % SECTOR == 0


def _copied_operands(kernel: SharedKernel) -> list[Operand]:
    """The operands in shared memory: all sources, and results whose stores would not coalesce."""
    stencil = kernel.stencil
    results = [
        operand
        for operand in stencil.operands
        if operand.role == "result"
        and (kernel.copies_all_results or not _stores_coalesce(stencil, kernel.splits, operand))
    ]
    return [*stencil.sources, *results]


def with_block_tile(kernel: SharedKernel, block_tile: Sequence[int]) -> SharedKernel:
    """The kernel in which a block takes so many thread tiles along each dimension."""
    stencil, splits = kernel.stencil, kernel.splits
    unclamped = unclamped_dim(stencil)
    dim, split = stencil.dims[unclamped], splits[unclamped]
    layouts, allocated = [], 0
    for operand in _copied_operands(kernel):
        intervals = _intervals(stencil, splits, block_tile, operand)
        before = after = 0
        if operand.is_source and intervals[unclamped].whole and split.walk != "looped":
            # Tiles load past both ends of this dimension, which must stay within shared memory.
            first, last, step = split.footprint(dim)
            pitch = SharedLayout.of(stencil, operand, intervals, 0).pitches[unclamped]
            beyond = (-first, (split.tiles(dim) - 1) * step + last + 1 - dim.sources)
            before, after = (ceil_div(max(n, 0) * pitch, CHUNK) * CHUNK for n in beyond)
        layout = SharedLayout.of(stencil, operand, intervals, allocated + before)
        layouts.append(layout)
        allocated = layout.offset + layout.size + after
    tiles_per_thread = ceil_div(math.prod(block_tile), MAX_THREADS)
    warps = max(ceil_div(math.prod(block_tile), WARP * tiles_per_thread), 2)
    grid = list(map(ceil_div, tiles(stencil, splits), block_tile))
    return replace(
        kernel,
        block_tile=static_ones(block_tile),
        grid=dynamic_grid(static_ones(grid)),
        whole=tuple(count == 1 for count in grid),
        layouts=tuple(layouts),
        block_threads=warps * WARP,
        allocated=allocated,
    )


def _grown(kernel: SharedKernel, dim: int, budget: int) -> SharedKernel | None:
    """The kernel with a longer block tile along one dimension, if one fits in `budget` bytes."""
    all_tiles = tiles(kernel.stencil, kernel.splits)
    now, most, spacing = kernel.block_tile[dim], all_tiles[dim], kernel.splits[dim].spacing
    if now >= most:
        return None
    counts = [2 * now, now * 5 // 4 + 1]
    if dim == 0:
        # The block tile must not depend on the first dimension's size, which is never compiled in.
        counts = [min(count, most) for count in (4 * now, *counts)]
    else:
        # Blocks share the dimension equally.
        counts = [ceil_div(most, max(most // count, 1)) for count in counts]
    for count in counts:
        if dim == len(all_tiles) - 1 and WARP // 2 < count < most:
            count = ceil_div(count, WARP // 2) * (WARP // 2)  # whole sectors
        block_tile = list(kernel.block_tile)
        block_tile[dim] = min(ceil_div(count, spacing) * spacing, most)
        larger = with_block_tile(kernel, block_tile)
        if larger.allocated <= budget:
            return larger
    return None


def candidate_kernels(kernel: SharedKernel, chip: Chip) -> Iterator[SharedKernel]:
    """The kernel with one block tile for each budget of shared memory, the smallest first.

    A block tile grows greedily, along the dimension that saves the most halo and runs.
    """
    stencil, splits = kernel.stencil, kernel.splits

    def copied_bytes(option: SharedKernel) -> float:
        run_bytes = chip.weights.growth_run_bytes
        size = sum(layout.size + run_bytes * layout.runs for layout in option.layouts)
        return float(size * option.blocks)

    smallest = [
        split.spacing if has_regular_footprint(dim, split) else split.tiles(dim)
        for dim, split in zip(stencil.dims, splits, strict=True)
    ]
    best = with_block_tile(kernel, smallest)
    inner_dims = range(len(splits) - 1, 0, -1)
    largest_budget = max(stencil.traffic // (4 * chip.sm_count), 4096)  # four blocks for each SM
    for budget in sorted({min(budget, largest_budget) for budget in _BUDGETS}):
        while options := [larger for dim in inner_dims if (larger := _grown(best, dim, budget))]:
            best = min(options, key=copied_bytes)
        while larger := _grown(best, 0, budget):
            best = larger
        if best.allocated <= min(chip.shared_bytes, _BUDGETS[-1]):
            yield best
