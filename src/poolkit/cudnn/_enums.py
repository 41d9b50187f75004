"""cuDNN 9's enumerations: its names less the prefix, with its numbers."""

from enum import IntEnum


class Status(IntEnum):
    """Why a call failed. A code's thousands are its category.

    >>> Status.BAD_PARAM
    <Status.BAD_PARAM: 2000>
    """

    SUCCESS = 0
    NOT_INITIALIZED = 1001
    VERSION_MISMATCH = 1002
    LICENSE_ERROR = 1005
    RUNTIME_IN_PROGRESS = 1006
    RUNTIME_FP_OVERFLOW = 1007
    BAD_PARAM = 2000
    INVALID_VALUE = 2001
    BAD_PARAM_NULL_POINTER = 2002
    BAD_PARAM_OUT_OF_BOUND = 2005
    BAD_PARAM_SHAPE_MISMATCH = 2008
    NOT_SUPPORTED = 3000
    NOT_SUPPORTED_SHAPE = 3002
    NOT_SUPPORTED_DATA_TYPE = 3003
    NOT_SUPPORTED_LAYOUT = 3004
    ARCH_MISMATCH = 3007
    RUNTIME_PREREQUISITE_MISSING = 3008
    NOT_SUPPORTED_PADDING = 3011
    INTERNAL_ERROR = 4000
    ALLOC_FAILED = 4003
    MAPPING_ERROR = 4006
    EXECUTION_FAILED = 5000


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
