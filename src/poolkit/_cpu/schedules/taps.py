"""The schedule for long windows along the innermost axis: lanes are taps of one window.

Each lane reduces every `lanes`-th tap, and a horizontal reduction joins the lanes at the end.
"""

import math
from dataclasses import dataclass, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value
from poolkit._problem.axis import Size
from poolkit._stencil.sites import Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import long_run_declines, power_of_two_up_to, tiles, unrolls
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import Cooperative

from .pixel_taps import PixelTaps
from .shifted import ShiftedOperands


@dataclass(frozen=True)
class AlongTaps(CpuKernel):
    """A kernel whose tile is the same window of several `planes`, reduced in the same loops."""

    lanes: int
    planes: int
    prefetch_distance: Size

    @property
    def _splits(self) -> list[Split]:
        return [Split(count=self.planes), *(Split() for _ in self.stencil.dims[1:])]

    @property
    def grid(self) -> list[Number]:
        return tiles(self.stencil, self._splits)

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        return self._summarise([split.count for split in self._splits], self.lanes)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, stencil, rule = operands.frame, self.stencil, self.stencil.rule
        vectors = ShiftedOperands(frame, stencil, self.lanes, self.prefetch_distance)

        def window(at: list[Value]) -> None:
            outer = zip(self._splits, stencil.dims, at[:-1], strict=False)
            walks = [split.start(frame, dim, index) for split, dim, index in outer]
            walks.append(Cooperative(frame.builder, stencil.dims[-1], at[-1], self.lanes, unroll=1))
            for target, state in Tile(vectors, walks).states():
                results = rule.finish(merge_lanes(rule, state), Site(operands, target))
                operands.store(target, results)

        loop_nest(frame.builder, ranges, window)


def taps(stencil: Stencil, isa: Target) -> CpuKernel | str:
    stencil = replace(stencil, rule=stencil.rule.narrowed(stencil.volume))
    pixels = PixelTaps.of(stencil, isa)
    dim = stencil.dims[-2 if pixels else -1]
    suits_rows = dim.access and unrolls(dim) and dim.access.step <= 8
    if not pixels and (reason := long_run_declines(stencil, 4, 3 if suits_rows else math.inf)):
        return reason
    if suits_rows and dim.targets >= 4:
        return "there are enough short windows to fill the lanes"
    if pixels:
        return pixels
    lanes = costs.native_lanes(stencil, isa)
    # Four accumulators hide the latency of a long chain of dependent operations.
    if dim.length >= 32 * lanes:
        lanes, planes = 4 * lanes, 1
    else:
        lanes = min(lanes, power_of_two_up_to(min(dim.length, dim.sources)))
        planes = min(costs.vectors_per_loop(stencil, isa, lanes, stencil.dims[0].targets), 4)
    ahead = costs.planes_ahead(stencil, stencil.operands[0], planes)
    return AlongTaps(stencil, lanes, planes, ahead)
