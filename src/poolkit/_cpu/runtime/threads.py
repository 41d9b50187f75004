"""How many threads a kernel gets."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from poolkit._problem.arguments import integer

MAX_THREADS = 256

_FORKED_WITHOUT_EXEC = 0x40  # among a Linux process's flags


class Settings(ctypes.Structure):
    """What the native thread pool knows. Each function's address is null where there is none.

    chosen: what `set_num_threads` was given, or 0.
    cores, default: the cores that the process may use, and the count when there is no choice.
    """

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("chosen", "cores", "default", "sought_openmp")),
        ("torch_get_num_threads", ctypes.c_void_p),
        ("omp_get_thread_num", ctypes.c_void_p),
        ("omp_get_max_threads", ctypes.c_void_p),
        ("GOMP_parallel", ctypes.c_void_p),
    )


SETTINGS = Settings(cores=1, default=1)


class _Local(threading.local):
    limit = MAX_THREADS


_local = _Local()


def set_num_threads(n: int | None) -> None:
    """Run CPU kernels on at most `n` threads. Results do not depend on the number.

    `None` restores the default: PyTorch's count where it is loaded, else `OMP_NUM_THREADS`, and
    never more than the cores that the process may use.

    >>> import poolkit
    >>> poolkit.set_num_threads(1)
    >>> poolkit.get_num_threads()
    1
    >>> poolkit.set_num_threads(None)
    """
    SETTINGS.chosen = 0 if n is None else min(integer(n, "n"), MAX_THREADS)
    _default()  # native callers read its answer


def get_num_threads() -> int:
    """The most threads that a CPU kernel would run on now.

    >>> import poolkit
    >>> poolkit.get_num_threads() >= 1
    True
    """
    return min(SETTINGS.chosen or _default(), _local.limit)


def _default() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if hasattr(sys.modules.get("torch"), "get_num_threads"):
        wanted = sys.modules["torch"].get_num_threads()
    else:
        setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
        wanted = int(setting) if setting.isdecimal() else 0
    SETTINGS.cores = cores = min(cores or 1, MAX_THREADS)
    SETTINGS.default = count = min(wanted or cores, cores)
    return count


@contextlib.contextmanager
def limit(count: int) -> Iterator[None]:
    """At most `count` threads for this thread's kernels, for callers that are parallel already."""
    before, _local.limit = _local.limit, count
    try:
        yield
    finally:
        _local.limit = before


def prepare() -> int:
    """`get_num_threads()`, after bringing what native callers know of it up to date."""
    torch = sys.modules.get("torch._C")
    if torch and not SETTINGS.sought_openmp:
        _find_openmp(torch.__file__)
    return get_num_threads()


def _find_openmp(extension: str | None) -> None:
    """Note the functions of PyTorch, and of the OpenMP that it is linked to, if there is one."""
    library = ctypes.CDLL(extension)
    names = ["torch_get_num_threads"]
    # OpenMP's workers do not survive a fork, and it would wait for them for ever.
    if not _is_forked():
        names += ["omp_get_thread_num", "omp_get_max_threads", "GOMP_parallel"]
    for name in names:
        setattr(SETTINGS, name, ctypes.cast(getattr(library, name, 0), ctypes.c_void_p))
    SETTINGS.sought_openmp = True


def _is_forked() -> bool:
    """Whether this process began as a copy of another, perhaps before poolkit was imported."""
    processes = sys.modules.get("multiprocessing")
    if processes and processes.parent_process():
        return True
    try:
        status = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False
    return bool(int(status.rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)


def _after_fork() -> None:
    SETTINGS.GOMP_parallel, SETTINGS.sought_openmp = None, True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
