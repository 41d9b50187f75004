"""The instruction sets that CPU kernels are written for."""

import functools
from dataclasses import replace

import llvmlite.binding as llvm

from poolkit._ir.target import Target

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

# Best first. Each names what it needs of the host.
TARGETS = {
    Target("avx512", _X86, "x86-64-v4", "", 64, native_halves=("float16",)): (
        "avx512f avx512bw avx512cd avx512dq avx512vl"
    ),
    Target("avx2", _X86, "x86-64-v3", "", 32, 16, native_halves=("float16",)): (
        "avx2 bmi bmi2 f16c fma lzcnt movbe"
    ),
    Target("sse2", _X86, "x86-64", "", 16, 16, fma=False): "",
    Target("neon", _ARM, "generic", "+neon", 16, nan_extremes=True, native_halves=("float16",)): "",
}


@functools.cache
def runnable() -> list[Target]:
    """The targets that this host can run, best first."""
    triple = llvm.get_process_triple()
    machine = triple.split("-")[0].replace("arm64", "aarch64")
    features = llvm.get_host_cpu_features() if machine == "x86_64" else {}
    targets = [
        replace(target, triple=triple)
        for target, needs in TARGETS.items()
        if target.triple.startswith(machine) and all(map(features.get, needs.split()))
    ]
    if not targets:
        raise RuntimeError(f"poolkit runs on x86-64 and AArch64 processors, not on {triple}")
    return targets
