"""Machine code into this process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm

from poolkit._cpu.targets import runnable
from poolkit._ir import cache, compiler
from poolkit._ir.target import Target


@functools.cache
def _engine() -> Any:
    # LLVM's own memory manager may put a kernel's constants out of its reach, and then aborts.
    machine = compiler.new_machine(runnable()[0])
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    # Never collected: other threads may be inside its code while the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _link(symbol: str, code: bytes) -> int:
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


def load(what: object, target: Target, source: Callable[[str], str]) -> int:
    """The address of the function `source(symbol)`, whose text `repr(what)` determines."""
    return cache.load(
        (what, target), "cpu", lambda symbol: compiler.to_object(source(symbol), target), _link
    )
