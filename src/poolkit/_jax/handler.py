"""A job as a call through XLA's FFI, and the handler that runs its plan on XLA's stream."""

# mypy: allow-untyped-calls

import ctypes
import hashlib
from typing import Any

import jax
import numpy

from poolkit._arrays.base import Array
from poolkit._plan import Plan
from poolkit._plans import device_at
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.jobs import Job
from poolkit._problem.layout import alignment, dense_strides

from . import abi, gate

_TARGET = "poolkit"

PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
"""JAX's names for them, and XLA's."""

# A program names its job by the platform and a digest of the job's text. That means the same in
# every process, so JAX's persistent cache stays right. None is forgotten: a program may yet run.
_jobs: dict[bytes, Job] = {}
_plans: BoundedCache[tuple[bytes, int | None, int], Plan] = BoundedCache(4096)


def ffi_call(platform: str, *inputs: Array, job: Job) -> list[Array]:
    """The job's outputs. Its scratch is one more result, which XLA allocates and nobody reads."""
    gpu = None if platform == "cpu" else jax.local_devices(backend="gpu")[0].local_hardware_id
    name = f"{platform}:{hashlib.sha256(repr(job).encode()).hexdigest()}"
    _jobs[name.encode()] = job
    plan = _plan(name.encode(), gpu, device_at(gpu).align)
    plan.prepare()
    results = [jax.ShapeDtypeStruct(spec.shape, spec.dtype.numpy) for spec in job.outputs]
    scratch = jax.ShapeDtypeStruct((max(plan.scratch, 1),), numpy.uint8)
    return list(jax.ffi.ffi_call(_TARGET, [*results, scratch])(*inputs, job=name)[:-1])


def _plan(name: bytes, gpu: int | None, align: int) -> Plan:
    plan = _plans.get((name, gpu, align))
    if plan is None:
        job = _jobs.get(name)
        if job is None:
            raise LookupError(
                "this program was lowered in another process, but must be lowered in this one too"
            )
        strides = [
            dense_strides(shape, range(len(shape)), dtype.size)
            for _, shape, dtype in (*job.inputs, *job.outputs)
        ]
        plan = _plans.keep((name, gpu, align), Plan(job, strides, device_at(gpu), align))
    return plan


def _handle(frame: Any) -> None:
    name = abi.attribute(frame)
    *buffers, scratch = abi.buffers(frame)
    addresses = [buffer.data for buffer in buffers]
    gpu, stream = (None, 0) if name.startswith(b"cpu") else (abi.gpu(frame), abi.stream(frame))
    plan = _plan(name, gpu, alignment([*addresses, scratch.data], device_at(gpu).align))
    if plan.scratch > scratch.dims[0]:
        raise RuntimeError(
            f"the program has {scratch.dims[0]} bytes of scratch, but needs {plan.scratch} on "
            "this device: compile it in a process whose first GPU is of this kind"
        )
    plan.run(addresses, scratch.data, stream)


_capsule = jax.ffi.pycapsule(ctypes.c_void_p(gate.open_to(_handle)))
for _platform in PLATFORMS.values():
    jax.ffi.register_ffi_target(_TARGET, _capsule, platform=_platform)
