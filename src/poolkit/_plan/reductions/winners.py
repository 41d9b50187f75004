"""The passes that all selecting reductions share: finding winners, and both derivatives."""

import functools
import math

from poolkit._ir.convert import arithmetic, float_dtype
from poolkit._plan.borders import for_winners
from poolkit._plan.program import Buffer, Buffers, Program
from poolkit._problem.jobs import Backward, Select, winner_groups, winner_specs
from poolkit._problem.layout import dense
from poolkit._problem.problem import Problem
from poolkit._rules.max_derivatives import Epilogue, MaxBackward, MaxTangent
from poolkit._stencil.rule import Output, Rule
from poolkit._tiles.counts import MAX_UNROLLED

from . import lowering_of
from .subwindows import Gradient, has_stages, narrowed
from .sums import float_total


def winner_rule(
    problem: Problem, output: Output | None, program: Program, winners: Output, within: str
) -> Rule:
    """The rule that writes `winners`, and the results too if there is an `output`."""
    build = lowering_of(problem).winner_rule
    if build is None:
        raise ValueError(f"{problem.reduction.kind} pooling has no winners")
    return build(problem, output, program, winners, within)


def find_winners(
    program: Program,
    problem: Problem,
    x: Buffer,
    winners: list[Buffer],
    output: Output | None,
    y: Buffer,
) -> None:
    """Fill the winners of each group of axes, and `y` too if there is an `output`."""
    add = functools.partial(
        _find_winners, problem=problem, x=x, winners=winners, output=output, y=y
    )
    if len(winners) == 1 or not program.chain(add):
        add(program)


def _find_winners(
    program: Program,
    problem: Problem,
    x: Buffer,
    winners: list[Buffer],
    output: Output | None,
    y: Buffer,
) -> None:
    *early, last = problem.axis_groups()
    largest = max([group.out_shape for group in early], key=math.prod, default=())
    ping_pong = [program.temporary(largest, problem.dtype).ref for _ in early[:2]]
    for n, (group, kept) in enumerate(zip([*early, last], winners, strict=True)):
        if group is last:
            values, written = y, output
        else:
            values = Buffer(ping_pong[n % 2], dense(group.out_shape, program.order, group.dtype))
            written = Output("y", group.dtype)
        indices = Output("winners", group.winner_dtype)
        rule = winner_rule(group, written, program, indices, "window")
        program.forward(rule, group, x=x, y=values, winners=kept)
        x = values


def winner_gradient(
    job: Backward, program: Program, buffers: Buffers, signed: bool = False
) -> None:
    """Send each dy to its window's winner, with the sign of x there if `signed`."""
    problem = job.problem
    specs = winner_specs(problem, job.window_indices)
    if "x" in buffers:
        winners = [program.temporary(spec.shape, spec.dtype) for spec in specs]
        find_winners(program, problem, buffers["x"], winners, None, buffers["dy"])
    else:
        winners = [buffers[spec.name] for spec in specs]
    add = functools.partial(_to_winners, job=job, buffers=buffers, winners=winners, signed=signed)
    on_gpu = program.device.target.is_gpu
    staged = not (on_gpu or job.window_indices) and has_stages(for_winners(problem))
    chains = staged or (on_gpu and len(winners) > 1)
    if not (chains and program.chain(functools.partial(add, staged=staged))):
        add(program)


def _to_winners(
    program: Program,
    job: Backward,
    buffers: Buffers,
    winners: list[Buffer],
    signed: bool,
    staged: bool = False,
) -> None:
    """Add the passes of `winner_gradient`. Those that are `staged` pay only within a chain."""
    problem = job.problem
    groups = winner_groups(problem, job.window_indices)
    dy, unrounded = buffers["dy"], float_dtype(arithmetic(problem.dtype))
    epilogue = Epilogue(unrounded, Output("dx", problem.dtype, job.blend), signed)
    # The schedules for long windows write only to winners, so an epilogue that reads at every
    # input is then a pass of its own.
    apart = epilogue.reads_input and max(axis.overlap for axis in groups[0].axes) > MAX_UNROLLED
    for group, kept in reversed(list(zip(groups, winners, strict=True))):
        last = group is groups[0] and not apart
        dx = buffers["dx"] if last else program.temporary(group.shape, unrounded)
        total = float_total(group, [axis.overlap for axis in group.axes])
        if staged:
            group, dy, kept = narrowed(program, Gradient(for_winners(group), dy, kept), total)
        rule = MaxBackward(
            dy.layout.dtype,
            kept.layout.dtype,
            epilogue if last else Epilogue(unrounded, Output("dx", unrounded)),
            disjoint=all(axis.disjoint for axis in group.axes),
            monotone=problem.reduction.row.monotone and not (job.window_indices or staged),
            total=total,
        )
        program.backward(rule, group, **buffers | {"dy": dy, "winners": kept, "dx": dx})
        dy = dx
    if apart:
        program.map(epilogue, problem.shape, **buffers | {"sums": dy})


def winner_tangent(job: Select, program: Program, buffers: Buffers) -> None:
    """Gather the elements of "x" that lie at the winners."""
    x, problem = buffers["x"], job.problem.linear
    groups = winner_groups(problem, job.window_indices)
    for group, spec in zip(groups, winner_specs(problem, job.window_indices), strict=True):
        y = buffers["y"] if group is groups[-1] else program.temporary(spec.shape, group.dtype)
        rule = MaxTangent(group.dtype, spec.dtype)
        program.forward(rule, group, x=x, y=y, winners=buffers[spec.name])
        x = y
