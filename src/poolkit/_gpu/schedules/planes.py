"""The schedule for unpooling in one pass: a block takes a range of places in a few planes.

It goes through all the sources of those planes, and each that names a place in the range claims it
in shared memory, with an atomic max of its number. Each place then fetches its owner's value.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from poolkit._gpu.builder import CHUNK, MAX_THREADS, WORD, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel, dynamic_grid, static_ones
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import U32, Number, Value, ceil_div, maximum, minimum, select, unravel
from poolkit._problem.axis import Size
from poolkit._rules.unpool import Place, plane_dims
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import power_of_two_up_to

from .long_windows import clear

Loaded = TypeVar("Loaded")

# The owners in one block's shared memory. Four of the largest blocks fit on an SM.
_USUAL_OWNERS, _MOST_OWNERS = 4096, 14336
# With channels last, a block takes at least so many, or its accesses would not coalesce.
_LEAST_CHANNELS = 8
# Blocks that share a plane all read its indices. Beyond so many for each place, that is too dear.
_INDICES_A_PLACE = 2
# The loads that a thread has in flight, if its block takes whole planes and if not.
_BATCH, _LONG_BATCH = 4, 8


@dataclass(frozen=True)
class PlanesKernel(GpuKernel):
    """A kernel whose `grid` counts along the unpooled dimensions, and then the ranges of places.

    The stencil has those dimensions first. A block takes so many `planes` along the last of them,
    and so many `places` of each.
    """

    grid: Sizes
    planes: Size
    places: Size
    channels_last: bool
    batch: int

    @property
    def threads(self) -> int:
        return MAX_THREADS

    @property
    def blocks(self) -> Number:
        return math.prod(self.grid)

    @property
    def _owner_bytes(self) -> Number:
        return ceil_div(self.planes * self.places * WORD, CHUNK) * CHUNK

    @property
    def shared_bytes(self) -> int:
        return int(self._owner_bytes)

    @property
    def tiling(self) -> str:
        return f"block tile {self.planes} x {self.places}"

    def _sweep(
        self,
        thread: Value,
        length: Number,
        load: Callable[[Value, Value], Loaded],
        visit: Callable[[Loaded], object],
    ) -> None:
        """`visit(load(plane, position))` for a thread's share of `length` positions a plane."""
        total = self.planes * length

        def located(number: Value) -> list[Value]:
            if self.channels_last:
                return unravel(number, [length, self.planes])[::-1]
            return unravel(number, [self.planes, length])

        def batch(count: int, first: Value, nothing: State) -> State:
            numbers = [(first + n * self.threads).assume(0, total - 1) for n in range(count)]
            for loaded in [load(*located(number)) for number in numbers]:
                visit(loaded)
            return nothing

        thread.builder.fold_in_batches(thread, total, (), batch, self.threads, self.batch)

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        rule, operands = self.stencil.rule, Operands(frame, self.stencil)
        assert isinstance(rule, Place)
        *outer, slab, part = unravel(builder.block_id(self.blocks), self.grid)
        all_planes, *sizes = (dim.targets for dim in self.stencil.dims[len(outer) :])
        # The last blocks move back, and so write some places a second time.
        first_plane = minimum(slab * self.planes, all_planes - self.planes)
        first_place = minimum(part * self.places, rule.places.places - self.places)

        def site(plane: Value, source: Value) -> Site:
            at = [*outer, first_plane + plane, *unravel(source, sizes)]
            return Site(operands, [Index(each, each) for each in at])

        def owner(plane: Value, place: Value) -> Pointer:
            """It holds its source's number plus one, since 0 marks it as free."""
            last = self.channels_last
            number = place * self.planes + plane if last else plane * self.places + place
            return replace(builder.shared, align=WORD).step(number, WORD)

        def index(plane: Value, source: Value) -> tuple[Value, Value, Value]:
            return plane, source, site(plane, source).load("indices")

        def claim(loaded: tuple[Value, Value, Value]) -> None:
            plane, source, named = loaded
            place = named.wrapping().to(builder.index_type).wrapping() - first_place
            with builder.when(rule.places.holds(named) & (place >= 0) & (place < self.places)):
                owner(plane, place).atomic("umax", (source + 1).wrapping().to(U32), "monotonic")

        def fetch(plane: Value, place: Value) -> tuple[Pointer, Value]:
            number = (
                owner(plane, place).load(U32).to(builder.index_type).assume(0, math.prod(sizes))
            )
            source = site(plane, maximum(number - 1, 0))
            target = rule.places.locate(source, first_place + place)
            return target, select(number > 0, source.load("y"), 0)

        def store(fetched: tuple[Pointer, Value]) -> None:
            fetched[0].store(fetched[1])

        for phase in (
            lambda thread: clear(builder.shared, self._owner_bytes, thread, self.threads),
            lambda thread: self._sweep(thread, math.prod(sizes), index, claim),
            lambda thread: self._sweep(thread, self.places, fetch, store),
        ):
            builder.phase(self.threads, phase)


def gains(sources: int, channels: int) -> bool:
    """Whether one pass is quickest, for planes of so many sources with so many channels last."""
    return sources * min(channels, _LEAST_CHANNELS) <= _INDICES_A_PLACE * _MOST_OWNERS


def planes(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    rule = stencil.rule
    if not isinstance(rule, Place):
        return "it takes unpooling"
    outer, inner = [dim for dim in stencil.dims if not dim.pooled], plane_dims(stencil)
    channels_last, all_planes = not stencil.dims[-1].pooled, outer[-1].targets
    all_places, sources = rule.places.places, math.prod(dim.targets for dim in inner)
    # A small problem is spread over all SMs, in blocks that fill their threads once.
    spread = math.prod(dim.targets for dim in outer) * all_places // chip.sm_count
    owners = min(max(spread, MAX_THREADS * _BATCH), _USUAL_OWNERS)
    least = _LEAST_CHANNELS if channels_last else 1
    count = int(min(max(power_of_two_up_to(owners / all_places), least), all_planes))
    parts = ceil_div(all_places, min(max(owners // count, 2 * sources), _MOST_OWNERS // count))
    grid = [*(dim.targets for dim in outer[:-1]), ceil_div(all_planes, count), parts]
    return PlanesKernel(
        replace(stencil, dims=(*outer, *inner)),
        dynamic_grid(static_ones(grid)),
        count,
        ceil_div(all_places, parts),
        channels_last,
        _LONG_BATCH if parts > 1 else _BATCH,
    )
