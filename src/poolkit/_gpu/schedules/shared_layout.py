"""A box of one operand in shared memory, moved as aligned 16-byte chunks whatever its shape.

The box is some runs of contiguous memory. Each lies in shared memory at its own address modulo 16,
so odd widths cost nothing but a part of a chunk at each end of a run. Long runs do so modulo a
cache line, and each warp then moves whole lines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkit._gpu.builder import CHUNK, LINE, PtxBuilder
from poolkit._gpu.kernel import marked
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
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Bytes, Flag, Sizes, Static
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil

_LINED_RUN = 1024


class Interval(NamedTuple):
    """Along one dimension, box `n` takes `extent` elements from `first + n * step`."""

    first: int
    step: int
    extent: int
    whole: bool


@dataclass(frozen=True)
class SharedLayout:
    """Dimensions from `split` on form a run; the rest count the runs.

    The box's corner is at `offset` plus its address modulo `period`, which is `shift` plus the
    `unknown` bits of that address.
    A run lies in at most so many `chunks`, and all are whole if it is `even`. Short even runs are
    `lined_up`, which alone gains enough to be compiled into kernels that sizes share.
    """

    name: str
    split: int
    extents: Sizes
    pitches: Sizes
    offset: Bytes
    period: Size
    shift: Bytes
    unknown: Bytes
    even: Flag
    lined_up: bool
    chunks: Size

    @staticmethod
    def of(
        stencil: Stencil, operand: Operand, sides: Sequence[Interval], offset: int
    ) -> "SharedLayout":
        strides, split = stencil.strides(operand.name), len(sides) - 1
        while (
            split
            and sides[split].whole
            and strides[split - 1] == strides[split] * sides[split].extent
        ):
            split -= 1
        pitches, run = list(strides), sides[split].extent * strides[split]
        pairs, period = list(zip(sides, strides, strict=True)), LINE if run >= _LINED_RUN else CHUNK
        steady = stencil.align >= CHUNK and all(
            s.whole or s.step * n % CHUNK == 0 for s, n in pairs
        )
        ends = sides[split].first, sides[split].extent, stencil.shape(operand)[split]
        steps = [*strides[:split], *[end * strides[split] for end in ends]]
        even = steady and all(step % CHUNK == 0 for step in steps)
        shift = sum(side.first * stride for side, stride in pairs) % CHUNK if steady else 0
        unknown = period - (CHUNK if steady else 1)
        # A source's chunks are fetched whole, so no two of its runs may share one.
        size = run + (CHUNK - 1) * (operand.is_source and not even)
        for number in reversed(range(split)):
            pitches[number] = size + (strides[number] - size) % period
            size = pitches[number] * sides[number].extent
        lined_up = even and period == CHUNK
        mark = Static if lined_up else int
        return SharedLayout(
            operand.name,
            split,
            marked([side.extent for side in sides]),
            (*pitches[:-1], Static(pitches[-1])),
            ceil_div(offset, period) * period,
            mark(period),
            mark(shift),
            mark(unknown),
            even,
            lined_up,
            ceil_div(run + period - (CHUNK if even else 1), CHUNK),
        )

    @property
    def size(self) -> int:
        return int(ceil_div(self.extents[0] * self.pitches[0], CHUNK) * CHUNK + self.period)

    @property
    def runs(self) -> Number:
        return math.prod(self.extents[: self.split])


class SharedCopy:
    """A stage while one block's code is written. `corner` may lie outside the operand."""

    def __init__(
        self,
        stage: SharedLayout,
        block: PtxBuilder,
        frame: Frame,
        stencil: Stencil,
        corner: Sequence[Number],
    ) -> None:
        self._stage, self._block, self._corner = stage, block, corner
        self._operand = stencil.operands[stencil.number(stage.name)]
        self._shape, self._strides = stencil.shape(self._operand), stencil.strides(stage.name)
        self._known_even = stage.lined_up or stage.even is True
        self._end = frame.bounds(stencil, self._operand)[1]
        self._far = frame.locate(stencil, stage.name, corner)
        shift, unknown = (block.index(n).to(I32) for n in (stage.shift, stage.unknown))
        self._shift = shift.assume(0, CHUNK - 1)
        if unknown.name or unknown.offset:
            self._shift += (self._far.address.to(I32) & unknown).assume(0, unknown.assume(0, LINE))
        self._near = replace(block.shared + stage.offset + self._shift, align=self._operand.size)

    def locate(self, at: Sequence[Number]) -> Pointer:
        pointer = self._near
        for position, first, pitch in zip(at, self._corner, self._stage.pitches, strict=True):
            pointer = pointer.step(position - first, pitch)
        return pointer

    def move(self, thread: Value, threads: Number) -> None:
        """This thread's share of fetching a source, or of writing a result back."""
        stage, block, size = self._stage, self._block, self._operand.size
        corner, pitch = self._corner[stage.split], stage.pitches[stage.split]
        begin = (maximum(corner, 0) - corner) * pitch
        end = minimum(self._shape[stage.split] - corner, stage.extents[stage.split]) * pitch

        def chunk(number: Value) -> None:
            near, far, shift, real, index = self._piece(number, stage.chunks)
            lined_up = stage.lined_up
            lead = 0 if lined_up else ((begin + shift) & (stage.period - 1)).assume(0, LINE - 1)
            at = begin + index * CHUNK - lead
            near, far = (replace(pointer + at, align=CHUNK) for pointer in (near, far))
            if self._operand.is_source:
                with block.when(real & (lined_up or at + CHUNK > begin) & (at < end)):
                    self._fetch(near, far, end - at)
            else:
                with block.when(real & (lined_up or at >= begin) & (at + CHUNK <= end)):
                    far.store(near.load(I32.times(4)))

        def element(number: Value) -> None:
            """One of those before a run's first whole chunk, or after its last."""
            half = CHUNK // size
            near, far, shift, real, index = self._piece(number, 2 * half)
            body = ceil_div(begin + shift, CHUNK) * CHUNK - shift
            tail = body + maximum(end - body, 0) // CHUNK * CHUNK
            at = (index // half) * (tail - begin) + begin + index % half * size
            with block.when(real & (at < end) & ((index >= half) | (at < body))):
                (far + at).store((near + at).load(self._operand.type))

        block.loop(thread, stage.runs * stage.chunks, chunk, threads)
        if not (self._known_even or self._operand.is_source):
            with block.when(negate(stage.even)):
                block.loop(thread, stage.runs * (2 * CHUNK // size), element, threads)

    def _fetch(self, near: Pointer, far: Pointer, wanted: Value) -> None:
        """A whole chunk, unless that would pass the array's end. Allocations start on one."""
        block, size = self._block, self._operand.size

        def one(at: Value) -> None:
            to, source = (replace(pointer + at, align=size) for pointer in (near, far))
            to.store(source.load(self._operand.type))

        whole = self._known_even or far.address + CHUNK <= self._end
        block.choose(
            whole, lambda: block.fetch(near, far), lambda: block.loop(0, wanted, one, size)
        )

    def _piece(
        self, number: Value, pieces: Number
    ) -> tuple[Pointer, Pointer, Number, Number, Value]:
        """Its run here and in main memory, that run's shift and existence, and its place in it."""
        stage, near, far, shift, real = self._stage, self._near, self._far, self._shift, []
        *run, index = unravel(number, [*stage.extents[: stage.split], pieces])
        for n, at in enumerate(run):
            near, far = near.step(at, stage.pitches[n]), far.step(at, self._strides[n])
            shift = shift + at * (stage.pitches[n] % stage.period)
            real.append((self._corner[n] + at >= 0) & (self._corner[n] + at < self._shape[n]))
        return near, far, shift, all_of(real), index
