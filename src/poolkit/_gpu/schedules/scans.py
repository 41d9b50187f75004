"""The schedule for very long overlapping windows: van Herk/Gil-Werman scans.

Each thread scans one block of outputs along the pooled axis, and keeps its partial results in the
kernel's workspace.
"""

import math
from dataclasses import dataclass

from poolkit._gpu.builder import CHUNK
from poolkit._gpu.kernel import Chip, GpuKernel, describe_segments, dynamic_grid
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import I64, Number, Value
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import WORKSPACE, BufferRef, Stencil
from poolkit._tiles.counts import MAX_UNROLLED
from poolkit._tiles.scan import Scan

from .per_thread import PerThreadKernel

# Below this overlap, a sliding tile's repeated loads cost less than a scan's workspace. Dilated
# windows cannot slide, so they are scanned as soon as they are too long to unroll.
MIN_OVERLAP = 256
# A scanning thread waits for each of its loads. Whatever the window, tiles are therefore done
# sooner below so many targets for each byte of `small_traffic`, without dilation and with it.
_FILLING = 1 / 4, 1 / 32


@dataclass(frozen=True)
class ScanKernel(PerThreadKernel):
    scan: Scan

    @property
    def workspace(self) -> int:
        states = math.prod(self.grid) * self.scan.held(self.stencil)
        return int(states * self.stencil.rule.state_bytes)

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def tiling(self) -> str:
        return describe_segments(self.stencil, self.scan.dim_index, self.scan.held(self.stencil))

    def emit_thread(self, frame: Frame, at: list[Value], thread_id: Value) -> None:
        all_threads = frame.builder.index(math.prod(self.grid)).to(I64)
        sizes = [type.size for type in self.stencil.rule.state]

        def locate_state(output: Number, line: int, field: int) -> Pointer:
            # Each field has a plane, in which neighbouring threads' states are adjacent.
            # Wider fields come first, which keeps every plane aligned.
            before = sum(size for size in sizes if size > sizes[field])
            before += sizes[field] * sizes[:field].count(sizes[field])
            plane = frame.pointer(BufferRef(WORKSPACE), min(sizes[field], CHUNK))
            plane = plane.step(all_threads * self.scan.held(self.stencil), before)
            return plane.step(all_threads * output + thread_id, sizes[field])

        line = [Index(position, position) for position in at]
        self.scan.emit(Operands(frame, self.stencil), [line], at[self.scan.dim_index], locate_state)


def scans(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    dilated = any(dim.access.axis.dilation > 1 for dim in stencil.dims if dim.access)
    scan = Scan.of(stencil, MAX_UNROLLED + 1 if dilated else MIN_OVERLAP)
    if isinstance(scan, str):
        return scan
    if stencil.targets < chip.small_traffic * _FILLING[dilated]:
        return "so few threads would scan that a tile's repeated loads take less time"
    return ScanKernel(
        stencil, dynamic_grid(stencil.grid({scan.dim_index: scan.blocks(stencil)})), scan
    )
