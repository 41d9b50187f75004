"""Each ONNX operator as a job."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._options import norm_order
from poolkit._problem import arguments
from poolkit._problem.axis import Axis, Bins, Rounding, padded_windows, same_windows
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.jobs import Forward, Indices
from poolkit._problem.problem import Problem, Reduction
from poolkit._problem.unpool import Unpool

from ._node import Node

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _windows(node: Node, x: Array) -> list[Axis]:
    rank = x.ndim - 2
    kernel = node.integers("kernel_shape", rank)
    strides, dilations = (node.integers(name, rank, default=1) for name in ("strides", "dilations"))
    steps = zip(x.shape[2:], kernel, strides, dilations, strict=True)
    pads = node.integers("pads", 2 * rank, default=0)
    auto_pad = arguments.choice(node.get("auto_pad", "NOTSET"), "auto_pad", _AUTO_PADS)
    if auto_pad != "NOTSET" and any(pads):
        raise ValueError(f"pads is {list(pads)}, but must be left out with auto_pad {auto_pad}")
    rounding: Rounding = "floor"
    if arguments.flag(node.get("ceil_mode", 0), "ceil_mode") and auto_pad == "NOTSET":
        # The text has this rule from opset 22 only, but runtimes and exporters use it in all.
        rounding = "ceil_onnx"
    if auto_pad.startswith("SAME"):
        return [same_windows(*step, lower=auto_pad == "SAME_LOWER") for step in steps]
    axes: list[Axis] = [
        padded_windows(*step, before, after, rounding)
        for step, before, after in zip(steps, pads[:rank], pads[rank:], strict=True)
    ]
    if min(axis.out for axis in axes) < 1:
        raise ValueError(
            f"kernel_shape is {list(kernel)}, with dilations {list(dilations)}, "
            f"but must fit in X of shape {x.shape} with pads {list(pads)}"
        )
    return axes


def _planes(x: Array) -> list[Axis]:
    return [Bins(size, 1) for size in x.shape[2:]]


def _pool(
    x: Array, axes: Sequence[Axis], reduction: Reduction, indices: Indices | None = None
) -> list[Array]:
    dtype = as_dtype(x.dtype, "X's dtype")
    problem = Problem(x.shape, tuple(range(2, x.ndim)), tuple(axes), reduction, dtype, dtype)
    problem.check()
    return _engine.run(Forward(problem, indices), x)


def _mean(node: Node) -> Reduction:
    counts_padding = arguments.flag(node.get("count_include_pad", 0), "count_include_pad")
    return Reduction("avg", divisor="padded" if counts_padding else "real")


def _norm(node: Node) -> Reduction:
    return Reduction("lp", p=norm_order(node.get("p", 2), "p"))


def _max_pool(node: Node, x: Array) -> list[Array]:
    column_major = arguments.flag(node.get("storage_order", 0), "storage_order")
    if node.outputs == 1:
        return _pool(x, _windows(node, x), Reduction("max"))
    y, in_plane = _pool(x, _windows(node, x), Reduction("max"), Indices())
    return [y, _in_tensor(in_plane, x.shape, column_major)]


def _in_tensor(in_plane: Array, shape: tuple[int, ...], column_major: bool) -> Array:
    """Indices into the whole of an array, from those into each of its (N, C) planes."""
    plane, indices = shape[2:], in_plane.clip(min=0)
    if column_major:
        indices = numpy.ravel_multi_index(numpy.unravel_index(indices, plane), plane, order="F")
    starts = numpy.arange(shape[0] * shape[1], dtype=numpy.int64) * math.prod(plane)
    starts = starts.reshape(shape[:2] + (1,) * len(plane))
    return numpy.where(in_plane < 0, -1, starts + indices)


def _max_unpool(node: Node, y: Array, indices: Array, output_shape: Array = None) -> list[Array]:
    if indices.shape != y.shape:
        raise ValueError(f"I has shape {indices.shape}, but must have X's, {y.shape}")
    shape = _unpooled_shape(node, y.shape, output_shape)
    # ONNX's indices run over the whole tensor, so that it is one plane.
    size = math.prod(shape)
    if not y.size:
        return [numpy.zeros(shape, y.dtype)]
    for index in int(indices.min()), int(indices.max()):
        if not -1 <= index < size:
            raise ValueError(
                f"I holds {index}, but for an output of shape {shape} "
                f"each must be from 0 to {size - 1}, or -1 to be skipped"
            )
    job = Unpool.of(y, indices, dict(enumerate(shape)))
    job.check()
    return _engine.run(job, y, indices)


def _unpooled_shape(node: Node, shape: tuple[int, ...], wanted: Array) -> tuple[int, ...]:
    rank = len(shape) - 2
    windows, strides = node.integers("kernel_shape", rank), node.integers("strides", rank, 1)
    pads = node.integers("pads", 2 * rank, default=0)
    if wanted is not None:
        sizes: Any = wanted.tolist()
        if wanted.shape != (len(shape),) or sizes[:2] != [*shape[:2]] or min(sizes[2:]) < 1:
            raise ValueError(
                f"output_shape is {sizes}, but for X of shape {shape} must be "
                f"{shape[0]}, {shape[1]} and then {rank} sizes above 0"
            )
        return tuple(sizes)
    sizes = [
        (shape[2 + n] - 1) * strides[n] + windows[n] - pads[n] - pads[rank + n] for n in range(rank)
    ]
    if min(sizes) < 1:
        raise ValueError(f"pads is {list(pads)}, but for X of shape {shape} that leaves no output")
    return *shape[:2], *sizes


OPERATORS: dict[str, Callable[..., list[Array]]] = {
    "MaxPool": _max_pool,
    "AveragePool": lambda node, x: _pool(x, _windows(node, x), _mean(node)),
    "LpPool": lambda node, x: _pool(x, _windows(node, x), _norm(node)),
    "GlobalMaxPool": lambda node, x: _pool(x, _planes(x), Reduction("max")),
    "GlobalAveragePool": lambda node, x: _pool(x, _planes(x), _mean(node)),
    "GlobalLpPool": lambda node, x: _pool(x, _planes(x), _norm(node)),
    "MaxUnpool": _max_unpool,
}
