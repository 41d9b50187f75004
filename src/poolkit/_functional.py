"""The functional interface: each function is a cached `Pool`, used once."""

import pickle
from collections.abc import Hashable, Sequence
from typing import Any

from ._arrays import is_traced
from ._arrays.base import Array
from ._options import Axes, Ints, OutputSize, Padding
from ._pool import Pool
from ._problem.bounded_cache import BoundedCache

_WINDOWED = "window", "stride", "padding", "dilation", "ceil_mode", "axes", "nan", "activation"
_SELECTING = *_WINDOWED, "return_indices"
_AVERAGING = *_WINDOWED, "count_include_pad", "divisor", "dtype"
_SUMMING = *_WINDOWED, "dtype"
_NORMING = *_WINDOWED, "p"
_ADAPTIVE = "output_size", "axes", "nan", "activation"

_pools: BoundedCache[Hashable, Pool] = BoundedCache(256)


def _pool(
    x: Array,
    out: Array | None,
    scale: Array | None,
    shift: Array | None,
    kind: str,
    names: Sequence[str],
    values: Sequence[Any],
) -> Any:
    try:
        # Unlike a hash this takes lists and arrays, and tells 2 from 2.0 and 1 from True.
        key = None if is_traced() else (kind, pickle.dumps(values))
    except (pickle.PicklingError, TypeError, AttributeError):
        key = None
    pool = key and _pools.get(key)
    if pool is None:
        pool = Pool(kind, **dict(zip(names, values, strict=True)))
        if key:
            _pools.keep(key, pool)
    # Unlike `pool(...)`, this spares the interpreter a tuple and a dict of arguments.
    return pool.__call__(x, out=out, scale=scale, shift=shift)


def max_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    axes: Axes | None = None,
    nan: str = "propagate",
    return_indices: bool = False,
    out: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    activation: str | None = None,
) -> Any:
    """The largest element of each window, as an array of x's kind, device and memory order.

    window, stride, dilation: an integer for every pooled axis, or one each. The stride defaults
        to the window.
    padding: an integer, an integer or (before, after) pair for each axis, "valid", "same" or
        "same_lower". Padding never wins.
    ceil_mode: let a last window overhang, unless it would start past the input.
    axes: the axes to pool; by default the last `len(window)`. Names of a DataArray's dimensions
        give a DataArray.
    nan: "propagate", or "skip" to leave NaN out.
    return_indices: give (y, indices) too: int64, flat over the pooled axes, the first on a tie.
    out: an array to hold y.
    scale, shift, activation: pool `activation(x * scale + shift)` without storing it. The first
        two broadcast to x and are constant along the pooled axes. The activation is "relu",
        "relu6", "silu", "sigmoid", "tanh" or "elu".

    >>> import numpy, poolkit
    >>> poolkit.max_pool(numpy.array([1, 5, 2, 4, 3]), 3, stride=2, padding=1)
    array([5, 5, 4])
    """
    values = window, stride, padding, dilation, ceil_mode, axes, nan, activation, return_indices
    return _pool(x, out, scale, shift, "max", _SELECTING, values)


def min_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    axes: Axes | None = None,
    nan: str = "propagate",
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
    values = window, stride, padding, dilation, ceil_mode, axes, nan, activation, return_indices
    return _pool(x, out, scale, shift, "min", _SELECTING, values)


def avg_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    axes: Axes | None = None,
    nan: str = "propagate",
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
    values = window, stride, padding, dilation, ceil_mode, axes, nan, activation
    return _pool(
        x, out, scale, shift, "avg", _AVERAGING, (*values, count_include_pad, divisor, dtype)
    )


def sum_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    axes: Axes | None = None,
    nan: str = "propagate",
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
    values = window, stride, padding, dilation, ceil_mode, axes, nan, activation, dtype
    return _pool(x, out, scale, shift, "sum", _SUMMING, values)


def lp_pool(
    x: Array,
    window: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    axes: Axes | None = None,
    nan: str = "propagate",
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
    values = window, stride, padding, dilation, ceil_mode, axes, nan, activation, p
    return _pool(x, out, scale, shift, "lp", _NORMING, values)


def adaptive_max_pool(
    x: Array,
    output_size: OutputSize,
    *,
    axes: Axes | None = None,
    nan: str = "propagate",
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
    values = output_size, axes, nan, activation, return_indices
    return _pool(x, out, scale, shift, "max", (*_ADAPTIVE, "return_indices"), values)


def adaptive_avg_pool(
    x: Array,
    output_size: OutputSize,
    *,
    axes: Axes | None = None,
    nan: str = "propagate",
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
    values = output_size, axes, nan, activation, dtype
    return _pool(x, out, scale, shift, "avg", (*_ADAPTIVE, "dtype"), values)
