"""A pool with a prologue in a JAX program, and its gradients."""

# mypy: allow-untyped-calls

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax

from poolkit._arrays.base import Array
from poolkit._problem.prologue import FusedForward

from .primitive import run, sharding_for


def forward(job: FusedForward, x: Array, operands: Sequence[Array]) -> list[Array]:
    """y, and the indices if the job has them."""
    inputs = [x]
    for operand, spec in zip(operands, job.prologue.arrays, strict=True):
        # Reshaping and resharding here lets JAX bring each gradient back to its operand's form.
        operand = operand.reshape(spec.shape)
        sharding = sharding_for(x, spec.shape)
        if sharding.spec != jax.typeof(operand).sharding.spec:
            operand = jax.reshard(operand, sharding)
        inputs.append(operand)
    if not job.problem.reduction.row.differentiable:
        return run(job, *jax.lax.stop_gradient(_varying_alike(inputs)))
    return list(_differentiable(job, *_varying_alike(inputs)))


def _varying_alike(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, the arrays as varying between all the devices that any of them does."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(sorted(frozenset().union(*axes) - own)) for own in axes]
    pairs = zip(arrays, missing, strict=True)
    return [jax.lax.pcast(array, more, to="varying") if more else array for array, more in pairs]


def _train(job: FusedForward, *primals: Any) -> Any:
    inputs, trained = [primal.value for primal in primals], replace(job, train=True)
    outputs = run(trained, *inputs)
    gradient = job.gradient(of_operands=any(primal.perturbed for primal in primals[1:]))
    kept = trained.kept(gradient, [*inputs, *outputs])
    # Residuals are arrays, so their structure is what says which gradients are wanted.
    return outputs[: len(job.outputs)], (kept, () if gradient.of_operands else None)


def _pull(job: FusedForward, residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    (kept, wanted), dy = residuals, cotangents[0]
    if isinstance(dy, jax.custom_derivatives.SymbolicZero) or 0 in dy.shape:
        return (None,) * len(job.inputs)
    dx, *others = run(job.gradient(wanted is not None), dy, *kept)
    return dx, *others, *[None] * (len(job.prologue.arrays) - len(others))


_differentiable: Any = jax.custom_vjp(run, nondiff_argnums=(0,))
_differentiable.defvjp(_train, _pull, symbolic_zeros=True)
