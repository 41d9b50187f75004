"""cuDNN 9's enumerations: its names less the prefix, with its numbers."""

from enum import IntEnum


class Status(IntEnum):
    """Why a call failed. A code's thousands are its category. cuDNN 8's names are aliases.

    >>> Status.BAD_PARAM
    <Status.BAD_PARAM: 2000>
    """

    SUCCESS = 0
    NOT_INITIALIZED = 1001
    SUBLIBRARY_VERSION_MISMATCH = 1002
    SERIALIZATION_VERSION_MISMATCH = 1003
    DEPRECATED = 1004
    LICENSE_ERROR = 1005
    RUNTIME_IN_PROGRESS = 1006
    RUNTIME_FP_OVERFLOW = 1007
    SUBLIBRARY_LOADING_FAILED = 1008
    BAD_PARAM = 2000
    INVALID_VALUE = 2001
    BAD_PARAM_NULL_POINTER = 2002
    BAD_PARAM_MISALIGNED_POINTER = 2003
    BAD_PARAM_NOT_FINALIZED = 2004
    BAD_PARAM_OUT_OF_BOUND = 2005
    BAD_PARAM_SIZE_INSUFFICIENT = 2006
    BAD_PARAM_STREAM_MISMATCH = 2007
    BAD_PARAM_SHAPE_MISMATCH = 2008
    BAD_PARAM_DUPLICATED_ENTRIES = 2009
    BAD_PARAM_ATTRIBUTE_TYPE = 2010
    BAD_PARAM_CUDA_GRAPH_MISMATCH = 2011
    BAD_PARAM_DESCRIPTOR_TYPE = 2012
    NOT_SUPPORTED = 3000
    NOT_SUPPORTED_GRAPH_PATTERN = 3001
    NOT_SUPPORTED_SHAPE = 3002
    NOT_SUPPORTED_DATA_TYPE = 3003
    NOT_SUPPORTED_LAYOUT = 3004
    NOT_SUPPORTED_INCOMPATIBLE_CUDA_DRIVER = 3005
    NOT_SUPPORTED_INCOMPATIBLE_CUDART = 3006
    NOT_SUPPORTED_ARCH_MISMATCH = 3007
    NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING = 3008
    NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE = 3009
    NOT_SUPPORTED_SHARED_MEMORY_INSUFFICIENT = 3010
    NOT_SUPPORTED_PADDING = 3011
    NOT_SUPPORTED_BAD_LAUNCH_PARAM = 3012
    NOT_SUPPORTED_CUDA_GRAPH_NATIVE_API = 3013
    INTERNAL_ERROR = 4000
    INTERNAL_ERROR_COMPILATION_FAILED = 4001
    INTERNAL_ERROR_UNEXPECTED_VALUE = 4002
    INTERNAL_ERROR_HOST_ALLOCATION_FAILED = 4003
    INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED = 4004
    INTERNAL_ERROR_BAD_LAUNCH_PARAM = 4005
    INTERNAL_ERROR_TEXTURE_CREATION_FAILED = 4006
    EXECUTION_FAILED = 5000
    EXECUTION_FAILED_CUDA_DRIVER = 5001
    EXECUTION_FAILED_CUBLAS = 5002
    EXECUTION_FAILED_CUDART = 5003
    EXECUTION_FAILED_CURAND = 5004

    VERSION_MISMATCH = SUBLIBRARY_VERSION_MISMATCH
    ARCH_MISMATCH = NOT_SUPPORTED_ARCH_MISMATCH
    RUNTIME_PREREQUISITE_MISSING = NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING
    ALLOC_FAILED = INTERNAL_ERROR_HOST_ALLOCATION_FAILED
    MAPPING_ERROR = INTERNAL_ERROR_TEXTURE_CREATION_FAILED


class DataType(IntEnum):
    """A tensor's element type. The vector and 8-bit float types are named but not supported.

    >>> DataType.HALF
    <DataType.HALF: 2>
    """

    FLOAT = 0
    DOUBLE = 1
    HALF = 2
    INT8 = 3
    INT32 = 4
    INT8x4 = 5
    UINT8 = 6
    UINT8x4 = 7
    INT8x32 = 8
    BFLOAT16 = 9
    INT64 = 10
    BOOLEAN = 11
    FP8_E4M3 = 12
    FP8_E5M2 = 13


class TensorFormat(IntEnum):
    """The order of a dense tensor in memory. Dimensions are given as (N, C, ...) in every format.

    >>> TensorFormat.NHWC
    <TensorFormat.NHWC: 1>
    """

    NCHW = 0
    NHWC = 1
    NCHW_VECT_C = 2


class PoolingMode(IntEnum):
    """What a window becomes. poolkit's two maxima are one, and deterministic.

    >>> PoolingMode.MAX
    <PoolingMode.MAX: 0>
    """

    MAX = 0
    AVERAGE_COUNT_INCLUDE_PADDING = 1
    AVERAGE_COUNT_EXCLUDE_PADDING = 2
    MAX_DETERMINISTIC = 3


class NanPropagation(IntEnum):
    """Whether a maximum or a ReLU passes NaN on. cuDNN's names with `_NAN` are aliases.

    >>> NanPropagation.PROPAGATE_NAN
    <NanPropagation.PROPAGATE: 1>
    """

    NOT_PROPAGATE = 0
    PROPAGATE = 1
    NOT_PROPAGATE_NAN = NOT_PROPAGATE
    PROPAGATE_NAN = PROPAGATE


class ActivationMode(IntEnum):
    """An elementwise function. As in cuDNN, IDENTITY can be set but not run.

    >>> ActivationMode.RELU
    <ActivationMode.RELU: 1>
    """

    SIGMOID = 0
    RELU = 1
    TANH = 2
    CLIPPED_RELU = 3
    ELU = 4
    IDENTITY = 5
    SWISH = 6


PREFIXES: dict[type[IntEnum], str] = {
    Status: "CUDNN_STATUS_",
    DataType: "CUDNN_DATA_",
    TensorFormat: "CUDNN_TENSOR_",
    PoolingMode: "CUDNN_POOLING_",
    NanPropagation: "CUDNN_",
    ActivationMode: "CUDNN_ACTIVATION_",
}


def constants(kind: type[IntEnum]) -> dict[str, int]:
    """An enumeration's numbers under their C names."""
    return {
        PREFIXES[kind] + name: int(member)
        for name, member in kind.__members__.items()
        if kind is not NanPropagation or name.endswith("_NAN")
    }
