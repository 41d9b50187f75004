"""Compiles a kernel to PTX, the text that the driver assembles."""

import re

from poolkit._ir import compiler
from poolkit._ir.target import Target

from .builder import PtxBuilder
from .kernel import GpuKernel

_STORE = re.compile(r"(st\.\w+\.b(8|16|32)\s+\[[^]]+\], )(%r(s|d|)\d+);")
_REGISTER_BITS = {"s": 16, "": 32, "d": 64}


def _through_move(store: re.Match[str]) -> str:
    """A store that truncates its register, rewritten to store a copy of that register.

    To store the low bytes of a float instruction's result, CUDA 13.0's assembler converts the
    float to an integer, but it does not look through a move. The driver holds the assembler, so
    this may go once the oldest supported driver is newer than the last with that fault.
    """
    instruction, stored_bits, register, register_class = store.groups()
    bits = _REGISTER_BITS[register_class]
    if int(stored_bits) == bits:
        return store[0]
    return f"{{ .reg .b{bits} raw; mov.b{bits} raw, {register}; {instruction}raw; }}"


def ptx(template: GpuKernel, symbol: str, target: Target) -> str:
    source = template.source(symbol, PtxBuilder(target, template.stencil.wide))
    return _STORE.sub(_through_move, compiler.to_assembly(source, target))
