"""The specification: pooling in plain NumPy, one window at a time.

It judges the kernels, so it shares no index arithmetic with them. It is never a fallback.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy

from ._problem.axis import Axis, Bins
from ._problem.dtypes import DType
from ._problem.problem import Problem

Array = Any


class _Window(NamedTuple):
    """A window's place in the output, and the indices of its real taps in row-major order.

    With a border, padding is real, and the index of `cval` is -1.
    """

    at: tuple[int, ...]
    in_plane: Array
    in_window: Array
    divisor: float


def _taps(axis: Axis, output: int) -> range:
    if isinstance(axis, Bins):
        bounds = (
            Fraction(output * axis.size, axis.out),
            Fraction((output + 1) * axis.size, axis.out),
        )
        return range(math.floor(bounds[0]), math.ceil(bounds[1]))
    first = output * axis.stride - axis.before
    return range(first, first + axis.window * axis.dilation, axis.dilation)


_NUMPY_MODES = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect", "wrap": "wrap"}


def _elements(axis: Axis, mode: str | None) -> tuple[int, Array]:
    """The first position that is real, and the element at each from there on."""
    elements = numpy.arange(axis.size)
    if not mode or isinstance(axis, Bins):
        return 0, elements
    sides = max(axis.before, 0), max(axis.after, 0)
    if mode == "constant":
        return -sides[0], numpy.pad(elements, sides, constant_values=-1)
    numpy_mode: Any = _NUMPY_MODES[mode]
    return -sides[0], numpy.pad(elements, sides, numpy_mode)


def _windows(problem: Problem) -> Iterator[_Window]:
    rule = problem.reduction.divisor
    extended = [_elements(*pair) for pair in itertools.zip_longest(problem.axes, problem.borders)]
    for at in itertools.product(*[range(axis.out) for axis in problem.axes]):
        in_plane = in_window = numpy.zeros(1, numpy.int64)
        counts = {"real": 1, "padded": 1, "window": 1}
        for axis, output, (first, elements) in zip(problem.axes, at, extended, strict=True):
            taps = numpy.array(_taps(axis, output))
            real = (taps >= first) & (taps < first + len(elements))
            read = elements[taps[real] - first]
            constant = numpy.logical_or.outer(in_plane < 0, read < 0)
            in_plane = numpy.where(
                constant, -1, numpy.add.outer(in_plane * axis.size, read)
            ).ravel()
            in_window = numpy.add.outer(in_window * axis.window, real.nonzero()[0]).ravel()
            counts["real"] *= int(real.sum())
            counts["padded"] *= int((taps < axis.size + getattr(axis, "after", 0)).sum())
            counts["window"] *= len(taps)
        yield _Window(at, in_plane, in_window, counts[rule] if isinstance(rule, str) else rule)


def _exact(array: Array) -> Array:
    """The array in long doubles or Python's integers."""
    if array.dtype.kind in "fV":
        return array.astype(numpy.float64).astype(numpy.longdouble)
    return array.astype(object)


def _planes(problem: Problem, array: Array) -> Array:
    """The array as a list of pooled planes, which are exact."""
    moved = numpy.moveaxis(_exact(numpy.asarray(array)), problem.dims, range(-len(problem.dims), 0))
    return moved.reshape(-1, *moved.shape[-len(problem.dims) :])


def _restored(problem: Problem, planes: Array, shape: tuple[int, ...]) -> Array:
    others = [size for dim, size in enumerate(shape) if dim not in problem.dims]
    moved = planes.reshape(*others, *[shape[dim] for dim in problem.dims])
    return numpy.moveaxis(moved, range(-len(problem.dims), 0), problem.dims)


def _flat(problem: Problem, x: Array) -> Array:
    return _planes(problem, x).reshape(-1, math.prod(axis.size for axis in problem.axes))


def _with_cval(problem: Problem, x: Array) -> Array:
    """The flat planes, each followed by `cval`, so that the index -1 reads it."""
    planes = _flat(problem, x)
    cval = problem.reduction.cval if "constant" in problem.borders else 0
    return numpy.hstack(
        [planes, numpy.full((len(planes), 1), _exact(numpy.array([cval], problem.dtype.numpy)))]
    )


def _masked_windows(
    problem: Problem, planes: Array, where: Array
) -> Iterator[tuple[Array, _Window, bool]]:
    """Each window, once for every set of planes that keep the same taps of it.

    It comes with those planes' numbers, has only those taps, and is short or not.
    """
    reduction, rows = problem.reduction, numpy.arange(len(planes))
    if not problem.counts:
        yield from ((rows, window, False) for window in _windows(problem))
        return
    kept = numpy.ones(planes.shape, bool)
    if reduction.masked:
        kept[:, :-1] = _flat(problem, numpy.broadcast_to(where, problem.shape))
    if reduction.skip_nan:
        kept &= planes == planes
    for window in _windows(problem):
        sets: dict[bytes, list[int]] = {}
        for row, taps in enumerate(kept[:, window.in_plane]):
            sets.setdefault(taps.tobytes(), []).append(row)
        for pattern, numbers in sets.items():
            taps = numpy.frombuffer(pattern, bool)
            count, lost = int(taps.sum()), int((~taps).sum())
            divisor = window.divisor - lost * isinstance(reduction.divisor, str)
            divisor = math.nan if lost and not count else divisor
            rest = _Window(window.at, window.in_plane[taps], window.in_window[taps], divisor)
            yield rows[numbers], rest, count < reduction.least_count


def _kept(problem: Problem, values: Array) -> Array:
    """The values with those that are skipped as 0."""
    return numpy.where(values != values, 0, values) if problem.reduction.skip_nan else values


def _extremes(problem: Problem, values: Array) -> tuple[Array, Array]:
    """Each row's max or min, and its column or -1."""
    reduction, dtype = problem.reduction, problem.dtype
    sign = -1 if reduction.kind == "min" else 1
    empty = -sign * math.inf if dtype.is_float else dtype.lowest if sign > 0 else dtype.largest
    best, column = numpy.full(len(values), empty, values.dtype), numpy.full(len(values), -1)
    if values.shape[1]:
        missing = values != values
        top = numpy.where(missing, -math.inf, sign * values).max(axis=1, keepdims=True)
        wins = (sign * values == top) & ~missing
        if not reduction.skip_nan:
            wins = numpy.where(missing.any(axis=1, keepdims=True), missing, wins)
        column = numpy.where(wins.any(axis=1), wins.argmax(axis=1), -1)
        best = values[numpy.arange(len(values)), column]
    if reduction.finite:
        lost = (column < 0) | (best <= dtype.lowest)
        best, column = numpy.where(lost, dtype.lowest, best), numpy.where(lost, -1, column)
    return best, column


def _extreme_values(problem: Problem, values: Array, window: _Window) -> Array:
    best = _extremes(problem, values)[0]
    all_skipped = problem.skips_nan and math.isnan(window.divisor) and not problem.reduction.finite
    return numpy.full_like(best, math.nan) if all_skipped else best


def _norms(problem: Problem, values: Array, window: _Window) -> Array:
    magnitudes = abs(_kept(problem, values)).astype(numpy.longdouble)
    top = magnitudes.max(axis=1, initial=0)
    if problem.reduction.selects:
        return top
    p = numpy.longdouble(problem.reduction.p)
    norms = top * ((magnitudes / top[:, None]) ** p).sum(axis=1) ** (1 / p)
    return numpy.where((top > 0) & numpy.isfinite(top), norms, top)


def _divisors(problem: Problem, values: Array, window: _Window) -> Array:
    reduction = problem.reduction
    skipped = (values != values).sum(axis=1) * reduction.skip_nan
    divisors = window.divisor - skipped * isinstance(reduction.divisor, str)
    return numpy.where((skipped > 0) & (skipped == values.shape[1]), math.nan, divisors)


def _sums(problem: Problem, values: Array, window: _Window) -> Array:
    return _kept(problem, values).sum(axis=1)


def _means(problem: Problem, values: Array, window: _Window) -> Array:
    totals = _sums(problem, values, window)
    if problem.dtype.is_float:
        return totals / _divisors(problem, values, window)
    return [
        Fraction(total) / Fraction(window.divisor) if abs(window.divisor) > 0 else math.nan
        for total in totals
    ]


def _deviations(values: Array) -> Array:
    """Each element less its row's mean. The first is subtracted beforehand, which is exact."""
    near = (values - values[:, :1]).astype(numpy.longdouble)
    return near - near.sum(axis=1, keepdims=True) / values.shape[1]


def _spreads(problem: Problem, values: Array, window: _Window) -> Array:
    freedom = values.shape[1] - problem.reduction.ddof
    variances = (_deviations(values) ** 2).sum(axis=1) / (freedom if freedom > 0 else math.nan)
    return numpy.sqrt(variances) if problem.reduction.kind == "std" else variances


def _spread_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    freedom = values.shape[1] - problem.reduction.ddof
    if freedom <= 0:
        return numpy.zeros_like(values)
    spreads, shares = _spreads(problem, values, window)[:, None], dy * _deviations(values) / freedom
    gradients = 2 * shares if problem.reduction.kind == "var" else shares / spreads
    return numpy.where(spreads != spreads, math.nan, numpy.where(spreads == 0, 0, gradients))


def _extreme_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    best, column = _extremes(problem, values)
    wins = numpy.arange(values.shape[1]) == column[:, None]
    return numpy.where(values == best[:, None] if problem.reduction.all_ties else wins, dy, 0)


def _norm_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    if problem.reduction.selects:
        signed = numpy.where(values == 0, 0, numpy.where(values < 0, -dy, dy))
        return _extreme_gradients(problem, abs(values), signed, window)
    norms, kept = _norms(problem, values, window)[:, None], _kept(problem, values)
    slopes = numpy.sign(kept) * (abs(kept) / norms) ** (problem.reduction.p - 1)
    return numpy.where(kept == 0, 0, numpy.where(numpy.isfinite(norms), dy * slopes, math.nan))


def _sum_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    return numpy.where((values != values) & problem.reduction.skip_nan, 0, dy)


def _mean_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    shares = dy / _divisors(problem, values, window)[:, None]
    return _sum_gradients(problem, values, shares, window)


def _picks(problem: Problem, row: Array) -> list[tuple[int, Fraction]]:
    """The columns that one window's quantile is made of, each with its weight."""
    reduction, missing = problem.reduction, row != row
    if missing.any() and not reduction.skip_nan:
        return [(missing.argmax(), Fraction(1))]
    columns = numpy.flatnonzero(~missing)[row[~missing].argsort(kind="stable")].tolist()
    if not columns:
        return []
    method: Any = reduction.method
    rank = numpy.quantile(numpy.arange(len(columns)), reduction.quantile, method=method)
    lower, weight = divmod(Fraction(rank.item()), 1)
    return [(columns[lower + n], share) for n, share in enumerate([1 - weight, weight]) if share]


def _quantiles(problem: Problem, values: Array, window: _Window) -> Array:
    def quantile(row: Array) -> Any:
        terms = [(row[column], weight) for column, weight in _picks(problem, row)]
        number = numpy.longdouble if problem.dtype.is_float else Fraction
        return sum(value * number(float(weight)) for value, weight in terms) if terms else math.nan

    return [quantile(row) for row in values]


def _quantile_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    gradients = numpy.zeros_like(values)
    for plane, row in enumerate(values):
        for column, weight in _picks(problem, row):
            gradients[plane, column] = dy[plane, 0] * float(weight)
    return gradients


def _modes(problem: Problem, values: Array, window: _Window) -> Array:
    def mode(row: Array) -> Any:
        kept = row[row == row]
        if not len(kept) or (len(kept) < len(row) and not problem.reduction.skip_nan):
            return math.nan
        return min(statistics.multimode(kept))

    return [mode(row) for row in values]


def _no_gradients(problem: Problem, values: Array, dy: Array, window: _Window) -> Array:
    raise TypeError(f"{problem.reduction.kind} pooling has no gradient")


class _Definition(NamedTuple):
    """A reduction of one window in every plane. `values` has a row a plane and a column a tap.

    results(problem, values, window): one result a plane.
    gradients(problem, values, dy, window): what `dy`, a column, gives to each of the values.
    """

    results: Callable[[Problem, Array, _Window], Array]
    gradients: Callable[[Problem, Array, Array, _Window], Array]


_EXTREMUM = _Definition(_extreme_values, _extreme_gradients)
_SPREAD = _Definition(_spreads, _spread_gradients)
_DEFINITIONS = {
    "max": _EXTREMUM,
    "min": _EXTREMUM,
    "avg": _Definition(_means, _mean_gradients),
    "sum": _Definition(_sums, _sum_gradients),
    "lp": _Definition(_norms, _norm_gradients),
    "var": _SPREAD,
    "std": _SPREAD,
    "median": _Definition(_quantiles, _quantile_gradients),
    "quantile": _Definition(_quantiles, _quantile_gradients),
    "mode": _Definition(_modes, _no_gradients),
}


def _definition(problem: Problem) -> _Definition:
    kind = problem.reduction.kind
    if kind not in _DEFINITIONS:
        raise NotImplementedError(f"the reference does not define {kind} pooling")
    return _DEFINITIONS[kind]


def _stored(numbers: Array, dtype: DType, wraps: bool, truncate: bool) -> Array:
    if dtype.is_float:
        return numbers.astype(numpy.float64).astype(dtype.numpy)

    def whole(number: Any) -> Any:
        if wraps:
            return int((number - dtype.lowest) % (dtype.largest - dtype.lowest + 1) + dtype.lowest)
        number = 0 if number != number else min(max(number, dtype.lowest), dtype.largest)
        return int(number) if truncate else round(number)

    return numpy.array([whole(n) for n in numbers.flat], dtype.numpy).reshape(numbers.shape)


@numpy.errstate(all="ignore")
def forward(problem: Problem, x: Array, where: Array = True) -> Array:
    reduction, results = problem.reduction, _definition(problem).results
    planes = _with_cval(problem, x)
    y: Array = numpy.zeros((len(planes), *[axis.out for axis in problem.axes]), planes.dtype)
    for rows, window, short in _masked_windows(problem, planes, where):
        if short:
            y[rows, *window.at] = math.nan if reduction.empty is None else reduction.empty
        else:
            y[rows, *window.at] = results(problem, planes[rows[:, None], window.in_plane], window)
    wraps = reduction.kind == "sum" and not problem.dtype.is_float
    y = _stored(y, problem.result, wraps, reduction.truncate)
    return _restored(problem, y, problem.out_shape)


@numpy.errstate(all="ignore")
def indices(problem: Problem, x: Array, within: str = "plane", where: Array = True) -> Array:
    planes = _with_cval(problem, x)
    found: Array = numpy.zeros((len(planes), *[axis.out for axis in problem.axes]), numpy.int64)
    for rows, window, short in _masked_windows(problem, planes, where):
        numbers = window.in_plane if within == "plane" else window.in_window
        column = _extremes(problem, planes[rows[:, None], window.in_plane])[1]
        found[rows, *window.at] = -1 if short else numpy.append(numbers, -1)[column]
    return _restored(problem, found, problem.out_shape)


@numpy.errstate(all="ignore")
def backward(problem: Problem, x: Array, dy: Array, where: Array = True) -> Array:
    planes, dy = _with_cval(problem, x), _planes(problem, dy)
    dx, gradients = numpy.zeros_like(planes), _definition(problem).gradients
    for rows, window, short in _masked_windows(problem, planes, where):
        if not short:
            read, own = (rows[:, None], window.in_plane), dy[rows, *window.at][:, None]
            numpy.add.at(dx, read, gradients(problem, planes[read], own, window))
    return _restored(problem, _stored(dx[:, :-1], problem.dtype, False, False), problem.shape)


def _logistic(u: Array) -> Array:
    return 1 / (1 + numpy.exp(-u))


# Each activation of a prologue, and its slope.
_ACTIVATIONS: dict[str | None, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    None: (lambda u: u, numpy.ones_like),
    "relu": (lambda u: numpy.maximum(u, 0), lambda u: u > 0),
    "relu6": (lambda u: numpy.clip(u, 0, 6), lambda u: (u > 0) & (u < 6)),
    "silu": (lambda u: u * _logistic(u), lambda u: _logistic(u) * (1 + u * _logistic(-u))),
    "sigmoid": (_logistic, lambda u: _logistic(u) * _logistic(-u)),
    "tanh": (numpy.tanh, lambda u: 1 - numpy.tanh(u) ** 2),
    "elu": (
        lambda u: numpy.where(u >= 0, u, numpy.expm1(u)),
        lambda u: numpy.where(u >= 0, 1, numpy.exp(u)),
    ),
}


def _doubles(*arrays: Array) -> list[Array]:
    return [numpy.asarray(array).astype(numpy.float64) for array in arrays]


@numpy.errstate(all="ignore")
def prologue(x: Array, scale: Array = 1, shift: Array = 0, activation: str | None = None) -> Array:
    """The elements that are pooled."""
    wide, scale, shift = _doubles(x, scale, shift)
    return _ACTIVATIONS[activation][0](wide * scale + shift).astype(x.dtype)


@numpy.errstate(all="ignore")
def prologue_backward(
    gradient: Array, x: Array, scale: Array = 1, shift: Array = 0, activation: str | None = None
) -> tuple[Array, Array, Array]:
    """dx, dscale and dshift in float64, from the `gradient` of the elements that were pooled.

    An element whose gradient is 0 adds nothing, whatever it holds. Nor does one that is clipped.
    """
    gradient, wide, scale, shift = _doubles(gradient, x, scale, shift)
    u = wide * scale + shift
    if clips := activation in ("relu", "relu6"):
        (u,) = _doubles(u.astype(x.dtype))
    slope = _ACTIVATIONS[activation][1](u)
    du = numpy.where((gradient == 0) | (clips & (slope == 0)), 0, gradient * slope)

    def summed_to(like: Array, terms: Array) -> Array:
        sizes = (1,) * (x.ndim - like.ndim) + like.shape
        lacking = tuple(dim for dim, size in enumerate(sizes) if size == 1)
        return terms.sum(lacking).reshape(like.shape)

    return du * scale, summed_to(scale, numpy.where(du == 0, 0, du * wide)), summed_to(shift, du)
