"""Says which adapter takes each framework's arrays.

The adapters of PyTorch, JAX and Dask stand above `Pool`, which must yet hand calls to them. So they
are registered here, each by a function that imports it when the first such array comes.
"""

import importlib
import warnings

from ._arrays import Adapter, register
from ._arrays.registry import NAMED, NamedPooler
from ._import_hook import after_import


@register("torch", "Tensor")
def _torch() -> Adapter:
    from .torch._adapter import ADAPTER

    return ADAPTER


@register("cupy", "ndarray")
def _cupy() -> Adapter:
    from ._arrays.cupy import ADAPTER

    return ADAPTER


@register("jax", "Array")
@register("jax.core", "Tracer")
def _jax() -> Adapter:
    from ._jax import ADAPTER

    return ADAPTER


@register("dask.array", "Array")
def _dask() -> Adapter:
    from ._dask import ADAPTER

    return ADAPTER


def _xarray() -> NamedPooler:
    from ._xarray import pool_named

    return pool_named


NAMED["xarray", "DataArray"] = _xarray


def serve_exported_programs() -> None:
    """Give XLA its handler as soon as JAX is there: an exported program brings no array here."""
    after_import("jax", _load_jax_front)


def _load_jax_front() -> None:
    """A failure must not stop an import. The first JAX array to be pooled tries again."""
    try:
        importlib.import_module("._jax", __package__)
    except ImportError:
        pass  # this JAX is too old, which matters only to a program that pools its arrays
    except Exception as error:
        warnings.warn(f"poolkit could not register with JAX: {error}", RuntimeWarning, stacklevel=1)
