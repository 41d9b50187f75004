"""The schedule for long overlapping windows along the innermost axis: a radix-4 sparse table.

A segment of a row is reduced to levels of windows of 4, 16, 64, ... taps, each from four of the
level below, and an output combines a few of those. The cost grows with the window's logarithm.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import Builder, State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum
from poolkit._problem.axis import Size, Windows
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.tile import tap_weight

from .row_operands import Row, RowOperands
from .row_scans import scans_rows

_RADIX = 4
_MIN_OVERLAP = 10
_MIN_ROW = 64
_MAX_SPAN = 8192
_MAX_STRIDE = 4
_SEGMENT = 1024


@dataclass(frozen=True)
class Doubling(CpuKernel):
    """A kernel whose grid divides each row into segments of `vectors` vectors.

    Its levels go up to `top`. The shuffles need its `stride`, even in a kernel for any window.
    """

    row: Row
    vectors: Size
    top: int
    stride: int

    @property
    def _axis(self) -> Windows:
        access = self.stencil.dims[self.row.dim_index].access
        assert access
        return replace(access.windows, stride=self.stride)

    @property
    def grid(self) -> list[Number]:
        outer = [dim.targets for dim in self.stencil.dims[: self.row.dim_index]]
        return [*outer, ceil_div(self._axis.out, self.vectors * self.row.cells)]

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[-1] = self.row.channels
        tile[self.row.dim_index] = self.vectors * self.row.cells
        return self._summarise(tile, self.row.lanes)

    def _entries(self, level: int) -> Number:
        """How many of a level's entries an output takes: a digit of the window's length."""
        window = self._axis.window
        if self.stencil.rule.idempotent:  # the top level's entries may overlap
            return ceil_div(window, _RADIX**level) if level == self.top else 0
        return window // _RADIX**level % _RADIX

    def _buffer(self, level: int) -> Number:
        """A level's buffer. A level overwrites the one below, unless outputs need that."""
        return sum(minimum(self._entries(below), 1) for below in range(level))

    def _window(self, builder: Builder, entry: Callable[[Number, int], State]) -> State:
        """The state of a window, from `entry(first tap, level)` for its entries in order."""
        rule, window, state = self.stencil.rule, self._axis.window, entry(0, self.top)
        for level in reversed(range(self.top + 1)):
            taps, skipped = _RADIX**level, int(level == self.top)
            first = window // (_RADIX * taps) * (_RADIX * taps)

            def add(number: Number, state: State, at: Number = first, level: int = level) -> State:
                tap = minimum(at + number * _RADIX**level, window - _RADIX**level)
                return rule.combine(state, entry(tap, level))

            entries = self._entries(level)
            if isinstance(entries, Value):
                state = builder.fold(skipped, entries, state, add)
            else:
                for number in range(skipped, entries):
                    state = add(number, state)
        return state

    @property
    def _buffer_cells(self) -> Number:
        """A buffer's length, with a vector to spare before the segment and a few after it."""
        cells = self.row.cells
        length = (self.vectors + 1) * cells * self._axis.stride + self._axis.span + 3 * cells
        return ceil_div(length, LINE) * LINE

    @property
    def thread_bytes(self) -> Number:
        cell = self.row.channels * self.stencil.rule.state_bytes
        return (self._buffer(self.top) + 1) * self._buffer_cells * cell

    @property
    def cost(self) -> int:
        return 2 * self.stencil.traffic

    def prepare(self, frame: Frame) -> RowOperands:
        return RowOperands(frame, self.stencil, self.row)

    def emit(self, operands: RowOperands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        builder, rule, row, axis = operands.frame.builder, self.stencil.rule, self.row, self._axis
        workspace = self.thread_workspace(operands.frame, thread)
        weight, cells = tap_weight(self.stencil, operands.dim), row.cells
        access, singles = operands.dim.access, Operands(operands.frame, self.stencil)
        assert access

        def fields(level: int, cell: Number) -> list[Pointer]:
            sizes = [type.size * row.channels for type in rule.state]
            first = workspace.step(self._buffer_cells, self._buffer(level) * sum(sizes))
            return [
                first.step(self._buffer_cells, sum(sizes[:n])).step(cell + cells, size)
                for n, size in enumerate(sizes)
            ]

        def store(level: int, cell: Number, state: State) -> None:
            for pointer, value in zip(fields(level, cell), state, strict=True):
                operands.in_part(pointer, value.type.bits // 8).store(value.broadcast(row.lanes))

        def entry(cell: Value, step: int, tap: Number, level: int) -> State:
            pairs = zip(fields(level, cell + tap * axis.dilation), rule.state, strict=True)
            loaded = [operands.load_every(pointer, type, step, 0) for pointer, type in pairs]
            return rule.offset_index(tuple(loaded), tap * weight)

        def segment(at: list[Value]) -> None:
            def points(cell: Value) -> list[Index]:
                along = Index(cell, cell + row.lane_cells(builder, operands.part))
                return [
                    *[Index(n, n) for n in at[:-1]],
                    along,
                    *row.channel_index(builder, self.stencil, operands.part),
                ]

            first = at[-1] * self.vectors * cells
            count = minimum(axis.out - first, self.vectors * cells)
            start, length = first * axis.stride - axis.before, (count - 1) * axis.stride + axis.span

            def in_parts(body: Callable[[Value], None]) -> Callable[[Value], None]:
                return lambda cell: operands.each_part(lambda: body(cell))

            def pad(cell: Value) -> None:
                store(0, cell, rule.identity(builder))

            def read(position: Value) -> None:
                inside = minimum(position, axis.size - cells)
                store(0, inside - start, rule.read(Site(operands, points(inside))))
                for operand in self.stencil.sources:
                    pointer = operands.locate(operand.name, points(inside), 1)
                    size = row.lanes * operand.size
                    operands.prefetch(operand.name, operands.in_part(pointer, operand.size), size)

            def output(done: Value) -> None:
                operands.first = first + done
                entries = functools.partial(entry, done * axis.stride, axis.stride)

                def part() -> None:
                    operands.finish([(points(first + done), self._window(builder, entries))])

                operands.each_part(part, count - done)

            def repeat(cell: Value) -> None:
                """Read the element that a cell of the padding repeats."""
                outer = [*at[:-1], access.repeated(start + cell)]
                for channel in range(row.channels):
                    element = [*outer, builder.index(channel)][: len(self.stencil.dims)]
                    state = rule.read(Site(singles, [Index(n, n) for n in element]))
                    for pointer, value in zip(fields(0, cell), state, strict=True):
                        (pointer + channel * value.type.size).store(value)

            fill, step = (repeat, 1) if access.border else (in_parts(pad), cells)
            builder.loop(0, minimum(-start, length), fill, step)
            builder.loop(clamp(axis.size - start, 0, length), length, fill, step)
            builder.loop(
                maximum(start, 0), minimum(start + length, axis.size), in_parts(read), cells
            )
            for level in range(self.top):

                def build_level(cell: Value, level: int = level) -> None:
                    below = [entry(cell, 1, n * _RADIX**level, level) for n in range(_RADIX)]
                    store(level + 1, cell, functools.reduce(rule.combine, below))

                entries = length - (_RADIX ** (level + 1) - 1) * axis.dilation
                builder.loop(0, entries, in_parts(build_level), cells)
            builder.loop(0, count, output, cells)

        loop_nest(builder, ranges, segment)


def doubling(stencil: Stencil, isa: Target) -> CpuKernel | str:
    accesses = [dim.access for dim in stencil.dims if dim.access]
    if len(accesses) != 1 or not accesses[0].forward or not stencil.rule.associative:
        return "it takes one axis of an associative rule"
    if scans_rows(stencil):
        return "such windows are quicker in scans"
    row, axis = Row.of(stencil, costs.native_lanes(stencil, isa)), accesses[0].regular
    if isinstance(row, str):
        return row
    assert axis
    if (
        axis.overlap < _MIN_OVERLAP
        or (axis.size < _MIN_ROW and axis.window <= 16)
        or axis.size < row.cells
    ):
        return "windows or rows are short"
    if axis.span > _MAX_SPAN or axis.stride > _MAX_STRIDE:
        return "windows or strides are too long"
    segments = max(axis.out // max(_SEGMENT, 4 * axis.span), 1)
    top = (axis.window.bit_length() - 1) // 2
    return Doubling(stencil, row, ceil_div(axis.out, segments * row.cells), top, axis.stride)
