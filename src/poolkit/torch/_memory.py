"""PyTorch tensors as memory. `_adapter` adds autograd and tracing to this adapter."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy
import torch
from torch.autograd import forward_ad

from poolkit._arrays.base import Adapter, Array
from poolkit._arrays.numpy import ADAPTER as NUMPY
from poolkit._cpu.runtime import pages
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import Layout

from ._internals import current_gpu, current_stream, empty_cpu, empty_cuda, may_have_tangent


def signature(tensor: Array) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()


def extremes(tensor: Array) -> list[int]:
    adapter = TorchAdapter()
    adapter.locator(adapter.layout(tensor, "indices"), "indices")(tensor)
    if tensor.is_cpu:  # NumPy is several times as quick, above all with channels last
        return NUMPY.extremes(numpy.from_dlpack(tensor))
    return [int(each) for each in tensor.aminmax()]


def why_not_dense(tensor: Array) -> str | None:
    """Say what kind of tensor it is, unless it is an ordinary strided one."""
    if tensor.is_nested:
        return "a nested tensor"
    if tensor.layout == torch.strided:
        return None
    return "an MKL-DNN tensor" if tensor.is_mkldnn else "a sparse tensor"


def refuse_rocm(tensor: Array, name: str, error: type[Exception] = ValueError) -> None:
    """Refuse a tensor on an AMD GPU, whose device PyTorch also calls "cuda"."""
    if tensor.is_cuda and torch.version.hip is not None:
        raise error(f"{name} is on a ROCm GPU, but must be on the CPU or an NVIDIA GPU")


def refuse_unusable(tensor: Array, name: str) -> None:
    kind = why_not_dense(tensor)
    if kind is not None:
        raise TypeError(f"{name} is {kind}, but must be a dense, strided one")
    refuse_rocm(tensor, name)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA GPU")


def _refuse_unreadable(tensor: Array, name: str) -> None:
    refuse_unusable(tensor, name)
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, but this call needs its memory")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but this call cannot record one")
    if may_have_tangent(tensor) and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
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

    extremes = staticmethod(extremes)  # type: ignore[assignment]
    signature = staticmethod(signature)  # type: ignore[assignment]

    def layout(self, array: Array, name: str) -> Layout:
        dtype = as_dtype(array.dtype, f"{name}'s dtype")
        return Layout(tuple(array.shape), tuple(n * dtype.size for n in array.stride()), dtype)

    def gpu(self, array: Array) -> int | None:
        refuse_rocm(array, "a tensor")
        return array.get_device() if array.is_cuda else None

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def locator(self, layout: Layout, name: str) -> Callable[[Array], int]:
        """The locator checks the storage, which sharded training frees and shrinks."""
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
        shape, dtype = tuple(layout.shape), getattr(torch, layout.dtype.name)
        strides = tuple([stride // layout.dtype.size for stride in layout.strides])
        if gpu is None:
            empty = functools.partial(empty_cpu, shape, strides, dtype)
            size = layout.extent[1]
            if size < pages.LARGE:
                return empty
            return lambda: _on_large_pages(empty(), size)

        def allocate() -> Array:
            # `empty_cuda` knows only the current device.
            if current_gpu() == gpu:
                return empty_cuda(shape, strides, dtype)
            with torch.cuda.device(gpu):
                return empty_cuda(shape, strides, dtype)

        return allocate

    def stream(self, gpu: int) -> int:
        return current_stream(gpu)
