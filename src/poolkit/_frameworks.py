"""Says which adapter takes each framework's arrays.

The adapters of PyTorch, JAX and Dask stand above `Pool`, which must yet hand calls to them. So they
are registered here, each by a function that imports it when the first such array comes.
"""

from ._arrays import Adapter, register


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
