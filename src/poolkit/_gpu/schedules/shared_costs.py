"""What the cost model counts of kernels that use shared memory."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolkit._gpu import costs
from poolkit._gpu.builder import CHUNK, WARP, WORD
from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil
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


def _block_terms(kernel: SharedKernel, layouts: Sequence[SharedLayout]) -> costs.CostTerms:
    pitches = {layout.name: layout.pitches for layout in layouts}
    terms = tile_terms(
        kernel, _count_ops(kernel.stencil, kernel.splits), kernel.block_tile, pitches
    )
    return terms._replace(block_tiles=math.prod(kernel.block_tile))


class _Part(NamedTuple):
    """A block's part of an operand that lies in global memory."""

    stencil: Stencil
    layout: SharedLayout
    is_copied: bool = True

    @property
    def operand(self) -> Operand:
        return self.stencil.operand(self.layout.name)


def _with_blocks(
    terms: costs.CostTerms, kernel: SharedKernel | ChainKernel, parts: Sequence[_Part]
) -> costs.CostTerms:
    """The terms with a kernel's blocks, and with what each moves."""
    halo = runs = unaligned_runs = elements = 0
    for part in parts:
        layout, operand = part.layout, part.operand
        if not operand.is_written:
            halo += layout.size * kernel.blocks - part.stencil.moved(operand)
        if layout.aligned or not operand.is_written:
            runs += layout.runs
        else:
            unaligned_runs += layout.runs
            elements += layout.runs * 2 * CHUNK // operand.size
    copied = [part.layout for part in parts if part.is_copied]
    return terms._replace(
        blocks=kernel.blocks,
        threads=kernel.threads,
        halo=max(halo, 0) / terms.traffic,
        shared_bytes=kernel.shared_bytes,
        copied_bytes=sum(layout.size for layout in copied),
        copied_elements=elements,
        runs=runs,
        unaligned_runs=unaligned_runs,
        run_chunks=sum(layout.runs * layout.chunks for layout in copied if layout.runs > 1),
    )


def _chain_terms(kernel: ChainKernel) -> costs.CostTerms:
    producer, consumer = kernel.producer, kernel.consumer
    produced = {layout.name: layout for layout in producer.layouts}
    links = [replace(produced[result], name=source) for result, source in kernel.links]
    terms = _block_terms(consumer, [*consumer.layouts, *links])._replace(
        traffic=kernel.traffic, producer=_block_terms(producer, producer.layouts)
    )
    linked = [result for result, _ in kernel.links]
    parts = [_Part(producer.stencil, each) for each in producer.layouts if each.name not in linked]
    parts += [_Part(producer.stencil, layout, False) for layout in kernel.read_directly]
    parts += [_Part(consumer.stencil, layout) for layout in consumer.layouts]
    return _with_blocks(terms, kernel, parts)


def cost_terms(kernel: SharedKernel | ChainKernel) -> costs.CostTerms:
    if isinstance(kernel, ChainKernel):
        return _chain_terms(kernel)
    parts = [_Part(kernel.stencil, layout) for layout in kernel.layouts]
    return _with_blocks(_block_terms(kernel, kernel.layouts), kernel, parts)
