"""Kernels, caches, memory and arguments all have bounds."""

import sys

import numpy
import pytest
from api.common import problem_of
from robustness.scripts import run

from poolkit import Pool
from poolkit._cpu.device import host
from poolkit._ir import cache, compiler
from poolkit._plan import plan
from poolkit._problem.bounded_cache import BoundedCache
from poolkit._problem.jobs import Forward

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounts")


@pytest.mark.parametrize(
    "pool",
    [Pool("max", (3, 3), 2, 1), Pool("avg", (2, 2)), Pool("avg", output_size=(7, 7))],
    ids=repr,
)
def test_200_sizes_compile_at_most_10_kernels(pool, monkeypatch):
    kernels, load = set(), cache.load
    Pool("sum", 2)(numpy.ones(2))  # the native entry and the thread pool are no kernels
    monkeypatch.setattr(plan, "_specialised", BoundedCache(16))
    monkeypatch.setattr(
        cache, "load", lambda *arguments: kernels.add(repr(arguments[:2])) or load(*arguments)
    )
    for height, width in numpy.random.default_rng(0).integers(60, 200, (200, 2)):
        assert (pool(numpy.ones((1, 2, height, width), "float32")) == 1).all()
    assert 0 < len(kernels) <= 10, len(kernels)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_code_does_not_grow_with_the_window(kind, monkeypatch, tmp_path):
    lines, compile = [], compiler.to_object
    monkeypatch.setenv("POOLKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        compiler,
        "to_object",
        lambda text, target: lines.append(text.count("\n")) or compile(text, target),
    )
    for window in (1001, 10**6 + 1, 2**28 + 1):
        y = Pool(kind, window, 1, window // 2)(numpy.ones((5, 5), "float32"))
        assert y.shape == (5, 5) and (y == 1).all()
    assert 0 < max(lines) < 5000


@on_linux
def test_memory_and_plan_caches_stay_flat(tmp_path):
    code = """
    import gc, re

    x = numpy.ones((3000, 8), "float32")

    def serve(first, calls):
        for number in range(first, first + 1100):
            poolkit.avg_pool(x[:2], (2,), divisor=number)
            poolkit.max_pool(x[:number], (2,), out=numpy.empty((number, 4), "float32"))
        for _ in range(calls):
            poolkit.max_pool(x[:2], 2)
        gc.collect()
        with open("/proc/self/status") as status:
            return len(gc.get_objects()), int(re.search(r"VmRSS:\\s*(\\d+)", status.read())[1])

    (objects, kib), (later_objects, later_kib) = serve(2, 200), serve(1200, 100_000)
    print(later_objects - objects, later_kib - kib)
    """
    objects, kib = map(int, run(tmp_path, code).split())
    # 2,200 more plans were made, each of dozens of objects.
    assert objects < 2200 and kib < 3000


@on_linux
def test_past_the_limits_a_call_is_refused_under_a_2_gb_cap(tmp_path):
    refusals = {
        "max_pool(numpy.ones((1,) * 33), (1,))": "the limit is 32",
        "max_pool(numpy.ones((1,) * 9), (1,) * 9)": "at most 8 are pooled",
        "max_pool(x, 2**40 + 1)": "window is 1099511627777, but must be at most 2**40",
        "max_pool(x, range(1, 10**9))": "window has 999999999 entries",
        "max_pool(x, 2, 2, [range(10**9)])": "padding has 1000000000 entries",
        "adaptive_max_pool(x, range(1, 10**9))": "output_size has 999999999 entries",
        "max_pool(x, 2, 2**64)": "stride is",
        "max_pool(x, 2, 1, 10**30)": "padding is",
        "max_pool(x, (2**30,), 1, 'same', dilation=2**30)": "2**40",
        "max_pool(x, 2, 1, 2**31)": "fewer than 2**60",
        "adaptive_avg_pool(x, 2**31)": "fewer than 2**60",
        "adaptive_avg_pool(x, 2**63)": "output_size is",
        "max_unpool(x, x.astype(int), 2**31)": "fewer than 2**60",
        "max_pool(x, 2, 1, 10**6)": "Unable to allocate",
        "adaptive_max_pool(x, 10**6)": "Unable to allocate",
        "max_unpool(x, x.astype(int), 10**6)": "Unable to allocate",
    }
    code = f"""
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    x = numpy.ones((4, 4))
    from poolkit._ir import compiler
    to_object, compiler.to_object = compiler.to_object, None
    for call in {list(refusals)}:
        try:
            eval("poolkit." + call)
        except (ValueError, MemoryError) as error:
            print(error)
    compiler.to_object = to_object
    check()
    """
    output = run(tmp_path, code, OPENBLAS_NUM_THREADS=1, POOLKIT_CACHE_DIR=tmp_path)
    for message, expected in zip(output.splitlines(), refusals.values(), strict=True):
        assert expected in message


def test_the_limits_themselves_are_allowed():
    x = numpy.arange(256.0).reshape((1,) * 24 + (2,) * 8)
    assert Pool("max", (2,) * 8)(x).item() == 255
    assert Pool("sum", 2**40, 2**40, [(2**39, 2**39)])(numpy.ones(3)).tolist() == [3]


def test_a_shared_kernel_gives_the_bits_of_a_specialised_one():
    x = numpy.random.default_rng(0).normal(size=(3, 45, 67)).astype("float32")
    for pool in (
        Pool("avg", (3, 3), 1, 1),
        Pool("avg", output_size=(1, 1)),
        Pool("sum", (1, 31), 1),
    ):
        job, results = Forward(problem_of(pool, x)), set()
        y = numpy.empty(job.problem.out_shape, "float32")
        ready = plan.Plan(job, [x.strides, y.strides], host())
        scratch = numpy.empty(ready.scratch, "uint8")
        for allowed in (0, 1):
            plan.forget_shapes()
            ready.compile(allowed)
            y[...] = allowed
            ready.run([x.ctypes.data, y.ctypes.data], scratch.ctypes.data)
            results.add(y.tobytes())
        assert len(results) == 1, pool
