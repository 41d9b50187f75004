"""Runs a GPU handle's calls on the stand-in driver, with the CPU's kernels in place of a GPU's."""

import contextlib
import ctypes
import sys
from pathlib import Path

import numpy
from support.descriptors import expect
from support.library import Library

from poolkit import cudnn
from poolkit._library import planner
from poolkit._plans import plan_for
from poolkit.cudnn import _operation


def main():
    lib, driver, planned = Library(Path(sys.argv[1])), ctypes.CDLL("libcuda.so.1"), []

    def state(name):
        return ctypes.c_int64.in_dll(driver, name)

    def plan_on_cpu(job, strides, gpu, align):
        planned.append((gpu, align))
        return plan_for(job, strides, None, 1)

    planner.plan_for, planner.scratch_pool = plan_on_cpu, lambda gpu: 7000 + gpu
    planner.driver.current = planner.driver.outside_captures = contextlib.nullcontext
    _operation.check_side = lambda *_: None

    state("context").value = 201
    with expect("NOT_SUPPORTED", "primary one of GPU 1"):
        lib.new("")
    state("context").value = 101
    handle = lib.new("")
    lib.SetStream(handle, 2)
    state("context").value = 100

    layer = cudnn.PoolingDescriptor("max", 1, (3, 3), 1, 1)
    x = numpy.arange(16, dtype="float32").reshape(1, 1, 4, 4)
    dy, memory = numpy.ones_like(x), numpy.zeros(17, "float32")
    for dx in memory[:16], memory[1:], memory[:16]:
        lib.run(handle, layer, x, dy, x, dx.reshape(x.shape))
        assert (dx[-1], dx.sum()) == (4, 16)
    assert planned == [(1, 16), (1, 4)]
    names = "allocations", "frees", "last_pool", "last_stream", "last_context", "context"
    assert [state(name).value for name in names] == [3, 3, 7001, 2, 101, 100]

    state("is_full").value, memory[:] = 1, 0
    with expect("INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "bytes of scratch: STAND_IN_ERROR"):
        lib.run(handle, layer, x, dy, x, memory[:16].reshape(x.shape))
    assert not memory.any()
    print("done")


if __name__ == "__main__":
    main()
