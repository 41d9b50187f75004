"""The schedule that accepts every whole-window rule. Lanes lie along the innermost dimension."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, maximum, minimum, select, shuffle
from poolkit._problem.axis import Padding, Size, Windows
from poolkit._rules.order import WholeWindow
from poolkit._stencil.access import Pooled, Taps
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.selection import Selection

SMALL_COST = 1 << 22
"""A pass that another schedule does for less would not repay compiling a long window's network."""

_LONGEST_TILE = 8
_LONGEST_STRIDE = 4
_FEW_CHANNELS = 16


class _Vectors(Operands):
    """Each lane is the next target along the last dimension, whose taps are a stride further."""

    def __init__(self, frame: Frame, stencil: Stencil, lanes: int = 1, stride: int = 1) -> None:
        super().__init__(frame, stencil, lanes)
        self._stride = stride

    def load(self, name: str, at: Sequence[Index]) -> Value:
        lanes, type = self.lanes, self.stencil.operand(name).type
        pointer = self.locate(name, at, 1)
        step = self.stencil.strides(name)[-1]
        if lanes == 1 or (isinstance(step, int) and step == 0):
            return pointer.load(type)
        picks = range(0, lanes * self._stride, self._stride)
        # Vectors move back as far as they must, so nothing past the last lane's element is read.
        starts = [min(start, picks[-1] + 1 - lanes) for start in range(0, picks[-1] + 1, lanes)]
        vectors = [(pointer + start * type.size).load(type.times(lanes)) for start in starts]
        return shuffle(vectors, [n // lanes * lanes + n - starts[n // lanes] for n in picks])

    def store(self, at: Sequence[Index], results: dict[str, Value]) -> None:
        for name, value in results.items():
            self.locate(name, at, 1).store(value.broadcast(self.lanes))


@dataclass(frozen=True)
class Selecting(CpuKernel):
    """Along the last dimension, vectors take the `inner` targets from `first` on.

    The others have padding in their windows there, and go one at a time if there are `edges`.
    The windows of a vector's lanes lie `stride` apart.
    """

    selection: Selection
    lanes: int
    first: Padding
    inner: Size
    edges: bool
    stride: int = 1

    @property
    def grid(self) -> list[Number]:
        *outer, last = self.selection.grid(self.stencil)
        return [*outer, ceil_div(self.inner, self.lanes) + (last - self.inner)]

    @property
    def takes_any_window(self) -> bool:
        return self.selection.loops

    @property
    def summary(self) -> str:
        tile = [*self.selection.outputs[:-1], self.lanes]
        return f"{self._summarise(tile, self.lanes)}, {self.selection.method}"

    @property
    def cost(self) -> int:
        operations = self.selection.operations(self.stencil) * math.prod(self.grid)
        return max(self.stencil.traffic, 4 * operations)

    def prepare(self, frame: Frame) -> Operands:
        return _Vectors(frame, self.stencil, self.lanes, self.stride)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        builder, (start, stop) = operands.frame.builder, ranges[-1]
        vectors = ceil_div(self.inner, self.lanes)
        inside = [len(ranges) - 1] if self.lanes > 1 else []

        def vector(at: list[Value]) -> None:
            target = self.first + minimum(at[-1] * self.lanes, self.inner - self.lanes)
            self.selection.emit(operands, [*at[:-1], target], inside)

        def edge(at: list[Value]) -> None:
            number = at[-1] - vectors
            target = select(number < self.first, number, number + self.inner)
            singles = _Vectors(operands.frame, self.stencil)
            replace(self.selection, ranks=None).emit(singles, [*at[:-1], target])

        def row(at: list[Value]) -> None:
            builder.loop(start, minimum(stop, vectors), lambda index: vector([*at, index]))
            if self.edges:
                builder.loop(maximum(start, vectors), stop, lambda index: edge([*at, index]))

        loop_nest(builder, ranges[:-1], row)


def _interleaved(stencil: Stencil) -> Stencil:
    """A row of pixels of a few channels as one axis, whose taps lie a pixel apart."""
    *outer, row, channels = Dim(1, 1, ()), *stencil.dims
    axis, count = row.regular, channels.targets
    if channels.access or not (row.pooled and axis and axis.stride == 1 and count < _FEW_CHANNELS):
        return stencil
    if stencil.why_not_contiguous(stencil.operands, depth=2, repeats=True):
        return stencil
    padding = axis.before * count, axis.after * count
    sizes = axis.size * count, axis.out * count
    joined = Windows(*sizes, axis.window, 1, axis.dilation * count, *padding)
    pooled = Pooled.of(joined, row.pooled.rank)
    dims = *outer[1:], Dim(*sizes, channels.strides, Taps(pooled), pooled)
    return replace(stencil, dims=dims).canonicalised()


def _unpadded(dim: Dim) -> range:
    """The targets that vectors can take: those whose windows hold no padding along `dim`."""
    if not dim.access:
        return range(dim.targets)
    axis = dim.regular
    if not axis or axis.stride > _LONGEST_STRIDE:
        return range(0)
    end = (axis.size + axis.before - axis.span) // axis.stride + 1
    return range(ceil_div(max(axis.before, 0), axis.stride), min(end, axis.out))


def selection(stencil: Stencil, isa: Target, targets: int = 0) -> CpuKernel:
    """If the stencil is one of many blocks, all of them have so many `targets`."""
    stencil = _interleaved(stencil)
    rule, last = stencil.rule, stencil.dims[-1]
    assert isinstance(rule, WholeWindow)
    tiled = [dim for dim in stencil.windowed if dim < len(stencil.dims) - 1]
    tile = Selection.of(stencil, tiled[-2:], _LONGEST_TILE, targets=targets)
    inner = _unpadded(last)
    first, *others = stencil.operands  # only a mask may be broadcast
    apart = stencil.why_not_contiguous([first]) or stencil.why_not_contiguous(others, repeats=True)
    if len(inner) < 2 or apart:
        return Selecting(stencil, tile, 1, 0, last.targets, edges=False)
    # A loop's counts wait for each other, so it keeps two vectors going.
    vectors = 1 if tile.ranks or tile.sorts else 2
    lanes = min(
        vectors * isa.vector_bytes // (rule.type(2).bits // 8), power_of_two_up_to(len(inner))
    )
    edges, stride = len(inner) < last.targets, last.windows.stride if last.access else 1
    return Selecting(stencil, tile, lanes, inner.start, len(inner), edges, stride)
