"""What only a GPU has: streams, CUDA graphs, its autocast and its autograd thread."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import poolkit
from poolkit.torch import functional as P

pytestmark = pytest.mark.gpu


def network(module, x):
    y, indices = module.max_pool2d(module.max_pool2d(x, 9, 1, 4), 2, return_indices=True)
    y = module.avg_pool2d(module.max_unpool2d(y, indices, 2), 3, 2, 1)
    return module.adaptive_avg_pool2d(module.lp_pool2d(y.abs() + 1, 2, 2), 1)


def step(module, x):
    x = x.detach().requires_grad_()
    y = network(module, x)
    return y.detach(), torch.autograd.grad(y.sum(), x)[0]


def sample(form=torch.contiguous_format):
    return torch.randn(2, 8, 16, 16, device="cuda").contiguous(memory_format=form)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last], ids=str)
def test_training_is_pytorchs_and_repeats(form):
    x = sample(form)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = step(P, x), step(P, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, step(F, x))
    assert_close(first, second, rtol=0, atol=0)


def test_kernels_follow_the_current_stream():
    x, stream = sample(), torch.cuda.Stream()
    P.max_pool2d(x, 2)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        y = P.max_pool2d(late.copy_(x), 2)
    stream.synchronize()
    assert torch.equal(y, F.max_pool2d(x, 2))


def test_cuda_graph():
    x, graph = sample(), torch.cuda.CUDAGraph()
    step(P, x)
    with torch.cuda.graph(graph):
        outputs = step(P, x)
    x.copy_(sample())
    graph.replay()
    assert_close(outputs, step(F, x))


@pytest.mark.usefixtures("compiler")
def test_inductor_with_cuda_graphs():
    compiled = torch.compile(lambda x: network(P, x), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = sample().requires_grad_()
        y = compiled(x)
        assert_close((y, torch.autograd.grad(y.sum(), x)[0]), step(F, x))
        del y


def test_autocast_and_transforms():
    x = sample().half()
    with torch.autocast("cuda"):
        for call in lambda m: m.max_pool2d(x, 2), lambda m: m.lp_pool2d(x, 2, 2):
            assert_close(call(P), call(F))
    ours = torch.func.vmap(torch.func.grad(lambda x: poolkit.max_pool(x, (2, 2)).sum()))(x)
    assert_close(ours, torch.func.grad(lambda x: F.max_pool2d(x, 2).sum())(x))
