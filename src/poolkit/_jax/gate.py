"""The native door through which XLA's threads enter Python.

It does three things that Python cannot do for itself:
- XLA runs programs in the background, and a thread that asks for the GIL while the interpreter
  exits is killed or hangs. The gate closes first, and later calls get an error.
- ctypes swallows an exception that escapes a callback, such as an untimely KeyboardInterrupt.
  The gate takes a callback that did not report for one that failed.
- XLA flushes denormals to zero, a mode that kernels, and any threads they start, would inherit.
"""

import atexit
import ctypes
import os
import time
from collections.abc import Callable
from typing import Any

from poolkit._cpu.runtime import loader
from poolkit._cpu.targets import runnable

from . import abi

_Callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(abi.Frame), ctypes.POINTER(ctypes.c_void_p))

_REFUSAL = "poolkit did not run, since Python was interrupted or is exiting"

# How to keep the floating-point mode and take the default one, and how to go back.
_MODES = {
    "x86_64": (
        """call void @llvm.x86.sse.stmxcsr(ptr %kept)
        store i32 8064, ptr %default
        call void @llvm.x86.sse.ldmxcsr(ptr %default)""",
        "call void @llvm.x86.sse.ldmxcsr(ptr %kept)",
    ),
    "aarch64": (
        """%mode = call i64 @llvm.aarch64.get.fpcr()
        call void @llvm.aarch64.set.fpcr(i64 0)""",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}


class _State(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("callback", _Callback),
        ("refusal", ctypes.POINTER(abi.Error)),
        ("count_in", ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)),
        ("inside", ctypes.c_int64),
    )


# Added to the count of threads inside, this closes the gate: they find the count negative.
_CLOSED = -(1 << 62)


def source(symbol: str, triple: str) -> str:
    """LLVM IR, in which `symbol()` gives the address of the gate's `_State`."""
    enter, leave = _MODES["x86_64" if triple.startswith("x86") else "aarch64"]

    def field(member: Any) -> str:
        return f"ptr getelementptr (i8, ptr @state, i64 {member.offset})"

    return f"""
    @state = internal global [5 x ptr] [ptr @handler, ptr null, ptr null, ptr @count_in, ptr null]

    define ptr @{symbol}() {{
        ret ptr @state
    }}

    define internal i64 @count_in(i64 %more) {{
        %before = atomicrmw add {field(_State.inside)}, i64 %more seq_cst
        ret i64 %before
    }}

    define internal ptr @handler(ptr %frame) {{
        %kept = alloca i32
        %default = alloca i32
        %outcome = alloca ptr
        store ptr @state, ptr %outcome
        %before = call i64 @count_in(i64 1)
        %open = icmp sge i64 %before, 0
        br i1 %open, label %python, label %after
    python:
        {enter}
        %callback = load ptr, {field(_State.callback)}
        call void %callback(ptr %frame, ptr %outcome)
        {leave}
        br label %after
    after:
        call i64 @count_in(i64 -1)
        %error = load ptr, ptr %outcome
        %reported = icmp ne ptr %error, @state
        br i1 %reported, label %done, label %refuse
    done:
        ret ptr %error
    refuse:
        %api.at = getelementptr i8, ptr %frame, i64 {abi.Frame.api.offset}
        %api = load ptr, ptr %api.at
        %create.at = getelementptr i8, ptr %api, i64 {abi.Api.create_error.offset}
        %create = load ptr, ptr %create.at
        %refusal = load ptr, {field(_State.refusal)}
        %refused = call ptr %create(ptr %refusal)
        ret ptr %refused
    }}
    """


class _Closer:
    """Closes the gate when `atexit` lets go of it, which is after every exit function has run."""

    def __init__(self, state: _State) -> None:
        self._state = state

    def __del__(self) -> None:
        # An import that failed and was tried again leaves several closers for the one gate.
        if self._state.inside >= 0:
            self._state.count_in(_CLOSED)
        while self._state.inside != _CLOSED:
            time.sleep(0.001)


def open_to(handle: Callable[[Any], None]) -> int:
    """The address of an FFI handler that calls `handle(frame)`. There is one gate a process."""

    def callback(frame: Any, outcome: Any) -> None:
        try:
            if not abi.answer_query(frame[0]):
                handle(frame[0])
        except BaseException as error:
            outcome[0] = abi.error(frame[0], f"poolkit: {type(error).__name__}: {error}")
        else:
            outcome[0] = None

    target = runnable()[-1]
    entry = loader.load(source("", target.triple), target, lambda name: source(name, target.triple))
    state = _State.from_address(ctypes.CFUNCTYPE(ctypes.c_size_t)(entry)())
    state.callback = _Callback(callback)
    refusal = abi.Error(ctypes.sizeof(abi.Error), None, _REFUSAL.encode(), abi.INTERNAL)
    state.refusal = ctypes.pointer(refusal)
    # Never collected, with all that it points to: XLA may outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))
    atexit.register(id, _Closer(state))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: setattr(state, "inside", 0))
    return int(state.handler)
