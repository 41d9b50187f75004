"""Vectors along a row: the last pooled dimension, with the few channels that may lie inside it."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from poolkit._cpu.kernel import LINE
from poolkit._ir.builder import Builder, State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import (
    Number,
    Type,
    Value,
    all_of,
    ceil_div,
    equal,
    minimum,
    select,
    shuffle,
)
from poolkit._stencil.frame import Frame
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Dim, Stencil

from .shuffles import load_picks

MAX_CHANNELS = 4
# On Zen 5, memory-bound layers took an eighth less time than with half of this.
PREFETCH_BYTES = 8192


@dataclass(frozen=True)
class Row:
    """The layout of a vector along dimension `dim_index`: all `channels` of `cells` cells.

    A `permuted` vector has its second and third quarters swapped. That is how AVX2 leaves every
    second element, and one swap before the store is cheaper than one for each tap.

    LLVM is poor at vectors of three registers. So where a cell has one target, such a vector is
    taken in three `parts`, one after another. A part may start and end within a cell.
    """

    dim_index: int
    channels: int
    cells: int
    permuted: bool = False
    parts: int = 1

    @staticmethod
    def of(stencil: Stencil, lanes: int) -> "Row | str":
        """The layout with about `lanes` lanes, or why the stencil has no such row."""
        last = stencil.dims[-1]
        depth = 1 if last.access else 2
        channels = 1 if last.access else int(last.targets)
        dim = stencil.dims[max(len(stencil.dims) - depth, 0)]
        if not dim.access or channels > MAX_CHANNELS:
            return "the innermost axis is neither pooled nor a few channels"
        if not dim.access.periodic:
            return "windows along the row are not regular"
        if reason := stencil.why_not_contiguous(stencil.operands, depth):
            return reason
        row_cells = ceil_div(dim.targets, dim.access.cell)
        needed = max(1 << (row_cells - 1).bit_length(), 4)  # the next power of two
        # With this many cells, a vector is a whole number of registers.
        filling = lanes // math.gcd(lanes, channels)
        parts = 3 if channels == 3 and dim.access.cell == 1 else 1
        return Row(len(stencil.dims) - depth, channels, min(filling, needed), parts=parts)

    @property
    def lanes(self) -> int:
        return self.cells * self.channels // self.parts

    @property
    def _order(self) -> list[int]:
        """The cell at each place of a vector, and so too the place of each cell."""
        if not self.permuted:
            return list(range(self.cells))
        quarter = self.cells // 4
        return [n * quarter + cell for n in (0, 2, 1, 3) for cell in range(quarter)]

    def lane_cells(self, builder: Builder, part: Number) -> Value:
        """Each lane's cell, counted from the vector's first."""
        if self.parts > 1:
            lanes = [range(n * self.lanes, (n + 1) * self.lanes) for n in range(self.parts)]
            return _of_part(
                part, [builder.vector([n // self.channels for n in each]) for each in lanes]
            )
        return builder.vector([cell for cell in self._order for _ in range(self.channels)])

    @property
    def lane_channels(self) -> list[list[int]]:
        """For each part, each lane's channel."""
        starts = range(0, self.parts * self.lanes, self.lanes)
        return [[(start + lane) % self.channels for lane in range(self.lanes)] for start in starts]

    def channel_index(self, builder: Builder, stencil: Stencil, part: Number) -> list[Index]:
        """The index of the channels' dimension in a list, which is empty if there is none."""
        ramp = _of_part(part, [builder.vector(each) for each in self.lane_channels])
        return [Index(builder.index(0), ramp) for _ in stencil.dims[self.dim_index + 1 :]]

    def every(self, vector: Value, step: int, phase: int) -> Value:
        """Pick one cell in each `step`, starting at `phase`, from a vector that holds them all."""
        if self.parts > 1:
            return vector
        cells = [cell * step + phase for cell in self._order]
        picks = [cell * self.channels + n for cell in cells for n in range(self.channels)]
        return shuffle([vector], picks)

    def interleaved(self, phases: list[Value]) -> State:
        """Put one vector for each target of a cell in memory order, as `_pieces`."""
        if self.parts > 1:
            return _pieces(phases[0].broadcast(self.lanes))
        picks = [
            phase * self.lanes + cell * self.channels + channel
            for cell in self._order
            for phase in range(len(phases))
            for channel in range(self.channels)
        ]
        # LLVM 20 can abort on one shuffle of all, if its lanes are no power of two.
        vectors, lanes = [phase.broadcast(self.lanes) for phase in phases], len(picks) & -len(picks)
        return tuple(shuffle(vectors, picks[n : n + lanes]) for n in range(0, len(picks), lanes))


def _pieces(vector: Value) -> State:
    """A vector cut into powers of two. Between blocks, LLVM passes any other a lane at a time."""
    lanes = vector.lanes & -vector.lanes
    return tuple(shuffle([vector], [*range(n, n + lanes)]) for n in range(0, vector.lanes, lanes))


def _joined(pieces: State) -> Value:
    return shuffle([*pieces], [*range(len(pieces) * pieces[0].lanes)])


def _of_part(part: Number, vectors: list[Value]) -> Value:
    chosen = vectors[0]
    for number, vector in enumerate(vectors[1:], 1):
        chosen = select(equal(part, number), vector, chosen)
    return chosen


class RowOperands(Operands):
    """An accessor for whole vectors of cells along a row.

    It interleaves the targets of each cell, and masks a row's last vector. The kernel sets `first`
    to the cell at which the current vector starts, and `each_part` sets `part`.
    """

    first: Value
    part: Number = 0

    def __init__(self, frame: Frame, stencil: Stencil, row: Row) -> None:
        super().__init__(frame, stencil, row.lanes)
        self.row = row
        self.dim: Dim = stencil.dims[row.dim_index]
        assert self.dim.access
        self.cell, self.step = self.dim.access.cell, self.dim.access.step
        self.ahead: dict[str, Number] = {}
        """The bytes by which to prefetch ahead in each operand, if not the usual."""
        self._at_cells: dict[Hashable, Value] = {}

    def prefetch(self, name: str, pointer: Pointer, size: int) -> None:
        """Prefetch, since a tile's rows are too many short streams for the hardware prefetcher."""
        for line in range(0, size, LINE):
            (pointer + self.ahead.get(name, PREFETCH_BYTES) + line).prefetch()

    def each_part(self, body: Callable[[], None], cells: Number = None) -> None:
        """Emit `body` for the parts of a vector, or for those that its first `cells` reach."""
        row = self.row
        if row.parts == 1:
            body()
            return

        def one(part: Number) -> None:
            self.part = part
            body()

        reached = row.cells if cells is None else minimum(cells, row.cells)
        builder, parts = self.frame.builder, ceil_div(reached * row.channels, row.lanes)
        if self.step == 1:
            builder.loop(0, parts, one)
        else:  # each part has shuffles of its own
            for part in range(row.parts):
                with builder.when(part < parts):
                    one(part)
        self.part = 0

    def in_part(self, pointer: Pointer, size: int) -> Pointer:
        """Where the current part starts, in a vector of elements of that size."""
        return pointer.step(self.part, self.lanes * size)

    def load_every(self, pointer: Pointer, type: Type, step: int, phase: int) -> Value:
        """The current part of a vector of one cell in each `step`, starting at `phase`."""
        if self.row.parts == 1 or step == 1:
            vector = self.in_part(pointer, type.size).load(type.times(self.lanes * step))
            return self.row.every(vector, step, phase)
        channels, first = self.row.channels, self.part * self.lanes
        places = [divmod(lane, channels) for lane in range(first, first + self.lanes)]
        return load_picks(
            pointer, type, [(cell * step + phase) * channels + n for cell, n in places]
        )

    def row_start(self, name: str, at: Sequence[Index]) -> Pointer:
        return self.locate(name, at[: self.row.dim_index], 1)

    def load_source(self, operand: Operand, at: Sequence[Index]) -> Value:
        start = self.row_start(operand.name, at)
        pointer = start.step(at[self.row.dim_index].position, self.row.channels * operand.size)
        return self.in_part(pointer, operand.size).load(operand.type.times(self.lanes))

    def _uniform(self, operand: Operand, at: Sequence[Index]) -> Value:
        """One element, or each channel's in the lanes of that channel."""
        stride = self.stencil.strides(operand.name)[-1]
        if self.row.channels == 1 or stride == 0:
            return self.load_uniform(operand, at, 1)
        channels = self.load_uniform(operand, at, self.row.channels)
        return _of_part(self.part, [shuffle([channels], each) for each in self.row.lane_channels])

    def _target(self, operand: Operand, at: Sequence[Index]) -> Pointer:
        cell_bytes = self.cell * self.row.channels * operand.size
        start = self.row_start(operand.name, at).step(self.first, cell_bytes)
        return self.in_part(start, operand.size)

    @property
    def _is_full(self) -> Number:
        cells = ceil_div((self.part + 1) * self.lanes, self.row.channels)
        return (self.first + cells) * self.cell <= self.dim.targets

    @property
    def _last_lanes(self) -> Number:
        lanes = ((self.dim.targets - 1) % (self.row.cells * self.cell) + 1) * self.row.channels
        return lanes if self.row.parts == 1 else (lanes - 1) % self.lanes + 1

    def _load_cells(self, operand: Operand, pointer: Pointer) -> Value:
        """All targets of a vector of cells. Lanes past the row's end may hold anything."""
        type = operand.type.times(self.lanes * self.cell)
        self.prefetch(operand.name, pointer, type.size)
        pieces = self.frame.builder.choose(
            pointer.address + type.size <= self.frame.bounds(self.stencil, operand)[1],
            lambda: _pieces(pointer.load(type)),
            lambda: _pieces(
                pointer.load_first(type, select(self._is_full, type.lanes, self._last_lanes))
            ),
        )
        return _joined(pieces)

    def load(self, name: str, at: Sequence[Index]) -> Value:
        operand = self.stencil.operand(name)
        if operand.is_source:
            return self.load_source(operand, at)
        if operand.is_uniform:
            return self._uniform(operand, at)
        pointer = self._target(operand, at)
        key = name, pointer.value.materialised().name
        if key not in self._at_cells:  # the targets of a cell share one load
            self._at_cells[key] = self._load_cells(operand, pointer)
        phase = at[self.row.dim_index].position - self.first * self.cell
        return self.row.every(self._at_cells[key], self.cell, phase.offset)

    def finish(self, phases: list[tuple[list[Index], State]]) -> None:
        """Finish and store the targets of one vector of cells."""
        builder, at = self.frame.builder, phases[0][0]
        results = [self.stencil.rule.finish(state, Site(self, point)) for point, state in phases]
        self._at_cells.clear()
        written = [
            (
                operand.name,
                self._target(operand, at),
                self.row.interleaved([each[operand.name] for each in results]),
            )
            for operand in self.stencil.at_target
            if operand.is_written
        ]

        def store(full: bool) -> None:
            for name, pointer, pieces in written:
                lanes, size = pieces[0].lanes, pieces[0].type.size
                self.prefetch(name, pointer, len(pieces) * size)
                count = len(pieces) * lanes if full else self._last_lanes
                if isinstance(count, Value):
                    pointer.store_first(_joined(pieces), count)
                    continue
                for number, piece in enumerate(pieces[: ceil_div(count, lanes)]):
                    (pointer + number * size).store_first(piece, min(count - number * lanes, lanes))

        with builder.when(all_of([point.valid for point in at[: self.row.dim_index]])):
            builder.choose(
                self._is_full, functools.partial(store, True), functools.partial(store, False)
            )
