"""The variance and the standard deviation: the types that keep them accurate, and the gradient."""

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import F32, F64, Type
from poolkit._plan.program import Buffers, Program
from poolkit._problem.dtypes import FLOAT16
from poolkit._problem.jobs import Backward
from poolkit._problem.problem import Problem
from poolkit._rules.variance import LINE, LongVariance, Variance, VarianceGradient, VarianceLines
from poolkit._stencil.rule import Output

from . import Lowering
from .sums import float_total

# If the pivot is an outlier, as many digits cancel as the window has elements. Up to these
# volumes, float32 still gives a result of 32 bits to 1e-5, and one of 16 bits to its last.
_MOST_SINGLE = {32: 16, 16: 256}


def _total(problem: Problem) -> Type:
    dtype, root = problem.dtype, problem.reduction.kind == "std"
    # A standard deviation is in range long after its square has left that of float32.
    in_range = not (root and dtype.is_float) or dtype is FLOAT16
    return (
        F32
        if in_range
        and problem.volume <= _MOST_SINGLE.get(problem.result.bits, 0)
        and arithmetic(dtype) == F32
        else F64
    )


def _options(problem: Problem) -> tuple[float, bool]:
    return float(problem.reduction.ddof), problem.reduction.kind == "std"


def _rule(problem: Problem, output: Output, program: Program) -> Variance:
    dtype = problem.dtype
    rule = LongVariance if dtype.bits == 64 and not dtype.is_float else Variance
    return rule(dtype, _total(problem), *_options(problem), output)


def _gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    problem, line = job.problem, arithmetic(job.problem.dtype)
    lines = {name: program.temporary(problem.out_shape, float_dtype(line)) for name in LINE}
    rule = VarianceLines(problem.dtype, _total(problem), *_options(problem), problem.result, line)
    program.forward(rule, problem, **buffers, **lines)
    total = float_total(problem, [axis.overlap for axis in problem.axes])
    dx = Output("dx", problem.dtype, job.blend)
    gradient = VarianceGradient(line, total, dx, problem.skips_nan)
    program.backward(gradient, problem, **buffers, **lines)


LOWERING = Lowering(_rule, _gradient)
