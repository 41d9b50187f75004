"""The gradient of a max from the indices that users see, which is what PyTorch's autograd keeps."""

from dataclasses import dataclass

from .dtypes import INT64
from .jobs import Job, Spec
from .problem import Problem


@dataclass(frozen=True)
class BackwardFromIndices(Job):
    """dy and indices that are flat over the pooled axes of x -> dx.

    An output whose index is not in its own window passes no gradient on. Where over 81 windows
    cover an element, a GPU needs the indices to be those of some array's maxima.
    """

    problem: Problem

    @property
    def inputs(self) -> tuple[Spec, ...]:
        shape = self.problem.out_shape
        return Spec("dy", shape, self.problem.result), Spec("indices", shape, INT64)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec("dx", self.problem.shape, self.problem.dtype),)
