"""`poolkit.compat.cupy`, on NumPy arrays and on CuPy's."""

import concurrent.futures

import numpy
import pytest
from support.descriptors import expect

from poolkit.compat import cupy as helpers
from poolkit.cudnn import api

MAX, NHWC, NAN = api.CUDNN_POOLING_MAX, api.CUDNN_TENSOR_NHWC, numpy.nan


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return pytest.importorskip(request.param)


def test_pooling_skips_nan_and_takes_its_size_from_y(xp):
    x = xp.asarray([[[[5, 4, NAN, 2, 1], [0, 0, 0, 3, 0]]]], "float32")[..., ::-1]
    y, layer = xp.empty((1, 1, 1, 3), "float32"), ((2, 2), (2, 2), (0, 0), MAX)
    assert helpers.pooling_forward(x, y, *layer) is y
    gx = helpers.pooling_backward(x, y, y + 10, *layer)
    assert y.tolist() == [[[[3, 4, 5]]]]
    assert gx.tolist() == [[[[0, 0, 0, 14, 15], [0, 13, 0, 0, 0]]]]
    assert type(gx) is xp.ndarray and gx.flags.c_contiguous


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (1, 2, 1, 2, 1, 2, 1, 2, 3), (0, 3)], ids=str)
def test_activations_take_any_rank(xp, shape):
    x = xp.asarray(numpy.resize([7.0, -1.0, 2.0], shape))
    y = helpers.activation_forward(x, api.CUDNN_ACTIVATION_CLIPPED_RELU, 6.0)
    gx = helpers.activation_backward(x, y, x, api.CUDNN_ACTIVATION_CLIPPED_RELU, coef=6.0)
    assert (y.shape, gx.shape, type(y)) == (shape, shape, xp.ndarray)
    assert (y == x.clip(0, 6)).all() and (gx == x * (x == 2)).all()


def test_descriptors(xp):
    x, volume = xp.empty((2, 4, 5, 3), "float16"), xp.empty((2, 3, 4, 5, 6))
    tensors = [
        helpers.create_tensor_descriptor(x),
        helpers.create_tensor_descriptor(x, NHWC),
        helpers.create_tensor_descriptor(volume, NHWC),
        helpers.create_tensor_nd_descriptor(x[0]),
    ]
    assert [api.getTensorNdDescriptor(tensor.value) for tensor in tensors] == [
        (2, 4, (2, 4, 5, 3), (60, 15, 3, 1)),
        (2, 4, (2, 3, 4, 5), (60, 1, 15, 3)),
        (1, 5, volume.shape, (360, 120, 30, 6, 1)),
        (2, 3, (4, 5, 3), (15, 3, 1)),
    ]
    flat, deep = helpers.create_filter_descriptor(x, NHWC), helpers.create_filter_descriptor(volume)
    assert api.getFilter4dDescriptor(flat.value) == (2, NHWC, 2, 3, 4, 5)
    assert api.getFilterNdDescriptor(deep.value) == (1, 0, 5, volume.shape)


def test_the_stride_comes_before_the_padding():
    pool = helpers.create_pooling_descriptor([3, 4, 5], (2, 2, 2), numpy.array([0, 1, 0]), 2)
    assert api.getPoolingNdDescriptor(pool.value) == (2, 0, 3, (3, 4, 5), (0, 1, 0), (2, 2, 2))


def test_a_descriptor_is_destroyed_on_collection():
    destroyed = []
    for value in (0, 5):
        helpers.Descriptor(value, destroyed.append)
    assert destroyed == [5]
    value = helpers.create_pooling_descriptor((2,), (2,), (0,), MAX).value
    with expect("BAD_PARAM", "was it destroyed"):
        api.getPoolingNdDescriptor(value)


def test_each_thread_has_a_handle_and_a_destroyed_one_is_replaced():
    mine = helpers.get_handle()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        assert other.submit(helpers.get_handle).result() != mine == helpers.get_handle()
    api.destroy(mine)
    assert api.getStream(helpers.get_handle()) == 0


@pytest.mark.gpu
def test_the_flat_layer_runs_on_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.arange(-2.0, 2.0).reshape(1, 4)
        handle, tensor = helpers.get_handle(), helpers.create_tensor_descriptor(x)
        assert api.getStream(handle) == stream.ptr
        api.activationForward(handle, 1, 1.0, tensor.value, x.data.ptr, 0.0, tensor.value, x.data)
        assert x.tolist() == [[0, 0, 0, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("create", [api.create, helpers.get_handle])
def test_an_older_handle_follows_cupys_current_stream(create):
    """Only work on the capturing stream enters the graph, and so waits for its launch."""
    cupy = pytest.importorskip("cupy")
    x = cupy.full((1, 4), -1.0)
    handle, tensor = create(), helpers.create_tensor_descriptor(x)

    def relu():
        api.activationForward(handle, 1, 1.0, tensor.value, x.data.ptr, 0.0, tensor.value, x.data)

    relu()
    x.fill(-1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        relu()
        graph = stream.end_capture()
        cupy.cuda.Device().synchronize()
        assert x.tolist() == [[-1] * 4]
        graph.launch()
        assert x.tolist() == [[0] * 4]
    api.destroy(handle)


def test_refusals():
    x = numpy.zeros((1, 1, 4, 4))
    with pytest.raises(ValueError, match=r"^ksize, stride, and pad must be of same length$"):
        helpers.create_pooling_descriptor((2, 2), (2,), (0, 0), MAX)
    with pytest.raises(TypeError, match="ksize is 2"):
        helpers.create_pooling_descriptor(2, (2,), (0,), MAX)
    with expect("BAD_PARAM", r"ksize is \(0,\)"):
        helpers.create_pooling_descriptor((0,), (2,), (0,), MAX)
    with pytest.raises(ValueError, match=r"y has strides .* C-contiguous"):
        helpers.pooling_forward(x, x.copy()[..., ::2], (1, 2), (1, 2), (0, 0), MAX)
    with pytest.raises(ValueError, match=r"arr has strides .* C-contiguous"):
        helpers.create_tensor_descriptor(x.T)
    with pytest.raises(TypeError, match="x has dtype int8"):
        helpers.activation_forward(x.astype("int8"), 1)
    with pytest.raises(TypeError, match="x is a list"):
        helpers.activation_forward([1.0], 1)
    with pytest.raises(TypeError, match="dtype is int32"):
        helpers.get_data_type("int32")
