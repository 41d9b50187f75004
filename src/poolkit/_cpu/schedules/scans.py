"""The schedule for long overlapping windows along any axis: van Herk/Gil-Werman scans."""

from dataclasses import dataclass, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import MAX_UNROLLED, power_of_two_up_to, unrolls
from poolkit._tiles.scan import Scan
from poolkit._tiles.splits import Split

from .pixel_taps import PixelTaps
from .row_scans import RowScans, scans_rows
from .shifted import ShiftedOperands

_MIN_OVERLAP = 10
# Scans read each element twice, so they gain early on windows that would be loops.
_MIN_LOOPED_OVERLAP = 4
_MOST_PIXEL_OVERLAP = 9
# Longer windows gain little from a tile that takes a whole line, which is a kernel for each.
_LONGEST_IN_A_TILE = 16
_MOST_ROW_LANES = 16
_MIN_TAP_LANES = 4


@dataclass(frozen=True)
class Scans(CpuKernel):
    """A kernel that scans a strip of neighbouring lines at a time.

    `strip` splits the innermost dimension, unless that is the one scanned.
    """

    scan: Scan
    strip: Split

    @property
    def _has_strips(self) -> bool:
        return not self.stencil.dims[-1].access

    @property
    def grid(self) -> list[Number]:
        stencil, last = self.stencil, len(self.stencil.dims) - 1
        strips = self.strip.tiles(stencil.dims[last])
        return stencil.grid({last: strips, self.scan.dim_index: self.scan.blocks(stencil)})

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[-1] = self.strip.width(self.stencil.dims[-1])
        tile[self.scan.dim_index] = self.scan.held(self.stencil)
        return self._summarise(tile, self._lanes)

    @property
    def _lanes(self) -> int:
        return self.strip.lanes * self.scan.tap_lanes

    @property
    def _field_bytes(self) -> list[int]:
        return [type.size * self._lanes for type in self.stencil.rule.state]

    @property
    def thread_bytes(self) -> Number:
        size = self.scan.held(self.stencil) * (self.strip.count * sum(self._field_bytes))
        return ceil_div(size, LINE) * LINE

    @property
    def cost(self) -> int:
        return max(2 * self.stencil.traffic, 64 * self.stencil.targets // self.strip.lanes)

    def prepare(self, frame: Frame) -> Operands:
        if self.scan.tap_lanes > 1:
            return Operands(frame, self.stencil, self._lanes)
        next_strip = self.strip.width(self.stencil.dims[-1]) if self._has_strips else 0
        return ShiftedOperands(frame, self.stencil, self._lanes, next_strip)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        workspace, sizes = self.thread_workspace(operands.frame, thread), self._field_bytes

        def saved(output: Number, line: int, field: int) -> Pointer:
            state = workspace.step(output * self.strip.count + line, sum(sizes))
            return state + sum(sizes[:field])

        def block(at: list[Value]) -> None:
            lines = [[Index(n, n) for n in at]]
            if self._has_strips:
                strip = self.strip.start(operands.frame, self.stencil.dims[-1], at[-1])
                lines = [[*lines[0][:-1], vector] for vector in strip.targets]
            self.scan.emit(operands, lines, at[self.scan.dim_index], saved)

        loop_nest(operands.frame.builder, ranges, block)


def _tap_lanes(stencil: Stencil, isa: Target) -> int:
    """The lanes of vectors along the innermost axis, if its stride is long enough to hold them."""
    inner = stencil.dims[-1]
    axis = inner.regular
    if not axis or axis.dilation > 1 or stencil.has_border:
        return 1
    if stencil.why_not_contiguous(stencil.sources):
        return 1
    lanes, run = costs.native_lanes(stencil, isa), min(axis.stride, inner.sources)
    # Two accumulators hide the latency of a chain of dependent operations.
    lanes = 2 * lanes if run >= 8 * lanes else min(lanes, power_of_two_up_to(run))
    return lanes if lanes >= _MIN_TAP_LANES else 1


def scans(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if scans_rows(stencil):
        return RowScans(stencil, min(costs.native_lanes(stencil, isa), _MOST_ROW_LANES))
    inner = stencil.dims[-1]
    loops = not any(unrolls(stencil.dims[dim]) for dim in stencil.windowed)
    vectors = (
        not inner.access
        and inner.targets > (1 if loops else 4)
        and not stencil.why_not_contiguous(stencil.operands, repeats=True)
    )
    tap_lanes = _tap_lanes(stencil, isa)
    if loops and (vectors or tap_lanes > 1):
        overlap = _MIN_LOOPED_OVERLAP
    else:  # without vectors, only a window that no other schedule unrolls is worth it
        overlap = _MIN_OVERLAP if vectors else MAX_UNROLLED
    scan = Scan.of(stencil, overlap)
    if isinstance(scan, str):
        return scan
    if loops and stencil.overlap <= _MOST_PIXEL_OVERLAP and PixelTaps.of(stencil, isa):
        return "few channels would leave most lanes empty"
    if vectors and costs.is_short_line(stencil) and stencil.volume <= _LONGEST_IN_A_TILE:
        return "one tile takes a whole line"
    if not vectors:
        return Scans(stencil, replace(scan, tap_lanes=tap_lanes), Split())
    lanes = min(costs.native_lanes(stencil, isa), power_of_two_up_to(inner.targets))
    count = costs.vectors_per_loop(stencil, isa, lanes, ceil_div(inner.targets, lanes))
    return Scans(stencil, scan, Split(count=count, lanes=lanes))
