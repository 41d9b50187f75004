"""The passes of a pyramid, each of which reads and writes its own part of the joined arrays."""

import functools

from poolkit._problem.jobs import Backward, Forward
from poolkit._problem.pyramid import PyramidBackward, PyramidForward
from poolkit._rules.elementwise import Added, Copy, Copying

from .lowering import in_order, lower
from .program import Buffers, Fusion, Program


def _winners(job: PyramidForward | PyramidBackward, buffers: Buffers, level: int) -> Buffers:
    names = [spec.name for spec in job.winners]
    return {name: buffers[name].part(job.winners_dim, level, job.levels) for name in names}


@lower.register
def _forward(job: PyramidForward, program: Program, buffers: Buffers) -> None:
    add = functools.partial(_add_levels, job=job, buffers=buffers)
    if job.problem.borders or not program.chain(add):
        add(program)


def _add_levels(program: Program, job: PyramidForward, buffers: Buffers) -> None:
    problem, x = job.problem, buffers["x"]
    first, *parts = (buffers["y"].part(job.dim, n, job.levels + 1) for n in range(job.levels + 1))
    # On a GPU the first level makes the copy of x, which it has just read.
    copies = program.device.target.is_gpu and not problem.borders
    if not copies:
        program.map(Copy(problem.dtype), problem.shape, x=x, y=first)
    copying = functools.partial(Copying, dtype=problem.dtype)
    for level, y in enumerate(parts):
        written = y.fused(copying, {"original": x, "copy": first}) if copies and not level else y
        winners = _winners(job, buffers, level) if job.train else {}
        lower(Forward(problem, train=job.train), program, {"x": x, "y": written, **winners})
        x = y


@lower.register
def _backward(job: PyramidBackward, program: Program, buffers: Buffers) -> None:
    buffers = buffers | {"dy": in_order(program, buffers["dy"])}
    add = functools.partial(_add_gradients, job=job, buffers=buffers)
    if job.problem.borders or not program.chain(functools.partial(add, chained=True)):
        add(program)


def _add_gradients(
    program: Program, job: PyramidBackward, buffers: Buffers, chained: bool = False
) -> None:
    problem = job.problem
    *parts, dy = (buffers["dy"].part(job.dim, n, job.levels + 1) for n in range(job.levels + 1))
    # Levels take turns at two arrays, and the first level writes the one that is dx.
    arrays = buffers["dx"], program.temporary(problem.shape, problem.dtype)
    # A chain or a GPU saves a pass by adding as it writes. A CPU, and any long window, has
    # schedules for a plain gradient that gain more than that pass costs.
    adds_as_it_writes = chained or (program.device.target.is_gpu and len(job.winners) == 1)
    name = "dx" if adds_as_it_writes else "y"
    add = functools.partial(Added, name=name, dtype=problem.dtype)
    # A CPU's cache holds few pixels that lie so far apart.
    if not (chained or program.device.target.is_gpu):
        program.map(Copy(problem.dtype), problem.shape, x=dy, y=arrays[job.levels % 2])
        dy = arrays[job.levels % 2]
    for level, part in reversed(list(enumerate(parts))):
        dx, sources = arrays[level % 2], {"dy": dy, **_winners(job, buffers, level)}
        if chained and level:  # which writes each array once
            dx = program.temporary(problem.shape, problem.dtype)
        summed = dx._replace(fusion=Fusion(add, {"addend": part}))
        lower(Backward(problem), program, sources | {"dx": summed if adds_as_it_writes else dx})
        if not adds_as_it_writes:
            program.map(Copy(problem.dtype), problem.shape, x=dx, y=summed)
        dy = dx
