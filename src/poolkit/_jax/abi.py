"""What poolkit uses of XLA's FFI, version 0.3: jaxlib's `include/xla/ffi/api/c_api.h`.

Later minor versions only append to these structures.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

_VERSION = 0, 3
_METADATA = 1
INTERNAL = 13
"""The code of an error."""


def _struct(name: str, /, **fields: Any) -> Any:
    """Each of XLA's structures starts with its own size and a chain of extensions."""
    members = {"struct_size": c_size_t, "extension": c_void_p, **fields}
    return type(name, (ctypes.Structure,), {"_fields_": list(members.items())})


def _function(arguments: Any) -> Any:
    """An XLA function's type. It gives an error or null, and keeps the GIL as it never blocks."""
    return ctypes.PYFUNCTYPE(c_void_p, POINTER(arguments))


class _Text(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


_Version = _struct("Version", major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", c_int))


class _Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


_Buffer = _struct("Buffer", dtype=c_int, data=c_size_t, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _struct("Buffers", count=c_int64, types=c_void_p, each=POINTER(POINTER(_Buffer)))
_Attributes = _struct(
    "Attributes", count=c_int64, types=c_void_p, names=c_void_p, each=POINTER(POINTER(_Text))
)
Error = _struct("Error", message=c_char_p, code=c_int)
_Stream = _struct("Stream", context=c_void_p, answer=c_size_t)
_Ordinal = _struct("Ordinal", context=c_void_p, answer=c_int)
Api = _struct(
    "Api",
    version=_Version,
    internal=c_void_p,
    create_error=_function(Error),
    unused=c_void_p * 3,
    get_stream=_function(_Stream),
    more_unused=c_void_p * 12,
    get_ordinal=_function(_Ordinal),
)
Frame = _struct(
    "Frame",
    api=POINTER(Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


def answer_query(frame: Any) -> bool:
    """If XLA calls only to learn the handler's version, tell it."""
    if not frame.extension or _Extension.from_address(frame.extension).type != _METADATA:
        return False
    metadata = _Extension.from_address(frame.extension).metadata[0]
    metadata.version = _Version(ctypes.sizeof(_Version), None, *_VERSION)
    # With no traits XLA leaves the call out of its CUDA graphs, so a plan may load a kernel.
    metadata.traits = 0
    return True


def buffers(frame: Any) -> list[Any]:
    """The call's argument buffers, and then its result buffers."""
    groups = frame.arguments, frame.results
    return [pointer[0] for group in groups for pointer in group.each[: group.count]]


def attribute(frame: Any) -> bytes:
    """The call's one attribute, a string."""
    text = frame.attributes.each[0][0]
    return ctypes.string_at(text.start, text.length)


def stream(frame: Any) -> int:
    return _ask(frame.api[0].get_stream, _Stream, frame)


def gpu(frame: Any) -> int:
    return _ask(frame.api[0].get_ordinal, _Ordinal, frame)


def _ask(function: Any, question: Any, frame: Any) -> int:
    asked = question(ctypes.sizeof(question), None, frame.context)
    if function(asked):
        raise RuntimeError(f"XLA gave no {question.__name__.lower()} for this call")
    return int(asked.answer)


def error(frame: Any, message: str) -> int:
    """A new error, for the handler to return."""
    text = message.encode(errors="replace")
    return int(frame.api[0].create_error(Error(ctypes.sizeof(Error), None, text, INTERNAL)))
