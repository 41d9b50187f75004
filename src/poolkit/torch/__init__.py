"""poolkit in the place of PyTorch's pooling. Importing it registers the `poolkit::` operators."""

from . import functional, nn
from ._swap import convert, override

__all__ = ["convert", "functional", "nn", "override"]
