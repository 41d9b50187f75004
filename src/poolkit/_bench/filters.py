"""The image libraries as contenders. Each takes the rows on which its borders equal ours."""

import importlib
import math
from typing import Any

import numpy

import poolkit
from poolkit._arrays.base import Array

from .contenders import Entry, fixed_windows, require, require_common_kind
from .rows import Row


def _window(row: Row) -> list[int]:
    """On every axis, pooled or not."""
    window = [1] * len(row.shape)
    for dim, axis in zip(row.problem.dims, fixed_windows(row), strict=True):
        window[dim] = axis.window
    return window


def _slides(row: Row) -> bool:
    """A centred window at every position."""
    return all(
        axis and axis.stride == 1 and axis.window == axis.span == 2 * axis.before + 1
        for axis in [axis.regular for axis in row.problem.axes]
    )


def _tiles(row: Row) -> bool:
    """Blocks that cover the input exactly."""
    return all(
        axis.before == 0 and axis.window == axis.span == axis.stride == axis.size / axis.out
        for axis in fixed_windows(row)
    )


def _ndimage(ndimage: Any, xp: Any, row: Row, x: Array) -> Any:
    require(row.layout == "image" and _slides(row), "strided filter")
    window = _window(row)
    if row.pool.kind == "median":
        require(row.pool.border == "nearest", "shrinking windows")
        return lambda: ndimage.median_filter(x, window, mode="nearest")
    require_common_kind(row)
    if row.pool.kind == "max":
        return lambda: ndimage.maximum_filter(x, window, mode="nearest")

    def mean(values: Array) -> Array:
        return ndimage.uniform_filter(values, window, mode="constant")

    def mean_of_present() -> Array:
        present = x == x
        return mean(xp.where(present, x, 0)) / mean(present.astype(x.dtype))

    return mean_of_present if row.pool.nan == "skip" else lambda: mean(x)


def scipy(row: Row, x: Array) -> Entry:
    from scipy import ndimage

    # It would take minutes, and OpenCV is the peer for bytes.
    require(row.pool.kind != "median" or row.dtype != "uint8", "quick median of bytes")
    return Entry(_ndimage(ndimage, numpy, row, x))


def cupy(row: Row, x: Array) -> Entry:
    require(row.layout == "image", "network layers")
    import cupy
    import torch
    from cupyx.scipy import ndimage

    run = _ndimage(ndimage, cupy, row, cupy.asarray(x))
    return Entry(lambda: torch.utils.dlpack.from_dlpack(run()))


def scikit_image(row: Row, x: Array) -> Entry:
    import skimage.measure as measure
    import skimage.morphology as morphology

    require_common_kind(row)
    window, x, kind = tuple(_window(row)), numpy.asarray(x), row.pool.kind
    if _tiles(row):
        reduce = numpy.max if kind == "max" else numpy.mean
        return Entry(lambda: measure.block_reduce(x, window, reduce))
    require(kind == "max" and _slides(row), "such filter")
    footprint = morphology.footprint_rectangle(window, decomposition="separable")
    return Entry(lambda: morphology.dilation(x, footprint))


def opencv(row: Row, x: Array) -> Entry:
    import cv2

    cv2.setNumThreads(poolkit.get_num_threads())
    dims, out_shape, kind = row.problem.dims, row.problem.out_shape, row.pool.kind
    require(len(dims) == 2 and math.prod(row.shape[: dims[0]]) == 1, "batches, signals or volumes")
    require(row.dtype not in ("float16", "bfloat16"), row.dtype)
    image = numpy.asarray(x).reshape(row.shape[dims[0] :])
    height, width = (axis.window for axis in fixed_windows(row))
    if kind == "median" and _slides(row) and row.pool.border == "nearest" and height == width:
        small = width <= 5 and row.dtype in ("uint16", "float32")
        require(row.dtype == "uint8" or small, f"such median of {row.dtype}")
        return Entry(lambda: cv2.medianBlur(image, width).reshape(out_shape))
    if kind == "max" and _slides(row):
        footprint = numpy.ones((height, width), numpy.uint8)
        return Entry(lambda: cv2.dilate(image, footprint).reshape(out_shape))
    if kind == "avg" and _slides(row) and row.pool.count_include_pad:
        border = cv2.BORDER_CONSTANT
        return Entry(lambda: cv2.blur(image, (width, height), borderType=border).reshape(out_shape))
    require(kind == "avg" and _tiles(row), "such filter")
    size = out_shape[dims[1]], out_shape[dims[0]]
    return Entry(lambda: cv2.resize(image, size, interpolation=cv2.INTER_AREA).reshape(out_shape))


def bottleneck(row: Row, x: Array) -> Entry:
    pool, names = row.pool, {"avg": "move_mean", "std": "move_std", "median": "move_median"}
    moves = pool.padding == "causal" and pool.stride == 1 and pool.min_count > 0
    require(pool.kind in names and len(row.shape) == 1 and moves, "such filter")
    function = getattr(importlib.import_module("bottleneck"), names[pool.kind])
    return Entry(lambda: function(numpy.asarray(x), row.problem.volume, pool.min_count))
