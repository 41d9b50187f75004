"""Schedules that move whole vectors along the innermost dimension, and the general one."""

import math
from dataclasses import dataclass

from poolkit._cpu import costs
from poolkit._cpu.kernel import CpuKernel, nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import (
    count_ops,
    long_run_declines,
    power_of_two_up_to,
    shares_loop,
    tiles,
    unrolls,
)
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import Cooperative

from .shifted import ShiftedOperands

# In bytes. On Zen 3, anything from 1 to 4 KiB saved a quarter on layers of 192 channels.
_AHEAD = 2048


@dataclass(frozen=True)
class Tiled(CpuKernel):
    splits: tuple[Split, ...]
    ahead: int = 0

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self.splits)

    @property
    def effort(self) -> int:
        counted = count_ops(self.stencil, self.splits)
        return max(self.stencil.traffic, 8 * (counted.reads + counted.steps) * math.prod(self.grid))

    def prepare(self, frame: Frame) -> Operands:
        return ShiftedOperands(frame, self.stencil, self.splits[-1].lanes, self.ahead)

    def emit(self, memory: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        def tile(at: list[Value]) -> None:
            steps = zip(self.splits, self.stencil.dims, at, strict=True)
            Tile(
                memory, [split.start(memory.frame, dim, number) for split, dim, number in steps]
            ).run()

        nest(memory.frame.builder, ranges, tile)


@dataclass(frozen=True)
class AlongTaps(CpuKernel):
    """So many `planes` share a window's loops."""

    lanes: int
    planes: int

    @property
    def _splits(self) -> list[Split]:
        return [Split(count=self.planes), *[Split()] * (len(self.stencil.dims) - 1)]

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self._splits)

    def emit(self, memory: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, stencil, rule = memory.frame, self.stencil, self.stencil.rule

        def window(at: list[Value]) -> None:
            steps = zip(self._splits, stencil.dims, at[:-1], strict=False)
            walks = [split.start(frame, dim, number) for split, dim, number in steps]
            walks.append(Cooperative(frame.builder, stencil.dims[-1], at[-1], self.lanes, unroll=1))
            for target, state in Tile(Operands(frame, stencil, self.lanes), walks).states():
                memory.store(target, rule.finish(merge_lanes(rule, state), Site(memory, target)))

        nest(frame.builder, ranges, window)


def taps(stencil: Stencil, target: Target) -> CpuKernel | str:
    """Lanes share one long window."""
    if reason := long_run_declines(stencil, 4):
        return reason
    dim = stencil.dims[-1]
    if dim.access and unrolls(dim) and dim.access.step <= 8 and dim.targets >= 4:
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
    if inner.access:
        return "the innermost axis is pooled"
    if reason := stencil.why_not_contiguous(stencil.operands, repeats=True):
        return reason
    lanes = min(costs.native_lanes(stencil, target), power_of_two_up_to(inner.targets))
    loops = any(dim.access and not unrolls(dim) for dim in stencil.dims)
    count = costs.copies(stencil, target, lanes, inner.targets // lanes) if loops else 1
    given = {len(stencil.dims) - 1: Split(count=count, lanes=lanes)}
    # With more overlap a pass waits on arithmetic, and prefetches only add to that.
    waits_on_memory = stencil.overlap <= 4
    ahead = _AHEAD // stencil.operands[0].size * waits_on_memory
    return Tiled(stencil, costs.cheapest(stencil, target, lanes, given), ahead)


def inputs(stencil: Stencil, target: Target) -> CpuKernel | str:
    """Lanes are neighbouring inputs, and each window over any of them is broadcast."""
    inner = stencil.dims[-1]
    if not shares_loop(inner):
        return "it is no backward pass along the innermost axis"
    if reason := stencil.why_not_contiguous(stencil.at_target):
        return reason
    lanes = min(costs.native_lanes(stencil, target), power_of_two_up_to(inner.targets))
    splits = [Split()] * (len(stencil.dims) - 1) + [Split(lanes=lanes)]
    if not inner.is_whole:
        splits[0] = Split(count=costs.copies(stencil, target, lanes, stencil.dims[0].targets))
    return Tiled(stencil, tuple(splits))


def general(stencil: Stencil, target: Target) -> CpuKernel:
    """One target at a time, with any strides."""
    return Tiled(stencil, (Split(),) * len(stencil.dims))
