"""How many threads a kernel gets."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from poolkit._problem.arguments import integer

MAX_THREADS = 256


class _Local(threading.local):
    limit = MAX_THREADS


_local = _Local()
_chosen: int | None = None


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
    global _chosen
    _chosen = None if n is None else min(integer(n, "n"), MAX_THREADS)


def get_num_threads() -> int:
    """The most threads that a CPU kernel would run on now.

    >>> import poolkit
    >>> poolkit.get_num_threads() >= 1
    True
    """
    if _chosen:
        return min(_chosen, _local.limit)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if hasattr(sys.modules.get("torch"), "get_num_threads"):
        wanted = sys.modules["torch"].get_num_threads()
    else:
        setting = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
        wanted = int(setting) if setting.isdecimal() else 0
    return min(wanted or MAX_THREADS, cores or 1, _local.limit)


@contextlib.contextmanager
def limit(count: int) -> Iterator[None]:
    """At most `count` threads for this thread's kernels, for callers that are parallel already."""
    before, _local.limit = _local.limit, count
    try:
        yield
    finally:
        _local.limit = before


def _after_fork() -> None:
    global forked
    forked = True


_processes = sys.modules.get("multiprocessing")
forked = bool(_processes and _processes.parent_process())
"""Whether this process may have lost threads that its parent had."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
