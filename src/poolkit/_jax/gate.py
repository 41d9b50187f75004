"""Keeps XLA's threads out of poolkit once the interpreter exits.

XLA runs programs in the background, and a thread that asks for the GIL while the interpreter exits
is killed or hangs. So the handler counts itself in, and the exit closes the gate and waits for it.
"""

import atexit
import contextlib
import ctypes
import os
import time
from collections.abc import Iterator

from poolkit._ir.pointer import Pointer
from poolkit._native.function import Function, compiled, immortal

_inside = immortal(ctypes.c_int64())

IMPORTS = {"inside": ctypes.addressof(_inside)}

# Added to the count of threads inside, this closes the gate: they find the count negative.
_CLOSED = -(1 << 62)


@contextlib.contextmanager
def if_open(f: Function) -> Iterator[None]:
    """Code that runs only if the gate is open, and that the exit waits for. It must not `leave`."""
    count = Pointer.at(f.imported("inside"), align=8)
    with f.when(count.atomic("add", f.index(1)) >= 0):
        yield
    count.atomic("add", f.index(-1))


class _Closer:
    """Closes the gate when `atexit` lets go of it, which is after every exit function has run."""

    def __init__(self, add: int) -> None:
        self._add = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(add)

    def __del__(self) -> None:
        self._add(ctypes.addressof(_inside), _CLOSED)
        while _inside.value != _CLOSED:
            time.sleep(0.001)


atexit.register(id, _Closer(compiled("add", lambda _, at, n: Pointer.at(at).atomic("add", n), {})))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_inside, "value", 0))
