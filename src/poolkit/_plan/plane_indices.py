"""The passes of a max's gradient from indices in the plane."""

import math

from poolkit._problem.jobs import Backward
from poolkit._problem.plane_indices import BackwardFromIndices
from poolkit._rules.plane_indices import TapOfIndex

from .lowering import lower
from .program import Buffers, Program


@lower.register
def _backward_from_indices(job: BackwardFromIndices, program: Program, buffers: Buffers) -> None:
    """Eight bytes an index become one first, since the gradient reads each several times."""
    problem = job.problem
    dtype, plane = problem.winner_dtype, math.prod(axis.size for axis in problem.axes)
    winners = program.temporary(problem.out_shape, dtype)
    rule = TapOfIndex(dtype, large=plane >= 1 << 30)
    program.map_outputs(rule, problem, indices=buffers["indices"], winners=winners)
    lower(Backward(problem, window_indices=dtype), program, buffers | {"indices": winners})
