"""What poolkit uses of XLA's FFI, version 0.3: jaxlib's `include/xla/ffi/api/c_api.h`.

Later minor versions only append to these structures. Fields have the header's names.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

VERSION = 0, 3

# Members of the header's enums: an extension, a trait, an attribute's type and an error's code.
METADATA = 1
COMMAND_BUFFER_COMPATIBLE = 1
STRING = 4
INTERNAL = 13

DTYPES = {
    1: "bool",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "uint8",
    7: "uint16",
    8: "uint32",
    9: "uint64",
    10: "float16",
    11: "float32",
    12: "float64",
    16: "bfloat16",
}


def _plain(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _struct(name: str, /, **fields: Any) -> Any:
    """Most of XLA's structures start with their own size and a chain of extensions."""
    return _plain(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


Version = _struct("Api_Version", major_version=c_int, minor_version=c_int)
Metadata = _plain("Metadata", struct_size=c_size_t, api_version=Version, traits=c_int)
Extension = _plain(
    "Metadata_Extension", struct_size=c_size_t, type=c_int, next=c_void_p, metadata=c_void_p
)
Text = _plain("ByteSpan", ptr=c_void_p, len=c_size_t)
Buffer = _struct("Buffer", dtype=c_int, data=c_size_t, rank=c_int64, dims=POINTER(c_int64))
Arguments = _struct("Args", size=c_int64, types=c_void_p, args=POINTER(POINTER(Buffer)))
Results = _struct("Rets", size=c_int64, types=c_void_p, rets=POINTER(POINTER(Buffer)))
Attributes = _struct(
    "Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=POINTER(POINTER(Text))
)

# The one argument of each of XLA's functions. They all give an error, or null.
Error = _struct("Error_Create_Args", message=c_char_p, errc=c_int)
Stream = _struct("Stream_Get_Args", ctx=c_void_p, stream=c_void_p)
Ordinal = _struct("DeviceOrdinal_Get_Args", ctx=c_void_p, device_ordinal=c_int)
Allocate = _struct(
    "DeviceMemory_Allocate_Args", ctx=c_void_p, size=c_size_t, alignment=c_size_t, data=c_void_p
)
Free = _struct("DeviceMemory_Free_Args", ctx=c_void_p, size=c_size_t, data=c_void_p)

Api = _struct(
    "Api",
    api_version=Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=ctypes.PYFUNCTYPE(c_void_p, POINTER(Error)),
    unused=c_void_p * 3,
    XLA_FFI_Stream_Get=c_void_p,
    unused_2=c_void_p * 4,
    XLA_FFI_DeviceMemory_Allocate=c_void_p,
    XLA_FFI_DeviceMemory_Free=c_void_p,
    unused_3=c_void_p * 6,
    XLA_FFI_DeviceOrdinal_Get=c_void_p,
)
Frame = _struct(
    "CallFrame",
    api=POINTER(Api),
    ctx=c_void_p,
    stage=c_int,
    args=Arguments,
    rets=Results,
    attrs=Attributes,
)


def buffers(frame: Any) -> tuple[list[Any], list[Any]]:
    """The call's argument buffers, and its result buffers."""
    arguments, results = frame.args.args[: frame.args.size], frame.rets.rets[: frame.rets.size]
    return [pointer[0] for pointer in arguments], [pointer[0] for pointer in results]


def attribute(frame: Any) -> bytes:
    """The call's one attribute, a string."""
    text = frame.attrs.attrs[0][0]
    return ctypes.string_at(text.ptr, text.len)


def error_arguments(message: str) -> Any:
    return Error(ctypes.sizeof(Error), None, message.encode(errors="replace"), INTERNAL)


def error(frame: Any, message: str) -> int:
    """A new error, for the handler to return."""
    return int(frame.api[0].XLA_FFI_Error_Create(error_arguments(message)))
