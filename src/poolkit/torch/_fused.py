"""A pool with a prologue: its operators, its gradients, and its eager calls.

`fused_pool` is what an exported program stores, so its schema may only gain trailing arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from poolkit._engine import expanded
from poolkit._pool import Pool
from poolkit._problem import arguments
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.jobs import Job, Spec
from poolkit._problem.problem import MAX_POOLED_AXES, Problem
from poolkit._problem.prologue import ACTIVATIONS, FusedBackward, FusedForward, Norm, Prologue

from . import _jit
from ._autograd import Node, call_below_autograd, derivative_arguments, may_record
from ._eager_jobs import Recipe, Reverse, run_eagerly
from ._layer import SCHEMA, Layer, layer_of, order_of
from ._operators import LIBRARY, Operator, problem_of, split


class Tensors(NamedTuple):
    """The inputs of a fused pool. With a norm, all but x have one entry a channel.

    A norm without a mean and a variance uses x's own. No norm takes a mask. Only an eager norm
    takes the last three, which `Prologue` and `Norm` describe.
    """

    x: Tensor
    scale: Tensor | None = None
    shift: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    where: Tensor | None = None
    offset: Tensor | None = None
    running_mean: Tensor | None = None
    running_variance: Tensor | None = None

    @property
    def present(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


_TENSORS = Tensors._fields.index("offset")
"""So many of them are arguments of the operators."""

_MEAN = Tensors._fields.index("mean")


def _positions(specs: Sequence[Spec]) -> list[int]:
    return [Tensors._fields.index(spec.name) for spec in specs]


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

    def take(*names: str) -> Any:
        return tuple(specs.pop(name).dtype for name in names if name in specs)

    given, running = take("mean", "variance"), take("running_mean", "running_variance")
    if len(given) == 1 or (given and eps is None):
        raise ValueError("mean and variance must come together, and with an eps")
    if eps is not None and "where" in specs:
        raise ValueError("where is given, but a norm takes no mask")
    if eps is not None and (len(problem.shape) < 2 or 1 in problem.dims):
        raise ValueError(f"x has shape {problem.shape}, but a norm needs an unpooled axis 1")
    named = arguments.choice(activation, "activation", [*ACTIVATIONS]) if activation else None
    norm = None if eps is None else Norm(channels, eps, given or None, running or None)
    return Prologue.of(named, [*specs.values()], problem, norm)


def _job(train: bool, tensors: Tensors, layer: Layer, *options: Any) -> FusedForward:
    plain = layer.forward(tensors.x, train)
    return FusedForward.of(plain, _prologue(plain.problem, tensors, *options))


def _forward(train: bool, *values: Any) -> FusedForward:
    return _job(train, Tensors(*values[:_TENSORS]), Layer(*values[_TENSORS:-2]), *values[-2:])


def _backward(dy: Tensor, *values: Any) -> FusedBackward:
    """The saved tensors end with those of the forward pass's inputs that `given` numbers."""
    rest: Sequence[Any] = split(values)[3]
    activation, eps, given, of_operands, *saved = rest
    problem, saved = problem_of(dy, values), [each for each in saved if each is not None]
    statistics = 2 if eps is not None and _MEAN not in given else 0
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

# The winners of each axis, x, three operands and two statistics.
_SAVED = ", ".join(f"Tensor? saved{number}=None" for number in range(MAX_POOLED_AXES + 6))

FUSED_VJP = FusedOperator(
    f"_fused_pull(Tensor dy, {SCHEMA}, SymInt[] input_size, ScalarType input_dtype, "
    f"str activation, float? eps, int[] given, bool of_operands, {_SAVED}) -> Tensor[]",
    _backward,
).op
"""This operator gives dx, and the gradients `of_operands` with x's rank."""


def refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "a fused pool has first derivatives in reverse mode only: run its layers apart for others"
    )


class LastDerivative:
    """The rules of the `Node` of a gradient that has no derivative of its own."""

    vjp_rule = jvp_rule = backward = staticmethod(refuse_derivative)

    @staticmethod
    def keep(*_: Any) -> Any:
        return None, ()


class _Gradient(NamedTuple):
    """How a forward pass is differentiated: the job, `FUSED_VJP`'s constants, and whose they are.

    shapes: those of the operands that get gradients, by their positions among the `Tensors`.
    """

    job: FusedBackward
    values: tuple[Any, ...]
    shapes: dict[int, torch.Size]

    @staticmethod
    def of(
        job: FusedForward, tensors: Tensors, layer: Layer, *options: Any, wanted: bool = False
    ) -> "_Gradient":
        """Operands get gradients if those are `wanted`, or if autograd needs any."""
        prologue, arrays = job.prologue, cast(Sequence[Tensor], tensors)
        statistics = () if prologue.needs_moments else prologue.statistics(job.problem.dtype)
        given = _positions([*prologue.arrays, *statistics])
        shapes = {n: arrays[n].shape for n in _positions(prologue.operands)}
        gradient = job.gradient(wanted or any(arrays[n].requires_grad for n in shapes))
        values = *derivative_arguments(tensors.x, layer), *options, given, gradient.of_operands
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


class FusedPoolingGradient(LastDerivative, Node):
    op = FUSED_VJP


def _fused_pool(*values: Any) -> Any:
    """Winners are kept only where a derivative may be wanted, and so stay out of exports."""
    tensors, layer = Tensors(*values[:_TENSORS]), Layer(*values[_TENSORS:-2])
    if not (layer.is_differentiable(tensors.x) and may_record(*tensors.present)):
        return call_below_autograd(FUSED, *values)
    outputs, has_moments = FUSED_TRAIN(*values), values[-1] is not None and tensors.mean is None
    return [*outputs[: layer.result_count], *(outputs[-2:] if has_moments else ())]


LIBRARY.impl(FUSED, _fused_pool, "Autograd")  # type: ignore[no-untyped-call]


def recipe(
    train: bool, tensors: Tensors, layer: Layer, activation: str | None, eps: float | None = None
) -> Recipe:
    """The eager call whose arguments are these `Tensors`, in their order."""
    options, order = (activation or "", eps), order_of(tensors.x, layer.dim_order)
    job = _job(train and layer.is_differentiable(tensors.x), tensors, layer, *options)
    inputs, reverse = _positions(job.inputs), None
    if job.train:
        gradient = _Gradient.of(job, tensors, layer, *options)

        def watched(dy: Tensor, saved: Sequence[Tensor]) -> Any:
            # The operator takes a norm's vectors as they are, and broadcasts any other operand.
            saved = saved if job.prologue.norm else expanded(gradient.job, [dy, *saved])[1:]
            return FUSED_VJP(dy, *gradient.values, *saved)

        reverse = Reverse(
            gradient.job,
            job.kept(gradient.job, [*inputs, *range(-len(job.outputs), 0)]),
            [0, *gradient.shapes],
            watched,
        )
    return Recipe(job, inputs, order, layer.result_count, reverse)


def through_operator(
    tensors: Tensors, layer: Layer, activation: str | None, eps: float | None = None
) -> Sequence[Tensor]:
    """What `FUSED` gives."""
    outputs: Sequence[Tensor] = _jit.call(FUSED, *tensors[:_TENSORS], *layer, activation or "", eps)
    return outputs


def _pool_recipe(pool: Pool, train: bool, *arguments: Any) -> Recipe:
    tensors = Tensors(*arguments)
    return recipe(train, tensors, layer_of(pool, tensors.x), pool.activation)


def fused_pool(pool: Pool, tensors: Tensors) -> Sequence[Tensor]:
    """y, and the indices if the pool gives them."""
    outputs = run_eagerly((_pool_recipe, pool), 1.0, *tensors[:_TENSORS])
    return outputs or through_operator(tensors, layer_of(pool, tensors.x), pool.activation)


def fused_vjp(
    tensors: Tensors, layer: Layer, activation: str | None
) -> tuple[Sequence[Tensor], Callable[[Tensor], dict[int, Tensor]]]:
    """The results, and the function from dy to the gradient of each of the tensors, by position."""
    values = *tensors[:_TENSORS], *layer, activation or "", None
    job, outputs = _forward(True, *values), _jit.call(FUSED_TRAIN, *values)
    gradient = _Gradient.of(job, tensors, layer, *values[-2:], wanted=True)
    kept = job.kept(gradient.job, [*tensors.present, *outputs])
    return outputs[: layer.result_count], lambda dy: FusedPooling.vjp_rule(dy, gradient, kept)
