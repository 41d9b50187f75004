"""The kernel in which a block stages a box of tiles in shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._gpu.builder import PtxBuilder
from poolkit._gpu.kernel import GpuKernel, describe_splits
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, all_of, unravel
from poolkit._problem.axis import Size
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import span, tiles
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile

from .shared_layout import SharedCopy, SharedLayout


class _SharedOperands(Operands):
    def __init__(self, frame: Frame, stencil: Stencil, stagings: dict[str, SharedCopy]) -> None:
        super().__init__(frame, stencil)
        self._stagings = stagings

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        if name not in self._stagings:
            return super().locate(name, at, lanes)
        return self._stagings[name].locate([point.position for point in at])


@dataclass(frozen=True)
class SharedKernel(GpuKernel):
    """Each dimension has `boxes` of `box` tiles, a block to each, or is `whole` in one."""

    splits: tuple[Split, ...]
    box: Sizes = ()
    boxes: Sizes = ()
    whole: tuple[bool, ...] = ()
    stages: tuple[SharedLayout, ...] = ()
    team: Size = 0
    room: Size = 0

    stages_results = False
    """Whether results go through shared memory even where threads would write whole sectors."""

    @property
    def threads(self) -> Number:
        return self.team

    @property
    def shared_bytes(self) -> int:
        return int(self.room)

    @property
    def blocks(self) -> Number:
        return math.prod(self.boxes)

    @property
    def tiling(self) -> str:
        pairs = zip(self.splits, self.stencil.dims, self.box, strict=True)
        outputs = [min(count * split.width(dim), dim.targets) for split, dim, count in pairs]
        tile = describe_splits(self.stencil, self.splits)
        return f"{tile}, block tile {' x '.join(map(str, outputs))}"

    def _corner(self, operand: Operand, first: list[Number]) -> list[Number]:
        corner = []
        for dim, split, tile, whole in zip(
            self.stencil.dims, self.splits, first, self.whole, strict=True
        ):
            start, _, step = (0, 0, 0) if whole else span(dim, split, operand)
            corner.append(tile * step + start)
        return corner

    def work(self, memory: Operands, at: list[Value]) -> None:
        """One thread's tile."""
        # A part of a dimension is staged with room for all that its tiles reach.
        clamps = [whole and n != unclamped(self.stencil) for n, whole in enumerate(self.whole)]
        steps = zip(self.splits, self.stencil.dims, at, clamps, strict=True)
        walks = [split.start(memory.frame, dim, tile, clamp) for split, dim, tile, clamp in steps]
        Tile(memory, walks).run()

    def emit(self, block: PtxBuilder, frame: Frame) -> None:
        stencil, grid = self.stencil, tiles(self.stencil, self.splits)
        boxes = unravel(block.number(self.blocks), self.boxes)
        first = [number * box for number, box in zip(boxes, self.box, strict=True)]
        operands = {operand.name: operand for operand in stencil.operands}
        stagings = {
            stage.name: SharedCopy(
                stage, block, frame, stencil, self._corner(operands[stage.name], first)
            )
            for stage in self.stages
        }

        def compute(number: Value) -> None:
            at = [a + b for a, b in zip(first, unravel(number, self.box), strict=True)]
            real = [w or a < count for a, count, w in zip(at, grid, self.whole, strict=True)]
            with block.when(all_of(real)):
                at = [tile.assume(0, count - 1) for tile, count in zip(at, grid, strict=True)]
                self.work(_SharedOperands(frame, stencil, stagings), at)

        def move(sources: bool) -> None:
            chosen = [s for name, s in stagings.items() if operands[name].is_source == sources]

            def share(thread: Value) -> None:
                for staging in chosen:
                    staging.move(thread, self.team)

            if chosen:
                block.phase(self.team, share)

        move(sources=True)
        block.phase(self.team, lambda t: block.loop(t, math.prod(self.box), compute, self.team))
        move(sources=False)


def unclamped(stencil: Stencil) -> int:
    """The innermost pooled dimension. Reading past its ends keeps a tile's offsets constant."""
    return stencil.windowed[-1]
