"""A row's windows, in the terms that the peers need."""

import math

from poolkit._problem.axis import Windows

from ..contenders import fixed_windows, require
from ..rows import Row

MOST_TAPS = {"cpu": 12_000_000, "cuda": 150_000_000}
"""Beyond these, a peer that visits each tap of each window would take seconds, and declines."""

_LONG_SUM = 1 << 14


def taps(row: Row) -> int:
    """The taps of all windows together."""
    return math.prod(row.problem.out_shape) * row.problem.volume


def sides(axis: Windows) -> tuple[int, int]:
    """The padding and overhang that the windows reach, before and after."""
    return axis.before, axis.beyond


def is_padded(row: Row) -> bool:
    return any(any(sides(axis)) for axis in fixed_windows(row))


def is_global(row: Row) -> bool:
    return row.pool.output_size == 1


def drifts(row: Row) -> bool:
    """Whether a peer that adds in float32 may be further off than the checks allow."""
    adds = row.pool.kind in ("avg", "sum", "lp", "var", "std")
    return adds and row.problem.result.bits < 64 and row.problem.volume > _LONG_SUM


def centres(row: Row) -> tuple[slice, ...]:
    """Where y lies in the result of a filter that centres a window on every element."""
    pool, index = row.pool, [slice(None)] * len(row.shape)
    require(pool.stride in (1, 2) and pool.stride != pool.window, "long strides")
    require(pool.dilation == 1 and pool.nan != "skip" and not pool.ceil_mode, "such filter")
    for dim, axis in zip(row.problem.dims, fixed_windows(row), strict=True):
        first = axis.window // 2 - axis.before
        index[dim] = slice(first, first + (axis.out - 1) * axis.stride + 1, axis.stride)
    return tuple(index)


def filter_border(row: Row) -> str:
    """SciPy's mode that gives the row's result."""
    pool = row.pool
    if pool.border:
        return str(pool.border)
    if pool.kind in ("max", "min") or not is_padded(row):
        return "nearest"
    require(pool.kind == "sum" or pool.count_include_pad, "shrinking windows")
    return "constant"
