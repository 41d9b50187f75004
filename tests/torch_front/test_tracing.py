"""Compilation, export, and every other way in which PyTorch watches a call."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.export import Dim, export
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import poolkit
from poolkit.torch import _operators
from poolkit.torch import functional as P
from poolkit.torch._autograd import derivative_arguments
from poolkit.torch._layer import layer_of

pytestmark = pytest.mark.usefixtures("compiler")

NORM = poolkit.Pool("lp", (2, 2), p=3)


def drop_in(module, x):
    y, indices = module.max_pool2d(x, 2, return_indices=True)
    return [
        module.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        module.avg_pool2d(x, 3, 2, 1),
        module.adaptive_avg_pool2d(x, (x.shape[2] // 2, None)),
        module.adaptive_max_pool2d(x, 1),
        module.lp_pool2d(x, 2, 2) + module.lp_pool2d(x.abs(), 3.0, 2),
        module.max_unpool2d(y, indices, 2, output_size=x.shape),
    ]


def own(x):
    y, indices = poolkit.max_pool(x, (2, 2), return_indices=True)
    pooled, backward = poolkit.Pool("min", (2, 2)).vjp(x)
    return [
        poolkit.min_pool(x, (7, 7), 1, "same"),
        poolkit.avg_pool(x, [3, 3], 2, [(0, 1), 1], divisor=3, dtype=torch.float64),
        poolkit.sum_pool(x, 2, axes=2, nan="skip"),
        poolkit.lp_pool(x, (2, 2)) + NORM(x),
        poolkit.adaptive_max_pool(x, (None, 1)),
        poolkit.adaptive_avg_pool(x, 1, axes=(2, 3)),
        poolkit.max_unpool(y, indices, x.shape[2:]),
        backward(pooled),
    ]


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def trained(function, x):
    x = x.detach().requires_grad_()
    outputs = function(x)
    return outputs, torch.autograd.grad(sum(y.square().sum() for y in outputs), x)


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def assert_trains_alike(ours, theirs, x):
    assert_close(trained(ours, x), trained(theirs, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "expected", "make"),
    [(lambda x: drop_in(P, x), lambda x: drop_in(F, x), torch.randn), (own, own, channels_last)],
    ids=["drop_in", "own"],
)
def test_one_compilation_serves_all_sizes(function, expected, make):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_alike(compiled, expected, make(2, 3, 9, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_alike(compiled, expected, make(4, 3, 13, 10))


def test_output_sizes_may_become_symbols_at_a_second_shape():
    def halved(module, x):
        height, width = x.shape[2:]
        return module.adaptive_avg_pool2d(x, (height // 2, width // 2))

    compiled = torch.compile(halved, fullgraph=True, backend="aot_eager")
    for size in (8, 8), (10, 13):
        x = torch.randn(2, 3, *size)
        assert_close(compiled(P, x), halved(F, x))


def test_a_window_may_be_a_traced_size():
    def function(x):
        return P.avg_pool2d(x, x.size(3)), poolkit.max_pool(x, x.shape[2:])

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 4, 5:
        x = torch.randn(2, 3, size, size)
        assert_close(compiled(x), (x.mean((2, 3), True), x.amax((2, 3), True)))


def test_inductor():
    def function(x):
        return [P.adaptive_avg_pool2d(P.max_pool2d(x, 3, 2, 1), 1)]

    assert_trains_alike(
        torch.compile(function, fullgraph=True), function, channels_last(2, 3, 9, 8)
    )


def test_a_first_call_may_be_a_compiled_one():
    program = """
import torch, poolkit
torch._dynamo.config.error_on_recompile = True
pool = torch.compile(lambda x: poolkit.max_pool(x, 2), fullgraph=True, backend="eager")
for _ in range(2):
    assert pool(torch.arange(4)).tolist() == poolkit.max_pool(torch.arange(4), 2).tolist() == [1, 3]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_transforms_inside_a_compiled_function():
    def derivatives(module, x):
        def pool(x):
            return module.max_pool2d(x, 2)

        gradients = torch.func.vmap(torch.func.grad(lambda x: pool(x).square().sum()))(x)
        return gradients, torch.func.jvp(pool, (x,), (x.cos(),))

    x, compiled = (
        torch.randn(2, 3, 9, 8),
        torch.compile(derivatives, fullgraph=True, backend="aot_eager"),
    )
    assert_close(compiled(P, x), derivatives(F, x))


def test_compiled_autograd_of_an_eager_forward():
    x = torch.randn(2, 3, 9, 8, requires_grad=True)
    loss = P.max_pool2d(x, 2).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(x.grad, torch.autograd.grad(F.max_pool2d(x, 2).square().sum(), x)[0])


def test_errors_keep_their_type_under_compilation():
    with pytest.raises(RuntimeError, match="max_pool2d: padding is 2"):
        torch.compile(lambda x: P.max_pool2d(x, 2, padding=2), backend="eager")(torch.ones(1, 4, 4))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("make", [torch.randn, channels_last])
def test_export_with_free_sizes(make, strict):
    def function(x):
        y = poolkit.avg_pool(P.max_pool2d(x, 3, 2, 1), (3, 3), 1, 1)
        return (
            y,
            P.adaptive_avg_pool2d(y, 1),
            P.max_unpool2d(*P.max_pool2d(x, 1, 1, 0, 1, False, True), 1),
        )

    sizes = {0: Dim("batch"), 2: Dim("height", min=8), 3: Dim("width", min=8)}
    program = export(Calls(function), (make(2, 3, 9, 8),), dynamic_shapes=[sizes], strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    for each in torch.export.load(file), program.run_decompositions():
        names = {str(node.target) for node in each.graph.nodes if "poolkit" in str(node.target)}
        assert names == {"poolkit.pool.default", "poolkit.unpool.default"}
        assert_trains_alike(each.module(), function, make(4, 3, 13, 10))


def test_stored_schemas_and_calls_still_mean_the_same():
    assert str(torch.ops.poolkit.pool.default._schema) == (
        "poolkit::pool(Tensor x, int[] axes, int[]? dim_order, str kind, int[] window, "
        "int[] stride, int[] padding, int[] dilation, str rounding, SymInt[] output_size, "
        "bool skip_nan, bool return_indices, bool count_include_pad, float? divisor, float p, "
        'ScalarType? dtype, bool truncate, str options="") -> Tensor[]'
    )
    assert str(torch.ops.poolkit.unpool.default._schema) == (
        "poolkit::unpool(Tensor y, Tensor indices, int[] axes, int[]? dim_order, "
        "SymInt[] output_size, bool? check_indices, bool torch_rules) -> Tensor"
    )
    window = [-1], None, "max", [3], [2], [1, 0], [1], "ceil", []
    options = False, True, False, None, 2.0, None, False
    y, indices = torch.ops.poolkit.pool(torch.tensor([3, 1, 4, 1, 5]), *window, *options)
    assert (y.tolist(), indices.tolist()) == ([3, 4, 5], [0, 2, 4])
    assert torch.ops.poolkit.unpool(y, indices, [-1], None, [5], None, False).tolist() == [
        3,
        0,
        4,
        0,
        5,
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"axes": [5, 6]},
        {"dim_order": [0, 0, 1]},
        {"kind": "middle"},
        {"window": [2]},
        {"window": [9, 9]},
        {"stride": [0, 1]},
        {"padding": [1, 1, 1]},
        {"rounding": "up"},
    ],
    ids=str,
)
def test_operators_check_what_a_program_gives_them(change):
    x = torch.ones(1, 4, 4)
    with pytest.raises(ValueError):
        torch.ops.poolkit.pool(x, *layer_of(NORM, x)._replace(**change))


@pytest.mark.parametrize(
    "pool",
    [
        poolkit.Pool("max", (2, 2), return_indices=True),
        poolkit.Pool("avg", output_size=(2, 3)),
        NORM,
    ],
    ids=repr,
)
def test_opcheck_of_pooling(pool):
    x = channels_last(2, 3, 9, 8).requires_grad_()
    layer, values = layer_of(pool, x), derivative_arguments(x, layer_of(pool, x))
    outputs = _operators.TRAIN(x.detach(), *layer)
    saved = [x] if pool is NORM else outputs[2:]
    torch.library.opcheck(_operators.POOL, (x, *layer))
    torch.library.opcheck(_operators.TRAIN, (x, *layer))
    torch.library.opcheck(_operators.VJP, (outputs[0].requires_grad_(), *values, *saved))
    if pool is not NORM:
        torch.library.opcheck(_operators.JVP, (x, *values, *saved))


@pytest.mark.parametrize("torch_rules", [False, True])
def test_opcheck_of_unpooling(torch_rules):
    x = channels_last(2, 3, 9, 8).requires_grad_()
    y, indices = F.max_pool2d(x.detach(), 2, return_indices=True)
    layer = indices, [-2, -1], None
    torch.library.opcheck(
        _operators.UNPOOL, (y.requires_grad_(), *layer, [9, 8], True, torch_rules)
    )
    torch.library.opcheck(_operators.UNPOOL_VJP, (x, *layer, torch_rules))


@pytest.mark.parametrize(
    "pool", [lambda x: P.max_pool2d(x, 2), lambda x: poolkit.max_pool(x, (2, 2))]
)
class TestCallsThatMustNotGoStraightToAKernel:
    x = torch.arange(432.0).cos().view(2, 3, 9, 8)

    @pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
    def test_make_fx(self, pool, mode):
        assert_close(make_fx(pool, tracing_mode=mode)(self.x)(-self.x), F.max_pool2d(-self.x, 2))

    @pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
    def test_jit_trace(self, pool):
        assert_close(torch.jit.trace(pool, self.x)(-self.x), F.max_pool2d(-self.x, 2))

    def test_tensors_without_memory(self, pool):
        with FakeTensorMode() as mode:
            assert pool(mode.from_tensor(self.x)).shape == (2, 3, 4, 4)
        assert pool(self.x.to("meta")).shape == (2, 3, 4, 4)
        assert_close(pool(torch._efficientzerotensor(2, 3, 9, 8)), torch.zeros(2, 3, 4, 4))

    def test_negated_view(self, pool):
        assert_close(pool(self.x._neg_view()), F.max_pool2d(-self.x, 2))

    def test_subclass(self, pool):
        class Tagged(torch.Tensor):
            pass

        assert type(pool(self.x.as_subclass(Tagged))) is Tagged

    def test_function_mode(self, pool):
        seen = []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.append(func)
                return func(*args, **kwargs or {})

        with Watch():
            pool(self.x)
        assert _operators.POOL in seen

    def test_tensor_that_outlived_its_transform(self, pool):
        escaped = []
        torch.func.grad(lambda x: escaped.append(x) or x.sum())(self.x)
        assert_close(pool(escaped[0]), F.max_pool2d(self.x, 2))

    def test_sparse_tensor(self, pool):
        with pytest.raises((TypeError, NotImplementedError), match="is a sparse tensor"):
            pool(self.x.to_sparse())

    def test_nested_tensor(self, pool):
        with pytest.raises((TypeError, NotImplementedError), match="is a nested tensor"):
            pool(torch.nested.as_nested_tensor(list(self.x), layout=torch.jagged))

    @pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="built without MKL-DNN")
    def test_mkldnn_tensor(self, pool):
        with pytest.raises((TypeError, NotImplementedError), match="is an MKL-DNN tensor"):
            pool(self.x.to_mkldnn())


def test_symbolic_tracing_of_a_converted_model():
    model = torch.nn.Sequential(
        torch.nn.MaxPool2d(2), torch.nn.LPPool2d(3, 2), torch.nn.AdaptiveAvgPool2d(1)
    )
    x = torch.rand(2, 3, 9, 8)
    expected = model(x)
    assert_close(torch.fx.symbolic_trace(poolkit.torch.convert(model))(x), expected)
