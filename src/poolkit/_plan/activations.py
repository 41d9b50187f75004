"""The passes of activations."""

from poolkit._problem.activations import ActivationBackward, ActivationForward
from poolkit._rules.activations import Activate, ActivationGradient
from poolkit._stencil.rule import Output

from .lowering import lower
from .program import Buffers, Program


@lower.register
def _forward(job: ActivationForward, program: Program, buffers: Buffers) -> None:
    rule = Activate(job.activation, Output("y", job.dtype, job.blend))
    program.map(rule, job.shape, **buffers)


@lower.register
def _backward(job: ActivationBackward, program: Program, buffers: Buffers) -> None:
    rule = ActivationGradient(job.activation, Output("dx", job.dtype, job.blend))
    program.map(rule, job.shape, **buffers)
