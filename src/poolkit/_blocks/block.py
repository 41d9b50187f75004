"""One block of a job, and how its inputs are joined from parts of chunks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem.axis import Axis
from poolkit._problem.borders import REPEATING, repeated
from poolkit._problem.jobs import Forward
from poolkit._problem.problem import Problem
from poolkit._problem.prologue import FusedForward

Region = tuple[slice, ...]

Joint = tuple[tuple[Region, Region], ...]
"""For each part that an array is joined from, the region taken and its place."""


def cropped(job: Forward, axes: Sequence[Axis]) -> Forward:
    """The job of a block that has these axes, one for every dimension.

    Such a block already holds the elements that its borders repeat.
    """
    shape = tuple(axis.size for axis in axes)
    problem = replace(job.problem, shape=shape, axes=tuple(axes[dim] for dim in job.problem.dims))
    borders = tuple(None if mode in REPEATING else mode for mode in problem.borders)
    job = replace(job, problem=replace(problem, borders=borders if any(borders) else ()))
    if isinstance(job, FusedForward):
        return replace(job, prologue=job.prologue.cropped(shape))
    return job


def moved_indices(indices: Array, part: Problem, origin: Sequence[int], whole: Problem) -> Array:
    """Indices into the pooled axes of `whole`, from those into a `part` that lies at `origin`."""
    moved, rest, step = 0, indices, 1
    for dim, mode in reversed([*itertools.zip_longest(whole.dims, whole.borders)]):
        rest, place = divmod(rest, part.shape[dim])
        place += origin[dim]
        moved += (repeated(mode, place, whole.shape[dim]) if mode in REPEATING else place) * step
        step *= whole.shape[dim]
    return numpy.where(indices < 0, indices, moved)


@dataclass(frozen=True)
class Block:
    """The job of one block of `whole`, which lies at `origin`."""

    job: Forward
    whole: Problem
    origin: tuple[int, ...]

    def results(self, y: Array, indices: Array | None = None) -> Array:
        """y, or (y, indices into the whole), from the block's own outputs."""
        if indices is None:
            return y
        return y, moved_indices(indices, self.job.problem, self.origin, self.whole)

    def gathered(self, joints: Sequence[Joint], *parts: Array) -> Array:
        """The results, from the parts of each input in turn."""
        inputs = []
        for spec, joint in zip(self.job.inputs, joints, strict=True):
            inputs.append(_joined(parts[: len(joint)], joint, spec.shape))
            parts = parts[len(joint) :]
        return self.results(*_engine.run(self.job, *inputs))


def _joined(parts: Sequence[Array], joint: Joint, shape: tuple[int, ...]) -> Array:
    taken, place = joint[0]
    if len(parts) == 1 and parts[0][taken].shape == shape:
        return parts[0][taken][tuple(slice(None, None, each.step) for each in place)]
    x = numpy.empty_like(parts[0], parts[0].dtype.newbyteorder("="), "C", shape=shape)
    for part, (taken, place) in zip(parts, joint, strict=True):
        x[place] = part[taken]
    return x
