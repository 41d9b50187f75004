"""NumPy, SciPy, OpenCV and bottleneck as people call them. CuPy runs the first two's code."""

import importlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy

import poolkit
from poolkit._arrays.base import Array

from ..contenders import Entry, fixed_windows, require
from ..rows import Row
from .geometry import MOST_TAPS, centres, drifts, filter_border, is_global, is_padded, sides, taps

_PAD_MODES = {"nearest": "edge", "reflect": "symmetric", "mirror": "reflect"}


def _plain(row: Row, x: Array, device: str) -> tuple[Any, Array]:
    """NumPy or CuPy, and x as its array."""
    require(not row.pool.return_indices, "indices")
    require(row.dtype != "bfloat16", "bfloat16")
    xp = numpy if device == "cpu" else importlib.import_module("cupy")
    return xp, xp.asarray(x)


def _entry(row: Row, function: Callable[[], Array], judges: bool = True) -> Entry:
    """The result gets y's dtype."""
    dtype = row.problem.result

    def forward() -> Array:
        y = function()
        rounded = y.round() if y.dtype.kind == "f" and not dtype.is_float else y
        return rounded.astype(dtype.numpy, copy=False)

    return Entry(forward, judges=judges and not drifts(row))


def _padder(row: Row, xp: Any) -> Callable[[Array], Array]:
    pool, dtype = row.pool, row.problem.dtype
    if not is_padded(row):
        return lambda x: x
    widths = [(0, 0)] * len(row.shape)
    for dim, axis in zip(row.problem.dims, fixed_windows(row), strict=True):
        widths[dim] = sides(axis)
    if pool.border in _PAD_MODES:
        return lambda x: xp.pad(x, widths, _PAD_MODES[str(pool.border)])
    fill: float = 0
    if pool.nan == "skip":
        fill = math.nan
    elif pool.kind in ("max", "min") and not pool.border:
        ends = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.largest)
        fill = ends[pool.kind == "min"]
    else:
        require(pool.border or pool.kind == "sum" or pool.count_include_pad, "shrinking windows")
    return lambda x: xp.pad(x, widths, constant_values=fill)


def _reducer(row: Row, xp: Any, axes: tuple[int, ...]) -> Callable[[Array], Array]:
    pool, result = row.pool, row.problem.result
    require(pool.kind != "mode", "mode")
    if pool.kind == "lp":
        wide = "float64" if result.bits == 64 else "float32"
        return lambda x: (abs(x.astype(wide, copy=False)) ** pool.p).sum(axes) ** (1 / pool.p)
    name = "mean" if pool.kind == "avg" else pool.kind
    options = {"q": pool.q, "method": pool.method} if name == "quantile" else {}
    if row.content != "gaps":
        return lambda x: getattr(xp, name)(x, axis=axes, **options)
    require(name != "quantile", "quick quantile that skips NaN")

    def skipping(x: Array) -> Array:
        with warnings.catch_warnings(action="ignore"):  # of windows that hold only NaN
            return getattr(xp, f"nan{name}")(x, axis=axes)

    return skipping


def windows(device: str, row: Row, x: Array) -> Entry:
    """Pad, view the windows as `sliding_window_view` or a reshape does, and reduce them."""
    xp, x = _plain(row, x, device)
    require(taps(row) <= MOST_TAPS[device], "quick way with so many taps")
    dims, out_shape, rank = row.problem.dims, row.problem.out_shape, len(row.shape)
    if is_global(row):
        whole = _reducer(row, xp, dims)
        return _entry(row, lambda: xp.asarray(whole(x)).reshape(out_shape))
    axes = dict(zip(dims, fixed_windows(row), strict=True))
    pad, reduce = _padder(row, xp), _reducer(row, xp, tuple(range(rank, rank + len(dims))))
    shape = *out_shape, *[axis.window for axis in axes.values()]

    def pooled() -> Array:
        padded = pad(x)
        strides = list(padded.strides)
        for dim, axis in axes.items():
            strides.append(strides[dim] * axis.dilation)
            strides[dim] *= axis.stride
        return reduce(xp.lib.stride_tricks.as_strided(padded, shape, tuple(strides)))

    # It adds float16 in float16 along outer axes, and gives 0 for a sum of nothing. CuPy's quantile
    # overlooks the NaN that stands for padding.
    overlooks = device != "cpu" and row.pool.kind == "quantile" and row.pool.nan == "skip"
    return _entry(row, pooled, not (row.dtype == "float16" or row.content == "gaps" or overlooks))


def _from_means(row: Row, x: Array, mean: Callable[[Array], Array]) -> Callable[[], Array]:
    """A variance or a deviation, as the mean of squares less the square of the mean."""

    def spread() -> Array:
        values = x.astype(row.problem.result.numpy, copy=False)
        variance = (mean(values * values) - mean(values) ** 2).clip(0, None)
        return variance if row.pool.kind == "var" else variance**0.5

    return spread


def _rank(row: Row) -> int:
    """That of the one element that a quantile picks."""
    rank = row.problem.reduction.quantile * (row.problem.volume - 1)
    require(rank.is_integer() or row.pool.method == "lower", "interpolation")
    return int(rank)


def ndimage(device: str, row: Row, x: Array) -> Entry:
    _, x = _plain(row, x, device)
    module = importlib.import_module("scipy.ndimage" if device == "cpu" else "cupyx.scipy.ndimage")
    kind, result, volume = row.pool.kind, row.problem.result, row.problem.volume
    require(row.dtype != "float16", "float16")
    require(kind not in ("lp", "mode"), "such filter")
    index, mode = centres(row), filter_border(row)
    size = [row.pool.window if dim in row.problem.dims else 1 for dim in range(x.ndim)]
    if kind in ("max", "min"):
        extremum = module.maximum_filter if kind == "max" else module.minimum_filter
        return _entry(row, lambda: extremum(x, size, mode=mode)[index])
    if kind in ("median", "quantile"):
        # SciPy has a quick method for vectors.
        quick = taps(row) <= MOST_TAPS[device] or (x.ndim == 1 and device == "cpu")
        require(quick, "quick way with so many taps")
        rank = _rank(row)
        return _entry(row, lambda: module.rank_filter(x, rank, size, mode=mode)[index])
    output = "float64" if kind == "sum" and not result.is_float else result.numpy

    def mean(values: Array) -> Array:
        return module.uniform_filter(values, size, output=output, mode=mode)[index]

    if kind in ("var", "std"):
        return _entry(row, _from_means(row, x, mean), judges=False)
    # It truncates integers after each axis.
    return _entry(
        row, lambda: mean(x) if kind == "avg" else mean(x) * volume, judges=result.is_float
    )


def _opencv_statistic(cv2: Any, row: Row, image: Array) -> Callable[[], Array]:
    channels = math.prod(row.shape[2:])
    statistics: dict[str, Callable[[], Any]] = {
        "avg": lambda: cv2.mean(image)[:channels],
        "sum": lambda: cv2.sumElems(image)[:channels],
        "std": lambda: cv2.meanStdDev(image)[1],
        "var": lambda: cv2.meanStdDev(image)[1] ** 2,
    }
    require(row.pool.kind in statistics, "such statistic")
    statistic = statistics[row.pool.kind]
    return lambda: numpy.reshape(statistic(), row.problem.out_shape)


def _opencv_filter(cv2: Any, row: Row, image: Array) -> Callable[[], Array]:
    kind, result, index, mode = row.pool.kind, row.problem.result, centres(row), filter_border(row)
    size = (fixed_windows(row)[0].window,) * 2
    names = {"nearest": "REPLICATE", "mirror": "REFLECT_101"}
    border = {"borderType": getattr(cv2, f"BORDER_{names.get(mode, mode.upper())}")}
    if kind in ("max", "min"):
        extremum, footprint = cv2.dilate if kind == "max" else cv2.erode, numpy.ones(size, "uint8")
        return lambda: extremum(image, footprint, borderValue=0, **border)[index]
    if kind == "median":
        small = size[0] <= 5 and row.dtype != "float64"
        require(
            mode == "nearest" and size[0] % 2 and (small or row.dtype == "uint8"), "such median"
        )
        return lambda: cv2.medianBlur(image, size[0])[index]
    if kind in ("var", "std"):
        return _from_means(row, image, lambda values: cv2.blur(values, size, **border)[index])
    require(kind in ("avg", "sum"), "such filter")
    depth = -1 if result == row.problem.dtype else cv2.CV_32F if kind == "avg" else cv2.CV_32S
    return lambda: cv2.boxFilter(image, depth, size, normalize=kind == "avg", **border)[index]


def opencv(row: Row, x: Array) -> Entry:
    import cv2

    cv2.setNumThreads(poolkit.get_num_threads())
    _, image = _plain(row, x, "cpu")
    require(row.problem.dims == (0, 1) and row.shape[2:] in ((), (3,), (4,)), "such axes")
    require(row.dtype in ("uint8", "uint16", "int16", "float32", "float64"), "such dtype")
    if is_global(row):
        return _entry(row, _opencv_statistic(cv2, row, image))
    if row.pool.kind == "avg" and row.pool.stride is None:
        height, width = fixed_windows(row)
        whole = image[: height.out * height.window, : width.out * width.window]
        size, dtype = (width.out, height.out), row.problem.result.numpy
        area = {"interpolation": cv2.INTER_AREA}
        return _entry(row, lambda: cv2.resize(whole.astype(dtype, copy=False), size, **area))
    return _entry(row, _opencv_filter(cv2, row, image), row.pool.kind not in ("var", "std"))


def bottleneck(row: Row, x: Array) -> Entry:
    pool, dims = row.pool, row.problem.dims
    _, x = _plain(row, x, "cpu")
    require(row.dtype in ("float32", "float64", "int32", "int64"), "such dtype")
    require(pool.kind not in ("lp", "quantile", "mode"), "such reduction")
    require(len(dims) == 1 and pool.stride == 1, "such windows")
    require(pool.padding in (0, "causal"), "such padding")
    name = "mean" if pool.kind == "avg" else pool.kind
    function = getattr(importlib.import_module("bottleneck"), f"move_{name}")
    window = row.problem.volume
    index = *[slice(None)] * dims[0], slice(0 if pool.padding else window - 1, None)
    # Its running sums drift.
    exact = pool.kind in ("max", "min", "median")
    return _entry(row, lambda: function(x, window, pool.min_count or None, dims[0])[index], exact)
