"""The passes of a max's gradient from indices in the plane."""

import math

from poolkit._problem.jobs import Backward, winner_groups, winner_specs
from poolkit._problem.plane_indices import BackwardFromIndices
from poolkit._rules.plane_indices import TapOfIndex
from poolkit._rules.unpool import Fill
from poolkit._stencil.rule import Output

from .lowering import lower
from .program import Buffers, Program
from .unpooling import indexed

# On an H200, a gather from one array of winners took 1.2 times the floor at 25 windows over an
# element, 3.5 times at 169 and 42 times at 961. A CPU scatters, at any number for the same cost.
_MOST_GATHERED = 81


@lower.register
def _backward_from_indices(job: BackwardFromIndices, program: Program, buffers: Buffers) -> None:
    """Eight bytes an index become one first, since the gradient reads each several times."""
    problem = job.problem
    overlap = math.prod(axis.overlap for axis in problem.axes)
    by_axis = program.device.target.is_gpu and overlap > _MOST_GATHERED
    one_array = None if by_axis else problem.winner_dtype
    groups, specs = winner_groups(problem, one_array), winner_specs(problem, one_array)
    winners = {spec.name: program.temporary(spec.shape, spec.dtype) for spec in specs}
    first_ranks = tuple(problem.dims.index(group.dims[0]) for group in groups)
    planes, operands = [], {}
    for spec, first_rank in zip(specs[:-1], first_ranks, strict=False):
        program.map(Fill(spec.dtype), spec.shape, owners=winners[spec.name])
        outer = problem.dims[:first_rank]
        plane, operands[spec.name] = indexed(outer, spec.name, winners[spec.name])
        planes.append(plane)
    operands |= {"indices": buffers["indices"], "winners": winners[specs[-1].name]}
    large = math.prod(axis.size for axis in problem.axes) >= 1 << 30
    rule = TapOfIndex(Output("winners", specs[-1].dtype), large, first_ranks, tuple(planes))
    program.map_outputs(rule, problem, **operands)
    lower(Backward(problem, window_indices=one_array), program, buffers | winners)
