"""The schedule for an innermost axis that is pooled or narrow, as in NCHW.

Threads' own loads would not coalesce there, so each block first copies its sources to shared
memory. The schedule declines if a direct kernel has the lower estimate.
"""

import functools
from collections.abc import Iterator

from poolkit._gpu import costs
from poolkit._gpu.builder import WORD
from poolkit._gpu.candidates import candidates, only_loops
from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import OpCounts, tiles

from . import direct, shared_costs
from .block_tiles import candidate_kernels, why_not_copyable
from .shared_kernel import SharedKernel

# Choosing block tiles is slow, so only the thread tiles with the lowest rough estimates get them,
# and a sample of the others in case that estimate misleads.
_BEST_TILES = 6
_SAMPLED_TILES = 3
_SAMPLE_STEP = 12
# Along a shorter row of sources, words would save no load.
_WORD_ROW = 6


def thread_tiles(stencil: Stencil, chip: Chip, lanes: int = 1) -> list[SharedKernel]:
    """A kernel for each thread tile, with no block tile yet, the most promising first."""
    strides = {operand.name: stencil.strides(operand.name) for operand in stencil.operands}

    def rough_estimate(option: tuple[SharedKernel, OpCounts]) -> float:
        """The estimate if the operands lay in shared memory already, at their own strides."""
        kernel, counts = option
        terms = shared_costs.tile_terms(kernel, counts, tiles(stencil, kernel.splits), strides)
        return costs.estimate(terms, chip)

    options = [(SharedKernel(stencil, s), counts) for s, counts in candidates(stencil, chip, lanes)]
    return [kernel for kernel, _ in sorted(options, key=rough_estimate)]


def _both_loads(kernel: SharedKernel) -> Iterator[SharedKernel]:
    """The kernel, and if its tiles read rows of narrow elements, one that loads them as words."""
    yield kernel
    dim, split = kernel.stencil.dims[-1], kernel.splits[-1]
    narrow = any(operand.size < WORD for operand in kernel.stencil.sources)
    plain = dim.access and dim.access.axis.dilation == 1 and split.walk == "unrolled"
    if narrow and plain and split.reads(dim) >= _WORD_ROW:
        yield SharedKernel(kernel.stencil, kernel.splits, in_words=True)


def ranked(stencil: Stencil, chip: Chip) -> list[tuple[float, SharedKernel]] | str:
    """The candidate kernels with their estimates, the lowest first, or why there is none."""
    if reason := why_not_copyable(stencil):
        return reason
    options = thread_tiles(stencil, chip)
    sampled = options[_BEST_TILES::_SAMPLE_STEP][:_SAMPLED_TILES]
    kernels = [
        (costs.estimate(shared_costs.cost_terms(kernel), chip), kernel)
        for option in options[:_BEST_TILES] + sampled
        for loaded in _both_loads(option)
        for kernel in candidate_kernels(loaded, chip)
    ]
    if not kernels:
        return "a tile's sources do not fit in shared memory"
    return sorted(kernels, key=lambda option: option[0])


@functools.lru_cache(maxsize=4)
def cheapest(stencil: Stencil, chip: Chip) -> tuple[float, SharedKernel] | str:
    kernels = ranked(stencil, chip)
    return kernels if isinstance(kernels, str) else kernels[0]


def prefers_direct(shared_cost: float, direct_cost: float, direct_lanes: int, chip: Chip) -> bool:
    """Whether a direct kernel is chosen. Near a copy's speed, vectors beat their estimates."""
    margin = chip.weights.vector_margin if direct_lanes > 1 else 1
    return direct_cost < shared_cost * margin


def shared(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if only_loops(stencil, chip):
        return "the windows are too little work to be worth a kernel of their own"
    best = cheapest(stencil, chip)
    if isinstance(best, str):
        return best
    direct_cost, splits = direct.cheapest(stencil, chip, direct.most_lanes(stencil))
    if prefers_direct(best[0], direct_cost, splits[-1].lanes, chip):
        return "loading straight from global memory is estimated to be faster"
    return best[1]
