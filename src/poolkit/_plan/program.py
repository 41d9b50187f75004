"""The passes of one job, and the scratch memory between them."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from poolkit._problem.axis import Bins, Windows
from poolkit._problem.dtypes import DType
from poolkit._problem.layout import Layout, Order, dense
from poolkit._problem.problem import Problem
from poolkit._stencil.access import Access, Pooled, Taps
from poolkit._stencil.parameters import Static
from poolkit._stencil.passes import Scratch, by_axis
from poolkit._stencil.rule import Rule
from poolkit._stencil.stencil import WORKSPACE, BufferRef, Dim, Stencil
from poolkit._tiles.device import Device

from . import borders
from .pipeline import Pipeline
from .slices import slicings, wide_slicings
from .step import ChainStep, Step

# A forward pass may always have this much scratch, and else one state for each input element.
SMALL_SCRATCH = 1 << 20
# More than this outgrows a CPU's last cache, and the allocator maps it anew for each call.
_CACHED_SCRATCH = 32 << 20
_MOSTLY_PADDING = 16
# A global window this short is worth a network of its own, which needs it to be regular.
_SORTED_TAPS = 32


class Fusion(NamedTuple):
    """Work that is done as an array is read or written.

    Any rule that uses the array is first `wrap`ped, and the wrapper may also use `buffers`.
    """

    wrap: Callable[[Rule], Rule]
    buffers: "Buffers"


class Buffer(NamedTuple):
    """An array of a job, or a temporary one in its scratch."""

    ref: BufferRef
    layout: Layout
    fusion: Fusion | None = None

    def part(self, dim: int, number: int, count: int) -> "Buffer":
        """One of `count` equal parts of the array along a dimension."""
        size = self.layout.shape[dim] // count
        return self.cropped({dim: range(number * size, (number + 1) * size)})

    def cropped(self, ranges: Mapping[int, range]) -> "Buffer":
        """The elements in those ranges along some dimensions."""
        shape, strides, _ = self.layout
        sizes = [len(ranges[dim]) if dim in ranges else size for dim, size in enumerate(shape)]
        distance = sum(each.start * strides[dim] for dim, each in ranges.items())
        steps = [n * ranges[dim].step if dim in ranges else n for dim, n in enumerate(strides)]
        return Buffer(
            self.ref.moved(distance), Layout(tuple(sizes), tuple(steps), self.layout.dtype)
        )

    def broadcast(self, shape: tuple[int, ...]) -> "Buffer":
        strides = tuple(self.stride(dim, uniform=True) for dim in range(len(shape)))
        return Buffer(self.ref, Layout(shape, strides, self.layout.dtype))

    def fused(self, wrap: Callable[[Rule], Rule], buffers: "Buffers") -> "Buffer":
        """The array with one more fusion, whose wrapper lies inside that of any it has."""
        outer = self.fusion or Fusion(lambda rule: rule, {})
        both = Fusion(lambda rule: outer.wrap(wrap(rule)), outer.buffers | buffers)
        return self._replace(fusion=both)

    def stride(self, dim: int, uniform: bool) -> int:
        """A `uniform` operand is broadcast along the dimensions in which it has one element."""
        return 0 if uniform and self.layout.shape[dim] == 1 else self.layout.strides[dim]


Buffers = dict[str, Buffer]

Bordered = Iterable[tuple[int, tuple[Access, Pooled]]]
"""Dimensions whose border a pass resolves, each with its access and the axis that the rule sees."""


class Program:
    """The passes of a job as its lowering adds them, and the bytes of `scratch` that they need.

    Loops nest in `order`, and temporary arrays lie in that order too.
    """

    is_chain = False
    """Whether the passes become one kernel, in which each must span the whole arrays."""

    def __init__(self, device: Device, order: Order) -> None:
        self.device, self.order = device, order
        self.steps: list[Step] = []
        self.scratch = 0
        self._temporaries = Scratch(align=device.align)

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """A new dense array in the scratch."""
        ref = self._temporaries.ref(math.prod(shape) * dtype.size)
        self.scratch = max(self.scratch, self._temporaries.size)
        return Buffer(ref, dense(shape, self.order, dtype))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Later temporaries reuse the scratch of those that are made within it."""
        size = self._temporaries.size
        yield
        self._temporaries.size = size

    def map(
        self,
        rule: Rule,
        shape: tuple[int, ...],
        counted: tuple[int, ...] = (),
        /,
        **buffers: Buffer,
    ) -> None:
        """Add a pass with no windows, whose rule knows where it is along the `counted` dims."""
        axes = {
            dim: (None, Pooled.of(Windows(shape[dim], shape[dim], 1), rank))
            for rank, dim in enumerate(counted)
        }
        self._add(self._loop_nest(rule, shape, shape, axes, buffers))

    def map_outputs(self, rule: Rule, problem: Problem, **buffers: Buffer) -> None:
        """Add a pass over the problem's outputs alone, whose rule knows each one's window."""
        axes = {dim: (None, pooled) for dim, pooled in _pooled(problem, rule).items()}
        self._add(self._loop_nest(rule, problem.out_shape, problem.out_shape, axes, buffers))

    def forward(
        self, rule: Rule, problem: Problem, bordered: Bordered = (), /, **buffers: Buffer
    ) -> None:
        """Add a pass from the problem's inputs to its outputs."""
        rule, buffers = _wrapped(rule, buffers)
        if problem.borders:
            borders.forward(self, rule, problem, buffers)
            return
        axes: dict[int, tuple[Access, Pooled]] = {
            dim: (Taps(pooled), pooled) for dim, pooled in _pooled(problem, rule).items()
        }
        axes.update(bordered)
        stencil = self._loop_nest(rule, problem.shape, problem.out_shape, axes, buffers)
        states = math.prod(problem.shape) * rule.state_bytes
        self._add(stencil, max(states + Scratch.slack(rule), SMALL_SCRATCH))

    def backward(
        self, rule: Rule, problem: Problem, bordered: Bordered = (), /, **buffers: Buffer
    ) -> None:
        """Add a pass from the problem's outputs to its inputs."""
        rule, buffers = _wrapped(rule, buffers)
        if problem.borders:
            borders.backward(self, rule, problem, buffers)
            return
        axes = {
            dim: (borders.backward_access(entry, rule), entry)
            for dim, entry in _pooled(problem, rule).items()
        }
        axes.update(bordered)
        self._add(self._loop_nest(rule, problem.out_shape, problem.shape, axes, buffers))

    def along(
        self,
        rule: Rule,
        sources: tuple[int, ...],
        targets: tuple[int, ...],
        accesses: Mapping[int, Access],
        /,
        **buffers: Buffer,
    ) -> None:
        """Add one pass between two shapes, which has those accesses along some dimensions."""
        axes = {dim: (access, access.pooled) for dim, access in accesses.items()}
        stencil = self._loop_nest(rule, sources, targets, axes, buffers).canonicalised()
        self.steps.append(Step(stencil, self.device))

    def reduce(
        self, rule: Rule, shape: tuple[int, ...], kept: tuple[int, ...], /, **buffers: Buffer
    ) -> None:
        """Add the passes that reduce `shape` to `kept`, which has 1 for each reduced dimension."""
        stencil = self._loop_nest(rule, shape, kept, {}, buffers)
        # As few runs as the strides allow: a long one splits into parts that fill any device.
        runs: list[Dim] = []
        for dim in [each for each in stencil.dims if each.sources > 1]:
            if runs and runs[-1].targets == dim.targets == 1 and stencil.continues(runs[-1], dim):
                dim = replace(dim, sources=runs.pop().sources * dim.sources)
            runs.append(dim)
        for rank, dim in enumerate(runs):
            if dim.targets == 1:
                pooled = Pooled.of(Bins(dim.sources, Static(1)), rank)
                runs[rank] = replace(dim, access=Taps(pooled), pooled=pooled)
        stencil = replace(stencil, dims=tuple(runs)).canonicalised()
        for each in by_axis(stencil, self._temporaries) if len(stencil.windowed) > 1 else [stencil]:
            self._add(each)

    def chain(self, add: Callable[["Program"], None]) -> bool:
        """Add the passes that `add` makes as one kernel, and say whether a schedule took them.

        Their temporaries then never leave the chip, so no other pass may use those. If no schedule
        takes them, nothing is added.
        """
        recorder = _Recorder(self.device, self.order)
        add(recorder)
        if recorder.steps:
            return False
        for schedule in self.device.schedules:
            if schedule.fit_chain:
                kernel = schedule.fit_chain(recorder.passes, self.device.hardware)
                if not isinstance(kernel, str):
                    self.steps.append(ChainStep(schedule.name, kernel))
                    return True
        return False

    def _add(self, stencil: Stencil, allowed: float = math.inf) -> None:
        """Add a stencil, in the fewest slices whose passes need at most `allowed` bytes."""
        start, device, stencil = self._temporaries.size, self.device, stencil.canonicalised()
        for slices in slicings(stencil):
            pipeline = Pipeline.of(slices, device, start)
            if pipeline.fits(allowed):
                break
        else:
            # One pass needs none, and is quick enough if few of its taps are real.
            sparse = stencil.targets > _MOSTLY_PADDING * math.prod(d.sources for d in stencil.dims)
            pipeline = (
                Pipeline([stencil], device) if sparse else Pipeline.of([stencil], device, start)
            )
        if allowed < math.inf and pipeline.scratch > _CACHED_SCRATCH and not device.target.is_gpu:
            # Narrower rows may fit a chain's rings, and then no state goes to main memory.
            wide = (Pipeline.of(slices, device, start) for slices in wide_slicings(stencil))
            pipeline = next((each for each in wide if not each.scratch), pipeline)
        self.steps += pipeline.steps
        self.scratch = max(self.scratch, start + pipeline.scratch)

    def _loop_nest(
        self,
        rule: Rule,
        sources: tuple[int, ...],
        targets: tuple[int, ...],
        axes: Mapping[int, tuple[Access | None, Pooled]],
        buffers: Buffers,
    ) -> Stencil:
        """The stencil with a loop for each of the arrays' dimensions."""
        rule, buffers = _wrapped(rule, buffers)
        used = [(buffers[operand.name], operand.is_uniform) for operand in rule.operands]
        dims = tuple(
            Dim(
                sources[dim],
                targets[dim],
                tuple(buffer.stride(dim, uniform) for buffer, uniform in used),
                *axes.get(dim, (None, None)),
            )
            for dim in self.order
        )
        return Stencil(rule, dims, tuple(buffer.ref for buffer, _ in used))


class _Recorder(Program):
    """A program that only collects `passes`, with a loop for each of the arrays' dimensions.

    Its temporaries lie in the slot `WORKSPACE`, and a schedule will find them a place.
    """

    is_chain = True

    def __init__(self, device: Device, order: Order) -> None:
        super().__init__(device, order)
        self.passes: list[Stencil] = []

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        buffer = super().temporary(shape, dtype)
        return buffer._replace(ref=replace(buffer.ref, slot=WORKSPACE))

    def chain(self, add: Callable[[Program], None]) -> bool:
        add(self)
        return True

    def _add(self, stencil: Stencil, allowed: float = math.inf) -> None:
        self.passes.append(stencil)


def _wrapped(rule: Rule, buffers: Buffers) -> tuple[Rule, Buffers]:
    """The rule inside its operands' fusions, and its buffers, which then have none."""
    for fusion in filter(None, [buffers[operand.name].fusion for operand in rule.operands]):
        rule, buffers = fusion.wrap(rule), buffers | fusion.buffers
    return rule, {name: buffers[name]._replace(fusion=None) for name, _, _ in rule.operands}


def _pooled(problem: Problem, rule: Rule) -> dict[int, Pooled]:
    """The problem's axes by dimension, without those that the rule would not notice."""
    pooled = {}
    for rank, (dim, axis) in enumerate(zip(problem.dims, problem.axes, strict=True)):
        axis = axis if rule.pivot_taps else axis.simplified()  # a pivot needs regular windows
        if axis.is_global and rule.whole_window and problem.volume <= _SORTED_TAPS:
            axis = Windows(axis.size, 1, axis.size, axis.size)
        elif axis.is_global:
            axis = replace(axis, out=Static(1))
        unchanged = axis == Windows(axis.size, axis.size, 1)
        if not unchanged or (rule.numbering == "plane" and axis.size > 1):
            pooled[dim] = Pooled.of(axis, rank)
    return pooled
