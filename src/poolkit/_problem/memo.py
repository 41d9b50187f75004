"""A cached property that takes no lock.

Python 3.11's has one for all instances of a class, which a forked child may inherit locked.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class cached_property(Generic[Result]):
    """Racing threads may each compute the value, but all then get the same one."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        value: Result = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
