"""The native code that shares a kernel's units among threads.

Threads claim chunks of units from one counter, so the caller starts at once and a helper that
wakes late only takes less. Helpers never touch the interpreter.
"""

import ctypes
import functools
from typing import Any

from poolkit._codegen.builder import VOID, Builder
from poolkit._codegen.memory import Pointer
from poolkit._codegen.values import I32, I64, MASK, Value, compare, equal, minimum

from . import loader
from .targets import runnable

# About 0.2 ms on Zen 3: back-to-back calls find helpers awake, and other pools lose little.
_SPINS = 8192

_IDLE, _OFFERED, _WORKING, _ASLEEP = range(4)


class Work(ctypes.Structure):
    """`seats` points to the addresses of `helpers` seats; `joined` numbers the threads."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("kernel", "frame", "next", "end", "chunk", "joined", "seats", "helpers")
    )


class Seat(ctypes.Structure):
    """One helper. It sleeps by `acquire(lock)`, and is woken by `release(lock)`."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("state", "work", "lock", "acquire", "release")),
        ("own_cache_lines", ctypes.c_char * 88),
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


def _drain(work: Pointer) -> None:
    builder = work.base.builder
    kernel, frame, end, chunk = (
        _word(work, f) for f in (Work.kernel, Work.frame, Work.end, Work.chunk)
    )
    thread = (work + Work.joined.offset).atomic("add", builder.index(1))

    def claim() -> Value:
        first = (work + Work.next.offset).atomic("add", chunk)
        with builder.when(first < end):
            _call(kernel, frame, first, minimum(first + chunk, end), thread)
        return first + chunk < end

    builder.repeat(claim)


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
    _drain(work)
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
            _drain(Pointer.at(_word(seat, Seat.work)))
            seat.atomic("xchg", builder.index(_IDLE))
        return builder.constant(MASK, 1)

    builder.repeat(serve)


@functools.cache
def entry(role: str) -> int:
    """The address of "lead", which takes a `Work`, or of "help", which takes a `Seat`."""
    target = runnable()[-1]

    def source(symbol: str) -> str:
        builder = Builder(target)
        {"lead": _lead, "help": _help}[role](Pointer.named(builder, "%record"))
        return builder.module(f"void @{symbol}(ptr %record)")

    return loader.load(role, target, source)
