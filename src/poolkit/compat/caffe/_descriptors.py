"""Caffe's helpers for cuDNN descriptors. They return what its C++ writes through a pointer."""

from typing import Any

from poolkit import cudnn

from ._parameters import pool_method

_PROPAGATE = cudnn.NanPropagation.PROPAGATE
_MODES = {"MAX": cudnn.PoolingMode.MAX, "AVE": cudnn.PoolingMode.AVERAGE_COUNT_INCLUDE_PADDING}


def createTensor4dDesc() -> cudnn.TensorDescriptor:
    """An empty tensor descriptor.

    >>> createTensor4dDesc().is_initialized
    False
    """
    return cudnn.TensorDescriptor()


def setTensor4dDesc(
    desc: cudnn.TensorDescriptor,
    n: int,
    c: int,
    h: int,
    w: int,
    *strides: int,
    dtype: Any = "float32",
) -> None:
    """Describe a dense NCHW tensor, or one with four `strides` in elements.

    >>> desc = createTensor4dDesc()
    >>> setTensor4dDesc(desc, 2, 3, 4, 5)
    >>> desc.get().strides
    (60, 20, 5, 1)
    """
    if not isinstance(desc, cudnn.TensorDescriptor):
        raise TypeError(f"desc is {desc!r}, but must come from createTensor4dDesc")
    desc.set(dtype, (n, c, h, w), strides or None)


def createFilterDesc(
    n: int, c: int, h: int, w: int, *, dtype: Any = "float32"
) -> cudnn.FilterDescriptor:
    """The descriptor of an NCHW filter.

    >>> createFilterDesc(96, 3, 11, 11).get().dims
    (96, 3, 11, 11)
    """
    return cudnn.FilterDescriptor(dtype, cudnn.TensorFormat.NCHW, (n, c, h, w))


def createPoolingDesc(
    poolmethod: str | int, h: int, w: int, pad_h: int, pad_w: int, stride_h: int, stride_w: int
) -> cudnn.PoolingDescriptor:
    """The descriptor of MAX, or of AVE with its padding counted. It propagates NaN.

    >>> createPoolingDesc("AVE", 3, 3, 1, 1, 2, 2).get().mode.name
    'AVERAGE_COUNT_INCLUDE_PADDING'
    """
    mode = _MODES[pool_method(poolmethod, "poolmethod")]
    return cudnn.PoolingDescriptor(mode, _PROPAGATE, (h, w), (pad_h, pad_w), (stride_h, stride_w))


def createActivationDescriptor(mode: Any) -> cudnn.ActivationDescriptor:
    """The descriptor of a `cudnn.ActivationMode`, with `coef` 0. It propagates NaN.

    >>> createActivationDescriptor(cudnn.ActivationMode.RELU).get().nan.name
    'PROPAGATE'
    """
    descriptor = cudnn.ActivationDescriptor()
    descriptor.set(mode, _PROPAGATE, 0.0)
    return descriptor
