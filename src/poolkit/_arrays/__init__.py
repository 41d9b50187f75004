"""One adapter for each framework's arrays. No framework is imported unless the caller has."""

import sys
from typing import Any

from poolkit._problem.lock import GENERATING

from .base import Adapter
from .numpy import ADAPTER as NUMPY
from .registry import LOADERS, loader_for, register

__all__ = ["Adapter", "adapter_for", "is_traced", "register"]

_by_type: dict[type, Adapter] = {}
_for_tracing: Adapter


def is_traced() -> bool:
    """Whether `torch.compile` is reading this code, which must then keep away from caches."""
    torch = sys.modules.get("torch")
    try:
        return torch is not None and torch.compiler.is_dynamo_compiling()
    except AttributeError:  # too old a PyTorch, which its adapter will say
        return False


def adapter_for(array: Any) -> Adapter:
    """The adapter for an array. NumPy's takes whatever no other does."""
    if is_traced() and isinstance(array, sys.modules["torch"].Tensor):
        _load_for_tracing()
        return _for_tracing
    adapter = _by_type.get(type(array))
    if adapter is None:
        # Proxies and mocks pass `isinstance`, so only the real type says what memory there is.
        load = loader_for(type(array))
        with GENERATING:
            adapter = _by_type[type(array)] = load() if load else NUMPY
    return adapter


def _load_for_tracing() -> None:
    global _for_tracing
    _for_tracing = LOADERS["torch", "Tensor"]()


# What `torch.compiler.assume_constant_result` sets: the tracer runs this rather than reading it.
_load_for_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
