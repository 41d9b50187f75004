"""The native code that starts a GPU kernel."""

import functools

from poolkit._ir.values import Value, compare
from poolkit._native.function import Function, Record, compiled
from poolkit._native.launches import Launch

from . import driver

DRIVER_FUNCTIONS = "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernel"


def _start(f: Function, address: Value, words: Value, stream: Value) -> Value:
    launch, context, parameters = Record(address, Launch), f.words(1), f.words(1)
    context[0] = 0
    parameters[0] = words  # the kernel's one parameter is all its words, by value
    f.invoke("cuCtxGetCurrent", context.address)
    elsewhere = compare("ne", context[0], launch.context)
    with f.when(elsewhere):
        refusal = f.status("cuCtxPushCurrent", launch.context)
        with f.when(compare("ne", refusal, 0)):
            f.leave(refusal)
    shape = launch.end, 1, 1, launch.threads, 1, 1, launch.shared_bytes
    status = f.status("cuLaunchKernel", launch.code, *shape, stream, parameters.address, 0)
    with f.when(elsewhere):
        f.invoke("cuCtxPopCurrent", context.address)
    return status


@functools.cache
def start() -> int:
    """The address of a GPU launch's `start`."""
    return compiled("gpu_start", _start, {name: driver.address(name) for name in DRIVER_FUNCTIONS})
