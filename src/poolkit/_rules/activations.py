"""Activations: a table of forward and gradient expressions, and the two rules that apply it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from poolkit._ir.builder import State
from poolkit._ir.convert import widen
from poolkit._ir.elementary import exp, expm1, multiply_add
from poolkit._ir.values import Value, maximum, minimum, select
from poolkit._problem.activations import Activation, Kind
from poolkit._stencil.rule import Operand, Output, pointwise
from poolkit._stencil.sites import Site

from .elementwise import Elementwise


def _logistic(x: Value) -> tuple[Value, Value]:
    """The sigmoid and its slope. The exponent is never positive, so nothing overflows."""
    small = exp(-abs(x))
    total = small + 1.0
    return select(x < 0.0, small, 1.0) / total, small / (total * total)


def _tanh(x: Value) -> Value:
    grown = expm1(abs(x) * 2.0)
    return x.builder.intrinsic("copysign", grown / (grown + 2.0), x)


def _swish_gradient(dy: Value, x: Value, coef: Value) -> Value:
    sigmoid, slope = _logistic(x * coef)
    return dy * multiply_add(x * coef, slope, sigmoid)


class Expressions(NamedTuple):
    """An activation's `forward(x, coef)` and `gradient(dy, *residuals, coef)`.

    If it `rectifies`, `forward` receives x with its negative values as 0.
    """

    forward: Callable[[Value, Value], Value]
    gradient: Callable[..., Value]
    rectifies: bool = False


_TABLE: dict[Kind, Expressions] = {
    "sigmoid": Expressions(
        lambda x, _: _logistic(x)[0],
        lambda dy, y, _: dy * (y * (1.0 - y)),
    ),
    "tanh": Expressions(
        lambda x, _: _tanh(x),
        lambda dy, y, _: dy * ((1.0 - y) * (1.0 + y)),
    ),
    "relu": Expressions(
        lambda x, _: x,
        lambda dy, x, _: select(x > 0.0, dy, 0.0),
        rectifies=True,
    ),
    "clipped_relu": Expressions(
        lambda x, ceiling: minimum(ceiling, x),
        lambda dy, x, ceiling: select((x > 0.0) & (x <= ceiling), dy, 0.0),
        rectifies=True,
    ),
    "relu6": Expressions(
        lambda x, ceiling: minimum(ceiling, x),
        lambda dy, x, ceiling: select((x > 0.0) & (x < ceiling), dy, 0.0),
        rectifies=True,
    ),
    "leaky_relu": Expressions(
        lambda x, slope: select(x > 0.0, x, x * slope),
        lambda dy, x, slope: select(x > 0.0, dy, dy * slope),
    ),
    "elu": Expressions(
        lambda x, alpha: select(x >= 0.0, x, expm1(x) * alpha),
        lambda dy, x, y, alpha: select(x >= 0.0, dy, dy * (y + alpha)),
    ),
    "swish": Expressions(lambda x, beta: x * _logistic(x * beta)[0], _swish_gradient),
}


def _coefficient(activation: Activation, like: Value) -> Value:
    coef: Value = activation.coef.to(like.type.times(1))  # type: ignore[attr-defined]
    return coef


def activate(activation: Activation, x: Value) -> Value:
    expressions, coef = _TABLE[activation.kind], _coefficient(activation, x)
    if expressions.rectifies:
        x = maximum(x, 0.0) if activation.zero_nan else maximum(0.0, x)
    return expressions.forward(x, coef)


def activation_gradient(activation: Activation, dy: Value, x: Value) -> Value:
    """dx, for a caller that has only x."""
    residuals = [x if name == "x" else activate(activation, x) for name in activation.residuals]
    return _TABLE[activation.kind].gradient(dy, *residuals, _coefficient(activation, x))


@dataclass(frozen=True)
class _Applied(Elementwise):
    activation: Activation
    output: Output

    @property
    def inputs(self) -> tuple[str, ...]:
        raise NotImplementedError

    def evaluate(self, *inputs: Value) -> Value:
        raise NotImplementedError

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *(pointwise(name, self.output.dtype) for name in self.inputs), self.output.operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        dtype = self.output.dtype
        inputs = [widen(site.load(name), dtype) for name in self.inputs]
        return self.output.write(self.evaluate(*inputs), site)


@dataclass(frozen=True)
class Activate(_Applied):
    @property
    def inputs(self) -> tuple[str, ...]:
        return ("x",)

    def evaluate(self, *inputs: Value) -> Value:
        return activate(self.activation, *inputs)


@dataclass(frozen=True)
class ActivationGradient(_Applied):
    @property
    def inputs(self) -> tuple[str, ...]:
        return "dy", *self.activation.residuals

    def evaluate(self, *inputs: Value) -> Value:
        coef = _coefficient(self.activation, inputs[0])
        return _TABLE[self.activation.kind].gradient(*inputs, coef)
