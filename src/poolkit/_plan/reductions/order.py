"""Quantiles and the mode. A quantile's gradient finds the taps that were picked, from x."""

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import F32, F64
from poolkit._plan.counting import empty_bits
from poolkit._plan.program import Buffers, Program
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Backward
from poolkit._problem.problem import Problem
from poolkit._rules.max_derivatives import Epilogue, MaxBackward
from poolkit._rules.order import Mode, Quantile, QuantileBackward, QuantileTaps, position
from poolkit._stencil.rule import Output, Rule

from . import Lowering
from .sums import float_total


def _is_single(problem: Problem) -> bool:
    """Whether every window's quantile is known to be one of its elements."""
    reduction = problem.reduction
    if not reduction.interpolates or reduction.quantile in (0, 1):
        return True
    if problem.skips_nan or reduction.masked:
        return False
    full = all(axis.regular and axis.all_real for axis in problem.padded.axes)
    lower, upper, _ = position(reduction.quantile, reduction.method, problem.volume)
    return full and bool(lower == upper)


def _counting(problem: Problem) -> tuple[DType, bool, bool, int, int]:
    """The fields of a `WholeWindow`."""
    masked, least = problem.reduction.masked, problem.reduction.least_count
    return problem.dtype, problem.skips_nan, masked, least, empty_bits(problem)


def _ranking(problem: Problem) -> tuple[float, str, bool]:
    """The fields that a `Ranking` adds."""
    return problem.reduction.quantile, problem.reduction.method, _is_single(problem)


def _quantile(problem: Problem, output: Output, program: Program) -> Rule:
    # Halving is exact, but other weights could lose a result that is small beside both elements.
    halves = problem.reduction.quantile == 0.5 or problem.reduction.method == "midpoint"
    narrow = arithmetic(problem.dtype) == arithmetic(output.dtype) == F32
    return Quantile(
        *_counting(problem), *_ranking(problem), output, F32 if halves and narrow else F64
    )


def _gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    problem, taps = job.problem, job.problem.winner_dtype
    finder = QuantileTaps(*_counting(problem), *_ranking(problem), taps)
    picks = {each.name: program.temporary(problem.out_shape, each.dtype) for each in finder.outputs}
    program.forward(finder, problem, **buffers, **picks)
    dx = Output("dx", problem.dtype, job.blend)
    total = float_total(problem, [axis.overlap for axis in problem.axes])
    rule: Rule = QuantileBackward(problem.result, taps, dx, total)
    if finder.single:
        epilogue = Epilogue(float_dtype(arithmetic(problem.dtype)), dx)
        disjoint = all(axis.disjoint for axis in problem.axes)
        rule = MaxBackward(problem.result, taps, epilogue, disjoint, total=total)
    program.backward(rule, problem, **buffers, **picks)


def _mode(problem: Problem, output: Output, program: Program) -> Rule:
    return Mode(*_counting(problem), output)


def _no_gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    raise TypeError("mode pooling has no gradient")


QUANTILE = Lowering(_quantile, _gradient)
MODE = Lowering(_mode, _no_gradient)
