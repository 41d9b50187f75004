"""From a job and its arrays' strides to kernels that are ready to launch."""

from . import activations, unpooling  # noqa: F401 (they register their jobs with `lower`)
from .plan import Plan

__all__ = ["Plan"]
