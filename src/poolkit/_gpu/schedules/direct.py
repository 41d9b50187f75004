"""Direct kernels, in which each thread loads and stores its own tile in global memory.

The schedules `channels` and `general` run them.
"""

import functools
import math
from dataclasses import dataclass

from poolkit._gpu import costs
from poolkit._gpu.builder import SECTOR, WARP
from poolkit._gpu.candidates import Splits, candidates
from poolkit._gpu.kernel import Chip, aligned_lanes, describe_splits, dynamic_grid
from poolkit._ir.values import Value, ceil_div
from poolkit._stencil.frame import Frame
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import OpCounts, loops_any_window, shares_loop, tiles
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile

from .per_thread import THREADS, PerThreadKernel

_ELEMENTS = 4


@dataclass(frozen=True)
class DirectKernel(PerThreadKernel):
    """A kernel with one thread for each tile of `splits`."""

    splits: tuple[Split, ...]

    @staticmethod
    def of(stencil: Stencil, splits: Splits) -> "DirectKernel":
        return DirectKernel(stencil, dynamic_grid(tiles(stencil, splits)), splits)

    @property
    def takes_any_window(self) -> bool:
        return loops_any_window(self.stencil, self.splits)

    @property
    def tiling(self) -> str:
        return describe_splits(self.stencil, self.splits)

    def emit_thread(self, frame: Frame, at: list[Value], thread_id: Value) -> None:
        dims = zip(self.splits, self.stencil.dims, at, strict=True)
        walks = [split.start(frame, dim, tile) for split, dim, tile in dims]
        operands, rule = Operands(frame, self.stencil, self.splits[-1].lanes), self.stencil.rule
        if rule.state:
            Tile(operands, walks).run()
            return
        # An elementwise rule may work in place, so its loads could not be moved past a store.
        targets = [index for index, _ in Tile(operands, walks).states()]
        for index, results in [(each, rule.finish((), Site(operands, each))) for each in targets]:
            operands.store(index, results)


def _halo(stencil: Stencil, splits: Splits) -> float:
    """The sources that neighbouring blocks both load, as a share of the traffic."""
    ratio, inner_tiles = 1.0, 1
    for dim, split in zip(stencil.dims[::-1], splits[::-1], strict=True):
        if dim.overlap > 1:
            halo = split.reads(dim) * dim.targets / (split.width(dim) * dim.sources) - 1
            tiles_in_block = min(max(THREADS / inner_tiles, 1), split.tiles(dim))
            ratio *= 1 + max(halo, 0) / tiles_in_block
        inner_tiles *= split.tiles(dim)
    return (ratio - 1) * costs.source_share(stencil)


def _unread(stencil: Stencil) -> float:
    """The sources that lie between windows, in whole sectors, as a share of the traffic."""
    read = 1.0
    for dim in stencil.dims:
        windows = dim.regular if dim.access and dim.access.forward else None
        if windows and abs(dim.strides[0]) >= 2 * SECTOR:
            read *= min(windows.window / windows.stride, windows.spacing / windows.dilation)
    return (1 - read) * costs.source_share(stencil)


def _wasted(stencil: Stencil, lanes: int, operand: Operand, access: costs.WarpAccess) -> float:
    """The bytes in an access's sectors that the warp does not use, for each byte that it does."""
    useful = WARP * lanes * operand.size
    row = stencil.shape(operand)[-1] * operand.size
    straddled = (SECTOR - math.gcd(row, SECTOR)) / min(row, useful) if row > SECTOR else 0
    return min(max(access.sectors * SECTOR / useful - 1, straddled), 3)


def cost_terms(stencil: Stencil, splits: Splits, counts: OpCounts) -> costs.CostTerms:
    lanes, share, grid = splits[-1].lanes, costs.source_share(stencil), tiles(stencil, splits)

    def access(operand: Operand) -> costs.WarpAccess:
        return costs.warp_access(stencil, splits, grid, operand, stencil.strides(operand.name))

    loads = [access(operand) for operand in stencil.sources]
    stores = [access(operand) for operand in stencil.at_target]
    return costs.CostTerms(
        costs.tile_terms(stencil, splits, counts),
        stencil.traffic,
        blocks=ceil_div(math.prod(grid), THREADS),
        threads=THREADS,
        block_tiles=THREADS,
        is_direct=True,
        load_steps=counts.reads * sum(load.lines for load in loads),
        store_steps=counts.targets * sum(store.sectors for store in stores),
        halo=_halo(stencil, splits),
        unread=_unread(stencil),
        wasted_loads=share * _wasted(stencil, lanes, stencil.sources[0], loads[0]),
        wasted_stores=(1 - share) * _wasted(stencil, lanes, stencil.at_target[0], stores[0]),
        narrow_loads=lanes * stencil.operands[0].size < 8,
    )


def most_lanes(stencil: Stencil) -> int:
    """The longest vector. It lies along an unpooled dimension, or a global window's inputs."""
    inner = stencil.dims[-1]
    if not inner.access:
        return aligned_lanes(stencil, stencil.operands, repeats=True)
    return aligned_lanes(stencil, stencil.at_target) if inner.is_whole and shares_loop(inner) else 1


def ranked(stencil: Stencil, chip: Chip, lanes: int) -> list[tuple[float, Splits]]:
    """The candidate tiles of up to so many lanes with their estimates, the lowest first."""
    size = stencil.operands[0].size
    widths = [width for width in (lanes, lanes // 2, lanes // 4) if width * size >= 4]
    options = [
        (costs.estimate(cost_terms(stencil, splits, counts), chip), splits)
        for width in widths or [lanes]
        for splits, counts in candidates(stencil, chip, width)
    ]
    return sorted(options, key=lambda option: option[0])


def _elementwise_tile(stencil: Stencil, chip: Chip, lanes: int) -> Splits:
    """One vector, or in a large pass without vectors a few elements, to keep loads in flight."""
    splits = [*[Split()] * (len(stencil.dims) - 1), Split(lanes=lanes)]
    if lanes == 1 and stencil.targets > chip.small_traffic // 32:
        long = [dim for dim, each in enumerate(stencil.dims) if each.targets >= 4 * _ELEMENTS]
        if long:  # along the innermost dimension, a warp's threads keep neighbouring elements
            spacing = WARP if long[0] == len(splits) - 1 else 1
            splits[long[0]] = Split(count=_ELEMENTS, spacing=spacing)
    return tuple(splits)


@functools.lru_cache(maxsize=4)
def cheapest(stencil: Stencil, chip: Chip, lanes: int) -> tuple[float, Splits]:
    """The lowest estimate and its tile."""
    if not stencil.rule.state:
        return 1.0, _elementwise_tile(stencil, chip, lanes)
    return ranked(stencil, chip, lanes)[0]
