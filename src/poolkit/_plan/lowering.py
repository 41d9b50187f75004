"""The passes that carry out each kind of job."""

import functools
from dataclasses import replace

from poolkit._problem.jobs import Backward, Forward, Select, winner_specs
from poolkit._problem.layout import innermost
from poolkit._stencil.rule import Output

from .counting import with_counting
from .program import Buffer, Buffers, Program
from .reductions import lowering_of
from .reductions.winners import find_winners, winner_rule, winner_tangent
from .views import compacted, dense_copy, in_pieces


@functools.singledispatch
def lower(job: object, program: Program, buffers: Buffers) -> None:
    """Add a job's passes to `program`. `buffers` holds its inputs and outputs by name."""
    raise NotImplementedError(job)


@lower.register
def _forward(job: Forward, program: Program, buffers: Buffers) -> None:
    for problem, cropped in in_pieces(program, job.problem, buffers):
        with program.scope():
            _forward_piece(replace(job, problem=problem), program, cropped)


def _forward_piece(job: Forward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    buffers = with_counting(problem, compacted(program, problem, buffers, forward=True))
    y: Output | None = Output("y", problem.result, job.blend)
    if job.indices:
        indices = Output("indices", job.indices.dtype)
        rule = winner_rule(problem, y, program, indices, job.indices.within)
        program.forward(rule, problem, **buffers)
        y = None
    if job.train and problem.residual == "winners":
        winners = [buffers[spec.name] for spec in winner_specs(problem)]
        find_winners(program, problem, buffers["x"], winners, y, buffers["y"])
    elif y:
        program.forward(lowering_of(problem).rule(problem, y, program), problem, **buffers)


@lower.register
def _backward(job: Backward, program: Program, buffers: Buffers) -> None:
    problem = job.problem
    buffers = compacted(program, problem, buffers, forward=False)
    buffers = buffers | {"dy": in_order(program, buffers["dy"])}
    lowering_of(problem).gradient(job, program, with_counting(problem, buffers))


def in_order(program: Program, dy: Buffer) -> Buffer:
    """`dy`, or a copy if it is broadcast or lies in another order, which would defeat vectors."""
    shape, strides, dtype = dy.layout
    inner = innermost(shape, program.order)
    return dy if inner is None or strides[inner] == dtype.size else dense_copy(program, dy)


lower.register(Select, winner_tangent)
