"""A plan as native code sees it: a table of launches, and the one entry that runs any table."""

import ctypes
import functools
from collections.abc import Callable

from poolkit._ir.values import Value, compare

from .function import Function, Record, Words, compiled, word_fields

NEVER = (1 << 63) - 1

ALPHA, BETA, SCRATCH, WORKSPACE, ARRAYS = range(5)
"""The words of a call's frame. The entry works out `WORKSPACE`, whatever the caller puts there."""


class Launch(ctypes.Structure):
    """One kernel, ready to start.

    start: its device's native `int start(launch, words, queue)`, which gives 0 or an error's code.
    code, context: its address on a CPU; its function and the driver's context on a GPU.
    arguments, argument_count: its own words, which the call's frame follows.
    first, end: the units of work on a CPU; 0 and the number of blocks on a GPU.
    threads: the most that it can use on a CPU; those of a block on a GPU.
    burst: the units that one thread does between two chances for Ctrl-C, or 0 if it is short.
    """

    _fields_ = (
        ("arguments", ctypes.c_char_p),
        *word_fields("argument_count start code context first end threads shared_bytes burst"),
    )

    @staticmethod
    def of(arguments: bytes, **fields: int) -> "Launch":
        return Launch(arguments, len(arguments) // 8, **fields)


class Table(ctypes.Structure):
    """The launches of one plan.

    launches, count: their array. Another of the same length may replace it while threads run.
    frame_words: the length of a call's frame.
    scratch, workspace: the bytes that a call must bring, and where the kernels' own part starts.
    calls, hot_calls: how often it has run, and the count at which Python wants to see it again.
    """

    _fields_ = word_fields("launches count frame_words scratch workspace calls hot_calls")


def _start(f: Function, launch_address: Value, table: Value, frame: Value, queue: Value) -> Value:
    launch, plan = Record(launch_address, Launch), Record(table, Table)
    count = launch.argument_count
    words = f.words(count + plan.frame_words)
    words.copy_from(Words(launch.arguments), count)
    (words + count).copy_from(Words(frame), plan.frame_words)
    words[count + WORKSPACE] = words[count + SCRATCH] + plan.workspace
    return f.status(launch.start, launch_address, words.address, queue)


def _run(f: Function, table: Value, frame: Value, queue: Value) -> None:
    plan = Record(table, Table)
    plan.calls += 1  # only a hint, so threads may lose each other's counts
    launches = plan.pointer("launches").load_atomic()

    def start(number: Value) -> None:
        status = f.status("start", launches + number * ctypes.sizeof(Launch), table, frame, queue)
        with f.when(compare("ne", status, 0)):
            f.leave(status)

    f.loop(0, plan.count, start)


@functools.cache
def entry() -> int:
    """The address of `int run(table, frame, queue)`, which gives 0 or the device's error code.

    `queue` is a stream on a GPU. On a CPU it is the most threads, or 0 for the process's setting.
    """
    return compiled("run", _run, {"start": compiled("start", _start, {})})


@functools.cache
def entry_from_python() -> Callable[[int, bytes, int], int]:
    """`entry` as a Python function, which lets go of the GIL."""
    pointer = ctypes.c_void_p
    return ctypes.CFUNCTYPE(ctypes.c_int, pointer, ctypes.c_char_p, pointer)(entry())


def _install(f: Function, table: Value, launches: Value) -> None:
    Record(table, Table).pointer("launches").atomic("xchg", launches)


@functools.cache
def _installer() -> Callable[[int, int], None]:
    return ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 2)(compiled("install", _install, {}))


def install(table: Table, launches: "ctypes.Array[Launch]") -> None:
    """Point a table at its launches, so that a thread which sees the pointer sees them whole."""
    _installer()(ctypes.addressof(table), ctypes.addressof(launches))
