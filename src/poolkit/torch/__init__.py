"""A replacement for PyTorch's pooling. Importing it registers the `poolkit::` operators."""

import torch as _torch

from poolkit._problem import versions as _versions

_versions.require("torch", _torch.__version__, "2.11")

from . import functional, nn  # noqa: E402
from ._enable import disable, enable, enabled  # noqa: E402
from ._fuse import fuse  # noqa: E402
from ._swap import convert, override, revert  # noqa: E402

__all__ = [
    "convert",
    "disable",
    "enable",
    "enabled",
    "functional",
    "fuse",
    "nn",
    "override",
    "revert",
]
