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
from .weights import Weights


class Chip(NamedTuple):
    """What schedules know of a GPU."""

    sm_count: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    small_traffic: int = 0
    """A pass that moves fewer bytes is bound by its launch, so it just gets the default tile."""
    weights: Weights = Weights()


@dataclass(frozen=True)
class GpuKernel:
    """A pass with all choices made, launched as a 1-d grid of `blocks` of `threads` each."""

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
        """The bytes of global memory that the kernel needs for itself."""
        return 0

    @property
    def kept_states(self) -> int:
        return self.workspace

    @property
    def takes_any_window(self) -> bool:
        return False

    @property
    def tiling(self) -> str:
        """What one thread computes, in words. It is the first part of `summary`."""
        raise NotImplementedError

    @property
    def summary(self) -> str:
        """The line that `explain` prints: the tile, the launch's grid and its shared memory."""
        text = f"{self.tiling}, grid {self.blocks} blocks x {self.threads} threads"
        return f"{text}, {self.shared_bytes} bytes of shared memory" if self.shared_bytes else text

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        raise NotImplementedError

    @property
    def launches(self) -> tuple[Self, ...]:
        """The kernels to launch in turn, which share the workspace. Most passes take just one."""
        return (self,)

    def finalised(self) -> Self:
        """The kernel with 64-bit indices if its threads are too many for 32."""
        wide = self.stencil.wide or self.blocks * self.threads >= 1 << 30
        return replace(self, stencil=replace(self.stencil, wide=wide))

    def source(self, symbol: str, builder: PtxBuilder) -> str:
        """The LLVM IR of a kernel that `abstract` has made a template of."""
        kernel, used = instantiate(self, builder.word)
        kernel.emit(builder, Frame(builder, builder.word, used))
        return builder.kernel(symbol)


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


def dynamic_grid(grid: Sequence[int]) -> tuple[int, ...]:
    """The grid with its first extent as a run-time argument, so that batch sizes share code."""
    return Dynamic(grid[0]), *grid[1:]


def static_ones(extents: Sequence[int]) -> tuple[int, ...]:
    """The extents with each inner 1 compiled in, which spares dividing by it."""
    return extents[0], *[Static(1) if extent == 1 else extent for extent in extents[1:]]


def _vectors_align(stencil: Stencil, operand: Operand, lanes: int) -> bool:
    *outer_strides, inner_stride = stencil.strides(operand.name)
    if not inner_stride:  # one element is broadcast
        return True
    row = stencil.shape(operand)[-1] * operand.size
    vector = min(lanes * operand.size, CHUNK)
    steps = stencil.ref(operand.name).align, row, *outer_strides
    return all(step % vector == 0 for step in steps)


def aligned_lanes(stencil: Stencil, operands: Sequence[Operand], repeats: bool = False) -> int:
    """The longest vectors along the last dimension that are all contiguous and aligned."""
    if stencil.why_not_contiguous(operands, repeats=repeats):
        return 1
    lanes = CHUNK // operands[0].size
    while lanes > 1:
        whole = stencil.dims[-1].extent(operands[0]) % lanes == 0
        if whole and all(_vectors_align(stencil, operand, lanes) for operand in operands):
            break
        lanes //= 2
    return lanes
