"""Dense copies of the inputs whose strides would defeat vectors."""

import math

from poolkit._problem.layout import Layout
from poolkit._problem.problem import Problem
from poolkit._rules.elementwise import Copy

from .program import Buffer, Buffers, Program

# A view may be of a memory map, and far larger than the memory.
_MOST_BYTES = 1 << 29
# Below this many taps in all, a second pass costs more than vectors save.
_LEAST_TAPS = 4096
# A GPU's threads read an element so many times as quickly as they would copy it, and its launch
# takes as long as so many taps do.
_FEW_READS, _TAPS_A_LAUNCH = 9, 1 << 22
_FEW_CHANNELS = 4


def dense_copy(program: Program, buffer: Buffer) -> Buffer:
    shape, _, dtype = buffer.layout
    copy = program.temporary(shape, dtype)
    program.map(Copy(dtype), shape, x=buffer._replace(fusion=None), y=copy)
    return copy._replace(fusion=buffer.fusion)


def _has_runs(program: Program, problem: Problem, layout: Layout) -> bool:
    """Whether the innermost axis is contiguous, and so is each row if that holds pixels."""
    shape, strides, dtype = layout
    *outer, inner = [dim for dim in program.order if shape[dim] > 1]
    if strides[inner] != dtype.size:
        return False
    pixels = outer and shape[inner] <= _FEW_CHANNELS and inner not in problem.dims
    return not pixels or strides[outer[-1]] == shape[inner] * dtype.size


def _is_worth_copying(program: Program, problem: Problem, layout: Layout) -> bool:
    shape, strides, dtype = layout
    elements, taps = math.prod(shape), math.prod(problem.out_shape) * problem.volume
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    if repeats or elements < 2 or elements * dtype.size > _MOST_BYTES:
        return False
    if program.device.target.is_gpu and taps <= max(_FEW_READS * elements, _TAPS_A_LAUNCH):
        return False
    return taps >= max(elements // 2, _LEAST_TAPS) and not _has_runs(program, problem, layout)


def compacted(program: Program, problem: Problem, buffers: Buffers) -> Buffers:
    """The buffers, with a copy for an "x" that is flipped or stepped along its rows."""
    x = buffers.get("x")
    if x and _is_worth_copying(program, problem, x.layout):
        return buffers | {"x": dense_copy(program, x)}
    return buffers
