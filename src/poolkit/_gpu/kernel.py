"""What GPU kernels have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from poolkit._ir.values import Number
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Dynamic, Static, instantiate
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.splits import Split

from .builder import CHUNK, PtxBuilder


class Chip(NamedTuple):
    """What schedules know of a GPU. A pass with less than `small_traffic` waits on its launch."""

    sm_count: int
    shared_bytes: int
    small_traffic: int = 0


@dataclass(frozen=True)
class GpuKernel:
    stencil: Stencil

    @property
    def blocks(self) -> Number:
        raise NotImplementedError

    @property
    def threads(self) -> Number:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def workspace(self) -> int:
        return 0

    @property
    def kept_states(self) -> int:
        return self.workspace

    @property
    def tiling(self) -> str:
        """What one thread computes, in words. It is the first part of `summary`."""
        raise NotImplementedError

    @property
    def summary(self) -> str:
        """The line that `explain` prints: the tile, the launch's grid and its shared memory."""
        text = f"{self.tiling}, grid {self.blocks} blocks x {self.threads} threads"
        return f"{text}, {self.shared_bytes} bytes of shared memory" if self.shared_bytes else text

    def emit(self, block: PtxBuilder, frame: Frame) -> None:
        raise NotImplementedError

    def finalised(self) -> Self:
        """With 64-bit indices if its threads are too many for 32."""
        wide = self.stencil.wide or self.blocks * self.threads >= 1 << 30
        return replace(self, stencil=replace(self.stencil, wide=wide))

    def source(self, symbol: str, block: PtxBuilder) -> str:
        """The text of an abstracted kernel."""
        kernel, used = instantiate(self, block.word)
        kernel.emit(block, Frame(block, block.word, used))
        return block.kernel(symbol)


def describe_tile(outputs: Sequence[int], lanes: int = 1) -> str:
    """The outputs of one thread by dimension, and the lanes of its vectors, for a `summary`."""
    return f"tile {' x '.join(map(str, outputs))}, {lanes} {'lane' if lanes == 1 else 'lanes'}"


def describe_splits(stencil: Stencil, splits: Sequence[Split]) -> str:
    """The tile that `splits` give, and how it walks the taps of each pooled dimension."""
    outputs = [split.width(dim) for split, dim in zip(splits, stencil.dims, strict=True)]
    text = describe_tile(outputs, splits[-1].lanes)
    walks = [splits[dim].walk for dim in stencil.windowed]
    if len(set(walks)) == 1:
        walks = walks[:1]
    return f"{text}, taps {' x '.join(walks)}" if walks else text


def describe_segments(stencil: Stencil, dim: int, length: int) -> str:
    """The tile of a thread that computes `length` outputs along one dimension."""
    return describe_tile([length if other == dim else 1 for other in range(len(stencil.dims))])


def counted_grid(grid: Sequence[int]) -> tuple[int, ...]:
    """A grid whose first extent is never compiled in."""
    return Dynamic(grid[0]), *grid[1:]


def marked(extents: Sequence[int]) -> tuple[int, ...]:
    """With inner extents of 1 compiled in, which spares dividing by them."""
    return extents[0], *[Static(1) if extent == 1 else extent for extent in extents[1:]]


def aligned_lanes(stencil: Stencil, operands: Sequence[Operand], repeats: bool = False) -> int:
    """The longest vectors along the last dimension that are all contiguous and aligned."""
    if stencil.why_not_contiguous(operands, repeats=repeats):
        return 1
    lanes = CHUNK // operands[0].size
    while lanes > 1:
        numbers = [
            (number, min(lanes * operand.size, CHUNK))
            for operand in operands
            if stencil.strides(operand.name)[-1]
            for number in (
                stencil.align,
                stencil.shape(operand)[-1] * operand.size,
                *stencil.strides(operand.name)[:-1],
            )
        ]
        whole = stencil.dims[-1].extent(operands[0]) % lanes == 0
        if whole and all(number % size == 0 for number, size in numbers):
            break
        lanes //= 2
    return lanes
