"""Elementwise activations and their gradients, as jobs."""

from dataclasses import dataclass
from typing import Literal

from .dtypes import DType
from .jobs import Blend, Job, Spec

Kind = Literal["sigmoid", "relu", "relu6", "tanh", "clipped_relu", "leaky_relu", "elu", "swish"]

_RESIDUALS = {"sigmoid": ("y",), "tanh": ("y",), "elu": ("x", "y")}


@dataclass(frozen=True)
class Activation:
    """A function of one float.

    coef: a clipped ReLU's ceiling, a leaky ReLU's slope, an ELU's alpha or a swish's beta.
    zero_nan: a ReLU or a clipped ReLU takes NaN for 0.

    "relu6" is a clipped ReLU with no gradient at its ceiling, where cuDNN's has one.
    """

    kind: Kind
    coef: float = 0.0
    zero_nan: bool = False

    @property
    def residuals(self) -> tuple[str, ...]:
        """Which of "x" and "y" its gradient reads."""
        return _RESIDUALS.get(self.kind, ("x",))

    @property
    def clips(self) -> bool:
        """Whether it keeps x within a range, and has a slope only strictly inside that."""
        return self.kind in ("relu", "relu6") and not self.zero_nan


@dataclass(frozen=True)
class _Elementwise(Job):
    activation: Activation
    shape: tuple[int, ...]
    dtype: DType
    blend: Blend = Blend.PLAIN

    in_place = True

    def _specs(self, *names: str) -> tuple[Spec, ...]:
        return tuple(Spec(name, self.shape, self.dtype) for name in names)


@dataclass(frozen=True)
class ActivationForward(_Elementwise):
    """x -> y, for a float `dtype`."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self._specs("x")

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self._specs("y")


@dataclass(frozen=True)
class ActivationBackward(_Elementwise):
    """dy and the activation's residuals -> dx."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self._specs("dy", *self.activation.residuals)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self._specs("dx")
