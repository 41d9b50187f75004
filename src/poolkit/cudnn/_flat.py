"""The C calling convention behind `api`: who owns an integer, and what lies at an address."""

import ctypes
import itertools
import sys
from typing import Any

import numpy

from poolkit._problem.dtypes import FLOAT64

from . import _arguments as arguments
from ._activation import ActivationDescriptor
from ._errors import bad_param
from ._handle import BorrowedHandle, Handle
from ._pooling import PoolingDescriptor
from ._resource import Resource, is_gone, look_up
from ._tensors import BoundTensor, TensorDescriptor

Described = tuple[Any, Any]
"""A tensor descriptor's value, and the data."""

_owned: dict[int, Resource[Any]] = {}


def own(resource: Resource[Any]) -> int:
    """Keep the resource alive until `release`, since an integer cannot."""
    _owned[resource.value] = resource
    return resource.value


def release(value: Any, name: str, kind: type[Resource[Any]]) -> None:
    if not is_gone(value):
        resource = look_up(value, name, kind)
        value = resource.value
        resource.destroy()
    _owned.pop(value, None)


def _pointer(value: Any, name: str, hint: str) -> int | None:
    address = arguments.address(value, name)
    if address is not None and address < arguments.NULL_PAGE:
        raise bad_param(f"{name} is {value!r}, but must be an address that is not null, or {hint}")
    return address


def _check_pointee(pointer: Any, name: str, reason: str, *allowed: Any) -> None:
    """Refuse a typed pointer whose numbers would be misread."""
    found = arguments.pointee(pointer)
    if found is not None and found not in allowed:
        wanted = numpy.dtype(allowed[0])
        raise bad_param(f"{name} points to {found}, but must point to {wanted}, {reason}")


def _first(value: Any, count: int) -> Any:
    return list(itertools.islice(value, count)) if arguments.is_sequence(value) else value


def int_arrays(nb_dims: Any, least: int, most: int, **arrays: Any) -> list[tuple[int, ...]]:
    """The first `nb_dims` entries of each array, which is a sequence or the address of C ints."""
    count = arguments.integer(nb_dims, "nbDims", 0)
    arguments.check_count(count, "nbDims", least, most)
    found = []
    for name, value in arrays.items():
        address = _pointer(value, name, "a sequence")
        if address is not None:
            _check_pointee(value, name, "which is C's int", ctypes.c_int, ctypes.c_uint)
            value = (ctypes.c_int * count).from_address(address)
        elif not hasattr(value, "__len__") or getattr(value, "ndim", 1) != 1 or len(value) < count:
            raise bad_param(f"{name} is {value!r}, but must hold nbDims = {count} integers")
        found.append(arguments.integers(_first(value, count), name, -(1 << 31)))
    return found


def _tensor(described: Described, name: str) -> BoundTensor:
    descriptor, data = described
    return look_up(descriptor, f"{name}Desc", TensorDescriptor).bind(data)


def _optional_tensor(described: Described, name: str) -> BoundTensor | None:
    is_null = all(arguments.address(part, name) == 0 for part in described)
    return None if is_null else _tensor(described, name)


def _scalar(value: Any, name: str, output: BoundTensor) -> Any:
    """Read alpha or beta. An address holds a double for DOUBLE tensors, and else a float."""
    if isinstance(value, ctypes.c_float | ctypes.c_double):
        return value.value
    if isinstance(value, ctypes.Array) or getattr(value, "shape", None) == (1,):
        return value[0] if len(value) else value
    address = None if type(value) is float else _pointer(value, name, "a float such as 1.0")
    if address is None:
        return value
    dtype = output.descriptor._get().dtype
    kind = ctypes.c_double if dtype is FLOAT64 else ctypes.c_float
    _check_pointee(value, name, f"since the tensors hold {dtype}", kind)
    return kind.from_address(address).value


def requested(count: Any, *arrays: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [array[: arguments.integer(count, "nbDimsRequested", 0)] for array in arrays]


def stream_for_addresses(handle: Handle) -> int:
    """The stream that was set on the handle, or else CuPy's current one, or else the default."""
    if handle.stream is not None:
        return handle.stream
    cupy, gpu = sys.modules.get("cupy"), handle._get().gpu
    if cupy is None or gpu is None:
        return 0
    return int(cupy.cuda.get_current_stream(gpu).ptr)


def _handle_for(value: Any, *tensors: BoundTensor | None) -> Handle:
    """The handle for one call. On addresses alone it follows CuPy, as CuPy's bindings did."""
    handle = look_up(value, "handle", Handle)
    if all(tensor is None or isinstance(tensor.memory, int) for tensor in tensors):
        return BorrowedHandle(handle._get(), stream_for_addresses(handle))
    return handle


def forward(
    operation: PoolingDescriptor | ActivationDescriptor,
    handle: Any,
    alpha: Any,
    beta: Any,
    x: Described,
    y: Described,
) -> None:
    source, output = _tensor(x, "x"), _tensor(y, "y")
    scalars = _scalar(alpha, "alpha", output), _scalar(beta, "beta", output)
    operation.forward(_handle_for(handle, source, output), source, output, *scalars)


def backward(
    operation: PoolingDescriptor | ActivationDescriptor,
    handle: Any,
    alpha: Any,
    beta: Any,
    y: Described,
    dy: Described,
    x: Described,
    dx: Described,
) -> None:
    inputs = _optional_tensor(y, "y"), _tensor(dy, "dy"), _optional_tensor(x, "x")
    output = _tensor(dx, "dx")
    scalars = _scalar(alpha, "alpha", output), _scalar(beta, "beta", output)
    operation.backward(_handle_for(handle, *inputs, output), *inputs, output, *scalars)
