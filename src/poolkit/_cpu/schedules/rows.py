"""The schedule for short windows along the innermost axis: lanes are neighbouring windows.

Vectors are loaded past a row's ends, and the lanes outside it are masked. Only near an array's own
two ends could that fault, so those parts are read from padded copies. Under a border no lanes are
masked, and the few targets whose windows hold padding are then worked out again, one at a time,
unless the row is narrow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.builder import Builder, State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import I64, Number, Value, ceil_div, clamp, equal, maximum, minimum, select
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Strides
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Index, Operands, with_index
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import count_ops, operand_footprint, tiles, unrolls
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile
from poolkit._tiles.walks import Pointwise, Unrolled, Walk

from .row_operands import PREFETCH_BYTES, Row, RowOperands

_SEGMENT_BYTES = 2048
"""A segment's bytes in the widest source. It and its halo bound the copies at an array's ends."""

_MAX_STEP = 8

# Rows this close are few vectors each, and finding each alone took up to a quarter of the time.
_STACK_BYTES = 4096

# In a row of so few vectors, a short border costs less as blends than as single targets.
_NARROW_VECTORS, _MOST_BLENDED = 6, 2
_LONG_STREAM_BYTES = 4 * PREFETCH_BYTES


class _PaddedEnds:
    """Padded copies of an operand's first and last `size` bytes, which are safe to read past.

    That size is at `most` a number that is known as the kernel is compiled.
    """

    def __init__(
        self, frame: Frame, stencil: Stencil, operand: Operand, size: Number, most: int
    ) -> None:
        builder, (self._first, self._end) = frame.builder, frame.bounds(stencil, operand)
        count = minimum(self._end - self._first, size)
        # Each copy has twice its size to spare on each side, for a stack that is all padding.
        head = Pointer.on_stack(builder, 8 * most) + 2 * most
        tail = head + 3 * most
        head.copy_from(Pointer.at(self._first), count)
        tail.copy_from(Pointer.at(self._end - count), count)
        self._to_head, self._to_tail = head.address - self._first, tail.address + count - self._end

    def safe(self, pointer: Pointer, first: Number, end: Number) -> Pointer:
        """Where to read the bytes from `first` to `end` past `pointer`."""
        address = pointer.address
        move = select(address > self._end - end, self._to_tail, 0)
        return Pointer.at(address + select(address < self._first - first, self._to_head, move))


class _OverreadOperands(RowOperands):
    """An accessor that loads past a row's ends.

    The kernel sets `segment` to the cell at which the current segment starts, and `top` to the
    first row of a tile that is stacked.
    """

    segment: Value
    top: Value

    def __init__(self, frame: Frame, kernel: "Rows") -> None:
        super().__init__(frame, kernel.stencil, kernel.row)
        self.ahead = {o.name: n for o, n in zip(self.stencil.operands, kernel.ahead, strict=True)}
        first, last, step = Split("unrolled").footprint(self.dim)
        self._blends, self._height = kernel.blends, kernel.stack
        start = first // step * step
        end, furthest = (
            (last // step + vectors * kernel.row.cells) * step
            for vectors in (minimum(kernel.vectors, kernel.row_vectors), kernel.vectors)
        )
        self._footprint, self._ends = (start, end), {}
        for operand in self.stencil.sources:
            pixel = kernel.row.channels * operand.size
            size = frame.builder.index(end - start).to(I64) * pixel + self._below_top(operand)
            most = (furthest - start) * pixel + (_STACK_BYTES if self._height else 0)
            self._ends[operand.name] = _PaddedEnds(frame, self.stencil, operand, size, most)

    def _pitch(self, operand: Operand) -> Number:
        return self.stencil.strides(operand.name)[self.row.dim_index - 1]

    def _below_top(self, operand: Operand) -> Number:
        """The bytes from a stack's first row to its last."""
        if not self._height:
            return 0
        return self.frame.builder.index(self._pitch(operand)).to(I64) * (self._height - 1)

    def _safe_row(self, operand: Operand, at: Sequence[Index]) -> Pointer:
        """Where a source's row starts, in the array or in a copy of one of its ends."""
        pixel, ends = self.row.channels * operand.size, self._ends[operand.name]
        first, end = ((self.segment * self.step + n).to(I64) * pixel for n in self._footprint)
        if not self._height:
            return ends.safe(self.row_start(operand.name, at), first, end)
        rows = self.row.dim_index - 1
        # Only a stack that is all padding is moved.
        top = clamp(self.top, -self._height, self.stencil.dims[rows].sources)
        corner = self.row_start(operand.name, with_index(list(at), rows, top))
        corner = ends.safe(corner, first, end + self._below_top(operand))
        return corner.step((at[rows].position - self.top).offset, self._pitch(operand))

    def load_source(self, operand: Operand, at: Sequence[Index]) -> Value:
        pixel, start = self.row.channels * operand.size, self._safe_row(operand, at)
        offset = (at[self.row.dim_index].position - self.first * self.step).offset
        cell, phase = divmod(offset, self.step)
        if offset == 0:
            size = self.step * operand.size
            ahead = self.in_part(start.step(self.first, self.step * pixel), size)
            self.prefetch(operand.name, ahead, self.lanes * size)
        pointer = start.step(self.first + cell, self.step * pixel)
        vector = self.load_every(pointer, operand.type, self.step, phase)
        along = at[self.row.dim_index]
        for position, source in self._repeats(offset) if self._blends else ():
            element = self.row_start(operand.name, at).step(source, pixel).load(operand.type)
            vector = select(equal(along.coordinate, position), element, vector)
        return vector

    def _repeats(self, offset: int) -> list[tuple[Number, Number]]:
        """Where in the padding a source at this offset may lie, and what is repeated there."""
        access, size = self.dim.access, self.dim.sources
        assert access
        late = range(access.reach - (access.offsets[-1] - offset))
        positions = [*range(offset, 0), *[size + n for n in late]]
        return [(position, access.repeated(position)) for position in positions]


class _Channels(Pointwise):
    """The walk of the few channels inside a row, all of which lie in each vector."""

    def __init__(self, point: Index) -> None:
        self.targets = [point]


class _Unmasked(Unrolled):
    """A walk that takes whatever lies past a row's ends for its sources."""

    def source(self, offset: int) -> Index:
        return super().source(offset)._replace(valid=True)


@dataclass(frozen=True)
class Rows(CpuKernel):
    """A kernel whose grid divides each row into segments of `vectors` vectors.

    It prefetches so many bytes `ahead` in each operand. If it `blends`, each vector of sources
    takes in the elements that a border repeats. If a tile's rows lie close together they are a
    `stack` of so many, found as one: those outside the plane are read too, and masked.
    """

    row: Row
    splits: tuple[Split, ...]
    vectors: int
    ahead: Strides
    blends: bool
    stack: int

    @property
    def _cells(self) -> Number:
        return Split("unrolled").tiles(self.stencil.dims[self.row.dim_index])

    @property
    def row_vectors(self) -> Number:
        return ceil_div(self._cells, self.row.cells)

    @property
    def grid(self) -> list[Number]:
        outer = tiles(self.stencil, self.splits)[: self.row.dim_index]
        return [*outer, ceil_div(self._cells, self.vectors * self.row.cells)]

    @property
    def summary(self) -> str:
        tile = [split.width(dim) for split, dim in zip(self.splits, self.stencil.dims, strict=True)]
        tile[self.row.dim_index] *= self.row.cells
        tile[-1] *= self.row.channels
        return self._summarise(tile, self.row.lanes, self.splits)

    @property
    def cost(self) -> int:
        counts = count_ops(self.stencil, self.splits)
        vectors = math.prod(self.grid[:-1]) * self.row_vectors * self.row.parts
        return int(max(self.stencil.traffic, 8 * (counts.reads + counts.combines) * vectors))

    def prepare(self, frame: Frame) -> RowOperands:
        return _OverreadOperands(frame, self)

    def _skips_masks(self, builder: Builder, first: Value) -> Number:
        """Whether the vector from that cell on has code of its own, since all its sources exist.

        That pays where a mask takes several comparisons, and no other rows of the tile share it.
        """
        dim, row = self.stencil.dims[self.row.dim_index], self.row
        assert dim.access
        alone = all(split.count == 1 for split in self.splits) and len(self.stencil.windowed) == 1
        wide = builder.index_type.times(row.lanes).size > builder.target.vector_bytes
        if dim.access.all_real or not (alone and wide):
            return False
        low, high, step = Split("unrolled").footprint(dim)
        return (first * step + low >= 0) & ((first + (row.cells - 1)) * step + high < dim.sources)

    def _emit_edges(self, frame: Frame, outer: list[Value], first: Value, end: Value) -> None:
        """Emit the targets from `first` to `end` of a row whose windows hold its border."""
        stencil, index = self.stencil, self.row.dim_index
        low, high, step = Split("unrolled").footprint(stencil.dims[index])
        inner_end = ceil_div(maximum(stencil.dims[index].sources - high, 0), step)
        early = clamp(ceil_div(max(-low, 0), step), first, end) - first
        late = end - clamp(inner_end, first + early, end)

        def edge(at: list[Value]) -> None:
            target = select(at[0] < early, first + at[0], end - late - early + at[0])
            tile = [*outer, target.assume(0, self._cells - 1), *at[1:]]
            entries = zip(self.splits, stencil.dims, tile, strict=True)
            Tile(Operands(frame, stencil), [s.start(frame, dim, n) for s, dim, n in entries]).run()

        channels = [(0, self.row.channels) for _ in stencil.dims[index + 1 :]]
        loop_nest(frame.builder, [(0, early + late), *channels], edge)

    def emit(
        self, operands: _OverreadOperands, ranges: list[tuple[Value, Value]], thread: Value
    ) -> None:
        builder, row, access = operands.frame.builder, self.row, operands.dim.access
        assert access
        inner = replace(operands.dim, access=replace(access, border=None))

        def vector(outer: list[Value], index: Value) -> None:
            operands.first = index * row.cells

            def parts(walk: type[Unrolled]) -> None:
                operands.each_part(lambda: part(outer, walk), self._cells - operands.first)

            unmasked = bool(access.border) or self._skips_masks(builder, operands.first)
            builder.choose(unmasked, lambda: parts(_Unmasked), lambda: parts(Unrolled))

        def part(outer: list[Value], walk: type[Unrolled]) -> None:
            entries = zip(self.splits, self.stencil.dims, outer, strict=False)
            walks: list[Walk] = [split.start(operands.frame, dim, at) for split, dim, at in entries]
            if self.stack:
                split, dim = self.splits[len(outer) - 1], self.stencil.dims[len(outer) - 1]
                walks[-1] = split.start(operands.frame, dim, outer[-1], clamps=False)
                first, _, step = split.footprint(dim)
                operands.top = outer[-1] * step + first
            along = walk(inner, operands.first, 1, False, row.lane_cells(builder, operands.part))
            along.targets = [
                target._replace(position=operands.first * operands.cell + phase)
                for phase, target in enumerate(along.targets)
            ]
            walks += [
                along,
                *map(_Channels, row.channel_index(builder, self.stencil, operands.part)),
            ]
            # The targets of a cell are stored together, so each waits for the others of its row.
            waiting: dict[tuple[int, ...], list[tuple[list[Index], State]]] = {}
            for at, state in Tile(operands, walks).states():
                phases = waiting.setdefault(tuple(map(id, at[: row.dim_index])), [])
                phases.append((at, state))
                if len(phases) == operands.cell:
                    operands.finish(phases)

        def segment(at: list[Value]) -> None:
            first = at[-1] * self.vectors
            operands.segment = first * row.cells
            end = minimum(first + self.vectors, self.row_vectors)
            builder.loop(first, end, lambda index: vector(at[:-1], index))
            if access.border and not self.blends:
                stop = minimum(end * row.cells, self._cells)
                self._emit_edges(operands.frame, at[:-1], operands.segment, stop)

        loop_nest(builder, ranges, segment)


def _bytes_ahead(stencil: Stencil, splits: Sequence[Split], operand: Operand) -> int:
    """How far to prefetch: to the next tile, if less would only reach this one's other rows."""
    for index in stencil.windowed[:-1][:1]:
        dim, pitch = stencil.dims[index], stencil.strides(operand.name)[index]
        if splits[index].walk == "unrolled" and pitch <= _LONG_STREAM_BYTES:
            step = operand_footprint(dim, splits[index], operand)[2]
            return max(int(step * pitch), PREFETCH_BYTES)
    return PREFETCH_BYTES


def _stack(stencil: Stencil, splits: Sequence[Split], index: int) -> int:
    """The rows that a tile spans along a dimension if they make a stack, or else 0."""
    if index < 0 or splits[index].walk != "unrolled" or splits[index].spacing > 1:
        return 0
    first, last, _ = splits[index].footprint(stencil.dims[index])
    pitches = [stencil.strides(operand.name)[index] for operand in stencil.sources]
    close = all(0 <= pitch * (last - first) <= _STACK_BYTES for pitch in pitches)
    return last - first + 1 if close and last > first and not stencil.has_border else 0


def rows(stencil: Stencil, isa: Target) -> CpuKernel | str:
    row = Row.of(stencil, costs.native_lanes(stencil, isa))
    if isinstance(row, str):
        return row
    dim, widest = stencil.dims[row.dim_index], max(operand.size for operand in stencil.sources)
    assert dim.access
    if not unrolls(dim) or max(dim.access.step, dim.access.cell) > _MAX_STEP:
        return "the window or the stride along the row is long"
    first, last, step = Split("unrolled").footprint(dim)
    if (max(last, 0) - min(first, 0)) * row.channels * widest > _SEGMENT_BYTES:
        return "taps along the row lie far apart"
    last_start = (Split("unrolled").tiles(dim) - 1) * step + first
    if last_start >= dim.sources + row.cells or last < -row.cells:
        return "windows lie far outside the row"
    if step == 2 and row.channels == 1 and row.cells * widest == isa.vector_bytes == 32:
        row = replace(row, permuted=True)
    given = {
        n: Split("unrolled" if n == row.dim_index else "looped")
        for n in range(row.dim_index, len(stencil.dims))
    }
    splits = costs.cheapest_splits(stencil, isa, row.lanes, given)
    vectors = max(_SEGMENT_BYTES // (row.cells * row.channels * step * widest), 1)
    ahead = tuple(_bytes_ahead(stencil, splits, operand) for operand in stencil.operands)
    narrow = row.channels == 1 and dim.targets <= _NARROW_VECTORS * row.cells
    blends = bool(dim.access.border) and narrow and max(-first, dim.access.reach) <= _MOST_BLENDED
    stack = _stack(stencil, splits, row.dim_index - 1)
    return Rows(stencil, row, splits, vectors, ahead, blends, stack)
