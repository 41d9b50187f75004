"""The structures that the C library and Python share. The builder writes their C declarations."""

import ctypes
import enum
import hashlib
from collections.abc import Iterator
from ctypes import c_char, c_double, c_int32, c_int64
from pathlib import Path
from typing import Any

from poolkit._gpu.builder import CHUNK
from poolkit._native.function import word_fields
from poolkit._native.launches import ALPHA, ARRAYS, BETA, SCRATCH
from poolkit._problem.axis import MAX_VOLUME
from poolkit.cudnn._arguments import DTYPES, NULL_PAGE
from poolkit.cudnn._enums import ActivationMode, DataType, NanPropagation, PoolingMode, Status
from poolkit.cudnn._pooling import MAX_AXES
from poolkit.cudnn._tensors import DIM_MAX

SOURCES = Path(__file__).parent / "c"

MAX_TENSORS, REASON_BYTES, CPU = 4, 1024, -1


class Front(enum.IntEnum):
    """A key's first word."""

    LIBRARY = 2000
    PRELOAD = 2001


class Place(enum.IntEnum):
    """What a call's checks need to know of an address."""

    APART = 0
    NULL = 1
    NULL_PAGE = 2
    NEAR_OUTPUT = 3


def _ints(names: str, length: int = 0) -> list[tuple[str, Any]]:
    return [(name, c_int32 * length if length else c_int32) for name in names.split()]


class Tensor(ctypes.Structure):
    """A tensor descriptor. `bytes` reach from its first element to the end of its last."""

    _fields_ = (
        *_ints("type rank"),
        *_ints("dims", DIM_MAX),
        ("strides", c_int64 * DIM_MAX),
        ("bytes", c_int64),
    )


class Pooling(ctypes.Structure):
    """A pooling descriptor."""

    _fields_ = (*_ints("mode nan axes unused"), *_ints("window padding stride", MAX_AXES))


class Activation(ctypes.Structure):
    """An activation descriptor."""

    _fields_ = (*_ints("mode nan"), ("coef", c_double), ("swish_beta", c_double))


class Operand(ctypes.Structure):
    """A tensor of a call, its `Place`, and if that is near the output its distance from it."""

    _fields_ = (("tensor", Tensor), *word_fields("place distance"))


class Key(ctypes.Structure):
    """All that a call's checks and plan depend on. It has no padding, and ends at its last operand.

    pooling, activation: the operation is a pooling if that has axes.
    count: 2 operands (x, y) for a forward pass, and 4 (y, dy, x, dx) for a backward pass.
    """

    _fields_ = (
        ("front", c_int64),
        *_ints("gpu align alpha_is_one beta_is_zero"),
        ("pooling", Pooling),
        ("activation", Activation),
        ("count", c_int64),
        ("operands", Operand * MAX_TENSORS),
    )


class Call(ctypes.Structure):
    """A call, and the status and reason with which the planner may refuse it."""

    _fields_ = (
        ("key", Key),
        ("addresses", c_int64 * MAX_TENSORS),
        ("alpha", c_double),
        ("beta", c_double),
        *word_fields("key_words stream status"),
        ("reason", c_char * REASON_BYTES),
    )


class Details(ctypes.Structure):
    """How to run a key's plan. A null `table` says that the preload declines the call.

    pool: the GPU's stream-ordered memory pool, for the scratch.
    operands: which of the call's tensors are the plan's `count` arrays.
    """

    _fields_ = (*word_fields("table scratch_bytes pool count"), ("operands", c_int64 * MAX_TENSORS))


class Natives(ctypes.Structure):
    """The addresses of the generated functions that a warm call needs."""

    _fields_ = word_fields("pin details unpin run")


_C_TYPES: dict[Any, str] = {c_char: "char", c_int32: "int", c_int64: "int64_t", c_double: "double"}


def _structure(record: type[ctypes.Structure]) -> Iterator[str]:
    yield "typedef struct {"
    for name, kind, *_ in record._fields_:
        element: Any = kind
        if issubclass(element, ctypes.Array):
            name, element = f"{name}[{element._length_}]", element._type_
        yield f"    {_C_TYPES.get(element, element.__name__)} {name};"
    yield f"}} {record.__name__};"


def _lines() -> Iterator[str]:
    numbers = {
        "MAX_TENSORS": MAX_TENSORS,
        "MAX_AXES": MAX_AXES,
        "MAX_BYTES": MAX_VOLUME,
        "REASON_BYTES": REASON_BYTES,
        "CPU": CPU,
        "GPU_ALIGN": CHUNK,
        "NULL_PAGE": NULL_PAGE,
        "FRAME_ALPHA": ALPHA,
        "FRAME_BETA": BETA,
        "FRAME_SCRATCH": SCRATCH,
        "FRAME_ARRAYS": ARRAYS,
        "POOLING_MODES": len(PoolingMode),
        "ACTIVATION_MODES": len(ActivationMode),
        "NAN_OPTIONS": len(NanPropagation),
        "DATA_TYPES": len(DataType),
        **{f"FRONT_{member.name}": int(member) for member in Front},
        **{f"PLACE_{member.name}": int(member) for member in Place},
    }
    yield from (f"#define {name} ({number})" for name, number in numbers.items())
    sizes = [DTYPES[code].size if code in DTYPES else 0 for code in DataType]
    yield f"#define ELEMENT_BYTES {{{', '.join(map(str, sizes))}}}"
    yield f"#define EACH_STATUS(X) {' '.join(f'X(CUDNN_STATUS_{each.name})' for each in Status)}"
    for record in Tensor, Pooling, Activation, Operand, Key, Call, Details, Natives:
        yield from _structure(record)


def declarations() -> str:
    """The text of `records.h`."""
    return "\n".join(_lines()) + "\n"


def fingerprint() -> str:
    """Changes whenever a library that was built before may not suit this poolkit."""
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    return hashlib.sha256(b"".join([declarations().encode(), *sources])).hexdigest()
