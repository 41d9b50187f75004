"""The passes of unpooling."""

import math
from collections.abc import Sequence

from poolkit._gpu.schedules import planes
from poolkit._problem.dtypes import DTYPES, INT32, INT64
from poolkit._problem.layout import innermost
from poolkit._problem.unpool import Unpool, UnpoolBackward
from poolkit._rules.unpool import Claim, Fill, Gather, GatherLast, Place, Plane

from .lowering import lower
from .program import Buffer, Buffers, Program


@lower.register
def _unpool(job: Unpool, program: Program, buffers: Buffers) -> None:
    if not program.device.target.is_gpu or _fits_blocks(job, program):
        places, x = indexed(job.dims, "x", buffers["x"])
        program.map(Place(job.index_dtype, places), job.shape, job.dims, **buffers | {"x": x})
        return
    owners = _owners(job, program, buffers["indices"])
    plane, y = indexed(job.dims, "y", buffers["y"])
    rule = Gather(owners.layout.dtype, plane)
    program.map(rule, job.out_shape, indices=owners, y=y, gathered=buffers["x"])


@lower.register
def _unpool_backward(job: UnpoolBackward, program: Program, buffers: Buffers) -> None:
    unpool, indices = job.unpool, buffers["indices"]
    values, dx = indexed(unpool.dims, "dx", buffers["dx"])
    operands = {"indices": indices, "dx": dx, "gathered": buffers["dy"]}
    owners = None
    if not (job.every_source or program.device.target.is_gpu):
        program.map(GatherLast(unpool.index_dtype, values), unpool.shape, unpool.dims, **operands)
        return
    if not job.every_source:
        owners, operands["owners"] = indexed(
            unpool.dims, "owners", _owners(unpool, program, indices)
        )
    rule = Gather(unpool.index_dtype, values, owners)
    program.map(rule, unpool.shape, unpool.dims if owners else (), **operands)


def _sources(job: Unpool) -> int:
    return math.prod(job.shape[dim] for dim in job.dims)


def _fits_blocks(job: Unpool, program: Program) -> bool:
    inner = innermost(job.shape, program.order)
    return planes.gains(
        _sources(job), 1 if inner is None or inner in job.dims else job.shape[inner]
    )


def _owners(job: Unpool, program: Program, indices: Buffer) -> Buffer:
    """For each place of x, the flat position of the last source that names it, or -1."""
    owners = program.temporary(job.out_shape, INT32 if _sources(job) < 1 << 31 else INT64)
    program.map(Fill(owners.layout.dtype), job.out_shape, owners=owners)
    plane, across = indexed(job.dims, "owners", owners)
    rule = Claim(job.index_dtype, plane)
    program.map(rule, job.shape, job.dims, indices=indices, owners=across)
    return owners


def indexed(dims: Sequence[int], name: str, buffer: Buffer) -> tuple[Plane, Buffer]:
    """Split a buffer into `dims`, which a rule indexes, and the others."""
    shape, strides, dtype = buffer.layout
    # Elements only move, and x86's masked load of a float stalls on each miss of the cache.
    dtype = DTYPES[f"int{dtype.bits}"] if dtype.is_float else dtype
    plane = Plane.of(name, dtype, [shape[d] for d in dims], [strides[d] for d in dims])
    across = tuple(0 if dim in dims else stride for dim, stride in enumerate(strides))
    return plane, buffer._replace(layout=buffer.layout._replace(strides=across))
