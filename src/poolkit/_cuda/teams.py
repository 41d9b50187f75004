"""The schedule for long contiguous windows that barely overlap: a team of threads shares each."""

import math
from dataclasses import dataclass, replace

from poolkit._codegen.builder import State
from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.memory import Pointer
from poolkit._codegen.sites import Memory, Point, Site
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.tile import Tile, merge_lanes
from poolkit._codegen.tiling import long_run_declines, power_of_two_up_to
from poolkit._codegen.values import Number, Value, ceil_div, minimum, unravel
from poolkit._codegen.walks import Shared

from .block import CHUNK, MAX_THREADS, Block
from .kernel import Chip, GpuKernel, aligned_lanes

_UNROLL = 4
_RADIX = 16


@dataclass(frozen=True)
class Teams(GpuKernel):
    lanes: int
    team: int

    @property
    def threads(self) -> int:
        return MAX_THREADS

    @property
    def _teams(self) -> int:
        return self.threads // self.team

    @property
    def blocks(self) -> Number:
        return ceil_div(self.stencil.targets, self._teams)

    @property
    def shared_bytes(self) -> int:
        return 2 * self.threads * 8 * len(self.stencil.rule.state)

    def _cells(self, block: Block, team: Number, member: Number) -> list[Pointer]:
        """A member's state. An odd pitch between members avoids bank conflicts."""
        cell = member * (self._teams | 1) + team
        return [
            replace(block.shared + field * 2 * self.threads * 8, align=type.size).step(
                cell, type.size
            )
            for field, type in enumerate(self.stencil.rule.state)
        ]

    def emit(self, block: Block, frame: Frame) -> None:
        stencil, rule = self.stencil, self.stencil.rule
        first = block.number(self.blocks) * self._teams

        def target(team: Value) -> list[Value]:
            number = minimum(first + team, stencil.targets - 1)
            return unravel(number, [dim.targets for dim in stencil.dims])

        def keep(team: Value, member: Value, state: State) -> None:
            for cell, value in zip(self._cells(block, team, member), state, strict=True):
                cell.store(value)

        def fold(thread: Value) -> None:
            team, member = thread // self.team, thread % self.team
            *outer, inner = target(team)
            walks = [
                Cut().start(frame, dim, at) for dim, at in zip(stencil.dims, outer, strict=False)
            ]
            walks.append(
                Shared(block, stencil.dims[-1], inner, self.lanes, _UNROLL, True, member, self.team)
            )
            ((_, state),) = Tile(Memory(frame, stencil, self.lanes), walks).states()
            keep(team, member, merge_lanes(rule, state))

        def merge(members: int, left: int) -> None:
            def run(thread: Value) -> None:
                team, member, state = thread % self._teams, thread // self._teams, None
                with block.when(member < left):
                    for other in range(0, members, left):
                        cells = zip(
                            self._cells(block, team, member + other), rule.state, strict=True
                        )
                        part = tuple(cell.load(type) for cell, type in cells)
                        state = rule.merge(state, part) if state else part
                    assert state
                    if left > 1:
                        keep(team, member, state)
                    else:
                        real, memory = first + team < stencil.targets, Memory(frame, stencil)
                        at = [Point(position, position, real) for position in target(team)]
                        memory.store(at, rule.finish(state, Site(memory, at)))

            block.phase(self.threads, run)

        block.phase(self.threads, fold)
        if self.team > _RADIX:
            merge(self.team, self.team // _RADIX)
        merge(self.team // _RADIX if self.team > _RADIX else self.team, 1)


def teams(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if reason := long_run_declines(stencil, 16):
        return reason
    lanes, dim = aligned_lanes(stencil, stencil.sources), stencil.dims[-1]
    if lanes * stencil.operands[0].size < CHUNK and dim.length < 256:
        return "windows are short and not aligned"
    vectors = math.ceil(dim.length / lanes)
    team = min(stencil.volume / lanes / _UNROLL, vectors, MAX_THREADS)
    return Teams(stencil, lanes, power_of_two_up_to(team))
