"""What CPU kernels have in common: a grid of tiles, dealt out to threads in units."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from poolkit._codegen.builder import Builder
from poolkit._codegen.memory import Pointer
from poolkit._codegen.parameters import Sizes, instantiate
from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.target import Target
from poolkit._codegen.tile import unravel
from poolkit._codegen.values import I64, Number, Value, ceil_div, minimum

# Enough work to hide finding a unit's place in the grid, and little enough to share out evenly.
_UNIT_BYTES = 1 << 15


@dataclass(frozen=True)
class CpuKernel:
    """A unit is a box of the grid, `runs` tiles along each dimension."""

    stencil: Stencil
    runs: Sizes

    @property
    def grid(self) -> list[Number]:
        raise NotImplementedError

    def emit(self, frame: Frame, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        """The tiles from each range's start to its end."""
        raise NotImplementedError

    @property
    def workspace(self) -> int:
        return 0

    @property
    def most_threads(self) -> int:
        return self.units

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

    def source(self, symbol: str, target: Target) -> str:
        """`void symbol(words, first unit, end unit, thread)`, from an abstracted kernel."""
        builder = Builder(target, self.stencil.wide)

        def word(number: int) -> Value:
            address = (Pointer.named(builder, "%words") + 8 * number).value
            return builder.pure(I64, "load i64, {0.type} {0.name}, align 1", address)

        kernel, used = instantiate(self, word)
        frame = Frame(builder, word, used)
        first, end, thread = (
            Value(builder, I64, f"%{name}").within(0, 1 << 62)
            for name in ("first", "end", "thread")
        )

        def unit(number: Value) -> None:
            boxes = unravel(number, kernel._boxes)
            ranges = [
                (box * run, minimum(box * run + run, tiles))
                for box, run, tiles in zip(boxes, kernel.runs, kernel.grid, strict=True)
            ]
            kernel.emit(frame, ranges, thread)

        builder.loop(first, end, unit)
        attributes = f'"min-legal-vector-width"="{8 * target.vector_bytes}" "no-builtins"'
        return builder.module(
            f"void @{symbol}(ptr %words, i64 %first, i64 %end, i64 %thread)", attributes
        )


def runs_for(stencil: Stencil, grid: Sequence[int]) -> tuple[int, ...]:
    """Units that take in whole inner dimensions until they are large enough."""
    wanted = max(_UNIT_BYTES * math.prod(grid) // stencil.traffic, 1)
    runs = []
    for tiles in reversed(grid[1:]):
        runs.append(ceil_div(tiles, max(tiles // wanted, 1)))
        wanted = max(wanted // runs[-1], 1)
    return wanted, *runs[::-1]


def nest(
    builder: Builder, ranges: Sequence[tuple[Value, Value]], body: Callable[[list[Value]], None]
) -> None:
    """`body` for each point of a box."""

    def enter(point: list[Value]) -> None:
        if len(point) == len(ranges):
            body(point)
        else:
            builder.loop(*ranges[len(point)], lambda at: enter([*point, at]))

    enter([])
