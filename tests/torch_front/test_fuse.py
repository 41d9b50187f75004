"""`fuse` and the backend of `torch.compile` give the model's own results, in fewer passes."""

import copy
import pickle
import pkgutil
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch_front.watch import our_python_calls

import poolkit.torch
from poolkit.torch import _backend, fuse

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Calls(nn.Module):
    """A model whose forward pass is `function(self, x)`."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def norm(rank=2, **options):
    module = getattr(nn, f"BatchNorm{rank}d")(4, **options)
    for tensor in module.parameters():
        nn.init.normal_(tensor)
    return module


def stem(**options):
    layers = nn.Conv2d(4, 4, 1), norm(**options), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*layers)


def sppf(self, x):
    parts = [x]
    parts.extend(self.pool(parts[-1]) for _ in range(3))
    return torch.cat(parts, 1)


def pyramid(window=5):
    return Calls(sppf, pool=nn.MaxPool2d(window, 1, window // 2))


def operators(function, *inputs):
    """The names of the operators that a call reaches."""
    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__.split(".")[0])
            return func(*args, **(kwargs or {}))

    with Recorder(), torch.no_grad():
        function(*inputs)
    return names


def step(model, x):
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = model(x * 1)
    y.backward(torch.arange(y.numel()).view(y.shape).cos().to(y))
    return y, x.grad, [each.grad for each in model.parameters()], list(model.buffers())


def assert_alike(model, change, shapes=((3, 4, 9, 10),), device="cpu", layout=None):
    model = model.to(device, torch.float64)
    changed = change(copy.deepcopy(model))
    for training in True, True, False:
        for shape in shapes:
            x = torch.randn(shape, dtype=torch.float64, device=device) + 3
            x = x.contiguous(memory_format=layout or torch.contiguous_format)
            assert_close(step(changed.train(training), x), step(model.train(training), x))
    with torch.no_grad():
        assert_close(changed(x), model(x))
    return changed, x


CHAINS = {
    "stem": stem,
    "cumulative": lambda: stem(momentum=None, affine=False),
    "untracked": lambda: stem(track_running_stats=False),
    "converted": lambda: poolkit.torch.convert(stem()),
    "norm alone": lambda: nn.Sequential(norm(), nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    "head": lambda: nn.Sequential(norm(), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
    "relu6": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU6(inplace=True), nn.MaxPool2d(2)),
    "functions": lambda: Calls(lambda _, x: functional.max_pool2d((x - 3).tanh(), 2, stride=1)),
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("device", DEVICES)
def test_chains_are_fused(device, name):
    layout = torch.channels_last if len(name) % 2 else None
    fused, x = assert_alike(CHAINS[name](), fuse, device=device, layout=layout)
    assert [op for op in operators(fused, x) if "pool" in op or "norm" in op] == ["fused_pool"]


@pytest.mark.parametrize(("rank", "shape"), [(1, (3, 4, 11)), (3, (2, 4, 5, 6, 4))])
def test_other_ranks(rank, shape):
    pool = getattr(nn, f"MaxPool{rank}d")(2)
    fused, x = assert_alike(nn.Sequential(norm(rank), nn.ELU(), pool), fuse, [shape])
    assert "fused_pool" in operators(fused, x)


@pytest.mark.parametrize(("window", "layout"), [(5, None), (5, torch.channels_last), (9, None)])
@pytest.mark.parametrize("device", DEVICES)
def test_a_pyramid_is_written_into_one_output(device, window, layout):
    fused, x = assert_alike(pyramid(window), fuse, [(2, 3, 9, 11)], device, layout)
    assert operators(fused, x) == ["pyramid"]
    assert fused(x).stride() == pyramid(window)(x).stride()


@pytest.mark.parametrize("name", ["stem", "cumulative", "relu6", "pyramid"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_step_checks_and_plans_nothing(device, name):
    model = (CHAINS | {"pyramid": pyramid})[name]()
    fused, x = fuse(model.to(device)), torch.randn(3, 4, 9, 12 + len(name), device=device)
    slow = {"_bind", "_key"}
    assert slow <= set(our_python_calls(lambda: step(fused, x)))
    for training in True, False:
        step(fused.train(training), x)
        assert not slow & set(our_python_calls(lambda: step(fused, x)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_layer_follows_each_of_its_tensors(device):
    model = stem().to(device).double()
    fused = fuse(copy.deepcopy(model))

    def strided(layers):
        stride = 2 if device == "cpu" else 1  # PyTorch's own layer would update a copy on a GPU
        layers[1].running_var = layers[1].running_var.repeat_interleave(stride)[::stride]

    changes = [
        lambda layers: None,
        lambda layers: setattr(layers[1], "momentum", 0.7),
        lambda layers: layers[1].weight.requires_grad_(False),
        lambda layers: layers[0].bias.requires_grad_(False),
        lambda layers: setattr(layers[1], "eps", 0.5),
        lambda layers: layers[1].weight.requires_grad_(True),
        strided,
    ]
    for change in changes:
        change(list(model.children())), change(list(fused.children()))
        for training in True, True, False, False:
            x = torch.randn(3, 4, 9, 10, dtype=torch.float64, device=device)
            assert_close(step(fused.train(training), x), step(model.train(training), x))
    fused.get_submodule("1").running_mean.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="mean has a storage of 0 bytes"):
        step(fused, x)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["stem", "relu6", "pyramid"])
def test_an_eager_layers_gradient_may_be_batched(name, training):
    model = (CHAINS | {"pyramid": pyramid})[name]().double().train(training)
    x = torch.randn(1, 4, 6, 6, dtype=torch.float64, requires_grad=True)
    dys = torch.randn(2, *model(x).shape, dtype=x.dtype)

    def gradients(model):
        y = model(x)
        pull = torch.func.vmap(
            lambda dy: torch.autograd.grad(y, [x, *model.parameters()], dy, True)
        )
        return pull(dys)

    assert_close(gradients(fuse(copy.deepcopy(model))), gradients(model))


def test_a_batch_of_one_keeps_its_gradients_memory_format():
    x = torch.randn(1, 4, 6, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    fused = fuse(stem()[1:])
    for _ in range(2):
        assert torch.autograd.grad(fused(x).sum(), x)[0].stride() == x.stride()


def hooked():
    model = stem()
    model[2].register_forward_hook(lambda _, inputs, y: 2 * y)
    return model


def shared(self, x):
    hidden = self.norm(x).relu()
    return functional.max_pool2d(hidden, 2).sum() + hidden


def changes_a_view(_, x):
    hidden = x - 3
    return functional.max_pool2d(hidden[:2].relu_(), 2).sum() + hidden


def leaking_pyramid(self, x):
    first = self.pool(x)
    return torch.cat([x, first, self.pool(first)], 1) + first.sum()


LEFT_ALONE = {
    "hook": hooked,
    "shared": lambda: Calls(shared, norm=norm()),
    "view": lambda: Calls(changes_a_view),
    "alpha": lambda: nn.Sequential(nn.ELU(0.5), nn.AvgPool2d(2)),
    "indices": lambda: Calls(
        lambda s, x: s.pool(x.relu())[0], pool=nn.MaxPool2d(2, return_indices=True)
    ),
    "unbatched": lambda: nn.Sequential(norm(), nn.ReLU(), nn.MaxPool3d(2)),
    "pyramid": lambda: Calls(leaking_pyramid, pool=nn.MaxPool2d(3, 1, 1)),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_left_alone(name):
    fused, x = assert_alike(LEFT_ALONE[name](), fuse)
    assert not {"fused_pool", "pyramid"} & set(operators(fused, x))


def test_a_hook_that_comes_later_runs():
    fused, x, seen = fuse(stem()), torch.randn(2, 4, 6, 6), []
    handle = fused.get_submodule("1").register_forward_hook(lambda *_: seen.append(1))
    fused(x)
    handle.remove()
    assert seen == [1] and "fused_pool" in operators(fused, x)


def test_a_module_that_is_replaced_later_runs():
    model, x = stem().eval(), torch.randn(2, 4, 6, 6)
    fused = fuse(model)
    model[3] = nn.AvgPool2d(2)
    assert_close(fused(x), model(x))
    model.append(nn.Flatten())
    assert_close(fused(x), model(x))
    del model[2]
    assert_close(fused(x), model(x))


def test_a_norm_is_shared_with_a_layer_that_is_not_fused():
    def twice(self, x):
        return self.norm(x).mean() + functional.max_pool2d(self.norm(x), 2)

    fused, x = assert_alike(Calls(twice, norm=norm()), fuse)
    assert "fused_pool" in operators(fused, x)


def test_branches_on_the_mode_and_on_arguments_stay():
    class Model(nn.Module):
        def forward(self, x, mask=None, *, negate=False):
            y = functional.max_pool2d(x.relu(), 2) + self.training
            y = y if mask is None else y * mask
            return -y if negate else y

    model, x = Model(), torch.randn(1, 2, 4, 4)
    fused = fuse(Model())
    for training in True, False:
        for options in {}, {"mask": torch.tensor(2.0)}, {"negate": True}:
            assert_close(fused.train(training)(x, **options), model.train(training)(x, **options))


def test_state_is_the_models_own():
    model = stem()
    model.register_buffer("unused", torch.ones(1))
    fused, x = fuse(model), torch.randn(2, 4, 6, 6)
    assert list(fused.state_dict()) == list(model.state_dict())
    assert list(map(id, fused.parameters())) == list(map(id, model.parameters()))
    handle = model.register_forward_hook(lambda _, inputs, y: y * 0)
    assert not fused(x).any()
    handle.remove()
    fused.load_state_dict(stem().state_dict() | {"unused": torch.zeros(1)})
    assert not model.unused and fuse(fused) is fused
    for twin in copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        assert_close(twin.double().eval()(x.double()).float(), model.eval()(x))
        assert next(model.parameters()).dtype == torch.float32


def assigns(self, x):
    self.last = x
    return x


def switches(_, x):
    with torch.no_grad():
        return x + 1


@pytest.mark.parametrize(
    "function",
    [lambda _, x: x if x.sum() > 0 else -x, assigns, switches, lambda _, x: x + torch.rand(1)],
)
def test_an_untraceable_model_is_told_the_other_way(function):
    model = Calls(function)
    with pytest.raises(ValueError, match=r'use torch\.compile\(model, backend="poolkit"\)'):
        fuse(model)
    assert not hasattr(model, "last")


def test_pytorchs_errors_and_odd_inputs():
    fused = fuse(stem())
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        fused(torch.ones(1, 4, 1, 1))
    assert fused(torch.ones(0, 4, 6, 6)).shape == (0, 4, 3, 3)
    integers = torch.arange(-8, 8).view(1, 1, 4, 4)
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(2))
    assert_close(fuse(model)(integers), model(integers))


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_what_is_saved(device):
    model, x, saved = stem().to(device), torch.randn(8, 4, 12, 12, device=device), []
    fused = fuse(copy.deepcopy(model))
    with torch.autocast(device, torch.bfloat16):
        expected = model(x)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = fused(x)
    assert_close(y, expected, atol=0.05, rtol=0.02)
    assert_close(list(fused.buffers()), list(model.buffers()), atol=1e-3, rtol=1e-2)
    # The convolution's input and its output.
    assert [t.dtype for t in saved if t.numel() == x.numel()] == [torch.bfloat16] * 2


def network():
    tail = nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(2), nn.ReLU(), nn.AvgPool2d(1)
    return nn.Sequential(stem(), pyramid(3), *tail)


@pytest.mark.parametrize("converted", [False, True])
def test_the_backend_chooses_its_layers(compiler, monkeypatch, converted):
    calls = []

    def inductor(mode, options):
        return lambda graph, _: calls.append((mode, options, graph)) or graph.forward

    monkeypatch.setattr(_backend, "inductor", inductor)
    model = poolkit.torch.convert(network()) if converted else network()
    compiled = torch.compile(model, backend=_backend.backend, fullgraph=True, mode="max-autotune")
    x = torch.randn(2, 4, 9, 9)
    assert_close(compiled(x), model(x))
    ((mode, options, graph),) = calls
    names = [getattr(node.target, "__name__", "") for node in graph.graph.nodes]
    rest = ["pool.default"] * 3 if converted else ["pool", "max_pool2d", "avg_pool2d"]
    assert [name for name in names if "pool" in name or name == "pyramid"] == [
        "norm_pool",
        "pyramid",
        *rest,
    ]
    assert (mode, options) == ("max-autotune", None)


@pytest.mark.parametrize(
    ("batch", "trains", "expected"),
    [
        (1, True, ["max_pool2d"] * 3),
        (16, False, ["max_pool2d"] * 3),
        (16, True, ["activation_pool", "pool", "pool"]),
        (64, False, ["activation_pool", "max_pool2d", "pool"]),
    ],
)
def test_on_a_gpu_the_backend_leaves_what_gains_too_little(monkeypatch, batch, trains, expected):
    def layers(x):
        chain = functional.max_pool2d(x.relu(), 2)
        return chain, functional.max_pool2d(x, 3, 1, 1), functional.max_pool2d(x, 5, 1, 2)

    graph = torch.fx.symbolic_trace(layers)
    with FakeTensorMode():
        example = torch.empty(batch, 64, 64, 64, device="cuda").requires_grad_(trains)
    for node in graph.graph.nodes:
        node.meta["example_value"] = example
    monkeypatch.setattr(_backend, "inductor", lambda *_: lambda *_: None)
    _backend.backend(graph, [example])
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    assert [node.target.__name__ for node in calls] == expected


@pytest.mark.parametrize("device", DEVICES)
def test_the_backend_with_inductor_and_dynamic_shapes(compiler, device):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    backend = pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["poolkit"])
    # Without a convolution, whose gradient Inductor compiles for one size.
    model = nn.Sequential(stem()[1:], pyramid(3)).to(device, torch.float64)
    compiled = torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True, dynamic=True)
    for shape, stance in ((3, 4, 9, 11), "default"), ((5, 4, 13, 7), "fail_on_recompile"):
        x = torch.randn(shape, dtype=torch.float64, device=device)
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, x), step(model, x))
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(lambda x: x + 1, backend=backend, options={"no_such_option": 1})(x)


def test_a_fused_model_compiles_whole(compiler):
    model, x = stem().double(), torch.randn(3, 4, 9, 9, dtype=torch.float64)
    compiled = torch.compile(fuse(copy.deepcopy(model)), backend="aot_eager", fullgraph=True)
    assert_close(step(compiled, x), step(model, x))


@pytest.mark.gpu
def test_cuda_graphs(compiler, monkeypatch):
    monkeypatch.setattr(_backend, "_LEAST_BYTES", (0, 0))
    model = nn.Sequential(stem(), pyramid(3)).to("cuda", torch.float64)
    compiled = torch.compile(copy.deepcopy(model), backend=_backend.backend, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(3, 4, 9, 11, dtype=torch.float64, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(compiled, x), step(model, x))
