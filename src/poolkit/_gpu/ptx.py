"""A kernel as the text that the driver assembles."""

import re

from poolkit._ir import compiler
from poolkit._ir.target import Target

from .builder import PtxBuilder
from .kernel import GpuKernel

_STORE = re.compile(r"(st\.\w+\.b(8|16|32)\s+\[[^]]+\], )(%r(s|d|)\d+);")


def ptx(template: GpuKernel, symbol: str, target: Target) -> str:
    def through_move(store: re.Match[str]) -> str:
        head, stored, register, bits = *store.group(1, 2, 3), {"s": 16, "": 32, "d": 64}[store[4]]
        if int(stored) == bits:
            return store[0]
        return f"{{ .reg .b{bits} raw; mov.b{bits} raw, {register}; {head}raw; }}"

    source = template.source(symbol, PtxBuilder(target, template.stencil.wide))
    # To store the low bytes of a float instruction's result, CUDA 13.0's assembler converts the
    # float to an integer. It does not look through a move.
    return _STORE.sub(through_move, compiler.to_assembly(source, target))
