"""cuDNN's C functions as CuPy spelled them: integers for objects, and outputs returned.

Every enum member is a constant here under its C name, such as `CUDNN_POOLING_MAX`. The `_v3`
spellings have no NaN option, filter format or activation descriptor; the `_v4` ones are today's;
a plain name takes either list of arguments.

>>> import numpy
>>> x, y = numpy.arange(4, dtype="f"), numpy.empty(1, "f")
>>> handle, pool = create("cpu"), createPoolingDescriptor()
>>> xDesc, yDesc = createTensorDescriptor(), createTensorDescriptor()
>>> setPooling2dDescriptor(pool, CUDNN_POOLING_MAX, CUDNN_PROPAGATE_NAN, 2, 2, 0, 0, 2, 2)
>>> setTensor4dDescriptor(xDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1, 1, 2, 2)
>>> dims = getPooling2dForwardOutputDim(pool, xDesc)
>>> setTensor4dDescriptor(yDesc, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, *dims)
>>> poolingForward(handle, pool, 1.0, xDesc, x.ctypes.data, 0.0, yDesc, y.ctypes.data)
>>> y
array([3.], dtype=float32)
>>> destroyTensorDescriptor(xDesc), destroyTensorDescriptor(yDesc)
(None, None)
>>> destroyPoolingDescriptor(pool), destroy(handle)
(None, None)
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from poolkit._gpu.runtime import driver

from . import _arguments, _flat
from ._activation import ActivationDescriptor
from ._enums import PREFIXES, NanPropagation, Status, TensorFormat, constants
from ._errors import CudnnError, bad_param, nearest_status
from ._handle import Handle
from ._pooling import MAX_AXES, PoolingDescriptor
from ._resource import FIRST_VALUE, look_up
from ._tensors import DIM_MAX, FilterDescriptor, TensorDescriptor

CuDNNError = CudnnError

CUDNN_VERSION = 91900
CUDNN_DIM_MAX = DIM_MAX

for _kind in PREFIXES:
    globals().update(constants(_kind))

if TYPE_CHECKING:

    def __getattr__(constant: str) -> int: ...


def _either(name: str, old: Callable[..., None], new: Callable[..., None]) -> Callable[..., None]:
    """The plain spelling, which meant `_v3` up to cuDNN 4 and `_v4` since."""
    fewer = old.__code__.co_argcount

    def plain(*positional: Any, **named: Any) -> None:
        (old if len(positional) + len(named) == fewer else new)(*positional, **named)

    plain.__name__ = plain.__qualname__ = name
    plain.__doc__ = f"`{name}_v3` or `{name}_v4`, by the number of arguments."
    return plain


def _tensor(value: Any, name: str = "tensorDesc") -> TensorDescriptor:
    return look_up(value, name, TensorDescriptor)


def _filter(value: Any) -> FilterDescriptor:
    return look_up(value, "filterDesc", FilterDescriptor)


def _pooling(value: Any) -> PoolingDescriptor:
    return look_up(value, "poolingDesc", PoolingDescriptor)


def _activation(value: Any) -> ActivationDescriptor:
    return look_up(value, "activationDesc", ActivationDescriptor)


# Handles


def getVersion() -> int:
    """The release of cuDNN whose behaviour this interface has, 91900."""
    return CUDNN_VERSION


def getErrorString(status: int) -> str:
    """A status's C name."""
    return str(CudnnError(status)) if status in list(Status) else "CUDNN_UNKNOWN_STATUS"


def check_status(status: int) -> None:
    """Raise a `CuDNNError` unless the status is success.

    >>> check_status(CUDNN_STATUS_BAD_PARAM)
    Traceback (most recent call last):
    poolkit.cudnn.CudnnError: CUDNN_STATUS_BAD_PARAM
    """
    code = _arguments.integer(status, "status", 0)
    if code:
        nearest = nearest_status(code)
        raise CudnnError(nearest, "" if nearest == code else f"the status is {code}")


def create(device: Any = None, engine: str = "poolkit") -> int:
    """A handle; by default on the current GPU if there is one, and else on the CPU."""
    if device is None:
        device = "cuda" if driver.device_count() else "cpu"
    return _flat.own(Handle(device, engine))


def destroy(handle: int) -> None:
    """End a handle's life. Like every `destroy`, this is harmless on 0 or a second time."""
    _flat.release(handle, "handle", Handle)


def setStream(handle: int, stream: Any) -> None:
    """Send later calls with `handle` to `stream`, or for None to the current stream again."""
    look_up(handle, "handle", Handle).stream = stream


def getStream(handle: int) -> int:
    """The address of the stream that was set, or else of CuPy's current stream, or else 0."""
    return _flat.stream_for_addresses(look_up(handle, "handle", Handle))


# Tensors


def createTensorDescriptor() -> int:
    """An unset tensor descriptor."""
    return _flat.own(TensorDescriptor())


def destroyTensorDescriptor(tensorDesc: int) -> None:
    """End a tensor descriptor's life."""
    _flat.release(tensorDesc, "tensorDesc", TensorDescriptor)


def setTensor4dDescriptor(
    tensorDesc: int, format: int, dataType: int, n: int, c: int, h: int, w: int
) -> None:
    """Describe a dense tensor in `format`."""
    _tensor(tensorDesc).set_4d(format, dataType, n, c, h, w)


def setTensor4dDescriptorEx(
    tensorDesc: int,
    dataType: int,
    n: int,
    c: int,
    h: int,
    w: int,
    nStride: int,
    cStride: int,
    hStride: int,
    wStride: int,
) -> None:
    """Describe a tensor with explicit strides, in elements."""
    _tensor(tensorDesc).set(dataType, (n, c, h, w), (nStride, cStride, hStride, wStride))


def getTensor4dDescriptor(tensorDesc: int) -> tuple[int, ...]:
    """Return `(dataType, n, c, h, w, nStride, cStride, hStride, wStride)`."""
    return _tensor(tensorDesc).get_4d()


def setTensorNdDescriptor(
    tensorDesc: int, dataType: int, nbDims: int, dimA: Any, strideA: Any
) -> None:
    """Describe a tensor of 2 to 8 dimensions with explicit strides."""
    descriptor = _tensor(tensorDesc)
    descriptor.set(dataType, *_flat.int_arrays(nbDims, 2, DIM_MAX, dimA=dimA, strideA=strideA))


def setTensorNdDescriptorEx(
    tensorDesc: int, format: int, dataType: int, nbDims: int, dimA: Any
) -> None:
    """Describe a dense tensor of 2 to 8 dimensions in `format`."""
    descriptor, (dims,) = _tensor(tensorDesc), _flat.int_arrays(nbDims, 2, DIM_MAX, dimA=dimA)
    descriptor.set(dataType, dims, format=_arguments.tensor_format(format))


def getTensorNdDescriptor(tensorDesc: int, nbDimsRequested: int = DIM_MAX) -> tuple[Any, ...]:
    """Return `(dataType, nbDims, dimA, strideA)`, each array cut to `nbDimsRequested` entries."""
    dtype, dims, strides = _tensor(tensorDesc).get()
    return dtype, len(dims), *_flat.requested(nbDimsRequested, dims, strides)


def getTensorSizeInBytes(tensorDesc: int) -> int:
    """The tensor's bytes, from the first element to the end of the last."""
    return _tensor(tensorDesc).size_in_bytes


# Filters


def createFilterDescriptor() -> int:
    """An unset filter descriptor."""
    return _flat.own(FilterDescriptor())


def destroyFilterDescriptor(filterDesc: int) -> None:
    """End a filter descriptor's life."""
    _flat.release(filterDesc, "filterDesc", FilterDescriptor)


def setFilter4dDescriptor_v4(
    filterDesc: int, dataType: int, format: int, k: int, c: int, h: int, w: int
) -> None:
    """Describe a filter in `format`. Unlike a tensor's, its type comes before its format."""
    _filter(filterDesc).set_4d(dataType, format, k, c, h, w)


def setFilter4dDescriptor_v3(
    filterDesc: int, dataType: int, k: int, c: int, h: int, w: int
) -> None:
    """Describe a filter in NCHW."""
    _filter(filterDesc).set_4d(dataType, TensorFormat.NCHW, k, c, h, w)


def getFilter4dDescriptor(filterDesc: int) -> tuple[int, ...]:
    """Return `(dataType, format, k, c, h, w)`."""
    return _filter(filterDesc).get_4d()


def getFilterDescriptor(filterDesc: int) -> tuple[int, ...]:
    """Return `(dataType, k, c, h, w)`, as in the oldest bindings."""
    dtype, _, *dims = _filter(filterDesc).get_4d()
    return dtype, *dims


def setFilterNdDescriptor_v4(
    filterDesc: int, dataType: int, format: int, nbDims: int, filterDimA: Any
) -> None:
    """Describe a filter of 3 to 8 dimensions in `format`."""
    descriptor = _filter(filterDesc)
    descriptor.set(dataType, format, *_flat.int_arrays(nbDims, 3, DIM_MAX, filterDimA=filterDimA))


def setFilterNdDescriptor_v3(filterDesc: int, dataType: int, nbDims: int, filterDimA: Any) -> None:
    """Describe a filter of 3 to 8 dimensions in NCHW."""
    setFilterNdDescriptor_v4(filterDesc, dataType, TensorFormat.NCHW, nbDims, filterDimA)


def getFilterNdDescriptor(filterDesc: int, nbDimsRequested: int = DIM_MAX) -> tuple[Any, ...]:
    """Return `(dataType, format, nbDims, filterDimA)`."""
    dtype, format, dims = _filter(filterDesc).get()
    return dtype, format, len(dims), *_flat.requested(nbDimsRequested, dims)


setFilterDescriptor = setFilter4dDescriptor_v3
setFilter4dDescriptor = _either(
    "setFilter4dDescriptor", setFilter4dDescriptor_v3, setFilter4dDescriptor_v4
)
setFilterNdDescriptor = _either(
    "setFilterNdDescriptor", setFilterNdDescriptor_v3, setFilterNdDescriptor_v4
)


# Pooling


def createPoolingDescriptor() -> int:
    """An unset pooling descriptor."""
    return _flat.own(PoolingDescriptor())


def destroyPoolingDescriptor(poolingDesc: int) -> None:
    """End a pooling descriptor's life."""
    _flat.release(poolingDesc, "poolingDesc", PoolingDescriptor)


def setPooling2dDescriptor_v4(
    poolingDesc: int,
    mode: int,
    maxpoolingNanOpt: int,
    windowHeight: int,
    windowWidth: int,
    verticalPadding: int,
    horizontalPadding: int,
    verticalStride: int,
    horizontalStride: int,
) -> None:
    """Describe a pooling over two axes."""
    window, padding = (windowHeight, windowWidth), (verticalPadding, horizontalPadding)
    stride = verticalStride, horizontalStride
    _pooling(poolingDesc).set(mode, maxpoolingNanOpt, window, padding, stride)


def setPooling2dDescriptor_v3(
    poolingDesc: int, mode: int, kh: int, kw: int, ph: int, pw: int, sh: int, sw: int
) -> None:
    """Describe a pooling over two axes, with NOT_PROPAGATE_NAN."""
    _pooling(poolingDesc).set_2d(mode, NanPropagation.NOT_PROPAGATE, kh, kw, ph, pw, sh, sw)


def getPooling2dDescriptor(poolingDesc: int) -> tuple[int, ...]:
    """The eight arguments that follow the descriptor in `setPooling2dDescriptor_v4`."""
    return _pooling(poolingDesc).get_2d()


def setPoolingNdDescriptor_v4(
    poolingDesc: int,
    mode: int,
    maxpoolingNanOpt: int,
    nbDims: int,
    windowDimA: Any,
    paddingA: Any,
    strideA: Any,
) -> None:
    """Describe a pooling over 1 to 6 axes."""
    descriptor = _pooling(poolingDesc)
    arrays = {"windowDimA": windowDimA, "paddingA": paddingA, "strideA": strideA}
    descriptor.set(mode, maxpoolingNanOpt, *_flat.int_arrays(nbDims, 1, MAX_AXES, **arrays))


def setPoolingNdDescriptor_v3(
    poolingDesc: int, mode: int, nbDims: int, windowDimA: Any, paddingA: Any, strideA: Any
) -> None:
    """Describe a pooling over 1 to 6 axes, with NOT_PROPAGATE_NAN."""
    nan = NanPropagation.NOT_PROPAGATE
    setPoolingNdDescriptor_v4(poolingDesc, mode, nan, nbDims, windowDimA, paddingA, strideA)


def getPoolingNdDescriptor(poolingDesc: int, nbDimsRequested: int = DIM_MAX) -> tuple[Any, ...]:
    """Return `(mode, maxpoolingNanOpt, nbDims, windowDimA, paddingA, strideA)`."""
    mode, nan, window, padding, stride = _pooling(poolingDesc).get()
    return mode, nan, len(window), *_flat.requested(nbDimsRequested, window, padding, stride)


setPooling2dDescriptor = _either(
    "setPooling2dDescriptor", setPooling2dDescriptor_v3, setPooling2dDescriptor_v4
)
setPoolingNdDescriptor = _either(
    "setPoolingNdDescriptor", setPoolingNdDescriptor_v3, setPoolingNdDescriptor_v4
)


def getPoolingNdForwardOutputDim(poolingDesc: int, xDesc: int, nbDims: int) -> tuple[int, ...]:
    """The output's dimensions. `nbDims` is the tensor's rank, N and C included."""
    dims = _pooling(poolingDesc).output_dims(_tensor(xDesc, "xDesc"))
    if _arguments.integer(nbDims, "nbDims") != len(dims):
        raise bad_param(f"xDesc has {len(dims)} dimensions, but {nbDims} were asked for")
    return dims


def getPooling2dForwardOutputDim(poolingDesc: int, xDesc: int) -> tuple[int, ...]:
    """The output's `(n, c, h, w)`."""
    return getPoolingNdForwardOutputDim(poolingDesc, xDesc, 4)


def poolingForward(
    handle: int, poolingDesc: int, alpha: Any, xDesc: int, x: Any, beta: Any, yDesc: int, y: Any
) -> None:
    """`y = alpha * pool(x) + beta * y`."""
    _flat.forward(_pooling(poolingDesc), handle, alpha, beta, (xDesc, x), (yDesc, y))


def poolingBackward(
    handle: int,
    poolingDesc: int,
    alpha: Any,
    yDesc: int,
    y: Any,
    dyDesc: int,
    dy: Any,
    xDesc: int,
    x: Any,
    beta: Any,
    dxDesc: int,
    dx: Any,
) -> None:
    """`dx = alpha * gradient + beta * dx`. For an average, y, x and their descriptors may be 0."""
    tensors = (yDesc, y), (dyDesc, dy), (xDesc, x), (dxDesc, dx)
    _flat.backward(_pooling(poolingDesc), handle, alpha, beta, *tensors)


# Activations


def createActivationDescriptor() -> int:
    """An unset activation descriptor."""
    return _flat.own(ActivationDescriptor())


def destroyActivationDescriptor(activationDesc: int) -> None:
    """End an activation descriptor's life."""
    _flat.release(activationDesc, "activationDesc", ActivationDescriptor)


def setActivationDescriptor(activationDesc: int, mode: int, reluNanOpt: int, coef: float) -> None:
    """Describe an activation. `coef` is CLIPPED_RELU's ceiling or ELU's alpha."""
    _activation(activationDesc).set(mode, reluNanOpt, coef)


def getActivationDescriptor(activationDesc: int) -> tuple[int, int, float]:
    """Return `(mode, reluNanOpt, coef)`."""
    return _activation(activationDesc).get()[:3]


def setActivationDescriptorSwishBeta(activationDesc: int, swish_beta: float) -> None:
    """Set the factor of SWISH, which is `x * sigmoid(swish_beta * x)`."""
    _activation(activationDesc).swish_beta = swish_beta


def getActivationDescriptorSwishBeta(activationDesc: int) -> float:
    """The factor of SWISH, which is 1.0 until it is set."""
    return _activation(activationDesc).swish_beta


def _activation_or_mode(value: Any) -> Any:
    if isinstance(value, str) or (_arguments.is_integer(value) and value < FIRST_VALUE):
        return ActivationDescriptor(value, NanPropagation.NOT_PROPAGATE)
    return value


def activationForward_v4(
    handle: int, activationDesc: int, alpha: Any, xDesc: int, x: Any, beta: Any, yDesc: int, y: Any
) -> None:
    """`y = alpha * f(x) + beta * y`."""
    _flat.forward(_activation(activationDesc), handle, alpha, beta, (xDesc, x), (yDesc, y))


def activationBackward_v4(
    handle: int,
    activationDesc: int,
    alpha: Any,
    yDesc: int,
    y: Any,
    dyDesc: int,
    dy: Any,
    xDesc: int,
    x: Any,
    beta: Any,
    dxDesc: int,
    dx: Any,
) -> None:
    """`dx = alpha * f'(x) * dy + beta * dx`."""
    tensors = (yDesc, y), (dyDesc, dy), (xDesc, x), (dxDesc, dx)
    _flat.backward(_activation(activationDesc), handle, alpha, beta, *tensors)


def activationForward(handle: int, mode: Any, *rest: Any, **named: Any) -> None:
    """`activationForward_v4`, with a descriptor or, as in cuDNN 3, a mode that drops NaN."""
    activationForward_v4(handle, _activation_or_mode(mode), *rest, **named)


def activationBackward(handle: int, mode: Any, *rest: Any, **named: Any) -> None:
    """`activationBackward_v4`, with a descriptor or, as in cuDNN 3, a mode that drops NaN."""
    activationBackward_v4(handle, _activation_or_mode(mode), *rest, **named)


activationForward_v3, activationBackward_v3 = activationForward, activationBackward

_STARTS = "CUDNN_", "CuDNN", "check_", "create", "destroy", "set", "get", "pooling", "activation"
__all__ = sorted(name for name in globals() if name.startswith(_STARTS))
