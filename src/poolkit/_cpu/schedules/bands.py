"""The schedule for large planes with much overlap: one pass an axis, joined by line buffers.

Rows lie along the outermost pooled dimension. The last pass goes down them a band at a time, and
each pass before it makes just the rows that the next one lacks. Those wait in a ring of rows, which
stays in the cache. Each thread has a stretch of the rows, and works out its halo again.
"""

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, format_shape, loop_nest
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, ceil_div, clamp, maximum, minimum
from poolkit._problem.axis import Size, Windows
from poolkit._stencil.access import Pooled, TransposedTaps
from poolkit._stencil.frame import InnerFrame
from poolkit._stencil.passes import Scratch
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import SCRATCH, WORKSPACE, BufferRef, Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.splits import Split

from .chain import Block, Chain, Use, moved, uses
from .row_operands import MAX_CHANNELS
from .rows import Rows
from .scans import Scans
from .slab_kernel import MOST_WORKSPACE, Slabs, StencilPass
from .tiled_kernel import Tiled

_MIN_OVERLAP = 16
_RING_BUDGET = 640 << 10
_TOO_LARGE = "the rings do not fit in the cache"
_BAND_CELLS = 8, 4, 2
_FEWEST_CHANNELS = 16
_RUN_BYTES = 1024
# With fewer, bands would leave cores idle that slabs can use.
_FEWEST_PLANES = 4
# A level 1 cache holds a line of each of so many pixels, and slabs are then quicker.
_CACHED_PIXELS = 512
# `rows` reads near an array's ends from copies, which a ring would outdate. This keeps it clear.
_MARGIN = 16 << 10
# Each stretch is at least so many times as long as its halo.
_STRETCH_HALOS = 2
_STRETCHES_A_CORE = 2


@dataclass(frozen=True)
class Stage:
    """A pass whose rows lie along `dim_index`. A band is `tiles` of its tiles, and `height` rows.

    The local arrays that it writes, in `slots`, are rings of `ring` rows.
    """

    work: StencilPass
    dim_index: int
    height: Size
    tiles: int
    slots: tuple[int, ...]
    ring: Size = 1

    @property
    def dim(self) -> Dim:
        return self.work.kernel.stencil.dims[self.dim_index]

    @property
    def bands(self) -> Number:
        return ceil_div(self.dim.targets, self.height)

    def sources(self, band: Number) -> tuple[Number, Number]:
        """The range of the rows that a band reads."""
        first, access = band * self.height, self.dim.access
        last = minimum(first + self.height, self.dim.targets) - 1
        if not access:
            return first, last + 1
        if isinstance(access, TransposedTaps):
            return access.outputs(first, last)
        axis = access.windows
        start = clamp(axis.start(first), 0, axis.size)
        return start, clamp(axis.start(last) + axis.span, 0, axis.size)

    @property
    def footprint(self) -> int:
        """A bound on the length of that range."""
        if not self.dim.access:
            return int(self.height)
        axis = self.dim.windows
        if self.dim.access.forward:
            return int((self.height - 1) * axis.stride + axis.span)
        return int((self.height + axis.span - 2) // axis.stride + 1)


class _RingFrame(InnerFrame):
    """A frame in which the rows of some slots' arrays, along `dim_index`, wrap round."""

    dim_index: int
    rings: dict[int, Number]

    def _ring(self, stencil: Stencil, name: str) -> Number | None:
        return self.rings.get(stencil.ref(name).slot)

    def locate(self, stencil: Stencil, name: str, at: Sequence[Number], lanes: int = 1) -> Pointer:
        at, ring = list(at), self._ring(stencil, name)
        if ring is not None and len(at) > self.dim_index:
            at[self.dim_index] = self.builder.index(at[self.dim_index]) % ring
        return super().locate(stencil, name, at, lanes)

    def bounds(self, stencil: Stencil, operand: Operand) -> tuple[Value, Value]:
        """All the rings, and the margins round them in which a row's overreads end."""
        if self._ring(stencil, operand.name) is None:
            return super().bounds(stencil, operand)
        first, end = (self.pointer(BufferRef(slot), 1).address for slot in (SCRATCH, WORKSPACE))
        return first, end


@dataclass(frozen=True)
class Bands(Slabs):
    """A kernel whose grid ends with a slab's stretches, each `stretch` bands of the last stage."""

    stages: tuple[Stage, ...] = field(default=(), kw_only=True)
    stretch: Size = field(default=1, kw_only=True)

    @property
    def grid(self) -> list[Number]:
        return [*self.slabs, ceil_div(self.stages[-1].bands, self.stretch)]

    @property
    def summary(self) -> str:
        lines = [f"slab {format_shape(self.shape)}, grid {format_shape(self.slabs)}"]
        for stage in self.stages:
            ring = f", into a ring of {stage.ring}" if stage.slots else ""
            lines.append(f"  {stage.work.summary}, bands of {stage.height}{ring}")
        return "\n".join(lines)

    @property
    def takes_any_window(self) -> bool:
        return all(stage.work.takes_any_window for stage in self.stages)

    @property
    def cost(self) -> int:
        return 2 * len(self.stages) * self.stencil.traffic

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, builder, stages = operands.frame, operands.frame.builder, self.stages
        # How many of each stage's bands have been made.
        made = [Pointer.on_stack(builder, 8) for _ in stages]

        def stretch(at: list[Value]) -> None:
            slab, accessors = self.slab_frame(frame, at[:-1], thread), []
            for stage in stages:
                inner = _RingFrame.like(slab)
                inner.dim_index = stage.dim_index
                inner.rings = {slot: each.ring for each in stages for slot in each.slots}
                accessors.append(stage.work.kernel.prepare(inner))

            def make(number: int, end: Number) -> None:
                stage, first = stages[number], made[number].load(builder.index_type)

                def band(index: Value) -> None:
                    if number:
                        rows = stage.sources(index)[1]
                        make(number - 1, ceil_div(rows, stages[number - 1].height))
                    grid, tile = stage.work.kernel.grid, index * stage.tiles
                    part = [(builder.index(0), builder.index(count)) for count in grid]
                    stop = minimum(tile + stage.tiles, grid[stage.dim_index])
                    part[stage.dim_index] = tile, stop if stage.tiles > 1 else tile + 1
                    stage.work.kernel.emit(accessors[number], part, builder.index(0))

                builder.loop(first.assume(0, stage.bands), minimum(end, stage.bands), band)
                made[number].store(maximum(first, end))

            first = at[-1] * self.stretch
            for number in reversed(range(len(stages))):
                made[number].store(builder.index(first))
                if number:
                    first = stages[number].sources(first)[0] // stages[number - 1].height
            make(len(stages) - 1, (at[-1] + 1) * self.stretch)

        loop_nest(builder, ranges, stretch)


def _stage(stencil: Stencil, chain: Chain, cells: int, isa: Target) -> Stage | None:
    """A pass of a slab as a stage whose tiles are at most `cells` high, if it can go in bands."""
    rows = chain.leading

    def in_ring(use: Use) -> Use:
        if use.slot in chain.outside:
            return use
        strides = use.dense().strides
        # With an odd number of cache lines between them, rows do not evict each other.
        strides[rows] = (ceil_div(strides[rows], LINE) + 1 | 1) * LINE
        return use._replace(strides=strides)

    if not (stencil.windowed or chain.has_locals(stencil)):
        # A copy's rows would merge with the dimensions inside them, unless they count as pooled.
        dims, size = list(stencil.dims), stencil.dims[rows].targets
        dims[rows] = replace(dims[rows], pooled=Pooled.of(Windows(size, size, 1), 0))
        stencil = replace(stencil, dims=tuple(dims))
    work = StencilPass.of(moved(stencil, in_ring), isa)
    kernel, along = work.kernel, stencil.dims[rows]
    index = 1 if along.access or along.pooled else 0
    dim = kernel.stencil.dims[index]
    if dim.targets != along.targets:
        return None
    if isinstance(kernel, Tiled | Rows):
        splits = list(kernel.splits)
        if splits[index].spacing > 1:  # tiles that interleave would need far longer rings
            splits[index] = Split("unrolled")
        elif splits[index].walk == "unrolled" and splits[index].count > cells:
            line = Split("unrolled").tiles(dim)
            splits[index] = Split("unrolled", ceil_div(line, ceil_div(line, cells)))
        if isinstance(kernel, Rows):  # a ring's rows wrap round
            kernel = replace(kernel, stack=0)
        height, tiles = splits[index].width(dim), 1
        far = [use for use in uses(stencil) if use.slot in chain.outside]
        if isinstance(kernel, Tiled) and far:  # a band takes a few lines of a pixel at a time
            next_band = height * far[0].strides[rows] // far[0].operand.size
            kernel = replace(kernel, prefetch_distance=next_band)
        work = replace(work, kernel=replace(kernel, splits=tuple(splits)))
    elif isinstance(kernel, Scans) and kernel.scan.dim_index == index:
        height, tiles = kernel.scan.length * kernel.scan.spacing, kernel.scan.spacing
    elif kernel.grid[index] == dim.targets:
        height = tiles = 1
    else:
        return None
    made = {use.slot for use in chain.uses if use.operand.is_written} & set(chain.outside)
    if isinstance(kernel, Rows) and any(
        use.operand.is_source and use.slot in made for use in uses(stencil)
    ):
        return None  # it would copy the array's ends before they are written
    written = [use.slot for use in uses(stencil) if use.operand.is_written]
    local = tuple(slot for slot in written if slot not in chain.outside)
    return None if work.is_slow else Stage(work, index, height, tiles, local)


def _why_not_a_line(chain: Chain) -> str | None:
    """Why the passes cannot each be led by the next, which asks for the rows that it needs."""
    written: set[int] = set()
    before: set[int] = set()
    for stencil in chain.passes:
        read = [use for use in uses(stencil) if use.slot in written]
        if not all(use.slot in before and use.operand.is_source for use in read):
            return "a pass needs more than the one before it"
        dim = stencil.dims[chain.leading]
        if dim.access and dim.access.border and not dim.access.border.enclosed:
            return "a border repeats rows that lie outside their window"
        if dim.access and not dim.access.periodic:
            return "windows across the rows are not regular"
        if min(dim.sources, dim.targets) < 2:
            return "there is one row"
        if dim.access and written & set(chain.outside) and not _covers_all(dim):
            return "some rows of a result would not be made"
        results = {use.slot for use in uses(stencil) if use.operand.is_written}
        written, before = written | results, results
    return None


def _covers_all(dim: Dim) -> bool:
    axis = dim.windows
    reaches_end = axis.start(axis.out - 1) + axis.span >= axis.size
    return bool(axis.before >= 0 and axis.span >= axis.stride and reaches_end)


def _in_bands(
    chain: Chain, block: Block, cells: int, isa: Target, spills: bool = False
) -> Bands | str:
    slab = chain.cut(block).by_axis()
    if reason := _why_not_a_line(slab):
        return reason
    stages = [stage for each in slab.passes if (stage := _stage(each, slab, cells, isa))]
    if len(stages) < len(slab.passes):
        return "a pass cannot go a band at a time"
    scratch, offsets = Scratch(_MARGIN), {}
    for number, stage in enumerate(stages[:-1]):
        ring = stages[number + 1].footprint + stage.height - 1
        rounded = power_of_two_up_to(2 * ring - 1)
        if rounded - ring <= ring // 8:  # a mask is cheaper than a division
            ring = rounded
        stages[number] = replace(stage, ring=min(ring, stage.dim.targets))
        for use in uses(stage.work.kernel.stencil):
            if use.slot in stage.slots:
                offsets[use.slot] = scratch.take(stages[number].ring * use.strides[stage.dim_index])
    size = scratch.size + _MARGIN
    kernel = Bands.of(chain, block, [stage.work for stage in stages], offsets, size)
    if kernel.thread_bytes > MOST_WORKSPACE or (size > _RING_BUDGET and not spills):
        return _TOO_LARGE
    last, slabs = stages[-1], math.prod(kernel.slabs)
    halo = sum(stage.footprint - stage.height for stage in stages[1:])
    wanted = ceil_div(_STRETCHES_A_CORE * (os.cpu_count() or 1), slabs)
    stretch = max(ceil_div(last.bands, wanted), ceil_div(_STRETCH_HALOS * halo, last.height))
    return replace(kernel, passes=(), stages=tuple(stages), stretch=stretch)


def _fitted(chain: Chain, fewest_channels: int, isa: Target) -> Bands | str:
    """The kernel with the highest bands, and then the most channels, whose rings fit."""
    few = chain.overlap < _MIN_OVERLAP and not costs.shuffles_bytes(chain.passes[0])
    if few or len(chain.extents) - chain.leading < 2:
        return "few windows overlap"
    if MAX_CHANNELS < (chain.channels or 0) < costs.native_lanes(chain.passes[0], isa):
        return "the channels would leave lanes empty"
    planes, channels = dict.fromkeys(range(chain.leading), 1), chain.channels or 0
    blocks = [planes]
    while (channels := power_of_two_up_to(channels - 1)) >= fewest_channels:
        blocks.append(planes | {len(chain.extents) - 1: channels})
    for cells, block in itertools.product(_BAND_CELLS, blocks):
        if (kernel := _in_bands(chain, block, cells, isa)) != _TOO_LARGE:
            return kernel
    return _TOO_LARGE


def beats_slabs(chain: Chain, isa: Target) -> Bands | None:
    """The kernel for small planes of a max whose pixels lie in few of the cache's sets, if any.

    A slab would take a few lines from each pixel, first reading and then writing. Bands do both at
    once, in long runs, which on Zen 5 took a third less time.
    """
    size = chain.passes[0].operands[0].size
    pixel = (chain.channels or 0) * size
    if pixel < _RUN_BYTES or pixel.bit_count() > 1:
        return None
    if math.prod(chain.extents[: chain.leading]) < _FEWEST_PLANES:
        return None
    if chain.plane_elements <= _CACHED_PIXELS:
        return None
    # A slab's tiles span the plane, so a mean's divisors are constants there.
    if any(
        each.windowed and each.rule.associative and not each.rule.idempotent
        for each in chain.passes
    ):
        return None
    kernel = _fitted(chain, _RUN_BYTES // size, isa)
    return None if isinstance(kernel, str) else kernel


def chained(stencils: Sequence[Stencil], isa: Target) -> CpuKernel | str:
    chain = Chain.of(stencils)
    if isinstance(chain, str):
        return chain
    return beats_slabs(chain, isa) or _fitted(chain, _FEWEST_CHANNELS, isa)


def _spilling(stencil: Stencil, isa: Target) -> Bands | str:
    """Rings in an outer cache still beat whole passes, if they hold far fewer states than those."""
    chain = Chain.of([stencil])
    assert isinstance(chain, Chain)
    kernel = _in_bands(
        chain, dict.fromkeys(range(chain.leading), 1), _BAND_CELLS[-1], isa, spills=True
    )
    states = math.prod(dim.sources for dim in stencil.dims) * stencil.rule.state_bytes
    if isinstance(kernel, Bands) and 2 * kernel.finalised().workspace > states:
        return _TOO_LARGE
    return kernel


def bands(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if len(stencil.windowed) < 2 or not stencil.rule.associative:
        return "it takes windows that can go one axis at a time"
    shuffles = costs.shuffles_bytes(stencil)
    if stencil.overlap < _MIN_OVERLAP and not shuffles:
        return "few windows overlap"
    chain = Chain.of([stencil])
    if isinstance(chain, str):
        return chain
    kernel: Bands | str = beats_slabs(chain, isa) or "few windows overlap"
    if isinstance(kernel, str) and (shuffles or costs.is_crowded(stencil)):
        kernel = _fitted(chain, _FEWEST_CHANNELS, isa)
    if kernel == _TOO_LARGE:
        kernel = _spilling(stencil, isa)
    return kernel if isinstance(kernel, str) else replace(kernel, stencil=stencil)
