"""The shared-memory kernel.

A block copies the sources of its block tile to shared memory, its threads compute their tiles
from there, and it copies the results back. Barriers separate the three phases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._gpu.builder import PtxBuilder
from poolkit._gpu.kernel import GpuKernel, describe_splits
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, all_of, unravel
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import operand_footprint, tiles
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile

from .shared_layout import SharedCopy, SharedLayout


class _SharedOperands(Operands):
    """Operands that are accessed in shared memory if they have a copy there."""

    def __init__(self, frame: Frame, stencil: Stencil, copies: dict[str, SharedCopy]) -> None:
        super().__init__(frame, stencil)
        self._copies = copies

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        if name not in self._copies:
            return super().locate(name, at, lanes)
        return self._copies[name].locate([index.position for index in at])


@dataclass(frozen=True)
class SharedKernel(GpuKernel):
    """A kernel with a block for each block tile. `with_block_tile` fills in the defaults."""

    splits: tuple[Split, ...]
    block_tile: Sizes = ()
    """The thread tiles of one block, by dimension."""
    grid: Sizes = ()
    """The blocks, by dimension."""
    whole: tuple[bool, ...] = ()
    """Whether one block covers the whole dimension."""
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
        tile = describe_splits(self.stencil, self.splits)
        return f"{tile}, block tile {' x '.join(map(str, outputs))}"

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
        """Write the emit_tile of one thread tile."""
        walks, unclamped_index = [], unclamped_dim(self.stencil)
        for dim_index, (split, dim) in enumerate(zip(self.splits, self.stencil.dims, strict=True)):
            # Where blocks divide a dimension, shared memory spans all that their tiles load.
            clamps = self.whole[dim_index] and dim_index != unclamped_index
            walks.append(split.start(operands.frame, dim, at[dim_index], clamps))
        Tile(operands, walks).run()

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        stencil, all_tiles = self.stencil, tiles(self.stencil, self.splits)
        block_at = unravel(builder.block_id(self.blocks), self.grid)
        first = [at * count for at, count in zip(block_at, self.block_tile, strict=True)]
        operands = {operand.name: operand for operand in stencil.operands}
        copies = {
            layout.name: SharedCopy(
                layout, builder, frame, stencil, self._corner(operands[layout.name], first)
            )
            for layout in self.layouts
        }

        def compute_tile(tile_id: Value) -> None:
            at = [a + b for a, b in zip(first, unravel(tile_id, self.block_tile), strict=True)]
            dims = zip(at, all_tiles, self.whole, strict=True)
            exists = all_of([whole or tile < count for tile, count, whole in dims])
            with builder.when(exists):
                at = [tile.assume(0, count - 1) for tile, count in zip(at, all_tiles, strict=True)]
                self.emit_tile(_SharedOperands(frame, stencil, copies), at)

        def compute(thread: Value) -> None:
            builder.loop(thread, math.prod(self.block_tile), compute_tile, self.threads)

        def copy_phase(sources: bool) -> None:
            chosen = [copy for name, copy in copies.items() if operands[name].is_source == sources]

            def run(thread: Value) -> None:
                for copy in chosen:
                    copy.emit(thread, self.threads)

            if chosen:
                builder.phase(self.threads, run)

        copy_phase(sources=True)
        builder.phase(self.threads, compute)
        copy_phase(sources=False)


def unclamped_dim(stencil: Stencil) -> int:
    """The innermost pooled dimension. Tiles load past its ends, so their offsets are constant."""
    return stencil.windowed[-1]
