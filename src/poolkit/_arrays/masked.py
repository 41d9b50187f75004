"""NumPy masked arrays: the mask becomes `where`, and the result's marks the empty windows."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy

from .base import Array


def is_masked_array(array: Any) -> bool:
    """Without importing `numpy.ma`, which NumPy leaves until it is used."""
    return issubclass(type(array), getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def pool_masked(pool: Any, x: Array, operands: Mapping[str, Array], out: Array | None) -> Any:
    if out is not None:
        raise TypeError("out is given, but x is a NumPy masked array: use the result")
    operands = _with_mask(x, operands)
    results = _filling(pool)(x.data, **operands)
    return _masked(pool, x, operands, results)


def vjp_masked(
    pool: Any, x: Array, operands: Mapping[str, Array]
) -> tuple[Any, Callable[..., Any]]:
    operands = _with_mask(x, operands)
    results, plain = _filling(pool).vjp(x.data, **operands)

    def backward(dy: Array, *, out: Array | None = None) -> Any:
        """A masked element of dy counts as 0. dx is a plain array, which is 0 where x is masked."""
        return plain(dy.filled(0) if is_masked_array(dy) else dy, out=out)

    return _masked(pool, x, operands, results), backward


def _filling(pool: Any) -> Any:
    """The pool with something to put under the result's mask, where an integer has no NaN."""
    return replace(pool, empty=0) if pool.min_count and pool.empty is None else pool


def _with_mask(x: Array, operands: Mapping[str, Array]) -> Mapping[str, Array]:
    if x.mask is numpy.ma.nomask or x.dtype.names:
        return operands
    kept = ~x.mask
    if "where" in operands:
        where = operands["where"]
        if where.dtype != bool or not _broadcasts(where.shape, x.shape):
            return operands  # for the call to refuse
        kept &= where
    return {**operands, "where": kept}


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def _masked(pool: Any, x: Array, operands: Mapping[str, Array], results: Any) -> Any:
    """The results as masked arrays. If the pool has an `empty`, no window is masked."""
    short = (
        _short_windows(pool, x.data, operands.get("where", True)) if pool.empty is None else False
    )
    if pool.return_indices:
        return tuple(numpy.ma.MaskedArray(each, numpy.array(short)) for each in results)
    fill_value = x.fill_value if results.dtype == x.dtype else None
    return numpy.ma.MaskedArray(results, short, fill_value=fill_value)


def _short_windows(pool: Any, x: Array, where: Array) -> Array:
    kept = numpy.broadcast_to(where, x.shape)
    skips = pool.nan == "skip"
    if skips:
        kept = kept & (x == x)
    names = "window", "stride", "padding", "output_size", "dilation", "ceil_mode", "axes", "border"
    windows = {name: getattr(pool, name) for name in names}
    modes = pool.border if isinstance(pool.border, tuple) else [pool.border]
    cval = int(any(modes) and not (skips and pool.cval != pool.cval))
    if pool.min_count <= 1:
        return ~type(pool)("max", **windows, cval=cval)(kept)
    return type(pool)("sum", **windows, cval=cval)(kept) < pool.min_count
