"""The activations, and the two operators that start and join gradients."""

import math

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem import arguments
from poolkit._problem.activations import Activation
from poolkit._problem.axis import Windows
from poolkit._problem.jobs import Blend, Forward
from poolkit._problem.problem import Reduction

from .. import _activations
from .._shared import Input, problem_of
from . import _pooling
from ._definitions import OperatorDef

ACTIVATIONS = {
    "Relu": Activation("relu"),
    "Sigmoid": Activation("sigmoid"),
    "Tanh": Activation("tanh"),
}


class Neuron:
    def __init__(self, op: OperatorDef) -> None:
        self._activation, self._engine = ACTIVATIONS[op.type.removesuffix("Gradient")], op.engine

    def forward(self, x: Input) -> list[Array]:
        return [_activations.forward(self._activation, x, _pooling.prefers_cudnn(self._engine, x))]

    def backward(self, y: Input, dy: Input) -> list[Array]:
        y.companion(dy.array, dy.name, y.layout.shape)
        use_cudnn = _pooling.prefers_cudnn(self._engine, y)
        # y stands for x, which may be overwritten: a ReLU's is positive just where x is.
        return [_activations.backward(self._activation, y, y.array, dy.array, use_cudnn)]


class ConstantFill:
    def __init__(self, op: OperatorDef) -> None:
        self._value = arguments.real(op.arg.get("value", 0.0), "value")

    def forward(self, like: Input) -> list[Array]:
        return [like.filled(self._value)]


class Sum:
    def __init__(self, op: OperatorDef) -> None:
        pass

    def forward(self, first: Input, second: Input) -> list[Array]:
        shape, _, dtype = first.layout
        first.companion(second.array, second.name, shape)
        total = first.filled(first.array)
        # A sum over windows of one element, blended into the output, is an addition.
        column = (math.prod(shape), 1)
        problem = problem_of(column, 1, [Windows(1, 1, 1)], Reduction("sum"), dtype)
        job = Forward(problem, blend=Blend.ADD)
        _engine.run(job, second.array.reshape(column), out=total.reshape(column), beta=1.0)
        return [total]
