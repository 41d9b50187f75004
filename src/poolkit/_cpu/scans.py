"""The schedule for long overlapping windows along an outer axis: block scans down a strip."""

from dataclasses import dataclass

from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.memory import Pointer
from poolkit._codegen.scan import Scan
from poolkit._codegen.sites import Memory, Point
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.target import Target
from poolkit._codegen.tiling import MAX_UNROLLED, power_of_two_up_to
from poolkit._codegen.values import Number, Value, ceil_div

from . import costs
from .kernel import LINE, CpuKernel, nest
from .shifted import ShiftedMemory

_MIN_OVERLAP = 10


@dataclass(frozen=True)
class Scans(CpuKernel):
    """`strip` cuts the innermost dimension, unless that is the one scanned."""

    scan: Scan
    strip: Cut

    @property
    def _across(self) -> bool:
        return not self.stencil.dims[-1].reach

    @property
    def grid(self) -> list[Number]:
        stencil, last = self.stencil, len(self.stencil.dims) - 1
        strips = self.strip.tiles(stencil.dims[last])
        return stencil.grid({last: strips, self.scan.number: self.scan.blocks(stencil)})

    @property
    def _sizes(self) -> list[int]:
        return [type.size * self.strip.lanes for type in self.stencil.rule.state]

    @property
    def thread_bytes(self) -> Number:
        size = self.scan.held(self.stencil) * (self.strip.count * sum(self._sizes))
        return ceil_div(size, LINE) * LINE

    @property
    def effort(self) -> int:
        return max(2 * self.stencil.traffic, 64 * self.stencil.targets // self.strip.lanes)

    def prepare(self, frame: Frame) -> Memory:
        return ShiftedMemory(
            frame,
            self.stencil,
            self.strip.lanes,
            self.strip.width(self.stencil.dims[-1]) * self._across,
        )

    def emit(self, memory: Memory, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        workspace, sizes = self.own_workspace(memory.frame, thread), self._sizes

        def spare(output: Number, line: int, field: int) -> Pointer:
            state = workspace.step(output * self.strip.count + line, sum(sizes))
            return state + sum(sizes[:field])

        def block(at: list[Value]) -> None:
            lines = [[Point(n, n) for n in at]]
            if self._across:
                strip = self.strip.start(memory.frame, self.stencil.dims[-1], at[-1])
                lines = [[*lines[0][:-1], vector] for vector in strip.targets]
            self.scan.emit(memory, lines, at[self.scan.number], spare)

        nest(memory.frame.builder, ranges, block)


def scans(stencil: Stencil, target: Target) -> CpuKernel | str:
    inner = stencil.dims[-1]
    vectors = not inner.reach and inner.targets > 4 and not stencil.gap(stencil.operands)
    # Without vectors, only a window that no other schedule unrolls is worth it.
    scan = Scan.of(stencil, _MIN_OVERLAP if vectors else MAX_UNROLLED)
    if isinstance(scan, str):
        return scan
    if vectors and costs.is_short_line(stencil):
        return "one tile takes a whole line"
    if not vectors:
        return Scans(stencil, scan, Cut())
    lanes = min(costs.native_lanes(stencil, target), power_of_two_up_to(inner.targets))
    count = costs.copies(stencil, target, lanes, ceil_div(inner.targets, lanes))
    return Scans(stencil, scan, Cut(count=count, lanes=lanes))
