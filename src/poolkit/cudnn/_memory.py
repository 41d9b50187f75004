"""The memory behind a tensor argument: an array, a buffer or a bare address."""

import math
from collections.abc import Hashable
from typing import Any

import numpy

from poolkit._arrays import Adapter, adapter_for
from poolkit._problem.layout import Layout, same_places

from . import _arguments as arguments
from ._errors import CudnnError, bad_param
from ._resource import Resource

_KINDS = ("NumPy array", "CuPy array", "PyTorch tensor")


class _Addresses(Adapter):
    """An adapter that lets a call treat an integer address as it does an array."""

    kind = "address"

    def signature(self, array: int) -> Hashable:
        return None

    def address(self, array: int) -> int:
        return array


ADDRESSES = _Addresses()


def _no_tensor(value: Any, name: str) -> CudnnError:
    return bad_param(f"{name} is {value!r}, but must be an array, or descriptor.bind(memory)")


def adapter_of(memory: Any, name: str) -> Adapter:
    if type(memory) is int:
        return ADDRESSES
    if memory is None or isinstance(memory, Resource):
        raise _no_tensor(memory, name)
    adapter = adapter_for(memory)
    if adapter.kind not in _KINDS:
        raise bad_param(f"{name} is a {adapter.kind}, but must be a {' or '.join(_KINDS)}")
    return adapter


@arguments.with_status
def array_layout(array: Any, name: str) -> Layout:
    adapter = adapter_of(array, name)
    if adapter is ADDRESSES:
        raise _no_tensor(array, name)
    layout = adapter.layout(adapter.adopt(array, name), name)
    if 0 in layout.shape:
        raise bad_param(f"{name} has shape {layout.shape}, but each dimension must be at least 1")
    return layout


def as_memory(memory: Any) -> Any:
    """An integer address, or an array that shares the caller's memory."""
    # CuPy's MemoryPointer has `ptr`.
    address = arguments.address(getattr(memory, "ptr", memory), "memory")
    if address is not None:
        return address
    if isinstance(memory, numpy.ndarray) and memory.dtype.kind == "u":
        # Raw memory, whose bytes must not be swapped as those of big-endian values are.
        return memory.view(memory.dtype.newbyteorder("="))
    if isinstance(memory, numpy.ndarray) or adapter_of(memory, "memory").kind != "NumPy array":
        return memory
    try:
        raw = numpy.frombuffer(memory, numpy.uint8)
    except (TypeError, ValueError, BufferError):
        raise bad_param(
            f"memory is a {type(memory).__name__}, but must be an address, a ctypes pointer, "
            "an array or a contiguous buffer"
        ) from None
    # Fields' names stand between colons.
    if "O" in "".join(memoryview(memory).format.split(":")[::2]):
        raise bad_param("memory is a buffer of Python objects, but must hold numbers or bytes")
    return raw


def check_holds(array: Layout, described: Layout, name: str) -> None:
    """Refuse an array that its descriptor would misread or run past."""
    if same_places(array, described):
        return
    if array.dtype is not described.dtype and array.dtype.kind != "uint":
        raise bad_param(
            f"{name} is bound to an array of {array.dtype}, but its descriptor says "
            f"{described.dtype}; only unsigned integers are taken as raw memory"
        )
    size, needed = math.prod(array.shape) * array.dtype.size, described.extent[1]
    if array.extent != (0, size) or array.overlaps_itself:
        raise bad_param(
            f"{name} is bound to a view of shape {array.shape} and byte strides {array.strides}, "
            "but that must be one block of memory, or be what the descriptor describes"
        )
    if size < needed:
        raise bad_param(f"{name} is bound to {size} bytes, but its descriptor needs {needed}")
