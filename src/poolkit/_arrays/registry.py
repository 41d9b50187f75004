"""Which frameworks have adapters. `poolkit._frameworks` fills this in."""

import sys
from collections.abc import Callable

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
