"""The functions that a rewritten graph calls in the place of several layers.

Each has PyTorch's meaning. What the fused kernels do not take, such as integers, an empty batch or
a tensor on another kind of device, goes through the layers one by one, which also raise PyTorch's
own errors. An eager call first looks for a plan, and only checks its arguments if it finds none.

An `offset` is the bias that was taken out of the convolution before a chain, and is still to be
added to x. On a GPU, adding it there would be one more pass over x.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import _arguments, _calls, _jit
from ._eager import is_plain
from ._eager_jobs import Recipe, run_eagerly
from ._fused import Tensors, recipe, through_operator
from ._internals import check_norm_rank
from ._layer import Layer
from ._memory import why_not_dense
from ._operators import POOL
from ._pyramid import PYRAMID, pyramid_recipe

OPERATOR = "pool"
"""The name of a `Pooling` whose values are the arguments of that operator."""

CONVOLUTION_FUNCTIONS: dict[int, Callable[..., Tensor]] = {
    1: torch.conv1d,
    2: torch.conv2d,
    3: torch.conv3d,
}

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


def _autocast(y: Tensor, name: str) -> Tensor:
    """The result of the pool of that name, in the type that autocast would have given it."""
    widened: Tensor = _calls.autocast(y) if name.endswith("3d") else y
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


def pool(x: Tensor, name: str, values: tuple[Any, ...]) -> Tensor:
    """A pool alone."""
    pooling = Pooling(name, values)
    if not _is_fusible(x):
        return pooling.apart(x)
    return _autocast(POOL(x, *pooling.layer(x))[0], name)


def unbiased(x: Tensor, convolution: Any) -> Tensor:
    """What a convolution module with zero padding gives, without its bias."""
    function = CONVOLUTION_FUNCTIONS[len(convolution.stride)]
    steps = convolution.stride, convolution.padding, convolution.dilation, convolution.groups
    y: Tensor = function(x, convolution.weight, None, *steps)
    return y


def _by_channel(offset: Tensor, pooling: Pooling) -> Tensor:
    return offset.view(-1, *[1] * pooling.rank)


def _offset(x: Tensor, offset: Tensor | None, pooling: Pooling) -> Tensor:
    return x if offset is None else x + _by_channel(offset, pooling).to(x.dtype)


def _shifted(x: Tensor, offset: Tensor | None, pooling: Pooling) -> Tensors:
    return Tensors(x, shift=None if offset is None else _by_channel(offset, pooling))


def _activation_recipe(
    activation: str, name: str, values: Any, train: bool, x: Tensor, _: None, offset: Tensor | None
) -> Recipe | None:
    if not _is_fusible(x, offset):
        return None
    pooling = Pooling(name, values)
    return recipe(train, _shifted(x, offset, pooling), pooling.layer(x), activation)


def activation_pool(
    x: Tensor, offset: Tensor | None, activation: str, name: str, values: tuple[Any, ...]
) -> Tensor:
    if outputs := run_eagerly((_activation_recipe, activation, name, values), 1.0, x, None, offset):
        return _autocast(outputs[0], name)
    pooling = Pooling(name, values)
    if not _is_fusible(x, offset):
        return pooling.apart(_activated(_offset(x, offset, pooling), activation))
    (y,) = through_operator(_shifted(x, offset, pooling), pooling.layer(x), activation)
    return _autocast(y, name)


def _is_fusible_norm(tensors: Tensors, training: bool, eps: float, pooling: Pooling) -> bool:
    x, vectors = tensors.x, tensors.present[1:]
    mean, variance = (
        (tensors.running_mean, tensors.running_variance)
        if training
        else (tensors.mean, tensors.variance)
    )
    return (
        _is_fusible(x, *vectors)
        and x.dim() == pooling.rank + 2
        and all(each.shape == x.shape[1:2] for each in vectors)
        and (mean is None) == (variance is None)
        and (x.numel() > x.shape[1] if training else mean is not None)
        and eps > 0
    )


def _norm_recipe(
    training: bool,
    eps: float,
    activation: str | None,
    name: str,
    values: Any,
    train: bool,
    *arguments: Any,
) -> Recipe | None:
    tensors, pooling = Tensors(*arguments), Pooling(name, values)
    if not _is_fusible_norm(tensors, training, eps, pooling):
        return None
    updated = tensors.running_mean, tensors.running_variance
    if not all(each is None or each.is_contiguous() for each in updated):
        return None
    return recipe(train, tensors, pooling.layer(tensors.x), activation, eps)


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
    if training:
        tensors = Tensors(x, weight, bias, None, None, None, offset, running_mean, running_var)
    else:
        tensors = Tensors(x, weight, bias, running_mean, running_var, None, offset)
    spelling = _norm_recipe, training, eps, activation, name, values
    if outputs := run_eagerly(spelling, momentum, *tensors):
        return _autocast(outputs[0], name)
    pooling = Pooling(name, values)
    if not _is_fusible_norm(tensors, training, eps, pooling):
        vectors = running_mean, running_var, weight, bias
        normed = functional.batch_norm(
            _offset(x, offset, pooling), *vectors, training, momentum, eps
        )
        return pooling.apart(_activated(normed, activation))
    # The operator takes neither an offset nor running statistics, and Inductor fuses what follows.
    y, *moments = through_operator(
        _without_offset(tensors, pooling), pooling.layer(x), activation, eps
    )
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
    return _autocast(y, name)


def _without_offset(tensors: Tensors, pooling: Pooling) -> Tensors:
    """The inputs of a norm that does the same if it ignores the offset."""
    x, shift, mean, offset = tensors.x, tensors.shift, tensors.mean, tensors.offset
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
    training, momentum = norm.training, norm.momentum
    mean, variance = norm.running_mean, norm.running_var
    if not training:
        training = mean is None and variance is None
    elif not norm.track_running_stats:
        mean = variance = None
    elif (batches := norm.num_batches_tracked) is not None:
        batches.add_(1)
        if momentum is None:  # every batch so far counts equally
            momentum = 1 / float(batches)
    options = norm.weight, norm.bias, training, momentum or 0.0, norm.eps
    return norm_pool(x, mean, variance, *options, *rest)


def _pyramid_layer(x: Tensor, dim: int, pooling: Pooling) -> Layer | None:
    """The layer of a pyramid that can be fused."""
    if not (_is_fusible(x) and -x.dim() <= dim < x.dim()):
        return None
    layer = pooling.layer(x)
    return None if dim % x.dim() in [axis % x.dim() for axis in layer.axes] else layer


def _pyramid_recipe(
    levels: int, dim: int, name: str, values: Any, train: bool, x: Tensor
) -> Recipe | None:
    layer = _pyramid_layer(x, dim, Pooling(name, values))
    return pyramid_recipe(train, x, layer, levels, dim % x.dim()) if layer else None


def pyramid(x: Tensor, levels: int, dim: int, name: str, values: tuple[Any, ...]) -> Tensor:
    """x and `levels` maxima, each of the one before, concatenated along `dim`."""
    if outputs := run_eagerly((_pyramid_recipe, levels, dim, name, values), 1.0, x):
        return _autocast(outputs[0], name)
    pooling = Pooling(name, values)
    layer = _pyramid_layer(x, dim, pooling)
    if layer is not None:
        return _autocast(_jit.call(PYRAMID, x, *layer, levels, dim % x.dim())[0], name)
    parts = [x]
    for _ in range(levels):
        parts.append(pooling.apart(parts[-1]))
    return torch.cat(parts, dim)
