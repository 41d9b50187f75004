"""Threads, workers, signals and the end of the interpreter."""

import os
import subprocess
import sys

import pytest
from robustness.scripts import run

import poolkit

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's accounts of a process")


def test_eight_threads_call_and_compile_at_once(tmp_path):
    code = """
    import sys, threading
    from concurrent.futures import ThreadPoolExecutor

    sys.setswitchinterval(1e-5)
    barrier = threading.Barrier(8)

    def work(number):
        barrier.wait()
        for turn in range(12):
            check(2 + (number + turn) % 4, rows=1 + turn)
            if turn % 4 == 0:
                check_on_threads()
        return 1

    print(sum(ThreadPoolExecutor(8).map(work, range(8))))
    """
    assert run(tmp_path, code, POOLKIT_CACHE_DIR=tmp_path) == "8"


def test_a_child_forked_while_other_threads_compile_and_pool(tmp_path):
    code = """
    import os, threading, warnings

    warnings.simplefilter("ignore", DeprecationWarning)
    check_on_threads()
    tasks = [lambda: [check(n) for n in range(3, 7)], lambda: [check_on_threads() for _ in "1234"]]
    busy = [threading.Thread(target=task) for task in tasks]
    for thread in busy:
        thread.start()
    for _ in range(3):
        if os.fork() == 0:
            check_on_threads()
            check(7)
            os._exit(0)
        print(os.wait()[1], end="")
    """
    assert run(tmp_path, code, POOLKIT_CACHE_DIR=tmp_path) == "000"


def test_a_child_forked_while_another_thread_loads_the_generator(tmp_path):
    code = """
    import os, sys, threading, warnings

    warnings.simplefilter("ignore", DeprecationWarning)
    threading.Thread(target=check, args=(3,)).start()
    while "poolkit._cpu.device" not in sys.modules:
        pass
    if os.fork() == 0:
        check(3)
        os._exit(0)
    print(os.wait()[1])
    """
    assert run(tmp_path, code) == "0"


def test_a_child_forked_while_another_thread_plans(tmp_path):
    code = """
    import os, threading, time, warnings
    from poolkit._rules.extremum import Extremum

    warnings.simplefilter("ignore", DeprecationWarning)
    check()
    operands, planning = Extremum.operands, threading.Event()

    def slow(rule):  # which a cached property of the stencil calls
        if threading.current_thread() is not threading.main_thread() and not planning.is_set():
            planning.set()
            time.sleep(1)
        return operands.fget(rule)

    Extremum.operands = property(slow)
    threading.Thread(target=check, args=(3,)).start()
    planning.wait()
    if os.fork() == 0:
        check(4)
        os._exit(0)
    print(os.wait()[1])
    """
    assert run(tmp_path, code) == "0"


@on_linux
def test_a_child_that_first_imports_poolkit_after_its_parent_ran_pytorch():
    code = """if True:
    import os, signal, torch

    torch.set_num_threads(2)
    x = torch.ones(4096, 1024).relu().numpy()
    if os.fork() == 0:
        signal.alarm(150)
        import poolkit

        poolkit.set_num_threads(2)
        os._exit(int(poolkit.max_pool(x, 2).min() != 1))
    raise SystemExit(os.wait()[1] != 0)
    """
    assert subprocess.run([sys.executable, "-Wignore", "-c", code]).returncode == 0


@on_linux
@pytest.mark.parametrize("ours", [3, 12])
def test_pytorchs_workers_are_not_ended_and_started_again(tmp_path, ours):
    code = f"""
    import os, torch

    torch.set_num_threads(8)
    poolkit.set_num_threads({ours})
    x, seen = torch.ones(1, 256, 56, 56), []
    for _ in range(20):
        assert poolkit.max_pool(x.relu(), (3, 3), 2, 1).numpy().all()
        seen.append(set(os.listdir("/proc/self/task")))
    print(len(set().union(*seen) - seen[0]))
    """
    assert run(tmp_path, code, OMP_WAIT_POLICY="passive") == "0"


@pytest.mark.parametrize("pytorchs", [1, 3], ids=["own workers", "OpenMP's"])
def test_workers_flush_subnormals_just_when_the_caller_does(tmp_path, pytorchs):
    code = f"""
    import torch

    torch.set_num_threads({pytorchs})
    poolkit.set_num_threads(3)
    x = numpy.full((4096, 1024), 1e-40, "float32")
    for flush in False, True, False:
        torch.set_flush_denormal(flush)
        print(*numpy.unique(poolkit.sum_pool(x, (2, 2)).view("int32") != 0))
    """
    assert run(tmp_path, code).split() == ["True", "False", "True"]


@on_linux
def test_100_000_kernels_take_few_mappings(tmp_path):
    code = """
    import ctypes, pathlib
    from poolkit._ir import compiler
    from poolkit._native import function, linker, loader
    from poolkit._native.host import baseline

    def mappings():
        return len(pathlib.Path("/proc/self/maps").read_bytes().splitlines())

    def emit(f):
        return f.imported("answer")

    # One image with 100,000 tables of imports, each placed anew.
    before = mappings()
    text = function.source(emit, "f", baseline(), ["answer"])
    image = linker.link(compiler.to_object(text, baseline()))
    loaded = [loader._place("f", image + n.to_bytes(8, "little")) for n in range(100_000)]
    assert all(ctypes.CFUNCTYPE(ctypes.c_int64)(loaded[n])() == n for n in range(0, 100_000, 99))
    check()
    print(mappings() - before)
    """
    assert int(run(tmp_path, code)) < 400


@on_linux
def test_a_process_that_may_not_make_memory_executable_is_told_so(tmp_path):
    code = """
    import ctypes

    if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
        raise SystemExit(print("no such rule"))
    try:
        check()
    except PermissionError as error:
        print(error)
    """
    output = run(tmp_path, code)
    if output == "no such rule":
        pytest.skip("needs Linux 6.3")
    assert "may not make memory executable" in output


@on_linux
def test_perf_is_told_each_kernels_schedule_and_rule(tmp_path):
    code = """
    import os, pathlib

    check()
    names = pathlib.Path(f"/tmp/perf-{os.getpid()}.map")
    print(names.read_text())
    names.unlink()
    """
    assert " poolkit_rows_extremum_" in run(tmp_path, code, PYTHONPERFSUPPORT=1)


def test_a_python_without_the_name_of_large_pages(tmp_path):
    code = """
    import mmap

    vars(mmap).pop("MADV_HUGEPAGE", None)
    import torch

    print(poolkit.max_pool(torch.ones(2048, 2048), 2).numpy().all())
    """
    assert run(tmp_path, code) == "True"


def test_kernels_load_among_huge_mappings(tmp_path):
    """As CUDA makes. A kernel must stay within 2 GiB of its constants."""
    code = """
    import functools, mmap
    from poolkit._ir.builder import Builder
    from poolkit._ir.pointer import Pointer
    from poolkit._native import loader
    from poolkit._cpu import targets

    def source(count, symbol):
        builder = Builder(target, wide=False)
        for n in range(count):
            (Pointer.named(builder, "%to") + 32 * n).store(builder.vector(range(n, n + 8)))
        return builder.module(f"void @{symbol}(ptr %to)")

    target, kept = targets.runnable()[0], []
    for n in range(120):
        sizes = [3 << 30, *[4096] * (n * 7 % 40)]
        kept += [mmap.mmap(-1, size, mmap.MAP_PRIVATE, 0) for size in sizes]
        loader.load("constants", n, target, functools.partial(source, 1 + n % 3 * n * 4))
    print("loaded")
    """
    assert run(tmp_path, code) == "loaded"


def test_a_thread_with_a_small_stack(tmp_path):
    code = """
    import threading

    pool = poolkit.Pool("max", (3,) * 4, 1, "same", dilation=(120, 120, 120, 240))
    x = numpy.ones((40, 1, 1, 2), "float32")
    pool(x)
    threading.stack_size(128 << 10)
    threading.Thread(target=lambda: print(pool(x).sum())).start()
    """
    assert run(tmp_path, code) == "80.0"


def test_a_data_loaders_forked_and_spawned_workers(tmp_path):
    code = """
    import torch, warnings

    def load(batch):
        check_on_threads()
        return poolkit.max_pool(torch.arange(4.0) + batch[0], 2).tolist()

    if __name__ == "__main__":
        warnings.simplefilter("ignore")
        load([0])
        for method in ("fork", "spawn"):
            options = {"num_workers": 1, "multiprocessing_context": method, "collate_fn": load}
            print(list(torch.utils.data.DataLoader([0, 1], **options)))
    """
    assert run(tmp_path, code).splitlines() == ["[[1.0, 3.0], [2.0, 4.0]]"] * 2


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1 << 24, 1 << 20), (1 << 39,)], ids=["many windows", "one"])
def test_ctrl_c_ends_a_very_long_call(tmp_path, threads, shape):
    code = f"""
    import os, signal, threading

    signal.signal(signal.SIGINT, signal.default_int_handler)
    poolkit.set_num_threads({threads})
    x = numpy.broadcast_to(numpy.ones({shape[1:]}), {shape})
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        poolkit.adaptive_avg_pool(x, (1,))
    except KeyboardInterrupt:
        check_on_threads()
        print("interrupted")
    """
    assert run(tmp_path, code) == "interrupted"


def test_ctrl_c_just_after_linking_leaves_the_kernel_usable(tmp_path):
    code = """
    from poolkit._native import loader

    link = loader._place

    def interrupted(*arguments):
        link(*arguments)
        raise KeyboardInterrupt

    loader._place = interrupted
    try:
        check()
    except KeyboardInterrupt:
        loader._place = link
        check()
        print("recovered")
    """
    assert run(tmp_path, code) == "recovered"


def test_exit_while_daemon_threads_pool_and_compile(tmp_path):
    code = """
    import atexit, itertools, threading, time

    check_on_threads()
    x = numpy.ones((2048, 2048), "float32")
    y, backward = poolkit.Pool("max", 2).vjp(x)
    atexit.register(lambda: print(backward(y).sum() == y.size))

    def forever(task):
        threading.Thread(target=lambda: [task(n) for n in itertools.count(3)], daemon=True).start()

    forever(check)
    forever(lambda _: poolkit.max_pool(x, 2).shape)
    time.sleep(0.3)
    """
    assert run(tmp_path, code, POOLKIT_CACHE_DIR=tmp_path) == "True"


@pytest.mark.parametrize(("setting", "most"), [("1", 1), ("1,4", 1), ("many", 256), ("999", 256)])
def test_the_default_number_of_threads(tmp_path, setting, most):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = run(tmp_path, "print(poolkit.get_num_threads())", OMP_NUM_THREADS=setting)
    assert int(count) == min(most, cores)


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (1.5, TypeError)])
def test_a_wrong_number_of_threads(n, error):
    with pytest.raises(error, match=f"n is {n}"):
        poolkit.set_num_threads(n)
