"""Both modes of differentiation, to the second order, and `torch.func`."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import poolkit
from poolkit.torch import functional as P

REPEATS = torch.tensor([[[1, 1, 4, 4, 9]]])
SPOTS = torch.tensor([0, math.nan, math.nan, math.nan, 0])


def unpool(module, x):
    return module.max_unpool1d(x, torch.tensor([1, 2, 4, 7, 9]).expand(x.shape), 2)


SHARED = {
    "max": lambda module, x: module.max_pool2d(x, 3, 2, 1),
    "avg": lambda module, x: module.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive_max": lambda module, x: module.adaptive_max_pool2d(x, (2, 3), True)[0],
    "adaptive_avg": lambda module, x: module.adaptive_avg_pool2d(x, (2, 3)),
    "lp": lambda module, x: module.lp_pool2d(x, 2, 3, 1),
    "unpool": unpool,
}
OWN = {
    "min_by_axis": lambda x: poolkit.min_pool(x, (6, 6), 1, "same"),
    "sum": lambda x: poolkit.sum_pool(x, 2, 1, (1,), axes=1, dilation=2),
    "lp_3": lambda x: poolkit.lp_pool(x, (2, 2), 1, p=3),
    "lp_inf": lambda x: poolkit.lp_pool(x, (2, 2), 1, p=math.inf),
    "lp_skip": lambda x: poolkit.lp_pool(x + SPOTS, (1, 2), 1, nan="skip"),
    "avg_skip": lambda x: poolkit.avg_pool(x + SPOTS, (2, 2), 1, nan="skip").nan_to_num(),
    "unpool_repeats": lambda x: poolkit.max_unpool(x, REPEATS.expand(x.shape), (10,)),
    "vjp": lambda x: poolkit.Pool("lp", (2, 2), 1, p=3).vjp(x)[1](x[:, 1:, 1:]),
}
FUNCTIONS = {name: partial(call, P) for name, call in SHARED.items()} | OWN


def sample(*batch):
    return torch.randn(*batch, 2, 4, 5, dtype=torch.float64)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_match_differences(name):
    x = sample().requires_grad_()
    assert gradcheck(FUNCTIONS[name], x, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(FUNCTIONS[name], x, check_fwd_over_rev=True, fast_mode=True)


def energy(function):
    return lambda x: function(x).sin().sum()


TRANSFORMS = {
    "grad": lambda f, x: grad(energy(f))(x[0]),
    "vmap": lambda f, x: vmap(f, 1)(x.transpose(0, 1)),
    "vmap_twice": lambda f, x: vmap(vmap(f))(x[None]),
    "vmap_grad": lambda f, x: vmap(grad(energy(f)))(x),
    "grad_vmap": lambda f, x: grad(energy(vmap(f)))(x),
    "jvp": lambda f, x: jvp(f, (x[0],), (x[1],)),
    "hessian": lambda f, x: hessian(energy(f))(x[0]),
    "reverse_twice": lambda f, x: jacrev(jacrev(energy(f)))(x[0]),
    "forward_twice": lambda f, x: jacfwd(jacfwd(energy(f)))(x[0]),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x[0]),
    "vectorized": lambda f, x: torch.autograd.functional.hessian(energy(f), x[0], vectorize=True),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop.*aten")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", SHARED)
def test_transforms_agree_with_pytorch(name, transform):
    x = sample(3)
    ours, theirs = (TRANSFORMS[transform](partial(SHARED[name], module), x) for module in (P, F))
    assert_close(ours, theirs)


def test_repeated_indices_have_pytorchs_derivatives():
    def derivatives(module, y):
        x = module.max_unpool1d(y, REPEATS, 2)
        (dy,) = torch.autograd.grad(x.pow(3).sum(), y, create_graph=True)
        return dy, torch.autograd.grad(dy.sum(), y)

    y = torch.tensor([[[2.0, 2.0, 3.0, 3.0, 5.0]]], requires_grad=True)
    assert_close(derivatives(P, y), derivatives(F, y))


def saved_bytes(function, x):
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = function(x)
    return sum(sizes), y.numel()


@pytest.mark.parametrize("name", ["max", "avg"])
def test_training_keeps_a_byte_an_output_or_nothing(name):
    x = sample().requires_grad_()
    kept, outputs = saved_bytes(partial(SHARED[name], P), x)
    assert kept == (outputs if name == "max" else 0)
    assert saved_bytes(partial(SHARED[name], F), x)[0] >= x.nbytes


def test_input_and_output_may_change_in_place_after_a_max():
    x = sample().requires_grad_()
    copy = x.clone()
    y = P.max_pool2d(copy, 3, 2, 1).relu_()
    copy.zero_()
    expected = torch.autograd.grad(F.max_pool2d(x, 3, 2, 1).relu().sum(), x)
    assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_a_norm_notices_that_its_input_changed():
    x = sample().requires_grad_().clone()
    y = P.lp_pool2d(x, 2, 3, 1)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x = sample().requires_grad_()
    checkpoint(FUNCTIONS["max"], x, use_reentrant=reentrant).square().sum().backward()
    assert_close(x.grad, torch.autograd.grad(SHARED["max"](F, x).square().sum(), x)[0])


def test_result_of_another_type():
    x = sample().float().requires_grad_()
    y = poolkit.avg_pool(x, (2, 2), dtype=torch.float64)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(F.avg_pool2d(x, 2).sum(), x))
    tangent = jvp(lambda x: poolkit.avg_pool(x, (2, 2), dtype="float64"), (x,), (x,))[1]
    assert_close(tangent, y)
    assert not poolkit.avg_pool(x, (2, 2), dtype=torch.int32).requires_grad


def test_out_is_refused_only_where_a_gradient_is_needed():
    x, out = sample().requires_grad_(), torch.zeros(2, 2, 2, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"out is given.*require a gradient"):
        poolkit.max_pool(x, (2, 2), out=out)
    assert not out.any()
    with torch.no_grad():
        assert poolkit.max_pool(x, (2, 2), out=out) is out
    assert_close(out, F.max_pool2d(x, 2))
