"""Forward and second derivatives of the layers that read x again: norms, and sums that skip NaN.

Their gradients have kernels. These rarer derivatives are composed of linear layers in float64,
from operators that can be differentiated in turn.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poolkit._options import from_text

from ._layer import Layer
from ._operators import JVP, POOL, TRAIN, VJP

Formula = Callable[..., Tensor]


def jvp(tangent: Tensor, x: Tensor, layer: Layer) -> Tensor:
    """Give the tangent of y for a tangent of x."""
    formula = _formula(_TANGENTS, layer, "forward derivative")
    result = formula(tangent.double(), x.double(), layer._replace(dtype=None))
    return result.to(layer.dtype or x.dtype)


def curvature(direction: Tensor, x: Tensor, dy: Tensor, layer: Layer) -> Tensor:
    """Give the change in dx as x moves in `direction`. This map is its own transpose."""
    return _formula(_CURVATURES, layer, "second derivative")(direction, x, dy, layer)


def _formula(formulas: dict[str, Formula], layer: Layer, what: str) -> Formula:
    if layer.kind not in formulas:
        raise NotImplementedError(f"{layer.kind} pooling has no {what}")
    for name in from_text(layer.options).keys() & {"border", "min_count", "empty"}:
        raise NotImplementedError(
            f"{layer.kind} pooling that reads x again has no {what} with {name}"
        )
    return formulas[layer.kind]


def _skipping_tangent(tangent: Tensor, x: Tensor, layer: Layer) -> Tensor:
    kept = ~x.isnan()
    weights = _pool(torch.where(kept, 1, x.detach()), layer) / _sums(kept.double(), layer)
    return _sums(torch.where(kept, tangent, 0), layer) * weights.nan_to_num(0)


def _norm_tangent(tangent: Tensor, x: Tensor, layer: Layer) -> Tensor:
    x = _zeroed(x, x, layer)
    if _selects(x, layer):
        largest = layer._replace(kind="max", p=2.0)
        winners = TRAIN(x.detach().abs(), *largest)[1:]
        result: Tensor = JVP(tangent * x.sign(), *largest, *_input(x, layer), *winners)
        return result
    sums = _sums(x.sign() * _power(x, layer.p - 1) * tangent, layer)
    return sums * _power(_pool(x, layer), 1 - layer.p)


def _norm_curvature(direction: Tensor, x: Tensor, dy: Tensor, layer: Layer) -> Tensor:
    if _selects(x, layer):
        return torch.zeros_like(direction)
    dtype, p = x.dtype, layer.p
    x, direction = _zeroed(x, x, layer).double(), _zeroed(direction, x, layer).double()
    dy = dy.double()
    y = _pool(x, layer)
    spread = VJP(dy * _power(y, 1 - p), *_summing(layer), *_input(x, layer))
    shared = VJP(dy * _power(y, -1) * jvp(direction, x, layer), *layer, *_input(x, layer), x)
    own = direction * spread * (_power(x, p - 2) if p != 2 else 1)
    change: Tensor = (p - 1) * (own - shared)
    return change.to(dtype)


_TANGENTS: dict[str, Formula] = {
    "sum": _skipping_tangent,
    "avg": _skipping_tangent,
    "lp": _norm_tangent,
}
_CURVATURES: dict[str, Formula] = {"lp": _norm_curvature}


def _selects(x: Tensor, layer: Layer) -> bool:
    return layer.problem(x.shape, x.dtype).reduction.selects


def _zeroed(values: Tensor, x: Tensor, layer: Layer) -> Tensor:
    """To a norm, an element that is skipped is a constant 0."""
    return values.masked_fill(x.isnan(), 0) if layer.skip_nan else values


def _power(x: Tensor, exponent: float) -> Tensor:
    """Give |x| ** exponent, but 0 with a slope of 0 where x is 0."""
    ordinary = x != 0
    return torch.where(ordinary, torch.where(ordinary, x, 1).abs() ** exponent, 0)


def _input(x: Tensor, layer: Layer) -> tuple[Any, ...]:
    return [x.shape[axis] for axis in layer.axes], x.dtype


def _summing(layer: Layer) -> Layer:
    return layer._replace(kind="sum", skip_nan=False, count_include_pad=False, divisor=None, p=2.0)


def _pool(x: Tensor, layer: Layer) -> Tensor:
    y: Tensor = POOL(x, *layer)[0]
    return y


def _sums(x: Tensor, layer: Layer) -> Tensor:
    sums: Tensor = JVP(x, *_summing(layer), *_input(x, layer))
    return sums
