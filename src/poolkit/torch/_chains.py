"""The functions that a rewritten graph calls in the place of several layers.

Each has PyTorch's meaning. What the fused kernels do not take, such as integers, an empty batch or
a tensor on another kind of device, goes through the layers one by one, which also raise PyTorch's
own errors.

An `offset` is the bias that was taken out of the convolution before a chain, and is still to be
added to x. On a GPU, adding it there would be one more pass over x.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _arguments, _calls, _jit
from ._eager import is_plain
from ._fused import Tensors, fused_pool
from ._internals import check_norm_rank
from ._layer import Layer
from ._memory import why_not_dense
from ._operators import POOL
from ._pyramid import PYRAMID

OPERATOR = "pool"
"""The name of a `Pooling` whose values are the arguments of that operator."""

_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Pooling(NamedTuple):
    """A function of `torch.nn.functional` by name, with all its arguments after the first."""

    name: str
    values: tuple[Any, ...]

    @property
    def rank(self) -> int:
        return len(self.values[0]) if self.name == OPERATOR else int(self.name[-2])

    def layer(self, x: Tensor) -> Layer:
        if self.name == OPERATOR:
            return Layer(*self.values)
        indices = (False,) if self.name.startswith("adaptive_avg") else ()
        return _jit.checked(_arguments.layer_for, self.name, x, (*self.values, *indices))

    def apart(self, x: Tensor) -> Tensor:
        if self.name == OPERATOR:
            y: Tensor = POOL(x, *self.values)[0]
        else:
            y = getattr(functional, self.name)(x, *self.values)
        return y

    def autocast(self, y: Tensor) -> Tensor:
        """y in the type that autocast would have given it."""
        widened: Tensor = _calls.autocast(y) if self.name.endswith("3d") else y
        return widened


def _is_fusible(*tensors: Tensor | None) -> bool:
    present = [tensor for tensor in tensors if tensor is not None]
    x = present[0]
    on_our_device = x.is_cpu or (x.is_cuda and torch.version.hip is None)
    return (
        on_our_device
        and why_not_dense(x) is None
        and 0 not in x.shape
        and all(each.dtype in _FLOATS and each.device == x.device for each in present)
    )


def _activated(x: Tensor, activation: str | None) -> Tensor:
    y: Tensor = getattr(functional, activation)(x) if activation else x
    return y


def _fused(
    tensors: Tensors, pooling: Pooling, activation: str | None, eps: Any = None
) -> list[Tensor]:
    y, *moments = fused_pool(tensors, pooling, lambda: pooling.layer(tensors.x), activation, eps)
    return [pooling.autocast(y), *moments]


def pool(x: Tensor, name: str, values: tuple[Any, ...]) -> Tensor:
    """A pool alone."""
    pooling = Pooling(name, values)
    if not _is_fusible(x):
        return pooling.apart(x)
    return pooling.autocast(POOL(x, *pooling.layer(x))[0])


def unbiased(x: Tensor, convolution: Any) -> Tensor:
    """What a convolution module with zero padding gives, without its bias."""
    function = getattr(functional, f"conv{len(convolution.stride)}d")
    steps = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
    y: Tensor = function(x, convolution.weight, None, *steps)
    return y


def _by_channel(offset: Tensor, pooling: Pooling) -> Tensor:
    return offset.view(-1, *[1] * pooling.rank)


def _offset(x: Tensor, offset: Tensor | None, pooling: Pooling) -> Tensor:
    return x if offset is None else x + _by_channel(offset, pooling).to(x.dtype)


def activation_pool(
    x: Tensor, offset: Tensor | None, activation: str, name: str, values: tuple[Any, ...]
) -> Tensor:
    pooling = Pooling(name, values)
    if not _is_fusible(x, offset):
        return pooling.apart(_activated(_offset(x, offset, pooling), activation))
    shift = None if offset is None else _by_channel(offset, pooling)
    return _fused(Tensors(x, shift=shift), pooling, activation)[0]


def norm_pool(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    offset: Tensor | None,
    activation: str | None,
    name: str,
    values: tuple[Any, ...],
) -> Tensor:
    """`batch_norm` of the first eight arguments, then any activation, then the pool."""
    pooling, vectors = Pooling(name, values), (running_mean, running_var, weight, bias)
    if not (
        _is_fusible(x, *vectors, offset)
        and x.dim() == pooling.rank + 2
        and all(each is None or each.shape == x.shape[1:2] for each in vectors)
        and (running_mean is None) == (running_var is None)
        and (x.numel() > x.shape[1] if training else running_mean is not None)
        and eps > 0
    ):
        normed = functional.batch_norm(
            _offset(x, offset, pooling), *vectors, training, momentum, eps
        )
        return pooling.apart(_activated(normed, activation))
    given = (None, None) if training else (running_mean, running_var)
    tensors = Tensors(x, weight, bias, *given)
    y, *moments = _fused(_with_offset(tensors, offset, pooling), pooling, activation, eps)
    if training and running_mean is not None and running_var is not None:
        mean, variance = (each.detach().view(-1) for each in moments)
        mean = mean if offset is None else mean + offset.detach()
        count = x.numel() // x.shape[1]
        for running, latest in (
            (running_mean, mean),
            (running_var, variance * (count / (count - 1))),
        ):
            # As in PyTorch, this is no change that a graph which saved the statistics must refuse.
            (running.data if is_plain(running) else running).lerp_(
                latest.to(running.dtype), momentum
            )
    return y


def _with_offset(tensors: Tensors, offset: Tensor | None, pooling: Pooling) -> Tensors:
    """The inputs of a norm that acts as if x had the offset."""
    x, _, shift, mean, _, _ = tensors
    if offset is None:
        return tensors
    needs_gradient = offset.requires_grad and torch.is_grad_enabled()
    if mean is None and needs_gradient:
        # The batch's own mean removes it. An optimiser still expects its gradient, which is 0.
        return tensors._replace(shift=offset * 0 if shift is None else shift.add(offset, alpha=0))
    if mean is None:
        return tensors
    if needs_gradient:
        return tensors._replace(x=_offset(x, offset, pooling))
    return tensors._replace(mean=mean.to(torch.promote_types(mean.dtype, torch.float32)) - offset)


def norm_module_pool(x: Tensor, norm: Any, *rest: Any) -> Tensor:
    """`norm_pool` with a module's parameters, mode and running statistics as they are now."""
    check_norm_rank(norm, x)
    tracks = norm.training and norm.track_running_stats
    momentum = norm.momentum or 0.0
    if tracks and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:  # every batch so far counts equally
            momentum = 1 / float(norm.num_batches_tracked)
    running = (norm.running_mean, norm.running_var) if tracks or not norm.training else (None, None)
    training = norm.training or (norm.running_mean is None and norm.running_var is None)
    options = norm.weight, norm.bias, training, momentum, norm.eps
    return norm_pool(x, running[0], running[1], *options, *rest)


def pyramid(x: Tensor, levels: int, dim: int, name: str, values: tuple[Any, ...]) -> Tensor:
    """x and `levels` maxima, each of the one before, concatenated along `dim`."""
    pooling = Pooling(name, values)
    if _is_fusible(x) and -x.dim() <= dim < x.dim():
        layer = pooling.layer(x)
        if dim % x.dim() not in [axis % x.dim() for axis in layer.axes]:
            return pooling.autocast(_jit.call(PYRAMID, x, *layer, levels, dim % x.dim())[0])
    parts = [x]
    for _ in range(levels):
        parts.append(pooling.apart(parts[-1]))
    return torch.cat(parts, dim)
