"""cuDNN's pooling and activations, by handles and descriptors, on a CPU or a GPU.

`poolkit.cudnn.api` is the same interface as flat functions on integers.
"""

from . import api
from ._activation import ActivationDescriptor
from ._enums import ActivationMode, DataType, NanPropagation, PoolingMode, Status, TensorFormat
from ._errors import CudnnError
from ._handle import Handle
from ._pooling import PoolingDescriptor
from ._tensors import FilterDescriptor, TensorDescriptor, check_compatible

__all__ = [
    "ActivationDescriptor",
    "ActivationMode",
    "CudnnError",
    "DataType",
    "FilterDescriptor",
    "Handle",
    "NanPropagation",
    "PoolingDescriptor",
    "PoolingMode",
    "Status",
    "TensorDescriptor",
    "TensorFormat",
    "api",
    "check_compatible",
]
