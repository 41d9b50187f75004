"""The shared-memory kernel.

A block copies the sources of its block tile to shared memory, its threads compute their tiles
from there, and it copies the results back. Barriers separate the three phases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit._gpu.builder import CHUNK, WORD, PtxBuilder
from poolkit._gpu.kernel import GpuKernel, describe_splits
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import I32, Number, Type, Value, all_of, ceil_div, maximum, select, unravel
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Index, Operands
from poolkit._tiles.counts import operand_footprint, tiles
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile

from .shared_layout import SharedCopy, SharedLayout

_FEWEST_INNER_TILES = 12

Copies = dict[str, SharedCopy]


class _SharedOperands(Operands):
    """Operands that are accessed in shared memory if they have a copy there."""

    def __init__(self, frame: Frame, kernel: "SharedKernel", copies: Copies) -> None:
        super().__init__(frame, kernel.stencil, kernel.splits[-1].lanes)
        self._copies, self._in_words = copies, kernel.in_words

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        if name not in self._copies:
            return super().locate(name, at, lanes)
        pointer = self._copies[name].locate([index.position for index in at])
        return replace(pointer, align=min(pointer.align * lanes, CHUNK))

    def load(self, name: str, at: Sequence[Index]) -> Value:
        operand = self.stencil.operand(name)
        if self._in_words and operand.is_source and operand.size < WORD:
            return _from_word(self.locate(name, at, 1), operand.type)
        return super().load(name, at)


def _from_word(pointer: Pointer, type: Type) -> Value:
    """A narrow element, taken from aligned words that its neighbours' loads share."""
    builder, base = pointer.base.builder, Pointer(pointer.base)
    lead = base.address.to(I32).wrapping() & (WORD - 1)
    word, within = divmod(pointer.offset, WORD)
    start = replace(base + -lead, align=WORD) + word * WORD
    low, high = ((start + offset).load_once(I32) for offset in (0, WORD))
    return builder.intrinsic("fshr", high, low, lead << 3).bitcast(type).lane(within // type.size)


@dataclass(frozen=True)
class SharedKernel(GpuKernel):
    """A kernel with a block for each block tile. `with_block_tile` fills in the defaults."""

    splits: tuple[Split, ...]
    in_words: bool = False
    """Whether narrow sources are loaded a word at a time."""
    block_tile: Sizes = ()
    """The thread tiles of one block, by dimension."""
    grid: Sizes = ()
    """The blocks, by dimension."""
    whole: tuple[bool, ...] = ()
    """Whether one block covers the whole dimension."""
    clamps: tuple[bool, ...] = ()
    """Whether loads keep within the dimension, since shared memory has no room past its ends."""
    layouts: tuple[SharedLayout, ...] = ()
    block_threads: Size = 0
    allocated: Size = 0
    """The bytes of shared memory."""

    copies_all_results = False
    """Whether results go through shared memory even where threads would write whole sectors."""

    @property
    def threads(self) -> Number:
        return self.block_threads

    @property
    def shared_bytes(self) -> int:
        return int(self.allocated)

    @property
    def blocks(self) -> Number:
        return math.prod(self.grid)

    @property
    def tiling(self) -> str:
        pairs = zip(self.splits, self.stencil.dims, self.block_tile, strict=True)
        outputs = [min(count * split.width(dim), dim.targets) for split, dim, count in pairs]
        tile = describe_splits(self.stencil, self.splits) + ", loaded as words" * self.in_words
        return f"{tile}, block tile {' x '.join(map(str, outputs))}"

    @property
    def inner_tiles(self) -> range:
        """The tiles of a long row that meet no padding, if they get code of their own."""
        dim, split = self.stencil.dims[-1], self.splits[-1]
        known = not any(isinstance(size, Value) for size in (dim.sources, dim.targets))
        if not (known and dim.access and not dim.access.all_real and split.walk == "sliding"):
            return range(0)
        first, last, step = split.footprint(dim)
        end = min((dim.sources - 1 - last) // step + 1, dim.targets // split.width(dim))
        inner = range(ceil_div(max(-first, 0), step), end)
        return inner if _FEWEST_INNER_TILES <= len(inner) < split.tiles(dim) else range(0)

    def _corner(self, operand: Operand, first: list[Number]) -> list[Number]:
        """Where in an operand the block tile starts whose first thread tile is `first`."""
        corner = []
        for dim, split, tile, whole in zip(
            self.stencil.dims, self.splits, first, self.whole, strict=True
        ):
            start, _, step = (0, 0, 0) if whole else operand_footprint(dim, split, operand)
            corner.append(tile * step + start)
        return corner

    def emit_tile(self, operands: Operands, at: list[Value]) -> None:
        """Write the work of one thread tile."""
        dims = zip(self.splits, self.stencil.dims, at, self.clamps, strict=True)
        walks = [
            split.start(operands.frame, dim, tile, clamps) for split, dim, tile, clamps in dims
        ]
        Tile(operands, walks).run()

    def copies(self, builder: PtxBuilder, frame: Frame, first: list[Number]) -> Copies:
        """The operands in shared memory, of the block whose first thread tile is `first`."""
        corners = (self._corner(self.stencil.operand(each.name), first) for each in self.layouts)
        return {
            layout.name: SharedCopy(layout, builder, frame, self.stencil, corner)
            for layout, corner in zip(self.layouts, corners, strict=True)
        }

    def compute(
        self, builder: PtxBuilder, frame: Frame, copies: Copies, first: list[Number]
    ) -> None:
        """Write the phase in which that block's threads compute their tiles."""
        all_tiles, inner = tiles(self.stencil, self.splits), self.inner_tiles

        def emit_within(at: list[Value], inner: range | None = None) -> None:
            at = [tile.assume(0, count - 1) for tile, count in zip(at, all_tiles, strict=True)]
            at[-1] = at[-1].assume(inner[0], inner[-1]) if inner else at[-1]
            self.emit_tile(_SharedOperands(frame, self, copies), at)

        def compute_tile(tile_id: Value) -> None:
            if inner and self.whole[-1]:
                tile_id = _edges_last(tile_id, math.prod(self.block_tile), all_tiles[-1], inner)
            at = [a + b for a, b in zip(first, unravel(tile_id, self.block_tile), strict=True)]
            dims = zip(at, all_tiles, self.whole, strict=True)
            exists = all_of([whole or (tile >= 0) & (tile < n) for tile, n, whole in dims])
            with builder.when(exists):
                is_inner = (at[-1] >= inner.start) & (at[-1] < inner.stop) if inner else False
                builder.choose(is_inner, lambda: emit_within(at, inner), lambda: emit_within(at))

        def run(thread: Value) -> None:
            count = math.prod(self.block_tile)
            if (count <= self.threads) is not True:
                builder.loop(thread, count, compute_tile, self.threads)
                return
            # A loop would work out all its rows' addresses beforehand, and keep them in registers.
            with builder.when(thread < count):
                compute_tile(thread.assume(0, count - 1))

        builder.phase(self.threads, run)

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        block_at = unravel(builder.block_id(self.blocks), self.grid)
        first = [at * count for at, count in zip(block_at, self.block_tile, strict=True)]
        copies = self.copies(builder, frame, first)
        copy_phase(builder, self.threads, [each for each in copies.values() if each.is_fetched])
        self.compute(builder, frame, copies, first)
        copy_phase(builder, self.threads, [each for each in copies.values() if not each.is_fetched])


def _edges_last(number: Value, count: int, row: int, inner: range) -> Value:
    """Tile `number` of `count`, if all rows' `inner` tiles come first, so few warps diverge."""
    edges = row - len(inner)
    later = number - count // row * len(inner)
    edge = maximum(later, 0)
    at_edge = edge // edges * row + (edge % edges + inner.stop) % row
    within = number // len(inner) * row + number % len(inner) + inner.start
    tile: Value = select(later < 0, within, at_edge)
    return tile


def copy_phase(builder: PtxBuilder, threads: Number, copies: list[SharedCopy]) -> None:
    def run(thread: Value) -> None:
        for copy in copies:
            copy.emit(thread, threads)

    if copies:
        builder.phase(threads, run)
