"""The kernel that copies a view with short or negative steps: it loads whole runs, and shuffles."""

from dataclasses import dataclass

from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, minimum
from poolkit._rules.elementwise import Copy
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import power_of_two_up_to

from .row_operands import MAX_CHANNELS
from .shuffles import load_picks

# The elements that are loaded for each one that is kept. Any pixel counts as one of four channels.
_MOST_SPARSE = 4
_LEAST_LANES = 4


@dataclass(frozen=True)
class Compaction(CpuKernel):
    """A tile is `lanes` cells along dimension `dim_index`, which lie `step` elements apart in x.

    A cell is one element, or the few channels inside that dimension, at `offsets` from its first.
    """

    dim_index: int
    lanes: int
    step: int
    offsets: tuple[int, ...]

    @staticmethod
    def of(stencil: Stencil, isa: Target) -> "Compaction | None":
        if not isinstance(stencil.rule, Copy):
            return None
        x, y = stencil.operands
        channels = stencil.dims[-1].targets
        depth = 2 if channels <= MAX_CHANNELS and len(stencil.dims) > 1 else 1
        strides = stencil.strides(x.name)[-depth:]
        if stencil.why_not_contiguous([y], depth) or any(n % x.size or not n for n in strides):
            return None
        step, inner = strides[0] // x.size, strides[-1] // x.size
        offsets = tuple(n * inner for n in range(channels if depth == 2 else 1))
        cells = stencil.dims[-depth].targets
        furthest = _MOST_SPARSE * (MAX_CHANNELS if len(offsets) > 1 else 1)
        if cells < _LEAST_LANES or not abs(offsets[-1]) < abs(step) <= furthest:
            return None
        lanes = min(isa.vector_bytes // x.size, power_of_two_up_to(cells))
        return Compaction(stencil, len(stencil.dims) - depth, lanes, step, offsets)

    @property
    def grid(self) -> list[Number]:
        *outer, cells = [dim.targets for dim in self.stencil.dims[: self.dim_index + 1]]
        return [*outer, ceil_div(cells, self.lanes)]

    @property
    def summary(self) -> str:
        channels = [len(self.offsets) for _ in self.stencil.dims[self.dim_index + 1 :]]
        return self._summarise([*[1] * self.dim_index, self.lanes, *channels], self.lanes)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, stencil, lanes = operands.frame, self.stencil, self.lanes
        type, cells = stencil.operands[0].type, stencil.dims[self.dim_index].targets
        picks = [cell * self.step + n for cell in range(lanes) for n in self.offsets]

        def tile(at: list[Value]) -> None:
            first = [*at[:-1], minimum(at[-1] * lanes, cells - lanes)]
            x, y = (frame.locate(stencil, operand.name, first) for operand in stencil.operands)
            for start in range(0, len(picks), lanes):
                (y + start * type.size).store(load_picks(x, type, picks[start : start + lanes]))

        loop_nest(frame.builder, ranges, tile)
