"""What PyTorch's own samples leave out: norms, types, memory formats, autocast and arguments."""

import inspect
import math

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from poolkit.torch import functional as P

NAMES = P.__all__


def call(module, name, x):
    if "unpool" in name:
        places = torch.arange(x.shape[-int(name[-2]) :].numel()).view(x.shape[-int(name[-2]) :])
        return getattr(module, name)(x, places.expand(x.shape), 2)
    return getattr(module, name)(x, *[2] * (2 if name.startswith("lp") else 1))


def sample(name):
    return torch.randn(2, 3, *[4] * int(name[-2]))


@pytest.mark.parametrize("name", [name for name in NAMES if "avg" not in name])
def test_signature(name):
    def spelling(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert spelling(getattr(P, name)) == spelling(getattr(F, f"_{name}", None) or getattr(F, name))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("p", [1, 2, 3, 4.0, 1.5, -1, math.inf, -math.inf])
def test_lp_pool_has_pytorchs_rules(p, ceil_mode):
    x = torch.randn(2, 6, 7, dtype=torch.float64)
    x[0] = x[0].abs()
    x[0, :3, :3] *= p < 0
    x.requires_grad_()

    def run(module):
        y = module.lp_pool2d(x, p, (3, 2), 2, ceil_mode)
        return y, torch.autograd.grad(y.sum(), x)[0][0]

    if math.isinf(p) and torch.__version__ < "2.13":
        pytest.skip("PyTorch takes an infinite order from 2.13")
    assert_close(run(P), run(F), equal_nan=True)


@pytest.mark.parametrize("shape", [(), (1,), (3, 1, 1)])
def test_lp_pool_can_learn_its_order(shape):
    x = torch.rand(2, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    p = (2 + torch.rand(shape, dtype=torch.float64)).requires_grad_()

    def run(module):
        y = module.lp_pool2d(x, p, 2)
        return y, torch.autograd.grad(y.sum(), (x, p))

    assert_close(run(P), run(F))


def test_integer_means_truncate():
    x = torch.tensor([[[-3, -4, 3, 4, 7]]])
    for options in {}, {"divisor_override": -3}, {"ceil_mode": True}:
        assert_close(P.avg_pool2d(x, (1, 2), **options), F.avg_pool2d(x, (1, 2), **options))
    assert_close(P.adaptive_avg_pool1d(x.to(torch.int8), 1), torch.ones(1, 1, 1, dtype=torch.int8))


def test_the_first_nan_wins_and_an_empty_window_has_no_index():
    x = torch.tensor([[1, math.nan, math.nan]])
    assert P.max_pool1d(x, 3, return_indices=True)[1].item() == 1
    y, index = P.max_pool1d(x[:, :1], 2, 1, 1, 2, return_indices=True)
    assert (y.item(), index.item()) == (-math.inf, -1)


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("2d")])
def test_memory_format_is_pytorchs(name):
    x = sample(name)
    last = x.contiguous(memory_format=torch.channels_last)
    one_channel = torch.empty(2, 1, 4, 4, memory_format=torch.channels_last).normal_()
    for view in x, last, last[0], last[:, :2, ::2], x.mT, x.transpose(0, 1), one_channel:
        ours, theirs = call(P, name, view), call(F, name, view)
        assert_close(ours, theirs)
        for form in torch.contiguous_format, torch.channels_last:
            assert ours.is_contiguous(memory_format=form) == theirs.is_contiguous(
                memory_format=form
            )


@pytest.mark.parametrize("name", [name for name in NAMES if name.endswith("3d")])
def test_channels_last_3d_is_kept(name):
    x = sample(name).contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    y = call(P, name, x)
    (dx,) = torch.autograd.grad(y.sum(), x)
    assert_close(y, call(F, name, x))
    assert all(t.is_contiguous(memory_format=torch.channels_last_3d) for t in (y, dx))


@pytest.mark.parametrize("name", NAMES)
def test_autocast_gives_pytorchs_type(name):
    x = sample(name).bfloat16()
    with torch.autocast("cpu"):
        assert_close(call(P, name, x), call(F, name, x), rtol=0.02, atol=0.02)


def test_deterministic_and_inference_modes():
    x = sample("2d").requires_grad_()
    expected = torch.autograd.grad(call(F, "max_unpool2d", F.adaptive_max_pool2d(x, 2)).sum(), x)
    torch.use_deterministic_algorithms(True)
    try:
        y = call(P, "max_unpool2d", P.adaptive_max_pool2d(x, 2))
        assert_close(torch.autograd.grad(y.sum(), x), expected)
    finally:
        torch.use_deterministic_algorithms(False)
    with torch.inference_mode():
        assert P.adaptive_max_pool2d(x, 2).is_inference()


@pytest.mark.parametrize(
    "output_size", [0, (0, 2), [None, 0], (numpy.int64(0), 2), numpy.array([2, 0])]
)
def test_an_adaptive_output_may_be_empty(output_size):
    x = sample("2d")
    assert_close(P.adaptive_avg_pool2d(x, output_size), F.adaptive_avg_pool2d(x, output_size))
    assert_close(*[module.adaptive_max_pool2d(x, output_size, True) for module in (P, F)])


@pytest.mark.parametrize(
    "size", [[2, 2], (2,), numpy.int32(2), numpy.array([2, 2]), torch.tensor(2), torch.Size([2, 2])]
)
def test_sizes_as_people_write_them(size):
    x = sample("2d")
    assert_close(P.max_pool2d(x, size, []), F.max_pool2d(x, 2))


X, INDICES = torch.ones(1, 4, 4), torch.zeros(1, 4, 4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: P.max_pool2d(X, 2.0), TypeError, "kernel_size is 2.0"),
        (lambda: P.max_pool2d(X, 2, True), TypeError, "stride is True"),
        (lambda: P.max_pool2d(X, lambda: 2), TypeError, "kernel_size is <function"),
        (lambda: P.max_pool2d(X, (2, 2, 2)), RuntimeError, r"kernel_size is \(2, 2, 2\)"),
        (lambda: P.max_pool2d(X, 2, padding="same"), TypeError, "padding is 'same'"),
        (lambda: P.max_pool2d(X, 2, ceil_mode="yes"), TypeError, "ceil_mode is 'yes'"),
        (lambda: P.max_pool2d(X.numpy(), 2), TypeError, "input is a ndarray"),
        (lambda: P.max_pool2d(X.cfloat(), 2), NotImplementedError, "dtype torch.complex64"),
        (lambda: P.avg_pool2d(X.bool(), 2), NotImplementedError, "dtype torch.bool"),
        (lambda: P.avg_pool2d(X, 2, divisor_override=0.5), TypeError, "divisor_override is 0.5"),
        (lambda: P.lp_pool2d(X, 3, 5), RuntimeError, "lp_pool2d: kernel_size 5 spans 5"),
        (lambda: P.lp_pool2d(X, "2", 2), TypeError, "norm_type is '2'"),
        (lambda: P.adaptive_avg_pool2d(X[:, :0], 1), RuntimeError, r"shape \(1, 0, 4\)"),
        (lambda: P.adaptive_avg_pool2d(X[None], (0, 2, 2)), RuntimeError, r"is \(0, 2, 2\)"),
        (lambda: P.max_unpool2d(X, INDICES.int(), 2), RuntimeError, "indices is torch.int32"),
        (lambda: P.max_unpool2d(X, INDICES - 1, 2), RuntimeError, "indices holds -1"),
        (lambda: P.max_unpool2d(X, INDICES, 2, output_size=(8, 10)), ValueError, "output_size"),
        (lambda: P.max_unpool2d(X, INDICES, 2, output_size=(8, -1)), ValueError, "output_size"),
        (lambda: P.max_unpool2d(X, INDICES, 2, output_size=(8,)), ValueError, "output_size"),
    ],
)
def test_bad_arguments_even_after_good_ones(bad, error, message):
    P.max_pool2d(X, 2), P.max_pool2d(X, 2, 1)
    with pytest.raises(error, match=message):
        bad()
