"""Caffe2's pooling and activation operators, with its nets, helpers and workspace.

The modules stand in for those of `caffe2.python`. Blobs are NumPy, CuPy or PyTorch arrays.
"""

from . import brew, core, helpers, model_helper, workspace
from .helpers.pooling import average_pool, max_pool, max_pool_with_index

__all__ = [
    "average_pool",
    "brew",
    "core",
    "helpers",
    "max_pool",
    "max_pool_with_index",
    "model_helper",
    "workspace",
]
