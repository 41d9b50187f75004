"""From a job and its arrays' strides to kernels that are ready to launch."""

from . import activations, plane_indices, unpooling  # noqa: F401 (they register with `lower`)
from .plan import Plan

__all__ = ["Plan"]
