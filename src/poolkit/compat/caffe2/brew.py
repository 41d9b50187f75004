"""Helpers whose keywords are the model's `arg_scope`, then `arg_scope` blocks, then their own.

A model's scope has `use_cudnn=True`, so that is the default here.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from .core import BlobReference
from .helpers import pooling

__all__ = ["arg_scope", "average_pool", "max_pool", "max_pool_with_index"]

_Helper = Callable[..., BlobReference]

_scopes: ContextVar[Mapping[str, dict[str, Any]]] = ContextVar(
    "scopes", default=MappingProxyType({})
)


def _scoped(helper: _Helper) -> _Helper:
    @functools.wraps(helper)
    def scoped(model: Any, *args: Any, **kwargs: Any) -> BlobReference:
        defaults = pooling.checked(model).arg_scope | _scopes.get().get(helper.__name__, {})
        return helper(model, *args, **defaults | kwargs)

    return scoped


max_pool = _scoped(pooling.max_pool)
average_pool = _scoped(pooling.average_pool)
max_pool_with_index = _scoped(pooling.max_pool_with_index)


@contextlib.contextmanager
def arg_scope(single_helper_or_list: _Helper | Sequence[_Helper], **kwargs: Any) -> Iterator[None]:
    """Within the block, give those helpers these keywords. Blocks nest.

    >>> from poolkit.compat.caffe2.model_helper import ModelHelper
    >>> model = ModelHelper()
    >>> with arg_scope([max_pool, average_pool], kernel=2):
    ...     y = max_pool(model, "x", "y")
    >>> model.net.Proto().op[0].arg["kernel"]
    2
    """
    given, scopes = single_helper_or_list, dict(_scopes.get())
    for helper in given if isinstance(given, list | tuple) else [given]:
        name = getattr(helper, "__name__", "")
        if name not in __all__:
            raise TypeError(f"arg_scope is given {helper!r}, but takes helpers of brew")
        scopes[name] = scopes.get(name, {}) | kwargs
    token = _scopes.set(scopes)
    try:
        yield
    finally:
        _scopes.reset(token)
