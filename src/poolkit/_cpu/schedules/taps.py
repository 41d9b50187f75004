"""The schedule for long windows along the innermost axis: lanes are taps of one window.

Each lane reduces every `lanes`-th tap, and a horizontal reduction joins the lanes at the end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import CpuKernel, loop_nest
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value
from poolkit._problem.axis import Size
from poolkit._problem.layout import SHORT_STEPS
from poolkit._stencil.parameters import Static
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import long_run_declines, power_of_two_up_to, tiles, unrolls
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import Cooperative

from .pixel_taps import PixelTaps
from .shifted import ShiftedOperands
from .shuffles import load_picks


class _SteppedOperands(ShiftedOperands):
    """An accessor for a source whose taps lie `step` elements apart."""

    step: int

    def load(self, name: str, at: Sequence[Index]) -> Value:
        operand = self.stencil.operand(name)
        if self.step == 1 or not operand.is_source:
            return super().load(name, at)
        picks = list(range(0, self.lanes * self.step, self.step))
        return load_picks(self.locate(name, at, 1), operand.type, picks)


@dataclass(frozen=True)
class AlongTaps(CpuKernel):
    """A kernel whose tile is the same window of several `planes`, reduced in the same loops."""

    lanes: int
    planes: int
    prefetch_distance: Size
    step: int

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
        vectors = _SteppedOperands(frame, stencil, self.lanes, self.prefetch_distance)
        vectors.step = self.step

        def window(at: list[Value]) -> None:
            outer = zip(self._splits, stencil.dims, at[:-1], strict=False)
            walks = [split.start(frame, dim, index) for split, dim, index in outer]
            walks.append(Cooperative(frame.builder, stencil.dims[-1], at[-1], self.lanes, unroll=1))
            for target, state in Tile(vectors, walks).states():
                results = rule.finish(merge_lanes(rule, state), Site(operands, target))
                operands.store(target, results)

        loop_nest(frame.builder, ranges, window)


def _as_if_dense(stencil: Stencil) -> tuple[Stencil, int]:
    """The stencil without any short step between its only source's taps, and that step."""
    *outer, dim = stencil.dims
    size = stencil.operands[0].size
    if stencil.sources != [stencil.operands[0]] or dim.strides[0] / size not in SHORT_STEPS:
        return stencil, 1
    dense = replace(dim, strides=(size, *dim.strides[1:]))
    return replace(stencil, dims=(*outer, dense)), dim.strides[0] // size


def taps(stencil: Stencil, isa: Target) -> CpuKernel | str:
    stencil = replace(stencil, rule=stencil.rule.narrowed(stencil.volume))
    pixels = PixelTaps.of(stencil, isa)
    dim = stencil.dims[-2 if pixels else -1]
    suits_rows = dim.access and unrolls(dim) and dim.access.step <= 8
    dense, step = _as_if_dense(stencil)
    if not pixels and (reason := long_run_declines(dense, 4, 3 if suits_rows else math.inf)):
        return reason
    if suits_rows and dim.targets >= 4:
        return "there are enough short windows to fill the lanes"
    if pixels:
        return pixels
    lanes, real = costs.native_lanes(stencil, isa), min(dim.length, dim.sources)
    # Four accumulators hide the latency of a long chain of dependent operations.
    if streams := real >= 32 * lanes:
        lanes, planes = 4 * lanes, 1
    else:
        lanes = min(lanes, power_of_two_up_to(real))
        planes = min(costs.vectors_per_loop(stencil, isa, lanes, stencil.dims[0].targets), 4)
    ahead = costs.planes_ahead(stencil, stencil.operands[0], planes)
    if streams and len(stencil.windowed) == 1 and stencil.traffic < costs.CACHED_STREAM:
        ahead = Static(0)
    return AlongTaps(stencil, lanes, planes, ahead, step)
