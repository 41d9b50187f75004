"""Sums and means: the types that keep them accurate, and the passes of the gradient."""

import math
from dataclasses import replace

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import F32, F64, I16, I32, I64, Type
from poolkit._plan.counting import counted
from poolkit._plan.program import Buffer, Buffers, Program
from poolkit._problem.jobs import Backward
from poolkit._problem.problem import Divisor, Problem
from poolkit._rules.sums import Divisors, LongSum, Shares, Sum, SumGradient
from poolkit._stencil.rule import Output

from . import Lowering

# A float32 sum of more terms than this, in one run or in all, could be off by over 1e-6.
_LONG_RUN, _LONG_SUM = 128, 128 * 128


def _divisor(problem: Problem) -> Divisor | None:
    reduction = problem.reduction
    if reduction.kind != "avg":
        return None
    windows = [axis.regular for axis in problem.axes]
    if reduction.divisor == "padded" and all(w and 0 <= w.beyond <= w.after for w in windows):
        return "window"  # which a kernel knows to be the same for all
    return reduction.divisor if isinstance(reduction.divisor, str) else float(reduction.divisor)


def float_total(problem: Problem, lengths: list[int]) -> Type:
    """The type in which to add floats, `lengths` of them along each axis."""
    divisor = _divisor(problem)
    extreme = isinstance(divisor, float) and not 1e-30 < abs(divisor) < 1e30
    # A 16-bit result hides the error of a far longer sum.
    slack = 1 if problem.result.bits > 16 else 1 << 10
    # Windows that overlap this much go axis by axis, and each pass is only one run.
    joint = math.prod(axis.overlap for axis in problem.axes) <= _LONG_SUM
    long = max(lengths) > _LONG_RUN * slack or (joint and math.prod(lengths) > _LONG_SUM * slack)
    both = arithmetic(problem.dtype), arithmetic(problem.result)
    return F64 if long or extreme or F64 in both else F32


def _rule(problem: Problem, output: Output, program: Program) -> Sum:
    dtype, result, divisor = problem.dtype, problem.result, _divisor(problem)
    truncate = problem.reduction.truncate and not result.is_float
    if dtype.is_float:
        total = float_total(problem, [axis.window for axis in problem.axes])
        skips = problem.skips_nan and not problem.counts  # or its wrapper does that
        return Sum(dtype, total, output, divisor, total, skips, truncate)
    bound = (dtype.largest + 1) * problem.volume
    wraps = divisor is None and not result.is_float
    if bound < 1 << 51 or wraps:
        total = I16 if bound <= 1 << 15 else I32 if bound <= 1 << 31 else I64
        whole = not isinstance(divisor, float) or (divisor.is_integer() and abs(divisor) < 1 << 24)
        # Below these bounds a rounded quotient is never taken for a tie, nor a tie missed.
        single = whole and bound <= (1 << 24 if result.is_float else 1 << 22)
        quotient = F32 if single and arithmetic(result) == F32 else F64
        return Sum(dtype, total, output, divisor, quotient, truncate=truncate)
    if problem.volume >= 1 << 31:
        return Sum(dtype, F64, output, divisor, truncate=truncate)
    whole = not isinstance(divisor, float) or (divisor.is_integer() and abs(divisor) < 1 << 31)
    exact = whole and result.bits == 64 and not result.is_float
    return LongSum(dtype, I64, output, divisor, truncate=truncate, exact=exact)


def _divisors(problem: Problem, program: Program, buffers: Buffers, total: Type) -> Buffer:
    """Each window's divisor, or 0 if it is short. Planes that must agree share theirs."""
    skipped, masked = problem.dtype if problem.skips_nan else None, problem.reduction.masked
    rule = Divisors(total, _divisor(problem) or 1.0, skipped)
    if not skipped:
        strides = buffers["where"].layout.strides if masked else [0] * len(problem.shape)
        sizes = enumerate(zip(problem.shape, strides, strict=True))
        shape = [size if step or dim in problem.dims else 1 for dim, (size, step) in sizes]
        problem = replace(problem, shape=tuple(shape))
    divisors = program.temporary(problem.out_shape, float_dtype(total))
    if skipped:
        program.forward(rule, problem, divisors=divisors, **buffers)
    elif masked:
        where = buffers["where"].broadcast(problem.shape)
        program.forward(counted(problem, rule), problem, divisors=divisors, where=where)
    else:
        program.map_outputs(counted(problem, rule), problem.padded, divisors=divisors)
    return divisors


def _gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    total = float_total(problem, [axis.overlap for axis in problem.axes])
    dx, divisor = Output("dx", problem.dtype, job.blend), _divisor(problem)
    rule = SumGradient(problem.result, total, dx, divisor, problem.skips_nan)
    if problem.reduction.least_count or (problem.counts and divisor is not None):
        divisors = _divisors(problem, program, buffers, total).broadcast(problem.out_shape)
        shares = program.temporary(problem.out_shape, float_dtype(total))
        arrays = {"dy": buffers["dy"], "divisors": divisors, "shares": shares}
        program.map(Shares(problem.result, total), problem.out_shape, **arrays)
        buffers = buffers | {"dy": shares}
        rule = replace(rule, dy=float_dtype(total), divisor=None)
    elif problem.skips_nan and divisor is not None:
        # Each window's divisor depends on x, so a forward pass works them out first.
        dtype = float_dtype(total)
        buffers = buffers | {"divisors": program.temporary(problem.out_shape, dtype)}
        mean = _rule(problem, Output("divisors", dtype), program)
        program.forward(replace(mean, writes_divisor=True), problem, **buffers)
        rule = replace(rule, divisor=None, divisors=dtype)
    program.backward(rule, problem, **buffers)


LOWERING = Lowering(_rule, _gradient)
