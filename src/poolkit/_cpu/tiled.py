"""Schedules that move whole vectors along the innermost dimension, and the general one."""

import math
from dataclasses import dataclass

from poolkit._codegen.cuts import Cut
from poolkit._codegen.frame import Frame
from poolkit._codegen.sites import Memory, Site
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.target import Target
from poolkit._codegen.tile import Tile, merge_lanes
from poolkit._codegen.tiling import (
    long_run_declines,
    power_of_two_up_to,
    shares_loop,
    tally,
    tiles,
    unrolls,
)
from poolkit._codegen.values import Number, Value
from poolkit._codegen.walks import Shared

from . import costs
from .kernel import CpuKernel, nest
from .shifted import ShiftedMemory

# In bytes. On Zen 3, anything from 1 to 4 KiB saved a quarter on layers of 192 channels.
_AHEAD = 2048


@dataclass(frozen=True)
class Tiled(CpuKernel):
    cuts: tuple[Cut, ...]
    ahead: int = 0

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self.cuts)

    @property
    def effort(self) -> int:
        counted = tally(self.stencil, self.cuts)
        return max(self.stencil.traffic, 8 * (counted.reads + counted.steps) * math.prod(self.grid))

    def prepare(self, frame: Frame) -> Memory:
        return ShiftedMemory(frame, self.stencil, self.cuts[-1].lanes, self.ahead)

    def emit(self, memory: Memory, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        def tile(at: list[Value]) -> None:
            steps = zip(self.cuts, self.stencil.dims, at, strict=True)
            Tile(memory, [cut.start(memory.frame, dim, number) for cut, dim, number in steps]).run()

        nest(memory.frame.builder, ranges, tile)


@dataclass(frozen=True)
class AlongTaps(CpuKernel):
    """So many `planes` share a window's loops."""

    lanes: int
    planes: int

    @property
    def _cuts(self) -> list[Cut]:
        return [Cut(count=self.planes), *[Cut()] * (len(self.stencil.dims) - 1)]

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self._cuts)

    def emit(self, memory: Memory, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, stencil, rule = memory.frame, self.stencil, self.stencil.rule

        def window(at: list[Value]) -> None:
            steps = zip(self._cuts, stencil.dims, at[:-1], strict=False)
            walks = [cut.start(frame, dim, number) for cut, dim, number in steps]
            walks.append(Shared(frame.builder, stencil.dims[-1], at[-1], self.lanes, unroll=1))
            for target, state in Tile(Memory(frame, stencil, self.lanes), walks).states():
                memory.store(target, rule.finish(merge_lanes(rule, state), Site(memory, target)))

        nest(frame.builder, ranges, window)


def taps(stencil: Stencil, target: Target) -> CpuKernel | str:
    """Lanes share one long window."""
    if reason := long_run_declines(stencil, 4):
        return reason
    dim = stencil.dims[-1]
    if dim.reach and unrolls(dim) and dim.reach.step <= 8 and dim.targets >= 4:
        return "there are enough short windows to fill the lanes"
    lanes = costs.native_lanes(stencil, target)
    # Several registers at once hide the latency of a long chain of steps.
    if dim.length >= 32 * lanes:
        return AlongTaps(stencil, 4 * lanes, planes=1)
    lanes = min(lanes, power_of_two_up_to(min(dim.length, dim.sources)))
    return AlongTaps(
        stencil, lanes, min(costs.copies(stencil, target, lanes, stencil.dims[0].targets), 4)
    )


def channels(stencil: Stencil, target: Target) -> CpuKernel | str:
    """Lanes lie along an unpooled innermost dimension."""
    inner = stencil.dims[-1]
    if inner.reach:
        return "the innermost axis is pooled"
    if gap := stencil.gap(stencil.operands, repeats=True):
        return gap
    lanes = min(costs.native_lanes(stencil, target), power_of_two_up_to(inner.targets))
    loops = any(dim.reach and not unrolls(dim) for dim in stencil.dims)
    count = costs.copies(stencil, target, lanes, inner.targets // lanes) if loops else 1
    given = {len(stencil.dims) - 1: Cut(count=count, lanes=lanes)}
    # With more overlap a pass waits on arithmetic, and prefetches only add to that.
    waits_on_memory = stencil.overlap <= 4
    ahead = _AHEAD // stencil.operands[0].size * waits_on_memory
    return Tiled(stencil, costs.cheapest(stencil, target, lanes, given), ahead)


def covers(stencil: Stencil, target: Target) -> CpuKernel | str:
    """Lanes are neighbouring inputs, and each window over any of them is broadcast."""
    inner = stencil.dims[-1]
    if not shares_loop(inner):
        return "it is no backward pass along the innermost axis"
    if gap := stencil.gap(stencil.at_target):
        return gap
    lanes = min(costs.native_lanes(stencil, target), power_of_two_up_to(inner.targets))
    cuts = [Cut()] * (len(stencil.dims) - 1) + [Cut(lanes=lanes)]
    if not inner.is_whole:
        cuts[0] = Cut(count=costs.copies(stencil, target, lanes, stencil.dims[0].targets))
    return Tiled(stencil, tuple(cuts))


def general(stencil: Stencil, target: Target) -> CpuKernel:
    """One target at a time, with any strides."""
    return Tiled(stencil, (Cut(),) * len(stencil.dims))
