"""The coordinates of a pooled DataArray: kept as `rolling` keeps them, or `coarsen`'s means."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy
import xarray

from poolkit._arrays.base import Array
from poolkit._pool import Pool
from poolkit._problem.axis import Axis
from poolkit._problem.problem import Problem


def pooled_coordinates(x: Array, problem: Problem) -> xarray.Coordinates:
    labels = x.coords.to_dataset()
    averaged: dict[Hashable, Axis] = {}
    for dim, axis in zip(problem.dims, problem.axes, strict=True):
        own = _own_elements(axis)
        if own is None:
            averaged[x.dims[dim]] = axis
        else:
            labels = labels.isel({x.dims[dim]: own}, missing_dims="ignore")
    means = {
        name: _averaged(name, variable, averaged)
        for name, variable in labels.variables.items()
        if averaged.keys() & set(variable.dims)
    }
    coords: xarray.Coordinates = labels.drop_vars(means).assign_coords(means).coords
    return coords


def _own_elements(axis: Axis) -> Any:
    """An index of the elements whose labels the windows take, or None if they take a mean."""
    windows = axis.regular
    if axis.out == axis.size and axis.period == (1, 1):
        return slice(None)
    if windows and windows.before == windows.span - 1 and windows.beyond == 0:
        return slice(None, axis.out * windows.stride, windows.stride)
    return None


def _averaged(name: Hashable, variable: Any, axes: Mapping[Hashable, Axis]) -> xarray.Variable:
    mean = _mean({n: axes[dim] for n, dim in enumerate(variable.dims) if dim in axes})
    kind = variable.dtype.kind if isinstance(variable.dtype, numpy.dtype) else None
    if kind == "f":
        data = mean(variable.data).astype(variable.dtype.newbyteorder("="))
    elif kind in ("b", "i", "u"):
        data = mean(variable.data)
    elif kind in ("M", "m"):
        data = _mean_times(mean, variable.data)
    elif kind == "O" and all(hasattr(each, "calendar") for each in variable.values.flat):
        origin = variable.values.min()  # cftime's dates, whose differences are Python's
        offsets = (variable.values - origin).astype("timedelta64[us]")
        data = _dates(origin, _mean_times(mean, offsets))
    else:
        raise TypeError(
            f"x's coordinate {name!r} has dtype {variable.dtype}, but must hold numbers or times "
            f"to be averaged over windows: pass x.drop_vars({name!r})"
        )
    return xarray.Variable(variable.dims, data, variable.attrs)


def _mean(axes: Mapping[int, Axis]) -> Pool:
    """The mean of the real elements of these axes' windows."""
    options: dict[str, Any] = {"axes": list(axes), "nan": "skip", "dtype": "float64"}
    windows = [axis.regular for axis in axes.values() if axis.regular]
    if not windows:
        return Pool("avg", output_size=[axis.out for axis in axes.values()], **options)
    return Pool(
        "avg",
        [each.window for each in windows],
        [each.stride for each in windows],
        [(each.before, each.beyond) for each in windows],
        dilation=[each.dilation for each in windows],
        **options,
    )


def _mean_times(mean: Pool, times: Array) -> Array:
    """Only the offsets from the first time pass through floats, which keeps their precision."""
    ticks = numpy.dtype(times.dtype.str.replace("M", "m"))
    origin = numpy.nanmin(times)
    offsets = (times - origin) / numpy.ones((), ticks)
    return origin + mean(offsets).astype(ticks)


def _dates(origin: Any, offsets: Array) -> Array:
    """None stands for a missing date, which a window of padding alone has."""
    dates = [None if each is None else origin + each for each in offsets.ravel().tolist()]
    return numpy.array(dates, object).reshape(offsets.shape)
