"""Calls that nothing traces go round the dispatcher, which costs more than a small layer does."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from poolkit._engine import Call, Training
from poolkit._problem.bounded_cache import BoundedCache

from ._autograd import derivative_arguments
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
from ._layer import Layer, order_of
from ._operators import VJP

_ORDINARY = Tensor, torch.nn.Parameter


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

    def run(self, x: Tensor) -> Any:
        if x.requires_grad and is_grad_enabled() and self._differentiable:
            return _record(x, self)
        outputs = self.inference((x,))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class Pool(SingleLevelFunction):
    """The node in autograd's graph of a call that went round the dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bound: BoundLayer) -> Any:
        outputs = bound.training.forward((x,))
        ctx.bound = bound
        ctx.save_for_backward(*bound.training.job.residuals(x, outputs))
        ctx.set_materialize_grads(False)
        return (outputs[0], outputs[1]) if bound.layer.return_indices else outputs[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None = None) -> Any:
        if dy is None:
            return None, None
        if is_plain(dy) and not is_grad_enabled():
            return ctx.bound.training.backward((dy, *ctx.saved_tensors)), None
        return VJP(dy, *ctx.bound.values, *ctx.saved_tensors), None


_record: Callable[..., Any] = Pool.apply

bound_layers: BoundedCache[Hashable, BoundLayer] = BoundedCache(1024)
"""The bound layers, keyed by whatever spells the layer and by the tensor's signature."""
