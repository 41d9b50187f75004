"""A kernel that cuts a pass into slabs, and takes each through several legs while it is cached."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from poolkit._cpu.kernel import LINE, CpuKernel, nest
from poolkit._ir.values import Number, Value, ceil_div, minimum
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import FIRST_ARRAY, BufferRef, Stencil


class SlabPass(Protocol):
    def run(self, frame: Frame) -> None:
        """All of its work on one slab."""


@dataclass(frozen=True)
class Slabs(CpuKernel):
    """A slab is `planes` of the first dimension, and `channels` of the last if that is unpooled.

    For its legs, the slab's operands are the frame's arrays in order. They have `scratch` bytes
    between them, and `spare` more within each. A last slab shifts inwards, over its neighbour.
    """

    planes: int
    channels: int | None
    passes: tuple[SlabPass, ...]
    scratch: Size
    spare: Size

    @property
    def grid(self) -> list[Number]:
        dims = self.stencil.dims
        across = [ceil_div(dims[-1].targets, self.channels)] if self.channels is not None else []
        return [ceil_div(dims[0].targets, self.planes), *across]

    @property
    def thread_bytes(self) -> Number:
        return self.scratch + self.spare

    @property
    def effort(self) -> int:
        return 2 * len(self.passes) * self.stencil.traffic

    def emit(self, memory: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, dims = memory.frame, self.stencil.dims
        scratch = self.own_workspace(frame, thread)

        def slab(at: list[Value]) -> None:
            corner: list[Number] = [0] * len(dims)
            corner[0] = minimum(at[0] * self.planes, dims[0].targets - self.planes)
            if self.channels is not None:
                corner[-1] = minimum(at[1] * self.channels, dims[-1].targets - self.channels)
            arrays = [frame.locate(self.stencil, o.name, corner) for o in self.stencil.operands]
            inner = frame.over([scratch, scratch + self.scratch, *arrays])
            for leg in self.passes:
                with frame.builder.borrowing_stack():
                    leg.run(inner)

        nest(frame.builder, ranges, slab)

    @staticmethod
    def of(
        stencil: Stencil,
        planes: int,
        channels: int | None,
        passes: Sequence[SlabPass],
        scratch: int,
    ) -> "Slabs":
        spare = max([leg.thread_bytes for leg in passes if isinstance(leg, CpuKernel)], default=0)
        return Slabs(stencil, planes, channels, tuple(passes), scratch, spare + LINE)


def slab_of(stencil: Stencil, planes: int, channels: int | None) -> Stencil:
    """The stencil of one slab, not yet tidied."""
    dims = list(stencil.dims)
    for number, count in (0, planes), (-1, channels):
        if count is not None:
            dims[number] = replace(dims[number], sources=count, targets=count)
    refs = tuple(BufferRef(FIRST_ARRAY + number) for number in range(len(stencil.refs)))
    return replace(stencil, dims=tuple(dims), refs=refs)


def plane_of(stencil: Stencil) -> int:
    """The elements of one plane and channel, at most, at any point between sources and targets."""
    last = None if stencil.dims[-1].access else -1
    return math.prod(max(dim.sources, dim.targets) for dim in stencil.dims[1:last])


def cannot_overlap(stencil: Stencil) -> str | None:
    if any(operand.role in ("update", "indexed") for operand in stencil.operands):
        return "results cannot be written twice"
    return None
