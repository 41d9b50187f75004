"""One adapter for each framework's arrays. No framework is imported unless the caller has."""

import importlib
import sys
from typing import Any

from .base import Adapter, device_at

__all__ = ["Adapter", "adapter_for", "device_at"]

# The framework's module, its array class, and the module of ours that has its `ADAPTER`.
_FRAMEWORKS = (
    ("torch", "Tensor", "poolkit.torch._adapter"),
    ("cupy", "ndarray", "poolkit._arrays.cupy"),
    ("jax", "Array", "poolkit._jax"),
    ("dask.array", "Array", "poolkit._dask"),
)

_by_type: dict[type, Adapter] = {}


def adapter_for(array: Any) -> Adapter:
    """NumPy's adapter takes whatever no other does."""
    adapter = _by_type.get(type(array))
    if adapter is None:
        home = "poolkit._arrays.numpy"
        for framework, class_name, module in _FRAMEWORKS:
            if isinstance(array, getattr(sys.modules.get(framework), class_name, ())):
                home = module
        adapter = _by_type[type(array)] = importlib.import_module(home).ADAPTER
    return adapter
