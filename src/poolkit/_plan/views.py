"""Dense copies of the inputs whose strides would defeat vectors."""

import math
from collections.abc import Iterator
from dataclasses import replace

from poolkit._ir.values import ceil_div
from poolkit._problem.axis import SHORT_BIN
from poolkit._problem.layout import SHORT_STEPS, Layout, dense, innermost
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
_LONG_WINDOW = 32
# A CPU's caches hold the copy of such a piece. Each piece takes time to plan, and repeats a halo.
_PIECE_BYTES, _MOST_PIECES, _PIECE_SPANS = 2 << 20, 16, 8


def dense_copy(program: Program, buffer: Buffer) -> Buffer:
    shape, _, dtype = buffer.layout
    copy = program.temporary(shape, dtype)
    program.map(Copy(dtype), shape, x=buffer._replace(fusion=None), y=copy)
    return copy._replace(fusion=buffer.fusion)


def _wants_whole_planes(program: Program, problem: Problem, dim: int) -> bool:
    """Whether a CPU would transpose whole planes, for the short bins along a dimension."""
    if program.device.target.is_gpu or dim not in problem.dims:
        return False
    axis = problem.axes[problem.dims.index(dim)].simplified()
    return not axis.regular and axis.window < SHORT_BIN


def _has_runs(program: Program, problem: Problem, layout: Layout) -> bool:
    """Whether the innermost axis is contiguous, and each row of pixels or plane of short bins."""
    shape, strides, dtype = layout
    *outer, inner = [dim for dim in program.order if shape[dim] > 1]
    if strides[inner] != dtype.size:
        return False
    if _wants_whole_planes(program, problem, inner):
        whole = dense(shape, program.order, dtype).strides
        return all(strides[dim] == whole[dim] for dim in problem.dims if shape[dim] > 1)
    pixels = outer and shape[inner] <= _FEW_CHANNELS and inner not in problem.dims
    return not pixels or strides[outer[-1]] == shape[inner] * dtype.size


def _is_read_in_runs(program: Program, problem: Problem, layout: Layout) -> bool:
    """Whether a CPU's `taps` would take the view as it is, and read each element once."""
    inner = innermost(layout.shape, program.order)
    if program.device.target.is_gpu or inner is None or inner not in problem.dims:
        return False
    axis = problem.axes[problem.dims.index(inner)]
    plain = not (problem.reduction.row.whole_window or problem.reduction.masked or problem.borders)
    apart = all(each.disjoint or not each.regular for each in problem.axes)
    short = layout.strides[inner] / layout.dtype.size in SHORT_STEPS
    return plain and apart and short and axis.dilation == 1 and axis.window >= _LONG_WINDOW


def _is_worth_copying(program: Program, problem: Problem, layout: Layout, forward: bool) -> bool:
    shape, strides, _ = layout
    elements, taps = math.prod(shape), math.prod(problem.out_shape) * problem.volume
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    if repeats or elements < 2 or (forward and _is_read_in_runs(program, problem, layout)):
        return False
    if program.device.target.is_gpu and taps <= max(_FEW_READS * elements, _TAPS_A_LAUNCH):
        return False
    return taps >= max(elements // 2, _LEAST_TAPS) and not _has_runs(program, problem, layout)


def compacted(program: Program, problem: Problem, buffers: Buffers, forward: bool) -> Buffers:
    """The buffers, with a copy for an "x" that is flipped or stepped along its rows."""
    x = buffers.get("x")
    if x and _bytes(x) <= _MOST_BYTES and _is_worth_copying(program, problem, x.layout, forward):
        return buffers | {"x": dense_copy(program, x)}
    return buffers


def _bytes(x: Buffer) -> int:
    return math.prod(x.layout.shape) * x.layout.dtype.size


def _most_pieces(problem: Problem, dim: int) -> int:
    """How many pieces of the outputs along a dimension are problems of their own."""
    if dim not in problem.dims:
        return problem.shape[dim]
    number = problem.dims.index(dim)
    axis = problem.axes[number].regular
    if not axis or (problem.borders and problem.borders[number]):
        return 1
    return int(min(axis.out, axis.size // (_PIECE_SPANS * axis.span)))


def _piece(problem: Problem, buffers: Buffers, dim: int, outputs: range) -> tuple[Problem, Buffers]:
    axes, inputs = list(problem.axes), outputs
    if dim in problem.dims:
        number = problem.dims.index(dim)
        start, axes[number] = axes[number].cropped(outputs.start, len(outputs))
        inputs = range(start, start + axes[number].size)
    x, y = buffers["x"].cropped({dim: inputs}), buffers["y"].cropped({dim: outputs})
    return replace(problem, shape=x.layout.shape, axes=tuple(axes)), {"x": x, "y": y}


def in_pieces(
    program: Program, problem: Problem, buffers: Buffers
) -> Iterator[tuple[Problem, Buffers]]:
    """A forward pass whole, or in pieces if a CPU would copy a large view for it."""
    count = min(_bytes(buffers["x"]) // _PIECE_BYTES, _MOST_PIECES)
    plain = set(buffers) == {"x", "y"} and not any(each.fusion for each in buffers.values())
    if count > 1 and plain and not (program.device.target.is_gpu or program.is_chain):
        dim = next(dim for dim in program.order if problem.shape[dim] > 1)
        count = min(count, _most_pieces(problem, dim))
        if count > 1 and _is_worth_copying(program, problem, buffers["x"].layout, forward=True):
            outputs = range(problem.out_shape[dim])
            length = ceil_div(len(outputs), count)
            for first in outputs[::length]:
                yield _piece(problem, buffers, dim, outputs[first : first + length])
            return
    yield problem, buffers
