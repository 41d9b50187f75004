"""Turns arguments as people write them into clean values, or raises a `CudnnError`."""

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any, ParamSpec, TypeVar

import numpy

from poolkit._problem import arguments, dtypes

from ._enums import PREFIXES, DataType, TensorFormat
from ._errors import bad_param, not_supported

Member = TypeVar("Member", bound=IntEnum)
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

DTYPES = {
    DataType.FLOAT: dtypes.FLOAT32,
    DataType.DOUBLE: dtypes.FLOAT64,
    DataType.HALF: dtypes.FLOAT16,
    DataType.BFLOAT16: dtypes.BFLOAT16,
    DataType.INT8: dtypes.INT8,
    DataType.UINT8: dtypes.UINT8,
    DataType.INT32: dtypes.INT32,
    DataType.INT64: dtypes.INT64,
    DataType.BOOLEAN: dtypes.BOOL,
}
DATA_TYPES = {dtype: code for code, dtype in DTYPES.items()}

NULL_PAGE = 4096
"""No memory lies below this address, so such a number is a null pointer or a mistake."""

_BYREF: Any = type(ctypes.byref(ctypes.c_int()))
_NUMPY_POINTER: Any = type(numpy.empty(0).ctypes)
_POINTERS = (ctypes.c_void_p, ctypes._Pointer, _BYREF, _NUMPY_POINTER)

# The codes that ctypes and NumPy both give to numbers of more than one byte.
_NUMBER_CODES = tuple("hHiIlLqQefdg")


def with_status(clean: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap `clean` so that its `TypeError` or `ValueError` is raised as BAD_PARAM."""

    @functools.wraps(clean)
    def cleaned(*positional: Parameters.args, **named: Parameters.kwargs) -> Result:
        try:
            return clean(*positional, **named)
        except (TypeError, ValueError) as error:
            raise bad_param(error) from None

    return cleaned


integer = with_status(arguments.integer)
entries = with_status(arguments.entries)
real = with_status(arguments.real)
choice = with_status(arguments.choice)


def is_integer(value: Any) -> bool:
    return isinstance(value, int | numpy.integer) and not isinstance(value, bool)


def is_sequence(value: Any) -> bool:
    return arguments.is_sequence(value) or isinstance(value, ctypes.Array)


def integers(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    if not is_sequence(value):
        raise bad_param(f"{name} is {value!r}, but must be a sequence of integers")
    return tuple([integer(entry, name, least, value) for entry in entries(value, name)])


def check_count(count: int, name: str, least: int, most: int) -> None:
    """Too few dimensions are BAD_PARAM and too many NOT_SUPPORTED, as in cuDNN."""
    if not least <= count <= most:
        error = bad_param if count < least else not_supported
        raise error(f"{name} gives {count} dimensions, but must give {least} to {most}")


def member(value: Any, name: str, kind: type[Member]) -> Member:
    """An enum's member, from itself, its number or its name (any letter case, prefix optional)."""
    if type(value) is kind:
        return value
    is_number = is_integer(value) and type(value) not in PREFIXES
    spelled = value.strip().upper().removeprefix(PREFIXES[kind]) if isinstance(value, str) else ""
    for label, candidate in kind.__members__.items():
        if label.upper() == spelled or (is_number and value == candidate):
            return candidate
    names = ", ".join(f"{candidate.name} ({candidate.value})" for candidate in kind)
    raise bad_param(f"{name} is {value!r}, but must be a {kind.__name__}: one of {names}")


def data_type(value: Any, name: str = "dtype") -> DataType:
    """The `DataType` for any of its spellings, or for a framework's dtype. "float" has 32 bits."""
    label = value.strip().upper().removeprefix(PREFIXES[DataType]) if isinstance(value, str) else ""
    if value is None or is_integer(value) or label in map(str.upper, DataType.__members__):
        code = member(value, name, DataType)
        if code not in DTYPES:
            raise not_supported(f"{name} is {code.name}, but vector and FP8 types have no kernels")
        return code
    dtype = with_status(dtypes.as_dtype)(value, name)
    if dtype not in DATA_TYPES:
        raise not_supported(f"{name} is {dtype}, but cuDNN has no such DataType")
    return DATA_TYPES[dtype]


def tensor_format(value: Any) -> TensorFormat:
    format = member(value, "format", TensorFormat)
    if format is TensorFormat.NCHW_VECT_C:
        raise not_supported("format is NCHW_VECT_C, but only NCHW and NHWC have kernels")
    return format


def address(value: Any, name: str) -> int | None:
    """The address in an integer, a ctypes pointer or None (null); None for anything else."""
    if value is None or isinstance(value, _POINTERS):
        return ctypes.cast(value, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    if not is_integer(value):
        return None
    if not 0 <= int(value) < 1 << 63:
        raise bad_param(f"{name} is {value}, but an address must be in [0, 2**63)")
    return int(value)


def pointee(pointer: Any) -> numpy.dtype[Any] | None:
    """The type of the numbers that a pointer points to; None for an address, `void *` or bytes."""
    if isinstance(pointer, _NUMPY_POINTER):
        dtype: numpy.dtype[Any] = pointer._arr.dtype
        return dtype if dtype.char in _NUMBER_CODES else None
    if isinstance(pointer, _BYREF):
        element: Any = type(pointer._obj)
    elif isinstance(pointer, ctypes._Pointer):
        element = pointer._type_
    else:
        return None
    while issubclass(element, ctypes.Array):
        element = element._type_
    return numpy.dtype(element) if getattr(element, "_type_", None) in _NUMBER_CODES else None
