"""The schedule for long overlapping windows along the innermost axis: a radix-4 sparse table.

A segment of a row is reduced to levels of windows of 4, 16, 64, ... taps, each from four of the
level below, and an output combines a few of those. The cost grows with the window's logarithm.
"""

import functools
from dataclasses import dataclass

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum
from poolkit._problem.axis import Size, Windows
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Site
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
    """A kernel whose grid divides each row into segments of `vectors` vectors."""

    row: Row
    vectors: Size

    @property
    def _axis(self) -> Windows:
        access = self.stencil.dims[self.row.dim_index].access
        assert access
        return access.windows

    @property
    def grid(self) -> list[Number]:
        outer = [dim.targets for dim in self.stencil.dims[: self.row.dim_index]]
        return [*outer, ceil_div(self._axis.out, self.vectors * self.row.cells)]

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[-1] = self.row.channels
        tile[self.row.dim_index] = self.vectors * self.row.cells
        return self._summarise(tile, self.row.lanes)

    @property
    def _pieces(self) -> list[tuple[int, int]]:
        """The (first tap, level) of each table entry that makes up a window, in order."""
        window, pieces, tap = self._axis.window, list[tuple[int, int]](), 0
        while tap < window:
            level = ((window - tap).bit_length() - 1) // 2
            if pieces and self.stencil.rule.idempotent:
                level = pieces[0][1]
                tap = min(tap, window - _RADIX**level)
            pieces.append((tap, level))
            tap += _RADIX**level
        return pieces

    def _buffer(self, level: int) -> int:
        """A level's buffer. A level overwrites the one below, unless outputs need that."""
        return len({kept for _, kept in self._pieces if kept < level})

    @property
    def _buffer_cells(self) -> Number:
        """A buffer's length, with a vector to spare before the segment and a few after it."""
        cells = self.row.cells
        length = (self.vectors + 1) * cells * self._axis.stride + self._axis.span + 3 * cells
        return ceil_div(length, LINE) * LINE

    @property
    def thread_bytes(self) -> Number:
        cell = self.row.channels * self.stencil.rule.state_bytes
        return (self._buffer(self._pieces[0][1]) + 1) * self._buffer_cells * cell

    @property
    def cost(self) -> int:
        return 2 * self.stencil.traffic

    def prepare(self, frame: Frame) -> RowOperands:
        return RowOperands(frame, self.stencil, self.row)

    def emit(self, operands: RowOperands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        builder, rule, row, axis = operands.frame.builder, self.stencil.rule, self.row, self._axis
        workspace = self.thread_workspace(operands.frame, thread)
        weight, cells = tap_weight(self.stencil, operands.dim), row.cells

        def fields(level: int, cell: Number) -> list[Pointer]:
            sizes = [type.size * row.channels for type in rule.state]
            first = workspace.step(self._buffer_cells, self._buffer(level) * sum(sizes))
            return [
                first.step(self._buffer_cells, sum(sizes[:n])).step(cell + cells, size)
                for n, size in enumerate(sizes)
            ]

        def store(level: int, cell: Number, state: State) -> None:
            for pointer, value in zip(fields(level, cell), state, strict=True):
                pointer.store(value.broadcast(row.lanes))

        def combined(pieces: list[tuple[int, int]], cell: Value, step: int = 1) -> State:
            states = []
            for tap, level in pieces:
                pairs = zip(fields(level, cell + tap * axis.dilation), rule.state, strict=True)
                loaded = [pointer.load(type.times(row.lanes * step)) for pointer, type in pairs]
                states.append(
                    rule.offset_index(tuple(row.every(v, step, 0) for v in loaded), tap * weight)
                )
            return functools.reduce(rule.combine, states)

        def segment(at: list[Value]) -> None:
            def points(cell: Value) -> list[Index]:
                along = Index(cell, cell + row.lane_cells(builder))
                return [
                    *[Index(n, n) for n in at[:-1]],
                    along,
                    *row.channel_index(builder, self.stencil),
                ]

            first = at[-1] * self.vectors * cells
            count = minimum(axis.out - first, self.vectors * cells)
            start, length = first * axis.stride - axis.before, (count - 1) * axis.stride + axis.span

            def pad(cell: Value) -> None:
                store(0, cell, rule.identity(builder))

            def read(position: Value) -> None:
                inside = minimum(position, axis.size - cells)
                store(0, inside - start, rule.read(Site(operands, points(inside))))

            def prefetch_next(cell: Value) -> None:
                """Prefetch the next segment while this one is reduced."""
                ahead = points(first * axis.stride + count * axis.stride + cell)
                for operand in self.stencil.sources:
                    operands.locate(operand.name, ahead, 1).prefetch()

            def output(done: Value) -> None:
                operands.first = first + done
                operands.finish(
                    [
                        (
                            points(first + done),
                            combined(self._pieces, done * axis.stride, axis.stride),
                        )
                    ]
                )

            builder.loop(0, minimum(-start, length), pad, cells)
            builder.loop(clamp(axis.size - start, 0, length), length, pad, cells)
            builder.loop(maximum(start, 0), minimum(start + length, axis.size), read, cells)
            for level in range(self._pieces[0][1]):

                def build_level(cell: Value, level: int = level) -> None:
                    below = [(n * _RADIX**level, level) for n in range(_RADIX)]
                    store(level + 1, cell, combined(below, cell))
                    if level == 0:
                        prefetch_next(cell)

                entries = length - (_RADIX ** (level + 1) - 1) * axis.dilation
                builder.loop(0, entries, build_level, cells)
            builder.loop(0, count, output, cells)

        loop_nest(builder, ranges, segment)


def doubling(stencil: Stencil, isa: Target) -> CpuKernel | str:
    accesses = [dim.access for dim in stencil.dims if dim.access]
    if len(accesses) != 1 or not accesses[0].forward or not stencil.rule.associative:
        return "it takes one axis of an associative rule"
    if scans_rows(stencil):
        return "a rule that counts is quicker in scans"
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
    return Doubling(stencil, row, ceil_div(axis.out, segments * row.cells))
