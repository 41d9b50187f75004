"""PyTorch's CPU tensors, alone and mixed with NumPy's arrays."""

import numpy
import pytest
from api.common import sample

from poolkit import Pool, max_pool, max_unpool

torch = pytest.importorskip("torch")

MAX = Pool("max", (3, 3), 2, 1, return_indices=True)
SHAPE = 2, 5, 7, 9
TENSOR = torch.zeros(2, 2, 2)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_tensor_gives_tensors(memory_format):
    x = torch.from_numpy(sample(SHAPE)).contiguous(memory_format=memory_format)
    y, indices = MAX(x)
    expected = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)
    torch.testing.assert_close((y, indices), expected, rtol=0, atol=0, check_stride=True)
    out = torch.zeros_like(y)
    assert MAX(x, out=out)[0] is out and torch.equal(out, y)


def test_explain_takes_a_tensor_that_requires_a_gradient():
    x = torch.ones(SHAPE, requires_grad=True)
    assert MAX.explain(x) == MAX.explain(x.detach())


def test_out_is_refused_where_a_gradient_would_be_lost():
    with pytest.raises((ValueError, TypeError), match="gradient"):
        max_pool(torch.ones(4, requires_grad=True), 2, out=torch.zeros(2))


def test_a_sparse_x_is_named():
    with pytest.raises(TypeError, match="x is a sparse"):
        max_pool(torch.ones(2, 2).to_sparse(), 2)


def test_a_tensor_is_refused_untouched_as_out_of_a_numpy_array():
    x, out = numpy.arange(1.0, 9.0), torch.zeros(4).double()
    max_pool(x, 2, out=numpy.zeros(4))  # a cached plan must not skip the checks
    with pytest.raises(TypeError, match=r"out is a torch\.Tensor"):
        max_pool(x, 2, out=out)
    assert not out.any() and x.tolist() == list(range(1, 9))


def test_a_tensor_is_refused_as_dy_of_a_numpy_array():
    _, backward = Pool("max", 2).vjp(numpy.ones(4))
    with pytest.raises(TypeError, match=r"dy is a torch\.Tensor, but must be a NumPy array"):
        backward(torch.ones(2).double())


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_unpooling_is_pytorchs(memory_format):
    x = torch.from_numpy(sample((2, 3, 9, 8))).contiguous(memory_format=memory_format)
    y, indices = max_pool(x, (3, 3), 2, 1, return_indices=True)
    expected = torch.nn.functional.max_unpool2d(y, indices, 3, 2, 1, (9, 8))
    torch.testing.assert_close(max_unpool(y, indices, (9, 8)), expected, check_stride=True)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": torch.zeros(2, 2, 2).long()}, TypeError, "indices is a torch.Tensor"),
        ({"y": TENSOR, "indices": TENSOR.long().to("meta")}, ValueError, "indices is on meta"),
        ({"y": TENSOR.to("meta"), "indices": TENSOR.long()}, ValueError, "indices is on cpu"),
        ({"y": TENSOR, "indices": TENSOR.long().to_sparse()}, TypeError, "indices is a sparse"),
    ],
)
def test_wrong_indices_are_named(options, error, message):
    with pytest.raises(error, match=message):
        max_unpool(**{"y": numpy.zeros((2, 2, 2)), "output_size": (4, 4), **options})
