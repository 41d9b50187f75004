"""What the cost model counts of kernels that use shared memory."""

import functools
import math
from collections.abc import Mapping, Sequence

from poolkit._gpu import costs
from poolkit._gpu.builder import CHUNK, WARP, WORD
from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._tiles.counts import OpCounts, count_ops, tiles

from .chain_kernel import ChainKernel
from .shared_kernel import SharedKernel
from .shared_layout import SharedLayout

_count_ops = functools.lru_cache(maxsize=256)(count_ops)


def _word_loads(kernel: SharedKernel, counts: OpCounts, operand: Operand) -> float:
    """The words that a tile loads of a narrow source. Each row may begin and end within one."""
    if not kernel.in_words or operand.size >= WORD:
        return 0
    dim, split = kernel.stencil.dims[-1], kernel.splits[-1]
    row = min(split.reads(dim), dim.sources)
    return counts.reads * (operand.size / WORD + 1.25 / row)


def tile_terms(
    kernel: SharedKernel,
    counts: OpCounts,
    block_tile: Sequence[int],
    pitches: Mapping[str, Sequence[int]],
) -> costs.CostTerms:
    """The terms of the tiles alone, with one warp to a block and nothing copied."""
    stencil, splits = kernel.stencil, kernel.splits

    def bank_cycles(operand: Operand) -> int:
        if operand.name not in pitches:
            return ceil_div(operand.size * splits[-1].lanes, WORD)
        access = costs.warp_access(stencil, splits, block_tile, operand, pitches[operand.name])
        return access.conflicts

    words = [_word_loads(kernel, counts, operand) for operand in stencil.sources]
    loads = zip(words, stencil.sources, strict=True)
    tile = costs.tile_terms(stencil, splits, counts)
    at_edges = 1 - len(kernel.inner_tiles) / splits[-1].tiles(stencil.dims[-1])
    return costs.CostTerms(
        tile._replace(masked_share=tile.masked_share * at_edges),
        stencil.traffic,
        blocks=ceil_div(math.prod(tiles(stencil, splits)), WARP),
        threads=WARP,
        block_tiles=WARP,
        is_direct=False,
        load_steps=round(sum((count or counts.reads) * bank_cycles(each) for count, each in loads)),
        store_steps=counts.targets * sum(map(bank_cycles, stencil.at_target)),
        word_loads=sum(words),
    )


def _block_terms(kernel: SharedKernel, layouts: Mapping[str, SharedLayout]) -> costs.CostTerms:
    pitches = {name: layout.pitches for name, layout in layouts.items()}
    terms = tile_terms(
        kernel, _count_ops(kernel.stencil, kernel.splits), kernel.block_tile, pitches
    )
    return terms._replace(block_tiles=math.prod(kernel.block_tile))


def _with_copies(
    terms: costs.CostTerms,
    kernel: SharedKernel | ChainKernel,
    copies: Sequence[tuple[Operand, SharedLayout]],
    inputs: Sequence[int],
) -> costs.CostTerms:
    """The terms with a kernel's blocks and copies. `inputs` has the bytes of those it fetches."""
    fetched = runs = unaligned_runs = elements = 0
    for operand, layout in copies:
        if not operand.is_written:
            fetched += layout.size
        if layout.aligned or not operand.is_written:
            runs += layout.runs
        else:
            unaligned_runs += layout.runs
            elements += layout.runs * 2 * CHUNK // operand.size
    return terms._replace(
        blocks=kernel.blocks,
        threads=kernel.threads,
        halo=max(fetched * kernel.blocks - sum(inputs), 0) / terms.traffic,
        shared_bytes=kernel.shared_bytes,
        copied_bytes=sum(layout.size for _, layout in copies),
        copied_elements=elements,
        runs=runs,
        unaligned_runs=unaligned_runs,
        run_chunks=sum(layout.runs * layout.chunks for _, layout in copies if layout.runs > 1),
    )


def cost_terms(kernel: SharedKernel | ChainKernel) -> costs.CostTerms:
    stages = [kernel] if isinstance(kernel, SharedKernel) else [kernel.producer, kernel.consumer]
    layouts = [{layout.name: layout for layout in stage.layouts} for stage in stages]
    copies = [(stage, layout) for stage in stages for layout in stage.layouts]
    if isinstance(kernel, SharedKernel):
        terms = _block_terms(kernel, layouts[0])
    else:
        linked = {source: layouts[0][result] for result, source in kernel.links}
        copies = [(stage, layout) for stage, layout in copies if layout not in linked.values()]
        terms = _block_terms(kernel.consumer, layouts[1] | linked)._replace(
            traffic=kernel.traffic, producer=_block_terms(kernel.producer, layouts[0])
        )
    copied = [(stage.stencil.operand(layout.name), layout) for stage, layout in copies]
    pairs = zip(copies, copied, strict=True)
    inputs = [stage.stencil.moved(each) for (stage, _), (each, _) in pairs if not each.is_written]
    return _with_copies(terms, kernel, copied, inputs)
