"""The base of kernels in which many threads share one window of a quantile or a mode.

Such a kernel is a list of stages, which hand on what they find through the window's record. If one
block takes a window, the record lies in shared memory and the stages are phases of one launch. If
several do, it lies in the workspace, and each stage is a launch.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from poolkit._gpu.builder import CHUNK, MAX_THREADS, WARP, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel, static_ones
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import (
    I32,
    U32,
    Number,
    Value,
    all_of,
    clamp,
    equal,
    is_nan,
    unravel,
)
from poolkit._problem.axis import Size
from poolkit._rules.order import Element, Ranking, WholeWindow, tally
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Dynamic, Sizes, Static
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import WORKSPACE, BufferRef, Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.elements import Looped, pooled_dims

# A record starts with how many elements count, and how many of those are NaN.
KEPT, NANS, HEADER = 0, 4, CHUNK

Loaded = TypeVar("Loaded")

_BATCH = 4
_TAPS_A_THREAD = 8
# Each stage's launch takes about as long as one block does over so many taps.
_TAPS_A_PART = 4096
_LEAST_PARTS = 8
_BLOCKS_AN_SM = 8
# With so many windows for each SM, or fewer, a thread for each would leave the GPU idle.
_FEW_WINDOWS = 1024
# A thread's search for a rank takes as long for each tap as so many windows do with a block each.
_WINDOWS_A_TAP = 80
_LITTLE_OVERLAP = 4
_SHORT_WINDOW = 64


@dataclass(frozen=True)
class LongWindowKernel(GpuKernel):
    """A kernel with `parts` blocks for each window, which has at most `extents` real taps."""

    extents: Sizes
    block_threads: int
    parts: Size
    is_split: bool
    stage: int = Dynamic(1)
    """If it `is_split`, which launch this is, from 1 on."""

    @classmethod
    def of(cls, stencil: Stencil, chip: Chip) -> Self:
        extents = _extents(stencil)
        taps = math.prod(extents)
        threads = min(max(power_of_two_up_to(taps / _TAPS_A_THREAD), 2 * WARP), MAX_THREADS)
        parts = min(taps // _TAPS_A_PART, _BLOCKS_AN_SM * chip.sm_count // stencil.targets)
        split = parts >= _LEAST_PARTS
        return cls(stencil, static_ones(extents), threads, parts if split else Static(1), split)

    @property
    def rule(self) -> WholeWindow:
        assert isinstance(self.stencil.rule, WholeWindow)
        return self.stencil.rule

    @property
    def taps(self) -> Number:
        return math.prod(self.extents)

    @property
    def record_bytes(self) -> Number:
        raise NotImplementedError

    @property
    def stage_count(self) -> int:
        raise NotImplementedError

    @property
    def launches(self) -> tuple[Self, ...]:
        stages = range(1, self.stage_count + 1) if self.is_split else [1]
        return tuple(replace(self, stage=Dynamic(stage)) for stage in stages)

    @property
    def threads(self) -> int:
        return self.block_threads

    @property
    def blocks(self) -> Number:
        return self.stencil.targets * self.parts

    @property
    def workspace(self) -> int:
        return int(self.stencil.targets * self.record_bytes) if self.is_split else 0

    @property
    def kept_states(self) -> int:
        return 0

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def tiling(self) -> str:
        if not self.is_split:
            return "a block a window"
        return f"{self.parts} blocks a window, stage {self.stage} of {self.stage_count}"


class SharedWindow(Looped):
    """One block's view of its window, whose taps it numbers in row-major order."""

    def __init__(self, kernel: LongWindowKernel, builder: PtxBuilder, frame: Frame) -> None:
        stencil, self.kernel, self.block = kernel.stencil, kernel, builder
        block = builder.block_id(kernel.blocks)
        number, self.part = block // kernel.parts, block % kernel.parts
        targets = [dim.targets for dim in stencil.dims]
        super().__init__(Operands(frame, stencil), unravel(number, targets))
        # A window keeps its start, which must therefore be worked out before any branch.
        self._starts = {dim: window.start for dim, window in self.windows.items()}
        self.record = builder.shared
        if kernel.is_split:
            start = frame.pointer(BufferRef(WORKSPACE), CHUNK)
            self.record = start.step(number, kernel.record_bytes)

    def phases(self, *bodies: Callable[[Value], object]) -> None:
        for body in bodies:
            self.block.phase(self.kernel.threads, body)

    def stage(self, number: int, *bodies: Callable[[Value], object]) -> None:
        with self.builder.when(not self.kernel.is_split or equal(self.kernel.stage, number)):
            self.phases(*bodies)

    def share(self, thread: Value) -> tuple[Value, Number]:
        """A thread's place among all that share the window, and how many those are."""
        return self.part * self.kernel.threads + thread, self.kernel.parts * self.kernel.threads

    def _taps_of(self, number: Value) -> list[Value]:
        offsets = zip(unravel(number, self.kernel.extents), self.windows, strict=True)
        return [offset + self._real_taps(dim)[0] for offset, dim in offsets]

    def tap_of(self, number: Value) -> Value:
        """The tap that has a number, counted within the whole window."""
        pairs = zip(self._taps_of(number), self.weights, strict=True)
        return functools.reduce(operator.add, [tap * weight for tap, weight in pairs])

    def element(self, number: Value) -> Element:
        """The element that has a number. It is `present` if it counts, and has no negative zero."""
        positions, real = {}, []
        for (dim, window), tap in zip(self.windows.items(), self._taps_of(number), strict=True):
            axis = window.pooled.axis
            real.append(tap < self._real_taps(dim)[1])
            positions[dim] = clamp(self._starts[dim] + tap * axis.dilation, 0, axis.size - 1)
        read = self.read(positions)
        value = read.value + 0.0 if read.value.is_float else read.value
        return Element(value, all_of([self.rule.keeps(read), *real]), number)

    def sweep(
        self, thread: Value, load: Callable[[Value], Loaded], visit: Callable[[Loaded], object]
    ) -> None:
        """`visit(load(number))` for a thread's taps, with several loads in flight."""

        def step(nothing: State, item: Loaded) -> State:
            visit(item)
            return nothing

        self.sweep_carrying(thread, (), load, step)

    def sweep_carrying(
        self,
        thread: Value,
        state: State,
        load: Callable[[Value], Loaded],
        visit: Callable[[State, Loaded], State],
    ) -> State:
        first, step = self.share(thread)

        def batch(count: int, number: Value, state: State) -> State:
            numbers = [(number + n * step).assume(0, self.kernel.taps - 1) for n in range(count)]
            return functools.reduce(visit, [load(each) for each in numbers], state)

        return self.builder.fold_in_batches(first, self.kernel.taps, state, batch, step, _BATCH)

    def count_and(self, thread: Value, visit: Callable[[Element], object]) -> None:
        """Visit a thread's elements, and add them to the record's counts."""

        def step(counts: State, element: Element) -> State:
            visit(element)
            nan = self.is_nan(element)
            return tally(counts[0], element.present), tally(counts[1], nan)

        zero = self.builder.constant(U32, 0).wrapping()
        counts = self.sweep_carrying(thread, (zero, zero), self.element, step)
        for offset, count in zip((KEPT, NANS), counts, strict=True):
            with self.builder.when(count > 0):
                add_to(self.record + offset, count)

    @property
    def _keeps_nan(self) -> bool:
        return self.rule.dtype.is_float and not self.rule.skip_nan

    def is_nan(self, element: Element) -> Number:
        return self._keeps_nan and element.present & is_nan(element.value)

    @property
    def count(self) -> Value:
        return (self.record + KEPT).load(U32).to(self.counter)

    @property
    def has_nan(self) -> Number:
        return self._keeps_nan and (self.record + NANS).load(U32) > 0


def add_to(counter: Pointer, amount: Number) -> None:
    builder = counter.base.builder
    amount = amount if isinstance(amount, Value) else builder.constant(U32, amount)
    counter.atomic("add", amount, "monotonic")


def clear(start: Pointer, size: Number, first: Value, step: Number) -> None:
    """Write one thread's share of zeroing so many bytes, which are whole chunks."""
    zeros = first.builder.constant(I32.times(4), 0)
    first.builder.loop(first, size // CHUNK, lambda n: start.step(n, CHUNK).store(zeros), step)


def _extents(stencil: Stencil) -> list[int]:
    dims = [stencil.dims[dim] for dim in pooled_dims(stencil)]
    return [int(min(dim.length, dim.sources)) for dim in dims]


def why_not_long(stencil: Stencil, chip: Chip) -> str | None:
    """Why a thread for each window is better, if it is."""
    taps = math.prod(_extents(stencil))
    if taps <= _SHORT_WINDOW or stencil.wide or taps >= 1 << 28:
        return "a window's taps are too few or too many"
    few = _FEW_WINDOWS * chip.sm_count
    if isinstance(stencil.rule, Ranking):
        few = min(few, _WINDOWS_A_TAP * taps)
    if stencil.targets > few and stencil.overlap > _LITTLE_OVERLAP:
        return "there are windows enough for a thread each"
    return None
