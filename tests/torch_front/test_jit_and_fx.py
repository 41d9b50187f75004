"""The two older tracers, `torch.jit.trace` and `torch.fx`, follow sizes taken from the input."""

import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.fx import symbolic_trace
from torch.testing import assert_close

import poolkit
from poolkit.torch import functional as P

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def unpool(module, x, **options):
    y, indices = module.max_pool2d(x, 2, return_indices=True)
    return module.max_unpool2d(y, indices, 2, **options)


def unpool_whole(module, x):
    window = x.size(2), x.size(3)
    y, indices = module.max_pool2d(x, window, return_indices=True)
    return module.max_unpool2d(y, indices, window)


SIZED_BY_INPUT = {
    "none": lambda m, x: m.adaptive_avg_pool2d(x, (None, 1)),
    "none_beside_zero": lambda m, x: (
        m.adaptive_avg_pool2d(x.detach(), (None, 0)).sum(3) + x[..., 0]
    ),
    "output_size": lambda m, x: m.adaptive_max_pool2d(x, (x.size(2) // 2, 3), True)[0],
    "one_output_size": lambda m, x: m.adaptive_avg_pool1d(x[0], x.size(3) - 1),
    "window": lambda m, x: m.avg_pool2d(x, x.shape[2:]),
    "one_window": lambda m, x: m.max_pool2d(x, x.size(2)),
    "stride": lambda m, x: m.max_pool2d(x, 2, (x.size(2) // 2, 1)),
    "padding": lambda m, x: m.avg_pool2d(x, (x.size(2), 3), 1, (x.size(2) // 2, 1)),
    "dilation": lambda m, x: m.max_pool2d(x, 2, 1, 0, x.size(2) // 2),
    "divisor": lambda m, x: m.avg_pool2d(x, 2, divisor_override=x.size(3)),
    "norm": lambda m, x: m.lp_pool2d(x, 2, (x.size(2), 2)),
    "root_of_powers": lambda m, x: m.lp_pool2d(x, 3, (x.size(2), 2)),
    "norm_type": lambda m, x: m.lp_pool2d(x, x.size(2), 2),
    "unpool": lambda m, x: unpool(m, x[:, :, :8, :12]),
    "unpool_to_shape": lambda m, x: unpool(m, x, output_size=x.shape),
    "unpool_window": unpool_whole,
}


def trained(function):
    """Run on other sizes than a trace saw. Every call gets the same input."""
    x = (torch.arange(468.0).cos() + 2).view(2, 2, 9, 13).requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y.square().sum(), x)


def traced_and_stored(function):
    traced, file = torch.jit.trace(lambda x: function(x), torch.rand(1, 2, 4, 4)), io.BytesIO()
    torch.jit.save(traced, file)
    return traced, torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", SIZED_BY_INPUT)
def test_jit_trace_follows_sizes(name):
    expected = trained(partial(SIZED_BY_INPUT[name], F))
    for traced in traced_and_stored(partial(SIZED_BY_INPUT[name], P)):
        assert_close(trained(traced), expected)


def gradient_of_itself(x):
    y, backward = poolkit.Pool("max", (2, 2)).vjp(x)
    return backward(y)


OWN = {
    "same": lambda x: poolkit.avg_pool(x, (3, 3), 2, "same"),
    "none": lambda x: poolkit.adaptive_max_pool(x, (None, 1)),
    "vjp": gradient_of_itself,
    "window": lambda x: poolkit.avg_pool(x, x.shape[2:]),
    "steps": lambda x: poolkit.max_pool(x, (3, 3), x.size(2) // 2, (x.size(3) // 8, 1)),
    "output_size": lambda x: poolkit.adaptive_avg_pool(x, (x.size(2) // 2, 3)),
    "unpool": lambda x: poolkit.max_unpool(
        *poolkit.max_pool(x, (2, 2), return_indices=True), x.shape[2:]
    ),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", OWN)
def test_jit_trace_of_poolkits_own_interface(name):
    for traced in traced_and_stored(OWN[name]):
        assert_close(trained(traced), trained(OWN[name]))


def test_jit_trace_of_a_converted_model():
    model = poolkit.torch.convert(torch.nn.AdaptiveAvgPool2d((None, 1)))
    traced = torch.jit.trace(model, torch.rand(1, 2, 4, 4))
    x = torch.rand(1, 2, 8, 12)
    assert_close(traced(x), x.mean(3, keepdim=True))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_checks_a_traced_size():
    with pytest.raises(RuntimeError, match=r"kernel_size is tensor\(0\), but must be at least 1"):
        torch.jit.trace(lambda x: P.max_pool2d(x, x.size(2) - 4), torch.rand(1, 2, 4, 4))


@pytest.mark.parametrize("name", SIZED_BY_INPUT)
def test_fx_follows_sizes(name):
    traced = symbolic_trace(lambda x: SIZED_BY_INPUT[name](P, x))
    expected = trained(partial(SIZED_BY_INPUT[name], F))
    for each in traced, pickle.loads(pickle.dumps(traced)):
        assert_close(trained(each), expected)


class PoolsAConstant(torch.nn.Module):
    """The input is a real tensor, and only the other arguments are proxies."""

    def __init__(self):
        super().__init__()
        self.table, self.places = torch.rand(1, 4, 4), torch.arange(16).view(1, 4, 4)

    def forward(self, x):
        return (
            P.adaptive_avg_pool2d(self.table, x.shape),
            P.max_pool2d(self.table, (x.size(0), 1)),
            P.lp_pool2d(self.table, x.size(1), 2),
            P.max_unpool2d(self.table, self.places, x.size(0)),
        )


def test_fx_proxies_beside_a_real_input():
    model, x = PoolsAConstant(), torch.empty(2, 3)
    assert_close(symbolic_trace(model)(x), model(x))


def test_an_fx_graph_follows_autocast():
    traced = symbolic_trace(lambda x: P.avg_pool3d(x, 2))
    x = torch.rand(1, 2, 2, 2).bfloat16()
    with torch.autocast("cpu"):
        assert_close(traced(x), F.avg_pool3d(x, 2))
    assert traced(x).dtype == torch.bfloat16
