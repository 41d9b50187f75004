"""The kernel in which a block stages a box of tiles in shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.memory import Pointer
from poolkit._codegen.parameters import Sizes
from poolkit._codegen.rules.base import Operand
from poolkit._codegen.sites import Memory, Point
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.tile import Tile
from poolkit._codegen.tiling import span, tiles
from poolkit._codegen.values import Number, Value, all_of, unravel
from poolkit._problem.axis import Size

from .block import Block
from .kernel import GpuKernel
from .stage import Stage, Staging


class _SharedMemory(Memory):
    def __init__(self, frame: Frame, stencil: Stencil, stagings: dict[str, Staging]) -> None:
        super().__init__(frame, stencil)
        self._stagings = stagings

    def locate(self, name: str, at: Sequence[Point], lanes: int) -> Pointer:
        if name not in self._stagings:
            return super().locate(name, at, lanes)
        return self._stagings[name].locate([point.position for point in at])


@dataclass(frozen=True)
class Staged(GpuKernel):
    """Each dimension has `boxes` of `box` tiles, a block to each, or is `whole` in one."""

    cuts: tuple[Cut, ...]
    box: Sizes = ()
    boxes: Sizes = ()
    whole: tuple[bool, ...] = ()
    stages: tuple[Stage, ...] = ()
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

    def _corner(self, operand: Operand, first: list[Number]) -> list[Number]:
        corner = []
        for dim, cut, tile, whole in zip(
            self.stencil.dims, self.cuts, first, self.whole, strict=True
        ):
            start, _, step = (0, 0, 0) if whole else span(dim, cut, operand)
            corner.append(tile * step + start)
        return corner

    def work(self, memory: Memory, at: list[Value]) -> None:
        """One thread's tile."""
        # A part of a dimension is staged with room for all that its tiles reach.
        clamps = [whole and n != unclamped(self.stencil) for n, whole in enumerate(self.whole)]
        steps = zip(self.cuts, self.stencil.dims, at, clamps, strict=True)
        walks = [cut.start(memory.frame, dim, tile, clamp) for cut, dim, tile, clamp in steps]
        Tile(memory, walks).run()

    def emit(self, block: Block, frame: Frame) -> None:
        stencil, grid = self.stencil, tiles(self.stencil, self.cuts)
        boxes = unravel(block.number(self.blocks), self.boxes)
        first = [number * box for number, box in zip(boxes, self.box, strict=True)]
        operands = {operand.name: operand for operand in stencil.operands}
        stagings = {
            stage.name: Staging(
                stage, block, frame, stencil, self._corner(operands[stage.name], first)
            )
            for stage in self.stages
        }

        def compute(number: Value) -> None:
            at = [a + b for a, b in zip(first, unravel(number, self.box), strict=True)]
            real = [w or a < count for a, count, w in zip(at, grid, self.whole, strict=True)]
            with block.when(all_of(real)):
                at = [tile.within(0, count - 1) for tile, count in zip(at, grid, strict=True)]
                self.work(_SharedMemory(frame, stencil, stagings), at)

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
    return stencil.reaching[-1]
