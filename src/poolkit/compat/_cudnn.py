"""The CUDNN engine of Caffe and Caffe2: calls of `poolkit.cudnn` that allocate their results."""

import functools

from poolkit import cudnn
from poolkit._arrays.base import Array

from ._shared import Input

Descriptor = cudnn.PoolingDescriptor | cudnn.ActivationDescriptor


def takes(x: Input) -> bool:
    """Whether a tensor descriptor can describe x."""
    return 2 <= len(x.layout.shape) <= 8 and 0 not in x.layout.shape


def forward(
    descriptor: Descriptor, x: Input, shape: tuple[int, ...], channels_last: bool = False
) -> Array:
    y = x.empty(shape)
    descriptor.forward(handle_at(x.gpu), *_tensors(channels_last, x.array, y))
    return y


def backward(
    descriptor: Descriptor, x: Input, y: Array, dy: Array, channels_last: bool = False
) -> Array:
    dx = x.empty(x.layout.shape)
    descriptor.backward(handle_at(x.gpu), *_tensors(channels_last, y, dy, x.array, dx))
    return dx


@functools.cache
def handle_at(gpu: int | None) -> cudnn.Handle:
    """The device's handle. Nobody gives it a stream, so threads can share it."""
    return cudnn.Handle("cpu" if gpu is None else f"cuda:{gpu}")


def _tensors(channels_last: bool, *arrays: Array) -> tuple[Array, ...]:
    """Views of logical shape (N, C, ...), by the one method that every framework spells alike."""
    if not channels_last:
        return arrays
    for dim in reversed(range(2, arrays[0].ndim)):
        arrays = tuple([array.swapaxes(dim - 1, dim) for array in arrays])
    return arrays
