"""NumPy arrays, and anything that `numpy.asarray` takes."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

import numpy

from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import Layout

from .base import Adapter, Array, is_number
from .lookalikes import plain_input, plain_output
from .masked import is_masked_array, pool_masked, vjp_masked

_pointer_at = ctypes.c_size_t.from_address
_HEADER = object.__basicsize__


def permuted(empty: Callable[..., Array], layout: Layout) -> Callable[[], Array]:
    """An allocator from a NumPy-like `empty`."""
    order, dtype = layout.order, layout.dtype.numpy
    if list(order) == sorted(order):
        return functools.partial(empty, layout.shape, dtype)
    shape, back = [layout.shape[dim] for dim in order], numpy.argsort(order).tolist()
    return lambda: empty(shape, dtype).transpose(back)


class NumpyAdapter(Adapter):
    kind = "NumPy array"

    def takes_over(self, array: Array) -> bool:
        return type(array) is not numpy.ndarray and is_masked_array(array)

    def pool(self, pool: Any, x: Array, out: Array | None) -> Any:
        return pool_masked(pool, x, {}, out)

    def vjp(self, pool: Any, x: Array) -> tuple[Any, Callable[..., Array]]:
        return vjp_masked(pool, x, {})

    def fused(self, pool: Any, x: Array, operands: Mapping[str, Array], out: Array | None) -> Any:
        return pool_masked(pool, x, self._adopted(operands), out)

    def fused_vjp(
        self, pool: Any, x: Array, operands: Mapping[str, Array]
    ) -> tuple[Any, Callable[..., Any]]:
        return vjp_masked(pool, x, self._adopted(operands))

    def _adopted(self, operands: Mapping[str, Array]) -> dict[str, Array]:
        """Only x may have a mask."""
        return {name: self.adopt(array, name) for name, array in operands.items()}

    def unpool(self, job: Any, y: Array, indices: Array, check: bool | None) -> NoReturn:
        self._adopted({"y": y, "indices": indices})
        raise AssertionError("only masked arrays are taken over, and those are refused")

    def stand_in(self, array: Any) -> Array:
        return super().stand_in(array.data if is_masked_array(array) else array)

    def adopt(self, array: Any, name: str) -> Array:
        array = self.view(array, name)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))

    def view(self, array: Any, name: str) -> Array:
        return array if type(array) is numpy.ndarray else plain_input(array, name)

    def operand(self, value: Any, x: Array) -> Any:
        return float(value) if is_number(value) else value

    def check_output(self, array: Any, name: str) -> None:
        if type(array) is not numpy.ndarray:
            array = plain_output(array, name)
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only, but must be writeable")
        if not array.dtype.isnative:
            raise TypeError(f"{name} is {array.dtype.str}, but must be in native byte order")

    def extremes(self, integers: Array) -> list[int]:
        # As unsigned numbers the negative ones are the largest, so one pass mostly does.
        largest = int(integers.view(f"u{integers.itemsize}").max())
        return super().extremes(integers) if largest >> 8 * integers.itemsize - 1 else [largest]

    def signature(self, array: Array) -> Hashable:
        return array.shape, array.strides, array.dtype

    def layout(self, array: Array, name: str) -> Layout:
        return Layout(array.shape, array.strides, as_dtype(array.dtype, f"{name}'s dtype"))

    def address(self, array: Array) -> int:
        # The data pointer is the first field in NumPy's stable ABI; `.ctypes.data` takes 1 µs.
        return _pointer_at(id(array) + _HEADER).value

    def allocator(self, layout: Layout, gpu: int | None) -> Callable[[], Array]:
        return permuted(numpy.empty, layout)


ADAPTER = NumpyAdapter()
