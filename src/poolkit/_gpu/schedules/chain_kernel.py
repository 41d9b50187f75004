"""The kernel of two passes, of which the second reads the first's results from shared memory.

The first pass is the producer, and the second the consumer. The arrays between them are links. A
block's producer computes all that its consumer reads, so neighbouring blocks both compute the halo.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit._gpu.builder import WORD, PtxBuilder
from poolkit._gpu.kernel import GpuKernel
from poolkit._ir.values import Number, ceil_div, unravel
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes, Static, Strides
from poolkit._tiles.counts import operand_footprint, tiles

from . import block_tiles
from .shared_kernel import SharedKernel, copy_phase
from .shared_layout import Interval, SharedLayout

# So many 16-bit elements fill a sector.
_SHORTEST_RUN = 16

Links = tuple[tuple[str, str], ...]
"""Each link's name as a result of the producer, and as a source of the consumer."""


@dataclass(frozen=True)
class ChainKernel(GpuKernel):
    """Its `stencil` is the consumer's. Block `n`'s producer starts at tile `first + n * step`."""

    producer: SharedKernel
    consumer: SharedKernel
    links: Links
    first: Strides
    step: Sizes

    @property
    def block_tile(self) -> Sizes:
        return self.consumer.block_tile

    @property
    def layouts(self) -> tuple[SharedLayout, ...]:
        """All of a block's arrays, with the room that they take, or would, in shared memory."""
        return *self.producer.layouts, *self.consumer.layouts, *self.read_directly

    @property
    def read_directly(self) -> list[SharedLayout]:
        """A block's part of each source that its threads load from global memory."""
        producer, copied = self.producer, [layout.name for layout in self.producer.layouts]
        spans = list(map(Interval, self.first, self.step, producer.block_tile, producer.whole))
        return [
            SharedLayout.of(producer.stencil, each, block_tiles.intervals(producer, spans, each))
            for each in producer.stencil.sources
            if each.name not in copied
        ]

    @property
    def threads(self) -> Number:
        return self.consumer.threads

    @property
    def blocks(self) -> Number:
        return self.consumer.blocks

    @property
    def shared_bytes(self) -> int:
        return self.consumer.shared_bytes

    @property
    def traffic(self) -> int:
        """The bytes that both passes move, but for the links."""
        producer = self.producer.stencil
        linked = sum(producer.moved(producer.operand(name)) for name, _ in self.links)
        return producer.traffic + self.stencil.traffic - 2 * linked

    @property
    def tiling(self) -> str:
        return f"{self.producer.tiling}, then {self.consumer.tiling}"

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        block_at = unravel(builder.block_id(self.blocks), self.consumer.grid)
        own = [at * count for at, count in zip(block_at, self.block_tile, strict=True)]
        needed = [
            at * step + builder.index(first).to(builder.index_type)
            for at, step, first in zip(block_at, self.step, self.first, strict=True)
        ]
        produced = self.producer.copies(builder, frame, needed)
        consumed = self.consumer.copies(builder, frame, own)
        linked = {source: produced[result] for result, source in self.links}
        copies = [c for c in (*produced.values(), *consumed.values()) if c not in linked.values()]
        copy_phase(builder, self.threads, [copy for copy in copies if copy.is_fetched])
        self.producer.compute(builder, frame, produced, needed)
        self.consumer.compute(builder, frame, consumed | linked, own)
        copy_phase(builder, self.threads, [copy for copy in copies if not copy.is_fetched])


def _group(kernel: SharedKernel, dim: int) -> int:
    """The targets of the fewest tiles that cover a range without gaps."""
    split = kernel.splits[dim]
    return split.width(kernel.stencil.dims[dim]) * split.spacing


def granules(producer: SharedKernel, consumer: SharedKernel) -> list[int]:
    """The fewest of the consumer's tiles whose sources are a whole number of the producer's."""
    counts = []
    for index, (dim, split) in enumerate(zip(consumer.stencil.dims, consumer.splits, strict=True)):
        step = operand_footprint(dim, split, consumer.stencil.sources[0])[2]
        count = math.lcm(step * split.spacing, _group(producer, index)) // step
        counts.append(count)
    inner, split = consumer.stencil.dims[-1], consumer.splits[-1]
    counts[-1] *= ceil_div(_SHORTEST_RUN, counts[-1] * split.width(inner))
    return list(map(min, counts, tiles(consumer.stencil, consumer.splits)))


def _needed_spans(producer: SharedKernel, read: list[Interval], grid: Sizes) -> list[Interval]:
    """The producer's tiles for the links' part that is `read`. All blocks together take all."""
    spans = []
    for dim, split, part, blocks in zip(
        producer.stencil.dims, producer.splits, read, grid, strict=True
    ):
        width, count = split.width(dim), split.tiles(dim)
        if part.whole:
            spans.append(Interval(0, 0, count, whole=True))
            continue
        first, step = min(part.first // width, 0), part.step // width
        end = max(ceil_div(part.first + part.extent, width), step, count - (blocks - 1) * step)
        spans.append(Interval(first, step, end - first, whole=False))
    return spans


def _one_tile_clamps(kernel: SharedKernel) -> SharedKernel:
    """The kernel with no margins round a dimension of one tile, whose clamps are constants."""
    pairs = zip(kernel.clamps, tiles(kernel.stencil, kernel.splits), strict=True)
    return replace(kernel, clamps=tuple(clamps or count == 1 for clamps, count in pairs))


def chain_kernel(
    producer: SharedKernel, consumer: SharedKernel, links: Links, block_tile: Sequence[int]
) -> ChainKernel:
    """The kernel in which a block takes so many of the consumer's tiles along each dimension."""
    results, sources = zip(*links, strict=True)
    own = block_tiles.spans_of(consumer, block_tile)
    consumer = _one_tile_clamps(block_tiles.with_spans(consumer, own))
    grid = block_tiles.grid_of(consumer)
    read = block_tiles.intervals(consumer, own, consumer.stencil.operand(sources[0]))
    needed = _needed_spans(producer, read, grid)
    producer = _one_tile_clamps(block_tiles.with_spans(producer, needed))

    inputs = producer.stencil.sources
    if not producer.copies_all_results and all(block_tiles.coalesces(producer, n) for n in inputs):
        inputs, producer = [], replace(producer, clamps=(True,) * len(needed))
    copied = [
        n for n in (*inputs, *block_tiles.copied_at_target(producer)) if n.name not in results
    ]
    producer = block_tiles.with_copies(producer, needed, copied)
    allocated, layouts = producer.shared_bytes, list(producer.layouts)
    lanes = max(kernel.splits[-1].lanes for kernel in (producer, consumer))
    crosswise = any(kernel.stencil.dims[-1].access for kernel in (producer, consumer))
    for link in map(producer.stencil.operand, results):
        parts = block_tiles.intervals(producer, needed, link)
        unit = max(lanes * link.size, WORD) * crosswise
        layout = SharedLayout.of(producer.stencil, link, parts).packed(link.size, unit)
        layout, allocated = layout.placed(allocated, *block_tiles.margins(consumer, layout))
        layouts.append(layout)
    operands = *consumer.stencil.sources, *block_tiles.copied_at_target(consumer)
    copied = [operand for operand in operands if operand.name not in sources]
    consumer = block_tiles.with_copies(consumer, own, copied, allocated)

    threads = block_tiles.threads_for(max(math.prod(k.block_tile) for k in (producer, consumer)))
    return ChainKernel(
        consumer.stencil,
        replace(producer, layouts=tuple(layouts), block_threads=threads, allocated=Static(0)),
        replace(consumer, grid=grid, block_threads=threads),
        links,
        tuple(span.first or Static(0) for span in needed),
        tuple(span.step or Static(0) for span in needed),
    )
