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
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from poolkit._cpu.targets import runnable
from poolkit._ir.pointer import Pointer
from poolkit._native import function, loader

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
        ("callback", _Callback),
        ("refusal", ctypes.POINTER(abi.Error)),
        ("inside", ctypes.c_int64),
    )


# Added to the count of threads inside, this closes the gate: they find the count negative.
_CLOSED = -(1 << 62)


def source(symbol: str, triple: str) -> str:
    """LLVM IR, of the handler, which imports the address of the gate's `_State`."""
    enter, leave = _MODES["x86_64" if triple.startswith("x86") else "aarch64"]

    return f"""
    @imports = external hidden constant ptr

    define ptr @{symbol}(ptr %frame) nounwind {{
        %kept = alloca i32
        %default = alloca i32
        %outcome = alloca ptr
        %state = load ptr, ptr @imports
        %inside = getelementptr i8, ptr %state, i64 {_State.inside.offset}
        %refusal.at = getelementptr i8, ptr %state, i64 {_State.refusal.offset}
        store ptr %state, ptr %outcome
        %before = atomicrmw add ptr %inside, i64 1 seq_cst
        %open = icmp sge i64 %before, 0
        br i1 %open, label %python, label %after
    python:
        {enter}
        %callback = load ptr, ptr %state
        call void %callback(ptr %frame, ptr %outcome)
        {leave}
        br label %after
    after:
        atomicrmw add ptr %inside, i64 -1 seq_cst
        %error = load ptr, ptr %outcome
        %reported = icmp ne ptr %error, %state
        br i1 %reported, label %done, label %refuse
    done:
        ret ptr %error
    refuse:
        %api.at = getelementptr i8, ptr %frame, i64 {abi.Frame.api.offset}
        %api = load ptr, ptr %api.at
        %create.at = getelementptr i8, ptr %api, i64 {abi.Api.create_error.offset}
        %create = load ptr, ptr %create.at
        %refusal = load ptr, ptr %refusal.at
        %refused = call ptr %create(ptr %refusal)
        ret ptr %refused
    }}
    """


class _Closer:
    """Closes the gate when `atexit` lets go of it, which is after every exit function has run."""

    def __init__(self, state: _State) -> None:
        self._state = state
        add = function.compiled("add", lambda _, at, n: Pointer.at(at).atomic("add", n), {})
        self._count_in = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(add)

    def __del__(self) -> None:
        # An import that failed and was tried again leaves several closers for the one gate.
        if self._state.inside >= 0:
            self._count_in(ctypes.addressof(self._state) + _State.inside.offset, _CLOSED)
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
    state = _State()
    text = functools.partial(source, triple=target.triple)
    entry = loader.load("xla", None, target, text, [ctypes.addressof(state)])
    state.callback = _Callback(callback)
    refusal = abi.Error(ctypes.sizeof(abi.Error), None, _REFUSAL.encode(), abi.INTERNAL)
    state.refusal = ctypes.pointer(refusal)
    # Never collected, with all that it points to: XLA may outlive the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))
    atexit.register(id, _Closer(state))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: setattr(state, "inside", 0))
    return entry
