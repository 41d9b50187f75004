"""The schedule for a quantile of large 2-d windows of bytes, at a cost that is the same for all.

Each column keeps a histogram of the window's rows, and the window's is the running sum of its
columns' (Perreault and Hebert, 2007). They are cumulative, so one comparison finds a rank.
"""

from dataclasses import dataclass

from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import U8, U16, Number, Type, Value, ceil_div, clamp, minimum, select
from poolkit._rules.order import Quantile
from poolkit._stencil.parameters import Lengths
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.elements import Looped

from .selection import selection

_BINS = 256
# Measured on Zen 5: an output costs about as much as so many of `selection`'s instructions.
_OUTPUT_COST = 40


class _Counted(Looped):
    """A window whose elements are in a cumulative histogram."""

    def __init__(self, operands: Operands, at: list[Value], histogram: Value) -> None:
        super().__init__(operands, at)
        self._histogram, self.count = histogram, histogram.lane(_BINS - 1).to(self.counter)

    def _at_rank(self, rank: Value) -> Value:
        below = (self._histogram <= rank.to(U16)).bitcast(Type("uint", _BINS))
        return self.rule.value(self.builder.intrinsic("ctpop", below).to(U8))

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        low = self._at_rank(lower)
        return low, low if upper is lower else self._at_rank(upper)


@dataclass(frozen=True)
class Histograms(CpuKernel):
    """A kernel that starts afresh for each `block` of outputs, in rows and columns."""

    block: Lengths

    @property
    def _blocks(self) -> dict[int, int]:
        return dict(zip(self.stencil.windowed, self.block, strict=True))

    @property
    def grid(self) -> list[Number]:
        dims = enumerate(self.stencil.dims)
        return [ceil_div(each.targets, self._blocks.get(dim, 1)) for dim, each in dims]

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        tile = [self._blocks.get(dim, 1) for dim in range(len(self.stencil.dims))]
        return self._summarise(tile, _BINS)

    @property
    def thread_bytes(self) -> Number:
        axis = self.stencil.dims[self.stencil.windowed[1]].windows
        return _BINS * ((self.block[1] - 1) * axis.stride + axis.window)

    @property
    def cost(self) -> int:
        down, across = (self.stencil.dims[dim].windows for dim in self.stencil.windowed)
        return 4 * _OUTPUT_COST * self.stencil.targets * down.stride * across.stride

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        memory = self.thread_workspace(operands.frame, thread)
        loop_nest(operands.frame.builder, ranges, lambda at: self._emit_block(operands, memory, at))

    def _emit_block(self, operands: Operands, memory: Pointer, at: list[Value]) -> None:
        builder, plane = operands.frame.builder, Looped(operands, at)
        down, across = self.stencil.windowed
        axes = {dim: self.stencil.dims[dim].windows for dim in (down, across)}
        first = {dim: at[dim] * size for dim, size in self._blocks.items()}
        end = {dim: minimum(first[dim] + n, axes[dim].out) for dim, n in self._blocks.items()}
        bins, counts = builder.vector(range(_BINS), U8), U8.times(_BINS)

        def real(dim: int, output: Value) -> tuple[Value, Value]:
            """The range of a window's real positions."""
            axis, start = axes[dim], axes[dim].start(output)
            return clamp(start, 0, axis.size), clamp(start + axis.window, 0, axis.size)

        left, right = real(across, first[across])[0], real(across, end[across] - 1)[1]

        def histogram(column: Value) -> Pointer:
            return memory.step(column - left, _BINS)

        def change_row(sign: int, row: Value) -> None:
            def change(column: Value) -> None:
                element, old = (
                    plane.read({down: row, across: column}),
                    histogram(column).load(counts),
                )
                counted = bins >= plane.rule.key(element.value)
                with builder.when(element.present):
                    histogram(column).store(select(counted, old + sign, old))

            builder.loop(left, right, change)

        def add_column(column: Value, state: State) -> State:
            return (state[0] + histogram(column).load(counts).to(U16),)

        def remove_column(column: Value, state: State) -> State:
            return (state[0] - histogram(column).load(counts).to(U16),)

        def step_down(row: Value, held: State) -> State:
            def step_across(column: Value, state: State) -> State:
                start, stop = real(across, column)
                total = builder.fold(state[0], start, state[2:], remove_column)
                total = builder.fold(state[1], stop, total, add_column)
                target = [{down: row, across: column}.get(dim, n) for dim, n in enumerate(at)]
                _Counted(operands, target, total[0]).store()
                return start, stop, *total

            top, bottom = real(down, row)
            builder.loop(held[0], top, lambda position: change_row(-1, position))
            builder.loop(held[1], bottom, lambda position: change_row(1, position))
            nothing = left, left, builder.constant(U16.times(_BINS), 0)
            builder.fold(first[across], end[across], nothing, step_across)
            return top, bottom

        empty = builder.constant(counts, 0)
        builder.loop(left, right, lambda column: histogram(column).store(empty))
        top = real(down, first[down])[0]
        builder.fold(first[down], end[down], (top, top), step_down)


def histograms(stencil: Stencil, isa: Target) -> CpuKernel | str:
    rule, axes = stencil.rule, [stencil.dims[dim].regular for dim in stencil.windowed]
    if not isinstance(rule, Quantile) or rule.dtype.bits > 8 or len(axes) != 2:
        return "it is not a quantile of bytes along two axes"
    if not all(axis and axis.dilation == 1 and axis.stride < axis.window for axis in axes):
        return "the windows are dilated, or do not overlap"
    if stencil.has_border:
        return "it does not resolve a border"
    down, across = (stencil.dims[dim] for dim in stencil.windowed)
    if down.length >= 1 << U8.bits or stencil.volume >= 1 << U16.bits:
        return "a histogram's counts could overflow"
    kernel = Histograms(stencil, (8 * down.overlap, max(8 * across.overlap, 128)))
    return kernel if kernel.cost < selection(stencil, isa).cost else "`selection` is quicker"
