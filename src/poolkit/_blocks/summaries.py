"""How each associative reduction summarises some of a window's elements, and merges summaries."""

import functools
import math
from dataclasses import replace

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem.axis import Windows
from poolkit._problem.dtypes import BOOL, FLOAT64, INT64, DType, as_dtype
from poolkit._problem.jobs import Forward, Indices, Spec
from poolkit._problem.problem import Problem, Reduction
from poolkit._problem.prologue import FusedForward, Prologue

Summary = list[Array]
"""Arrays with one entry for each output."""

# Integers below this add up in float64, and then divide, with no false tie.
_EXACT = 1 << 51

_KNOWN_OPTIONS = "skip_nan", "divisor", "p", "masked", "cval", "min_count", "empty", "ddof"


def _pooled(
    part: Problem,
    reduction: Reduction,
    result: DType,
    x: Array,
    where: Array | None,
    indices: Indices | None = None,
) -> list[Array]:
    """Any reduction of any array, over the windows of `part`."""
    problem = replace(part, reduction=reduction, dtype=as_dtype(x.dtype, "x"), result=result)
    job = Forward(problem, indices)
    if where is None:
        return _engine.run(job, x)
    mask = Spec("where", where.shape, BOOL)
    return _engine.run(FusedForward.of(job, Prologue(mask=mask)), x, where)


class Summariser:
    """The arithmetic of one job's partial results.

    A summary is the reduction's own arrays, with any indices second, and then any count.
    """

    def __init__(self, job: Forward) -> None:
        self.job, self.problem, self.reduction = job, job.problem, job.problem.reduction
        self.leaves_out = self.reduction.masked or self.problem.skips_nan

    @property
    def counts(self) -> bool:
        """Whether a summary has a count. Without one, the windows' lengths stand for it."""
        return self.leaves_out and self.reduction.least_count > 0

    def summary(self, part: Problem, x: Array, where: Array | None) -> Summary:
        """Of the windows of `part`, which are parts of the job's."""
        own = self._own(part, x, where)
        return [*own, self._count(part, self._kept(x, where), x)] if self.counts else own

    def merged(self, a: Summary, b: Summary) -> Summary:
        own = self._merged(a, b)
        return [*own, a[-1] + b[-1]] if self.counts else own

    def outputs(self, summary: Summary) -> list[Array]:
        """The job's outputs, from the summary of whole windows."""
        count = summary[-1] if self.counts else _lengths(self.problem, summary[0])
        outputs = [self._stored(self._values(summary, count))]
        outputs += summary[1 : len(self.job.outputs)]
        if not self.reduction.least_count:
            return outputs
        short = count < self.reduction.least_count
        empty = math.nan if self.reduction.empty is None else self.reduction.empty
        pairs = zip(outputs, (empty, -1), strict=False)
        return [numpy.where(short, numpy.full_like(each, blank), each) for each, blank in pairs]

    def _own(self, part: Problem, x: Array, where: Array | None) -> Summary:
        raise NotImplementedError

    def _merged(self, a: Summary, b: Summary) -> Summary:
        """The reduction's own arrays."""
        raise NotImplementedError

    def _values(self, summary: Summary, count: Array) -> Array:
        return summary[0]

    def _plain(self, kind: str) -> Reduction:
        return Reduction(kind, self.problem.skips_nan, p=self.reduction.p)

    def _kept(self, x: Array, where: Array | None) -> Array | None:
        if not self.problem.skips_nan:
            return where
        return x == x if where is None else where & (x == x)

    def _count(self, part: Problem, kept: Array | None, like: Array) -> Array:
        if kept is None:
            return numpy.broadcast_to(_lengths(part, like), part.out_shape)
        return _pooled(part, Reduction("sum"), INT64, kept, None)[0]

    def _stored(self, values: Array) -> Array:
        result = self.problem.result
        if result.is_float or values.dtype == result.numpy:
            return values.astype(result.numpy, copy=False)
        # A sum of one element rounds and saturates as the kernel of the whole would.
        flat = Windows(values.size, values.size, 1)
        problem = Problem((values.size,), (0,), (flat,), Reduction("sum"), FLOAT64, result)
        return _engine.run(Forward(problem), values.ravel())[0].reshape(values.shape)


class _Extremum(Summariser):
    def _own(self, part: Problem, x: Array, where: Array | None) -> Summary:
        reduction = self._plain(self.reduction.kind)
        return _pooled(part, reduction, part.result, x, where, self.job.indices)

    def _merged(self, a: Summary, b: Summary) -> Summary:
        is_max = self.reduction.kind == "max"
        if self.reduction.skip_nan:
            best = (numpy.fmax if is_max else numpy.fmin)(a[0], b[0])
        else:
            best = (numpy.maximum if is_max else numpy.minimum)(a[0], b[0])
        if not self.job.indices:
            return [best]
        a_wins, b_wins = [(at >= 0) & ((y == best) | (y != y)) for y, at, *_ in (a, b)]
        b_is_first = b_wins & ~(a_wins & (a[1] < b[1]))
        return [best, numpy.where(b_is_first, b[1], a[1])]


class _Sum(Summariser):
    def _own(self, part: Problem, x: Array, where: Array | None) -> Summary:
        wraps = self.reduction.kind == "sum" and not (part.dtype.is_float or part.result.is_float)
        return _pooled(part, self._plain("sum"), part.result if wraps else FLOAT64, x, where)

    def _merged(self, a: Summary, b: Summary) -> Summary:
        return [a[0] + b[0]]


class _Mean(_Sum):
    @property
    def counts(self) -> bool:
        return self.leaves_out

    def _values(self, summary: Summary, count: Array) -> Array:
        divisor = self.reduction.divisor
        mean = summary[0] / (count if isinstance(divisor, str) else divisor)
        return numpy.where(count == 0, math.nan, mean)


class _Norm(Summariser):
    def _own(self, part: Problem, x: Array, where: Array | None) -> Summary:
        return _pooled(part, self._plain("lp"), FLOAT64, x, where)

    def _merged(self, a: Summary, b: Summary) -> Summary:
        high, low, p = numpy.maximum(a[0], b[0]), numpy.minimum(a[0], b[0]), self.reduction.p
        norm = high * (1 + (low / high) ** p) ** (1 / p)
        return [numpy.where((high > 0) & (high < math.inf), norm, high)]


class _Spread(Summariser):
    """The sum of squared deviations, and the mean as a pivot and a rest.

    One float64 would lose the difference between two means that have a large offset in common.
    """

    @property
    def counts(self) -> bool:
        return True

    @numpy.errstate(all="ignore")
    def summary(self, part: Problem, x: Array, where: Array | None) -> Summary:
        kept = self._kept(x, where)
        count = self._count(part, kept, x)
        squares = _pooled(part, Reduction("var"), FLOAT64, x, kept)[0] * count
        high, *low = [_pooled(part, Reduction("sum"), FLOAT64, each, kept)[0] for each in _split(x)]
        pivot = _leading_bits(high / count)
        return [squares, pivot, (high - count * pivot + sum(low)) / count, count]

    def _merged(self, a: Summary, b: Summary) -> Summary:
        step, share = (b[1] - a[1]) + (b[2] - a[2]), b[3] / (a[3] + b[3])
        both = a[0] + b[0] + step * step * a[3] * share, a[1], a[2] + step * share
        return [
            numpy.where(a[3] == 0, of_b, numpy.where(b[3] == 0, of_a, of_both))
            for of_a, of_b, of_both in zip(a, b, both, strict=False)
        ]

    def _values(self, summary: Summary, count: Array) -> Array:
        freedom = count - self.reduction.ddof
        variance = numpy.where(freedom > 0, summary[0] / freedom, math.nan)
        return numpy.sqrt(variance) if self.reduction.kind == "std" else variance


def _leading_bits(values: Array) -> Array:
    """Float64s cut to 26 bits, of which a chunk's worth of like size adds up exactly."""
    return (values.view("int64") & -(1 << 27)).view("float64")


def _split(x: Array) -> list[Array]:
    """Arrays that add up to x, and whose sums in float64 lose nothing to an offset."""
    if x.itemsize < 8:
        return [x]
    # Shrinking keeps the largest integers from rounding up and out of their type.
    high = _leading_bits(x * (1 - 2.0**-30)).astype(x.dtype.name, copy=False)
    return [high, x - high]


def _lengths(problem: Problem, like: Array) -> Array:
    """How many elements each window has, in a shape that broadcasts to y's."""
    each_axis = []
    for dim, axis in zip(problem.dims, problem.axes, strict=True):
        shape = [-1 if each == dim else 1 for each in range(len(problem.shape))]
        each_axis.append(numpy.reshape(axis.taps(numpy.arange(axis.out)), shape))
    return numpy.asarray(functools.reduce(numpy.multiply, each_axis), like=like)


_SUMMARISERS = {
    "max": _Extremum,
    "min": _Extremum,
    "sum": _Sum,
    "avg": _Mean,
    "lp": _Norm,
    "var": _Spread,
    "std": _Spread,
}


def summariser(job: Forward) -> Summariser | None:
    """None if partial results would not give the job's answer, or its options are unknown here."""
    problem, reduction = job.problem, job.problem.reduction
    known = Reduction(reduction.kind, **{name: getattr(reduction, name) for name in _KNOWN_OPTIONS})
    if reduction != known or reduction.kind not in _SUMMARISERS:
        return None
    is_whole = not (problem.dtype.is_float or problem.result.is_float)
    if reduction.kind == "avg" and is_whole and problem.dtype.largest * problem.volume >= _EXACT:
        return None
    return _SUMMARISERS[reduction.kind](job)
