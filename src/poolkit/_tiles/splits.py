"""How a dimension is split into tiles."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from poolkit._ir.values import Number, ceil_div
from poolkit._stencil.frame import Frame
from poolkit._stencil.stencil import Dim

from .walks import Looped, Pointwise, Sliding, Unrolled, Walk


@dataclass(frozen=True)
class Split:
    """The tiling of one dimension: a tile has `count` cells, or vectors of `lanes` targets.

    A cell is one period of the access: one output going forward, a stride's inputs going backward.
    `walk` is how the loop over a window is emitted, and `unroll` how far a run-time loop unrolls.
    Dilated windows share taps only with those `spacing` cells on, so that many tiles interleave.
    """

    walk: Literal["looped", "unrolled", "sliding"] = "looped"
    count: int = 1
    lanes: int = 1
    unroll: int = 1
    spacing: int = 1

    def width(self, dim: Dim) -> int:
        """The number of targets in one tile."""
        cell = dim.access.cell if dim.access and self.walk != "looped" else 1
        return self.count * self.lanes * cell

    def tiles(self, dim: Dim) -> Number:
        return ceil_div(dim.targets, self.width(dim) * self.spacing) * self.spacing

    def reads(self, dim: Dim) -> int:
        """The number of sources that one tile loads."""
        if not dim.access:
            return self.count
        if self.walk == "unrolled":
            return _distinct_sources(dim.access.offsets, dim.access.step * self.spacing, self.count)
        return dim.length + (self.count - 1) * (dim.access.step if self.walk == "sliding" else 0)

    def footprint(self, dim: Dim) -> tuple[int, int, int]:
        """A periodic tile's first and last source, and the step to the next tile's.

        For tiles that interleave, this holds of whole groups of them.
        """
        if not dim.access:
            return 0, self.width(dim) - 1, self.width(dim)
        offsets, step = dim.access.offsets, dim.access.step
        return offsets[0], offsets[-1] + (self.count - 1) * step, self.count * step

    def first_cell(self, tile: Number) -> Number:
        return tile // self.spacing * (self.count * self.lanes * self.spacing) + tile % self.spacing

    def start(self, frame: Frame, dim: Dim, tile: Number, clamps: bool = True) -> Walk:
        """The walk of the tile at index `tile`."""
        builder, first = frame.builder, self.first_cell(tile)
        if not dim.access:
            return Pointwise(builder, dim, first, self.count, self.lanes, self.spacing)
        if self.walk == "unrolled":
            return Unrolled(dim, first, self.count, clamps, spacing=self.spacing)
        if self.walk == "sliding":
            return Sliding(builder, dim, first, self.count, clamps, self.unroll)
        return Looped(builder, dim, first, self.count, self.lanes, self.unroll)


@functools.lru_cache(maxsize=1024)
def _distinct_sources(offsets: Sequence[int], step: int, count: int) -> int:
    return len({offset + cell * step for offset in offsets for cell in range(count)})
