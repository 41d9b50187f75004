"""One JAX primitive, whose parameter is a job, and its rules for `jit`, `vmap` and derivatives."""

# mypy: allow-untyped-calls

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from poolkit._arrays.base import Array
from poolkit._problem.jobs import Backward, Forward, Job

from . import lowering

_primitive = Primitive("poolkit")
_primitive.multiple_results = True


def run(job: Job, *inputs: Array) -> list[Array]:
    return list(_primitive.bind(*inputs, job=job))


def forward(job: Forward, x: Array) -> list[Array]:
    if not job.problem.reduction.row.differentiable:
        return run(job, jax.lax.stop_gradient(x))
    # No kernel gives the forward derivative of a pool whose gradient reads x.
    reverse_only = job.problem.residual == "input" and job.problem.result.is_float
    return _reverse_only(job, x) if reverse_only else run(job, x)


_reverse_only: Any = jax.custom_vjp(lambda job, x: run(job, x), nondiff_argnums=(0,))
_reverse_only.defvjp(
    lambda job, x: (run(job, x), x),
    lambda job, x, dy: tuple(run(Backward(job.problem), dy[0], x)),
)


def sharding_for(like: Any, shape: Sequence[int]) -> Any:
    """The explicit sharding of an array or a type, except along dimensions that are cut to 1."""
    like = like if isinstance(like, jax.core.ShapedArray) else jax.typeof(like)
    triples = zip(like.sharding.spec, like.shape, shape, strict=True)
    partitions = [None if size == 1 != full else axes for axes, full, size in triples]
    return like.sharding.update(spec=like.sharding.spec.update(partitions=partitions))


def _abstract(*inputs: Any, job: Job) -> list[Any]:
    """The types of the job's outputs, which are sharded as the first input is."""
    return [
        inputs[0].update(
            shape=shape, dtype=dtype.numpy, weak_type=False, sharding=sharding_for(inputs[0], shape)
        )
        for _, shape, dtype in job.outputs
    ]


def _batch(axis: Any, inputs: Sequence[Array], dims: Sequence[int | None], *, job: Job) -> Any:
    # The batch stays where the first array that has one has it, which saves a transposition.
    dim = next((each for each in dims if each is not None), None)
    if dim is not None:
        job = job.batched(dim, axis.size)
        inputs = [
            jax.numpy.moveaxis(batching.bdim_at_front(array, at, axis.size), 0, dim)
            if at != dim
            else array
            for array, at in zip(inputs, dims, strict=True)
        ]
    return run(job, *inputs), [dim] * len(job.outputs)


def _jvp(inputs: Sequence[Array], tangents: Sequence[Array], *, job: Job) -> Any:
    """Only a job's first input and first output have tangents. The others are positions."""
    if isinstance(job, Forward) and job.problem.residual == "winners":
        trained = run(replace(job, train=True), *inputs)
        outputs, positions = trained[: len(job.outputs)], job.residuals(inputs[0], trained)
    else:
        outputs, positions = run(job, *inputs), inputs[1:]
    derivatives = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in outputs]
    if job.outputs[0].dtype.is_float:
        derivatives[0] = run(job.tangent(), ad.instantiate_zeros(tangents[0]), *positions)[0]
    return outputs, derivatives


def _transpose(cotangents: Sequence[Array], linear: Any, *positions: Array, job: Job) -> Any:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return run(job.transposed(), cotangent, *positions) + [None] * len(positions)


_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_abstract)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
for _platform in lowering.PLATFORMS:
    _lowering = functools.partial(lowering.lower, _platform)
    mlir.register_lowering(_primitive, _lowering, platform=_platform)
