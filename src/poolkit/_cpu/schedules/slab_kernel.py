"""The kernel of `slabs`, `scatter` and `bands`: cache blocking.

A slab is a block of the arrays that fits in a core's cache. One thread runs several passes over
it in a row, so what they hand to each other never goes to main memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from poolkit._cpu import schedules
from poolkit._cpu.kernel import LINE, CpuKernel, format_shape, loop_nest
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, minimum
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame, InnerFrame
from poolkit._stencil.parameters import Bytes, Dynamic, Sizes
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import SCRATCH, WORKSPACE, BufferRef, Stencil
from poolkit._tiles.device import first_fit

from .chain import Block, Chain, Place

MOST_WORKSPACE = 1 << 20
"""The bytes that a kernel may keep for each thread."""


class SlabPass(Protocol):
    """One of the passes that run over each slab."""

    @property
    def summary(self) -> str:
        """Its line in `explain`."""

    @property
    def takes_any_window(self) -> bool:
        """The same as a kernel's."""

    @property
    def thread_bytes(self) -> Number:
        """The same as a kernel's."""

    def run(self, frame: Frame) -> None:
        """Emit all of its work on one slab."""


@dataclass(frozen=True)
class NextSlab:
    """An array to prefetch: the next slab of it, which starts `distance` bytes into a `slot`.

    It has the size of the operand `beside`, and each access to that fetches the same part of it.
    """

    beside: str
    slot: int
    distance: Bytes


class _PrefetchingFrame(InnerFrame):
    ahead: Sequence[NextSlab]

    def locate(self, stencil: Stencil, name: str, at: Sequence[Number], lanes: int = 1) -> Pointer:
        for each in self.ahead:
            if each.beside == name:
                pointer = self.pointer(BufferRef(each.slot, each.distance), 1)
                for position, stride in zip(at, stencil.strides(name), strict=False):
                    pointer = pointer.step(position, stride)
                pointer.prefetch()
        return super().locate(stencil, name, at, lanes)


@dataclass(frozen=True)
class StencilPass:
    """A slab pass that is an ordinary kernel, with the name of the schedule that made it."""

    schedule: str
    kernel: CpuKernel
    ahead: tuple[NextSlab, ...] = ()

    @staticmethod
    def of(stencil: Stencil, isa: Target) -> "StencilPass":
        name, kernel, _ = first_fit(
            schedules.INNER_SCHEDULES, stencil.canonicalised(spreads=True), isa
        )
        return StencilPass(name, kernel)

    @property
    def takes_any_window(self) -> bool:
        return self.kernel.takes_any_window

    @property
    def thread_bytes(self) -> Number:
        return self.kernel.thread_bytes

    @property
    def summary(self) -> str:
        return f"{self.schedule}: {self.kernel.summary}"

    @property
    def is_slow(self) -> bool:
        """Whether it is a gradient that compares winners in scalar or run-time loops."""
        return self.schedule in ("inputs", "general") and not self.kernel.stencil.rule.associative

    def run(self, frame: Frame) -> None:
        prefetching = _PrefetchingFrame.like(frame)
        prefetching.ahead = self.ahead
        self.kernel.run(prefetching)


@dataclass(frozen=True)
class Slabs(CpuKernel):
    """A kernel that runs its `passes` over one slab after another.

    Some dimensions, of those `extents`, are divided into slabs of `block` entries. The last slab
    along each is shifted inwards, over its neighbour. `shape` is a whole slab's.

    Each pass finds the slab's part of the arrays at `places` in the frame's slots, in order. The
    local ones take `scratch` bytes, and each pass may use `pass_workspace` bytes more.
    """

    extents: Sizes
    block: tuple[int, ...]
    shape: Sizes
    places: tuple[Place, ...]
    passes: tuple[SlabPass, ...]
    scratch: Size
    pass_workspace: Size

    @classmethod
    def of(
        cls,
        chain: Chain,
        block: Block,
        passes: Sequence[SlabPass],
        offsets: Mapping[int, int],
        scratch: int,
    ) -> Self:
        """The kernel of a chain whose local arrays lie at those `offsets`, by slot."""
        first, *others = (chain.extents[dim] for dim in block)
        return cls(
            chain.as_stencil(),
            (Dynamic(first), *others),
            tuple(block.values()),
            tuple(dim.targets for dim in chain.cut(block).passes[-1].dims),
            chain.places(block, offsets),
            tuple(passes),
            max(scratch, LINE),
            max(each.thread_bytes for each in passes) + LINE,
        )

    @property
    def slabs(self) -> list[Number]:
        return [ceil_div(*each) for each in zip(self.extents, self.block, strict=True)]

    @property
    def grid(self) -> list[Number]:
        return self.slabs

    @property
    def summary(self) -> str:
        lines = [f"slab {format_shape(self.shape)}, grid {format_shape(self.grid)}"]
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

    def slab_frame(self, frame: Frame, at: Sequence[Value], thread: Value) -> Frame:
        """The frame of the passes over the slab `at` a point of the grid."""
        scratch = self.thread_workspace(frame, thread)
        entries = zip(at, self.block, self.extents, strict=True)
        corner = [minimum(index * size, extent - size) for index, size, extent in entries]
        slots, cached = [scratch, scratch + self.scratch], [SCRATCH]
        for place in self.places:
            local = place.ref.slot == WORKSPACE
            pointer = scratch + place.ref.offset if local else frame.pointer(place.ref, 1)
            for position, stride in zip(corner, place.strides, strict=False):
                pointer = pointer.step(position, stride)
            if local:
                cached.append(len(slots))
            slots.append(pointer)
        return frame.over(slots, cached)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame = operands.frame

        def slab(at: list[Value]) -> None:
            inner = self.slab_frame(frame, at, thread)
            for each in self.passes:
                with frame.builder.borrowing_stack():
                    each.run(inner)

        loop_nest(frame.builder, ranges, slab)
