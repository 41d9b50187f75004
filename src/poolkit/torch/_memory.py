"""PyTorch tensors as memory. `_adapter` adds autograd and tracing to this adapter."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
    _empty_strided_cpu,
    _empty_strided_cuda,
)
from torch.autograd import forward_ad

from poolkit._arrays.base import Adapter, Array
from poolkit._cpu.runtime import pages
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import Layout


def signature(tensor: Array) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


def refuse_unusable(tensor: Array, name: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor, but must be a dense one")
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA GPU")


def _refuse_unreadable(tensor: Array, name: str) -> None:
    refuse_unusable(tensor, name)
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, but this call needs its memory")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but this call cannot record one")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise ValueError(f"{name} has a tangent, but this call cannot carry one forward")


def _on_large_pages(tensor: Array, size: int) -> Array:
    pages.prefer_large(tensor.data_ptr(), size)
    return tensor


class TorchAdapter(Adapter):
    kind = "PyTorch tensor"

    def adopt(self, array: Any, name: str) -> Array:
        _refuse_unreadable(array, name)
        return array.resolve_neg() if array.is_neg() else array

    def check_output(self, array: Any, name: str) -> None:
        _refuse_unreadable(array, name)
        if array.is_neg():
            raise ValueError(f"{name} is a negated view, but must hold its own values")

    def written(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)

    signature = staticmethod(signature)  # type: ignore[assignment]

    def layout(self, array: Array, name: str) -> Layout:
        dtype = as_dtype(array.dtype, f"{name}'s dtype")
        return Layout(tuple(array.shape), tuple(n * dtype.size for n in array.stride()), dtype)

    def gpu(self, array: Array) -> int | None:
        return array.get_device() if array.is_cuda else None

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def locator(self, layout: Layout, name: str) -> Callable[[Array], int]:
        """Sharded training frees and shrinks storage under its tensors."""
        size, needed = layout.dtype.size, layout.extent[1]

        def locate(tensor: Array) -> int:
            address: int = tensor.data_ptr()
            start = tensor.storage_offset() * size
            # A fake or functional tensor's storage has a size, but lies at null.
            held = tensor.untyped_storage().nbytes() if address != start else 0
            if needed and start + needed > held:
                raise ValueError(
                    f"{name} has a storage of {held} bytes, but its shape {layout.shape} needs "
                    f"{start + needed}: was that freed or resized, or is the tensor being traced?"
                )
            return address

        return locate

    def allocator(self, layout: Layout, gpu: int | None) -> Callable[[], Array]:
        """Inductor's allocators, which skip the dispatcher, know only the current device."""
        shape, dtype = tuple(layout.shape), getattr(torch, layout.dtype.name)
        strides = tuple([stride // layout.dtype.size for stride in layout.strides])
        if gpu is None:
            empty = functools.partial(_empty_strided_cpu, shape, strides, dtype)
            size = layout.extent[1]
            return empty if size < pages.LARGE else lambda: _on_large_pages(empty(), size)

        def allocate() -> Array:
            if torch._C._cuda_getDevice() == gpu:
                return _empty_strided_cuda(shape, strides, dtype)
            with torch.cuda.device(gpu):
                return _empty_strided_cuda(shape, strides, dtype)

        return allocate

    def stream(self, gpu: int) -> int:
        return torch._C._cuda_getCurrentRawStream(gpu)
