"""The pooling descriptor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from poolkit._problem.axis import Windows, padded_windows
from poolkit._problem.jobs import Backward, Blend, Forward, Job
from poolkit._problem.layout import Layout
from poolkit._problem.problem import Problem, Reduction

from . import _arguments as arguments
from ._enums import NanPropagation, PoolingMode
from ._errors import bad_param, not_supported
from ._handle import Handle
from ._operation import BACKWARD, FORWARD, Operation, check_alike, layout_of
from ._tensors import is_null

MAX_AXES = 6

_AVERAGES = {
    PoolingMode.AVERAGE_COUNT_INCLUDE_PADDING: Reduction("avg", divisor="padded"),
    PoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING: Reduction("avg", divisor="real"),
}


class PoolingFields(NamedTuple):
    mode: PoolingMode
    nan: NanPropagation
    window: tuple[int, ...]
    padding: tuple[int, ...]
    stride: tuple[int, ...]


def _per_axis(value: Any, name: str, least: int, window: tuple[int, ...]) -> tuple[int, ...]:
    if not arguments.is_sequence(value):
        return (arguments.integer(value, name, least),) * len(window)
    entries = arguments.integers(value, name, least)
    if len(entries) != len(window):
        raise bad_param(f"{name} is {entries}, but needs one entry for each of window {window}")
    return entries


def _check_rank(fields: PoolingFields, shape: tuple[int, ...], name: str) -> None:
    if len(shape) != len(fields.window) + 2:
        raise bad_param(
            f"{name} has shape {shape}, but must have {len(fields.window) + 2} dimensions: "
            f"N, C and one for each of window {fields.window}"
        )


def _problem(fields: PoolingFields, layouts: dict[str, Layout], x: str, y: str) -> Problem:
    """The problem for these tensors. Its output size is `y`'s, whatever the formula gives."""
    shape, _, dtype = layouts[x]
    out_shape = layouts[y].shape
    _check_rank(fields, shape, x)
    _check_rank(fields, out_shape, y)
    if out_shape[:2] != shape[:2]:
        raise bad_param(
            f"{y} has shape {out_shape}, but must have {x}'s batch and channels, {shape[:2]}"
        )
    if dtype.kind == "bool":
        raise not_supported(f"{x} has dtype bool, but pooling takes floats and integers")
    mode, nan, *geometry = fields
    axes = tuple(
        Windows(size, out, window, stride, before=padding, after=padding)
        for size, out, window, padding, stride in zip(
            shape[2:], out_shape[2:], *geometry, strict=True
        )
    )
    skip_nan = nan is NanPropagation.NOT_PROPAGATE
    reduction = _AVERAGES.get(mode) or Reduction("max", skip_nan, finite=True)
    problem = Problem(shape, tuple(range(2, len(shape))), axes, reduction, dtype, dtype)
    try:
        problem.check()
    except ValueError as error:
        raise not_supported(str(error)) from None
    return problem


class PoolingDescriptor(Operation[PoolingFields]):
    """A mode, a NaN option, and a window, padding and stride on each of 1 to 6 axes.

    It is empty without arguments, and otherwise set as by `set`.

    >>> import numpy
    >>> pool = PoolingDescriptor(PoolingMode.MAX, NanPropagation.PROPAGATE, (2, 2), (0, 0), (2, 2))
    >>> x = numpy.arange(8.0).reshape(1, 1, 2, 4)
    >>> y = numpy.empty(pool.output_dims(x))
    >>> pool.forward(Handle(), x, y)
    >>> y
    array([[[[5., 7.]]]])
    """

    def __init__(
        self,
        mode: Any = None,
        nan: Any = None,
        window: Any = None,
        padding: Any = None,
        stride: Any = None,
    ) -> None:
        super().__init__()
        if any(argument is not None for argument in (mode, nan, window, padding, stride)):
            self.set(mode, nan, window, padding, stride)

    def set(
        self,
        mode: Any,
        nan: Any,
        window: Sequence[int],
        padding: Sequence[int] | int,
        stride: Sequence[int] | int,
    ) -> None:
        """Set the fields. One integer `padding` or `stride` serves every axis."""
        mode = arguments.member(mode, "mode", PoolingMode)
        nan = arguments.member(nan, "nan", NanPropagation)
        window = arguments.integers(window, "window")
        arguments.check_count(len(window), "window", 1, MAX_AXES)
        padding = _per_axis(padding, "padding", 0, window)
        self._set(PoolingFields(mode, nan, window, padding, _per_axis(stride, "stride", 1, window)))

    def set_2d(
        self,
        mode: Any,
        nan: Any,
        window_h: int,
        window_w: int,
        padding_h: int,
        padding_w: int,
        stride_h: int,
        stride_w: int,
    ) -> None:
        """Set a pooling over two axes, as `cudnnSetPooling2dDescriptor` does."""
        self.set(mode, nan, (window_h, window_w), (padding_h, padding_w), (stride_h, stride_w))

    def get_2d(self) -> tuple[int, ...]:
        """The eight arguments of `set_2d`."""
        mode, nan, window, padding, stride = self._get()
        if len(window) != 2:
            raise bad_param(f"the descriptor has window {window}, but a 2-d getter needs two axes")
        return mode, nan, *window, *padding, *stride

    def output_dims(self, x: Any) -> tuple[int, ...]:
        """The shape of y, rounded down, for an array or a `TensorDescriptor`."""
        fields, shape = self._get(), layout_of(x, "x").shape
        _check_rank(fields, shape, "x")
        axes = zip(shape[2:], fields.window, fields.stride, fields.padding, strict=True)
        sizes = [padded_windows(size, k, stride, 1, pad, pad).out for size, k, stride, pad in axes]
        if min(sizes) < 1:
            raise bad_param(
                f"window is {fields.window}, but must fit in x of shape {shape} "
                f"with padding {fields.padding}"
            )
        return *shape[:2], *sizes

    def forward(
        self, handle: Handle, x: Any, y: Any, alpha: float = 1.0, beta: float = 0.0
    ) -> None:
        """`y = alpha * pool(x) + beta * y`, for as many windows as `y` has elements."""
        self._run(handle, FORWARD, (x, y), alpha, beta)

    def backward(
        self,
        handle: Handle,
        y: Any,
        dy: Any,
        x: Any,
        dx: Any,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        """`dx = alpha * gradient + beta * dx`. For an average, `y` and `x` may be None."""
        if self._get().mode in _AVERAGES and (is_null(y) or is_null(x)):
            self._run(handle, ("dy", "dx"), (dy, dx), alpha, beta)
        else:
            self._run(handle, BACKWARD, (y, dy, x, dx), alpha, beta)

    @staticmethod
    def _job(fields: PoolingFields, layouts: dict[str, Layout], blend: Blend) -> Job:
        if "dx" not in layouts:
            return Forward(_problem(fields, layouts, "x", "y"), blend=blend)
        for pair in (("y", "dy"), ("x", "dx")):
            check_alike({name: layouts[name] for name in pair if name in layouts}, "shape")
        problem = _problem(fields, layouts, "dx", "dy")
        if not problem.dtype.is_float:
            raise not_supported(f"dy has dtype {problem.dtype}, but only floats have gradients")
        return Backward(problem, from_input=True, blend=blend)
