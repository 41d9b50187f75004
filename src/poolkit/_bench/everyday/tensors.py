"""PyTorch as people call it, on either device: its layers if it has one, and else `unfold`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from poolkit._arrays.base import Array

from ..contenders import Entry, fixed_windows, require, with_autograd
from ..devices import to_tensor
from ..rows import Row
from .geometry import MOST_TAPS, drifts, is_global, is_padded, sides, taps

Function = Callable[[Tensor], Any]

_PAD_MODES = {"nearest": "replicate", "mirror": "reflect", "constant": "constant"}
_WELL_SERVED = "uint8", "int8", "int16", "int32", "int64"


def _each(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def _on_planes(row: Row, layer: Function) -> Function:
    """A layer for (N, C, ...) tensors, as one for the row's own axes."""
    dims, out_shape, rank = row.problem.dims, row.problem.out_shape, len(row.shape)
    if dims == tuple(range(2, rank)):
        return layer
    last = tuple(range(rank - len(dims), rank))
    sizes = [row.shape[dim] for dim in dims]
    moved = [size for dim, size in enumerate(out_shape) if dim not in dims]
    moved += [out_shape[dim] for dim in dims]

    def restored(y: Tensor) -> Tensor:
        return y.reshape(moved).movedim(last, dims)

    return lambda x: _each(restored, layer(x.movedim(dims, last).reshape(1, -1, *sizes)))


def _statistic(row: Row, dims: tuple[int, ...]) -> Function:
    """The reduction of some axes, which must be the last for a quantile or the mode."""
    pool = row.pool
    median = pool.kind == "median" and row.problem.volume % 2
    q = row.problem.reduction.quantile
    functions: dict[str, Function] = {
        "max": lambda x: x.amax(dims),
        "min": lambda x: x.amin(dims),
        "avg": lambda x: x.mean(dims),
        "sum": lambda x: x.sum(dims),
        "var": lambda x: x.var(dims, correction=0),
        "std": lambda x: x.std(dims, correction=0),
        "lp": lambda x: torch.linalg.vector_norm(x, pool.p, dims),
        "mode": lambda x: x.flatten(dims[0]).mode().values,
        "median": lambda x: x.flatten(dims[0]).median(-1).values,
        "quantile": lambda x: x.flatten(dims[0]).quantile(q, -1, interpolation=pool.method),
    }
    return functions["quantile" if pool.kind == "median" and not median else pool.kind]


def _unfolded(row: Row) -> Function:
    axes = fixed_windows(row)
    statistic = _statistic(row, tuple(range(-len(axes), 0)))

    def pooled(x: Tensor) -> Any:
        for dim, axis in enumerate(axes, 2):
            x = x.unfold(dim, axis.window, axis.stride)
        return statistic(x)

    return pooled


def _layer(row: Row, padding: Any) -> Function:
    """A max, min, mean, sum or norm by `torch.nn.functional`."""
    pool, rank, volume = row.pool, len(row.problem.dims), row.problem.volume
    window, stride = pool.window, pool.stride or pool.window
    name = f"{'adaptive_' * (window is None)}{'max' if pool.kind in ('max', 'min') else 'avg'}"
    function = getattr(functional, f"{name}_pool{rank}d")
    options: dict[str, Any] = {"output_size": pool.output_size}
    if window:
        options = {"kernel_size": window, "stride": stride, "padding": padding}
        options["ceil_mode"] = pool.ceil_mode
    if name == "max":
        options["dilation"] = pool.dilation
    if name == "avg":
        options["count_include_pad"] = pool.count_include_pad or pool.kind != "avg"
    if pool.return_indices:
        options["return_indices"] = True
    layer = functools.partial(function, **options)

    def minimum(x: Tensor) -> Any:
        result = layer(-x)
        return (-result[0], result[1]) if pool.return_indices else -result

    def norm(x: Tensor) -> Any:
        lp_pool = getattr(functional, f"lp_pool{rank}d")
        return lp_pool(x if pool.p == 2 else x.abs(), pool.p, window, stride)

    return {"min": minimum, "sum": lambda x: layer(x) * volume, "lp": norm}.get(pool.kind, layer)


def _windows(row: Row, device: str) -> Function:
    pool = row.pool
    require(pool.nan != "skip", "way to skip NaN")
    require(pool.border in (None, *_PAD_MODES), "such border")
    has_layer = pool.kind in ("max", "min", "avg", "sum", "lp")
    require(taps(row) <= MOST_TAPS[device] * (4 if has_layer else 1), "quick way with so many taps")
    inner = _layer(row, 0 if pool.border else pool.padding) if has_layer else _unfolded(row)
    if not pool.border:
        require(has_layer or not is_padded(row), "shrinking windows")
        return inner
    widths = [side for axis in fixed_windows(row)[::-1] for side in sides(axis)]
    return lambda x: inner(functional.pad(x, widths, _PAD_MODES[str(pool.border)]))


def _working_dtype(row: Row, device: str) -> torch.dtype:
    """x's own dtype if PyTorch takes it, and else the float that a caller would convert to."""
    pool, dtype, rank = row.pool, row.problem.dtype, len(row.problem.dims)
    on_cpu, odd = device == "cpu", row.problem.volume % 2
    if dtype.is_float:
        interpolates = pool.kind == "quantile" or (pool.kind == "median" and not odd)
        averages_3d = on_cpu and rank == 3 and pool.window and pool.kind in ("avg", "sum", "lp")
        taken = dtype.bits > 16 or not (interpolates or averages_3d)
    elif pool.return_indices or pool.border or row.dtype not in _WELL_SERVED:
        taken = False
    elif pool.kind == "max" and pool.window:
        taken = on_cpu and rank > 1
    else:
        picks = pool.kind == "mode" or (pool.kind == "median" and odd)
        taken = bool(picks or (is_global(row) and pool.kind in ("max", "min", "sum")))
    wide = dtype.size > 2 or (pool.kind == "sum" and not dtype.is_float)
    dtype_of_torch: torch.dtype = getattr(torch, row.dtype)
    return dtype_of_torch if taken else torch.float64 if wide else torch.float32


def _function(row: Row, device: str) -> Function:
    pool, problem = row.pool, row.problem
    # `amax` has no indices, and shares a gradient among ties.
    needs_winner = pool.kind in ("max", "min") and (pool.return_indices or row.only == "training")
    if not is_global(row) or needs_winner:
        pooled = _on_planes(row, _windows(row, device))
    elif pool.kind in ("median", "quantile", "mode"):
        pooled = _on_planes(row, _statistic(row, tuple(range(-len(problem.dims), 0))))
    else:
        pooled = _statistic(row, problem.dims)
    working, result = _working_dtype(row, device), getattr(torch, problem.result.name)
    rounds = not problem.result.is_float and pool.kind in ("avg", "sum", "median")

    def finished(y: Tensor) -> Tensor:
        y = y.round() if rounds and y.is_floating_point() else y
        y = y if y.dtype == result else y.to(result)
        return y.reshape(problem.out_shape) if is_global(row) else y

    def function(x: Tensor) -> Any:
        y = pooled(x if x.dtype == working else x.to(working))
        return (finished(y[0]), y[1]) if pool.return_indices else finished(y)

    return function


def _unpooling(row: Row, x: Tensor) -> Entry:
    dims, window = row.problem.dims, row.pool.window
    indices, sizes = row.pool(x)[1], [row.shape[dim] for dim in dims]
    unpool = getattr(functional, f"max_unpool{len(dims)}d")
    return Entry.of_unpooling(lambda y: unpool(y, indices, window, output_size=sizes))


def entry(row: Row, x: Array) -> Entry:
    if row.unpools:
        return _unpooling(row, x)
    flipped = row.view is not None and row.view.kind == "flip"
    tensor = to_tensor(x.copy() if flipped else x)
    function = _function(row, tensor.device.type)
    kind = row.pool.kind
    other_ties = kind == "mode" or (kind in ("median", "quantile") and row.only == "training")
    rounds_early = row.dtype in ("float16", "bfloat16") and kind not in ("max", "min")
    judges = not (other_ties or rounds_early or drifts(row))
    if flipped:
        return Entry(lambda: function(to_tensor(x.copy())), judges=judges)
    forward, training, _ = with_autograd(function, tensor)
    if training and kind == "sum" and is_global(row):
        # Its gradient is a broadcast view of dy, which storing it in `.grad` would fill out.
        return Entry(forward, lambda dy: torch.empty_like(tensor).copy_(training(dy)), judges)
    return Entry(forward, training, judges)
