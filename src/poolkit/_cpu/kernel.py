"""The base of all CPU kernels: a grid of tiles, which threads take in units of work."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from poolkit._ir.builder import Builder
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import I64, Number, Value, ceil_div, minimum, unravel
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes, instantiate
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import WORKSPACE, BufferRef, Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.splits import Split

# A unit has enough work to hide finding its place in the grid, and little enough to share evenly.
_UNIT_BYTES = 1 << 15

# Waking a thread pays once it gets this much work, which is about 10 µs.
_MIN_THREAD_COST = 1 << 18

LINE = 64
"""The bytes of a cache line."""

WAY_BYTES = 4096
"""Lines that lie a multiple of this apart share one set of a level 1 cache."""


@dataclass(frozen=True)
class CpuKernel:
    """A stencil with every choice of a CPU schedule made.

    A unit is the work that a thread takes at once: `grain` tiles along each dimension of the grid.
    """

    stencil: Stencil
    grain: Sizes = field(default=(), kw_only=True)

    @property
    def grid(self) -> list[Number]:
        """The trip counts of the loop nest that threads share, outermost first."""
        raise NotImplementedError

    @property
    def summary(self) -> str:
        """The tile, lanes and grid, as `explain` prints them."""
        raise NotImplementedError

    @property
    def takes_any_window(self) -> bool:
        return False

    def _summarise(self, tile: Iterable[int], lanes: int, splits: Sequence[Split] = ()) -> str:
        parts = [
            f"tile {format_shape(tile)}",
            "1 lane" if lanes == 1 else f"{lanes} lanes",
            f"grid {format_shape(self.grid)}",
        ]
        unrolled = [str(index) for index, split in enumerate(splits) if split.walk == "unrolled"]
        if unrolled:
            parts.append(f"unrolled dims ({', '.join(unrolled)})")
        return ", ".join(parts)

    def prepare(self, frame: Frame) -> Operands:
        """Emit what each call does once, before its units, and give the accessor for `emit`."""
        return Operands(frame, self.stencil)

    def emit(self, operands: Any, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        """Emit the loops over a part of the grid, given as a range along each dimension."""
        raise NotImplementedError

    def run(self, frame: Frame) -> None:
        """Emit the whole grid for one thread, as a pass inside another kernel."""
        index = frame.builder.index
        self.emit(self.prepare(frame), [(index(0), index(n)) for n in self.grid], index(0))

    @property
    def thread_bytes(self) -> Number:
        """The bytes of workspace that each thread needs."""
        return 0

    @property
    def workspace(self) -> int:
        """The bytes of workspace for all threads, with a cache line to spare for alignment."""
        return self.thread_bytes * self.most_threads + LINE if self.thread_bytes else 0

    @property
    def kept_states(self) -> int:
        return 0

    def thread_workspace(self, frame: Frame, thread: Value) -> Pointer:
        """The start of one thread's part of the workspace."""
        aligned = (frame.pointer(BufferRef(WORKSPACE), 1).address + (LINE - 1)) & -LINE
        return Pointer.at(aligned).step(thread, self.thread_bytes)

    @property
    def most_threads(self) -> int:
        """The threads that have enough to do. Workspace is set aside for at most one a core."""
        most = min(self.cost // _MIN_THREAD_COST, self.units)
        if self.thread_bytes:
            most = min(most, os.cpu_count() or 1)
        return max(most, 1)

    @property
    def cost(self) -> int:
        """A rough estimate of the run time, as the bytes that one thread would copy in it."""
        return self.stencil.traffic

    @property
    def _unit_grid(self) -> list[Number]:
        return [ceil_div(tiles, grain) for tiles, grain in zip(self.grid, self.grain, strict=True)]

    @property
    def units(self) -> int:
        return math.prod(self._unit_grid)

    def finalised(self) -> Self:
        """This kernel with its grain: units take in inner dimensions until they are big enough."""
        grid, inner = self.grid, list[int]()
        wanted = max(_UNIT_BYTES * math.prod(grid) // self.stencil.traffic, 1)
        for tiles in reversed(grid[1:]):
            grain = ceil_div(tiles, max(tiles // wanted, 1))
            inner.insert(0, grain)
            wanted = max(wanted // grain, 1)
        return replace(self, grain=(power_of_two_up_to(wanted), *inner))

    def source(self, symbol: str, isa: Target) -> str:
        """An abstracted kernel's LLVM IR: `void symbol(words, first unit, end unit, thread)`."""
        builder = Builder(isa, self.stencil.wide)

        def word(index: int) -> Value:
            address = (Pointer.named(builder, "%words") + 8 * index).value
            return builder.pure(I64, "load i64, {0.type} {0.name}, align 1", address)

        kernel, used = instantiate(self, word)
        operands = kernel.prepare(Frame(builder, word, used))
        first, end, thread = (
            Value(builder, I64, f"%{name}").assume(0, 1 << 62)
            for name in ("first", "end", "thread")
        )

        def unit(index: Value) -> None:
            coordinates = unravel(index, kernel._unit_grid)
            ranges = [
                (at * grain, minimum(at * grain + grain, tiles))
                for at, grain, tiles in zip(coordinates, kernel.grain, kernel.grid, strict=True)
            ]
            kernel.emit(operands, ranges, thread)

        builder.loop(first, end, unit)
        attributes = f'"min-legal-vector-width"="{8 * isa.vector_bytes}" "no-builtins"'
        return builder.module(
            f"void @{symbol}(ptr %words, i64 %first, i64 %end, i64 %thread)", attributes
        )


def format_shape(sizes: Iterable[int]) -> str:
    return " x ".join(map(str, sizes))


def loop_nest(
    builder: Builder, ranges: Sequence[tuple[Number, Number]], body: Callable[[list[Value]], None]
) -> None:
    """Emit one loop for each range, outermost first, around `body`."""

    def enter(point: list[Value]) -> None:
        if len(point) == len(ranges):
            body(point)
        else:
            builder.loop(*ranges[len(point)], lambda at: enter([*point, at]))

    enter([])
