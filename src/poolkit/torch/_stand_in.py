"""What makes a subclass of PyTorch's pooling module show itself, and step aside when it must."""

import sys
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional as F  # noqa: F401 (TorchScript looks for it here: see below)

from ._internals import is_jit_tracing

Class = TypeVar("Class", bound=type)


def _is_for_pytorch(input: Any) -> bool:
    """Whether this is a call that only PyTorch's own function can serve."""
    if not isinstance(input, Tensor):
        return isinstance(input, Proxy)
    if type(input) is not Tensor:
        distributed = sys.modules.get("torch.distributed.tensor")
        if distributed is not None and isinstance(input, distributed.DTensor):
            return True
    if input.is_quantized:
        return True
    is_recorded = torch.compiler.is_exporting() or (
        not torch.compiler.is_dynamo_compiling() and is_jit_tracing()
    )
    return is_recorded and torch.onnx.is_in_onnx_export()


def stands_in(cls: Class) -> Class:
    """Let a module run its base's `forward` for ONNX, TorchScript, FX, quantisation and DTensor."""
    ours, theirs = vars(cls)["forward"], cls.__bases__[0].forward  # type: ignore[attr-defined]

    def forward(self: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_for_pytorch(input):
            return theirs(self, input, *args, **kwargs)
        return ours(self, input, *args, **kwargs)

    # TorchScript compiles the source of what a function wraps, among the wrapper's globals.
    forward.__wrapped__ = theirs  # type: ignore[attr-defined]
    cls.forward = forward  # type: ignore[attr-defined]
    cls._get_name = _name_in_repr  # type: ignore[attr-defined]
    return cls


def _name_in_repr(module: torch.nn.Module) -> str:
    cls = type(module)
    return f"poolkit.{cls.__name__}" if cls.__module__ == "poolkit.torch.nn" else cls.__name__
