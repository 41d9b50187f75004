"""The passes that carry out each kind of job."""

import functools
import math
from dataclasses import replace

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._problem.jobs import Backward, Forward, Select, winner_groups, winner_specs
from poolkit._problem.layout import dense, innermost
from poolkit._problem.problem import Problem
from poolkit._rules.elementwise import Copy
from poolkit._rules.max_derivatives import Epilogue, MaxBackward, MaxBackwardAllTies, MaxTangent
from poolkit._rules.norms import Norm, NormGradient
from poolkit._rules.sums import SumGradient
from poolkit._stencil.rule import Output
from poolkit._tiles.counts import MAX_UNROLLED

from . import reductions
from .program import Buffer, Program

Buffers = dict[str, Buffer]


@functools.singledispatch
def lower(job: object, program: Program, buffers: Buffers) -> None:
    """Add a job's passes to `program`. `buffers` holds its inputs and outputs by name."""
    raise NotImplementedError(job)


@lower.register
def _forward(job: Forward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    y: Output | None = Output("y", problem.result, job.blend)
    keeps_winners = job.train and problem.residual == "winners"
    if job.indices:
        indices = Output("indices", job.indices.dtype)
        rule = reductions.extremum(problem, y, program, indices, job.indices.within)
        program.forward(rule, problem, **buffers)
        y = None
    if keeps_winners:
        winners = [buffers[spec.name] for spec in winner_specs(problem)]
        _find_winners(program, problem, buffers["x"], winners, y, buffers["y"])
    elif y:
        program.forward(reductions.reducer(problem, y, program), problem, **buffers)


def _find_winners(
    program: Program,
    problem: Problem,
    x: Buffer,
    winners: list[Buffer],
    output: Output | None,
    y: Buffer,
) -> None:
    """Fill each stage's winners, and `y` too if there is an `output`."""
    stages = problem.axis_groups()
    largest = max([stage.out_shape for stage in stages[:-1]], key=math.prod, default=())
    spares = [program.temporary(largest, problem.dtype).place for _ in stages[:-1][:2]]
    for turn, (stage, kept) in enumerate(zip(stages, winners, strict=True)):
        last = stage is stages[-1]
        layout = dense(stage.out_shape, program.order, stage.dtype)
        values = y if last else Buffer(spares[turn % 2], layout)
        rule = reductions.extremum(
            stage,
            output if last else Output("y", stage.dtype),
            program,
            Output("winners", stage.winner_dtype),
        )
        program.forward(rule, stage, x=x, y=values, winners=kept)
        x = values


@lower.register
def _backward(job: Backward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    dx = Output("dx", problem.dtype, job.blend)
    buffers = buffers | {"dy": _in_order(program, buffers["dy"])}
    if problem.reduction.all_ties:
        y = program.temporary(problem.out_shape, problem.dtype)
        _forward(Forward(problem), program, {"x": buffers["x"], "y": y})
        program.backward(MaxBackwardAllTies(problem.dtype, dx), problem, y=y, **buffers)
    elif problem.reduction.selects:
        _route(job, program, buffers)
    elif problem.reduction.kind == "lp":
        powers, skip_nan = reductions.powers(problem), reductions.skips_nan(problem)
        norms = program.temporary(problem.out_shape, float_dtype(powers.type))
        norm = Norm(problem.dtype, powers, Output("norms", norms.layout.dtype), skip_nan)
        program.forward(norm, problem, norms=norms, **buffers)
        gradient = NormGradient(problem.dtype, powers, dx, skip_nan)
        program.backward(gradient, problem, norms=norms, **buffers)
    else:
        _spread(problem, dx, program, buffers)


def _in_order(program: Program, dy: Buffer) -> Buffer:
    """A copy of a `dy` that is broadcast or lies in another order, which would defeat vectors."""
    shape, strides, dtype = dy.layout
    inner = innermost(shape, program.order)
    if inner is None or strides[inner] == dtype.size:
        return dy
    copy = program.temporary(shape, dtype)
    program.map(Copy(dtype), shape, x=dy, y=copy)
    return copy


def _route(job: Backward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    stages = winner_groups(problem, job.window_indices)
    specs = winner_specs(problem, job.window_indices)
    if "x" in buffers:
        winners = [program.temporary(spec.shape, spec.dtype) for spec in specs]
        _find_winners(program, problem, buffers["x"], winners, None, buffers["dy"])
    else:
        winners = [buffers[spec.name] for spec in specs]
    dy, unrounded = buffers["dy"], float_dtype(arithmetic(problem.dtype))
    epilogue = Epilogue(
        unrounded, Output("dx", problem.dtype, job.blend), problem.reduction.kind == "lp"
    )
    # Trails write only to winners, so what depends on each input's own value must wait for them.
    waits = epilogue.reads_input and max(axis.overlap for axis in stages[0].axes) > MAX_UNROLLED
    for stage, kept in reversed(list(zip(stages, winners, strict=True))):
        last = stage is stages[0] and not waits
        dx = buffers["dx"] if last else program.temporary(stage.shape, unrounded)
        rule = MaxBackward(
            dy.layout.dtype,
            kept.layout.dtype,
            epilogue if last else Epilogue(unrounded, Output("dx", unrounded)),
            disjoint=all(axis.disjoint for axis in stage.axes),
            monotone=not job.window_indices,
            total=reductions.float_total(stage, [axis.overlap for axis in stage.axes]),
        )
        program.backward(rule, stage, **buffers | {"dy": dy, "winners": kept, "dx": dx})
        dy = dx
    if waits:
        program.map(epilogue, problem.shape, **buffers | {"sums": dy})


def _spread(problem: Problem, dx: Output, program: Program, buffers: Buffers) -> None:
    total = reductions.float_total(problem, [axis.overlap for axis in problem.axes])
    divisor, skip_nan = reductions.divisor_of(problem), reductions.skips_nan(problem)
    rule = SumGradient(problem.result, total, dx, divisor, skip_nan)
    if skip_nan and divisor is not None:
        dtype = float_dtype(total)
        buffers = buffers | {"divisors": program.temporary(problem.out_shape, dtype)}
        counter = reductions.summation(problem, Output("divisors", dtype), gives_divisor=True)
        program.forward(counter, problem, **buffers)
        rule = replace(rule, divisor=None, divisors=dtype)
    program.backward(rule, problem, **buffers)


@lower.register
def _select(job: Select, program: Program, buffers: Buffers) -> None:
    x, problem = buffers["x"], job.problem
    stages = winner_groups(problem, job.window_indices)
    for stage, spec in zip(stages, winner_specs(problem, job.window_indices), strict=True):
        y = buffers["y"] if stage is stages[-1] else program.temporary(spec.shape, stage.dtype)
        program.forward(
            MaxTangent(stage.dtype, spec.dtype), stage, x=x, y=y, winners=buffers[spec.name]
        )
        x = y
