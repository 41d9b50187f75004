"""PyTorch's own pooling operators as poolkit's jobs, for `enable`.

A call is taken only if PyTorch's kernel would take it too. Any other is declined, so that its
answer or its exception is PyTorch's own.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poolkit._engine import Call
from poolkit._problem.jobs import Backward, Job
from poolkit._problem.plane_indices import BackwardFromIndices
from poolkit._problem.unpool import Unpool

from . import _arguments
from ._index_check import IndexCheck
from ._kernels import Bound
from ._layer import Layer

LOG = logging.getLogger("poolkit")

_FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16


class Declined(Exception):
    """The call is left to PyTorch's kernel, for this reason."""


class Operator(NamedTuple):
    """An operator's name in `aten`, and the function that binds its arguments or declines."""

    name: str
    bind: Callable[..., Bound]

    def bind_or_decline(self, *values: Any) -> Bound | None:
        try:
            bound = self.bind(*values)
        # These are also the types of poolkit's own refusals of arguments.
        except (Declined, RuntimeError, ValueError, TypeError) as reason:
            LOG.info("declined %s, so PyTorch runs it: %s", self._describe(values), reason)
            return None
        if LOG.isEnabledFor(logging.INFO):
            steps = bound.call.plans[bound.call.device.align][0].steps
            schedules = ", ".join(step.schedule for step in steps)
            LOG.info("planned %s with the schedules %s", self._describe(values), schedules)
        return bound

    def _describe(self, values: Sequence[Any]) -> str:
        texts = [
            f"{value.dtype} {tuple(value.shape)} with strides {value.stride()} on {value.device}"
            if isinstance(value, Tensor)
            else repr(value)
            for value in values
        ]
        return f"aten::{self.name}({', '.join(texts)})"


def _check_input(name: str, x: Tensor) -> None:
    if x.dtype not in _FLOATS:
        raise Declined(f"the input is {x.dtype}, and only floats are taken")
    if not x.numel():
        raise Declined("the input is empty")
    if name == "avg_pool3d" and x.is_cpu and x.element_size() == 2:
        raise Declined("PyTorch has no such kernel on a CPU")
    unbatched_volume = name == "max_pool3d" and x.dim() == 4
    if unbatched_volume and (not x.is_contiguous() or _arguments.dim_order(x, 2) != [0, 1, 2, 3]):
        raise Declined("PyTorch has its own rules for such strides without a batch")


def _layer(name: str, x: Tensor, values: tuple[Any, ...]) -> Layer:
    """The layer of the function in `torch.nn.functional`, under its kernel's stricter rules."""
    _check_input(name, x)
    layer = _arguments.layer_for(name, x, values)
    steps = zip(layer.axes, layer.window, layer.padding[::2], layer.dilation, strict=False)
    for axis, window, padding, dilation in steps:
        if padding > window // 2:
            raise Declined("the padding is more than half of the window")
        if padding and dilation > x.shape[axis]:
            raise Declined("a window may hold only padding, and PyTorch gives it some index")
        if name == "avg_pool3d" and x.shape[axis] < window:
            raise Declined("the input is smaller than the window")
    if max([*layer.window, *layer.stride, *layer.dilation], default=0) >= 1 << 31:
        raise Declined("a window, a stride or a dilation is past PyTorch's 32 bits")
    if len(layer.axes) == 3 and name != "max_pool3d":  # whose results are always contiguous
        return layer._replace(dim_order=range(x.dim()))
    return layer


def _bound(job: Job, layer: Layer, tensors: Sequence[Tensor], inputs: Sequence[int]) -> Bound:
    if len({tensor.device for tensor in tensors}) > 1:
        raise Declined("the tensors are on different devices")
    order = tuple(layer.dim_order or ())
    return Bound(Call(job, [tensors[position] for position in inputs], order=order), inputs)


def _forward(name: str, extra: tuple[Any, ...], x: Tensor, *values: Any) -> Bound:
    layer = _layer(name, x, (*values, *extra))
    return _bound(layer.forward(x), layer, [x], [0])


def _is_in_both_formats(shape: Sequence[int]) -> bool:
    """Whether a contiguous image is channels last too, so that PyTorch sees no need to restride."""
    return shape[-3] == 1 or shape[-2] == shape[-1] == 1


def _backward(name: str, dy: Tensor, x: Tensor, values: Sequence[Any], indices: Any) -> Bound:
    """x gives only its shape and its memory format."""
    layer = _layer(name, x, tuple(values))
    problem = layer.problem(x.shape, x.dtype)
    if name == "adaptive_avg_pool2d" and x.is_cuda and _is_in_both_formats(x.shape):
        layer = layer._replace(dim_order=range(x.dim()))
    if indices is None:
        return _bound(Backward(problem), layer, [dy, x], [0])
    return _bound(BackwardFromIndices(problem), layer, [dy, x, indices], [0, 2])


def _windowed_backward(name: str, dy: Tensor, x: Tensor, *values: Any) -> Bound:
    if name.startswith("avg"):
        return _backward(name, dy, x, values, None)
    return _backward(name, dy, x, (*values[:-1], True), values[-1])


def _adaptive_backward(name: str, dy: Tensor, x: Tensor, indices: Tensor | None = None) -> Bound:
    output_size = list(dy.shape[-int(name[-2]) :])
    return _backward(name, dy, x, (output_size, False), indices)


def _operators(rank: int) -> list[Operator]:
    kinds = "max", "avg", "adaptive_max", "adaptive_avg"
    largest, mean, bins_largest, bins_mean = (f"{kind}_pool{rank}d" for kind in kinds)
    partial = functools.partial
    return [
        Operator(f"{largest}_with_indices", partial(_forward, largest, (True,))),
        Operator(f"{largest}_with_indices_backward", partial(_windowed_backward, largest)),
        Operator(mean, partial(_forward, mean, ())),
        Operator(f"{mean}_backward", partial(_windowed_backward, mean)),
        Operator(bins_largest, partial(_forward, bins_largest, (True,))),
        Operator(f"{bins_largest}_backward", partial(_adaptive_backward, bins_largest)),
        Operator(f"_{bins_mean}", partial(_forward, bins_mean, (False,))),
        Operator(f"_{bins_mean}_backward", partial(_adaptive_backward, bins_mean)),
    ]


BACKEND_OPERATORS = [*_operators(2), *_operators(3)]
"""The operators with a kernel for each backend. PyTorch's 1-d layers call the 2-d ones."""

WITHOUT_INDICES = [
    Operator(name, functools.partial(_forward, name, (False,)))
    for name in ("max_pool2d", "max_pool3d")
]
"""The operators that PyTorch composes of those with indices, which it then throws away."""


def _unpool(y: Tensor, indices: Tensor, output_size: Sequence[int], *steps: Sequence[int]) -> Bound:
    """PyTorch's scatter is quicker than poolkit's passes, but it is not deterministic."""
    rank = 3 if steps else 2
    _check_input("max_unpool", y)
    if not torch.are_deterministic_algorithms_enabled():
        raise Declined("it is faster there, and deterministic algorithms are not asked for")
    _arguments.check_input("max_unpool", y, rank)
    if indices.dtype != torch.int64 or any(len(each) != rank for each in (output_size, *steps)):
        raise Declined("the indices are not int64, or an argument has the wrong length")
    job = Unpool.of(y, indices, dict(enumerate(output_size, y.dim() - rank)))
    job.check()
    order = _arguments.dim_order(y, rank) if rank == 2 and y.is_cpu else range(y.dim())
    call = Call(job, [y, indices], order=tuple(order))
    return Bound(call, [0, 1], IndexCheck(job, True))


UNPOOLING = [Operator(name, _unpool) for name in ("max_unpool2d", "max_unpool3d")]
"""Whether these are taken depends on a setting as well as on their arguments."""
