"""What `cupyx.cudnn` had for pooling, activations and descriptors, for CuPy and NumPy arrays.

The low-level `cupy.cuda.cudnn`, with the `CUDNN_*` constants, is `poolkit.cudnn.api`.
"""

import importlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from poolkit import cudnn
from poolkit._arrays import adapter_for
from poolkit._problem import arguments
from poolkit.cudnn import DataType, NanPropagation, TensorFormat
from poolkit.cudnn._arguments import integers, tensor_format
from poolkit.cudnn.api import check_status

from ._cudnn import handle_at

__all__ = [
    "Descriptor",
    "activation_backward",
    "activation_forward",
    "check_status",
    "create_activation_descriptor",
    "create_filter_descriptor",
    "create_pooling_descriptor",
    "create_tensor_descriptor",
    "create_tensor_nd_descriptor",
    "create_uninitialized_tensor_descriptor",
    "get_data_type",
    "get_handle",
    "pooling_backward",
    "pooling_forward",
]

_DATA_TYPES = {"float16": DataType.HALF, "float32": DataType.FLOAT, "float64": DataType.DOUBLE}

# A caller may set a handle's stream, so each thread has its own, as in CuPy.
_thread = threading.local()


class Descriptor:
    """The owner of the integer `value`: unless that is 0, `destroyer(value)` runs on collection.

    >>> from poolkit.cudnn import api
    >>> tensor = Descriptor(api.createTensorDescriptor(), api.destroyTensorDescriptor)
    >>> api.setTensor4dDescriptor(tensor.value, api.CUDNN_TENSOR_NCHW, 0, 1, 2, 3, 4)
    """

    def __init__(self, descriptor: int, destroyer: Callable[[int], object] | None) -> None:
        self.value = descriptor
        if descriptor and destroyer:
            weakref.finalize(self, destroyer, descriptor)


def _owning(descriptor: Any) -> Descriptor:
    """Wrap a descriptor object. The destroyer's hold on it keeps its value valid."""
    return Descriptor(descriptor.value, lambda _: descriptor.destroy())


def get_handle() -> int:
    """This thread's handle for CuPy's current GPU, or for the CPU if CuPy is not imported.

    Any stream that was set on it is cleared, so each call runs on the stream that is then current.

    >>> get_handle() == get_handle()
    True
    """
    cupy = sys.modules.get("cupy")
    device = cupy.cuda.runtime.getDevice() if cupy and cupy.cuda.is_available() else "cpu"
    handles = vars(_thread).setdefault("handles", {})
    if device not in handles or not handles[device].is_initialized:
        handles[device] = cudnn.Handle(device)
    handles[device].stream = None
    return int(handles[device].value)


def get_data_type(dtype: Any) -> int:
    """The `CUDNN_DATA_` number of float16, float32 or float64.

    >>> get_data_type(numpy.float64)
    1
    """
    name = numpy.dtype(dtype).name
    if name not in _DATA_TYPES:
        raise TypeError(f"dtype is {name}, but must be float16, float32 or float64")
    return int(_DATA_TYPES[name])


def _library(array: Any, name: str) -> Any:
    """The module, NumPy or CuPy, that a float array belongs to."""
    is_numpy = isinstance(array, numpy.ndarray)
    if not is_numpy and adapter_for(array).kind != "CuPy array":
        raise TypeError(f"{name} is a {type(array).__name__}, but must be a CuPy or NumPy array")
    if array.dtype.kind != "f" or array.dtype.itemsize > 8:
        raise TypeError(f"{name} has dtype {array.dtype}, but must be float16, float32 or float64")
    return numpy if is_numpy else importlib.import_module("cupy")


def _check_contiguous(array: Any, name: str) -> None:
    _library(array, name)
    if not array.flags.c_contiguous:
        raise ValueError(f"{name} has strides {array.strides}, but must be C-contiguous")


def _dims(arr: Any, format: Any) -> tuple[int, ...]:
    """The array's dimensions as (N, C, ...). A 4-d NHWC array has C last in its shape."""
    _check_contiguous(arr, "arr")
    if arr.ndim == 4 and tensor_format(format) is TensorFormat.NHWC:
        first, height, width, channels = arr.shape
        return first, channels, height, width
    return tuple(arr.shape)


def create_tensor_descriptor(arr: Any, format: int = TensorFormat.NCHW) -> Descriptor:
    """The descriptor of a C-contiguous array. Only a 4-d one uses `format`.

    >>> from poolkit.cudnn import api
    >>> tensor = create_tensor_descriptor(numpy.empty((1, 4, 5, 3), "f"), api.CUDNN_TENSOR_NHWC)
    >>> api.getTensor4dDescriptor(tensor.value)[1:5]
    (1, 3, 4, 5)
    """
    dims = _dims(arr, format)
    format = format if len(dims) == 4 else TensorFormat.NCHW
    return _owning(cudnn.TensorDescriptor(arr.dtype, dims, format=format))


def create_tensor_nd_descriptor(arr: Any) -> Descriptor:
    """The descriptor of a C-contiguous array; an empty one gives the null descriptor.

    >>> create_tensor_nd_descriptor(numpy.empty((0, 3))).value
    0
    """
    _check_contiguous(arr, "arr")
    return create_tensor_descriptor(arr) if arr.size else Descriptor(0, None)


def create_uninitialized_tensor_descriptor() -> Descriptor:
    """A tensor descriptor for the caller to set.

    >>> from poolkit.cudnn import api
    >>> tensor = create_uninitialized_tensor_descriptor()
    >>> api.setTensor4dDescriptor(tensor.value, api.CUDNN_TENSOR_NCHW, 0, 1, 2, 3, 4)
    """
    return _owning(cudnn.TensorDescriptor())


def create_filter_descriptor(arr: Any, format: int = TensorFormat.NCHW) -> Descriptor:
    """The filter descriptor of a C-contiguous array of 3 to 8 dimensions.

    >>> from poolkit.cudnn import api
    >>> weights = create_filter_descriptor(numpy.empty((8, 3, 5, 5), "f"))
    >>> api.getFilter4dDescriptor(weights.value)[2:]
    (8, 3, 5, 5)
    """
    dims = _dims(arr, format)
    return _owning(cudnn.FilterDescriptor(arr.dtype, format, dims))


def _pooling(ksize: Any, stride: Any, pad: Any, mode: int) -> cudnn.PoolingDescriptor:
    given = {"ksize": ksize, "stride": stride, "pad": pad}
    for name, value in given.items():
        if not arguments.is_sequence(value):
            raise TypeError(f"{name} is {value!r}, but must be a sequence of integers")
    if not len(ksize) == len(stride) == len(pad):
        raise ValueError("ksize, stride, and pad must be of same length")
    ksize, stride, pad = (
        integers(ksize, "ksize"),
        integers(stride, "stride"),
        integers(pad, "pad", 0),
    )
    return cudnn.PoolingDescriptor(mode, NanPropagation.NOT_PROPAGATE, ksize, pad, stride)


def create_pooling_descriptor(
    ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> Descriptor:
    """A pooling descriptor with NOT_PROPAGATE_NAN. Unlike in cuDNN, stride precedes padding.

    >>> from poolkit.cudnn import api
    >>> pool = create_pooling_descriptor((3, 3), (2, 2), (1, 1), api.CUDNN_POOLING_MAX)
    >>> api.getPooling2dDescriptor(pool.value)[2:]
    (3, 3, 1, 1, 2, 2)
    """
    return _owning(_pooling(ksize, stride, pad, mode))


def _handle_for(array: Any) -> cudnn.Handle:
    return handle_at(adapter_for(array).gpu(array))


def _empty_like(x: Any) -> Any:
    library = _library(x, "x")
    if library is numpy:
        return numpy.empty(x.shape, x.dtype.newbyteorder("="))
    with x.device:
        return library.empty(x.shape, x.dtype)


def pooling_forward(
    x: Any, y: Any, ksize: Sequence[int], stride: Sequence[int], pad: Sequence[int], mode: int
) -> Any:
    """Fill and return `y`, which must be C-contiguous; its shape sets the number of windows.

    >>> from poolkit.cudnn import api
    >>> x, y = numpy.arange(4.0).reshape(1, 1, 2, 2), numpy.empty((1, 1, 1, 1))
    >>> pooling_forward(x, y, (2, 2), (2, 2), (0, 0), api.CUDNN_POOLING_MAX)
    array([[[[3.]]]])
    """
    _library(x, "x")
    _check_contiguous(y, "y")
    _pooling(ksize, stride, pad, mode).forward(_handle_for(x), x, y)
    return y


def pooling_backward(
    x: Any,
    y: Any,
    gy: Any,
    ksize: Sequence[int],
    stride: Sequence[int],
    pad: Sequence[int],
    mode: int,
) -> Any:
    """The gradient for `x`, as a new array.

    >>> from poolkit.cudnn import api
    >>> x, y = numpy.array([[[1.0, 3.0]]]), numpy.array([[[3.0]]])
    >>> pooling_backward(x, y, numpy.ones_like(y), (2,), (2,), (0,), api.CUDNN_POOLING_MAX)
    array([[[0., 1.]]])
    """
    gx = _empty_like(x)
    _pooling(ksize, stride, pad, mode).backward(_handle_for(x), y, gy, x, gx)
    return gx


def create_activation_descriptor(
    mode: int, nan_prop_mode: int = NanPropagation.PROPAGATE, coef: float = 0.0
) -> Descriptor:
    """An activation descriptor. `coef` is CLIPPED_RELU's ceiling or ELU's alpha.

    >>> from poolkit.cudnn import api
    >>> elu = create_activation_descriptor(api.CUDNN_ACTIVATION_ELU, coef=0.5)
    >>> api.getActivationDescriptor(elu.value)[2]
    0.5
    """
    activation = cudnn.ActivationDescriptor()
    activation.set(mode, nan_prop_mode, coef)
    return _owning(activation)


def activation_forward(x: Any, mode: int, coef: float = 0.0) -> Any:
    """The activation of `x`, of any rank, as a new array. A ReLU takes NaN for 0.

    >>> from poolkit.cudnn import api
    >>> activation_forward(numpy.array([-1.0, 2.0]), api.CUDNN_ACTIVATION_RELU)
    array([0., 2.])
    """
    y = _empty_like(x)
    activation = cudnn.ActivationDescriptor(mode, NanPropagation.NOT_PROPAGATE, coef)
    if x.size:
        activation.forward(_handle_for(x), x, y)
    return y


def activation_backward(x: Any, y: Any, gy: Any, mode: int, coef: float = 0.0) -> Any:
    """The gradient for `x`, as a new array.

    >>> from poolkit.cudnn import api
    >>> x = numpy.array([-1.0, 2.0])
    >>> activation_backward(x, x.clip(0), numpy.ones(2), api.CUDNN_ACTIVATION_RELU)
    array([0., 1.])
    """
    gx = _empty_like(x)
    activation = cudnn.ActivationDescriptor(mode, NanPropagation.NOT_PROPAGATE, coef)
    if x.size:
        activation.backward(_handle_for(x), y, gy, x, gx)
    return gx
