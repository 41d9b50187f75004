"""The schedule of every whole-window rule: a thread takes a tile, and loads single elements."""

from dataclasses import dataclass

from poolkit._gpu.kernel import Chip, GpuKernel, describe_tile, dynamic_grid
from poolkit._ir.values import Value
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.selection import MOST_WIRES, Selection

from .per_thread import PerThreadKernel

_LONGEST_TILE = 4


@dataclass(frozen=True)
class SelectionKernel(PerThreadKernel):
    selection: Selection

    @property
    def takes_any_window(self) -> bool:
        return self.selection.loops

    @property
    def tiling(self) -> str:
        return f"{describe_tile(self.selection.outputs)}, {self.selection.method}"

    def emit_thread(self, frame: Frame, at: list[Value], thread_id: Value) -> None:
        self.selection.emit(Operands(frame, self.stencil), at)


def selection(stencil: Stencil, chip: Chip) -> GpuKernel:
    # A 64-bit element takes two registers, and a network that spills is slow to assemble.
    most_wires = MOST_WIRES // 5 if stencil.sources[0].size == 8 else MOST_WIRES
    tile = Selection.of(stencil, stencil.windowed[-2:], _LONGEST_TILE, most_wires)
    return SelectionKernel(stencil, dynamic_grid(tile.grid(stencil)), tile)
