"""The variance and the standard deviation: the types that keep them accurate, and the gradient."""

import math

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import F32, F64, Type
from poolkit._plan.program import Buffers, Program
from poolkit._problem.axis import Axis
from poolkit._problem.dtypes import FLOAT16
from poolkit._problem.jobs import Backward
from poolkit._problem.problem import Problem
from poolkit._rules.variance import (
    Exact,
    Lines,
    LongVariance,
    Pivoted,
    Variance,
    VarianceGradient,
    VarianceLines,
)
from poolkit._stencil.rule import Output, Rule

from . import Lowering
from .sums import float_total

# If the pivot is an outlier, as many digits cancel as the window has elements for each one that
# the pivot is the mean of. Up to these ratios, float32 still gives a result of 32 bits to 1e-5, and
# one of 16 bits to its last.
_MOST_SINGLE = {32: 16, 16: 256}

# Whole numbers up to these are exact, with room for a rounded mean.
_EXACT = {F32: 15 << 20, F64: 15 << 49}

# Past these, a GPU takes a window one axis at a time.
_LONGEST_PIVOTED, _MOST_PIVOTED = 15, 169


def _is_centred(axis: Axis) -> bool:
    """Whether windows are short and overlap, and at least half of each is real."""
    windows = axis.regular
    if not windows or windows.dilation > 1 or windows.window > _LONGEST_PIVOTED:
        return False
    padding = max(windows.before, windows.beyond)
    return windows.stride == 1 and 2 * padding <= windows.window <= windows.size


def _is_long(problem: Problem) -> bool:
    return problem.dtype.bits == 64 and not problem.dtype.is_float


def _tiles_share_pivots(problem: Problem, program: Program) -> bool:
    """Whether the windows of a GPU's tile are sure to have elements in common."""
    leaves_out = problem.reduction.masked or problem.skips_nan
    return (
        program.device.target.is_gpu
        and 1 < problem.volume <= _MOST_PIVOTED
        and all(map(_is_centred, problem.axes))
        and not (leaves_out or _is_long(problem))
    )


def _total(problem: Problem, program: Program) -> Type:
    dtype, root = problem.dtype, problem.reduction.kind == "std"
    # A standard deviation is in range long after its square has left that of float32.
    in_range = not (root and dtype.is_float) or dtype is FLOAT16
    most = _MOST_SINGLE.get(problem.result.bits, 0)
    accurate = problem.volume <= most or (most and _tiles_share_pivots(problem, program))
    return F32 if in_range and accurate and arithmetic(dtype) == F32 else F64


def _in_tiles(rule: Rule, problem: Problem, program: Program, squares: bool = True) -> Rule:
    """The rule, with one pivot for each tile if that can be."""
    if not _tiles_share_pivots(problem, program):
        return rule
    cancels = squares and rule.state[0] == F32
    shared = math.ceil(problem.volume / _MOST_SINGLE[problem.result.bits]) if cancels else 1
    return Pivoted(rule, shared, squares)


def _options(problem: Problem) -> tuple[float, bool, Type]:
    reduction = problem.reduction
    return float(reduction.ddof), reduction.kind == "std", arithmetic(problem.result)


def _rule(problem: Problem, output: Output, program: Program) -> Rule:
    dtype = problem.dtype
    squares = (
        max(dtype.largest, -dtype.lowest) ** 2 * problem.volume if dtype.bits <= 16 else math.inf
    )
    if not dtype.is_float and squares < _EXACT[F64]:
        total = F32 if squares < _EXACT[F32] else F64
        return Exact(Variance(dtype, total, *_options(problem), output))
    variance = LongVariance if _is_long(problem) else Variance
    rule = variance(problem.dtype, _total(problem, program), *_options(problem), output)
    return _in_tiles(rule, problem, program)


def _holds_own_element(axis: Axis) -> bool:
    """Whether the window of each output `o` has a tap at element `o`."""
    windows = axis.regular
    if not windows or windows.stride > 1 or windows.out > windows.size:
        return False
    return windows.before in range(0, windows.span, windows.dilation)


def _gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    problem, x, root = job.problem, buffers["x"], job.problem.reduction.kind == "std"
    anchored = not x.fusion and all(map(_holds_own_element, problem.axes))
    sloped = root or bool(problem.reduction.ddof) or not anchored
    lines = Lines(problem.dtype, problem.result, anchored, sloped)
    dtype = float_dtype(lines.type)
    arrays = {name: program.temporary(problem.out_shape, dtype) for name in lines.written}
    if anchored:
        arrays["pivots"] = x.cropped({dim: range(problem.out_shape[dim]) for dim in problem.dims})
    # A variance's gradient needs only the means, and nothing cancels in those.
    means = float_total(problem, [axis.window for axis in problem.axes])
    total = _total(problem, program) if root else means
    # A single pass over x itself has each pivot among its sources already.
    anchor = "x" if _tiles_share_pivots(problem, program) and not problem.borders else "pivots"
    rule = VarianceLines(problem.dtype, total, *_options(problem), lines, anchor)
    program.forward(_in_tiles(rule, problem, program, root), problem, **buffers, **arrays)
    total = float_total(problem, [axis.overlap for axis in problem.axes])
    dx = Output("dx", problem.dtype, job.blend)
    gradient = VarianceGradient(lines, total, dx, problem.skips_nan)
    program.backward(gradient, problem, **buffers, **arrays)


LOWERING = Lowering(_rule, _gradient)
