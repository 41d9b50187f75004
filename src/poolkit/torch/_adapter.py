"""`poolkit.max_pool(tensor)` and its siblings, where PyTorch must see the call."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from poolkit._arrays.base import is_number
from poolkit._pool import Pool
from poolkit._problem.arguments import check_like
from poolkit._problem.prologue import vjp_gradients
from poolkit._problem.unpool import Unpool
from poolkit._unpool import job_for

from . import _jit
from ._autograd import derivative_arguments, saved_by
from ._direct import run as run_directly
from ._eager import BoundLayer, bound_layers, is_eager, is_plain
from ._eager_unpool import unpool_eagerly
from ._fused import Tensors, fused_pool, fused_vjp
from ._internals import implementation_of
from ._kernels import Bound, publish
from ._layer import Layer, layer_of
from ._memory import TorchAdapter, refuse_unusable, signature
from ._operators import POOL, TRAIN, UNPOOL, VJP


def _needs_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _check_like(tensor: Any, name: str, like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, but must be a PyTorch tensor as x is"
        )
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {like.device} as x is")
    check_like(name, tensor.dtype, tensor.shape, like.dtype, like.shape)


def _into(out: Any, result: Tensor) -> Tensor:
    if out is None:
        return result
    _check_like(out, "out", result)
    if _needs_gradient(result) or _needs_gradient(out):
        raise ValueError("out is given, but cannot be used with tensors that require a gradient")
    copied: Tensor = out.copy_(result)
    return copied


def _differentiable_layer(pool: Pool, x: Tensor) -> Layer:
    refuse_unusable(x, "x")
    layer = layer_of(pool, x)
    if not layer.is_differentiable(x):
        raise TypeError(
            f"x has dtype {x.dtype} and dtype is {pool.dtype}, but only floats have gradients"
        )
    return layer


def _tensors(x: Tensor, operands: Mapping[str, Tensor]) -> Tensors:
    for name, tensor in {"x": x, **operands}.items():
        refuse_unusable(tensor, name)
    return Tensors(x, **operands)


def _bound_layer(pool: Pool, x: Tensor) -> BoundLayer:
    key = pool._spelling, signature(x)
    return bound_layers.get(key) or bound_layers.keep(key, BoundLayer(layer_of(pool, x), x))


def _unpool_arguments(job: Unpool, check: bool | None) -> tuple[Any, ...]:
    return [dim - len(job.shape) for dim in job.dims], None, job.sizes, check, False


def _unpooling(y: Tensor, indices: Tensor, size: Any, axes: Any, check: bool | None) -> Any:
    return _unpool_arguments(job_for(y, indices, size, axes), check)


class DifferentiableAdapter(TorchAdapter):
    """This adapter lets autograd, the tracers and the transforms see a call."""

    def takes_over(self, array: Tensor) -> bool:
        return _needs_gradient(array) or not is_plain(array)

    def stand_in(self, array: Tensor) -> Any:
        return super().stand_in(array.detach())

    def shortcut(self, pool: Pool, x: Tensor) -> Any:
        if _needs_gradient(x):
            return _bound_layer(pool, x).run(x) if is_plain(x) else None
        if not (is_eager(x) and run_directly) or pool.return_indices:
            return None
        found = run_directly(implementation_of(x), pool._spelling)
        if type(found) is Tensor:
            return found
        if not (found and is_plain(x)):
            return None
        call = pool._call_for(self, x)
        outputs: list[Tensor] = call([x])
        publish(found, Bound(call, [0]), outputs)
        return outputs[0]

    def pool(self, pool: Pool, x: Tensor, out: Tensor | None) -> Any:
        refuse_unusable(x, "x")
        outputs = _jit.call(POOL, x, *layer_of(pool, x))
        y = _into(out, outputs[0])
        return (y, outputs[1]) if pool.return_indices else y

    def vjp(self, pool: Pool, x: Tensor) -> tuple[Any, Callable[..., Tensor]]:
        layer = _differentiable_layer(pool, x)
        outputs = _jit.call(TRAIN, x, *layer)
        values = *derivative_arguments(x, layer), *saved_by(x, layer, outputs)
        like = outputs[0].new_empty(()).expand(outputs[0].shape)

        def backward(dy: Tensor, *, out: Tensor | None = None) -> Tensor:
            _check_like(dy, "dy", like)
            return _into(out, _jit.call(VJP, dy, *values))

        result = (outputs[0], outputs[1]) if pool.return_indices else outputs[0]
        return result, backward

    def operand(self, value: Any, x: Tensor) -> Any:
        if not is_number(value):
            return value
        return torch.full((), float(value), dtype=torch.float64, device=x.device)

    def fused(self, pool: Pool, x: Tensor, operands: Mapping[str, Tensor], out: Any) -> Any:
        outputs = fused_pool(pool, _tensors(x, operands))
        y = _into(out, outputs[0])
        return (y, outputs[1]) if pool.return_indices else y

    def fused_vjp(
        self, pool: Pool, x: Tensor, operands: Mapping[str, Tensor]
    ) -> tuple[Any, Callable[..., Any]]:
        layer = _differentiable_layer(pool, x)
        outputs, pull = fused_vjp(_tensors(x, operands), layer, pool.activation)
        like = outputs[0].new_empty(()).expand(outputs[0].shape)

        def backward(dy: Tensor, *, out: Tensor | None = None) -> Any:
            _check_like(dy, "dy", like)
            found = {Tensors._fields[position]: each for position, each in pull(dy).items()}
            return vjp_gradients(_into(out, found.pop("x")), found)

        return tuple(outputs) if pool.return_indices else outputs[0], backward

    def unpool_shortcut(self, y: Tensor, indices: Tensor, *options: Any) -> Tensor | None:
        return unpool_eagerly(_unpooling, y, indices, *options)

    def unpool(self, job: Unpool, y: Tensor, indices: Tensor, check: bool | None) -> Any:
        refuse_unusable(y, "y")
        refuse_unusable(indices, "indices")
        return _jit.call(UNPOOL, y, indices, *_unpool_arguments(job, check))


ADAPTER = DifferentiableAdapter()
