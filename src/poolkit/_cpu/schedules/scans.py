"""The schedule for long overlapping windows along an outer axis: block scans down a strip."""

from dataclasses import dataclass

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import MAX_UNROLLED, power_of_two_up_to
from poolkit._tiles.scan import Scan
from poolkit._tiles.splits import Split

from .shifted import ShiftedOperands

_MIN_OVERLAP = 10


@dataclass(frozen=True)
class Scans(CpuKernel):
    """`strip` cuts the innermost dimension, unless that is the one scanned."""

    scan: Scan
    strip: Split

    @property
    def _across(self) -> bool:
        return not self.stencil.dims[-1].access

    @property
    def grid(self) -> list[Number]:
        stencil, last = self.stencil, len(self.stencil.dims) - 1
        strips = self.strip.tiles(stencil.dims[last])
        return stencil.grid({last: strips, self.scan.dim_index: self.scan.blocks(stencil)})

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[-1] = self.strip.width(self.stencil.dims[-1])
        tile[self.scan.dim_index] = self.scan.held(self.stencil)
        return self._summarise(tile, self.strip.lanes)

    @property
    def _sizes(self) -> list[int]:
        return [type.size * self.strip.lanes for type in self.stencil.rule.state]

    @property
    def thread_bytes(self) -> Number:
        size = self.scan.held(self.stencil) * (self.strip.count * sum(self._sizes))
        return ceil_div(size, LINE) * LINE

    @property
    def cost(self) -> int:
        return max(2 * self.stencil.traffic, 64 * self.stencil.targets // self.strip.lanes)

    def prepare(self, frame: Frame) -> Operands:
        return ShiftedOperands(
            frame,
            self.stencil,
            self.strip.lanes,
            self.strip.width(self.stencil.dims[-1]) * self._across,
        )

    def emit(self, memory: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        workspace, sizes = self.thread_workspace(memory.frame, thread), self._sizes

        def spare(output: Number, line: int, field: int) -> Pointer:
            state = workspace.step(output * self.strip.count + line, sum(sizes))
            return state + sum(sizes[:field])

        def block(at: list[Value]) -> None:
            lines = [[Index(n, n) for n in at]]
            if self._across:
                strip = self.strip.start(memory.frame, self.stencil.dims[-1], at[-1])
                lines = [[*lines[0][:-1], vector] for vector in strip.targets]
            self.scan.emit(memory, lines, at[self.scan.dim_index], spare)

        loop_nest(memory.frame.builder, ranges, block)


def scans(stencil: Stencil, target: Target) -> CpuKernel | str:
    inner = stencil.dims[-1]
    vectors = (
        not inner.access and inner.targets > 4 and not stencil.why_not_contiguous(stencil.operands)
    )
    # Without vectors, only a window that no other schedule unrolls is worth it.
    scan = Scan.of(stencil, _MIN_OVERLAP if vectors else MAX_UNROLLED)
    if isinstance(scan, str):
        return scan
    if vectors and costs.is_short_line(stencil):
        return "one tile takes a whole line"
    if not vectors:
        return Scans(stencil, scan, Split())
    lanes = min(costs.native_lanes(stencil, target), power_of_two_up_to(inner.targets))
    count = costs.vectors_per_loop(stencil, target, lanes, ceil_div(inner.targets, lanes))
    return Scans(stencil, scan, Split(count=count, lanes=lanes))
