"""Threads, workers, signals and the end of the interpreter."""

import os

import pytest
from robustness.scripts import run

import poolkit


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


def test_kernels_load_among_huge_mappings(tmp_path):
    """As CUDA makes. A kernel must stay within 2 GiB of its constants."""
    code = """
    import functools, mmap
    from poolkit._ir.builder import Builder
    from poolkit._ir.pointer import Pointer
    from poolkit._cpu.runtime import loader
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
        loader.load(("constants", n), target, functools.partial(source, 1 + n % 3 * n * 4))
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
    from poolkit._cpu.runtime import loader

    link = loader._link

    def interrupted(*arguments):
        link(*arguments)
        raise KeyboardInterrupt

    loader._link = interrupted
    try:
        check()
    except KeyboardInterrupt:
        loader._link = link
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
