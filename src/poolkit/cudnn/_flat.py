"""The C calling convention behind `api`: who owns an integer, and what lies at an address."""

import ctypes
import itertools
from typing import Any

from poolkit._problem.dtypes import FLOAT64

from . import _arguments as arguments
from ._activation import ActivationDescriptor
from ._errors import bad_param
from ._handle import Handle
from ._pooling import PoolingDescriptor
from ._resource import Resource, is_gone, look_up
from ._tensors import BoundTensor, TensorDescriptor

Described = tuple[Any, Any]
"""A tensor descriptor's value, and the data."""

_owned: dict[int, Resource[Any]] = {}


def own(resource: Resource[Any]) -> int:
    """Keep it alive until `release`, since an integer cannot."""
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


def _first(value: Any, count: int) -> Any:
    return list(itertools.islice(value, count)) if arguments.is_sequence(value) else value


def int_arrays(nb_dims: Any, least: int, most: int, **arrays: Any) -> list[tuple[int, ...]]:
    """The first `nb_dims` entries of each: C ints at an address, or a sequence's."""
    count = arguments.integer(nb_dims, "nbDims", 0)
    arguments.check_count(count, "nbDims", least, most)
    found = []
    for name, value in arrays.items():
        address = _pointer(value, name, "a sequence")
        if address is not None:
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
    """At an address lies a double for DOUBLE tensors, and a float for all others."""
    if isinstance(value, ctypes.c_float | ctypes.c_double):
        return value.value
    if isinstance(value, ctypes.Array) or getattr(value, "shape", None) == (1,):
        return value[0] if len(value) else value
    address = None if type(value) is float else _pointer(value, name, "a float such as 1.0")
    if address is None:
        return value
    kind = ctypes.c_double if output.descriptor._get().dtype is FLOAT64 else ctypes.c_float
    return kind.from_address(address).value


def requested(count: Any, *arrays: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [array[: arguments.integer(count, "nbDimsRequested", 0)] for array in arrays]


def forward(
    operation: PoolingDescriptor | ActivationDescriptor,
    handle: Any,
    alpha: Any,
    beta: Any,
    x: Described,
    y: Described,
) -> None:
    output = _tensor(y, "y")
    scalars = _scalar(alpha, "alpha", output), _scalar(beta, "beta", output)
    operation.forward(look_up(handle, "handle", Handle), _tensor(x, "x"), output, *scalars)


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
    operation.backward(look_up(handle, "handle", Handle), *inputs, output, *scalars)
