"""What code generation must know about a processor."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """An instruction set. What it lacks is written out in plain IR, never left to a library call.

    triple, cpu, features: LLVM's names for it.
    vector_bytes, registers: the size and the number of its vector registers.
    nan_extremes: one instruction gives a max or min that propagates NaN.
    half_extremes: the same for 16-bit floats, with comparisons.
    pair_extremes: a GPU's instruction gives the max or min of two pairs of 16-bit integers.
    native_halves: the 16-bit floats, by name, that it converts to and from float32.
    predicates: an instruction can leave the lanes outside a mask as they were, at no cost.
    windows: its functions follow Windows' calling convention, and touch each page of a large frame.
    """

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int = 32
    fma: bool = True
    nan_extremes: bool = False
    half_extremes: bool = False
    pair_extremes: bool = False
    native_halves: tuple[str, ...] = ()
    predicates: bool = False
    is_gpu: bool = False
    windows: bool = False
