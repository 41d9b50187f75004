"""The schedule for the gradient of a max of many taps: a scatter-add to each output's winner.

A gather costs a comparison for every tap, and a scatter does not. One thread has a whole slab and
goes through it in order, so no atomics are needed and the sums are the same on every run.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, format_shape, loop_nest
from poolkit._ir.builder import Builder
from poolkit._ir.convert import float_dtype
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import I64, U64, Number, Value, clamp, equal, select, unravel
from poolkit._problem.axis import Axis
from poolkit._problem.layout import dense_strides
from poolkit._rules.max_derivatives import MaxBackward
from poolkit._stencil.access import Window
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Bytes, Strides
from poolkit._stencil.passes import Scratch
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import SCRATCH, BufferRef, Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.tile import fold_order

from .chain import Chain
from .slab_kernel import Slabs, StencilPass

# Measured on Zen 3. Only a window's rows are in use at once, so a slab may outgrow the cache.
_CACHE_BUDGET = 768 << 10
_CHANNELS = 32
_PLANES = 4
_MIN_TAPS_PER_LANE = 2.5
_FEWEST_LANES = 4
# Vectors of channels gather from so many long windows sooner than their offsets are worked out.
_FEW_GATHERED = 8

# The offset of a winner that names no tap, which lies outside every slab.
_NO_TAP = 1 << 62
_TABLE_ENTRIES = 256


@dataclass(frozen=True)
class Scatter:
    """A slab pass that sums gradients in `size` bytes of scratch, whose strides are `pitches`.

    Neighbouring outputs mostly share a winner, so it interleaves several planes or channels to
    keep consecutive additions independent.
    """

    stencil: Stencil
    pitches: Strides
    size: Bytes
    planes: int
    channels: int

    takes_any_window = True
    thread_bytes = 0

    @property
    def summary(self) -> str:
        tile = [1 for _ in self.stencil.dims]
        tile[0], tile[-1] = self.planes, self.channels
        return f"scatter-add: tile {format_shape(tile)}, 1 lane"

    @property
    def _axes(self) -> dict[int, Axis]:
        dims = self.stencil.dims
        return {n: access.axis for n in fold_order(self.stencil) if (access := dims[n].access)}

    @property
    def _taps(self) -> Number:
        return math.prod(axis.window for axis in self._axes.values())

    def _offset(self, tap: Value) -> Value:
        """A tap's byte offset in its window."""
        windows = [axis.window for axis in self._axes.values()]
        entries = zip(unravel(tap, windows), self._axes.items(), strict=True)
        offset = sum(at.to(I64) * axis.dilation * self.pitches[n] for at, (n, axis) in entries)
        return tap.builder.index(offset)

    def _offsets(self, builder: Builder) -> Callable[[Value], Value]:
        """The function from any winner to its offset. Those of 8 bits are looked up in a table."""

        def computed(winner: Value) -> Value:
            winner = winner.to(builder.index_type)
            tap = clamp(winner, 0, self._taps - 1)
            offset: Value = select(equal(tap, winner), self._offset(tap), _NO_TAP)
            return offset

        if self.stencil.operand("winners").size > 1:
            return computed
        table = Pointer.on_stack(builder, 8 * _TABLE_ENTRIES)
        no_tap = builder.constant(I64.times(8), _NO_TAP)
        builder.loop(0, 8 * _TABLE_ENTRIES, lambda at: (table + at).store(no_tap), 64)
        builder.loop(0, self._taps, lambda tap: table.step(tap, 8).store(self._offset(tap)))
        return lambda winner: table.step(winner, 8).load(I64)

    def run(self, frame: Frame) -> None:
        builder, stencil, sums = frame.builder, self.stencil, frame.pointer(BufferRef(SCRATCH), 1)
        (total,), operands, dims = stencil.rule.state, Operands(frame, stencil), stencil.dims
        zeros = builder.constant(total.times(LINE // total.size), 0)
        builder.loop(0, self.size, lambda at: (sums + at).store(zeros), LINE)
        offset_of = self._offsets(builder)

        def add(at: list[Number], corner: Value, cell: Pointer) -> None:
            dy, tap = stencil.rule.read(
                Site(operands, [Index(n, n) for n in map(builder.index, at)])
            )
            distance = corner + offset_of(tap)
            with builder.when(distance.wrapping().to(U64) < self.pitches[0]):
                (cell + distance).store((cell + distance).load(total) + dy)

        def window(at: list[Value]) -> None:
            corner = builder.constant(I64, 0)
            for dim, output, pitch in zip(dims[1:], at, self.pitches[1:], strict=False):
                start = Window(dim.pooled, output).start if dim.pooled else output
                corner += builder.index(start).to(I64) * pitch
            if channels_last:  # the next slab's channels
                for operand in stencil.sources:
                    frame.locate(stencil, operand.name, [0, *at, self.channels]).prefetch()
            for plane, channel in itertools.product(range(self.planes), range(self.channels)):
                cell = sums.step(plane, self.pitches[0]) + channel * total.size
                add([plane, *at, channel] if channels_last else [plane, *at], corner, cell)

        channels_last = not dims[-1].access
        spatial = dims[1:-1] if channels_last else dims[1:]
        loop_nest(builder, [(0, dim.sources) for dim in spatial], window)


def scatter(stencil: Stencil, isa: Target) -> CpuKernel | str:
    rule, inner = stencil.rule, stencil.dims[-1]
    if not isinstance(rule, MaxBackward) or rule.disjoint:
        return "it takes the gradient of a max of overlapping windows"
    axes = [dim.access.axis for dim in stencil.dims if dim.access]
    if not all(axis.regular for axis in axes) or not rule.monotone:
        return "windows are irregular, or winners are the caller's"
    gathers = not inner.access and stencil.overlap <= _FEW_GATHERED
    if rule.winners.bits > 8 and (len(axes) == 1 or gathers):
        return "windows are long, and lie along one axis or overlap little"
    lanes = costs.native_lanes(stencil, isa)
    filled = min(lanes, max(inner.sources, _FEWEST_LANES)) if inner.access else lanes
    if math.prod(axis.window for axis in axes) < _MIN_TAPS_PER_LANE * filled:
        return "windows have few taps"
    chain = Chain.of([stencil])
    if isinstance(chain, str):
        return chain
    plane = math.prod(chain.extents[1:]) // (chain.channels or 1)
    fitting = _CACHE_BUDGET // (plane * rule.total.size)
    channels = None if inner.access else inner.targets
    if channels and channels > min(fitting, 2 * _CHANNELS):
        channels = min(power_of_two_up_to(fitting), _CHANNELS)
    if fitting < (1 if inner.access else min(inner.targets, 8)):
        return "a plane does not fit in the cache"
    planes = 1
    if not channels and fitting >= 4 * _PLANES:
        planes = power_of_two_up_to(min(_PLANES, stencil.dims[0].targets))
    return replace(_in_slabs(chain, isa, planes, channels), stencil=stencil)


def _in_slabs(chain: Chain, isa: Target, planes: int, channels: int | None) -> Slabs:
    """A kernel that scatters into scratch, then runs the rule's epilogue from there."""
    block = {0: planes, len(chain.extents) - 1: channels} if channels else {0: planes}
    (slab,), scratch = chain.cut(block).passes, Scratch()
    rule = slab.rule
    assert isinstance(rule, MaxBackward)
    shape = [dim.targets for dim in slab.dims]
    pitches = dense_strides(shape, range(len(shape)), rule.total.size)
    sums, others = scratch.ref(planes * pitches[0]), len(slab.sources)
    dims = [
        Dim(dim.targets, dim.targets, (pitch, *dim.strides[others:]))
        for dim, pitch in zip(slab.dims, pitches, strict=True)
    ]
    epilogue = replace(rule.epilogue, sums=float_dtype(rule.total))
    last = Stencil(epilogue, tuple(dims), (sums, *slab.refs[others:]))
    passes = (
        Scatter(slab, pitches, scratch.size, planes, channels or 1),
        StencilPass.of(last, isa),
    )
    return Slabs.of(chain, block, passes, {}, scratch.size)
