"""The native code that shares a kernel's units among threads.

Each thread has a share of the units, the same in every call, so that it finds them in its own
cache. It claims them a chunk at a time and then turns to the others' shares, so a helper that wakes
late only takes less. Helpers never touch the interpreter.
"""

import ctypes
import functools
from typing import Any

from poolkit._cpu.kernel import LINE
from poolkit._cpu.targets import runnable
from poolkit._ir.builder import VOID, Builder
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import I32, I64, MASK, Value, compare, equal, minimum

from . import loader
from .threads import MAX_THREADS

# About 0.2 ms on Zen 3: back-to-back calls find helpers awake, and other pools lose little.
_SPINS = 8192

_IDLE, _OFFERED, _WORKING, _ASLEEP = range(4)


class Work(ctypes.Structure):
    """Units `first` to `end`, in a `share` for each of so many `threads`.

    `seats` points to the addresses of `helpers` seats. Under OpenMP there are none, and `whoami` is
    its function that numbers the threads.
    """

    _fields_ = (
        ("kernel", ctypes.c_int64),
        ("frame", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("first", "end", "share", "chunk", "threads")),
        *((name, ctypes.c_int64) for name in ("whoami", "seats", "helpers")),
        ("claimed", ctypes.c_char * (LINE * MAX_THREADS)),
    )


class Seat(ctypes.Structure):
    """One helper. It sleeps by `acquire(lock)`, and is woken by `release(lock)`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("state", "work", "thread")),
        *((name, ctypes.c_int64) for name in ("lock", "acquire", "release")),
        ("own_cache_lines", ctypes.c_char * 80),
    )


def _word(record: Pointer, field: Any) -> Value:
    return (record + field.offset).load(I64)


def _call(function: Value, *arguments: Value) -> None:
    listed = ", ".join(f"{{{n}.type}} {{{n}.name}}" for n in range(1, len(arguments) + 1))
    function.builder.effect(
        VOID, f"call void {{0.name}}({listed})", Pointer.at(function).base, *arguments
    )


def _state(seat: Pointer) -> Value:
    template = "load atomic i64, {0.type} {0.name} acquire, align 8"
    return seat.base.builder.effect(I64, template, seat.value)


def _move(seat: Pointer, old: int, new: int) -> Value:
    """Change the seat's state if it is `old`, and say whether it was."""
    builder = seat.base.builder
    template = f"cmpxchg {{0.type}} {{0.name}}, i64 {old}, i64 {new} seq_cst seq_cst"
    pair = builder.effect(I64, template, seat.value)
    return builder.effect(MASK, "extractvalue {{i64, i1}} {0.name}, 1", pair)


def _relax(builder: Builder) -> None:
    x86 = builder.target.triple.startswith("x86")
    name, type, argument = ("x86.sse2.pause", "", "") if x86 else ("aarch64.hint", "i32", "i32 1")
    builder.declare(f"declare void @llvm.{name}({type})")
    builder.effect(VOID, f"call void @llvm.{name}({argument})")


def _drain(work: Pointer, thread: Value) -> None:
    builder = work.base.builder
    fields = Work.kernel, Work.frame, Work.first, Work.end, Work.share, Work.chunk, Work.threads
    kernel, frame, first, end, share, chunk, threads = (_word(work, field) for field in fields)

    def take_share(turn: Value) -> None:
        owner = (thread + turn) % threads
        start, claimed = first + owner * share, (work + Work.claimed.offset).step(owner, LINE)
        stop = minimum(start + share, end)

        def claim() -> Value:
            at = start + claimed.atomic("add", chunk)
            with builder.when(at < stop):
                _call(kernel, frame, at, minimum(at + chunk, stop), thread)
            return at + chunk < stop

        builder.repeat(claim)

    builder.loop(0, threads, take_share)


def _join(work: Pointer) -> None:
    """As one of OpenMP's threads."""
    whoami = Pointer.at(_word(work, Work.whoami)).base
    _drain(work, whoami.builder.effect(I32, "call i32 {0.name}()", whoami).to(I64))


def _lead(work: Pointer) -> None:
    """Offer the work, do it, then withdraw the offers not taken and wait for those that were."""
    builder = work.base.builder
    seats, helpers = Pointer.at(_word(work, Work.seats)), _word(work, Work.helpers)

    def offer(number: Value) -> None:
        seat = Pointer.at(seats.step(number, 8).load(I64))
        (seat + Seat.work.offset).store(work.address)
        with builder.when(equal(seat.atomic("xchg", builder.index(_OFFERED)), _ASLEEP)):
            _call(_word(seat, Seat.release), _word(seat, Seat.lock))

    def settle(number: Value) -> None:
        seat = Pointer.at(seats.step(number, 8).load(I64))
        _move(seat, _OFFERED, _IDLE)

        def working() -> Value:
            _relax(builder)
            return equal(_state(seat), _WORKING)

        builder.repeat(working)

    builder.loop(0, helpers, offer)
    _drain(work, builder.index(0))
    builder.loop(0, helpers, settle)


def _help(seat: Pointer) -> None:
    builder = seat.base.builder
    spins = Pointer.on_stack(builder, 8)

    def waiting() -> Value:
        _relax(builder)
        spins.store(count := spins.load(I64) + 1)
        return compare("ne", _state(seat), _OFFERED) & (count < _SPINS)

    def serve() -> Value:
        spins.store(builder.index(0))
        builder.repeat(waiting)
        with builder.when(_move(seat, _IDLE, _ASLEEP)):
            _call(_word(seat, Seat.acquire), _word(seat, Seat.lock), builder.constant(I32, 1))
        with builder.when(_move(seat, _OFFERED, _WORKING)):
            _drain(Pointer.at(_word(seat, Seat.work)), _word(seat, Seat.thread))
            seat.atomic("xchg", builder.index(_IDLE))
        return builder.constant(MASK, 1)

    builder.repeat(serve)


@functools.cache
def entry(role: str) -> int:
    """The address of "lead" or "join", which take a `Work`, or of "help", which takes a `Seat`."""
    target = runnable()[-1]

    def source(symbol: str) -> str:
        builder = Builder(target)
        {"lead": _lead, "join": _join, "help": _help}[role](Pointer.named(builder, "%record"))
        return builder.module(f"void @{symbol}(ptr %record)")

    return loader.load(role, target, source)
