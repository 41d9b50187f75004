"""Turns Chainer's arguments into problems, and runs its four operations on them."""

import numbers
from dataclasses import dataclass
from typing import Any

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem import arguments
from poolkit._problem.axis import Windows, padded_windows
from poolkit._problem.dtypes import INT32, INT64
from poolkit._problem.jobs import Backward, Indices
from poolkit._problem.problem import Problem, Reduction

from .._shared import Input, pool, problem_of


@dataclass(frozen=True)
class Tracked:
    """An x whose operation must return its backward function too."""

    array: Array


def pooled_axis(size: int, k: int, s: int, p: int, cover_all: bool, d: int = 1) -> Windows:
    return padded_windows(size, k, s, d, p, p, "ceil" if cover_all else "floor")


def unpooled_size(size: int, k: int, s: int, p: int, cover_all: bool, d: int = 1) -> int:
    """The smallest size that pools to `size`."""
    overhang = s - 1 if cover_all else 0
    return s * (size - 1) + d * (k - 1) + 1 - 2 * p - overhang


class Operation:
    """An input with `ndim` spatial axes, or any number for None, and the windows along them."""

    def __init__(
        self, x: Any, ndim: int | None, ksize: Any, stride: Any, pad: Any, cover_all: Any = False
    ) -> None:
        self._tracked = isinstance(x, Tracked)
        self._x = Input.floats(x.array if self._tracked else x, "x")
        shape = self._x.layout.shape
        self._sizes = shape[2:]
        if not self._sizes or ndim not in (None, len(self._sizes)):
            raise ValueError(
                f"x has shape {shape}, but must have batch, channel and "
                f"{ndim or '1 or more'} spatial axes"
            )
        window = self._each(ksize, "ksize")
        strides = window if stride is None else self._each(stride, "stride")
        self._steps = list(zip(window, strides, self._each(pad, "pad", 0), strict=True))
        self._cover_all = arguments.flag(cover_all, "cover_all")
        self._shown = f"ksize {ksize!r}, stride {stride!r}, pad {pad!r} and cover_all {cover_all}"

    def max_pooling(self, return_indices: Any) -> Any:
        # Chainer's GPU kernels differ from its NumPy code in both of these.
        on_gpu = self._x.gpu is not None
        problem = self._pooling(Reduction("max", skip_nan=on_gpu))
        indices = Indices("window", INT32 if on_gpu else INT64)
        wanted = arguments.flag(return_indices, "return_indices")
        return self._result(*pool(problem, self._x, indices if wanted else None, self._tracked))

    def average_pooling(self, pad_value: Any) -> Any:
        if pad_value is not None and not (isinstance(pad_value, numbers.Real) and pad_value == 0):
            raise ValueError(f"pad_value is {pad_value!r}, but must be 0 or None")
        problem = self._pooling(Reduction("avg", divisor="real" if pad_value is None else "window"))
        return self._result(*pool(problem, self._x, None, self._tracked))

    def unpooling(self, outsize: Any) -> Any:
        problem = self._unpooling(Reduction("sum"), outsize)
        return self._transposed(Backward(problem))

    def upsampling(self, indexes: Any, outsize: Any) -> Any:
        problem = self._unpooling(Reduction("max"), outsize)
        _, indexes, layout, _ = self._x.companion(
            indexes, "indexes", problem.out_shape, INT32, INT64
        )
        return self._transposed(Backward(problem, window_indices=layout.dtype), indexes)

    def _transposed(self, job: Backward, *indexes: Array) -> Any:
        """Unpooling is a pooling's backward pass, so its own gradient is a forward pass."""

        def backward(dy: Array) -> Array:
            dy = self._x.companion(dy, "dy", job.problem.shape).array
            return _engine.run(job.transposed(), dy, *indexes, order=self._x.layout.order)[0]

        return self._result(_engine.run(job, self._x.array, *indexes)[0], backward)

    def _result(self, result: Any, backward: Any) -> Any:
        return (result, backward) if self._tracked else result

    def _each(self, value: Any, name: str, least: int = 1) -> tuple[int, ...]:
        return arguments.per_axis(arguments.integers(value, name, least), len(self._sizes), name)

    def _axes(self, sizes: tuple[int, ...]) -> list[Windows]:
        pairs = zip(sizes, self._steps, strict=True)
        return [pooled_axis(size, *step, self._cover_all) for size, step in pairs]

    def _pooling(self, reduction: Reduction) -> Problem:
        (shape, _, dtype), axes = self._x.layout, self._axes(self._sizes)
        if min(axis.out for axis in axes) < 1:
            raise ValueError(f"x has shape {shape}, in which no window fits with {self._shown}")
        return problem_of(shape, 2, axes, reduction, dtype)

    def _unpooling(self, reduction: Reduction, outsize: Any) -> Problem:
        """The pooling whose output has x's shape."""
        shape, _, dtype = self._x.layout
        if outsize is None:
            pairs = zip(self._sizes, self._steps, strict=True)
            sizes = tuple([unpooled_size(size, *step, self._cover_all) for size, step in pairs])
        else:
            sizes = self._each(outsize, "outsize")
        if min(*sizes, *self._sizes) < 1:
            raise ValueError(f"x has shape {shape}, which unpools to nothing with {self._shown}")
        axes = self._axes(sizes)
        pooled = tuple([axis.out for axis in axes])
        if pooled != self._sizes:
            raise ValueError(
                f"outsize is {outsize!r}, which pools to {pooled} with {self._shown}, "
                f"but must pool to x's {self._sizes}"
            )
        return problem_of((*shape[:2], *sizes), 2, axes, reduction, dtype)
