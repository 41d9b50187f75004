"""One operand's part of a block tile in shared memory: its layout, and the code that copies it.

That part consists of runs of contiguous global memory, which are copied as aligned 16-byte chunks
whatever their length. Each run lies in shared memory at its global address modulo 16, so an odd
width costs only a partial chunk at each end of a run. Long runs keep their address modulo a cache
line, and each warp then copies whole lines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkit._gpu.builder import CHUNK, LINE, PtxBuilder
from poolkit._gpu.kernel import static_ones
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import (
    I32,
    Number,
    Value,
    all_of,
    ceil_div,
    maximum,
    minimum,
    negate,
    unravel,
)
from poolkit._problem.axis import Size
from poolkit._problem.layout import dense_strides
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Bytes, Flag, Sizes, Static
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil

# From this many bytes on, a run keeps its address modulo a cache line.
_LONG_RUN = 1024
_ZERO = Static(0)


class Interval(NamedTuple):
    """Along one dimension, block `n` takes `extent` elements from `first + n * step`."""

    first: int
    step: int
    extent: int
    whole: bool


@dataclass(frozen=True)
class SharedLayout:
    """Where the operand `name` lies in shared memory.

    The block tile's corner is at `offset` plus its global address modulo `period`. That remainder
    is `shift`, which all blocks share, plus the address's bits in the mask `unknown`.
    """

    name: str
    run_dim: int
    """The dimensions from this one on form a run, and those before it count the runs."""
    extents: Sizes
    pitches: Sizes
    """The strides in shared memory, in bytes."""
    offset: Bytes
    period: Size
    shift: Bytes
    unknown: Bytes
    aligned: Flag
    """Whether every run consists of whole chunks."""
    statically_aligned: bool
    """Whether runs are aligned and short, which gains enough to compile into generic kernels."""
    chunks: Size
    """The most chunks that one run touches."""

    @staticmethod
    def of(stencil: Stencil, operand: Operand, intervals: Sequence[Interval]) -> "SharedLayout":
        strides, run_dim = stencil.strides(operand.name), len(intervals) - 1
        while (
            run_dim
            and intervals[run_dim].whole
            and strides[run_dim - 1] == strides[run_dim] * intervals[run_dim].extent
        ):
            run_dim -= 1
        pitches, run = list(strides), intervals[run_dim].extent * strides[run_dim]
        pairs = list(zip(intervals, strides, strict=True))
        period = LINE if run >= _LONG_RUN else CHUNK
        # Whether every block's corner has the same address modulo a chunk.
        same_shift = stencil.ref(operand.name).align >= CHUNK and all(
            interval.whole or interval.step * stride % CHUNK == 0 for interval, stride in pairs
        )
        ends = intervals[run_dim].first, intervals[run_dim].extent, stencil.shape(operand)[run_dim]
        steps = [*strides[:run_dim], *[end * strides[run_dim] for end in ends]]
        aligned = same_shift and all(step % CHUNK == 0 for step in steps)
        first_corner = sum(interval.first * stride for interval, stride in pairs)
        shift = first_corner % CHUNK if same_shift else 0
        unknown = period - (CHUNK if same_shift else 1)
        # Chunks are fetched whole, so no two runs of an input may share one.
        size = run if operand.is_written or aligned else run + CHUNK - 1
        for dim in reversed(range(run_dim)):
            pitches[dim] = size + (strides[dim] - size) % period
            size = pitches[dim] * intervals[dim].extent
        statically_aligned = aligned and period == CHUNK
        mark = Static if statically_aligned else int
        return SharedLayout(
            operand.name,
            run_dim,
            static_ones([interval.extent for interval in intervals]),
            (*pitches[:-1], Static(pitches[-1])),
            0,
            mark(period),
            mark(shift),
            mark(unknown),
            aligned,
            statically_aligned,
            ceil_div(run + period - (CHUNK if aligned else 1), CHUNK),
        )

    def placed(self, allocated: int, before: int = 0, after: int = 0) -> tuple["SharedLayout", int]:
        """The layout between two margins after `allocated` bytes, and the bytes in use then."""
        offset = ceil_div(allocated + before, self.period) * self.period
        return replace(self, offset=offset), offset + self.size + after

    def packed(self, size: int, unit: int) -> "SharedLayout":
        """The layout of an array that is never copied, of elements of `size` bytes.

        Its rows are an odd number of `unit`s apart, so that a column lies in many banks.
        """
        *outer, row = self.extents
        pitch = (ceil_div(row * size, unit) | 1) * unit if unit else row * size
        pitches = *dense_strides(outer, range(len(outer)), pitch), Static(size)
        return replace(self, pitches=pitches, period=Static(CHUNK), shift=_ZERO, unknown=_ZERO)

    @property
    def size(self) -> int:
        """The bytes of shared memory from `offset` on."""
        return int(ceil_div(self.extents[0] * self.pitches[0], CHUNK) * CHUNK + self.period)

    @property
    def runs(self) -> Number:
        return math.prod(self.extents[: self.run_dim])


class _Piece(NamedTuple):
    """A thread's piece of a copy: piece `position` of the run that starts at the two pointers."""

    shared: Pointer
    global_: Pointer
    shift: Number
    """The run's address modulo the layout's period."""
    exists: Number
    """Whether the run lies within the operand."""
    position: Value


class SharedCopy:
    """Writes the copy of one block's part of an operand, whose `corner` may lie outside it."""

    def __init__(
        self,
        layout: SharedLayout,
        builder: PtxBuilder,
        frame: Frame,
        stencil: Stencil,
        corner: Sequence[Number],
    ) -> None:
        self._layout, self._builder, self._corner = layout, builder, corner
        self._operand = stencil.operand(layout.name)
        self.is_fetched = not self._operand.is_written
        self._shape, self._strides = stencil.shape(self._operand), stencil.strides(layout.name)
        self._known_aligned = layout.statically_aligned or layout.aligned is True
        self._end = frame.bounds(stencil, self._operand)[1]
        self._global = frame.locate(stencil, layout.name, corner)
        shift, unknown = (builder.index(n).to(I32) for n in (layout.shift, layout.unknown))
        self._shift = shift.assume(0, CHUNK - 1)
        if unknown.name or unknown.offset:
            low_bits = self._global.address.to(I32) & unknown
            self._shift += low_bits.assume(0, unknown.assume(0, LINE))
        start = builder.shared + layout.offset + self._shift
        self._shared = replace(start, align=self._operand.size)

    def locate(self, at: Sequence[Number]) -> Pointer:
        """The place in shared memory of the operand's element `at`."""
        pointer = self._shared
        for position, first, pitch in zip(at, self._corner, self._layout.pitches, strict=True):
            pointer = pointer.step(position - first, pitch)
        return pointer

    def emit(self, thread: Value, threads: Number) -> None:
        """Write one thread's share of fetching an input, or of storing a result."""
        layout, builder, size = self._layout, self._builder, self._operand.size
        corner, pitch = self._corner[layout.run_dim], layout.pitches[layout.run_dim]
        begin = (maximum(corner, 0) - corner) * pitch
        end = minimum(self._shape[layout.run_dim] - corner, layout.extents[layout.run_dim]) * pitch

        def copy_chunk(piece_id: Value) -> None:
            shared, global_, shift, exists, index = self._piece(piece_id, layout.chunks)
            aligned, lead = layout.statically_aligned, 0
            if not aligned:
                lead = ((begin + shift) & (layout.period - 1)).assume(0, LINE - 1)
            at = begin + index * CHUNK - lead
            shared, global_ = (replace(pointer + at, align=CHUNK) for pointer in (shared, global_))
            if self.is_fetched:
                with builder.when(exists & (aligned or at + CHUNK > begin) & (at < end)):
                    self._fetch(shared, global_, end - at)
            else:
                with builder.when(exists & (aligned or at >= begin) & (at + CHUNK <= end)):
                    global_.store(shared.load(I32.times(4)))

        def copy_element(piece_id: Value) -> None:
            """Store one of the elements before a run's first whole chunk, or after its last."""
            half = CHUNK // size
            shared, global_, shift, exists, index = self._piece(piece_id, 2 * half)
            body = ceil_div(begin + shift, CHUNK) * CHUNK - shift
            tail = body + maximum(end - body, 0) // CHUNK * CHUNK
            at = (index // half) * (tail - begin) + begin + index % half * size
            with builder.when(exists & (at < end) & ((index >= half) | (at < body))):
                (global_ + at).store((shared + at).load(self._operand.type))

        builder.loop(thread, layout.runs * layout.chunks, copy_chunk, threads)
        if not (self._known_aligned or self.is_fetched):
            with builder.when(negate(layout.aligned)):
                builder.loop(thread, layout.runs * (2 * CHUNK // size), copy_element, threads)

    def _fetch(self, shared: Pointer, global_: Pointer, wanted: Value) -> None:
        """Fetch a whole chunk, or single elements if the chunk would pass the array's end.

        No chunk starts before an allocation, since allocations are aligned.
        """
        builder, size = self._builder, self._operand.size

        def fetch_element(at: Value) -> None:
            to, source = (replace(pointer + at, align=size) for pointer in (shared, global_))
            to.store(source.load(self._operand.type))

        whole = self._known_aligned or global_.address + CHUNK <= self._end
        builder.choose(
            whole,
            lambda: builder.fetch(shared, global_),
            lambda: builder.loop(0, wanted, fetch_element, size),
        )

    def _piece(self, piece_id: Value, pieces: Number) -> _Piece:
        """The piece that has an id, if each run is divided into so many."""
        layout, shared, global_, shift = self._layout, self._shared, self._global, self._shift
        exists = []
        *run, index = unravel(piece_id, [*layout.extents[: layout.run_dim], pieces])
        for dim, at in enumerate(run):
            shared = shared.step(at, layout.pitches[dim])
            global_ = global_.step(at, self._strides[dim])
            shift = shift + at * (layout.pitches[dim] % layout.period)
            corner = self._corner[dim]
            exists.append((corner + at >= 0) & (corner + at < self._shape[dim]))
        return _Piece(shared, global_, shift, all_of(exists), index)
