"""Vectors along a row: the last pooled dimension, with the few channels that may lie inside it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._cpu.kernel import LINE
from poolkit._ir.builder import Builder, State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, all_of, shuffle
from poolkit._stencil.frame import Frame
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Dim, Stencil

_MAX_CHANNELS = 4
_AHEAD = 4096


@dataclass(frozen=True)
class Row:
    """Dimension `number`. A vector holds all `channels` of `cells` neighbouring cells.

    A `crossed` one has its second and third quarters swapped. That is how AVX2 leaves every
    second element, and one swap before the store is cheaper than one for each tap.
    """

    dim_index: int
    channels: int
    cells: int
    crossed: bool = False

    @staticmethod
    def of(stencil: Stencil, lanes: int) -> "Row | str":
        """With about `lanes` lanes."""
        last = stencil.dims[-1]
        depth = 1 if last.access else 2
        channels = 1 if last.access else int(last.targets)
        dim = stencil.dims[max(len(stencil.dims) - depth, 0)]
        if not dim.access or channels > _MAX_CHANNELS:
            return "the innermost axis is neither pooled nor a few channels"
        if not dim.access.periodic:
            return "windows along the row are not regular"
        needed = 1 << max(-(-dim.targets // dim.access.cell) - 1, 2).bit_length()
        cells = min(max(lanes // (channels & -channels), 1), needed)
        return stencil.why_not_contiguous(stencil.operands, depth) or Row(
            len(stencil.dims) - depth, channels, cells
        )

    @property
    def lanes(self) -> int:
        return self.cells * self.channels

    @property
    def _order(self) -> list[int]:
        """The cell at each place of a vector, and so too the place of each cell."""
        if not self.crossed:
            return list(range(self.cells))
        quarter = self.cells // 4
        return [n * quarter + cell for n in (0, 2, 1, 3) for cell in range(quarter)]

    def lane_cells(self, builder: Builder) -> Value:
        return builder.vector([cell for cell in self._order for _ in range(self.channels)])

    def inside(self, builder: Builder, stencil: Stencil) -> list[Index]:
        """The channels' place, where they are a dimension."""
        ramp = builder.vector([lane % self.channels for lane in range(self.lanes)])
        return [Index(builder.index(0), ramp)] * (len(stencil.dims) - 1 - self.dim_index)

    def every(self, vector: Value, step: int, phase: int) -> Value:
        """One cell in each `step`, from a vector that holds them all."""
        cells = [cell * step + phase for cell in self._order]
        picks = [cell * self.channels + n for cell in cells for n in range(self.channels)]
        return shuffle([vector], picks)

    def interleaved(self, phases: list[Value]) -> Value:
        picks = [
            phase * self.lanes + cell * self.channels + channel
            for cell in self._order
            for phase in range(len(phases))
            for channel in range(self.channels)
        ]
        return shuffle([phase.broadcast(self.lanes) for phase in phases], picks)


class RowOperands(Operands):
    """Operands at the target, with a cell's phases interleaved and a row's last vector cut short.

    `first` is the cell at which the current vector starts.
    """

    first: Value

    def __init__(self, frame: Frame, stencil: Stencil, row: Row) -> None:
        super().__init__(frame, stencil, row.lanes)
        self.row = row
        self.dim: Dim = stencil.dims[row.dim_index]
        assert self.dim.access
        self.cell, self.step = self.dim.access.cell, self.dim.access.step
        self._waits_on_memory = stencil.rule.associative or self.cell > 1

    def look_ahead(self, pointer: Pointer, size: int) -> None:
        """A tile's rows are too many short streams for the processor's own prefetcher."""
        if self._waits_on_memory:
            for line in range(0, size, LINE):
                (pointer + _AHEAD + line).prefetch()

    def row_start(self, name: str, at: Sequence[Index]) -> Pointer:
        return self.locate(name, at[: self.row.dim_index], 1)

    def load_source(self, operand: Operand, at: Sequence[Index]) -> Value:
        start = self.row_start(operand.name, at)
        pointer = start.step(at[self.row.dim_index].position, self.row.channels * operand.size)
        return pointer.load(operand.type.times(self.lanes))

    def _target(self, operand: Operand, at: Sequence[Index]) -> Pointer:
        cell_bytes = self.cell * self.row.channels * operand.size
        return self.row_start(operand.name, at).step(self.first, cell_bytes)

    @property
    def _is_full(self) -> Number:
        return (self.first + self.row.cells) * self.cell <= self.dim.targets

    @property
    def _last_lanes(self) -> Number:
        return ((self.dim.targets - 1) % (self.row.cells * self.cell) + 1) * self.row.channels

    def load(self, name: str, at: Sequence[Index]) -> Value:
        operand = self.stencil.operands[self.stencil.number(name)]
        if operand.is_source:
            return self.load_source(operand, at)
        pointer, type = self._target(operand, at), operand.type.times(self.lanes * self.cell)
        (vector,) = self.frame.builder.choose(
            self._is_full,
            lambda: (pointer.load(type),),
            lambda: (pointer.load_first(type, self._last_lanes),),
        )
        phase = at[self.row.dim_index].position - self.first * self.cell
        return self.row.every(vector, self.cell, phase.offset)

    def finish(self, phases: list[tuple[list[Index], State]]) -> None:
        """Finish and store the targets of one vector of cells."""
        builder, at = self.frame.builder, phases[0][0]
        results = [self.stencil.rule.finish(state, Site(self, point)) for point, state in phases]
        written = [
            (
                self._target(operand, at),
                self.row.interleaved([each[operand.name] for each in results]),
            )
            for operand in self.stencil.at_target
            if operand.is_written
        ]

        def store(full: bool) -> None:
            for pointer, vector in written:
                self.look_ahead(pointer, vector.type.size)
                pointer.store_first(vector, vector.lanes if full else self._last_lanes)

        with builder.when(all_of([point.valid for point in at[: self.row.dim_index]])):
            builder.choose(
                self._is_full, functools.partial(store, True), functools.partial(store, False)
            )
