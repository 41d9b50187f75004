"""What a plan asks of a device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil

Launch = Callable[[bytes, int], None]
"""Starts a kernel, given a frame's words and a stream."""


class Kernel(Protocol):
    """A stencil with every choice made: a frozen dataclass, as `parameters` describes."""

    @property
    def stencil(self) -> Stencil: ...

    @property
    def workspace(self) -> int:
        """The bytes of scratch that it needs within."""

    @property
    def kept_states(self) -> int:
        """The bytes of that which grow with the problem, and not with the number of threads."""

    def finalised(self) -> "Kernel":
        """With the choices that all of a device's schedules leave to it."""


class Schedule(NamedTuple):
    """`fit` gives a kernel for a stencil on a device's `hardware`, or says why it declines."""

    fit: Callable[[Stencil, Any], Kernel | str]

    @property
    def name(self) -> str:
        return self.fit.__name__


def first_fit(
    schedules: Iterable[Schedule], stencil: Stencil, hardware: object
) -> tuple[str, Any, dict[str, str]]:
    """The first that accepts, its kernel, and why those before it declined."""
    declined: dict[str, str] = {}
    for schedule in schedules:
        kernel = schedule.fit(stencil, hardware)
        if not isinstance(kernel, str):
            return schedule.name, kernel, declined
        declined[schedule.name] = kernel
    raise AssertionError(declined)


class Device(Protocol):
    """A hashable value. The last of its schedules takes every stencil."""

    @property
    def name(self) -> str: ...

    @property
    def target(self) -> Target: ...

    @property
    def hardware(self) -> object:
        """What its schedules know of it."""

    @property
    def schedules(self) -> Sequence[Schedule]: ...

    @property
    def align(self) -> int:
        """The largest alignment that its kernels can profit from."""

    def goes_by_axis(self, stencil: Stencil) -> bool:
        """Whether one pass an axis beats a single pass."""

    def parts(self, stencil: Stencil) -> int:
        """Into how many parts to cut each window, so that the whole device has work."""

    def load(self, template: Any) -> Any:
        """Machine code for an abstracted kernel, compiled if need be. It is never freed."""

    def launcher(self, code: Any, kernel: Any, arguments: bytes) -> Launch: ...
