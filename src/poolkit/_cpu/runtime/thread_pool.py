"""The native code that starts a CPU kernel, and shares its units of work among threads.

Each thread has a share of the units, the same in every call, so that it finds them in its own
cache. It claims them a chunk at a time and then steals from the others' shares, so a worker that
wakes late only takes less. Workers never touch the interpreter.

After each of its operators PyTorch's OpenMP workers spin for milliseconds, which would leave a
second pool no cores. So where PyTorch is loaded kernels run on its workers, and else on our own.
"""

import ctypes
import functools
import os

from poolkit._cpu.kernel import LINE
from poolkit._ir.values import MASK, Value, ceil_div, compare, equal, minimum, select
from poolkit._native.function import (
    Function,
    Record,
    Words,
    address_of,
    compiled,
    immortal,
    word_fields,
)
from poolkit._native.launches import Launch

from . import threads

# About 0.2 ms on Zen 3: back-to-back calls find workers awake, and other pools lose little.
_SPINS = 8192
_CHUNKS_A_THREAD = 16

_IDLE, _OFFERED, _WORKING, _ASLEEP = range(4)


class _Work(ctypes.Structure):
    """Units `first` to `end`, in a `share` for each of so many `threads`.

    `claimed` points to a counter for each share, a cache line apart. Every thread works in the
    caller's `float_mode`, so that flushing subnormals does not depend on who took a unit.
    """

    _fields_ = word_fields("kernel words first end share chunk threads claimed float_mode")


class _Worker(ctypes.Structure):
    """One thread of the pool. It sleeps by acquiring its `lock`, until that is released."""

    _fields_ = (*word_fields("state work thread lock"), ("own_cache_lines", ctypes.c_char * 96))


class _Pool(ctypes.Structure):
    """The workers, which start as they are needed and last as long as the process."""

    _fields_ = (*word_fields("busy started"), ("workers", _Worker * threads.MAX_THREADS))


_pool = immortal(_Pool())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.__init__(busy=0, started=0))


def _drain(f: Function, work: Record, thread: Value) -> None:
    """Do this thread's share, and then what is left of the others'."""

    def take_share(step: Value) -> None:
        owner = (thread + step) % work.threads
        start, claimed = work.first + owner * work.share, Words(work.claimed + owner * LINE)
        stop, chunk = minimum(start + work.share, work.end), work.chunk

        def claim() -> Value:
            at = start + claimed.pointer().atomic("add", chunk)
            with f.when(at < stop):
                f.invoke(work.kernel, work.words, at, minimum(at + chunk, stop), thread)
            return at + chunk < stop

        f.repeat(claim)

    with f.in_float_mode(work.float_mode):
        f.loop(0, work.threads, take_share)


def _openmp_worker(f: Function, address: Value) -> None:
    work = Record(address, _Work)
    thread = f.status(Record(f.imported("settings"), threads.Settings).omp_get_thread_num)
    with f.when(thread < work.threads):
        _drain(f, work, thread)


def _own_worker(f: Function, address: Value) -> None:
    worker, spins = Record(address, _Worker), f.words(1)
    state = worker.pointer("state")

    def waiting() -> Value:
        f.relax()
        spins[0] += 1
        return compare("ne", state.load_atomic(), _OFFERED) & (spins[0] < _SPINS)

    def serve() -> Value:
        spins[0] = 0
        f.repeat(waiting)
        with f.when(state.exchange_if(_IDLE, _ASLEEP)):
            f.invoke("PyThread_acquire_lock", worker.lock, 1)
        with f.when(state.exchange_if(_OFFERED, _WORKING)):
            _drain(f, Record(worker.work, _Work), worker.thread)
            state.atomic("xchg", f.index(_IDLE))
        return f.constant(MASK, 1)

    f.repeat(serve)


def _on_own_workers(f: Function, pool: Record, work: Record) -> None:
    """Offer the work, do it, then withdraw the offers not taken and wait for those that were."""

    def worker_at(number: Value) -> Record:
        return Record(pool.pointer("workers").step(number, ctypes.sizeof(_Worker)).address, _Worker)

    def start_worker(number: Value) -> None:
        with f.when(equal(pool.started, number)):  # unless the system refused the last
            worker = worker_at(number)
            worker.state, worker.thread = _IDLE, number + 1
            worker.lock = f.invoke("PyThread_allocate_lock")
            f.invoke("PyThread_acquire_lock", worker.lock, 1)
            thread = f.status("PyThread_start_new_thread", f.imported("own"), worker.address)
            pool.started = select(equal(thread, -1), number, number + 1)

    def offer(number: Value) -> None:
        worker = worker_at(number)
        worker.work = work.address
        with f.when(equal(worker.pointer("state").atomic("xchg", f.index(_OFFERED)), _ASLEEP)):
            f.invoke("PyThread_release_lock", worker.lock)

    def wait_for(number: Value) -> None:
        state = worker_at(number).pointer("state")
        state.exchange_if(_OFFERED, _IDLE)

        def working() -> Value:
            f.relax()
            return equal(state.load_atomic(), _WORKING)

        f.repeat(working)

    f.loop(pool.started, work.threads - 1, start_worker)
    workers = minimum(work.threads - 1, pool.started)
    f.loop(0, workers, offer)
    _drain(f, work, f.index(0))
    f.loop(0, workers, wait_for)


def _thread_count(f: Function, settings: Record, asked: Value) -> Value:
    """What `get_num_threads` gave the caller, or for a native caller what it would give."""
    count = f.words(1)
    count[0] = select(asked > 0, asked, settings.chosen)
    with f.when(equal(count[0], 0)):
        with f.when(compare("ne", settings.torch_get_num_threads, 0)):
            f.invoke(settings.torch_get_num_threads, count.address)
        count[0] = select(count[0] > 0, minimum(count[0], settings.cores), settings.default)
    return count[0]


def _start(f: Function, address: Value, words: Value, asked: Value) -> None:
    launch, pool = Record(address, Launch), Record(f.imported("pool"), _Pool)
    settings = Record(f.imported("settings"), threads.Settings)
    with f.when(launch.threads > 1):
        count = minimum(launch.threads, _thread_count(f, settings, asked))
        work, claimed = f.record(_Work), f.words(count * (LINE // 8))
        f.loop(0, count, lambda owner: claimed.__setitem__(owner * (LINE // 8), 0))
        work.kernel, work.words, work.claimed = launch.code, words, claimed.address
        work.first, work.end, work.threads = launch.first, launch.end, count
        work.float_mode = f.float_mode()
        work.share = ceil_div(launch.end - launch.first, count)
        work.chunk = ceil_div(work.share, _CHUNKS_A_THREAD)
        with f.when((count > 1) & compare("ne", settings.GOMP_parallel, 0)):  # noqa: SIM117
            # Always PyTorch's whole team: for one of another size, libgomp ends and starts threads.
            with f.when(count <= f.status(settings.omp_get_max_threads)):
                f.invoke(settings.GOMP_parallel, f.imported("openmp"), work.address, 0, 0)
                f.leave(f.index(0))
        with f.when(count > 1), f.when(pool.pointer("busy").exchange_if(0, 1)):
            _on_own_workers(f, pool, work)
            pool.pointer("busy").atomic("xchg", f.index(0))
            f.leave(f.index(0))
    f.invoke(launch.code, words, launch.first, launch.end, 0)


@functools.cache
def start() -> int:
    """The address of a CPU launch's `start`."""
    # CPython's threads and locks are the same on every system, and need no GIL.
    names = "allocate_lock", "acquire_lock", "release_lock", "start_new_thread"
    imports = {f"PyThread_{n}": address_of(ctypes.pythonapi[f"PyThread_{n}"]) for n in names}
    imports["settings"] = ctypes.addressof(immortal(threads.SETTINGS))
    imports["pool"] = ctypes.addressof(_pool)
    workers = {
        "own": compiled("worker", _own_worker, imports),
        "openmp": compiled("openmp_worker", _openmp_worker, imports),
    }
    return compiled("cpu_start", _start, imports | workers)
