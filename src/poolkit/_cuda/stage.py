"""A box of one operand in shared memory, moved as aligned 16-byte chunks whatever its shape.

The box is some runs of contiguous memory. Each lies in shared memory at its own address modulo 16,
so odd widths cost nothing but a few single elements at the ends of a run. Long runs do so modulo
a cache line, and each warp then moves whole lines.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkit._codegen.memory import Pointer
from poolkit._codegen.parameters import Fixed, Sizes
from poolkit._codegen.rules.base import Operand
from poolkit._codegen.stencil import Frame, Stencil
from poolkit._codegen.tile import unravel
from poolkit._codegen.values import I32, Number, Value, all_of, ceil_div, maximum, minimum
from poolkit._problem.axis import Size

from .block import CHUNK, LINE, Block

_LONG_RUN = 1024


class Side(NamedTuple):
    """Along one dimension, box `n` takes `extent` elements from `first + n * step`."""

    first: int
    step: int
    extent: int
    whole: bool


@dataclass(frozen=True)
class Stage:
    """Dimensions from `split` on form a run; the rest count the runs.

    The box's corner is at `offset` plus its address modulo `period`; modulo 16 that is `shift`,
    if known.
    Runs that are `even` are all whole chunks.
    """

    name: str
    split: int
    extents: Sizes
    pitches: Sizes
    offset: Size
    period: int
    shift: int | None
    even: bool

    @staticmethod
    def of(stencil: Stencil, operand: Operand, sides: Sequence[Side], offset: int) -> "Stage":
        strides, split = stencil.strides(operand.name), len(sides) - 1
        while (
            split
            and sides[split].whole
            and strides[split - 1] == strides[split] * sides[split].extent
        ):
            split -= 1
        pitches, size = list(strides), sides[split].extent * strides[split]
        period = LINE if size >= _LONG_RUN else CHUNK
        for number in reversed(range(split)):
            pitches[number] = size + (strides[number] - size) % period
            size = pitches[number] * sides[number].extent
        pairs = list(zip(sides, strides, strict=True))
        steady = stencil.align >= CHUNK and all(
            s.whole or s.step * n % CHUNK == 0 for s, n in pairs
        )
        ends = sides[split].first, sides[split].extent, stencil.shape(operand)[split]
        steps = [*strides[:split], *[end * strides[split] for end in ends]]
        return Stage(
            operand.name,
            split,
            tuple(Fixed(1) if side.extent == 1 else side.extent for side in sides),
            (*pitches[:-1], Fixed(pitches[-1])),
            ceil_div(offset, period) * period or Fixed(0),
            period,
            sum(side.first * stride for side, stride in pairs) % CHUNK if steady else None,
            steady and all(step % CHUNK == 0 for step in steps),
        )

    @property
    def size(self) -> int:
        return int(ceil_div(self.extents[0] * self.pitches[0], CHUNK) * CHUNK + self.period)

    @property
    def runs(self) -> Number:
        return math.prod(self.extents[: self.split])


class Staging:
    """A stage while one block's code is written. `corner` may lie outside the operand."""

    def __init__(
        self, stage: Stage, block: Block, frame: Frame, stencil: Stencil, corner: Sequence[Number]
    ) -> None:
        self._stage, self._block, self._corner = stage, block, corner
        self._operand = stencil.operands[stencil.number(stage.name)]
        self._shape, self._strides = stencil.shape(self._operand), stencil.strides(stage.name)
        self._far = frame.locate(stencil, stage.name, corner)
        bits = stage.period - (1 if stage.shift is None else CHUNK)
        self._shift = stage.shift or 0
        if bits:
            self._shift += (self._far.address.to(I32) & bits).within(0, bits)
        self._near = replace(block.shared + stage.offset + self._shift, align=self._operand.size)

    def locate(self, at: Sequence[Number]) -> Pointer:
        pointer = self._near
        for position, first, pitch in zip(at, self._corner, self._stage.pitches, strict=True):
            pointer = pointer.step(position - first, pitch)
        return pointer

    def move(self, thread: Value, threads: Number) -> None:
        """This thread's share of fetching a source, or of writing a result back."""
        stage, block, size = self._stage, self._block, self._operand.size
        split, pitch = stage.split, stage.pitches[stage.split]
        corner = self._corner[split]
        begin = (maximum(corner, 0) - corner) * pitch
        end = minimum(self._shape[split] - corner, stage.extents[split]) * pitch

        slack = stage.period - CHUNK

        def copy(count: Number, chunks: bool) -> None:
            """`count` pieces of each run: its chunks, or the elements before and after them."""

            def piece(number: Value) -> None:
                *run, index = unravel(number, [*stage.extents[:split], count])
                near, far, shift, real = self._near, self._far, self._shift, []
                for n, at in enumerate(run):
                    near, far = near.step(at, stage.pitches[n]), far.step(at, self._strides[n])
                    shift = shift + at * (stage.pitches[n] % stage.period)
                    real.append(
                        (self._corner[n] + at >= 0) & (self._corner[n] + at < self._shape[n])
                    )
                body = begin if stage.even else ceil_div(begin + shift, CHUNK) * CHUNK - shift
                if chunks:
                    at = body + index * CHUNK - (body + shift) % stage.period * (slack > 0)
                    real += [not slack or at >= body, at + CHUNK <= end]
                else:
                    tail = body + maximum(end - body, 0) // CHUNK * CHUNK
                    half = CHUNK // size
                    at = (index // half) * (tail - begin) + begin + index % half * size
                    real += [at < end, (index >= half) | (at < body)]
                with block.when(all_of(real)):
                    self._transfer(near + at, far + at, chunks)

            block.loop(thread, stage.runs * count, piece, threads)

        copy(ceil_div(stage.extents[split] * pitch + slack, CHUNK), chunks=True)
        if not stage.even:
            copy(2 * CHUNK // size, chunks=False)

    def _transfer(self, near: Pointer, far: Pointer, chunk: bool) -> None:
        type = self._operand.type
        if chunk:
            near, far, type = replace(near, align=CHUNK), replace(far, align=CHUNK), I32.times(4)
        if not self._operand.is_source:
            far.store(near.load(type))
        elif chunk:
            self._block.fetch(near, far)
        else:
            near.store(far.load(type))
