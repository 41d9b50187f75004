"""JAX arrays, which only XLA may read or allocate: every call becomes part of a program."""

# mypy: allow-untyped-calls

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import jax
import numpy
from jax.sharding import NamedSharding, PartitionSpec

from poolkit import _engine
from poolkit._arrays import Adapter
from poolkit._arrays.base import Array, is_number
from poolkit._pool import Pool
from poolkit._problem.arguments import check_like
from poolkit._problem.dtypes import INT32, DType, as_dtype
from poolkit._problem.jobs import Forward, Indices
from poolkit._problem.layout import Layout, dense
from poolkit._problem.prologue import FusedForward, vjp_gradients
from poolkit._problem.unpool import Unpool
from poolkit._problem.versions import require

require("jax", jax.__version__, "0.10")

from . import fused, primitive  # noqa: E402 (an older JAX fails in this import)


def _narrowed(dtype: DType) -> DType:
    """The dtype's 32-bit form, unless `jax_enable_x64` is set."""
    return as_dtype(jax.dtypes.canonicalize_dtype(dtype.numpy), "dtype")


def _job(pool: Pool, x: Array, train: bool = False) -> Forward:
    if not all(isinstance(size, int) for size in x.shape):
        raise TypeError(f"x has shape {x.shape}, but its sizes must be numbers and not symbols")
    job = pool._forward(x.shape, as_dtype(x.dtype, "x's dtype"), train)
    problem = replace(job.problem, result=_narrowed(job.problem.result))
    problem.check_constants()
    if not job.indices:
        return Forward(problem)
    dtype = _narrowed(job.indices.dtype)
    if dtype is INT32 and math.prod(axis.size for axis in problem.axes) > INT32.largest + 1:
        raise ValueError(
            f"return_indices is True for x of shape {x.shape}, but such indices do not fit "
            "int32: set jax_enable_x64"
        )
    return Forward(problem, Indices(dtype=dtype))


def _sharded_for(array: Array, out_shape: tuple[int, ...]) -> Array:
    """The array, gathered along each dimension whose explicit sharding does not divide the output.

    An output is sharded as the input is. Resharding first lets JAX give the gradient the sharding
    of the original array.
    """
    sharding = jax.typeof(array).sharding
    partitions = list(sharding.spec)
    for dim, mesh_axes in enumerate(sharding.spec):
        shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(mesh_axes))
        if out_shape[dim] % shards:
            partitions[dim] = None
    if partitions == list(sharding.spec):
        return array
    return jax.reshard(array, NamedSharding(sharding.mesh, PartitionSpec(*partitions)))


# Under `jit`, a repeated call outside any program skips all of the Python above.
@functools.partial(jax.jit, static_argnums=0)
def _pool(pool: Pool, x: Array) -> Any:
    job = _job(pool, x)
    outputs = primitive.forward(job, _sharded_for(x, job.problem.out_shape))
    return tuple(outputs) if pool.return_indices else outputs[0]


@functools.partial(jax.jit, static_argnums=0)
def _fused_pool(pool: Pool, x: Array, operands: Mapping[str, Array]) -> Any:
    plain, prologue = _job(pool, x), pool._fused_forward({"x": x, **operands}).prologue
    job = FusedForward.of(plain, prologue)
    x = _sharded_for(x, job.problem.out_shape)
    return job.results(fused.forward(job, x, [operands[each.name] for each in prologue.arrays]))


def _refuse_out(out: Array | None) -> None:
    if out is not None:
        raise TypeError("out is given, but JAX arrays cannot be written in place: use the result")


class JaxAdapter(Adapter):
    kind = "JAX array"

    def takes_over(self, array: Array) -> bool:
        return True

    def pool(self, pool: Pool, x: Array, out: Array | None) -> Any:
        _refuse_out(out)
        return _pool(pool, x)

    def fused(self, pool: Pool, x: Array, operands: Mapping[str, Array], out: Array | None) -> Any:
        _refuse_out(out)
        return _fused_pool(pool, x, operands)

    def operand(self, value: Any, x: Array) -> Any:
        """A NumPy array becomes a JAX array too, as it does in JAX's own functions."""
        if is_number(value):
            return jax.numpy.asarray(float(value))
        return jax.numpy.asarray(value) if type(value) is numpy.ndarray else value

    def vjp(self, pool: Pool, x: Array) -> tuple[Any, Callable[..., Array]]:
        return self._vjp(pool, _pool, x)

    def fused_vjp(
        self, pool: Pool, x: Array, operands: Mapping[str, Array]
    ) -> tuple[Any, Callable[..., Any]]:
        return self._vjp(pool, _fused_pool, x, operands)

    def _vjp(
        self, pool: Pool, function: Callable[..., Any], x: Array, *operands: Mapping[str, Array]
    ) -> tuple[Any, Callable[..., Any]]:
        spec = _job(pool, x, train=True).outputs[0]
        has_indices: Any = pool.return_indices
        layer = functools.partial(function, pool)
        y, pull_back, *indices = jax.vjp(layer, x, *operands, has_aux=has_indices)

        def backward(dy: Array, *, out: Array | None = None) -> Any:
            _refuse_out(out)
            _engine.check_kind(self, dy, "dy", "x")
            check_like("dy", dy.dtype, dy.shape, spec.dtype.numpy, spec.shape)
            dx, *others = pull_back(dy)
            found = {name: each[name] for each in others for name in each if name != "where"}
            return vjp_gradients(dx, found)

        result = (y, *indices) if has_indices else y
        return result, backward

    def unpool(self, job: Unpool, y: Array, indices: Array, check: bool | None) -> Array:
        traced = isinstance(indices, jax.core.Tracer)
        if traced and check:
            raise ValueError("check_indices is True, but traced indices have no values to check")
        if check is None:
            check = not traced and self.gpu(indices) is None
        if check and 0 not in job.shape:
            # Even indices that a program closes over can be read now.
            with jax.ensure_compile_time_eval():
                job.check_indices(self.extremes(indices))
        # Under `shard_map` a result varies between devices as the first input does.
        of_indices = jax.typeof(indices).manual_axis_type.varying
        missing = of_indices - jax.typeof(y).manual_axis_type.varying
        if missing:
            y = jax.lax.pcast(y, tuple(sorted(missing)), to="varying")
        return primitive.run(job, _sharded_for(y, job.out_shape), indices)[0]

    def adopt(self, array: Any, name: str) -> NoReturn:
        raise TypeError(
            f"{name} is a JAX array, which only poolkit's own functions and Pool take: "
            f"pass numpy.asarray({name})"
        )

    def check_output(self, array: Any, name: str) -> NoReturn:
        raise TypeError(f"{name} is a JAX array, which cannot be written in place")

    # The rest lets `Pool.explain` make a plan. None of it runs a kernel.

    def stand_in(self, array: Any) -> Array:
        return array

    def layout(self, array: Array, name: str) -> Layout:
        return dense(array.shape, range(array.ndim), as_dtype(array.dtype, f"{name}'s dtype"))

    def gpu(self, array: Array) -> int | None:
        traced = isinstance(array, jax.core.Tracer)
        device = next(iter(jax.local_devices() if traced else array.sharding.addressable_devices))
        return None if device.platform == "cpu" else int(device.local_hardware_id)

    def address(self, array: Array) -> int:
        """A plan needs only the address's alignment, and XLA's buffers are fully aligned."""
        return 0

    def allocator(self, layout: Layout, gpu: int | None) -> Callable[[], Array]:
        return functools.partial(jax.numpy.empty, layout.shape, layout.dtype.numpy)


ADAPTER = JaxAdapter()
