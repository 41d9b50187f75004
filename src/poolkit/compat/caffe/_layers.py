"""Caffe's layers. Each keeps from its latest forward pass what its backward pass needs."""

from collections.abc import Callable, Sequence
from typing import Any

from poolkit import _options
from poolkit._arrays import adapter_for
from poolkit._arrays.base import Array
from poolkit._problem import arguments
from poolkit._problem.activations import Activation
from poolkit._problem.dtypes import FLOAT32, DType
from poolkit._problem.jobs import Indices
from poolkit._problem.problem import Problem, Reduction

from .. import _activations, _cudnn, _shared
from .._shared import Gradient, Input, enumerated
from ._descriptors import createPoolingDesc
from ._parameters import Geometry, pair, pool_method

_REDUCTIONS = {
    "MAX": Reduction("max", skip_nan=True, finite=True),
    "AVE": Reduction("avg", divisor="padded"),
}


class _Layer:
    def __init__(self, engine: str | int) -> None:
        self._use_cudnn = enumerated(engine, "engine", ("DEFAULT", "CAFFE", "CUDNN")) == "CUDNN"
        self._gradient: Callable[..., Array] | None = None

    def reshape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The output's shape for an input of this shape. `forward` does not need this call."""
        return _options.shape(shape)

    def backward(self, dy: Array) -> Array:
        """dx for the latest `forward`, whose input and output must not have changed since."""
        return self._latest_gradient()(dy)

    def _latest_gradient(self) -> Callable[..., Array]:
        if self._gradient is None:
            raise RuntimeError(f"{type(self).__name__}.backward needs a forward pass first")
        return self._gradient


class PoolingLayer(_Layer):
    """MAX or AVE pooling of NCHW arrays. The keywords are the fields of `PoolingParameter`.

    Enums go by name or number. The stride defaults to 1, and sizes round up.

    >>> import numpy
    >>> layer = PoolingLayer(pool="MAX", kernel_size=3, stride=2)
    >>> layer.reshape((1, 64, 112, 112))
    (1, 64, 56, 56)
    >>> layer.forward(numpy.arange(12.0).reshape(1, 1, 3, 4))
    array([[[[10., 11.]]]])
    """

    def __init__(
        self,
        *,
        pool: str | int = "MAX",
        kernel_size: int | None = None,
        kernel_h: int | None = None,
        kernel_w: int | None = None,
        stride: int | None = None,
        stride_h: int | None = None,
        stride_w: int | None = None,
        pad: int | None = None,
        pad_h: int | None = None,
        pad_w: int | None = None,
        global_pooling: bool = False,
        round_mode: str | int = "CEIL",
        engine: str | int = "DEFAULT",
    ) -> None:
        super().__init__(engine)
        self._method = pool_method(pool, "pool")
        self._geometry = Geometry(
            pair(1, kernel_size=kernel_size, kernel_h=kernel_h, kernel_w=kernel_w),
            pair(1, stride=stride, stride_h=stride_h, stride_w=stride_w) or (1, 1),
            pair(0, pad=pad, pad_h=pad_h, pad_w=pad_w) or (0, 0),
            arguments.flag(global_pooling, "global_pooling"),
            enumerated(round_mode, "round_mode", ("CEIL", "FLOOR")),
        )

    def reshape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return self._problem(super().reshape(shape), FLOAT32).out_shape

    def forward(self, x: Array, return_mask: bool = False) -> Any:
        """y, or for MAX with `return_mask` (y, mask).

        The mask has x's dtype, and holds each winner's `h * width + w`, or -1 if there is none.
        """
        bottom = Input.floats(x, "x")
        problem = self._problem(bottom.layout.shape, bottom.layout.dtype)
        mask = self._mask(problem) if arguments.flag(return_mask, "return_mask") else None
        # As in Caffe, MAX stays on the layer's own code whatever the engine.
        if self._use_cudnn and self._method == "AVE" and _cudnn.takes(bottom):
            top, self._gradient = self._by_cudnn(problem, bottom)
        else:
            top, self._gradient = _shared.pool(problem, bottom, mask, train=True)
        return top

    def _problem(self, shape: tuple[int, ...], dtype: DType) -> Problem:
        axes = self._geometry.axes(shape)
        return _shared.problem_of(shape, 2, axes, _REDUCTIONS[self._method], dtype)

    def _mask(self, problem: Problem) -> Indices:
        if self._method != "MAX":
            raise ValueError(f"return_mask is True, but {self._method} pooling has no mask")
        (_, _, height, width), dtype = problem.shape, problem.dtype
        if dtype.bits < 32:
            raise TypeError(f"x has dtype {dtype}, but return_mask takes float32 or float64")
        exact = 2 ** (dtype.mantissa + 1)
        if height * width - 1 > exact:
            raise ValueError(
                f"return_mask is True for x of shape {problem.shape}, "
                f"but a mask of {dtype} holds positions only up to {exact}"
            )
        return Indices("plane", dtype)

    def _by_cudnn(self, problem: Problem, x: Input) -> tuple[Array, Gradient]:
        kernel = [axis.window for axis in problem.axes]
        descriptor = createPoolingDesc("AVE", *kernel, *self._geometry.pad, *self._geometry.stride)
        y = _cudnn.forward(descriptor, x, problem.out_shape)

        def gradient(dy: Array) -> Array:
            return _cudnn.backward(descriptor, x, y, x.companion(dy, "dy", problem.out_shape).array)

        return y, gradient


class _NeuronLayer(_Layer):
    _activation: Activation

    def __init__(self, *, engine: str | int = "DEFAULT") -> None:
        super().__init__(engine)

    def forward(self, x: Array, *, out: Array | None = None) -> Array:
        """y, for an x of any shape. With `out=x` the layer runs in place."""
        bottom, activation, use_cudnn = Input.floats(x, "x"), self._activation, self._use_cudnn
        if out is not None and activation.coef < 0:
            top, adapter = bottom.companion(out, "out", bottom.layout.shape), adapter_for(x)
            if adapter.address(top.array) == adapter.address(bottom.array):
                raise ValueError(
                    f"negative_slope is {activation.coef}, but must not be negative in place, "
                    "since the gradient needs the sign of x"
                )
        y = _activations.forward(activation, bottom, use_cudnn, out)

        def gradient(dy: Array, dx: Array | None) -> Array:
            dy = bottom.companion(dy, "dy", bottom.layout.shape).array
            return _activations.backward(activation, bottom, y, dy, use_cudnn, dx)

        self._gradient = gradient
        return y

    def backward(self, dy: Array, *, out: Array | None = None) -> Array:
        """dx for the latest `forward`. With `out=dy` the layer runs in place."""
        return self._latest_gradient()(dy, out)


class ReLULayer(_NeuronLayer):
    """x where it is positive, and elsewhere `negative_slope * x`.

    >>> import numpy
    >>> layer = ReLULayer(negative_slope=0.5)
    >>> layer.forward(numpy.array([-4.0, 3.0])), layer.backward(numpy.ones(2))
    (array([-2.,  3.]), array([0.5, 1. ]))
    """

    def __init__(self, *, negative_slope: float = 0.0, engine: str | int = "DEFAULT") -> None:
        super().__init__(engine=engine)
        slope = arguments.real(negative_slope, "negative_slope")
        self._activation = Activation("leaky_relu", slope) if slope else Activation("relu")


class SigmoidLayer(_NeuronLayer):
    """`1 / (1 + exp(-x))`.

    >>> import numpy
    >>> SigmoidLayer().forward(numpy.zeros(1))
    array([0.5])
    """

    _activation = Activation("sigmoid")


class TanHLayer(_NeuronLayer):
    """The hyperbolic tangent.

    >>> import numpy
    >>> TanHLayer().forward(numpy.array([0.0, 100.0]))
    array([0., 1.])
    """

    _activation = Activation("tanh")


class _OnCudnn:
    """Makes a layer's engine CUDNN whatever its parameter says, as Caffe's subclasses do."""

    def __init__(self, **parameters: Any) -> None:
        super().__init__(**parameters)
        self._use_cudnn = True


class CuDNNPoolingLayer(_OnCudnn, PoolingLayer):
    """`PoolingLayer` with `engine="CUDNN"`.

    >>> import numpy
    >>> CuDNNPoolingLayer(pool="AVE", kernel_size=2).forward(numpy.arange(4.0).reshape(1, 1, 2, 2))
    array([[[[1.5]]]])
    """


class CuDNNReLULayer(_OnCudnn, ReLULayer):
    """`ReLULayer` with `engine="CUDNN"`.

    >>> import numpy
    >>> CuDNNReLULayer().forward(numpy.array([[-4.0, 3.0]]))
    array([[0., 3.]])
    """


class CuDNNSigmoidLayer(_OnCudnn, SigmoidLayer):
    """`SigmoidLayer` with `engine="CUDNN"`.

    >>> import numpy
    >>> CuDNNSigmoidLayer().forward(numpy.zeros((1, 1)))
    array([[0.5]])
    """


class CuDNNTanHLayer(_OnCudnn, TanHLayer):
    """`TanHLayer` with `engine="CUDNN"`.

    >>> import numpy
    >>> CuDNNTanHLayer().forward(numpy.zeros((1, 1)))
    array([[0.]])
    """
