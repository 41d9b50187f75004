"""Dask arrays, pooled lazily block by block."""

# mypy: allow-untyped-calls

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import dask.array
import numpy

from poolkit._arrays import Adapter, adapter_for
from poolkit._arrays.base import Array
from poolkit._engine import check_kind
from poolkit._pool import Pool
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.versions import require

require("dask", dask.__version__, "2025.1")  # type: ignore[attr-defined]

from .graph import Graph  # noqa: E402 (an older Dask fails in this import)


def _check(x: Array, name: str = "x") -> None:
    if any(map(math.isnan, x.shape)):
        raise ValueError(
            f"{name} has shape {x.shape}, but its chunks' sizes must be known: "
            f"call {name}.compute_chunk_sizes() first"
        )
    # What the workers would refuse, such as masked chunks, is refused now.
    adapter_for(x._meta).adopt(x._meta, name)


def _refuse(what: str, name: str) -> NoReturn:
    raise TypeError(
        f"{name} is a Dask array, but {what} cannot be lazy: pass {name}.compute() instead"
    )


def _refuse_out(out: Array | None) -> None:
    if out is not None:
        raise TypeError("out is given, but x is a Dask array: use the result's store method")


def _chunked_as(x: Array, operand: Array) -> Array:
    """An operand with x's chunks along the dimensions in which it has x's size."""
    sizes = zip(operand.shape[::-1], x.shape[::-1], x.chunks[::-1], strict=False)
    chunks = [along if size == full != 1 else -1 for size, full, along in sizes]
    return operand.rechunk(dict(zip(reversed(range(operand.ndim)), chunks, strict=False)))


class DaskAdapter(Adapter):
    kind = "Dask array"

    def takes_over(self, array: Array) -> bool:
        return True

    def pool(self, pool: Pool, x: Array, out: Array | None) -> Any:
        _refuse_out(out)
        _check(x)
        job = pool._forward(tuple(map(int, x.shape)), as_dtype(x.dtype, "x's dtype"))
        outputs = Graph(job, x).outputs()
        return tuple(outputs) if pool.return_indices else outputs[0]

    def fused(self, pool: Pool, x: Array, operands: Mapping[str, Array], out: Array | None) -> Any:
        _refuse_out(out)
        for name, array in {"x": x, **operands}.items():
            _check(array, name)
            check_kind(adapter_for(x._meta), array._meta, f"a chunk of {name}", "one of x")
        job = pool._fused_forward({"x": x, **operands})
        expanded = [each[(None,) * (x.ndim - each.ndim)] for each in operands.values()]
        return job.results(Graph(job, x, expanded).outputs())

    def fused_vjp(self, pool: Pool, x: Array, operands: Mapping[str, Array]) -> NoReturn:
        _refuse("vjp", "x")

    def operand(self, value: Any, x: Array) -> Any:
        """An operand may also be of the kind of x's chunks."""
        _check(x)
        if not isinstance(value, dask.array.Array):
            chunks = adapter_for(x._meta)
            value = chunks.operand(value, x._meta)
            if adapter_for(value) is not chunks:
                return value
            value = dask.array.from_array(
                chunks.adopt(value, "scale, shift or where"), asarray=False
            )
        return value if any(map(math.isnan, value.shape)) else _chunked_as(x, value)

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
