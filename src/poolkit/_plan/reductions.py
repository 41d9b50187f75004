"""Which rule, in which types, carries out a problem's reduction."""

import math

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import F32, F64, I16, I32, I64, Type
from poolkit._problem.layout import innermost
from poolkit._problem.problem import Divisor, Problem
from poolkit._rules.comparators import HalfComparator, comparator_for
from poolkit._rules.extremum import Extremum, Winners
from poolkit._rules.norms import Norm, Powers
from poolkit._rules.packed import PackedExtremum, packs
from poolkit._rules.sums import LongSum, Sum
from poolkit._stencil.rule import Output, Rule

from .program import Program

# A float32 sum of more terms than this, in one run or in all, could be off by over 1e-6.
_LONG_RUN, _LONG_SUM = 128, 128 * 128


def reducer(problem: Problem, output: Output, program: Program) -> Rule:
    if problem.reduction.selects:
        return extremum(problem, output, program)
    if problem.reduction.kind == "lp":
        return Norm(problem.dtype, powers(problem), output, skips_nan(problem))
    return summation(problem, output)


def skips_nan(problem: Problem) -> bool:
    return problem.reduction.skip_nan and problem.dtype.is_float


def extremum(
    problem: Problem,
    output: Output | None,
    program: Program,
    winners: Output | None = None,
    within: str = "window",
) -> Extremum:
    reduction = problem.reduction
    magnitude = reduction.kind == "lp"
    compared = problem.dtype
    if magnitude and not compared.is_float:
        compared = float_dtype(arithmetic(compared))
    inner = innermost(problem.shape, program.order)
    paired = inner is not None and inner not in problem.dims and problem.shape[inner] % 2 == 0
    largest, target = reduction.kind != "min", program.device.target
    if winners and within == "window" and target.half_extremes and packs(problem):
        halves = HalfComparator(compared, largest, skip_nan=False)
        return PackedExtremum(compared, halves, output, Winners(winners, within, I32))
    order = comparator_for(compared, largest, reduction.skip_nan, target, bool(winners), paired)
    numbered = None
    if winners:
        most = problem.volume
        if within == "plane":
            most = max(math.prod(axis.extent for axis in problem.axes), 1 << 16)
        # As wide as a key, so that one comparison's mask serves both.
        bits = next(n for n in (8, 16, 32, 64) if n >= min(order.type.bits, 32) and most < 1 << n)
        numbered = Winners(winners, within, Type("uint", bits))
    return Extremum(problem.dtype, order, output, numbered, reduction.finite, magnitude)


def divisor_of(problem: Problem) -> Divisor | None:
    reduction = problem.reduction
    if reduction.kind != "mean":
        return None
    return reduction.divisor if isinstance(reduction.divisor, str) else float(reduction.divisor)


def float_total(problem: Problem, lengths: list[int]) -> Type:
    """The type in which to add floats, `lengths` of them along each axis."""
    divisor = divisor_of(problem)
    extreme = isinstance(divisor, float) and not 1e-30 < abs(divisor) < 1e30
    # A 16-bit result hides the error of a far longer sum.
    slack = 1 if problem.result.bits > 16 else 1 << 10
    # Windows that overlap this much go axis by axis, and each pass is only one run.
    joint = math.prod(axis.overlap for axis in problem.axes) <= _LONG_SUM
    long = max(lengths) > _LONG_RUN * slack or (joint and math.prod(lengths) > _LONG_SUM * slack)
    both = arithmetic(problem.dtype), arithmetic(problem.result)
    return F64 if long or extreme or F64 in both else F32


def powers(problem: Problem) -> Powers:
    total = float_total(problem, [axis.window for axis in problem.axes])
    return Powers.of(float(problem.reduction.p), problem.dtype, total)


def summation(problem: Problem, output: Output, gives_divisor: bool = False) -> Sum:
    dtype, result, divisor = problem.dtype, problem.result, divisor_of(problem)
    truncate = problem.reduction.truncate and not result.is_float
    if dtype.is_float:
        total = float_total(problem, [axis.window for axis in problem.axes])
        return Sum(
            dtype, total, output, divisor, total, skips_nan(problem), truncate, gives_divisor
        )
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
