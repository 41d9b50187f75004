"""From a job and its arrays' strides to kernels that are ready to launch."""

# These register their jobs with `lower`.
from . import activations, plane_indices, prologue, pyramid, unpooling  # noqa: F401
from .plan import Plan

__all__ = ["Plan"]
