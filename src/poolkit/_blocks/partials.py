"""Partial results: each part of a block is summarised where it lies, and the summaries merged."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem.axis import Axis, Bins, Windows
from poolkit._problem.jobs import Forward
from poolkit._problem.problem import Reduction
from poolkit._problem.prologue import FusedForward

from .block import Block, Region, cropped, moved_indices
from .summaries import Summariser, Summary


class Partial(NamedTuple):
    """A summary for the region `outputs` of a block's result."""

    outputs: Region
    summary: Summary


class _Run(NamedTuple):
    """What a part holds of the windows of some `outputs`: an `axis` that begins at `start`."""

    outputs: slice
    start: int
    axis: Axis


def outputs_over(axis: Axis, place: slice) -> range:
    """The outputs whose windows have elements in `place`."""
    first = _ending_by(axis, place.start)
    return range(first, bisect.bisect_left(range(axis.out), place.stop, key=axis.start))


def _ending_by(axis: Axis, stop: int) -> int:
    """How many windows have no element from `stop` on."""
    return bisect.bisect_right(range(axis.out), stop, key=lambda o: axis.start(o) + axis.taps(o))


def _runs(axis: Axis, place: slice) -> Iterator[_Run]:
    """Whole periods of windows make one run, and each other window its own."""
    outputs, period = outputs_over(axis, place), axis.period[1]
    output, inside = outputs.start, _ending_by(axis, place.stop)
    while output < outputs.stop:
        start, count = axis.start(output), (inside - output) // period * period
        if output % period == 0 and start >= place.start and count > 0:
            start, part = axis.cropped(output, count)
        else:
            stop = min(start + axis.taps(output), place.stop)
            start = max(start, place.start)
            part = Bins(stop - start, 1)
        yield _Run(slice(output, output + part.out), start, part)
        output += part.out


@dataclass(frozen=True)
class Partials:
    """The steps of one block, which has `axes`: one for every dimension."""

    block: Block
    axes: tuple[Axis, ...]
    summariser: Summariser

    def summarised(self, place: Region, taken: Sequence[Region], *parts: Array) -> Partial:
        """The partial result of the elements at `place`, from a part of each input."""
        job, whole = self.block.job, self.block.job.problem
        x, *operands = [part[region] for part, region in zip(parts, taken, strict=True)]
        where = numpy.broadcast_to(operands.pop(), x.shape) if whole.reduction.masked else None
        if isinstance(job, FusedForward):
            x = _after_prologue(job, x, operands)
        runs = [
            list(_runs(axis, at)) if dim in whole.dims else [_Run(at, 0, axis)]
            for dim, (axis, at) in enumerate(zip(self.axes, place, strict=True))
        ]
        outputs = tuple(slice(along[0].outputs.start, along[-1].outputs.stop) for along in runs)
        result: Summary = []
        for box in itertools.product(*runs):
            part = cropped(Forward(whole), [run.axis for run in box]).problem
            inputs = [slice(run.start, run.start + run.axis.size) for run in box]
            region = _within(inputs, place)
            mask = None if where is None else where[region]
            summary = self.summariser.summary(part, x[region], mask)
            if job.indices:
                summary[1] = moved_indices(summary[1], part, [run.start for run in box], whole)
            result = result or _allocated(summary, outputs)
            _assign(result, _within([run.outputs for run in box], outputs), summary)
        return Partial(outputs, result)

    @numpy.errstate(all="ignore")
    def merged(self, dim: int, *partials: Partial) -> Partial:
        """One for the partial results of consecutive parts along `dim`."""

        def along(start: int, stop: int) -> Region:
            common = partials[0].outputs
            return *common[:dim], slice(start, stop), *common[dim + 1 :]

        done = partials[0].outputs[dim].start
        outputs = along(done, partials[-1].outputs[dim].stop)
        result = _allocated(partials[0].summary, outputs)
        for own, summary in partials:
            done = max(done, own[dim].start)
            shared, new = along(own[dim].start, done), along(done, own[dim].stop)
            old = _cut(result, _within(shared, outputs))
            merged = self.summariser.merged(old, _cut(summary, _within(shared, own)))
            _assign(result, _within(shared, outputs), merged)
            _assign(result, _within(new, outputs), _cut(summary, _within(new, own)))
            done = own[dim].stop
        return Partial(outputs, result)

    @numpy.errstate(all="ignore")
    def finished(self, partial: Partial) -> Array:
        """The block's results, from the partial result of all its parts."""
        return self.block.results(*self.summariser.outputs(partial.summary))


def _after_prologue(job: FusedForward, x: Array, operands: Sequence[Array]) -> Array:
    """The elements that are pooled, as the maxima of windows of one."""
    if not (operands or job.prologue.activation):
        return x
    problem = replace(job.problem, reduction=Reduction("max"), result=job.problem.dtype)
    job = replace(job, problem=problem, indices=None, prologue=replace(job.prologue, mask=None))
    return _engine.run(cropped(job, [Windows(n, n, 1) for n in x.shape]), x, *operands)[0]


def _within(region: Sequence[slice], outer: Region) -> Region:
    """A region, counted from the corner of one that holds it."""
    pairs = zip(region, outer, strict=True)
    return tuple(slice(each.start - at.start, each.stop - at.start) for each, at in pairs)


def _allocated(like: Summary, region: Region) -> Summary:
    shape = tuple(each.stop - each.start for each in region)
    return [numpy.empty_like(array, shape=shape, order="C") for array in like]


def _cut(summary: Summary, region: Region) -> Summary:
    return [array[region] for array in summary]


def _assign(target: Summary, region: Region, summary: Summary) -> None:
    for array, values in zip(target, summary, strict=True):
        array[region] = values
