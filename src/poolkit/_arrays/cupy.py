"""CuPy arrays."""

from collections.abc import Callable, Hashable
from typing import Any

import cupy

from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import Layout

from .base import Adapter, Array, is_number
from .numpy import permuted


class CupyAdapter(Adapter):
    kind = "CuPy array"

    def operand(self, value: Any, x: Array) -> Any:
        if not is_number(value):
            return value
        with x.device:
            return cupy.full((), value, "float64")

    def signature(self, array: Array) -> Hashable:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def layout(self, array: Array, name: str) -> Layout:
        return Layout(array.shape, array.strides, as_dtype(array.dtype, f"{name}'s dtype"))

    def gpu(self, array: Array) -> int | None:
        return int(array.data.device_id)

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def allocator(self, layout: Layout, gpu: int | None) -> Callable[[], Array]:
        empty = permuted(cupy.empty, layout)

        def allocate() -> Array:
            if cupy.cuda.runtime.getDevice() == gpu:
                return empty()
            with cupy.cuda.Device(gpu):
                return empty()

        return allocate

    def stream(self, gpu: int) -> int:
        return int(cupy.cuda.get_current_stream(gpu).ptr)


ADAPTER = CupyAdapter()
