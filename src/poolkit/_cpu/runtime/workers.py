"""The threads that run kernels.

After each of its operators PyTorch's OpenMP workers spin for milliseconds, which would leave a
second pool no cores. So where PyTorch is loaded kernels run on its workers, and else on our own.
"""

import ctypes
import functools
import os
import sys
import threading
from typing import Any

from . import thread_pool, threads
from .threads import MAX_THREADS, get_num_threads

_CHUNKS_A_THREAD = 16


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


class _Pool:
    """Native threads, started as needed. They and their seats last as long as the process."""

    def __init__(self) -> None:
        self.busy = threading.Lock()
        self._seats = (ctypes.c_int64 * MAX_THREADS)()
        self._started = 0

    def hire(self, work: thread_pool.Work, helpers: int) -> None:
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        while self._started < helpers:
            address = _python_function("PyMem_RawCalloc", pointer, size, size)(
                1, ctypes.sizeof(thread_pool.Seat)
            )
            seat = thread_pool.Seat.from_address(address)
            seat.thread = self._started + 1
            seat.lock = _python_function("PyThread_allocate_lock", pointer)()
            seat.acquire = _address(ctypes.pythonapi.PyThread_acquire_lock)
            seat.release = _address(ctypes.pythonapi.PyThread_release_lock)
            _python_function("PyThread_acquire_lock", None, pointer, ctypes.c_int)(seat.lock, 1)
            start = _python_function("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
            if start(thread_pool.entry("help"), address) == -1:
                break
            self._seats[self._started] = address
            self._started += 1
        work.seats, work.helpers = ctypes.addressof(self._seats), min(helpers, self._started)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


@functools.cache
def _lead() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(thread_pool.entry("lead"))


@functools.cache
def _openmp(extension: str) -> tuple[Any, int | None] | None:
    """How to start and to number the workers of the runtime that PyTorch is linked to, if any."""
    library = ctypes.CDLL(extension)
    if not hasattr(library, "GOMP_parallel"):
        return None
    library.GOMP_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return library.GOMP_parallel, _address(library.omp_get_thread_num)


def run(kernel: int, frame: bytes, first: int, end: int, most: int) -> None:
    """Units `first` to `end` of a kernel, on at most `most` threads."""
    count, pool, torch = min(most, get_num_threads()), _pool, sys.modules.get("torch._C")
    share = -(-(end - first) // count)
    work = thread_pool.Work(kernel, frame, first, end, share, -(-share // _CHUNKS_A_THREAD), count)
    # OpenMP's workers do not survive a fork, and it would wait for them for ever.
    if openmp := count > 1 and torch and not threads.forked and _openmp(torch.__file__):
        parallel, work.whoami = openmp
        parallel(thread_pool.entry("join"), ctypes.byref(work), count, 0)
    elif count == 1 or pool.busy.locked():
        _lead()(ctypes.byref(work))
    else:
        with pool.busy:
            pool.hire(work, count - 1)
            _lead()(ctypes.byref(work))
