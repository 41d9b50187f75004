"""Setting, getting, and the lives of handles and descriptors."""

import copy
import gc
import pickle
import weakref

import ml_dtypes
import numpy
import pytest
import torch
from support.descriptors import expect, in_format

from poolkit import cudnn
from poolkit._gpu.runtime import driver
from poolkit.cudnn import (
    ActivationDescriptor,
    ActivationMode,
    DataType,
    FilterDescriptor,
    Handle,
    NanPropagation,
    PoolingDescriptor,
    PoolingMode,
    TensorDescriptor,
    TensorFormat,
    api,
)

FIELDS = {
    TensorDescriptor: (DataType.HALF, (2, 3, 4), (50, 10, 2)),
    FilterDescriptor: (DataType.DOUBLE, TensorFormat.NHWC, (8, 3, 5, 5)),
    PoolingDescriptor: (PoolingMode(3), NanPropagation(1), (3, 4, 5), (0, 1, 2), (6, 7, 8)),
    ActivationDescriptor: (ActivationMode.ELU, NanPropagation(0), 0.1, 2.5),
}
each_kind = pytest.mark.parametrize("kind", FIELDS)


@each_kind
def test_what_was_set_comes_back(kind):
    empty, fields = kind(), kind(*FIELDS[kind]).get()
    assert not empty.is_initialized
    empty.set(*fields)
    assert empty.is_initialized
    assert empty.get() == fields == FIELDS[kind] == kind(**fields._asdict()).get()
    assert list(map(type, fields)) == list(map(type, FIELDS[kind]))


def test_the_4d_and_2d_forms():
    tensor, weights, pool = TensorDescriptor(), FilterDescriptor(), PoolingDescriptor()
    tensor.set_4d(TensorFormat.NHWC, DataType.FLOAT, 10, 5, 2, 4)
    weights.set_4d(DataType.HALF, TensorFormat.NHWC, 8, 3, 5, 7)
    pool.set_2d(2, 1, 3, 4, 5, 6, 7, 8)
    assert tensor.get_4d() == (0, 10, 5, 2, 4, 40, 1, 20, 5)
    assert (weights.get_4d(), weights.size_in_bytes) == ((2, 1, 8, 3, 5, 7), 1680)
    assert (pool.get_2d(), pool.get()[2:]) == ((2, 1, 3, 4, 5, 6, 7, 8), ((3, 4), (5, 6), (7, 8)))
    with expect("BAD_PARAM", r"dims \(2, 3, 4\)"):
        TensorDescriptor(*FIELDS[TensorDescriptor]).get_4d()
    with expect("BAD_PARAM", r"window \(3, 4, 5\)"):
        PoolingDescriptor(*FIELDS[PoolingDescriptor]).get_2d()


@pytest.mark.parametrize("wrap", [numpy.asarray, torch.from_numpy])
def test_descriptors_from_arrays(wrap):
    x = numpy.zeros((2, 3, 4, 6), "float16")
    view, last = wrap(x[..., ::2]), wrap(in_format(x, "NHWC"))
    assert TensorDescriptor.from_array(view).get() == (2, (2, 3, 4, 3), (72, 24, 6, 2))
    assert FilterDescriptor.from_array(wrap(x)).get() == (2, TensorFormat.NCHW, x.shape)
    assert FilterDescriptor.from_array(last).get() == (2, TensorFormat.NHWC, x.shape)
    with expect("BAD_PARAM", "must be NCHW or NHWC"):
        FilterDescriptor.from_array(view)


def test_only_a_stride_that_matters_must_be_positive():
    assert TensorDescriptor.from_array(numpy.zeros(3)[None]).get().strides == (1, 1)
    with expect("BAD_PARAM", r"byte strides \(24, -8\)"):
        TensorDescriptor.from_array(numpy.zeros((2, 3))[:, ::-1])


@pytest.mark.parametrize(
    "dtype",
    [0, numpy.int64(0), "float", "Float32", "CUDNN_DATA_FLOAT", "f", numpy.float32, torch.float32],
    ids=repr,
)
def test_spellings_of_a_type(dtype):
    assert TensorDescriptor(dtype, numpy.array([2, 3])).get() == (DataType.FLOAT, (2, 3), (3, 1))


def test_spellings_of_the_other_arguments():
    pool = PoolingDescriptor(
        "cudnn_pooling_max", "propagate_nan", [numpy.int8(3), 2], 1, range(1, 3)
    )
    assert pool.get() == (0, 1, (3, 2), (1, 1), (1, 2))
    assert TensorDescriptor(ml_dtypes.bfloat16, [2, 3, 4], format="nhwc").get()[::2] == (
        9,
        (12, 1, 3),
    )
    assert Handle(torch.device("cpu"), "PoolKit", 0).device == "cpu"


REFUSED = [
    (TensorDescriptor, (0, (2, 3), (3, -1)), "BAD_PARAM", r"strides is \(3, -1\)"),
    (TensorDescriptor, (0, (2, 3), (3,)), "BAD_PARAM", "one entry for each of dims"),
    (TensorDescriptor, (0, (2, 3), (3, 1), 0), "BAD_PARAM", "give only one"),
    (TensorDescriptor, (0, (2, 3.0)), "BAD_PARAM", "dims .* integers only"),
    (TensorDescriptor, (0, 6), "BAD_PARAM", "dims is 6, but must be a sequence"),
    (TensorDescriptor, (None, (2, 3)), "BAD_PARAM", "dtype is None"),
    (TensorDescriptor, (True, (2, 3)), "BAD_PARAM", "dtype is True"),
    (TensorDescriptor, ("complex64", (2, 3)), "BAD_PARAM", "dtype is complex64"),
    (TensorDescriptor, ("int16", (2, 3)), "NOT_SUPPORTED", "no such DataType"),
    (TensorDescriptor, (DataType.INT8x4, (2, 4)), "NOT_SUPPORTED", "INT8x4"),
    (TensorDescriptor, (0, (2, 4), None, 2), "NOT_SUPPORTED", "NCHW_VECT_C"),
    (TensorDescriptor, (0, (1 << 30,) * 2), "NOT_SUPPORTED", r"2\*\*60 bytes"),
    (FilterDescriptor, (TensorFormat.NCHW, DataType.FLOAT, (1, 1, 1)), "BAD_PARAM", "a DataType"),
    (PoolingDescriptor, (0, 0, (2, 2), (0, -1), 1), "BAD_PARAM", r"padding is \(0, -1\)"),
    (PoolingDescriptor, (0, 0, (2, 2), 0, (1,)), "BAD_PARAM", r"stride is \(1,\)"),
    (PoolingDescriptor, (0, 0, 2, 0, 1), "BAD_PARAM", "window is 2"),
    (PoolingDescriptor, ("median", 0, (2,), 0, 1), "BAD_PARAM", "'median'.* MAX"),
    (ActivationDescriptor, (1, 1, "6"), "BAD_PARAM", "coef is '6'"),
    (ActivationDescriptor, (1, 1, 0.0, 1j), "BAD_PARAM", "swish_beta is 1j"),
]


@pytest.mark.parametrize("one", [1, numpy.uint8(1), numpy.array(1)])
def test_one_padding_or_stride_serves_every_axis(one):
    assert PoolingDescriptor(0, 0, (3, 3), one, one).get()[3:] == ((1, 1), (1, 1))


@pytest.mark.parametrize(("kind", "arguments", "status", "message"), REFUSED)
def test_a_refused_set_changes_nothing(kind, arguments, status, message):
    descriptor = kind(*FIELDS[kind])
    with expect(status, message):
        descriptor.set(*arguments)
    assert descriptor.get() == FIELDS[kind]


def test_a_tensor_may_be_larger_than_cudnn_allows():
    assert TensorDescriptor("int8", (1 << 17, 1 << 17)).size_in_bytes == 1 << 34


def test_check_compatible():
    tensor, weights, pool, _ = (kind(*fields) for kind, fields in FIELDS.items())
    cudnn.check_compatible("float16", tensor, pool)
    with expect("BAD_PARAM", r"descriptors\[1\] is DOUBLE, but must be HALF"):
        cudnn.check_compatible("float16", tensor, weights)
    with expect("BAD_PARAM", "has not been set"):
        cudnn.check_compatible("float16", tensor, PoolingDescriptor())
    with expect("BAD_PARAM", "must be a descriptor"):
        cudnn.check_compatible("float16", 3)


@each_kind
def test_an_unset_or_destroyed_descriptor_is_an_error(kind):
    with kind() as descriptor:
        with expect("BAD_PARAM", "has not been set"):
            descriptor.get()
        descriptor.set(*FIELDS[kind])
    descriptor.destroy()
    assert (descriptor.is_initialized, descriptor.value) == (False, 0)
    for use in (descriptor.get, descriptor.__enter__, lambda: descriptor.set(*FIELDS[kind])):
        with expect("BAD_PARAM", f"the {kind.__name__} has been destroyed"):
            use()


@pytest.mark.parametrize("victim", range(4))
def test_a_call_that_ran_before_still_sees_a_destruction(victim):
    x, y = numpy.ones((1, 2)), numpy.zeros((1, 2))
    parts = Handle(), ActivationDescriptor("relu"), *map(TensorDescriptor.from_array, (x, y))
    arguments = parts[0], parts[2].bind(x), parts[3].bind(y)
    parts[1].forward(*arguments)
    parts[victim].destroy()
    x += 1
    with expect("BAD_PARAM" if victim else "NOT_INITIALIZED", "has been destroyed"):
        parts[1].forward(*arguments)
    assert (y == 1).all()


def test_destroying_one_handle_leaves_another_working():
    kept, x = Handle(), numpy.full((1, 2), -1.0)
    with Handle() as other:
        pass
    other.destroy()
    with expect("NOT_INITIALIZED"):
        other.stream = None
    ActivationDescriptor("relu").forward(kept, x, x)
    assert not x.any()


@pytest.mark.parametrize("kind", [Handle, *FIELDS])
def test_collection_ends_a_life_and_its_value_is_not_reused(kind):
    resource = kind()
    value, reference = resource.value, weakref.ref(resource)
    for duplicate in (copy.copy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(resource)
    del resource
    gc.collect()
    assert reference() is None and kind().value > value
    with expect("NOT_INITIALIZED", "was it destroyed"):
        api.getStream(value)


def test_a_call_keeps_none_of_its_arguments_alive():
    x, layer, handle = numpy.ones((1, 2)), ActivationDescriptor("relu"), Handle()
    references = [weakref.ref(each) for each in (x, layer, handle)]
    layer.forward(handle, x, x)
    del x, layer, handle
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["tpu"], "BAD_PARAM", "device is 'tpu'"),
        (["cuda:-1"], "BAD_PARAM", "device is 'cuda:-1'"),
        (["cpu", "miopen"], "BAD_PARAM", "engine is 'miopen'"),
        (["cpu", "cudnn"], "NOT_SUPPORTED", "needs a GPU.* install"),
        (["cpu", "poolkit", 1], "BAD_PARAM", "on the CPU takes None or 0"),
        (["cpu", "poolkit", "fast"], "BAD_PARAM", "stream is 'fast'"),
    ],
)
def test_refused_handles(arguments, status, message):
    with expect(status, message):
        Handle(*arguments)


def test_a_gpu_that_is_not_there():
    with expect("BAD_PARAM" if driver.device_count() else "NOT_INITIALIZED", "driver"):
        Handle("cuda:99")


def test_an_error_crosses_processes():
    error = pickle.loads(pickle.dumps(cudnn.CudnnError(3000, "why")))
    assert (error.status, str(error)) == (3000, "CUDNN_STATUS_NOT_SUPPORTED: why")
