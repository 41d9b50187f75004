"""Arrays whose memory does not hold what they stand for, as after sharded training frees it."""

import numpy
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import poolkit
from poolkit import cudnn
from poolkit.compat import chainer
from poolkit.torch import functional

POOL = poolkit.Pool("max", (1, 1))
DESCRIPTOR = cudnn.PoolingDescriptor("MAX", "PROPAGATE", (1, 1), 0, 1)
WHOLE = torch.ones(1, 1, 64, 64)


class Subclass(torch.Tensor):
    pass


def by_autograd(dy):
    x = WHOLE.clone().requires_grad_()
    return torch.autograd.grad(functional.avg_pool2d(x, 1), x, dy)


CALLS = {
    "x": POOL,
    "out": lambda out: POOL(WHOLE, out=out),
    "dy": lambda dy: POOL.vjp(WHOLE)[1](dy),
    "y": lambda y: poolkit.max_unpool(y, WHOLE.long(), (2, 2)),
    "x of the drop-in": lambda x: functional.max_pool2d(x, 1),
    "x of an operator": lambda x: POOL(x.as_subclass(Subclass)),
    "dy of autograd": by_autograd,
    "x of a descriptor": lambda x: DESCRIPTOR.forward(cudnn.Handle(), x, WHOLE.clone()),
    "y of a descriptor": lambda y: DESCRIPTOR.forward(cudnn.Handle(), WHOLE, y),
    "x of Chainer": lambda x: chainer.max_pooling_2d(x, 1),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("offset", "left"), [(0, 0), (4096, 0), (0, 16380), (4096, 16384)])
def test_a_freed_or_shrunk_storage_is_refused(name, offset, left):
    tensor = torch.ones(offset + WHOLE.numel())[offset:].view_as(WHOLE)
    CALLS[name](tensor)
    tensor.untyped_storage().resize_(left)
    error = cudnn.CudnnError if "descriptor" in name else ValueError
    with pytest.raises(error, match=f"{name.split()[0]} has a storage of {left} bytes"):
        CALLS[name](tensor)


@pytest.mark.parametrize("left", [0, 16380])
@pytest.mark.parametrize("unpool", [poolkit.max_unpool, functional.max_unpool2d])
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_the_storage_of_indices_is_checked_before_their_range(unpool, kind, left):
    y, indices = WHOLE.as_subclass(kind), WHOLE.long()
    unpool(y, indices, (2, 2))
    indices.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=f"indices has a storage of {left} bytes"):
        unpool(y, indices, (2, 2))


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_slice_of_a_traced_tensor_is_refused():
    def pool_a_slice(x):
        return chainer.max_pooling_2d(x[..., 2:, :], 2)

    with pytest.raises(ValueError, match="x has a storage of 0 bytes"):
        torch.func.functionalize(pool_a_slice)(WHOLE)
    with pytest.raises(ValueError, match="x has a storage of 0 bytes"):
        pool_a_slice(FakeTensorMode().from_tensor(WHOLE))


def test_a_tangent_is_not_dropped():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x has a tangent"):
        chainer.max_pooling_2d(forward_ad.make_dual(WHOLE, WHOLE), 2)


def test_a_buffer_of_objects_is_not_raw_memory():
    descriptor = cudnn.TensorDescriptor("float", (1, 4))
    for dtype in object, [("number", "f8"), ("thing", object)]:
        with pytest.raises(cudnn.CudnnError, match="memory is a buffer of Python objects"):
            descriptor.bind(memoryview(numpy.zeros(4, dtype)))
    assert descriptor.bind(memoryview(numpy.zeros(4, [("Out", "f4")]))).memory.size == 16
