"""Calls that nothing traces go round the dispatcher, which costs more than a small layer does."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from poolkit._engine import Call, Training
from poolkit._problem.bounded_cache import BoundedCache

from ._autograd import derivative_arguments
from ._direct import run_on_all
from ._internals import (
    SingleLevelFunction,
    dispatch_mode_count,
    has_storage,
    is_jit_tracing,
    is_profiling,
    is_zero_tensor,
    may_be_in_transform,
    may_have_tangent,
)
from ._kernels import Bound, publish
from ._layer import Layer, order_of
from ._operators import VJP

_ORDINARY = Tensor, torch.nn.Parameter

unused_numbers = itertools.count(1)
"""The numbers by which `run_on_all` tells jobs apart."""


def is_eager(x: Any) -> bool:
    """Tell quickly whether `x` may be plain. A profile shows only what the dispatcher sees."""
    return (
        not is_dynamo_compiling()
        and type(x) in _ORDINARY
        and not (has_torch_function_unary(x) or is_jit_tracing() or is_profiling())
    )


def is_plain(x: Any) -> bool:
    """Tell whether `x` is a tensor whose memory holds its values, and only autograd is watching."""
    return (
        not is_dynamo_compiling()
        and type(x) in _ORDINARY
        and not (
            has_torch_function_unary(x)
            or dispatch_mode_count()
            or may_be_in_transform()
            or is_jit_tracing()
            or x.is_nested
        )
        and has_storage(x)
        and (x.is_cpu or x.is_cuda)
        and not (x.is_neg() or is_zero_tensor(x) or may_have_tangent(x))
    )


class BoundLayer:
    """A layer bound to the layout of a plain tensor; it runs on any other like it."""

    def __init__(self, layer: Layer, x: Tensor) -> None:
        self.layer, self._order = layer, order_of(x, layer.dim_order)
        self.values = derivative_arguments(x, layer)
        self.training = Training(Call(layer.forward(x, train=True), [x], order=self._order))
        self.inference = Call(layer.forward(x), [x], order=self._order)
        self._differentiable = layer.is_differentiable(x)
        self.forward_number, self.backward_number = next(unused_numbers), next(unused_numbers)

    def run(self, x: Tensor) -> Any:
        if x.requires_grad and is_grad_enabled() and self._differentiable:
            return _record(x, self)
        outputs = self.inference((x,))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _run(number: int, bind: Callable[..., Call], *tensors: Tensor) -> list[Tensor] | None:
    """The outputs of `bind(tensors)`, natively once it is warm, or None if one is not plain."""
    found = run_on_all(number, 1.0, *tensors) if run_on_all else b""
    if type(found) is list:
        return found[:-1]
    if not all(map(is_plain, tensors)):
        return None
    call = bind(tensors)
    outputs = call(tensors)
    if found:
        publish(found, Bound(call, range(len(tensors))), outputs)
    return outputs


class Pool(SingleLevelFunction):
    """The node in autograd's graph of a call that went round the dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bound: BoundLayer) -> Any:
        outputs = _run(bound.forward_number, lambda _: bound.training.forward, x)
        assert outputs
        arrays, ctx.bound = (x, *outputs), bound
        ctx.save_for_backward(*map(arrays.__getitem__, bound.training.kept))
        ctx.set_materialize_grads(False)
        return (outputs[0], outputs[1]) if bound.layer.return_indices else outputs[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None = None) -> Any:
        if dy is None:
            return None, None
        bound, saved = ctx.bound, ctx.saved_tensors
        if is_eager(dy) and not (is_grad_enabled() or may_be_in_transform()):
            found = _run(bound.backward_number, bound.training.gradient_call, dy, *saved)
            if found:
                return found[0], None
        return VJP(dy, *bound.values, *saved), None


_record: Callable[..., Any] = Pool.apply

bound_layers: BoundedCache[Hashable, BoundLayer] = BoundedCache(1024)
"""The bound layers, keyed by whatever spells the layer and by the tensor's signature."""
