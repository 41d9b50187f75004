"""The flat layer, called as CuPy's users of each era called it."""

import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace

import numpy
import pytest
from support.descriptors import expect

from poolkit import cudnn
from poolkit.compat import cupy as helpers
from poolkit.cudnn import _handle, api
from poolkit.cudnn._engine import Engine
from poolkit.cudnn._resource import look_up

HANDLE = cudnn.Handle()
KINDS = ["Tensor", "Filter", "Pooling", "Activation"]


def test_constants_have_cudnns_names_and_numbers():
    assert (api.CUDNN_DATA_BFLOAT16, api.CUDNN_DATA_INT8x4, api.CUDNN_TENSOR_NHWC) == (9, 5, 1)
    assert (api.CUDNN_NOT_PROPAGATE_NAN, api.CUDNN_PROPAGATE_NAN) == (0, 1)
    assert (api.CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING, api.CUDNN_ACTIVATION_SWISH) == (2, 6)
    assert api.getErrorString(api.CUDNN_STATUS_BAD_PARAM) == "CUDNN_STATUS_BAD_PARAM"
    assert api.getErrorString(-1) == "CUDNN_UNKNOWN_STATUS"
    assert api.CuDNNError(3000).status == api.CUDNN_STATUS_NOT_SUPPORTED
    assert {"CUDNN_POOLING_MAX", "poolingForward", "setFilterDescriptor"} < set(api.__all__)
    assert all(getattr(api, name).__doc__ for name in api.__all__)


@pytest.mark.parametrize("kind", KINDS)
def test_an_integer_owns_its_descriptor_until_it_is_destroyed(kind):
    create, destroy = (getattr(api, f"{verb}{kind}Descriptor") for verb in ("create", "destroy"))
    value = create()
    gc.collect()
    reference = weakref.ref(look_up(value, "value", getattr(cudnn, f"{kind}Descriptor")))
    for harmless in (value, value, 0):
        destroy(harmless)
    assert reference() is None
    with expect("BAD_PARAM", f"must be a {kind}Descriptor"):
        destroy(HANDLE.value)
    assert HANDLE.is_initialized


def test_a_handle():
    handle = api.create()
    api.setStream(handle, 0)
    assert api.getStream(numpy.int64(handle)) == 0
    api.destroy(handle)
    with expect("NOT_INITIALIZED", "was it destroyed"):
        api.getStream(handle)


INT_ARRAYS = {
    "address": lambda a: a.ctypes.data,
    ".ctypes": lambda a: a.ctypes,
    "ctypes array": lambda a: (ctypes.c_int * len(a))(*a),
    "pointer": lambda a: a.ctypes.data_as(ctypes.POINTER(ctypes.c_int)),
    "unsigned": lambda a: a.view("uintc").ctypes,
    "bytes": lambda a: a.ctypes.data_as(ctypes.POINTER(ctypes.c_char)),
    "list": lambda a: a.tolist(),
    "int64 array": lambda a: a.astype("int64"),
}


@pytest.mark.parametrize("spell", INT_ARRAYS.values(), ids=INT_ARRAYS)
def test_integer_arrays(spell):
    kept = numpy.array([[3, 4, 5, -1], [0, 1, 2, -1], [6, 7, 8, -1]], numpy.intc)
    with cudnn.PoolingDescriptor() as pool:
        api.setPoolingNdDescriptor_v4(pool.value, 3, 1, 3, *map(spell, kept))
        assert api.getPoolingNdDescriptor(pool.value, 2) == (3, 1, 3, (3, 4), (0, 1), (6, 7))
        assert pool.get()[2:] == ((3, 4, 5), (0, 1, 2), (6, 7, 8))


@pytest.mark.parametrize(
    "dims", [0, None, 7, [2, 2], (ctypes.c_int * 2)(2, 2), "234", 2.0], ids=type
)
def test_an_integer_array_that_is_null_or_short(dims):
    with cudnn.TensorDescriptor() as tensor, expect("BAD_PARAM", "dimA is"):
        api.setTensorNdDescriptorEx(tensor.value, 0, 0, 3, dims)


@pytest.mark.parametrize(
    ("suffix", "option"), [("_v3", ()), ("_v4", (1,)), ("", ()), ("", (1,))], ids=str
)
def test_each_spelling_of_the_setters(suffix, option):
    """The option is a pooling's NaN propagation, or a filter's format."""
    stored = option or (0,)
    with cudnn.PoolingDescriptor() as pool, cudnn.FilterDescriptor() as weights:
        getattr(api, f"setPooling2dDescriptor{suffix}")(pool.value, 2, *option, 3, 4, 5, 6, 7, 8)
        assert api.getPooling2dDescriptor(pool.value) == (2, *stored, 3, 4, 5, 6, 7, 8)
        getattr(api, f"setPoolingNdDescriptor{suffix}")(pool.value, 2, *option, 1, [3], [4], [5])
        assert api.getPoolingNdDescriptor(pool.value, 1) == (2, *stored, 1, (3,), (4,), (5,))
        getattr(api, f"setFilter4dDescriptor{suffix}")(weights.value, 2, *option, 3, 4, 5, 6)
        assert api.getFilter4dDescriptor(weights.value) == (2, *stored, 3, 4, 5, 6)
        getattr(api, f"setFilterNdDescriptor{suffix}")(weights.value, 2, *option, 3, [3, 4, 5])
        assert api.getFilterNdDescriptor(weights.value, 3) == (2, *stored, 3, (3, 4, 5))


def test_the_oldest_filter_calls():
    with cudnn.FilterDescriptor() as weights:
        api.setFilterDescriptor(weights.value, 1, 8, 3, 5, 7)
        assert api.getFilterDescriptor(weights.value) == (1, 8, 3, 5, 7)


def test_swish_beta_may_be_set_first():
    with cudnn.ActivationDescriptor() as swish:
        api.setActivationDescriptorSwishBeta(swish.value, 1.5)
        api.setActivationDescriptor(swish.value, 6, 0, 0.25)
        assert swish.get() == (6, 0, 0.25, 1.5)
        api.setActivationDescriptorSwishBeta(swish.value, 2)
        assert api.getActivationDescriptorSwishBeta(swish.value) == swish.get().swish_beta == 2
        assert api.getActivationDescriptor(swish.value) == (6, 0, 0.25)


def test_output_dimensions():
    with (
        cudnn.PoolingDescriptor(0, 0, (3, 3, 3), 1, 2) as pool,
        cudnn.TensorDescriptor(0, (2, 3, 5, 6, 7)) as x,
    ):
        assert api.getPoolingNdForwardOutputDim(pool.value, x.value, 5) == (2, 3, 3, 3, 4)
        with expect("BAD_PARAM", "xDesc has 5 dimensions"):
            api.getPooling2dForwardOutputDim(pool.value, x.value)


SCALARS = {
    "address": lambda a: a.ctypes.data,
    ".ctypes": lambda a: a.ctypes,
    "ctypes number": numpy.ctypeslib.as_ctypes,
    "byref": lambda a: ctypes.byref(numpy.ctypeslib.as_ctypes(a)),
    "pointer": lambda a: ctypes.pointer(numpy.ctypeslib.as_ctypes(a)),
    "void pointer": lambda a: a.ctypes.data_as(ctypes.c_void_p),
    "0-d array": lambda a: a,
    "1-d array": lambda a: a[None],
    "float": float,
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("spell", SCALARS.values(), ids=SCALARS)
def test_pooling_with_each_kind_of_scalar(spell, dtype):
    kept = [numpy.array(n, "d" if dtype == "float64" else "f") for n in (0.5, 2)]
    alpha, beta = map(spell, kept)
    x, y, dx = (numpy.array([[row]], dtype) for row in ([1, 6, 8, 2], [1, 1], [1, 1, 1, 1]))
    descriptors = [cudnn.TensorDescriptor.from_array(each) for each in (x, y, dx)]
    xs, ys, dxs = ((d.value, a.ctypes.data) for d, a in zip(descriptors, (x, y, dx), strict=True))
    with cudnn.PoolingDescriptor("max", 0, (2,), 0, 2) as pool:
        api.poolingForward(HANDLE.value, pool.value, alpha, *xs, beta, *ys)
        assert y.tolist() == [[[5, 6]]]
        api.poolingBackward(HANDLE.value, pool.value, alpha, *ys, *ys, *xs, beta, *dxs)
        assert dx.tolist() == [[[2, 4.5, 5, 2]]]
        pool.set(1, 0, (2,), 0, 2)
        api.poolingBackward(HANDLE.value, pool.value, alpha, 0, 0, *ys, None, None, 0.0, *dxs)
        assert dx.tolist() == [[[1.25, 1.25, 1.5, 1.5]]]


TYPED_POINTERS = {
    ".ctypes": lambda a: a.ctypes,
    "byref": lambda a: ctypes.byref(numpy.ctypeslib.as_ctypes(a)),
    "pointer": lambda a: a.ctypes.data_as(ctypes.POINTER(numpy.ctypeslib.as_ctypes_type(a.dtype))),
}


@pytest.mark.parametrize("spell", TYPED_POINTERS.values(), ids=TYPED_POINTERS)
@pytest.mark.parametrize("name", ["alpha", "beta"])
@pytest.mark.parametrize(
    ("dtype", "given"), [("float32", "float64"), ("float64", "float32"), ("float32", "int32")]
)
def test_a_scalars_pointer_of_the_wrong_type(spell, name, dtype, given):
    x, one = numpy.full((1, 2), 5, dtype), numpy.ones(1, given)
    alpha, beta = (spell(one), 0.0) if name == "alpha" else (1.0, spell(one))
    message = f"{name} points to {given}, but must point to {dtype}"
    with cudnn.TensorDescriptor.from_array(x) as d, expect("BAD_PARAM", message):
        api.activationForward(HANDLE.value, 1, alpha, d.value, x, beta, d.value, x)
    assert (x == 5).all()


@pytest.mark.parametrize("spell", TYPED_POINTERS.values(), ids=TYPED_POINTERS)
def test_an_integer_arrays_pointer_of_the_wrong_type(spell):
    padding, message = numpy.ones(2, "int64"), "paddingA points to int64, but must point to int32"
    with cudnn.PoolingDescriptor() as pool, expect("BAD_PARAM", message):
        api.setPoolingNdDescriptor(pool.value, 0, 2, [3, 3], spell(padding), [1, 1])


@pytest.mark.parametrize("create", [lambda: api.create("cuda"), helpers.get_handle])
def test_addresses_follow_cupys_current_stream_unless_one_is_set(create, monkeypatch):
    """CuPy and the GPU are mocked: `test_cupy_helpers.py` has the real ones."""
    current, streams = SimpleNamespace(ptr=0), []
    cuda = SimpleNamespace(
        get_current_stream=lambda gpu: current,
        is_available=lambda: True,
        runtime=SimpleNamespace(getDevice=lambda: 0),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(helpers, "_thread", SimpleNamespace())
    monkeypatch.setattr(_handle, "_open", lambda device, engine: Engine(0))
    for method in "forward", "backward":
        monkeypatch.setattr(
            cudnn.ActivationDescriptor, method, lambda _, handle, *__: streams.append(handle.stream)
        )
    handle, descriptor = create(), cudnn.TensorDescriptor("float", (1, 4))

    def streams_of_both_calls(memory):
        streams.clear()
        x = descriptor.value, memory
        api.activationForward(handle, 1, 1.0, *x, 0.0, *x)
        api.activationBackward(handle, 1, 1.0, *x, *x, *x, 0.0, *x)
        return streams

    current.ptr = 0x10000
    assert streams_of_both_calls(0x30000) == [0x10000] * 2
    for chosen, expected in [(0x20000, 0x20000), (0, 0), (None, 0x10000)]:
        api.setStream(handle, chosen)
        assert streams_of_both_calls(0x30000) == [expected] * 2
        assert api.getStream(handle) == expected
    # An array has a current stream of its own, which the call then finds.
    assert streams_of_both_calls(numpy.ones(4, "float32")) == [None, None]
    api.destroy(handle)


@pytest.mark.parametrize("alpha", [0, 1, None])
def test_a_small_integer_is_not_taken_for_a_scalars_address(alpha):
    x = numpy.ones((1, 2))
    with cudnn.TensorDescriptor.from_array(x) as d, expect("BAD_PARAM", "a float such as 1.0"):
        api.activationForward(HANDLE.value, 1, alpha, d.value, x, 0.0, d.value, x)


@pytest.mark.parametrize(
    ("suffix", "by_mode"), [("_v3", True), ("_v4", False), ("", True), ("", False)]
)
def test_each_spelling_of_the_activation_calls(suffix, by_mode):
    x, y, dy = numpy.array([[[-1, 2, numpy.nan]], [[9, 9, 9]], [[3, 4, 5]]])
    with cudnn.ActivationDescriptor("relu") as relu, cudnn.TensorDescriptor.from_array(x) as d:
        first = HANDLE.value, api.CUDNN_ACTIVATION_RELU if by_mode else relu.value, 1.0
        xs, ys, dys = ((d.value, each.ctypes.data) for each in (x, y, dy))
        getattr(api, f"activationForward{suffix}")(*first, *xs, 0.0, *ys)
        getattr(api, f"activationBackward{suffix}")(*first, *ys, *dys, *xs, 0.0, *dys)
    numpy.testing.assert_array_equal(
        [y[0], dy[0]], [[0, 2, 0 if by_mode else numpy.nan], [0, 4, 0]]
    )


def test_statuses_have_cudnn_9s_names():
    assert api.getErrorString(api.CUDNN_STATUS_ARCH_MISMATCH).endswith("SUPPORTED_ARCH_MISMATCH")
    assert api.check_status(0) is None
    for code, status in (4004, "INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), (3999, "NOT_SUPPORTED"):
        with expect(status):
            api.check_status(code)
