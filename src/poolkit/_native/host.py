"""The processor and the operating system that this process runs on."""

import functools
import sys
from dataclasses import replace

import llvmlite.binding as llvm

from poolkit._ir.target import Target

# Objects are ELF on every system, since poolkit links them itself.
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

SSE2 = Target("sse2", X86, "x86-64", "", 16, 16, fma=False)
NEON = Target("neon", ARM, "generic", "+neon", 16, nan_extremes=True, native_halves=("float16",))


def for_system(target: Target, platform: str = sys.platform) -> Target:
    """The instruction set under an operating system's conventions."""
    if target.triple == ARM and platform != "linux":
        target = replace(target, features=f"{target.features},+reserve-x18")
    return replace(target, windows=platform == "win32")


@functools.cache
def baseline() -> Target:
    """The instruction set that every processor of this host's kind has."""
    triple = llvm.get_process_triple()
    target = {"x86_64": SSE2, "aarch64": NEON, "arm64": NEON}.get(triple.split("-")[0])
    if target is None:
        raise RuntimeError(f"poolkit runs on x86-64 and AArch64 processors, not on {triple}")
    return for_system(target)
