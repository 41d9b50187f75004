"""Max and min: which comparator and rule serve a problem, and the passes of the gradient."""

import math

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._ir.values import I32, Type
from poolkit._plan.program import Buffers, Program
from poolkit._problem.jobs import Backward
from poolkit._problem.layout import innermost
from poolkit._problem.problem import Problem
from poolkit._rules.comparators import HalfComparator, comparator_for
from poolkit._rules.extremum import Extremum, Winners
from poolkit._rules.max_derivatives import MaxBackwardAllTies
from poolkit._rules.packed import PackedExtremum, packs
from poolkit._stencil.rule import Output

from . import Lowering
from .winners import winner_gradient


def extremum(
    problem: Problem,
    output: Output | None,
    program: Program,
    winners: Output | None = None,
    within: str = "window",
    magnitude: bool = False,
) -> Extremum:
    """The rule of a max or min, or with `magnitude` of the largest absolute value."""
    reduction, compared, target = problem.reduction, problem.dtype, program.device.target
    largest = reduction.kind != "min"
    if magnitude and not compared.is_float:
        compared = float_dtype(arithmetic(compared))
    plain = not (magnitude or problem.counts)
    if winners and within == "window" and target.half_extremes and plain and packs(problem):
        halves = HalfComparator(compared, largest, skip_nan=False)
        return PackedExtremum(compared, halves, output, Winners(winners, within, I32))
    inner = innermost(problem.shape, program.order)
    paired = inner is not None and inner not in problem.dims and problem.shape[inner] % 2 == 0
    indexed = winners is not None and winners.name == "indices"
    comparator = comparator_for(
        compared, largest, reduction.skip_nan, target, bool(winners), paired, indexed
    )
    kept = None
    if winners:
        kept = Winners(winners, within, _index_type(problem, within, comparator.type))
    return Extremum(problem.dtype, comparator, output, kept, reduction.finite, magnitude)


def _index_type(problem: Problem, within: str, key: Type) -> Type:
    """The type that carries a winner's index: as wide as a key, so that one mask serves both."""
    most = problem.volume
    if within == "plane":
        most = max(math.prod(axis.extent for axis in problem.axes), 1 << 16)
    bits = next(n for n in (8, 16, 32, 64) if n >= min(key.bits, 32) and most < 1 << n)
    return Type("uint", bits)


def _gradient(job: Backward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    if not problem.reduction.all_ties:
        winner_gradient(job, program, buffers)
        return
    y = program.temporary(problem.out_shape, problem.dtype)
    rule = extremum(problem, Output("y", problem.result), program)
    program.forward(rule, problem, x=buffers["x"], y=y)
    gradient = MaxBackwardAllTies(problem.dtype, Output("dx", problem.dtype, job.blend))
    program.backward(gradient, problem, y=y, **buffers)


LOWERING = Lowering(extremum, _gradient, winner_rule=extremum)
