"""The schedule for quantiles and the mode with a border: `selection`, on padded blocks of x.

Each thread copies a block's sources to its workspace, with the elements that the border repeats.
No window there holds padding, so all of them go through one network, in whole vectors.
"""

import math
from dataclasses import dataclass, replace

from poolkit._cpu.kernel import LINE, CpuKernel, format_shape, loop_nest
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import U8, Number, Value, ceil_div, clamp, minimum
from poolkit._problem.layout import dense_strides
from poolkit._stencil.access import Pooled, Taps
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes, Static
from poolkit._stencil.rule import Operand
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import FIRST_ARRAY, BufferRef, Dim, Stencil

from .selection import selection

# On Zen 5, blocks of a few whole rows took up to 30% less time than those that fit the first cache.
_BLOCK_BYTES = 256 << 10
_ROWS = 8
_CHANNEL_BYTES = 256


def _copy_run(target: Pointer, source: Pointer, size: Number) -> None:
    """Copy bytes in whole lines if there are enough, of which the last moves back."""
    builder, line = target.base.builder, U8.times(LINE)

    def one(at: Number) -> None:
        (target + at).store((source + at).load(line))

    def in_lines() -> None:
        builder.loop(0, size - LINE, one, LINE)
        one(size - LINE)

    builder.choose(size >= LINE, in_lines, lambda: target.copy_from(source, size))


@dataclass(frozen=True)
class Staged(CpuKernel):
    """`inner` takes one `block` of targets. A last block moves back, over its neighbour.

    From its entry in `run_dims` on, each source's dimensions are one run of memory in a block.
    """

    inner: CpuKernel
    block: Sizes
    run_dims: tuple[int, ...]

    @property
    def grid(self) -> list[Number]:
        return [
            ceil_div(dim.targets, n) for dim, n in zip(self.stencil.dims, self.block, strict=True)
        ]

    @property
    def summary(self) -> str:
        head = f"block {format_shape(self.block)}, grid {format_shape(self.grid)}"
        return f"{head}\n  selection: {self.inner.summary}"

    @property
    def _shape(self) -> list[Number]:
        return [_sources(dim, n) for dim, n in zip(self.stencil.dims, self.block, strict=True)]

    def _bytes(self, operand: Operand) -> Number:
        return ceil_div(math.prod(self._shape) * operand.size, LINE) * LINE

    @property
    def thread_bytes(self) -> Number:
        return sum(map(self._bytes, self.stencil.sources))

    @property
    def cost(self) -> int:
        return int(self.inner.cost * math.prod(self.grid))

    def _stage(self, frame: Frame, operand: Operand, first: list[Number], copy: Pointer) -> None:
        """Copy a source's elements for the block whose `first` target is given."""
        builder, stencil, shape = frame.builder, self.stencil, self._shape
        run_dim = self.run_dims[stencil.sources.index(operand)]

        def enter(at: list[Number], target: Pointer) -> None:
            index = len(at)
            if index == len(shape):
                target.store(frame.locate(stencil, operand.name, at).load(operand.type))
                return
            dim, count = stencil.dims[index], shape[index]
            start = dim.windows.start(first[index]) if dim.access else first[index]
            pitch = math.prod(shape[index + 1 :]) * operand.size

            def one(number: Value) -> None:
                position = start + number
                if dim.access and dim.access.border:
                    position = dim.access.repeated(position)
                enter([*at, position], target.step(number, pitch))

            if index != run_dim:
                builder.loop(0, count, one)
                return
            low, high = clamp(-start, 0, count), clamp(dim.sources - start, 0, count)
            source = frame.locate(stencil, operand.name, [*at, start + low])
            _copy_run(target.step(low, pitch), source, (high - low) * pitch)
            builder.loop(0, low, one)
            builder.loop(high, count, one)

        enter([], copy)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, stencil = operands.frame, self.stencil

        def block(at: list[Value]) -> None:
            entries = zip(at, self.block, stencil.dims, strict=True)
            first = [minimum(index * count, dim.targets - count) for index, count, dim in entries]
            free, slots = self.thread_workspace(frame, thread), []
            for operand in stencil.operands:
                if operand.is_source:
                    self._stage(frame, operand, first, free)
                    slots.append(free)
                    free += self._bytes(operand)
                else:
                    slots.append(frame.locate(stencil, operand.name, first))
            self.inner.run(frame.over([*[free] * FIRST_ARRAY, *slots], cached=()))

        loop_nest(frame.builder, ranges, block)


def _sources(dim: Dim, targets: Number) -> Number:
    """The positions that so many neighbouring targets span."""
    return (targets - 1) * dim.windows.stride + dim.windows.span if dim.access else targets


def _block(stencil: Stencil) -> list[int]:
    dims, (*across, along) = stencil.dims, stencil.windowed
    block, size = [1] * len(dims), stencil.sources[0].size
    if along < len(dims) - 1:
        block[-1] = min(dims[-1].targets, _CHANNEL_BYTES // size)
    pixel = block[-1] * size
    for index in across[-2:]:
        block[index] = min(dims[index].targets, _ROWS)
    rows = math.prod(_sources(dims[index], block[index]) for index in across)
    most = max(_BLOCK_BYTES // (rows * pixel * dims[along].windows.stride), 1)
    block[along] = ceil_div(dims[along].targets, ceil_div(dims[along].targets, most))
    return [Static(1) if count == 1 else count for count in block]


def _run_dim(stencil: Stencil, block: list[int], operand: Operand) -> int:
    last, pixels = len(block) - 1, len(block) - 2 in stencil.windowed
    whole = not stencil.dims[last].access and block[last] == stencil.dims[last].targets
    if pixels and whole and not stencil.why_not_contiguous([operand], depth=2):
        return last - 1
    return len(block) if stencil.why_not_contiguous([operand]) else last


def _of_block(stencil: Stencil, block: list[int]) -> Stencil:
    """The pass over one block, whose sources are dense and padded, with a slot for each operand."""
    shape = [_sources(dim, count) for dim, count in zip(stencil.dims, block, strict=True)]
    strides = [
        dense_strides(shape, range(len(shape)), each.size)
        if each.is_source
        else stencil.strides(each.name)
        for each in stencil.operands
    ]
    dims = []
    for dim, sources, targets, *steps in zip(stencil.dims, shape, block, *strides, strict=True):
        access = pooled = None
        if dim.access:
            axis = replace(dim.windows, size=sources, out=targets, before=0, after=0)
            pooled = Pooled.of(axis, dim.access.pooled.rank)
            access = Taps(pooled)
        dims.append(Dim(sources, targets, tuple(steps), access, pooled))
    refs = tuple(BufferRef(FIRST_ARRAY + slot) for slot in range(len(strides)))
    return Stencil(stencil.rule, tuple(dims), refs).canonicalised()


def staging(stencil: Stencil, isa: Target) -> CpuKernel | str:
    if not stencil.has_border:
        return "there is no border"
    block = _block(stencil)
    inner = selection(_of_block(stencil, block), isa, stencil.targets)
    run_dims = tuple(_run_dim(stencil, block, operand) for operand in stencil.sources)
    return Staged(stencil, inner, tuple(block), run_dims)
