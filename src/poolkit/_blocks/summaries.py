"""How each associative reduction summarises some of a window's elements, and merges summaries."""

import functools
import math
from dataclasses import replace

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem.axis import Windows
from poolkit._problem.dtypes import BOOL, FLOAT64, INT64
from poolkit._problem.jobs import Forward
from poolkit._problem.problem import Problem, Reduction

Summary = list[Array]
"""Arrays with one entry for each output."""

# Integers below this add up in float64, and then divide, with no false tie.
_EXACT = 1 << 51


class Summariser:
    """The arithmetic of one job's partial results."""

    def __init__(self, job: Forward) -> None:
        self.job, self.problem, self.reduction = job, job.problem, job.problem.reduction

    def summary(self, part: Problem, x: Array) -> Summary:
        """Of the windows of `part`, which are parts of the job's. Any indices come second."""
        raise NotImplementedError

    def merged(self, a: Summary, b: Summary) -> Summary:
        raise NotImplementedError

    def outputs(self, summary: Summary) -> list[Array]:
        """The job's outputs, from the summary of whole windows."""
        return [self._stored(summary[0])]

    def _stored(self, values: Array) -> Array:
        result = self.problem.result
        if result.is_float or values.dtype == result.numpy:
            return values.astype(result.numpy, copy=False)
        # A sum of one element rounds and saturates as the kernel of the whole would.
        flat = Windows(values.size, values.size, 1)
        problem = Problem((values.size,), (0,), (flat,), Reduction("sum"), FLOAT64, result)
        return _engine.run(Forward(problem), values.ravel())[0].reshape(values.shape)


class _Extremum(Summariser):
    def summary(self, part: Problem, x: Array) -> Summary:
        return _engine.run(Forward(part, self.job.indices), x)

    def merged(self, a: Summary, b: Summary) -> Summary:
        is_max = self.reduction.kind == "max"
        if self.reduction.skip_nan:
            best = (numpy.fmax if is_max else numpy.fmin)(a[0], b[0])
        else:
            best = (numpy.maximum if is_max else numpy.minimum)(a[0], b[0])
        if not self.job.indices:
            return [best]
        a_wins, b_wins = [(at >= 0) & ((y == best) | (y != y)) for y, at in (a, b)]
        first = b_wins & ~(a_wins & (a[1] < b[1]))
        return [best, numpy.where(first, b[1], a[1])]

    def outputs(self, summary: Summary) -> list[Array]:
        return summary


class _Sum(Summariser):
    def summary(self, part: Problem, x: Array) -> Summary:
        wraps = not (part.dtype.is_float or part.result.is_float)
        return _engine.run(Forward(part if wraps else replace(part, result=FLOAT64)), x)

    def merged(self, a: Summary, b: Summary) -> Summary:
        return [mine + other for mine, other in zip(a, b, strict=True)]


class _Mean(_Sum):
    """A total, and a count unless the windows' lengths tell it."""

    def summary(self, part: Problem, x: Array) -> Summary:
        total = replace(part, reduction=Reduction("sum", part.skips_nan), result=FLOAT64)
        summary = _engine.run(Forward(total), x)
        if part.skips_nan:
            count = replace(part, reduction=Reduction("sum"), dtype=BOOL, result=INT64)
            summary += _engine.run(Forward(count), x == x)
        return summary

    def outputs(self, summary: Summary) -> list[Array]:
        total, divisor = summary[0], self.reduction.divisor
        count = summary[1] if self.problem.skips_nan else _lengths(self.problem, total)
        mean = total / (count if isinstance(divisor, str) else divisor)
        return [self._stored(numpy.where(count == 0, math.nan, mean))]


class _Norm(Summariser):
    def summary(self, part: Problem, x: Array) -> Summary:
        return _engine.run(Forward(replace(part, result=FLOAT64)), x)

    def merged(self, a: Summary, b: Summary) -> Summary:
        high, low, p = numpy.maximum(a[0], b[0]), numpy.minimum(a[0], b[0]), self.reduction.p
        norm = high * (1 + (low / high) ** p) ** (1 / p)
        return [numpy.where((high > 0) & (high < math.inf), norm, high)]


def _lengths(problem: Problem, like: Array) -> Array:
    """How many elements each window has, in a shape that broadcasts to y's."""
    each_axis = []
    for dim, axis in zip(problem.dims, problem.axes, strict=True):
        shape = [-1 if each == dim else 1 for each in range(len(problem.shape))]
        each_axis.append(numpy.reshape(axis.taps(numpy.arange(axis.out)), shape))
    return numpy.asarray(functools.reduce(numpy.multiply, each_axis), like=like)


_SUMMARISERS = {"max": _Extremum, "min": _Extremum, "sum": _Sum, "avg": _Mean, "lp": _Norm}


def summariser(job: Forward) -> Summariser | None:
    """None if partial results would not give the job's answer, or its options are unknown here."""
    problem, reduction = job.problem, job.problem.reduction
    known = Reduction(reduction.kind, reduction.skip_nan, reduction.divisor, reduction.p)
    if reduction != known or reduction.kind not in _SUMMARISERS:
        return None
    is_whole = not (problem.dtype.is_float or problem.result.is_float)
    if reduction.kind == "avg" and is_whole and problem.dtype.largest * problem.volume >= _EXACT:
        return None
    return _SUMMARISERS[reduction.kind](job)
