"""A pool with a prologue: its operators, its gradients, and eager calls that go round both.

`fused_pool` is what an exported program stores, so its schema may only gain trailing arguments.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from poolkit._engine import Fused, expanded
from poolkit._problem import arguments
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.jobs import Job, Spec
from poolkit._problem.problem import Problem
from poolkit._problem.prologue import ACTIVATIONS, FusedBackward, FusedForward, Norm, Prologue

from . import _jit
from ._autograd import Node, call_below_autograd, derivative_arguments, may_record
from ._eager import is_plain
from ._internals import SingleLevelFunction, any_requires_grad, is_profiling
from ._layer import SCHEMA, Layer, order_of
from ._memory import signature
from ._operators import LIBRARY, SAVED, Operator, problem_of, split


class Tensors(NamedTuple):
    """The inputs of a fused pool. With a norm, all but x have one entry a channel.

    A norm without a mean and a variance uses x's own. No norm takes a mask.
    """

    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    where: Tensor | None = None

    @property
    def present(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


_TENSORS = len(Tensors._fields)


def _prologue(problem: Problem, tensors: Tensors, activation: str, eps: float | None) -> Prologue:
    """`activation` is "" for none, and `eps` None for no norm."""
    channels = (1, *problem.shape[1:2]) + (1,) * (len(problem.shape) - 2)
    specs = {}
    for name, tensor in zip(Tensors._fields[1:], tensors[1:], strict=True):
        if tensor is not None:
            shape = tuple(tensor.shape)
            if eps is not None and shape != channels[1:2]:
                raise ValueError(f"{name} has shape {shape}, but must have x's {channels[1:2]}")
            dtype = as_dtype(tensor.dtype, f"{name}'s dtype")
            specs[name] = Spec(name, shape if eps is None else channels, dtype)
    given: Any = tuple(specs.pop(name).dtype for name in ("mean", "variance") if name in specs)
    if len(given) == 1 or (given and eps is None):
        raise ValueError("mean and variance must come together, and with an eps")
    if eps is not None and "where" in specs:
        raise ValueError("where is given, but a norm takes no mask")
    if eps is not None and (len(problem.shape) < 2 or 1 in problem.dims):
        raise ValueError(f"x has shape {problem.shape}, but a norm needs an unpooled axis 1")
    named = arguments.choice(activation, "activation", [*ACTIVATIONS]) if activation else None
    norm = None if eps is None else Norm(channels, eps, given or None)
    return Prologue.of(named, [*specs.values()], problem, norm)


def _forward(train: bool, *values: Any) -> FusedForward:
    tensors, layer = Tensors(*values[:_TENSORS]), Layer(*values[_TENSORS:-2])
    plain = layer.forward(tensors.x, train)
    return FusedForward.of(plain, _prologue(plain.problem, tensors, *values[-2:]))


def _backward(dy: Tensor, *values: Any) -> FusedBackward:
    """The saved tensors end with those of the forward pass's inputs that `given` numbers."""
    rest: Sequence[Any] = split(values)[3]
    activation, eps, given, of_operands, *saved = rest
    problem, saved = problem_of(dy, values), [each for each in saved if each is not None]
    statistics = 2 if eps is not None and max(given, default=0) < 3 else 0
    last = saved[len(saved) - statistics - len(given) : len(saved) - statistics]
    inputs = {Tensors._fields[number]: tensor for number, tensor in zip(given, last, strict=True)}
    prologue = _prologue(problem, Tensors(dy, **inputs), activation, eps)
    return FusedBackward(prologue.masking(problem), prologue=prologue, of_operands=of_operands)


class FusedOperator(Operator):
    """An operator whose batches, under `vmap`, run one entry at a time."""

    def inputs(self, job: Job, tensors: list[Tensor]) -> list[Tensor]:
        return expanded(job, tensors)

    def batch(self, info: Any, in_dims: Sequence[Any], *values: Any) -> tuple[Any, Any]:
        def entry(number: int, value: Any, dim: Any) -> Any:
            return value.select(dim, number) if isinstance(dim, int) else value

        results = [
            self.op(*map(functools.partial(entry, number), values, in_dims))
            for number in range(info.batch_size)
        ]
        return [torch.stack(each) for each in zip(*results, strict=True)], [0] * len(results[0])


_FORWARD = (
    "(Tensor x, Tensor? scale, Tensor? shift, Tensor? mean, Tensor? variance, Tensor? where, "
    f"{SCHEMA}, str activation, float? eps) -> Tensor[]"
)

FUSED = FusedOperator(f"fused_pool{_FORWARD}", functools.partial(_forward, False)).op
"""This operator gives y, any indices, and then x's mean and variance if a norm uses those."""

FUSED_TRAIN = FusedOperator(f"_fused_train{_FORWARD}", functools.partial(_forward, True)).op
"""This operator gives what `FUSED` does, with any winners before the statistics."""

FUSED_VJP = FusedOperator(
    f"_fused_pull(Tensor dy, {SCHEMA}, SymInt[] input_size, ScalarType input_dtype, "
    f"str activation, float? eps, int[] given, bool of_operands, {SAVED}) -> Tensor[]",
    _backward,
).op
"""This operator gives dx, and the gradients `of_operands` with x's rank."""


def refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a fused pool has first derivatives in reverse mode only: run its layers apart for others"
    )


class _Gradient(NamedTuple):
    """How a forward pass is differentiated: the job, `FUSED_VJP`'s constants, and whose they are.

    shapes: those of the scale and the shift, by their positions among the `Tensors`.
    """

    job: FusedBackward
    values: tuple[Any, ...]
    shapes: dict[int, torch.Size]

    @staticmethod
    def of(
        job: FusedForward, tensors: Tensors, layer: Layer, *options: Any, wanted: bool = False
    ) -> "_Gradient":
        """Operands get gradients if those are `wanted`, or if autograd needs any."""
        given = {n: tensor for n, tensor in enumerate(tensors) if n and tensor is not None}
        shapes = {n: tensor.shape for n, tensor in given.items() if n < 3}
        gradient = job.gradient(wanted or any(given[n].requires_grad for n in shapes))
        values = *derivative_arguments(tensors.x, layer), *options, [*given], gradient.of_operands
        return _Gradient(gradient, values, shapes if gradient.of_operands else {})

    def by_position(self, outputs: Sequence[Tensor]) -> dict[int, Tensor]:
        dx, *others = outputs
        if 0 in dx.shape:
            others = [torch.zeros_like(each) for each in others]
        pairs = zip(self.shapes.items(), others, strict=True)
        return {0: dx} | {position: each.view(shape) for (position, shape), each in pairs}


class FusedPooling(Node):
    op = FUSED_TRAIN
    jvp_rule = refuse_derivative

    @staticmethod
    def keep(outputs: Any, *values: Any) -> Any:
        job, tensors = _forward(True, *values), Tensors(*values[:_TENSORS])
        gradient = _Gradient.of(job, tensors, Layer(*values[_TENSORS:-2]), *values[-2:])
        return gradient, job.kept(gradient.job, [*tensors.present, *outputs])

    @staticmethod
    def vjp_rule(dy: Tensor, gradient: _Gradient, saved: Any) -> dict[int, Tensor]:
        return gradient.by_position(FUSED_VJP(dy, *gradient.values, *saved))


class FusedPoolingGradient(Node):
    op = FUSED_VJP
    vjp_rule = jvp_rule = refuse_derivative

    @staticmethod
    def keep(*_: Any) -> Any:
        return None, ()

    @classmethod
    def backward(cls, *_: Any) -> NoReturn:
        refuse_derivative()


def _without_winners(outputs: Sequence[Tensor], results: int, moments: bool) -> list[Tensor]:
    return [*outputs[:results], *(outputs[-2:] if moments else ())]


def _fused_pool(*values: Any) -> Any:
    """Winners are kept only where a derivative may be wanted, and so stay out of exports."""
    tensors, layer = Tensors(*values[:_TENSORS]), Layer(*values[_TENSORS:-2])
    if not (layer.is_differentiable(tensors.x) and may_record(*tensors.present)):
        return call_below_autograd(FUSED, *values)
    moments = values[-1] is not None and tensors.mean is None
    return _without_winners(FUSED_TRAIN(*values), layer.result_count, moments)


LIBRARY.impl(FUSED, _fused_pool, "Autograd")  # type: ignore[no-untyped-call]


class _Bound:
    """A fused pool bound to the layouts of plain tensors, and to which of them need gradients."""

    def __init__(self, tensors: Tensors, layer: Layer, train: bool, *options: Any) -> None:
        self.trains = train and layer.is_differentiable(tensors.x)
        self.job = _forward(self.trains, *tensors, *layer, *options)
        with torch.no_grad():
            self.fused = Fused(
                self.job, tensors.present, order=order_of(tensors.x, layer.dim_order)
            )
        self.gradient = _Gradient.of(self.job, tensors, layer, *options)
        self.results, self.moments = layer.result_count, self.job.prologue.needs_moments
        arrays = range(len(self.fused.forward.layouts))
        self.kept = self.job.kept(self.gradient.job, arrays) if self.trains else []
        self.positions = [n for n, tensor in enumerate(tensors) if tensor is not None]


class FusedPool(SingleLevelFunction):
    """The node in autograd's graph of a call that went round the dispatcher."""

    @staticmethod
    def forward(ctx: Any, bound: _Bound, *inputs: Tensor) -> Any:
        outputs = bound.fused.forward(inputs)
        arrays, ctx.bound = (*inputs, *outputs), bound
        ctx.save_for_backward(*[arrays[number] for number in bound.kept])
        ctx.set_materialize_grads(False)
        results = _without_winners(outputs, bound.results, bound.moments)
        ctx.mark_non_differentiable(*results[1:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: Any) -> Any:
        bound, found = ctx.bound, {}
        gradient = bound.gradient
        if dy is not None and is_plain(dy) and not torch.is_grad_enabled():
            found = gradient.by_position(
                bound.fused.backward(gradient.job, (dy, *ctx.saved_tensors))
            )
        elif dy is not None:
            found = FusedPooling.vjp_rule(dy, gradient, ctx.saved_tensors)
        return None, *map(found.get, bound.positions)


_record: Callable[..., Sequence[Tensor]] = FusedPool.apply
_bound: BoundedCache[Hashable, _Bound] = BoundedCache(1024)


def fused_pool(
    tensors: Tensors,
    spelling: Hashable,
    layer: Callable[[], Layer],
    activation: str | None,
    eps: float | None = None,
) -> Sequence[Tensor]:
    """What `FUSED` gives. Calls with an equal `spelling`, unless that is None, have one layer."""
    inputs, options = tensors.present, (activation or "", eps)
    if spelling is None or not all(map(is_plain, inputs)) or is_profiling():
        outputs: Sequence[Tensor] = _jit.call(FUSED, *tensors, *layer(), *options)
        return outputs
    train = torch.is_grad_enabled() and any_requires_grad(*inputs)
    kinds = [None if each is None else (signature(each), each.requires_grad) for each in tensors]
    key = spelling, options, train, *kinds
    bound = _bound.get(key) or _bound.keep(key, _Bound(tensors, layer(), train, *options))
    return _record(bound, *inputs) if bound.trains else bound.fused.forward(inputs)


def fused_vjp(
    tensors: Tensors, layer: Layer, activation: str | None
) -> tuple[Sequence[Tensor], Callable[[Tensor], dict[int, Tensor]]]:
    """The results, and the function from dy to the gradient of each of the tensors, by position."""
    values = *tensors, *layer, activation or "", None
    job, outputs = _forward(True, *values), _jit.call(FUSED_TRAIN, *values)
    gradient = _Gradient.of(job, tensors, layer, *values[-2:], wanted=True)
    kept = job.kept(gradient.job, [*tensors.present, *outputs])
    return outputs[: layer.result_count], lambda dy: FusedPooling.vjp_rule(dy, gradient, kept)
