"""The schedule for very long overlapping windows: each thread scans one block of one line."""

import math
from dataclasses import dataclass

from poolkit._gpu.builder import CHUNK
from poolkit._gpu.kernel import Chip, GpuKernel, counted_grid, describe_segments
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import I64, Number, Value
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import WORKSPACE, BufferRef, Stencil
from poolkit._tiles.counts import MAX_UNROLLED
from poolkit._tiles.scan import Scan

from .direct import PerThread

# Below this, a tile that slides re-reads less than a scan's spare memory costs. Dilated ones do
# not slide.
MIN_OVERLAP = 256


@dataclass(frozen=True)
class Scans(PerThread):
    scan: Scan

    @property
    def workspace(self) -> int:
        states = math.prod(self.grid) * self.scan.held(self.stencil)
        return int(states * self.stencil.rule.state_bytes)

    @property
    def tiling(self) -> str:
        return describe_segments(self.stencil, self.scan.number, self.scan.held(self.stencil))

    def work(self, frame: Frame, at: list[Value], number: Value) -> None:
        total = frame.builder.index(math.prod(self.grid)).to(I64)
        sizes = [type.size for type in self.stencil.rule.state]

        def spare(output: Number, line: int, field: int) -> Pointer:
            # Wider fields first, for their alignment; neighbouring threads are neighbours here too.
            before = sum(
                size for n, size in enumerate(sizes) if (-size, n) < (-sizes[field], field)
            )
            plane = frame.pointer(BufferRef(WORKSPACE), min(sizes[field], CHUNK))
            plane = plane.step(total * self.scan.held(self.stencil), before)
            return plane.step(total * output + number, sizes[field])

        line = [Index(position, position) for position in at]
        self.scan.emit(Operands(frame, self.stencil), [line], at[self.scan.number], spare)


def scans(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    dilated = any(dim.access.axis.dilation > 1 for dim in stencil.dims if dim.access)
    scan = Scan.of(stencil, MAX_UNROLLED + 1 if dilated else MIN_OVERLAP)
    if isinstance(scan, str):
        return scan
    return Scans(stencil, counted_grid(stencil.grid({scan.number: scan.blocks(stencil)})), scan)
