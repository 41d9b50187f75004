"""Pooling, forward and backward, at the speed of a memory copy, on CPUs and NVIDIA GPUs."""

import importlib
from types import ModuleType

from . import (
    _frameworks,
    _reductions,  # noqa: F401 (it registers the kinds of reduction)
)
from ._cpu.runtime.threads import get_num_threads, set_num_threads
from ._functional import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    lp_pool,
    max_pool,
    median_pool,
    min_pool,
    mode_pool,
    quantile_pool,
    std_pool,
    sum_pool,
    var_pool,
)
from ._pool import Pool
from ._unpool import max_unpool, max_unpool_vjp

__version__ = "0.1.0"

__all__ = [
    "Pool",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "get_num_threads",
    "lp_pool",
    "max_pool",
    "max_unpool",
    "max_unpool_vjp",
    "median_pool",
    "min_pool",
    "mode_pool",
    "quantile_pool",
    "set_num_threads",
    "std_pool",
    "sum_pool",
    "var_pool",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "cudnn", "onnx", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_frameworks.serve_exported_programs()
