"""What worked in PyTorch still works under `enable`, and on poolkit's kernels."""

import io
import logging
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch_front import models
from torch_front.models import POOLS, images, net
from torch_front.watch import DEVICES, kernels_run_by, our_python_calls

from poolkit.torch import _libtorch, disable, enable, enabled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

on_each_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _off_afterwards():
    yield
    disable()


def assert_unchanged(function, runs=None):
    """It gives PyTorch's answer cold and warm, in that many runs of our plans or at least one."""
    expected = function()
    with enabled():
        for _ in "cold", "warm":
            actual, ran = kernels_run_by(function)
            assert_close(actual, expected)
            assert ran if runs is None else ran == runs


def pools(x):
    y = F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 2)
    return F.adaptive_avg_pool2d(F.adaptive_max_pool2d(y, 4), 2)


def loss(x):
    return pools(x).pow(3).sum()


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


def is_on():
    return kernels_run_by(lambda: F.avg_pool2d(images(), 2))[1] == 1


# Switching.


def test_enable_and_disable_can_be_repeated():
    for _ in range(3):
        assert not is_on()
        enable(), enable()
        assert is_on()
        disable(), disable()
    assert not is_on()


def test_a_block_leaves_it_as_it_was():
    with enabled():
        with enabled():
            assert is_on()
        assert is_on()
    with pytest.raises(KeyError), enabled():
        raise KeyError
    assert not is_on()
    enable()
    with enabled():
        pass
    assert is_on()


def test_an_interrupted_enable_leaves_it_off(monkeypatch):
    add = _libtorch.Registration.add

    def interrupt(registration, name, kernel):
        if name == "avg_pool3d":
            raise KeyboardInterrupt
        add(registration, name, kernel)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_libtorch.Registration, "add", interrupt)
        enable()
    assert not is_on()


@on_each_device
def test_a_graph_may_cross_the_switch_either_way(device):
    x = images(device).requires_grad_()
    theirs = loss(x)
    with enabled():
        ours = loss(x)
        dx, ran = kernels_run_by(lambda: torch.autograd.grad(theirs, x))
    assert ran == 4
    assert_close(kernels_run_by(lambda: torch.autograd.grad(ours, x)), (dx, 0))


def test_it_holds_in_other_threads():
    enable()
    thread = threading.Thread(target=pools, args=(images(),))
    assert kernels_run_by(lambda: (thread.start(), thread.join()))[1] == 4


@on_each_device
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_warm_model_runs_none_of_our_python(device, mode):
    model, x = net(device), images(device)

    def call():
        return step(model, x) if torch.is_grad_enabled() else model(x)

    with enabled(), mode(), torch.autograd.set_multithreading_enabled(False):
        call()
        assert not our_python_calls(call)


def test_inference_mode_computes_no_indices():
    with enabled(), torch.inference_mode():
        names = models.profiled_names(lambda: F.max_pool2d(images(), 2))
    assert "aten::max_pool2d" in names and "aten::max_pool2d_with_indices" not in names


def test_the_log_says_once_what_was_planned_or_declined(caplog):
    caplog.set_level(logging.INFO, "poolkit")
    with enabled():
        for dtype in [torch.float32, torch.int64] * 2:
            F.avg_pool2d(torch.ones(1, 19, 3, dtype=dtype), 2)
    call = (
        "aten::avg_pool2d(torch.{} (1, 19, 3) with strides (57, 3, 1) on cpu, "
        "[2, 2], [], [0, 0], False, True, None)"
    )
    planned, declined = caplog.records
    assert planned.levelno == declined.levelno == logging.INFO
    assert planned.message.startswith(f"planned {call.format('float32')} with the schedules ")
    assert declined.message == (
        f"declined {call.format('int64')}, so PyTorch runs it: "
        "the input is torch.int64, and only floats are taken"
    )


def test_nothing_is_printed_and_a_checkpoint_loads_without_poolkit(tmp_path):
    """The first `enable` is inside modes, and the process ends with it on."""
    saving = """if True:
    import torch, poolkit
    from torch.utils.flop_counter import FlopCounterMode
    with torch.device("meta"), FlopCounterMode(display=False):
        poolkit.torch.enable()
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 1, 1), torch.nn.MaxPool2d(2))
    x = torch.randn(1, 1, 4, 4)
    model(x).sum().backward()
    model[1](x.long())
    poolkit.torch.disable()
    poolkit.torch.enable()
    assert poolkit.torch._libtorch.sees_watchers()
    torch.save((model, x, model(x)), "model.pt")
    """
    loading = """if True:
    import sys, torch
    sys.modules["poolkit"] = None
    model, x, y = torch.load("model.pt", weights_only=False)
    assert torch.equal(model(x), y)
    """
    for program in saving, loading:
        command = [sys.executable, "-c", program]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


# Autograd.


def double_backward(x):
    x = x.detach().requires_grad_()
    (dx,) = torch.autograd.grad(loss(x), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), x)


def forward_mode(x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(pools(forward_ad.make_dual(x, x.sin()))))


def anomaly_mode(x):
    with torch.autograd.set_detect_anomaly(True):
        return step(pools, x)


def batched_gradients(x):
    x = x.detach().requires_grad_()
    y = pools(x)
    return torch.autograd.grad(y, x, torch.stack([y, y.sin()]), is_grads_batched=True)


def saved_on_the_cpu(x):
    with torch.autograd.graph.save_on_cpu():
        return step(pools, x)


def vmap_in_inference_mode(x):
    with torch.inference_mode():
        return func.vmap(pools)(x)


def grad_in_inference_mode(x):
    with torch.inference_mode():
        return func.grad(loss)(x)


DERIVATIVES = {
    "double backward": double_backward,
    "forward mode": forward_mode,
    "forward mode under no_grad": torch.no_grad()(forward_mode),
    "anomaly mode": anomaly_mode,
    "batched gradients": batched_gradients,
    "saved on the CPU": saved_on_the_cpu,
    "grad": func.grad(loss),
    "gradient of each sample": func.vmap(func.grad(loss)),
    "jvp": lambda x: func.jvp(pools, (x,), (x.sin(),)),
    "hessian": lambda x: func.hessian(loss)(x[0, :1]),
    "functionalize": func.functionalize(pools),
    "vmap in inference mode": vmap_in_inference_mode,
    "grad in inference mode": grad_in_inference_mode,
    "checkpoint": lambda x: step(lambda x: checkpoint(pools, x, use_reentrant=False), x),
}


@on_each_device
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_and_transforms(name, device):
    assert_unchanged(lambda: DERIVATIVES[name](images(device)))


def test_a_reentrant_checkpoint():
    def gradient():
        x = images().requires_grad_()
        checkpoint(loss, x, use_reentrant=True).backward()
        return x.grad

    assert_unchanged(gradient, 12)


def test_derivatives_match_finite_differences():
    x = images(dtype=torch.float64)[0, :1].requires_grad_()
    with enabled():
        assert torch.autograd.gradcheck(pools, x, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(pools, x, check_fwd_over_rev=True, fast_mode=True)


@on_each_device
def test_layers_that_pytorch_refuses_as_not_deterministic_run(device):
    def volumes(x):
        y = F.avg_pool3d(F.max_pool3d(x[None], (1, 3, 3), 1), 2, 1)
        return F.adaptive_avg_pool3d(F.adaptive_max_pool3d(y, (1, 5, 5)), 2)

    def unpooled(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)

    def steps():
        return [step(layers, images(device)) for layers in (pools, volumes, unpooled)]

    expected = steps()
    torch.use_deterministic_algorithms(True)
    try:
        with enabled():
            first, second = steps(), steps()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, expected)
    assert_close(first, second, rtol=0, atol=0)


@on_each_device
def test_autocast(device):
    model, x = net(device), images(device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        assert_unchanged(lambda: model(x), POOLS)
        assert_unchanged(lambda: F.avg_pool3d(x.bfloat16(), 2), 1)
        with torch.inference_mode():
            assert_unchanged(lambda: F.max_pool3d(x.bfloat16(), 2), 1)


# Graphs.


def reloaded(script):
    torch.jit.save(script, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


GRAPHS = {
    "script": lambda model, x: reloaded(torch.jit.script(model)),
    "trace": lambda model, x: reloaded(torch.jit.trace(model, x)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@on_each_device
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_has_only_pytorchs_operators(name, device):
    model, x = net(device), images(device)
    with enabled():
        graph = GRAPHS[name](model, x)
        actual, ran = kernels_run_by(lambda: step(graph, x))
    assert_close(actual, step(model, x))
    assert ran == 2 * POOLS
    assert "poolkit" not in str(getattr(graph, "inlined_graph", graph.graph))


@pytest.mark.usefixtures("compiler")
@on_each_device
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compile(backend, device):
    def layers(x):  # Inductor leaves these to PyTorch's operators.
        return F.adaptive_max_pool3d(F.max_pool2d(x, 6, 1), 2)

    x = images(device)
    with enabled():
        compiled = torch.compile(layers, backend=backend, fullgraph=True)
        trained, ran = kernels_run_by(lambda: step(compiled, x))
        with torch.inference_mode():
            inferred = compiled(x)
    assert_close(trained, step(layers, x))
    assert_close(inferred, layers(x))
    assert ran


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo):
    model, x = net().eval(), images()
    model.bins = torch.nn.AdaptiveAvgPool2d(1)
    with enabled():
        nodes, y = models.through_onnx(model, x, dynamo)
    assert_close(y, model(x))
    assert nodes.count("MaxPool") == 2 and "AveragePool" in nodes


@pytest.mark.gpu
def test_a_cuda_graph_of_a_training_step():
    x, graph = images("cuda"), torch.cuda.CUDAGraph()
    with enabled():
        with torch.cuda.stream(torch.cuda.Stream()):
            step(pools, x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            results, ran = kernels_run_by(lambda: step(pools, x))
    x.normal_()
    graph.replay()
    assert_close(results, step(pools, x))
    assert ran == 8


# Other tools and kinds of tensor.


@pytest.mark.parametrize("quantised", [models.quantised_eagerly, models.quantised_by_fx])
def test_quantisation(quantised):
    """Calibration is in floats, and the quantised layers are PyTorch's."""
    assert_unchanged(lambda: quantised(net(), images()), POOLS)


def test_ddp():
    assert_unchanged(lambda: models.replicated_step(net(), images()), 2 * POOLS)


def test_dtensor():
    assert_unchanged(lambda: models.sharded_step(torch.nn.MaxPool2d(2), images()), 2)


def test_the_profiler_shows_pytorchs_operators():
    with enabled():
        step(pools, images())
        names, ran = kernels_run_by(lambda: models.profiled_names(lambda: step(pools, images())))
    assert {"aten::max_pool2d_with_indices", "aten::avg_pool2d_backward"} <= set(names)
    assert ran == 8


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


class NotingFunctions(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("noting", [Noting, NotingFunctions])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mode_sees_what_it_saw_before(noting, mode):
    # Of a shape that no other test has planned.
    x = torch.randn(1, 10 + len(noting.__name__), 10 + len(mode.__name__))
    script = torch.jit.trace(pools, x)

    def seen():
        with mode(), noting() as watcher:
            script(x), pools(x), pools(x.long().float()), F.max_pool2d(x.long(), 2)
        return watcher.names

    expected = [seen() for _ in range(3)][-1]
    with enabled():
        assert kernels_run_by(seen) == kernels_run_by(seen) == (expected, 12)


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        results = function(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, results)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_subclasses_keep_their_types(mode):
    x = images()[:, :2]
    with mode():
        expected = pools(x)
        with enabled():
            for _ in "cold", "warm":
                results, ran = kernels_run_by(
                    lambda: (pools(x.as_subclass(Tagged)), pools(Wrapper(x)))
                )
                assert (*map(type, results), ran) == (Tagged, Wrapper, 8)
                assert_close(
                    [results[0].as_subclass(torch.Tensor), results[1].inner], [expected] * 2
                )


UNUSUAL = {
    "MKL-DNN": (lambda x: x.to_mkldnn(), 0),
    "quantised": (lambda x: torch.quantize_per_tensor(x, 0.1, 100, torch.quint8), 0),
    "negated view": (lambda x: torch.complex(x, x).conj().imag, 1),
    "zero tensor": (lambda x: torch._efficientzerotensor(x.shape), 1),
    "parameter": (torch.nn.Parameter, 1),
}


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_unusual_tensors(name, mode):
    make, runs = UNUSUAL[name]
    if name == "MKL-DNN" and not torch.backends.mkldnn.is_available():
        pytest.skip("no MKL-DNN")
    x = make(images())
    with mode():
        assert_unchanged(lambda: F.max_pool2d(x, 2).to_dense().dequantize(), runs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_without_values(mode):
    with enabled(), mode():
        assert pools(images("meta")).shape == (2, 3, 2, 2)
        with FakeTensorMode():
            assert pools(torch.empty(2, 3, 10, 10)).shape == (2, 3, 2, 2)
        with pytest.raises(NotImplementedError, match="SparseCPU"):
            F.max_pool2d(images().to_sparse(), 2)
        x = images()
        with torch.device("meta"):
            assert pools(x).device == x.device
