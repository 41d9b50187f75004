"""The schedule for long contiguous windows that barely overlap: a team of threads shares each."""

import math
from dataclasses import dataclass, replace

from poolkit._gpu.builder import CHUNK, MAX_THREADS, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel, aligned_lanes, describe_tile
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, ceil_div, minimum, unravel
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import long_run_declines, power_of_two_up_to
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import Cooperative

_UNROLL = 4
_RADIX = 16


@dataclass(frozen=True)
class BlockReduce(GpuKernel):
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

    @property
    def tiling(self) -> str:
        tile = describe_tile([1] * len(self.stencil.dims), self.lanes)
        return f"{tile}, {self.team} threads a window"

    def _cells(self, block: PtxBuilder, team: Number, member: Number) -> list[Pointer]:
        """A member's state. An odd pitch between members avoids bank conflicts."""
        cell = member * (self._teams | 1) + team
        return [
            replace(block.shared + field * 2 * self.threads * 8, align=type.size).step(
                cell, type.size
            )
            for field, type in enumerate(self.stencil.rule.state)
        ]

    def emit(self, block: PtxBuilder, frame: Frame) -> None:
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
                Split().start(frame, dim, at) for dim, at in zip(stencil.dims, outer, strict=False)
            ]
            walks.append(
                Cooperative(
                    block, stencil.dims[-1], inner, self.lanes, _UNROLL, True, member, self.team
                )
            )
            ((_, state),) = Tile(Operands(frame, stencil, self.lanes), walks).states()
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
                        real, memory = first + team < stencil.targets, Operands(frame, stencil)
                        at = [Index(position, position, real) for position in target(team)]
                        memory.store(at, rule.finish(state, Site(memory, at)))

            block.phase(self.threads, run)

        block.phase(self.threads, fold)
        if self.team > _RADIX:
            merge(self.team, self.team // _RADIX)
        merge(self.team // _RADIX if self.team > _RADIX else self.team, 1)


def block_reduce(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if reason := long_run_declines(stencil, 16):
        return reason
    lanes, dim = aligned_lanes(stencil, stencil.sources), stencil.dims[-1]
    if lanes * stencil.operands[0].size < CHUNK and dim.length < 256:
        return "windows are short and not aligned"
    vectors = math.ceil(dim.length / lanes)
    team = min(stencil.volume / lanes / _UNROLL, vectors, MAX_THREADS)
    return BlockReduce(stencil, lanes, power_of_two_up_to(team))
