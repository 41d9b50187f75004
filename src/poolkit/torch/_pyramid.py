"""The operators of a pyramid, which is x joined with pools of pools of it, and its gradient."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from poolkit._problem.pyramid import PyramidBackward, PyramidForward

from ._autograd import Node, call_below_autograd, derivative_arguments, may_record
from ._eager_jobs import Recipe, Reverse
from ._fused import FusedOperator, LastDerivative, refuse_derivative
from ._layer import SCHEMA, Layer, order_of
from ._operators import LIBRARY, SAVED, split


def _forward(train: bool, x: Tensor, *values: Any) -> PyramidForward:
    *fields, levels, dim = values
    return PyramidForward(Layer(*fields).problem(x.shape, x.dtype), levels, dim, train)


def _backward(dy: Tensor, *values: Any) -> PyramidBackward:
    layer, _, dtype, _ = split(values)
    levels, dim = values[len(layer) + 2 :][:2]
    shape = [size // (levels + 1) if n == dim else size for n, size in enumerate(dy.shape)]
    return PyramidBackward(layer.problem(shape, dtype), levels, dim)


_FORWARD = f"(Tensor x, {SCHEMA}, int levels, int dim) -> Tensor[]"

PYRAMID = FusedOperator(f"pyramid{_FORWARD}", functools.partial(_forward, False)).op
"""This operator gives y. An exported program stores it."""

PYRAMID_TRAIN = FusedOperator(f"_pyramid_train{_FORWARD}", functools.partial(_forward, True)).op
"""This operator gives y, and then the winners."""

PYRAMID_VJP = FusedOperator(
    f"_pyramid_pull(Tensor dy, {SCHEMA}, SymInt[] input_size, ScalarType input_dtype, "
    f"int levels, int dim, {SAVED}) -> Tensor[]",
    _backward,
).op
"""This operator gives dx."""


class Pyramid(Node):
    op = PYRAMID_TRAIN
    jvp_rule = refuse_derivative

    @staticmethod
    def keep(outputs: Sequence[Any], x: Tensor, *values: Any) -> Any:
        return (*derivative_arguments(x, Layer(*values[:-2])), *values[-2:]), outputs[1:]

    @staticmethod
    def vjp_rule(dy: Tensor, values: Any, saved: Any) -> dict[int, Tensor]:
        return {0: PYRAMID_VJP(dy, *values, *saved)[0]}


class PyramidGradient(LastDerivative, Node):
    op = PYRAMID_VJP


def _pyramid(x: Tensor, *values: Any) -> Any:
    if x.is_floating_point() and may_record(x):
        return PYRAMID_TRAIN(x, *values)[:1]
    return call_below_autograd(PYRAMID, x, *values)


LIBRARY.impl(PYRAMID, _pyramid, "Autograd")  # type: ignore[no-untyped-call]


def pyramid_recipe(train: bool, x: Tensor, layer: Layer, levels: int, dim: int) -> Recipe:
    """The eager call whose one argument is x."""
    job, reverse = _forward(train, x, *layer, levels, dim), None
    if train:
        values, winners = Pyramid.keep(range(-len(job.outputs), 0), x, *layer, levels, dim)
        gradient = PyramidBackward(job.problem, levels, dim)
        reverse = Reverse(
            gradient, winners, [0], lambda dy, saved: PYRAMID_VJP(dy, *values, *saved)
        )
    return Recipe(job, [0], order_of(x, layer.dim_order), 1, reverse)
