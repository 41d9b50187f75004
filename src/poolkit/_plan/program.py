"""The passes of one job, and the scratch memory between them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from poolkit._problem.axis import Windows
from poolkit._problem.dtypes import DType
from poolkit._problem.layout import Layout, Order, dense
from poolkit._problem.problem import Problem
from poolkit._stencil.access import Access, Pooled, Taps, TransposedTaps
from poolkit._stencil.parameters import Static
from poolkit._stencil.passes import Scratch
from poolkit._stencil.rule import Rule
from poolkit._stencil.stencil import SCRATCH, BufferRef, Dim, Stencil
from poolkit._tiles.device import Device

from .pipeline import Pipeline
from .slices import slicings
from .step import Step

# A forward pass may always have this much scratch, and else one state for each input element.
SMALL_SCRATCH = 1 << 20
_MOSTLY_PADDING = 16


class Buffer(NamedTuple):
    """An array of a job, or a temporary one in its scratch."""

    ref: BufferRef
    layout: Layout


Buffers = dict[str, Buffer]


class Program:
    """The passes of a job as its lowering adds them, and the bytes of `scratch` that they need.

    Loops nest in `order`, and temporary arrays lie in that order too.
    """

    def __init__(self, device: Device, align: int, order: Order) -> None:
        self.device, self.order, self._align = device, order, align
        self.steps: list[Step] = []
        self.scratch = 0
        self._temporaries = Scratch()

    def temporary(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """A new dense array in the scratch."""
        offset = self._temporaries.take(math.prod(shape) * dtype.size)
        self.scratch = max(self.scratch, self._temporaries.size)
        return Buffer(BufferRef(SCRATCH, offset), dense(shape, self.order, dtype))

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
        self._add(self._stencil(rule, shape, shape, axes, buffers))

    def map_outputs(self, rule: Rule, problem: Problem, **buffers: Buffer) -> None:
        """Add a pass over the problem's outputs alone, whose rule knows each one's window."""
        axes = {dim: (None, pooled) for dim, pooled in _pooled(problem, rule).items()}
        self._add(self._stencil(rule, problem.out_shape, problem.out_shape, axes, buffers))

    def forward(self, rule: Rule, problem: Problem, **buffers: Buffer) -> None:
        """Add a pass from the problem's inputs to its outputs."""
        axes = {dim: (Taps(pooled), pooled) for dim, pooled in _pooled(problem, rule).items()}
        stencil = self._stencil(rule, problem.shape, problem.out_shape, axes, buffers)
        states = math.prod(problem.shape) * rule.state_bytes
        self._add(stencil, max(states + Scratch.slack(rule), SMALL_SCRATCH))

    def backward(self, rule: Rule, problem: Problem, **buffers: Buffer) -> None:
        """Add a pass from the problem's outputs to its inputs."""
        axes = {
            dim: (_backward_access(entry, rule), entry)
            for dim, entry in _pooled(problem, rule).items()
        }
        self._add(self._stencil(rule, problem.out_shape, problem.shape, axes, buffers))

    def _add(self, stencil: Stencil, allowed: float = math.inf) -> None:
        """Add a stencil, in the fewest slices whose passes need at most `allowed` bytes."""
        start, device = self._temporaries.size, self.device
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
        self.steps += pipeline.steps
        self.scratch = max(self.scratch, start + pipeline.scratch)

    def _stencil(
        self,
        rule: Rule,
        sources: tuple[int, ...],
        targets: tuple[int, ...],
        axes: Mapping[int, tuple[Access | None, Pooled]],
        buffers: Buffers,
    ) -> Stencil:
        used = [buffers[operand.name] for operand in rule.operands]
        dims = tuple(
            Dim(
                sources[dim],
                targets[dim],
                tuple(buffer.layout.strides[dim] for buffer in used),
                *axes.get(dim, (None, None)),
            )
            for dim in self.order
        )
        return Stencil(
            rule, dims, tuple(buffer.ref for buffer in used), self._align
        ).canonicalised()


def _pooled(problem: Problem, rule: Rule) -> dict[int, Pooled]:
    """The problem's axes by dimension, without those that the rule would not notice."""
    pooled = {}
    for rank, (dim, axis) in enumerate(zip(problem.dims, problem.axes, strict=True)):
        axis = axis.simplified()
        if axis.is_global:
            axis = replace(axis, out=Static(1))
        unchanged = axis == Windows(axis.size, axis.size, 1)
        if not unchanged or (rule.numbering == "plane" and axis.size > 1):
            pooled[dim] = Pooled.of(axis, rank)
    return pooled


def _backward_access(pooled: Pooled, rule: Rule) -> Access:
    windows = pooled.axis.regular
    if windows and windows.stride == 1 and rule.associative:
        # A forward access is open to every schedule.
        return Taps(Pooled.of(windows.mirrored(), pooled.rank))
    return TransposedTaps(pooled)
