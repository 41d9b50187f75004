"""A job as a call through XLA's FFI. Importing this registers the call's targets with XLA.

A program that is compiled here reserves its scratch as one more result, which nobody reads. So on a
GPU it allocates nothing, and can be recorded in XLA's command buffers. An exported program cannot
know what its plans will need on another machine or under another release. It has a target of its
own, which borrows scratch as it runs.
"""

# mypy: allow-untyped-calls

import ctypes
import functools
from typing import Any

import jax
import numpy
from jax.interpreters import mlir

from poolkit._arrays.base import Array
from poolkit._native.launches import NEVER
from poolkit._plan.plan import HOT_SHAPES
from poolkit._plans import device_at
from poolkit._problem.jobs import Job

from . import description, handler
from .miss import dense_plan

TARGET, EXPORTED_TARGET = "poolkit", "poolkit_exported"

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""JAX's names for them, and XLA's."""


def lower(platform: str, context: Any, *operands: Any, job: Job) -> Any:
    if context.module_context.lowering_parameters.for_export:
        _allow_export()
        target, scratch = EXPORTED_TARGET, 0
    else:
        target, scratch = TARGET, _prepare(job, platform)
    return mlir.lower_fun(functools.partial(_ffi_call, target, job, scratch))(context, *operands)


def _allow_export() -> None:
    """JAX exports only the targets that it lists as stable, and has no public way to add one."""
    from jax._src.export import _export

    _export._CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(EXPORTED_TARGET)


def _prepare(job: Job, platform: str) -> int:
    """Compile the job for each kind of device, and give the most scratch that any needs."""
    if platform == "cpu":
        plan = dense_plan(job, None, 1)
        plan.prepare()
        return plan.scratch
    devices = reversed(jax.local_devices(backend="gpu"))
    gpus = {device.device_kind: device.local_hardware_id for device in devices}.values()
    plans = [dense_plan(job, gpu, device_at(gpu).align) for gpu in gpus]
    for plan in plans:
        # A command buffer replays the kernels that it recorded, so the plan would never get hot.
        if plan.table.hot_calls != NEVER:
            plan.compile(HOT_SHAPES)
    return max(plan.scratch for plan in plans)


def _ffi_call(target: str, job: Job, scratch_bytes: int, *inputs: Array) -> list[Array]:
    results = [jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy) for spec in job.outputs]
    if all(0 in result.shape for result in results):
        # XLA cannot record a call that launches nothing.
        return [jax.numpy.zeros(result.shape, result.dtype) for result in results]
    scratch = jax.ShapeDtypeStruct((max(scratch_bytes, 1),), numpy.uint8)
    call = jax.ffi.ffi_call(target, [*results, scratch])
    return list(call(*inputs, job=description.describe(job))[:-1])


def _register() -> None:
    for platform in PLATFORMS.values():
        on_gpu = platform != "cpu"
        for target in TARGET, EXPORTED_TARGET:
            address = handler.address(on_gpu, recorded=on_gpu and target == TARGET)
            capsule = jax.ffi.pycapsule(ctypes.c_void_p(address))
            jax.ffi.register_ffi_target(target, capsule, platform=platform)


_register()
