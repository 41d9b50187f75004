"""What CPU kernels have in common: a grid of tiles, dealt out to threads in units."""

import math
import os
from collections.abc import Callable, Sequence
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

# Enough work to hide finding a unit's place in the grid, and little enough to share out evenly.
_UNIT_BYTES = 1 << 15

# A thread earns its start with about 10 µs of work.
_THREAD_EFFORT = 1 << 18

LINE = 64


@dataclass(frozen=True)
class CpuKernel:
    """A unit is a box of the grid, `runs` tiles along each dimension."""

    stencil: Stencil
    runs: Sizes = field(default=(), kw_only=True)

    @property
    def grid(self) -> list[Number]:
        raise NotImplementedError

    def emit(self, memory: Any, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        """The tiles from each range's start to its end."""
        raise NotImplementedError

    def prepare(self, frame: Frame) -> Operands:
        """What each call of the kernel does once, before its units."""
        return Operands(frame, self.stencil)

    def run(self, frame: Frame) -> None:
        """The whole grid on this thread, as a leg of another kernel."""
        index = frame.builder.index
        self.emit(self.prepare(frame), [(index(0), index(n)) for n in self.grid], index(0))

    @property
    def thread_bytes(self) -> Number:
        """The workspace of each thread."""
        return 0

    @property
    def workspace(self) -> int:
        return self.thread_bytes and self.thread_bytes * self.most_threads + LINE

    @property
    def kept_states(self) -> int:
        return 0

    def own_workspace(self, frame: Frame, thread: Value) -> Pointer:
        first = frame.pointer(BufferRef(WORKSPACE), 1).address + (LINE - 1) & -LINE
        return Pointer.at(first).step(thread, self.thread_bytes)

    @property
    def most_threads(self) -> int:
        most = min(self.effort // _THREAD_EFFORT, self.units)
        return max(min(most, os.cpu_count() or 1) if self.thread_bytes else most, 1)

    @property
    def effort(self) -> int:
        """Its time, roughly, as bytes that a thread would copy meanwhile."""
        return self.stencil.traffic

    @property
    def _boxes(self) -> list[Number]:
        return [ceil_div(tiles, run) for tiles, run in zip(self.grid, self.runs, strict=True)]

    @property
    def units(self) -> int:
        return math.prod(self._boxes)

    def finalised(self) -> Self:
        """With units that take in whole inner dimensions until they are large enough."""
        grid, runs = self.grid, []
        wanted = max(_UNIT_BYTES * math.prod(grid) // self.stencil.traffic, 1)
        for tiles in reversed(grid[1:]):
            runs.append(ceil_div(tiles, max(tiles // wanted, 1)))
            wanted = max(wanted // runs[-1], 1)
        return replace(self, runs=(1 << wanted.bit_length() - 1, *runs[::-1]))

    def source(self, symbol: str, target: Target) -> str:
        """`void symbol(words, first unit, end unit, thread)`, from an abstracted kernel."""
        builder = Builder(target, self.stencil.wide)

        def word(number: int) -> Value:
            address = (Pointer.named(builder, "%words") + 8 * number).value
            return builder.pure(I64, "load i64, {0.type} {0.name}, align 1", address)

        kernel, used = instantiate(self, word)
        memory = kernel.prepare(Frame(builder, word, used))
        first, end, thread = (
            Value(builder, I64, f"%{name}").assume(0, 1 << 62)
            for name in ("first", "end", "thread")
        )

        def unit(number: Value) -> None:
            boxes = unravel(number, kernel._boxes)
            ranges = [
                (box * run, minimum(box * run + run, tiles))
                for box, run, tiles in zip(boxes, kernel.runs, kernel.grid, strict=True)
            ]
            kernel.emit(memory, ranges, thread)

        builder.loop(first, end, unit)
        attributes = f'"min-legal-vector-width"="{8 * target.vector_bytes}" "no-builtins"'
        return builder.module(
            f"void @{symbol}(ptr %words, i64 %first, i64 %end, i64 %thread)", attributes
        )


def nest(
    builder: Builder, ranges: Sequence[tuple[Number, Number]], body: Callable[[list[Value]], None]
) -> None:
    """`body` for each point of a box."""

    def enter(point: list[Value]) -> None:
        if len(point) == len(ranges):
            body(point)
        else:
            builder.loop(*ranges[len(point)], lambda at: enter([*point, at]))

    enter([])
