"""The activation descriptor."""

from typing import Any, NamedTuple

from poolkit._problem.activations import Activation, ActivationBackward, ActivationForward, Kind
from poolkit._problem.jobs import Blend, Job
from poolkit._problem.layout import Layout

from . import _arguments as arguments
from ._enums import ActivationMode, NanPropagation
from ._errors import bad_param, not_supported
from ._handle import Handle
from ._operation import BACKWARD, FORWARD, Operation, check_alike

_KINDS: dict[ActivationMode, Kind] = {
    ActivationMode.SIGMOID: "sigmoid",
    ActivationMode.RELU: "relu",
    ActivationMode.TANH: "tanh",
    ActivationMode.CLIPPED_RELU: "clipped_relu",
    ActivationMode.ELU: "elu",
    ActivationMode.SWISH: "swish",
}


class ActivationFields(NamedTuple):
    mode: ActivationMode
    nan: NanPropagation
    coef: float
    swish_beta: float


class ActivationDescriptor(Operation[ActivationFields]):
    """An elementwise function. `coef` is CLIPPED_RELU's ceiling or ELU's alpha.

    It is empty without a mode, and otherwise set as by `set`.

    >>> import numpy
    >>> x = numpy.array([[-1.0, 2.0, 9.0]])
    >>> relu6 = ActivationDescriptor(ActivationMode.CLIPPED_RELU, NanPropagation.PROPAGATE, 6.0)
    >>> relu6.forward(Handle(), x, x)
    >>> x
    array([[0., 2., 6.]])
    """

    def __init__(
        self,
        mode: Any = None,
        nan: Any = NanPropagation.PROPAGATE,
        coef: float = 0.0,
        swish_beta: float = 1.0,
    ) -> None:
        super().__init__()
        self.swish_beta = swish_beta
        if mode is not None:
            self.set(mode, nan, coef, swish_beta)

    def set(
        self,
        mode: Any,
        nan: Any = NanPropagation.PROPAGATE,
        coef: float = 0.0,
        swish_beta: float | None = None,
    ) -> None:
        """Set the fields as `cudnnSetActivationDescriptor` does. `swish_beta` stays if omitted."""
        fields = ActivationFields(
            arguments.member(mode, "mode", ActivationMode),
            arguments.member(nan, "nan", NanPropagation),
            arguments.real(coef, "coef"),
            self.swish_beta if swish_beta is None else arguments.real(swish_beta, "swish_beta"),
        )
        self._set(fields)
        self._swish_beta = fields.swish_beta

    @property
    def swish_beta(self) -> float:
        """SWISH is `x * sigmoid(swish_beta * x)`. It can be assigned, before or after `set`."""
        self._check_alive()
        return self._swish_beta

    @swish_beta.setter
    def swish_beta(self, value: float) -> None:
        self._check_alive()
        self._swish_beta = arguments.real(value, "swish_beta")
        if self._state:
            self._set(self._state._replace(swish_beta=self._swish_beta))

    def forward(
        self, handle: Handle, x: Any, y: Any, alpha: float = 1.0, beta: float = 0.0
    ) -> None:
        """`y = alpha * f(x) + beta * y`. `y` may be `x`."""
        self._run(handle, FORWARD, (x, y), alpha, beta)

    def backward(
        self,
        handle: Handle,
        y: Any,
        dy: Any,
        x: Any,
        dx: Any,
        alpha: float = 1.0,
        beta: float = 0.0,
    ) -> None:
        """`dx = alpha * f'(x) * dy + beta * dx`, where `y` is `f(x)`. `dx` may be `dy`."""
        self._run(handle, BACKWARD, (y, dy, x, dx), alpha, beta)

    @staticmethod
    def _job(fields: ActivationFields, layouts: dict[str, Layout], blend: Blend) -> Job:
        mode, nan, coef, swish_beta = fields
        if mode not in _KINDS:
            raise bad_param(f"mode is {mode.name}, but that can only be set, not run")
        check_alike(layouts, "shape")
        shape, _, dtype = layouts["x"]
        if not dtype.is_float:
            raise not_supported(f"x has dtype {dtype}, but activations take floats")
        activation = Activation(
            _KINDS[mode],
            swish_beta if mode is ActivationMode.SWISH else coef,
            zero_nan=nan is NanPropagation.NOT_PROPAGATE,
        )
        job = ActivationBackward if "dx" in layouts else ActivationForward
        return job(activation, shape, dtype, blend)
