"""The Lp norm. At an infinite p it selects the element of the largest magnitude."""

import functools

from poolkit._ir.convert import float_dtype
from poolkit._plan.program import Buffers, Program
from poolkit._problem.jobs import Backward
from poolkit._problem.problem import Problem
from poolkit._rules.norms import Norm, NormGradient, NormSlopes, Powers
from poolkit._stencil.rule import Output, Rule

from . import Lowering
from .extrema import extremum
from .sums import float_total
from .winners import winner_gradient

_largest_magnitude = functools.partial(extremum, magnitude=True)


def _powers(problem: Problem) -> Powers:
    total = float_total(problem, [axis.window for axis in problem.axes])
    return Powers.of(float(problem.reduction.p), problem.dtype, total, problem.result)


def _rule(problem: Problem, output: Output, program: Program) -> Rule:
    if problem.reduction.selects:
        return _largest_magnitude(problem, output, program)
    return Norm(problem.dtype, _powers(problem), problem.skips_nan, output)


def _gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    if problem.reduction.selects:
        winner_gradient(job, program, buffers, signed=True)
        return
    powers = _powers(problem)
    slopes = {
        each.name: program.temporary(problem.out_shape, float_dtype(powers.type))
        for each in powers.slopes("result")
    }
    rule = NormSlopes(problem.dtype, powers, problem.skips_nan, problem.result)
    program.forward(rule, problem, **buffers, **slopes)
    dx = Output("dx", problem.dtype, job.blend)
    gradient = NormGradient(problem.dtype, powers, problem.skips_nan, dx)
    program.backward(gradient, problem, **buffers, **slopes)


LOWERING = Lowering(_rule, _gradient, winner_rule=_largest_magnitude)
