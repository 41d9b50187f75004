"""The lifetime that handles and descriptors share, and the integers that stand for them."""

import itertools
import weakref
from typing import Any, Generic, NoReturn, Self, TypeVar

from ._arguments import is_integer
from ._enums import Status
from ._errors import CudnnError, bad_param

State = TypeVar("State")
Kind = TypeVar("Kind", bound="Resource[Any]")

FIRST_VALUE = 1 << 16
"""Values start above every enum's numbers: old calls take a mode where new ones take a value."""

# A value is never used twice, so a stale one cannot reach a newer object.
_values = itertools.count(FIRST_VALUE)
_alive: "weakref.WeakValueDictionary[int, Resource[Any]]" = weakref.WeakValueDictionary()


class Resource(Generic[State]):
    """A handle or descriptor. It may be set often, and ends by `destroy`, `with` or collection."""

    _unusable = Status.BAD_PARAM

    def __init__(self) -> None:
        self._state: State | None = None
        self._value = next(_values)
        _alive[self._value] = self

    @property
    def value(self) -> int:
        """The integer that stands for this object in `poolkit.cudnn.api`; 0 once destroyed."""
        return self._value

    @property
    def is_initialized(self) -> bool:
        """Whether this object has been set, and not destroyed."""
        return self._state is not None

    def destroy(self) -> None:
        """End this object's life. Doing so again is harmless, and any other use is an error."""
        _alive.pop(self._value, None)
        self._state, self._value = None, 0

    def __enter__(self) -> Self:
        self._check_alive()
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be copied or pickled: make a new one")

    def __repr__(self) -> str:
        stage = "unset" if self._value else "destroyed"
        return f"<{type(self).__name__}: {self._state or stage}>"

    def _check_alive(self) -> None:
        if not self._value:
            raise CudnnError(self._unusable, f"the {type(self).__name__} has been destroyed")

    def _get(self) -> State:
        state = self._state
        if state is None:
            self._check_alive()
            raise CudnnError(self._unusable, f"the {type(self).__name__} has not been set")
        return state

    def _set(self, state: State) -> None:
        self._check_alive()
        self._state = state


def is_gone(value: Any) -> bool:
    """Whether `value` is null, or could have stood for an object that no longer lives."""
    return is_integer(value) and (value == 0 or value >= FIRST_VALUE) and value not in _alive


def look_up(value: Any, name: str, kind: type[Kind]) -> Kind:
    """The live object that `value` stands for, or is."""
    found = _alive.get(value) if type(value) is int or is_integer(value) else value
    if isinstance(found, kind):
        return found
    if is_gone(value):
        reason = f"{name} is {value}, but no {kind.__name__} has that value: was it destroyed?"
        raise CudnnError(kind._unusable, reason)
    raise bad_param(
        f"{name} is {value if found is None else found!r}, but must be a {kind.__name__}"
    )
