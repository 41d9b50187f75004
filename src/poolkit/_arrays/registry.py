"""Which frameworks have adapters. `poolkit._frameworks` fills this in."""

import sys
from collections.abc import Callable
from typing import Any

from .base import Adapter

Loader = Callable[[], Adapter]

LOADERS: dict[tuple[str, str], Loader] = {}
"""For a module's name and that of its array class, the function that imports their adapter."""


def register(module: str, class_name: str) -> Callable[[Loader], Loader]:
    return lambda loader: LOADERS.setdefault((module, class_name), loader)


def loader_for(cls: type) -> Loader | None:
    """The loader for arrays of that class, if a framework that is imported defines them."""
    for (module, class_name), loader in LOADERS.items():
        if issubclass(cls, getattr(sys.modules.get(module), class_name, ())):
            return loader
    return None


NamedPooler = Callable[..., Any]

NAMED: dict[tuple[str, str], Callable[[], NamedPooler]] = {}
"""Likewise for arrays whose dimensions have names. Given numbered axes, they are plain arrays."""


def named_pooler(x: Any, axes: Any) -> NamedPooler:
    """The function that pools `x` along axes that are names."""
    for (module, class_name), loader in NAMED.items():
        if isinstance(x, getattr(sys.modules.get(module), class_name, ())):
            return loader()
    raise TypeError(
        f"x is a {type(x).__module__}.{type(x).__name__}, but must be an xarray DataArray "
        f"since axes is {axes}"
    )
