"""The kernel of `slabs` and `scatter`: cache blocking.

A slab is a block of the arrays that fits in a core's cache. One thread runs several passes over
it in a row, so what they hand to each other never goes to main memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from poolkit._cpu import schedules
from poolkit._cpu.kernel import LINE, CpuKernel, format_shape, loop_nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, minimum
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import FIRST_ARRAY, BufferRef, Stencil
from poolkit._tiles.device import first_fit


class SlabPass(Protocol):
    """One of the passes that run over each slab."""

    @property
    def summary(self) -> str:
        """Its line in `explain`."""

    @property
    def takes_any_window(self) -> bool:
        """The same as a kernel's."""

    def run(self, frame: Frame) -> None:
        """Emit all of its work on one slab."""


@dataclass(frozen=True)
class StencilPass:
    """A slab pass that is an ordinary kernel, with the name of the schedule that made it."""

    schedule: str
    kernel: CpuKernel

    @staticmethod
    def of(stencil: Stencil, isa: Target) -> "StencilPass":
        name, kernel, _ = first_fit(schedules.INNER_SCHEDULES, stencil, isa)
        return StencilPass(name, kernel)

    @property
    def takes_any_window(self) -> bool:
        return self.kernel.takes_any_window

    @property
    def summary(self) -> str:
        return f"{self.schedule}: {self.kernel.summary}"

    def run(self, frame: Frame) -> None:
        self.kernel.run(frame)


@dataclass(frozen=True)
class Slabs(CpuKernel):
    """A kernel that runs its `passes` over one slab after another.

    A slab is `planes` entries of the first dimension, and `channels` of the last unless that is
    None. The last slab along either is shifted inwards, over its neighbour. If the stencil is
    `batched`, all this holds within each entry of a first dimension of its own.

    Each pass finds the slab's operands as the frame's arrays, in order. The passes hand data to
    each other in `scratch` bytes, and each may use `pass_workspace` bytes more.
    """

    planes: int
    channels: int | None
    passes: tuple[SlabPass, ...]
    scratch: Size
    pass_workspace: Size
    batched: bool = False

    @staticmethod
    def of(
        stencil: Stencil,
        planes: int,
        channels: int | None,
        passes: Sequence[SlabPass],
        scratch: int,
    ) -> "Slabs":
        kernels = [each.kernel for each in passes if isinstance(each, StencilPass)]
        workspace = max((kernel.thread_bytes for kernel in kernels), default=0)
        return Slabs(stencil, planes, channels, tuple(passes), scratch, workspace + LINE)

    @property
    def _entry(self) -> Stencil:
        return entry_of(self.stencil) if self.batched else self.stencil

    @property
    def grid(self) -> list[Number]:
        dims = self._entry.dims
        grid = [self.stencil.dims[0].targets] if self.batched else []
        grid.append(ceil_div(dims[0].targets, self.planes))
        if self.channels is not None:
            grid.append(ceil_div(dims[-1].targets, self.channels))
        return grid

    @property
    def summary(self) -> str:
        slab = [dim.targets for dim in slab_of(self._entry, self.planes, self.channels).dims]
        lines = [f"slab {format_shape(slab)}, grid {format_shape(self.grid)}"]
        lines += [f"  {each.summary}" for each in self.passes]
        return "\n".join(lines)

    @property
    def takes_any_window(self) -> bool:
        return all(each.takes_any_window for each in self.passes)

    @property
    def thread_bytes(self) -> Number:
        return self.scratch + self.pass_workspace

    @property
    def cost(self) -> int:
        return 2 * len(self.passes) * self.stencil.traffic

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, dims = operands.frame, self._entry.dims
        scratch = self.thread_workspace(frame, thread)

        def slab(at: list[Value]) -> None:
            entry, at = at[: self.batched], at[self.batched :]
            corner: list[Number] = [0] * len(dims)
            corner[0] = minimum(at[0] * self.planes, dims[0].targets - self.planes)
            if self.channels is not None:
                corner[-1] = minimum(at[1] * self.channels, dims[-1].targets - self.channels)
            corner = [*entry, *corner]
            arrays = [frame.locate(self.stencil, o.name, corner) for o in self.stencil.operands]
            inner = frame.over([scratch, scratch + self.scratch, *arrays])
            for each in self.passes:
                with frame.builder.borrowing_stack():
                    each.run(inner)

        loop_nest(frame.builder, ranges, slab)


def entry_of(stencil: Stencil) -> Stencil:
    """The stencil of one entry of the first dimension."""
    return replace(stencil, dims=stencil.dims[1:])


def slab_of(stencil: Stencil, planes: int, channels: int | None) -> Stencil:
    """The stencil of one slab, not yet canonicalised."""
    dims = list(stencil.dims)
    dims[0] = replace(dims[0], sources=planes, targets=planes)
    if channels is not None:
        dims[-1] = replace(dims[-1], sources=channels, targets=channels)
    refs = tuple(BufferRef(FIRST_ARRAY + index) for index in range(len(stencil.refs)))
    return replace(stencil, dims=tuple(dims), refs=refs)


def plane_elements(stencil: Stencil) -> int:
    """A bound on the elements of one channel of one plane, before or after any pass."""
    dims = stencil.dims[1:] if stencil.dims[-1].access else stencil.dims[1:-1]
    return math.prod(max(dim.sources, dim.targets) for dim in dims)


def why_slabs_cannot_overlap(stencil: Stencil) -> str | None:
    """Why a last slab may not be shifted over its neighbour, if it may not."""
    if any(operand.role in ("update", "indexed") for operand in stencil.operands):
        return "results cannot be written twice"
    return None
