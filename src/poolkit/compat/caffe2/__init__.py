"""Caffe2's pooling and activation operators, with its nets, helpers and workspace.

The modules stand in for those of `caffe2.python`. Blobs are NumPy, CuPy or PyTorch arrays.
"""

from . import brew, core, model_helper, workspace
from ._helpers import average_pool, max_pool, max_pool_with_index

__all__ = [
    "average_pool",
    "brew",
    "core",
    "max_pool",
    "max_pool_with_index",
    "model_helper",
    "workspace",
]
