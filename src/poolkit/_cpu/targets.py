"""The instruction sets that CPU kernels are written for."""

import functools

import llvmlite.binding as llvm

from poolkit._ir.target import Target
from poolkit._native.host import NEON, SSE2, X86, baseline, for_system

# Best first. Each names what it needs of the host.
TARGETS = {
    Target("avx512", X86, "x86-64-v4", "", 64, native_halves=("float16",), predicates=True): (
        "avx512f avx512bw avx512cd avx512dq avx512vl"
    ),
    Target("avx2", X86, "x86-64-v3", "", 32, 16, native_halves=("float16",)): (
        "avx2 bmi bmi2 f16c fma lzcnt movbe"
    ),
    SSE2: "",
    NEON: "",
}


@functools.cache
def runnable() -> list[Target]:
    """The targets that this host can run, best first."""
    triple = baseline().triple
    features = llvm.get_host_cpu_features() if triple == X86 else {}
    return [
        for_system(target)
        for target, needs in TARGETS.items()
        if target.triple == triple and all(map(features.get, needs.split()))
    ]
