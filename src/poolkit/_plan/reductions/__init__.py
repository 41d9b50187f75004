"""How each kind of reduction becomes rules and passes. `poolkit._reductions` names them."""

from collections.abc import Callable
from typing import NamedTuple

from poolkit._plan.program import Buffers, Program
from poolkit._problem.jobs import Backward
from poolkit._problem.lock import GENERATING
from poolkit._problem.problem import Problem
from poolkit._stencil.rule import Output, Rule


class Lowering(NamedTuple):
    """The code behind one kind of reduction.

    rule(problem, output, program): the rule that reduces the operand "x" into `output`.
    gradient(job, program, buffers): adds the passes that turn "dy" and the residuals into "dx".
    winner_rule(problem, output, program, winners, within): for a kind that selects, the rule that
        also writes each winner's index `within` its "window" or "plane". `output` may be None.
    """

    rule: Callable[[Problem, Output, Program], Rule]
    gradient: Callable[[Backward, Program, Buffers], None]
    winner_rule: Callable[[Problem, Output | None, Program, Output, str], Rule] | None = None


def lowering_of(problem: Problem) -> Lowering:
    with GENERATING:  # the first call imports it
        lowering: Lowering = problem.reduction.row.lowering()
    return lowering
