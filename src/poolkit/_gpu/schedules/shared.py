"""The schedule for an innermost axis that is pooled or narrow, as in NCHW.

Threads' own loads would not coalesce there, so each block first copies its sources to shared
memory. The schedule declines if a direct kernel has the lower estimate.
"""

import math
from collections.abc import Mapping, Sequence

from poolkit._gpu import costs
from poolkit._gpu.builder import CHUNK, WARP
from poolkit._gpu.candidates import Splits, candidates, only_loops
from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import OpCounts, tiles

from . import direct
from .block_tiles import candidate_kernels, why_not_copyable
from .shared_kernel import SharedKernel

# Choosing block tiles is slow, so only the thread tiles with the lowest rough estimates get them,
# and a sample of the others in case that estimate misleads.
_BEST_TILES = 6
_SAMPLED_TILES = 3
_SAMPLE_STEP = 12


def _access_terms(
    stencil: Stencil,
    splits: Splits,
    counts: OpCounts,
    block_tile: Sequence[int],
    pitches: Mapping[str, Sequence[int]],
) -> costs.CostTerms:
    """The terms of the tiles alone, with one warp to a block and nothing copied."""

    def bank_cycles(operand: Operand) -> int:
        if operand.name not in pitches:
            return 1
        access = costs.warp_access(stencil, splits, block_tile, operand, pitches[operand.name])
        return access.conflicts * ceil_div(operand.size, 4)

    return costs.CostTerms(
        costs.tile_terms(stencil, splits, counts),
        stencil.traffic,
        blocks=ceil_div(math.prod(tiles(stencil, splits)), WARP),
        threads=WARP,
        block_tiles=WARP,
        is_direct=False,
        load_steps=counts.reads * sum(map(bank_cycles, stencil.sources)),
        store_steps=counts.targets * sum(map(bank_cycles, stencil.at_target)),
    )


def cost_terms(kernel: SharedKernel, counts: OpCounts) -> costs.CostTerms:
    stencil = kernel.stencil
    operands = {operand.name: operand for operand in stencil.operands}
    fetched = runs = unaligned_runs = elements = 0
    for layout in kernel.layouts:
        operand = operands[layout.name]
        if operand.is_source:
            fetched += layout.size
        if operand.is_source or layout.aligned:
            runs += layout.runs
        else:
            unaligned_runs += layout.runs
            elements += layout.runs * 2 * CHUNK // operand.size
    pitches = {layout.name: layout.pitches for layout in kernel.layouts}
    return _access_terms(stencil, kernel.splits, counts, kernel.block_tile, pitches)._replace(
        blocks=kernel.blocks,
        threads=kernel.threads,
        block_tiles=math.prod(kernel.block_tile),
        halo=max(fetched * kernel.blocks / stencil.traffic - costs.source_share(stencil), 0),
        shared_bytes=kernel.shared_bytes,
        copied_bytes=sum(layout.size for layout in kernel.layouts),
        copied_elements=elements,
        runs=runs,
        unaligned_runs=unaligned_runs,
    )


def ranked(stencil: Stencil, chip: Chip) -> list[tuple[float, SharedKernel]] | str:
    """The candidate kernels with their estimates, the lowest first, or why there is none."""
    if reason := why_not_copyable(stencil):
        return reason
    strides = {operand.name: stencil.strides(operand.name) for operand in stencil.operands}

    def rough_estimate(option: tuple[Splits, OpCounts]) -> float:
        """The estimate if the operands lay in shared memory already, at their own strides."""
        splits, counts = option
        terms = _access_terms(stencil, splits, counts, tiles(stencil, splits), strides)
        return costs.estimate(terms, chip)

    options = sorted(candidates(stencil, chip, 1), key=rough_estimate)
    sampled = options[_BEST_TILES::_SAMPLE_STEP][:_SAMPLED_TILES]
    kernels = [
        (costs.estimate(cost_terms(kernel, counts), chip), kernel)
        for splits, counts in options[:_BEST_TILES] + sampled
        for kernel in candidate_kernels(SharedKernel(stencil, splits), chip)
    ]
    if not kernels:
        return "a tile's sources do not fit in shared memory"
    return sorted(kernels, key=lambda option: option[0])


def prefers_direct(shared_cost: float, direct_cost: float, direct_lanes: int, chip: Chip) -> bool:
    """Whether a direct kernel is chosen. Near a copy's speed, vectors beat their estimates."""
    margin = chip.weights.vector_margin if direct_lanes > 1 else 1
    return direct_cost < shared_cost * margin


def shared(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if only_loops(stencil, chip):
        return "the windows are too little work to be worth a kernel of their own"
    kernels = ranked(stencil, chip)
    if isinstance(kernels, str):
        return kernels
    cost, kernel = kernels[0]
    direct_cost, splits = direct.cheapest(stencil, chip, direct.most_lanes(stencil))
    if prefers_direct(cost, direct_cost, splits[-1].lanes, chip):
        return "loading straight from global memory is estimated to be faster"
    return kernel
