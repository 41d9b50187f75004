"""What forward and backward take as tensors, and what they refuse."""

import array
import contextlib
import ctypes
import itertools
import mmap
import threading
from types import SimpleNamespace

import numpy
import pytest
import torch
from support.descriptors import Runner, expect, in_format

import poolkit
from poolkit import cudnn
from poolkit.cudnn import ActivationDescriptor, Handle, PoolingDescriptor, TensorDescriptor, _gpu

HANDLE = Handle()
MAX = PoolingDescriptor("max", "propagate", (2, 2), 0, 2)
MEAN = PoolingDescriptor("average_count_exclude_padding", "propagate", (2, 2), 0, 2)
RELU = ActivationDescriptor("relu")

X = numpy.arange(96, dtype="float32").reshape(2, 3, 4, 4)
Y = X[..., 1::2, 1::2].copy()
X_DESC, Y_DESC = TensorDescriptor.from_array(X), TensorDescriptor.from_array(Y)

MEMORIES = {
    "address": lambda a: a.ctypes.data,
    "NumPy integer": lambda a: numpy.uint64(a.ctypes.data),
    ".ctypes": lambda a: a.ctypes,
    "c_void_p": lambda a: ctypes.c_void_p(a.ctypes.data),
    "pointer": lambda a: a.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
    "ctypes array": numpy.ctypeslib.as_ctypes,
    "memoryview": memoryview,
    "flat array": numpy.ravel,
    "byte array": lambda a: a.view("uint8"),
    "big-endian words": lambda a: a.view(">u4"),
    "tensor": torch.from_numpy,
}


@pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)
def test_kinds_of_memory(memory):
    y = numpy.zeros_like(Y)
    MAX.forward(HANDLE, X_DESC.bind(memory(X)), Y_DESC.bind(memory(y)))
    assert (y == Y).all()


def test_a_bound_tensor_keeps_its_buffer_and_follows_its_descriptor():
    descriptor, y = TensorDescriptor("float", (1, 2)), array.array("f", [9] * 4)
    x, out = descriptor.bind(array.array("f", [-1, 2, -3, 4])), descriptor.bind(y)
    RELU.forward(HANDLE, x, out)
    assert y.tolist() == [0, 2, 9, 9]
    descriptor.set("float", (2, 2))
    RELU.forward(HANDLE, x, out)
    assert y.tolist() == [0, 2, 0, 4]
    descriptor.set("float", (2, 3))
    with expect("BAD_PARAM", "x is bound to 16 bytes, but its descriptor needs 24"):
        RELU.forward(HANDLE, x, out)


def test_inputs_may_have_any_strides_and_gaps_in_an_output_stay():
    inputs = (
        X[..., ::-1],
        numpy.broadcast_to(X[:1, :, :1], X.shape),
        X.astype(">f4"),
        X.swapaxes(2, 3),
    )
    for x in inputs:
        whole = numpy.full((2, 3, 2, 4), -1, "float32")
        y = whole[..., ::2]
        MAX.forward(HANDLE, x, TensorDescriptor.from_array(y).bind(y))
        assert (y == x.reshape(2, 3, 2, 2, 2, 2).max((3, 5))).all()
        assert (whole[..., 1::2] == -1).all()


@pytest.mark.parametrize("layer", [MAX, MEAN], ids=["max", "mean"])
def test_every_mix_of_layouts_backward(layer):
    wanted = Y.repeat(2, 2).repeat(2, 3) / 4
    if layer is MAX:
        wanted *= 4 * numpy.tile([[0, 0], [0, 1]], (2, 2))
    for formats in itertools.product(["NCHW", "NHWC"], repeat=4):
        assert (Runner()(layer.backward, *map(in_format, (Y, Y, X, X), formats)) == wanted).all()


def test_an_averages_backward_pass_needs_neither_y_nor_x():
    dx = numpy.empty_like(X)
    for y, x in [(None, None), (Y_DESC.bind(0), X_DESC.bind(None)), (Y, dx)]:
        dx[...] = numpy.nan
        MEAN.backward(HANDLE, y, Y, x, dx)
        assert (dx == Y.repeat(2, 2).repeat(2, 3) / 4).all()


@pytest.mark.parametrize("axes", [1, 4, 6])
def test_more_and_fewer_axes_than_cudnn_runs(axes):
    x = numpy.random.default_rng(axes).permutation(2 * 3**axes).reshape(1, 2, *[3] * axes) * 1.0
    layer, run = PoolingDescriptor("max", 1, (2,) * axes, 0, 1), Runner(addresses=True)
    wanted, backward = poolkit.Pool("max", (2,) * axes, 1).vjp(x)
    assert (run(layer.forward, x, numpy.empty(layer.output_dims(x))) == wanted).all()
    assert (run(layer.backward, wanted, wanted, x, x) == backward(wanted)).all()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "int64"])
def test_more_integer_types_than_cudnn_runs(dtype):
    x, y, run = X.astype(dtype), Y.astype(dtype), Runner()
    assert (run(MAX.forward, x, y * 0) == Y).all()
    assert (run(MEAN.forward, x, y) == numpy.rint(Y - 2.5)).all()
    with expect("NOT_SUPPORTED", "only floats have gradients"):
        run(MAX.backward, y, y, x, x)


def test_more_than_2_to_the_31_elements():
    rows, length = 1 << 11, (1 << 20) + 1
    # Pages that are never touched take no memory.
    x = numpy.frombuffer(mmap.mmap(-1, rows * length), "uint8").reshape(1, 1, rows, length)
    x[..., -1, -1], y = 7, numpy.ones((1, 1, 2, 2), "uint8")
    layer = PoolingDescriptor("max", 1, (2, 2), 0, (rows - 2, length - 2))
    layer.forward(HANDLE, TensorDescriptor.from_array(x).bind(x.ctypes.data), y)
    assert x.size > 1 << 31 and y.ravel().tolist() == [0, 0, 0, 7]


def test_a_rounded_up_output_may_come_from_a_window_longer_than_the_input():
    layer, y = PoolingDescriptor("max", 1, (5, 5), 0, 2), numpy.empty((2, 3, 1, 1), "float32")
    layer.forward(HANDLE, X, y)
    assert (y == X[..., 3:, 3:]).all()


def test_scalars_as_people_write_them():
    for alpha, beta in [(2, 1), (numpy.float32(2), numpy.array(1.0)), (torch.tensor(2.0), 1.0)]:
        assert (Runner()(MAX.forward, X, Y, alpha=alpha, beta=beta) == 3 * Y).all()


def test_pytorch_learns_that_an_output_was_written():
    y = torch.zeros(Y.shape)
    loss = (torch.ones((), requires_grad=True) * y).sum()
    MAX.forward(HANDLE, torch.from_numpy(X), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_share_a_handle():
    results = numpy.zeros((4, *X.shape), "float32")

    def work(number):
        for _ in range(50):
            MAX.backward(HANDLE, Y, Y * number, X, results[number], beta=1.0)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all((results[n, ..., 1::2, 1::2] == 50 * n * Y).all() for n in range(4))


def read_only(y):
    return numpy.lib.stride_tricks.as_strided(y, writeable=False)


# Each is given an array like X to write into.
REFUSED = {
    "handle is a NoneType": lambda o: RELU.forward(None, X, o),
    "has not been set": lambda o: PoolingDescriptor().forward(HANDLE, X, o),
    "alpha is '1'": lambda o: RELU.forward(HANDLE, X, o, "1"),
    "y has dtype float32, but must have x's, float64": lambda o: MAX.forward(
        HANDLE, X * numpy.float64(1), o
    ),
    "x's batch and channels": lambda o: MAX.forward(HANDLE, X[:1], o),
    "x has shape .* must have 4 dimensions": lambda o: MAX.forward(HANDLE, X[0], o),
    "each dimension must be at least 1": lambda o: RELU.forward(HANDLE, X[:0], o[:0]),
    "dy has shape .* y's": lambda o: MAX.backward(HANDLE, Y, X, X, o),
    "dx has shape .* x's": lambda o: MEAN.backward(HANDLE, Y, Y, X[..., :3], o),
    "x is None": lambda o: MAX.backward(HANDLE, Y, Y, None, o),
    "x is bound to address 0": lambda o: RELU.forward(HANDLE, X_DESC.bind(0), o),
    "y is bound to address 0": lambda o: RELU.forward(HANDLE, X, X_DESC.bind(ctypes.c_void_p())),
    "an address must be in": lambda o: RELU.forward(HANDLE, X_DESC.bind(-8), o),
    r"x is \d+, .* descriptor.bind": lambda o: RELU.forward(HANDLE, X.ctypes.data, o),
    "x is <TensorDescriptor.* descriptor.bind": lambda o: RELU.forward(HANDLE, X_DESC, o),
    "memory is a list": lambda o: RELU.forward(HANDLE, X_DESC.bind([1.0]), o),
    "y is bound to 192 bytes": lambda o: RELU.forward(HANDLE, X, X_DESC.bind(o[:1])),
    "array of int32": lambda o: RELU.forward(HANDLE, X_DESC.bind(X.view("int32")), o),
    "one block of memory": lambda o: MAX.forward(HANDLE, X, Y_DESC.bind(o[..., ::2])),
    "x is bound to a view": lambda o: RELU.forward(HANDLE, X_DESC.bind(X[::-1]), o),
    "y is read-only": lambda o: RELU.forward(HANDLE, X, read_only(o)),
    "y is read-only, but": lambda o: RELU.forward(HANDLE, X, X_DESC.bind(bytes(o))),
    "y is a list": lambda o: RELU.forward(HANDLE, X, o.tolist()),
    "masked": lambda o: RELU.forward(HANDLE, numpy.ma.masked_array(X), o),
    "requires a gradient": lambda o: RELU.forward(HANDLE, torch.tensor(X, requires_grad=True), o),
    "meta": lambda o: RELU.forward(HANDLE, torch.empty(X.shape, device="meta"), o),
    "must not overlap itself": lambda o: RELU.forward(
        HANDLE, X, TensorDescriptor(0, X.shape, (1, 1, 1, 1)).bind(o)
    ),
    "y shares memory with x, but must not": lambda o: MAX.forward(HANDLE, o, o),
    "dx shares memory with x": lambda o: MAX.backward(HANDLE, Y, Y, o, o),
    "dx shares memory with dy": lambda o: MEAN.backward(HANDLE, None, Y_DESC.bind(o), None, o),
    "must be exactly that tensor": lambda o: RELU.forward(HANDLE, o[..., 1:], o[..., :3]),
    "must be exactly that tensor or": lambda o: RELU.forward(HANDLE, o.swapaxes(2, 3), o),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_says_why_and_writes_nothing(message):
    output = numpy.full_like(X, -7)
    for _ in range(2):
        with expect("BAD_PARAM", message):
            REFUSED[message](output)
    assert (output == -7).all()


def test_interleaved_tensors_do_not_overlap():
    both = X - 50
    RELU.forward(HANDLE, both[..., ::2], both[..., 1::2])
    assert (both[..., 1::2] == (X[..., ::2] - 50).clip(0)).all()


def test_arrays_that_cannot_be_written_in_place_are_refused():
    jax = pytest.importorskip("jax")
    with expect("BAD_PARAM", "x is a JAX array"):
        RELU.forward(HANDLE, jax.numpy.asarray(X), X.copy())


@pytest.mark.parametrize(
    ("answer", "reachable_from"),
    [
        ((0, [0, -2, False]), {None}),
        ((0, [2, 1, False]), {1}),
        ((0, [1, 0, False]), {None, 0, 1}),
        ((0, [2, 0, True]), {None, 0, 1}),
        ((3, None), {None, 0, 1}),
    ],
    ids=["pageable", "on cuda:1", "pinned", "managed", "driver not started"],
)
def test_an_address_on_the_wrong_side(answer, reachable_from, monkeypatch):
    monkeypatch.setattr(_gpu, "_pointer_query", lambda: lambda address: answer)
    for gpu in (0, 1):
        with expect(
            "SUCCESS" if gpu in reachable_from else "BAD_PARAM", f"handle is on cuda:{gpu}"
        ):
            _gpu.check_side(1 << 20, gpu, "x")
    with expect("SUCCESS" if None in reachable_from else "BAD_PARAM", "x is at 0x.* on cuda:1"):
        RELU.forward(cudnn.Handle(), X_DESC.bind(X.ctypes.data), X.copy())


def test_a_gpu_without_memory_for_scratch_gives_4004(monkeypatch):
    from poolkit.cudnn import _gpu

    def refuse(name, *_):
        raise _gpu.driver.DriverError(f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(_gpu.driver, "bindings", lambda: SimpleNamespace(CUstream=int))
    monkeypatch.setattr(_gpu.driver, "current", contextlib.nullcontext)
    monkeypatch.setattr(_gpu.driver, "call", refuse)
    monkeypatch.setattr(_gpu, "scratch_pool", int)
    with pytest.raises(cudnn.CudnnError, match="no 64 bytes") as caught, _gpu.scratch(0, 64, 0):
        pass
    assert caught.value.status == 4004
