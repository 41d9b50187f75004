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
from poolkit._problem.jobs import Backward, Forward, Job, Select
from poolkit._problem.unpool import Unpool, UnpoolBackward

from . import handler

_primitive = Primitive("poolkit")
_primitive.multiple_results = True


def run(job: Job, *inputs: Array) -> list[Array]:
    return list(_primitive.bind(*inputs, job=job))


def forward(job: Forward, x: Array) -> list[Array]:
    return _reverse_only(job, x) if _reads_input(job) else run(job, x)


def _reads_input(job: Forward | Backward) -> bool:
    """Whether the job's gradient needs x. No kernel gives such a pool's forward derivative."""
    return job.problem.residual == "input" and job.problem.result.is_float


_reverse_only: Any = jax.custom_vjp(lambda job, x: run(job, x), nondiff_argnums=(0,))
_reverse_only.defvjp(
    lambda job, x: (run(job, x), x),
    lambda job, x, dy: tuple(run(Backward(job.problem), dy[0], x)),
)


def _abstract(*inputs: Any, job: Job) -> list[Any]:
    """The types of the job's outputs, which are sharded as the first input is."""
    return [
        inputs[0].update(shape=spec.shape, dtype=spec.dtype.numpy, weak_type=False)
        for spec in job.outputs
    ]


def _batched(job: Any, dim: int, size: int) -> Any:
    """The job on arrays that have one more dimension, at `dim`."""
    if isinstance(job, UnpoolBackward):
        return replace(job, unpool=_batched(job.unpool, dim, size))
    if isinstance(job, Forward | Backward | Select):
        return replace(job, problem=_batched(job.problem, dim, size))
    shape = (*job.shape[:dim], size, *job.shape[dim:])
    dims = tuple(each if each < dim else each + 1 for each in job.dims)
    larger = replace(job, shape=shape, dims=dims)
    larger.check()
    return larger


def _batch(axis: Any, inputs: Sequence[Array], dims: Sequence[int | None], *, job: Job) -> Any:
    # The batch stays where the first array that has one has it, which saves a transposition.
    dim = next((each for each in dims if each is not None), None)
    if dim is not None:
        job = _batched(job, dim, axis.size)
        inputs = [
            jax.numpy.moveaxis(batching.bdim_at_front(array, at, axis.size), 0, dim)
            if at != dim
            else array
            for array, at in zip(inputs, dims, strict=True)
        ]
    return run(job, *inputs), [dim] * len(job.outputs)


def _jvp(inputs: Sequence[Array], tangents: Sequence[Array], *, job: Any) -> Any:
    """Every job but a pool is linear in its first input, and the others are positions."""
    tangent, positions = ad.instantiate_zeros(tangents[0]), inputs[1:]
    if isinstance(job, Forward | Backward) and _reads_input(job):
        raise NotImplementedError(
            "an Lp pool, and a sum or mean that skips NaN, have first derivatives only"
        )
    if isinstance(job, Forward) and job.problem.residual == "winners":
        outputs = run(replace(job, train=True), *inputs)
        positions = outputs[2:] if job.indices else outputs[1:]
        outputs, job = outputs[: len(job.outputs)], Select(job.problem)
    else:
        outputs = run(job, *inputs)
    derivatives = [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in outputs]
    if job.outputs[0].dtype.is_float:
        derivatives[0] = run(job, tangent, *positions)[0]
    return outputs, derivatives


def _transposed(job: Any) -> Job:
    match job:
        case Unpool():
            return UnpoolBackward(job)
        case UnpoolBackward():
            return job.unpool
        case Backward():
            return (Select if job.problem.residual == "winners" else Forward)(job.problem)
    return Backward(job.problem)


def _transpose(cotangents: Sequence[Array], linear: Any, *positions: Array, job: Job) -> Any:
    if isinstance(job, Forward) and job.problem.residual != "nothing":
        raise NotImplementedError("only a sum or a mean that keeps NaN is linear")
    cotangent = ad.instantiate_zeros(cotangents[0])
    return run(_transposed(job), cotangent, *positions) + [None] * len(positions)


_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_abstract)
batching.fancy_primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
for _platform in handler.PLATFORMS:
    _lowering = mlir.lower_fun(functools.partial(handler.ffi_call, _platform))
    mlir.register_lowering(_primitive, _lowering, platform=_platform)
