"""cuDNN's handles and descriptors in a long-running process, and at its end."""

import json
import os
import sys

import pytest
from robustness.scripts import run

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# With bare addresses, no framework's pool hides a leak and the handle brings its own scratch.
LAYER = """
    import os
    from poolkit import cudnn
    from poolkit._gpu.runtime import driver
    from poolkit.cudnn import api

    device = os.environ["DEVICE"]
    on_gpu = device != "cpu"
    shape = (1, 16, 64, 64) if on_gpu else (1, 1, 8, 8)
    if on_gpu:
        driver.call("cuCtxSetCurrent", driver.call("cuDevicePrimaryCtxRetain", 0))
        addresses = [int(driver.call("cuMemAlloc", 1 << 20)) for _ in range(4)]
    else:
        buffers = numpy.zeros((4, 64), "float32")
        addresses = [buffer.ctypes.data for buffer in buffers]

    def make():
        pool = cudnn.PoolingDescriptor("max", 1, (3, 3), 1, 2)
        large = cudnn.TensorDescriptor("float", shape)
        small = cudnn.TensorDescriptor("float", pool.output_dims(large))
        tensors = [each.bind(at) for each, at in zip([small, small, large, large], addresses)]
        return cudnn.Handle(device), pool, tensors
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounts")
@pytest.mark.parametrize("device", DEVICES)
def test_100_000_calls_and_lifetimes_leave_memory_flat(tmp_path, device):
    code = """
    import gc, json, re

    def live_and_die(turn):
        \"""Ten lifetimes, of every kind and with every ending.\"""
        handle, pool, tensors = make()
        pool.backward(handle, *tensors)
        with cudnn.ActivationDescriptor("elu", 1, turn / 7), cudnn.Handle(device):
            cudnn.FilterDescriptor("float", "nchw", (turn + 1, 3, 3, 3)).destroy()
        tensor = api.createTensorDescriptor()
        api.setTensor4dDescriptor(tensor, 0, 0, turn + 1, 2, 3, 4)
        api.destroyTensorDescriptor(tensor)
        api.destroyPoolingDescriptor(api.createPoolingDescriptor())
        api.destroy(api.create(device))

    def serve(turns):
        for turn in turns:
            live_and_die(turn)
            for _ in range(5):
                pool.forward(handle, tensors[2], tensors[0])
                pool.backward(handle, *tensors)
        gc.collect()
        if on_gpu:
            driver.call("cuCtxSynchronize")
        with open("/proc/self/status") as status:
            kib = int(re.search(r"VmRSS:\\s*(\\d+)", status.read())[1])
        return len(gc.get_objects()), kib, *(device_memory() if on_gpu else (0, 0))

    def device_memory():
        reserved = driver.bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
        pooled = driver.call("cuMemPoolGetAttribute", cudnn._gpu.scratch_pool(0), reserved)
        return int(pooled), -driver.call("cuMemGetInfo")[0]

    handle, pool, tensors = make()
    names, call = set(), driver.call
    driver.call = lambda name, *arguments: names.add(name) or call(name, *arguments)
    serve(range(1))
    driver.call = call
    assert not on_gpu or "cuMemAllocFromPoolAsync" in names, "no call needed scratch"
    used = [serve(range(first, first + 500)) for first in range(0, 10_500, 500)]
    print(json.dumps(numpy.diff(used, axis=0).T.tolist()))
    """
    objects, kib, pooled, on_device = json.loads(run(tmp_path, LAYER + code, DEVICE=device))
    assert len(kib) == 20 and sum(objects) < 500 and sum(kib) < 2000, (objects, kib)
    assert not any(pooled), pooled
    # The GPU's free memory is every process's, and parallel tests take gigabytes of it meanwhile.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        assert sum(growth > 0 for growth in on_device) < 5, on_device


@pytest.mark.parametrize("device", DEVICES)
def test_exit_with_live_handles_and_descriptors(tmp_path, device):
    code = """
    import atexit, threading
    from poolkit.compat import cupy as helpers

    def serve(handle, pool, tensors):
        while True:
            pool.backward(handle, *tensors)
            served.set()

    handle, pool, tensors = make()
    atexit.register(lambda: print(pool.backward(handle, *tensors), handle.is_initialized))
    integers = api.create(device), api.createTensorDescriptor(), helpers.get_handle()
    cycle = [make(), helpers.create_pooling_descriptor((2, 2), (2, 2), (0, 0), 0)]
    cycle.append(cycle)
    served = threading.Event()
    threading.Thread(target=serve, args=make(), daemon=True).start()
    served.wait(60)
    """
    assert run(tmp_path, LAYER + code, DEVICE=device) == "None True"
