"""The CUDA driver, through each GPU's primary context: the one that the frameworks use."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

_LOG_BYTES = 4096


class DriverError(RuntimeError):
    """A call to the CUDA driver failed."""


@functools.cache
def bindings() -> Any:
    """`cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise ImportError(
            "poolkit needs cuda-bindings to use a GPU: install it, or poolkit's 'cuda' extra"
        ) from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise DriverError(
            f"poolkit found no NVIDIA driver ({error}): install version 580 or later, "
            "or 525 or later with cuda-bindings 12"
        ) from None
    if status:
        raise DriverError(
            f"the NVIDIA driver did not start ({status.name}): see that nvidia-smi lists a GPU, "
            "that CUDA_VISIBLE_DEVICES admits it, and that workers are spawned and not forked"
        )
    return driver


def call(name: str, *arguments: Any) -> Any:
    """A driver function's result, with its status checked."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def device_count() -> int:
    """The number of GPUs, which is 0 where there is no driver."""
    try:
        return int(call("cuDeviceGetCount"))
    except (ImportError, DriverError):
        return 0


def attribute(gpu: int, name: str) -> int:
    which = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, gpu))


def device_name(gpu: int) -> str:
    return str(call("cuDeviceGetName", 256, gpu).split(b"\0")[0].decode())


@functools.cache
def context(gpu: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", gpu)


@contextlib.contextmanager
def current(gpu: int) -> Iterator[None]:
    """Make the GPU's context this thread's for a while."""
    call("cuCtxPushCurrent", context(gpu))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextlib.contextmanager
def outside_captures() -> Iterator[None]:
    """Keep this thread's calls from spoiling a CUDA graph that any thread is capturing."""
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)


def load(gpu: int, symbol: str, ptx: bytes) -> int:
    """The function in a new module. That is never unloaded, since a CUDA graph may hold it."""
    driver, log = bindings(), bytearray(_LOG_BYTES)
    options = [
        driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
        driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    ]
    with current(gpu), outside_captures():
        try:
            module = call("cuModuleLoadDataEx", ptx + b"\0", 2, options, [log, _LOG_BYTES])
        except DriverError as error:
            reason = log.split(b"\0")[0].decode(errors="replace")
            raise DriverError(f"{error}: {reason}") from None
        function = call("cuModuleGetFunction", module, symbol.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(
            "cuFuncSetAttribute",
            function,
            limit,
            attribute(gpu, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
    return int(function)


def address(name: str) -> int:
    """Where a function of CUDA 12's driver interface is, for native code to call."""
    return int(call("cuGetProcAddress", name.encode(), 12000, 0)[0])


def status_name(status: int) -> str:
    return str(call("cuGetErrorName", bindings().CUresult(status)).decode())


def is_capturing(gpu: int, stream: int) -> bool:
    """Whether work on a stream is being recorded in a CUDA graph."""
    with current(gpu):
        # The default stream answers with an error while another is captured.
        failed, capturing = bindings().cuStreamIsCapturing(bindings().CUstream(stream))
    return bool(failed or capturing)
