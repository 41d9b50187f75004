"""PyTorch tensors."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import Layout

from .base import Adapter, Array


def _refuse_unusable(tensor: Array, name: str) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor, but must be a dense one")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} is on {tensor.device}, but must be on the CPU or a CUDA GPU")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, but this call cannot record one")


class TorchAdapter(Adapter):
    kind = "PyTorch tensor"

    def adopt(self, array: Any, name: str) -> Array:
        _refuse_unusable(array, name)
        return array.resolve_neg() if array.is_neg() else array

    def check_output(self, array: Any, name: str) -> None:
        _refuse_unusable(array, name)
        if array.is_neg():
            raise ValueError(f"{name} is a negated view, but must hold its own values")

    def written(self, array: Array) -> None:
        torch.autograd.graph.increment_version(array)

    def signature(self, array: Array) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.get_device()

    def layout(self, array: Array, name: str) -> Layout:
        dtype = as_dtype(array.dtype, f"{name}'s dtype")
        return Layout(tuple(array.shape), tuple(n * dtype.size for n in array.stride()), dtype)

    def gpu(self, array: Array) -> int | None:
        return array.get_device() if array.is_cuda else None

    def address(self, array: Array) -> int:
        address: int = array.data_ptr()
        if not address and array.numel():
            raise ValueError(f"a tensor of shape {tuple(array.shape)} has no memory behind it")
        return address

    def allocator(self, layout: Layout, gpu: int | None) -> Callable[[], Array]:
        return functools.partial(
            torch.empty_strided,
            layout.shape,
            tuple(stride // layout.dtype.size for stride in layout.strides),
            dtype=getattr(torch, layout.dtype.name),
            device=torch.device("cpu") if gpu is None else torch.device("cuda", gpu),
        )

    def stream(self, gpu: int) -> int:
        return torch._C._cuda_getCurrentRawStream(gpu)


ADAPTER = TorchAdapter()
