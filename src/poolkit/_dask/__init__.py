"""Dask arrays, pooled lazily block by block."""

import math
from typing import Any, NoReturn

import dask
import numpy

from poolkit._arrays import Adapter, adapter_for
from poolkit._arrays.base import Array
from poolkit._pool import Pool
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.versions import require

require("dask", dask.__version__, "2025.1")  # type: ignore[attr-defined]

from .graph import Graph  # noqa: E402 (an older Dask fails in this import)


def _check(x: Array) -> None:
    if any(map(math.isnan, x.shape)):
        raise ValueError(
            f"x has shape {x.shape}, but its chunks' sizes must be known: "
            "call x.compute_chunk_sizes() first"
        )
    # What the workers would refuse, such as masked chunks, is refused now.
    adapter_for(x._meta).adopt(x._meta, "x")


def _refuse(what: str, name: str) -> NoReturn:
    raise TypeError(
        f"{name} is a Dask array, but {what} cannot be lazy: pass {name}.compute() instead"
    )


class DaskAdapter(Adapter):
    kind = "Dask array"

    def takes_over(self, array: Array) -> bool:
        return True

    def pool(self, pool: Pool, x: Array, out: Array | None) -> Any:
        if out is not None:
            raise TypeError("out is given, but x is a Dask array: use the result's store method")
        _check(x)
        job = pool._forward(tuple(map(int, x.shape)), as_dtype(x.dtype, "x's dtype"))
        outputs = Graph(job, x).outputs()
        return tuple(outputs) if pool.return_indices else outputs[0]

    def vjp(self, pool: Pool, x: Array) -> NoReturn:
        _refuse("vjp", "x")

    def unpool(self, job: Any, y: Array, indices: Array, check: bool | None) -> NoReturn:
        _refuse("max_unpool", "y")

    def adopt(self, array: Any, name: str) -> NoReturn:
        _refuse("this call", name)

    def check_output(self, array: Any, name: str) -> NoReturn:
        _refuse("this call", name)

    def stand_in(self, array: Any) -> Array:
        _check(array)
        return numpy.empty_like(array._meta, shape=array.chunksize)


ADAPTER = DaskAdapter()
