"""The schedule for unpooling and its gradient: one thread takes a whole plane, in order.

So the last source that names a place wins with no atomics, and the plane stays in the cache between
being cleared and being filled. With channels last, a slab of channels goes together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import I64, U8, Number, Value, ceil_div, minimum, select
from poolkit._rules.unpool import GatherLast, Place, plane_dims
from poolkit._stencil.parameters import Bytes, Sizes, Strides
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to

# Channels are divided until there are so many slabs for threads to share.
_ENOUGH_SLABS = 8
_LEAST_SLAB_PITCH = 4 * LINE
_BATCH = 8
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Clearing:
    """The loops that clear some memory: runs of `run` bytes, in stores of `width` bytes."""

    counts: Sizes
    strides: Strides
    run: Bytes
    width: int

    @staticmethod
    def of(dims: Sequence[tuple[int, int]], itemsize: int) -> "Clearing":
        """The loops over elements along dimensions, each given as its size and stride."""
        left, run = sorted(dims, key=lambda dim: -abs(dim[1])), itemsize
        while left and (left[-1][0] == 1 or left[-1][1] == run):
            run *= left.pop()[0]
        counts, strides = tuple(n for n, _ in left), tuple(stride for _, stride in left)
        return Clearing(counts, strides, run, power_of_two_up_to(min(run, LINE)))

    def emit(self, start: Pointer) -> None:
        builder = start.base.builder
        zeros = builder.constant(U8.times(self.width), 0)

        def clear_run(at: list[Value]) -> None:
            first = start
            for position, stride in zip(at, self.strides, strict=True):
                first = first.step(position, stride)

            def store(offset: Value) -> None:
                (first + minimum(offset, self.run - self.width)).store(zeros)

            builder.loop(0, builder.constant(I64, 0) + self.run, store, self.width)

        loop_nest(builder, [(0, count) for count in self.counts], clear_run)


@dataclass(frozen=True)
class Planes(CpuKernel):
    """A kernel whose grid is the stencil's first `outer` dimensions.

    The others are the plane's, and then a slab's channels if it `has_channels`. Unpooling clears
    its result with `zeros`. The gradient clears a mark for each place instead.
    """

    outer: int
    has_channels: bool
    zeros: Clearing

    @property
    def grid(self) -> list[Number]:
        return [dim.targets for dim in self.stencil.dims[: self.outer]]

    @property
    def summary(self) -> str:
        inner = [dim.targets for dim in self.stencil.dims[self.outer :]]
        return self._summarise([*[1] * self.outer, *inner], 1)

    @property
    def thread_bytes(self) -> Number:
        marks = isinstance(self.stencil.rule, GatherLast)
        return self.zeros.run if marks else 0

    @property
    def cost(self) -> int:
        return self.stencil.traffic + self.zeros.run * math.prod([*self.zeros.counts, *self.grid])

    def _prefetch(self, site: Site) -> None:
        for operand in self.stencil.operands:
            if operand.role != "indexed":
                (site.pointer(operand.name) + _PREFETCH_BYTES).prefetch()

    def _each_source(
        self, operands: Operands, slab: list[Value], visit: Callable[[Site], object], down: bool
    ) -> None:
        """Emit loops over a slab's sources, in row-major order or `down` from the last."""
        builder = operands.frame.builder
        *sizes, length = (dim.targets for dim in self.stencil.dims[self.outer :])

        def row(outer: list[Value]) -> None:
            def batch(count: int, first: Value, nothing: State) -> State:
                for step in range(count):
                    pairs = zip([*outer, first + step], [*sizes, length], strict=True)
                    at = [*slab, *(size - 1 - n if down else n for n, size in pairs)]
                    site = Site(operands, [Index(n, n) for n in at])
                    if count > 1 and not (step or down):
                        self._prefetch(site)
                    visit(site)
                return nothing

            if isinstance(length, int) and length < _BATCH:  # such as a pixel's few channels
                batch(length, builder.index(0), ())
            else:
                builder.fold_in_batches(0, length, (), batch, 1, _BATCH)

        loop_nest(builder, [(0, size) for size in sizes], row)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, rule = operands.frame, self.stencil.rule
        builder, marks = frame.builder, self.thread_workspace(frame, thread)

        def move(source: Site) -> None:
            operands.store(source.at, rule.finish((), source))

        def revoke(source: Site) -> None:
            """Going down, a source that finds its place marked lost it to a later one."""
            assert isinstance(rule, GatherLast)
            index, channels = source.load("indices"), self.stencil.dims[-1].targets
            place = select(rule.values.holds(index), index, rule.values.places)
            mark = marks + place
            if self.has_channels:
                mark = marks.step(place, channels) + source.at[-1].position
            gathered = source.load("gathered")
            operands.store(source.at, {"gathered": select(mark.load(U8) > 0, 0, gathered)})
            mark.store(builder.constant(U8, 1))

        def slab(at: list[Value]) -> None:
            if isinstance(rule, Place):
                self.zeros.emit(frame.locate(self.stencil, rule.places.name, at))
            self._each_source(operands, at, move, down=False)
            if isinstance(rule, GatherLast):
                self.zeros.emit(marks)
                self._each_source(operands, at, revoke, down=True)

        loop_nest(builder, ranges, slab)


def _divided(channels: Dim, slabs: int, pitch: int) -> tuple[Dim, Dim]:
    """The channels as equal slabs, and those of one slab. Each has `pitch` bytes of the result."""
    parts, size = 1, channels.targets
    while parts * slabs < _ENOUGH_SLABS and size % 2 == 0 and size * pitch >= 2 * _LEAST_SLAB_PITCH:
        parts, size = 2 * parts, size // 2
    strides = tuple(stride * size for stride in channels.strides)
    return Dim(parts, parts, strides), Dim(size, size, channels.strides)


def planes(stencil: Stencil, isa: Target) -> CpuKernel | str:
    rule = stencil.rule
    if not isinstance(rule, Place | GatherLast):
        return "it takes unpooling and its gradient"
    plane = rule.places if isinstance(rule, Place) else rule.values
    outer, itemsize = [dim for dim in stencil.dims if not dim.pooled], plane.dtype.size
    dims, channels = plane_dims(stencil), []
    if not stencil.dims[-1].pooled:
        *outer, last = outer
        slabs, inner = _divided(last, math.prod(dim.targets for dim in outer), itemsize)
        outer, dims = [*outer, slabs], [*dims, inner]
        channels = [(inner.targets, inner.strides[stencil.operand_index(plane.name)])]
    if isinstance(rule, Place):
        zeros = Clearing.of([*zip(plane.sizes, plane.strides, strict=True), *channels], itemsize)
    else:  # one more place takes the marks of indices that are out of range
        marks = (plane.places + 1) * math.prod(count for count, _ in channels)
        zeros = Clearing((), (), ceil_div(marks, LINE) * LINE, LINE)
    return Planes(replace(stencil, dims=(*outer, *dims)), len(outer), bool(channels), zeros)
