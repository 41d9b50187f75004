"""The operators' derivatives, in both modes and to any order.

`torch.library.register_autograd` has no forward mode and fails under `torch.func`. These kernels
record one level of differentiation and hand the call down, as PyTorch's own do, so they also hold
in nested transforms and inside compiled or exported programs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from poolkit._problem.jobs import residuals

from . import _compiled, _libtorch, _nonlinear
from ._internals import (
    SingleLevelFunction,
    any_requires_grad,
    apply_at_this_level,
    below_autograd,
    is_being_compiled,
    may_be_in_transform,
    may_have_tangent,
    set_forward_mode,
)
from ._layer import Layer, order_of
from ._operators import JVP, LIBRARY, OPERATORS, POOL, TRAIN, UNPOOL, UNPOOL_VJP, VJP, split


def derivative_arguments(x: Tensor, layer: Layer) -> tuple[Any, ...]:
    """Give the arguments of `JVP` and `VJP` between their first tensor and the saved ones."""
    layer = layer._replace(dim_order=order_of(x, layer.dim_order), return_indices=False)
    return *layer, [x.shape[axis] for axis in layer.axes], x.dtype


def saved_by(x: Tensor, layer: Layer, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Pick the tensors that the derivatives need, from x and `TRAIN`'s outputs."""
    return residuals(layer.residual, x, outputs, layer.return_indices)


def may_record(*values: Any) -> bool:
    return (
        (torch.is_grad_enabled() and any_requires_grad(*values))
        or may_have_tangent(*values)
        or may_be_in_transform()
    )


def call_below_autograd(op: Any, *values: Any) -> Any:
    with below_autograd():
        return (
            _compiled.call(OPERATORS[op], values) if is_being_compiled(values[0]) else op(*values)
        )


def _tangent_of_y(tangent: Tensor, values: Sequence[Any], saved: Sequence[Tensor]) -> Tensor:
    layer = split(values)[0]
    if layer.residual == "input":
        return _nonlinear.jvp(tangent, saved[0], layer)
    result: Tensor = JVP(tangent, *values, *saved)
    return result


class Node(SingleLevelFunction):
    """An operator's node in the graph. A subclass names the operator, and gives three rules.

    `keep` gives the plain values and the tensors that the other two receive. `vjp_rule` gives the
    nonzero gradients by the position of their arguments. `jvp_rule` gives the first output's
    tangent.
    """

    op: ClassVar[Any]
    keep: ClassVar[Callable[..., tuple[Any, Sequence[Tensor]]]]
    vjp_rule: ClassVar[Callable[..., dict[int, Tensor]]]
    jvp_rule: ClassVar[Callable[..., Tensor]]

    def __init_subclass__(cls) -> None:
        def record(*values: Any) -> Any:
            if not (values[0].is_floating_point() and may_record(*values)):
                return call_below_autograd(cls.op, *values)
            outputs = apply_at_this_level(cls, *values)
            return outputs if isinstance(outputs, Tensor) else list(outputs)

        LIBRARY.impl(cls.op, record, "Autograd")  # type: ignore[no-untyped-call]

    @classmethod
    def forward(cls, ctx: Any, *values: Any) -> Any:
        # A Function turns both modes off, but the levels of `torch.func` below this one need them.
        with torch.enable_grad(), set_forward_mode(True):
            result = call_below_autograd(cls.op, *values)
        outputs = [result] if isinstance(result, Tensor) else result
        ctx.values, saved = cls.keep(outputs, *values)
        ctx.extra_outputs = len(outputs) - 1
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        ctx.set_materialize_grads(False)
        return result if isinstance(result, Tensor) else tuple(result)

    @classmethod
    def backward(cls, ctx: Any, gradient: Tensor | None, *_: Any) -> Any:
        found = {} if gradient is None else cls.vjp_rule(gradient, ctx.values, ctx.saved_tensors)
        return tuple([found.get(number) for number in range(len(ctx.needs_input_grad))])

    @classmethod
    def jvp(cls, ctx: Any, *tangents: Tensor | None) -> Any:
        with set_forward_mode(True):
            saved = [forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors]  # type: ignore[no-untyped-call]
            tangent = cls.jvp_rule(tangents, ctx.values, saved)
        return (tangent,) + (None,) * ctx.extra_outputs


class Pooling(Node):
    op = TRAIN

    @staticmethod
    def keep(outputs: Any, x: Tensor, *fields: Any) -> Any:
        layer = Layer(*fields)
        return derivative_arguments(x, layer), saved_by(x, layer, outputs)

    @staticmethod
    def vjp_rule(dy: Tensor, values: Any, saved: Any) -> dict[int, Tensor]:
        return {0: VJP(dy, *values, *saved)}

    @staticmethod
    def jvp_rule(tangents: Any, values: Any, saved: Any) -> Tensor:
        return _tangent_of_y(tangents[0], values, saved)


class PoolingTangent(Pooling):
    op = JVP

    @staticmethod
    def keep(outputs: Any, x: Tensor, *values: Any) -> Any:
        layer, sizes, dtype, winners = split(values)
        return (*layer, sizes, dtype), winners


class PoolingGradient(Node):
    """A gradient is linear in dy. Only a curved layer's also varies with x."""

    op = VJP

    @staticmethod
    def keep(outputs: Any, dy: Tensor, *values: Any) -> Any:
        layer, sizes, dtype, saved = split(values)
        if layer.is_curved:
            saved = [*saved, dy]
        return (*layer, sizes, dtype), saved

    @staticmethod
    def vjp_rule(gradient: Tensor, values: Any, saved: Any) -> dict[int, Tensor]:
        layer = split(values)[0]
        found = {0: _tangent_of_y(gradient, values, saved)}
        if layer.is_curved:
            found[1 + len(values)] = _nonlinear.curvature(gradient, *saved, layer)  # type: ignore[call-arg]
        return found

    @staticmethod
    def jvp_rule(tangents: Any, values: Any, saved: Any) -> Tensor:
        layer, terms = split(values)[0], []
        if layer.is_curved:
            x, dy = saved
            saved = [x]
            if tangents[-1] is not None:
                terms.append(_nonlinear.curvature(tangents[-1], x, dy, layer))
        if tangents[0] is not None:
            terms.append(VJP(tangents[0], *values, *saved))
        if not terms:
            return torch.zeros_like(saved[0])
        return functools.reduce(torch.add, terms)


class Unpooling(Node):
    op = UNPOOL

    @staticmethod
    def keep(outputs: Any, y: Tensor, indices: Tensor, *values: Any) -> Any:
        axes, order, sizes, _, torch_rules = values
        return (axes, order_of(y, order), sizes, torch_rules), [indices]

    @staticmethod
    def vjp_rule(dx: Tensor, values: Any, saved: Any) -> dict[int, Tensor]:
        axes, order, _, torch_rules = values
        return {0: UNPOOL_VJP(dx, *saved, axes, order, torch_rules)}

    @staticmethod
    def jvp_rule(tangents: Any, values: Any, saved: Any) -> Tensor:
        axes, order, sizes, torch_rules = values
        result: Tensor = UNPOOL(tangents[0], *saved, axes, order, sizes, False, torch_rules)
        return result


class UnpoolingGradient(Node):
    op = UNPOOL_VJP

    @staticmethod
    def keep(outputs: Any, dx: Tensor, indices: Tensor, axes: Any, order: Any, every: bool) -> Any:
        return (axes, order, [dx.shape[axis] for axis in axes], every), [indices]

    @staticmethod
    def vjp_rule(gradient: Tensor, values: Any, saved: Any) -> dict[int, Tensor]:
        (axes, order, sizes, every_source), (indices,) = values, saved
        if not every_source:
            return {0: UNPOOL(gradient, indices, axes, order, sizes, False, False)}
        # The transpose of a gather adds what shares a place, which no unpooling does.
        last = tuple(range(-len(axes), 0))
        sources = gradient.movedim(tuple(axes), last)
        batch, pooled = sources.shape[: -len(axes)], sources.shape[-len(axes) :]
        sources = sources.reshape(*batch, pooled.numel())
        places = indices.movedim(tuple(axes), last).reshape(sources.shape).long()
        total = sources.new_zeros(*batch, math.prod(sizes)).scatter_add(-1, places, sources)
        return {0: total.view(*batch, *sizes).movedim(last, tuple(axes))}

    @staticmethod
    def jvp_rule(tangents: Any, values: Any, saved: Any) -> Tensor:
        axes, order, _, every_source = values
        result: Tensor = UNPOOL_VJP(tangents[0], *saved, axes, order, every_source)
        return result


def _pool(x: Tensor, *fields: Any) -> Any:
    """Winners are kept only where a derivative may be wanted, and so stay out of exports."""
    layer = Layer(*fields)
    if layer.is_differentiable(x) and may_record(x):
        return TRAIN(x, *layer)[: layer.result_count]
    return call_below_autograd(POOL, x, *layer)


LIBRARY.impl(POOL, _pool, "Autograd")  # type: ignore[no-untyped-call]

# An exported graph calls `POOL`. Where no derivative is wanted, this takes it past `_pool`.
if _libtorch.sees_watchers():
    for _key in "AutogradCPU", "AutogradCUDA":
        _kernel = OPERATORS[POOL].kernel.above_backend("Autograd", _pool)
        _libtorch.Registration("poolkit", _key).add("pool", _kernel)
        # Tracers come this way. A native kernel would fix the symbols among the arguments.
        POOL.py_impl(getattr(torch.DispatchKey, _key))(_pool)
