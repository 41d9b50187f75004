"""xarray's DataArrays, for a `Pool` whose axes are names."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import xarray

from poolkit._arrays.base import Array
from poolkit._pool import Pool
from poolkit._problem.dtypes import FLOAT32

from .coordinates import pooled_coordinates


def pool_named(pool: Pool, x: Array, out: Array | None, operands: Mapping[str, Any]) -> Any:
    """`pool(x, out=out, **operands)`, as DataArrays."""
    numbered = _numbered(pool, x.dims)
    coords = pooled_coordinates(x, numbered._problem(x.shape, FLOAT32))
    plain = {name: _along_dims(value, name, x) for name, value in operands.items()}
    results = numbered(x.data, out=out, **plain)

    def labelled(data: Array, attrs: Mapping[Any, Any]) -> Array:
        array = xarray.DataArray(data, coords, x.dims, attrs=attrs)
        array.name = x.name  # given None, the constructor takes the name of a Dask array
        return array

    if not pool.return_indices:
        return labelled(results, x.attrs)
    # Units and the like say nothing of an index.
    return labelled(results[0], x.attrs), labelled(results[1], {})


@functools.lru_cache(256)  # a layer holds its bound calls
def _numbered(pool: Pool, dims: tuple[Any, ...]) -> Pool:
    names: Any = pool.axes
    if not set(names) <= set(dims):
        raise ValueError(f"axes is {names}, but x has only the dimensions {dims}")
    if any(dims.count(name) > 1 for name in names):
        raise ValueError(f"axes is {names}, but x has such a dimension twice: {dims}")
    return replace(pool, axes=[dims.index(name) for name in names])


def _along_dims(value: Any, name: str, x: Array) -> Any:
    """A DataArray's data with x's dimensions, of size 1 where it lacks one. Others are kept."""
    if not isinstance(value, xarray.DataArray):
        return value
    if not set(value.dims) <= set(x.dims):
        raise ValueError(f"{name} has dimensions {value.dims}, but may have only x's, {x.dims}")
    try:
        xarray.align(x, value, join="exact", copy=False)
    except ValueError as error:
        raise ValueError(f"{name} must have x's sizes and labels: {error}") from None
    ordered = value.transpose(*[dim for dim in x.dims if dim in value.dims]).data
    return ordered[tuple(slice(None) if dim in value.dims else None for dim in x.dims)]
