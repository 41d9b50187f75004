"""The functional interface: each function is a cached `Pool`, used once."""

import pickle
from collections.abc import Hashable, Sequence
from typing import Any

from ._arrays import is_traced
from ._arrays.base import Array
from ._options import Axes, Border, Ints, OutputSize, Padding
from ._pool import Pool
from ._problem.bounded_cache import BoundedCache

_COMMON = "axes", "nan", "activation", "min_count", "empty"
_WINDOWED = "window", "stride", "padding", "dilation", "ceil_mode", "border", "cval", *_COMMON
_SELECTING = *_WINDOWED, "return_indices"
_AVERAGING = *_WINDOWED, "count_include_pad", "divisor", "dtype"
_SUMMING = *_WINDOWED, "dtype"
_NORMING = *_WINDOWED, "p"
_SPREADING = *_WINDOWED, "ddof"
_RANKING = *_WINDOWED, "method", "dtype"
_ADAPTIVE = "output_size", *_COMMON

_pools: BoundedCache[Hashable, Pool] = BoundedCache(256)


def _pool(
    x: Array,
    out: Array | None,
    scale: Array | None,
    shift: Array | None,
    where: Array | None,
    kind: str,
    names: Sequence[str],
    values: Sequence[Any],
) -> Any:
    try:
        # Unlike a hash this takes lists and arrays, and tells 2 from 2.0 and 1 from True.
        key = None if is_traced() else (kind, pickle.dumps(values))
    except Exception:  # what cannot be pickled may still be a good argument
        key = None
    pool = key and _pools.get(key)
    if pool is None:
        pool = Pool(kind, **dict(zip(names, values, strict=True)))
        if key:
            _pools.keep(key, pool)
    # Unlike `pool(...)`, this spares the interpreter a tuple and a dict of arguments.
    return pool.__call__(x, out=out, scale=scale, shift=shift, where=where)


def max_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    return_indices: bool = False,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The largest element of each window, as an array of x's kind, device and memory order.

    window, stride, dilation: an integer for every pooled axis, or one each. The stride defaults
        to the window.
    padding: an integer, an integer or (before, after) pair for each axis, "valid", "same",
        "same_lower", or "causal" for windows that end at their own element. Without a border,
        padding never wins.
    ceil_mode: let a last window overhang, unless it would start past the input.
    border, cval: fill the padding, as SciPy's mode "constant" (with `cval`), "nearest", "reflect",
        "mirror" or "wrap" does. One for every pooled axis, or for each a mode or None.
    axes: the axes to pool; by default the last `len(window)`. Names of a DataArray's dimensions
        give a DataArray.
    nan: "propagate", or "skip" to leave NaN out.
    where: booleans that broadcast to x. An element is left out where they are false.
    min_count, empty: a window with fewer elements, or with none, gives `empty` if that is set.
        Otherwise one with too few gives NaN.
    return_indices: give (y, indices) too: int64, flat over the pooled axes, the first on a tie.
    out: an array to hold y.
    scale, shift, activation: pool `activation(x * scale + shift)` without storing it. The first
        two broadcast to x and are constant along the pooled axes. The activation is "relu",
        "relu6", "silu", "sigmoid", "tanh" or "elu".

    >>> import numpy, poolkit
    >>> poolkit.max_pool(numpy.array([1, 5, 2, 4, 3]), 3, stride=2, padding=1)
    array([5, 5, 4])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, return_indices
    return _pool(x, out, scale, shift, where, "max", _SELECTING, values)


def min_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    return_indices: bool = False,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The smallest element of each window. The arguments are `max_pool`'s.

    >>> import numpy, poolkit
    >>> poolkit.min_pool(numpy.array([1, 5, 4, 2]), 2, return_indices=True)
    (array([1, 2]), array([0, 3]))
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, return_indices
    return _pool(x, out, scale, shift, where, "min", _SELECTING, values)


def avg_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    count_include_pad: bool = False,
    divisor: float | None = None,
    dtype: Any = None,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The mean of each window. Most arguments are `max_pool`'s.

    count_include_pad: count padding as zeros. Overhang past the padding is never counted.
    divisor: divide every sum by this instead.
    dtype: y's type. Integers give float32 up to 16 bits and float64 above, unless this says
        otherwise; an integer type rounds half to even.

    >>> import numpy, poolkit
    >>> poolkit.avg_pool(numpy.array([1.0, 3.0, 5.0]), 2, ceil_mode=True)
    array([2., 5.])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty
    return _pool(
        x, out, scale, shift, where, "avg", _AVERAGING, (*values, count_include_pad, divisor, dtype)
    )


def sum_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    dtype: Any = None,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The sum of each window. Integers widen as in NumPy, or to `dtype`. See `max_pool`.

    >>> import numpy, poolkit
    >>> poolkit.sum_pool(numpy.array([200, 100, 3, 4], "uint8"), 2)
    array([300,   7], dtype=uint64)
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, dtype
    return _pool(x, out, scale, shift, where, "sum", _SUMMING, values)


def lp_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    p: float = 2,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """`(sum |x|**p) ** (1/p)` of each window, for any p above 0 up to infinity. See `max_pool`.

    >>> import numpy, poolkit
    >>> poolkit.lp_pool(numpy.array([3.0, -4.0]), 2)
    array([5.])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, p
    return _pool(x, out, scale, shift, where, "lp", _NORMING, values)


def var_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    ddof: float = 0,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The variance of each window, whose dtype is the mean's. See `max_pool`.

    ddof: the sum of squared deviations is divided by the count less this. The result is NaN unless
        that is above 0.

    >>> import numpy, poolkit
    >>> poolkit.var_pool(numpy.array([1.0, 3.0, 5.0, 5.0]) + 1e9, 2)
    array([1., 0.])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, ddof
    return _pool(x, out, scale, shift, where, "var", _SPREADING, values)


def std_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    ddof: float = 0,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The standard deviation of each window. The arguments are `var_pool`'s.

    >>> import numpy, poolkit
    >>> poolkit.std_pool(numpy.array([1.0, 3.0, 5.0, 7.0]), 3, 1, "causal", ddof=1, min_count=3)
    array([nan, nan,  2.,  2.])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, ddof
    return _pool(x, out, scale, shift, where, "std", _SPREADING, values)


def median_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Ints | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    method: str = "linear",
    dtype: Any = None,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The median of each window: `quantile_pool` at a `q` of 0.5.

    >>> import numpy, poolkit
    >>> x = numpy.array([1, 9, 2, 3, 4], "uint8")
    >>> poolkit.median_pool(x, 3, 1, "same", border="nearest", method="lower")
    array([1, 2, 3, 3, 4], dtype=uint8)
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, method, dtype
    return _pool(x, out, scale, shift, where, "median", _RANKING, values)


def quantile_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Ints | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    q: float,
    method: str = "linear",
    dtype: Any = None,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The quantile `q`, from 0 to 1, of each window. Most arguments are `max_pool`'s.

    method: what a quantile between two elements is, as in NumPy. "lower", "higher" and "nearest"
        pick one, and keep x's dtype. "linear" and "midpoint" interpolate, in the mean's dtype.
    dtype: y's type instead. An integer type rounds half to even, and saturates.

    >>> import numpy, poolkit
    >>> poolkit.quantile_pool(numpy.array([4.0, 0.0, 8.0]), 3, q=0.75)
    array([6.])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty, method, dtype, q
    return _pool(x, out, scale, shift, where, "quantile", (*_RANKING, "q"), values)


def mode_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    border: Border | None = None,
    cval: float = 0,
    axes: Ints | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The commonest value of each window, and of tied ones the smallest. See `max_pool`.

    It keeps x's dtype, and has no gradient.

    >>> import numpy, poolkit
    >>> poolkit.mode_pool(numpy.array([7, 2, 7, 5, 4, 3]), 3)
    array([7, 3])
    """
    windows = window, stride, padding, dilation, ceil_mode, border, cval
    values = *windows, axes, nan, activation, min_count, empty
    return _pool(x, out, scale, shift, where, "mode", _WINDOWED, values)


def adaptive_max_pool(
    x: Array,
    output_size: OutputSize,
    *,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    return_indices: bool = False,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The largest element of each of `output_size` bins an axis. See `max_pool`.

    Bin i of n over a size L is `[floor(i*L/n), ceil((i+1)*L/n))`. A size of 1 pools globally, and
    None keeps the axis as it is.

    >>> import numpy, poolkit
    >>> poolkit.adaptive_max_pool(numpy.array([1, 5, 2, 4, 3]), 2)
    array([5, 4])
    """
    values = output_size, axes, nan, activation, min_count, empty, return_indices
    return _pool(x, out, scale, shift, where, "max", (*_ADAPTIVE, "return_indices"), values)


def adaptive_avg_pool(
    x: Array,
    output_size: OutputSize,
    *,
    axes: Axes | None = None,
    nan: str = "propagate",
    where: Array | None = None,
    min_count: int = 0,
    empty: float | None = None,
    dtype: Any = None,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The mean of each bin. See `adaptive_max_pool` and `avg_pool`.

    >>> import numpy, poolkit
    >>> poolkit.adaptive_avg_pool(numpy.array([[1.0, 2.0], [3.0, 6.0]]), 1)
    array([[3.]])
    """
    values = output_size, axes, nan, activation, min_count, empty, dtype
    return _pool(x, out, scale, shift, where, "avg", (*_ADAPTIVE, "dtype"), values)
