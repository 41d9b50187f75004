"""One adapter for each framework's arrays. No framework is imported unless the caller has."""

import importlib
import sys
from typing import Any

from poolkit._problem.lock import GENERATING

from .base import Adapter, device_at

__all__ = ["Adapter", "adapter_for", "device_at", "is_traced"]

_TORCH = "poolkit.torch._adapter"

# The framework's module, its array class, and the module of ours that has its `ADAPTER`.
_FRAMEWORKS = (
    ("torch", "Tensor", _TORCH),
    ("cupy", "ndarray", "poolkit._arrays.cupy"),
    ("jax", "Array", "poolkit._jax"),
    ("jax.core", "Tracer", "poolkit._jax"),
    ("dask.array", "Array", "poolkit._dask"),
)

_by_type: dict[type, Adapter] = {}
_for_tracing: Adapter


def is_traced() -> bool:
    """Whether `torch.compile` is reading this code, which must then keep away from caches."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def framework_adapter(cls: type) -> str | None:
    """The module of ours that adapts arrays of that class, if a framework defines them."""
    for framework, class_name, module in _FRAMEWORKS:
        if issubclass(cls, getattr(sys.modules.get(framework), class_name, ())):
            return module
    return None


def adapter_for(array: Any) -> Adapter:
    """NumPy's adapter takes whatever no other does."""
    if is_traced() and isinstance(array, sys.modules["torch"].Tensor):
        _load_for_tracing()
        return _for_tracing
    adapter = _by_type.get(type(array))
    if adapter is None:
        # Proxies and mocks pass `isinstance`, so only the real type says what memory there is.
        home = framework_adapter(type(array)) or "poolkit._arrays.numpy"
        with GENERATING:
            adapter = _by_type[type(array)] = importlib.import_module(home).ADAPTER
    return adapter


def _load_for_tracing() -> None:
    global _for_tracing
    _for_tracing = importlib.import_module(_TORCH).ADAPTER


# What `torch.compiler.assume_constant_result` sets: the tracer runs this rather than reading it.
_load_for_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]
