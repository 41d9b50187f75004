"""What a handle asks of the CUDA driver: devices, the owner of an address, and scratch."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from poolkit._gpu.runtime import driver

from ._enums import Status
from ._errors import CudnnError, bad_param

_UNKNOWN_MEMORY, _DEVICE_MEMORY = 0, 2

# The driver's default pool gives its memory back at every synchronisation, which makes the next
# allocation as slow as the first. Ours keeps up to this much.
_KEPT_BYTES = 1 << 30


def device_label(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def open_gpu(gpu: int | None) -> int:
    """Check the GPU's ordinal. None means the current context's GPU, or else the first."""
    try:
        count = driver.call("cuDeviceGetCount")
    except (ImportError, driver.DriverError) as error:
        raise CudnnError(Status.NOT_INITIALIZED, str(error)) from None
    if gpu is None:
        status, device = driver.bindings().cuCtxGetDevice()
        gpu = 0 if status else int(device)
    if gpu >= count:
        raise bad_param(f"device is {device_label(gpu)}, but the driver shows {count} GPUs")
    return gpu


@functools.cache
def _pointer_query() -> Callable[[int], Any] | None:
    """The driver's pointer query, if any. No driver is started, since a CPU program may fork."""
    try:
        from cuda.bindings import driver as bindings

        bindings.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    names = "MEMORY_TYPE", "DEVICE_ORDINAL", "IS_MANAGED"
    wanted = [getattr(bindings.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{n}") for n in names]
    return functools.partial(bindings.cuPointerGetAttributes, len(wanted), wanted)


def check_side(address: int, gpu: int | None, name: str) -> None:
    """Refuse an address that the driver knows `gpu` cannot reach. Pinned memory always passes."""
    query = _pointer_query()
    if query is None:
        return
    status, answers = query(address)
    if status:
        return
    memory, ordinal, managed = map(int, answers)
    if managed or memory not in (_UNKNOWN_MEMORY, _DEVICE_MEMORY):
        return
    owner = ordinal if memory == _DEVICE_MEMORY else None
    if owner != gpu:
        raise bad_param(
            f"{name} is at {address:#x} on {device_label(owner)}, "
            f"but the handle is on {device_label(gpu)}"
        )


@functools.cache
def scratch_pool(gpu: int) -> Any:
    """The GPU's stream-ordered memory pool."""
    bindings = driver.bindings()
    properties = bindings.CUmemPoolProps()
    properties.allocType = bindings.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = bindings.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu
    pool = driver.call("cuMemPoolCreate", properties)
    threshold = bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    driver.call("cuMemPoolSetAttribute", pool, threshold, bindings.cuuint64_t(_KEPT_BYTES))
    return pool


@contextlib.contextmanager
def scratch(gpu: int, size: int, stream: int) -> Iterator[int]:
    """The address of `size` bytes for the work that is put on `stream` meanwhile."""
    queue = driver.bindings().CUstream(stream)
    with driver.current(gpu):
        try:
            memory = driver.call("cuMemAllocFromPoolAsync", size, scratch_pool(gpu), queue)
        except driver.DriverError as error:
            status = Status.INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED
            raise CudnnError(status, f"no {size} bytes of scratch: {error}") from None
        try:
            yield int(memory)
        finally:
            driver.call("cuMemFreeAsync", memory, queue)
