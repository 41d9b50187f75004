"""The operators' native kernels: no Python in a warm call, and ordinary exceptions."""

import contextlib
import functools
import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch_front.watch import DEVICES, our_python_calls

import poolkit
from poolkit._plan import Plan
from poolkit._plan.plan import HOT_CALLS, forget_shapes
from poolkit.torch import functional as P

WINDOW = [-2, -1], None, "max", [3, 3], [2, 2], [1] * 4, [1, 1], "floor", []
OPTIONS = False, True, False, None, 2.0, None, False


def pool(x):
    return torch.ops.poolkit.pool.default(x, *WINDOW, *OPTIONS)


class Net(torch.nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x):
        y = self.functions.avg_pool2d(self.functions.max_pool2d(x.sin(), 3, 1, 1), 2)
        return self.functions.adaptive_max_pool2d(y, (2, None))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_warm_exported_graph_runs_none_of_our_python(device, mode):
    x = torch.randn(2, 3, 12, 10, device=device)
    exported = torch.export.export(Net(P), (x,)).module()
    with mode():
        exported(x)
        assert not our_python_calls(lambda: exported(x))
        assert_close(exported(x), Net(F)(x))


@pytest.mark.parametrize("device", DEVICES)
def test_warm_eager_inference_leaves_python_at_once(device):
    x = torch.randn(2, 3, 12, 10, device=device)
    for function, arguments in [
        ("max_pool2d", (3, 2)),
        ("avg_pool2d", (3, 2)),
        ("avg_pool2d", (3,)),
    ]:
        ours, theirs = (functools.partial(getattr(m, function), x, *arguments) for m in (P, F))
        ours()
        assert "is_plain" not in our_python_calls(ours)
        assert_close(ours(), theirs())
    with forward_ad.dual_level():
        dual = P.avg_pool2d(forward_ad.make_dual(x, x.cos()), 3)
        assert_close(forward_ad.unpack_dual(dual).tangent, F.avg_pool2d(x.cos(), 3))
    assert_close(P.avg_pool2d(x._neg_view(), 3), -theirs())
    assert P.avg_pool2d(x.clone().requires_grad_(), 3).requires_grad
    x.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="x has a storage of 8 bytes"):
        ours()


@pytest.mark.parametrize("device", DEVICES)
def test_poolkits_own_warm_calls_on_a_tensor_are_native(device):
    x = torch.randn(2, 3, 12, 10, device=device)
    for ours, theirs in (poolkit.max_pool, F.max_pool2d), (poolkit.avg_pool, F.avg_pool2d):
        ours(x, (3, 2))
        assert "is_plain" not in our_python_calls(functools.partial(ours, x, (3, 2)))
        for each in x, x._neg_view(), x.mT, x.double():
            assert_close(ours(each, (3, 2)), theirs(each, (3, 2)))
        assert ours(x.clone().requires_grad_(), (3, 2)).requires_grad
    x.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="x has a storage of 8 bytes"):
        poolkit.max_pool(x, (3, 2))


def test_pools_that_print_alike_keep_their_own_plans():
    class Named(poolkit.Pool):
        def __repr__(self):
            return "named"

    x = torch.randn(2, 3, 8, 8)
    assert [Named("max", (n, n))(x).shape[-1] for n in (2, 4)] == [4, 2]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", ["max_pool2d", "avg_pool2d"])
def test_warm_eager_training_runs_both_plans_natively(device, function):
    x = torch.randn(2, 3, 12, 10, device=device, requires_grad=True)
    dense = torch.randn(2, 3, 5, 4, device=device)

    def step(module, dy):
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(getattr(module, function)(x, 3, 2), x, dy)

    for dy in dense, dense.mT.contiguous().mT, dense[:1, :1].expand(2, 3, 5, 4):
        step(P, dy)
        assert "__call__" not in our_python_calls(functools.partial(step, P, dy))
        assert_close(step(P, dy), step(F, dy))
    assert_close(step(P, dense._neg_view()), step(F, -dense))
    dense.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match="dy has a storage of 8 bytes"):
        step(P, dense)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_compiled_step_runs_none_of_our_python(device):
    compiled = torch.compile(Net(P), fullgraph=True, dynamic=True)
    for size in 12, 16, 22:
        x = torch.randn(2, 3, size, size - 2, device=device, requires_grad=True)

        def step(net, x=x):
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(net(x).square().sum(), x)

        assert_close(step(compiled), step(Net(F)))
        assert not our_python_calls(lambda: step(compiled))


@pytest.mark.parametrize("device", DEVICES)
def test_an_ahead_of_time_package_runs_from_python(device, tmp_path):
    x, path = torch.randn(2, 3, 12, 10, device=device), str(tmp_path / "net.pt2")
    program = torch.export.export(Net(P), (x,))
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    packaged = torch._inductor.aoti_load_package(path)
    assert_close(packaged(x), Net(F)(x))
    assert not our_python_calls(lambda: packaged(x))


@pytest.mark.parametrize("error", [MemoryError("full"), KeyboardInterrupt(), OSError(5, "disk")])
def test_a_failure_in_planning_is_that_exception_in_the_caller(monkeypatch, error):
    def fail(*_, **__):
        raise error

    x = torch.randn(1, 7, 33 + len(str(error)))
    with monkeypatch.context() as patch, pytest.raises(type(error)) as caught:
        patch.setattr(Plan, "compile", fail)
        pool(x)
    assert caught.value is error
    assert torch.equal(pool(x)[0], F.max_pool2d(x, 3, 2, 1))


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_call_refuses_a_freed_or_shrunk_storage(device):
    for size in 0, 40:
        x = torch.randn(3, 9, 9, device=device)[1:]
        pool(x), pool(x)
        x.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=f"x has a storage of {size} bytes"):
            pool(x)


@pytest.mark.gpu
def test_a_warm_call_without_memory_raises_pytorchs_error():
    x = torch.empty(1, 1, 1, 1, device="cuda").expand(64, 64, 256, 256)
    pool(x)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            pool(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert pool(x)[0].shape == (64, 64, 128, 128)


@pytest.mark.gpu
def test_one_warm_up_makes_a_long_capture_safe(monkeypatch):
    forget_shapes()
    monkeypatch.setattr(Plan.compile, "__defaults__", (0, 0))  # generic kernels, which turn hot
    x, graph = torch.randn(2, 3, 37, 41, device="cuda"), torch.cuda.CUDAGraph()
    pool(x), poolkit.avg_pool(x, (3, 3))
    loaded = len(poolkit._ir.cache._loaded)
    with torch.cuda.graph(graph):
        outputs = [(pool(x)[0], poolkit.avg_pool(x, (3, 3))) for _ in range(2 * HOT_CALLS + 1)]
    assert len(poolkit._ir.cache._loaded) == loaded
    x.normal_()
    graph.replay()
    assert_close(outputs[-1], (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3)))


@pytest.mark.gpu
def test_warm_calls_follow_the_current_stream_and_any_alignment():
    stream, flat = torch.cuda.Stream(), torch.zeros(1 + 4 * 64 * 64, device="cuda")
    views = flat[:-1].view(4, 64, 64), flat[1:].view(4, 64, 64)
    [pool(view) for view in views]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        flat.normal_()
        outputs = [pool(view)[0] for view in views]
    stream.synchronize()
    assert_close(outputs, [F.max_pool2d(view, 3, 2, 1) for view in views])


def test_a_generic_kernel_is_specialised_once_it_is_hot(monkeypatch):
    forget_shapes()
    monkeypatch.setattr(Plan.compile, "__defaults__", (0, 0))
    x = torch.randn(2, 37, 43)
    visits = [bool(our_python_calls(lambda: pool(x))) for _ in range(3 * HOT_CALLS)]
    assert [number for number, visited in enumerate(visits) if visited] == [0, HOT_CALLS]


def test_warm_calls_free_their_arguments_and_outputs():
    x = torch.randn(2, 9, 9)
    pool(x)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, *pool(x))]
    del x
    gc.collect()
    assert [storage() for storage in storages] == [None] * 3


def test_threads_call_and_plan_at_once():
    wrong = []

    def work(first):
        for number in range(150):
            x = torch.randn(2, 8, 8 + (first + number) % 12)
            if not torch.equal(pool(x)[0], F.max_pool2d(x, 3, 2, 1)):
                wrong.append(x)

    threads = [threading.Thread(target=work, args=(3 * n,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert not wrong


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and Linux's memory accounts")
def test_memory_forks_ctrl_c_and_silence():
    program = f"""if True:
    import os, pathlib, signal, threading, torch, poolkit.torch

    def pool(x):
        return torch.ops.poolkit.pool.default(x, *{WINDOW}, *{OPTIONS})

    def resident(calls):
        [pool(x) and None for _ in range(calls)]
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * 4096

    x, large = torch.ones(1, 4, 4), torch.ones(64, 256, 256)
    before = resident(20_000)
    assert resident(20_000) - before < 300_000
    torch.set_num_threads(2)
    pool(large), pool(large)
    if os.fork() == 0:
        signal.alarm(100)
        os._exit(not pool(large)[0].numpy().all())
    assert os.wait()[1] == 0

    signal.signal(signal.SIGINT, signal.default_int_handler)
    poolkit.torch.enable()
    huge = torch.ones(1, 1 << 20).expand(1, 1 << 24, 1 << 20)
    threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        torch.nn.functional.adaptive_avg_pool2d(huge, (1 << 12, 1))
    except KeyboardInterrupt:
        print("interrupted")
    """
    done = subprocess.run(
        [sys.executable, "-Wignore", "-c", program], capture_output=True, text=True
    )
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


UNPOOLINGS = {
    "own": (-1, ValueError, lambda y, indices: poolkit.max_unpool(y, indices, (74,))),
    "drop-in": (0, RuntimeError, lambda y, indices: P.max_unpool1d(y, indices, 2)),
    "operator": (
        0,
        RuntimeError,
        lambda y, indices: torch.ops.poolkit.unpool(y, indices, [-1], None, [74], True, True),
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"), [("own", torch.int32), *[(name, torch.int64) for name in UNPOOLINGS]]
)
@pytest.mark.parametrize("step", [1, 2])
def test_warm_unpooling_checks_every_index(name, dtype, step):
    (least, error, unpool), limits = UNPOOLINGS[name], torch.iinfo(dtype)
    y, indices = torch.ones(1, 37), torch.full((1, 37 * step), 99, dtype=dtype)[:, ::step]
    indices[:] = 73
    indices[0, 5] = least
    expected = unpool(y, indices)
    assert ("extremes" in our_python_calls(lambda: unpool(y, indices))) == (step > 1)
    for position in 0, 7, 8, 31, 32, 36:
        for index in least - 1, 74, limits.min, limits.max:
            indices[0, position] = index
            with pytest.raises(error, match=f"indices holds {index},"):
                unpool(y, indices)
        indices[0, position] = 73
    assert_close(unpool(y, indices), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "dy"), [("own", [0.0, 2.0]), ("drop-in", [2.0, 2.0])])
def test_warm_unpooling_has_first_and_second_derivatives(device, name, dy):
    unpool, indices = UNPOOLINGS[name][2], torch.arange(37, device=device)[None].clamp(min=1)
    for _ in range(2):
        y = torch.ones(1, 37, device=device, requires_grad=True)
        unpool(y, indices).backward(torch.full((1, 74), 2.0, device=device))
        assert y.grad[0, :2].tolist() == dy
        (slope,) = torch.autograd.grad(unpool(y, indices).pow(3).sum(), y, create_graph=True)
        assert torch.autograd.grad(slope[0, -1], y)[0][0].tolist() == [0.0] * 36 + [6.0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, indices: poolkit.max_unpool(x, indices, (torch.tensor(2) * 4,)),
        lambda x, indices: P.max_unpool1d(x, indices, 2, output_size=torch.tensor([8])),
        lambda x, _: poolkit.max_pool(x, (torch.tensor(1),)),
        lambda x, _: P.max_pool1d(x, torch.tensor(1)),
    ],
)
def test_sizes_may_be_tensors_under_a_transform(layer):
    x, indices = torch.randn(1, 4), torch.arange(4)[None]
    assert_close(torch.func.grad(lambda x: layer(x, indices).sum())(x), torch.ones_like(x))


def test_unpooling_is_planned_once_for_any_way_to_give_its_size():
    y, indices = torch.randn(1, 4), torch.arange(4)[None]

    def unpool(spell):
        return poolkit.max_unpool(y, indices, spell([8]))

    for spell in torch.tensor, torch.Size, tuple, list:
        assert unpool(spell).shape == (1, 8)
        assert "job_for" not in our_python_calls(functools.partial(unpool, spell))
