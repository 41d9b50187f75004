"""Caffe's pooling and activation layers, on NumPy, CuPy and PyTorch arrays of floats."""

from ._descriptors import (
    createActivationDescriptor,
    createFilterDesc,
    createPoolingDesc,
    createTensor4dDesc,
    setTensor4dDesc,
)
from ._layers import (
    CuDNNPoolingLayer,
    CuDNNReLULayer,
    CuDNNSigmoidLayer,
    CuDNNTanHLayer,
    PoolingLayer,
    ReLULayer,
    SigmoidLayer,
    TanHLayer,
)

__all__ = [
    "CuDNNPoolingLayer",
    "CuDNNReLULayer",
    "CuDNNSigmoidLayer",
    "CuDNNTanHLayer",
    "PoolingLayer",
    "ReLULayer",
    "SigmoidLayer",
    "TanHLayer",
    "createActivationDescriptor",
    "createFilterDesc",
    "createPoolingDesc",
    "createTensor4dDesc",
    "setTensor4dDesc",
]
