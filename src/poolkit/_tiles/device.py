"""What a plan asks of a device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from poolkit._ir.target import Target
from poolkit._native.launches import Launch
from poolkit._stencil.stencil import Stencil


class Kernel(Protocol):
    """A stencil with every choice made: a frozen dataclass, as `parameters` describes."""

    @property
    def stencil(self) -> Stencil: ...

    @property
    def workspace(self) -> int:
        """The bytes of scratch that it needs within."""

    @property
    def kept_states(self) -> int:
        """The bytes of its workspace that grow with the problem, and not with the threads."""

    @property
    def takes_any_window(self) -> bool:
        """Whether its code can be written without knowing its `Length` and `Padding` fields."""

    @property
    def summary(self) -> str:
        """Its tile, lanes and grid, for `explain`."""

    def finalised(self) -> "Kernel":
        """This kernel with the choices that all of a device's schedules leave to it."""


class Schedule(NamedTuple):
    """`fit` gives a kernel for a stencil on a device's `hardware`, or says why it declines.

    `fit_chain` does the same for several passes in a row, as `Program.chain` records them.
    """

    fit: Callable[[Stencil, Any], Kernel | str]
    fit_chain: Callable[[Sequence[Stencil], Any], Kernel | str] | None = None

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
    def whole_window_schedules(self) -> Sequence[Schedule]:
        """The same for the rules that take each window at once."""

    @property
    def align(self) -> int:
        """The largest alignment that its kernels can profit from."""

    def goes_by_axis(self, stencil: Stencil) -> bool:
        """Whether one pass an axis beats a single pass."""

    def parts(self, stencil: Stencil) -> int:
        """Into how many parts to split each window, so that the whole device has work."""

    def launch(self, label: str, kernel: Any, template: Any, arguments: bytes) -> Launch:
        """A kernel's record in a plan's table. `template` and `arguments` are from `abstract`.

        Its code is compiled if need be, with `label` in its symbol, and is never freed.
        """

    def code(self, label: str, template: Any, language: str) -> str:
        """The text of an abstracted kernel, in "llvm" or "asm"."""

    def may_load(self, queue: int) -> bool:
        """Whether new code may be loaded in the middle of a call on this stream."""

    def error(self, status: int) -> Exception:
        """The exception for what a launch's `start` gave."""
