"""The transpose that puts several planes side by side in the lanes of vectors, and back."""

import math
from dataclasses import dataclass

from poolkit._cpu.kernel import LINE, WAY_BYTES
from poolkit._ir.target import Target
from poolkit._ir.values import Type, Value, minimum, shuffle
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Bytes
from poolkit._stencil.stencil import BufferRef


def side_of(isa: Target, pitch: int, size: int, lanes: int) -> int:
    """The elements of each plane to move at once. Short pieces take the fewest shuffles.

    Planes that lie in one set of the cache would lose each line between its pieces.
    """
    piece = isa.vector_bytes if pitch % WAY_BYTES == 0 else max(isa.vector_bytes // 2, 16)
    return min(piece // size, lanes)


@dataclass(frozen=True)
class Transpose:
    """A slab pass between `lanes` planes of `length` elements and `length` vectors.

    The planes are `pitch` bytes apart, and it moves `side` elements of each at a time. It goes
    `inwards` from planes to vectors, or else back. If it `prefetches`, the next planes come from
    memory meanwhile.
    """

    planes: BufferRef
    vectors: BufferRef
    pitch: Bytes
    length: Size
    bits: int
    lanes: int
    side: int
    inwards: bool
    prefetches: bool

    takes_any_window = True
    thread_bytes = 0

    @property
    def summary(self) -> str:
        direction = "in" if self.inwards else "out"
        return f"transpose {direction}: {self.lanes} planes of {self.length} elements"

    def run(self, frame: Frame) -> None:
        size, side = self.bits // 8, self.side
        piece, pieces = Type("int", self.bits, side), range(0, self.lanes, side)
        planes, vectors = frame.pointer(self.planes, 1), frame.pointer(self.vectors, 1)

        def square(first: Value) -> None:
            """Transpose `side` elements of each plane, from `first` on."""
            at = minimum(first, self.length - side)
            apart = [
                [planes.step(row + plane, self.pitch).step(at, size) for plane in pieces]
                for row in range(side)
            ]
            together = [vectors.step(at + n, self.lanes * size) for n in range(side)]
            ahead = planes.step(self.lanes, self.pitch).step(at, self.lanes * size)
            if self.prefetches:
                for line in range(0, side * self.lanes * size, LINE):
                    (ahead + line).prefetch()
            if self.inwards:
                rows = [
                    shuffle([p.load(piece) for p in row], [*range(self.lanes)]) for row in apart
                ]
                for pointer, vector in zip(together, _transposed(rows), strict=True):
                    pointer.store(vector)
                return
            rows = _transposed([pointer.load(piece.times(self.lanes)) for pointer in together])
            for row, vector in zip(apart, rows, strict=True):
                for pointer, lane in zip(row, pieces, strict=True):
                    pointer.store(shuffle([vector], [*range(lane, lane + side)]))

        frame.builder.loop(0, self.length, square, side)


def _transposed(rows: list[Value]) -> list[Value]:
    """Transpose each square of `len(rows)` lanes, by repeated perfect shuffles."""
    side, lanes = len(rows), rows[0].lanes
    halves = [
        [lane // side * side + half + lane % side // 2 + lane % 2 * lanes for lane in range(lanes)]
        for half in (0, side // 2)
    ]
    for _ in range(int(math.log2(side))):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [shuffle(list(pair), picks) for pair in pairs for picks in halves]
    return rows
