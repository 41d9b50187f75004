"""Two ways to put poolkit under a model that was written for PyTorch's pooling."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from . import functional, nn

Model = TypeVar("Model", bound=torch.nn.Module)

_MODULES = {getattr(torch.nn, name): getattr(nn, name) for name in nn.__all__}


def convert(model: Model) -> Model:
    """Swap the model's pooling modules for poolkit's, in place, and return it.

    Each stays the same object, so hooks, references and the state dict are as they were.
    Subclasses and fractional pooling are left alone, and so are functional calls: see `override`.

    >>> import torch, poolkit
    >>> model = poolkit.torch.convert(torch.nn.Sequential(torch.nn.MaxPool2d(2)))
    >>> type(model[0])
    <class 'poolkit.torch.nn.MaxPool2d'>
    """
    return _swap(model, _MODULES)


def revert(model: Model) -> Model:
    """Undo `convert`: swap poolkit's pooling modules for PyTorch's, in place, and return the model.

    >>> import torch, poolkit
    >>> model = poolkit.torch.revert(torch.nn.Sequential(poolkit.torch.nn.MaxPool2d(2)))
    >>> type(model[0]) is torch.nn.MaxPool2d
    True
    """
    return _swap(model, {ours: theirs for theirs, ours in _MODULES.items()})


def _swap(model: Model, classes: dict[Any, Any]) -> Model:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    for module in model.modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]
    return model


def _with_indices(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """PyTorch's `*_with_indices` take `return_indices`, at that position, and ignore it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args[:position], **{**kwargs, "return_indices": True})

    return call


def _routes() -> dict[Any, Callable[..., Any]]:
    routes = {}
    for name in functional.__all__:
        ours = getattr(functional, name)
        for home in torch, torch.nn.functional:
            if hasattr(home, name):
                routes[getattr(home, name)] = ours
            if hasattr(home, f"{name}_with_indices"):
                position = 2 if name.startswith("adaptive") else 6
                routes[getattr(home, f"{name}_with_indices")] = _with_indices(ours, position)
    # Unlike its namesake in torch.nn.functional, this always gives indices.
    routes[torch.adaptive_max_pool1d] = _with_indices(functional.adaptive_max_pool1d, 2)
    return routes


_ROUTES = _routes()


class override(TorchFunctionMode):
    """Within a `with` block, this thread's calls of PyTorch's pooling functions run poolkit's.

    >>> import torch, poolkit
    >>> with poolkit.torch.override():
    ...     torch.nn.functional.max_pool1d(torch.tensor([[1, 4, 3, 2]]), 2)
    tensor([[4, 3]])
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _ROUTES.get(func, func)(*args, **(kwargs or {}))
