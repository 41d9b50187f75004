"""The ctypes binding without a GPU: C callbacks into `api` stand in for NVIDIA's library."""

import contextlib
import ctypes
import gc
import types
from ctypes import c_double, c_int, c_size_t, c_void_p

import cuda.pathfinder
import numpy
import pytest
from support.descriptors import ANSWERS, Runner, check_row, expect, in_format

from poolkit import cudnn
from poolkit.cudnn import _gpu, _nvidia, api

# From cuDNN's headers; every other function takes only pointers.
PROTOTYPES = {
    "SetTensorNdDescriptor": [c_void_p, c_int, c_int, c_void_p, c_void_p],
    "SetPoolingNdDescriptor": [c_void_p, c_int, c_int, c_int, c_void_p, c_void_p, c_void_p],
    "SetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
    "SetActivationDescriptorSwishBeta": [c_void_p, c_double],
    "GetLastErrorString": [c_void_p, c_size_t],
    "SetStream": [c_void_p] * 2,
    **{kind + "Forward": [c_void_p] * 8 for kind in ("Pooling", "Activation")},
    **{kind + "Backward": [c_void_p] * 12 for kind in ("Pooling", "Activation")},
}


class Library:
    def __init__(self):
        self.live, self.streams, self.failures = set(), [], {}

    def __getitem__(self, symbol):
        name = symbol.removeprefix("cudnn")

        def function(*values):
            try:
                return self.failures.get(name) or self.run(name, *values) or 0
            except cudnn.CudnnError as error:
                return error.status
            except BaseException:
                return cudnn.Status.INTERNAL_ERROR

        return ctypes.CFUNCTYPE(c_int, *PROTOTYPES.get(name, [c_void_p]))(function)

    def run(self, name, first, *rest):
        if name == "GetLastErrorString":
            ctypes.memmove(first, b"its own words\0", 14)
        elif name == "SetStream":
            self.streams += rest
        elif name.startswith("Create"):
            value = api.create("cpu") if name == "Create" else getattr(api, "c" + name[1:])()
            c_void_p.from_address(first).value = value
            self.live.add(value)
        else:
            getattr(api, name[0].lower() + name[1:])(first, *rest)
            if name.startswith("Destroy"):
                self.live.remove(first)


@pytest.fixture
def library(monkeypatch):
    library = Library()
    bindings = types.SimpleNamespace(cuCtxGetCurrent=lambda: (0, 1))
    driver = types.SimpleNamespace(current=contextlib.nullcontext, bindings=lambda: bindings)
    monkeypatch.setattr(_nvidia, "library", lambda: library)
    monkeypatch.setattr(_nvidia, "driver", driver)
    monkeypatch.setattr(_gpu, "open_gpu", lambda gpu: 0)
    monkeypatch.setattr(_gpu, "_pointer_query", lambda: None)
    _nvidia._function.cache_clear()
    yield library
    gc.collect()
    _nvidia._function.cache_clear()
    assert not library.live


@pytest.fixture
def run(library):
    runner = Runner(addresses=True)
    with cudnn.Handle("cuda", "cudnn") as runner.handle:
        yield runner


X = numpy.array([[[1.0, -2.0]]])


def test_recorded_rows_pass_through(run):
    rows = ANSWERS["pooling"][::10] + ANSWERS["activation"][::4]
    assert len(rows) == 60
    assert sum(check_row(row, run) for row in rows) == len(rows) + sum("dx" in r for r in rows)


def test_an_average_is_given_stand_ins_for_y_and_x(run):
    pool = cudnn.PoolingDescriptor(1, 0, (2,), 0, 2)

    def backward(handle, dy, dx, **blend):
        pool.backward(handle, None, dy, None, dx, **blend)

    assert run(backward, X[..., :1], X).tolist() == [[[0.5, 0.5]]]


def test_an_output_of_one_pixel_is_described_in_its_inputs_format(library, run):
    x = in_format(numpy.ones((2, 3, 4, 4)), "NHWC")
    run(cudnn.PoolingDescriptor(0, 0, (4, 4), 0, 1).forward, x, numpy.ones((2, 3, 1, 1)))
    assert api.getTensorNdDescriptor(max(library.live))[2:] == ((2, 3, 1, 1), (3, 1, 3, 3))


def test_the_stream_is_set_when_it_changes(library, run):
    for stream in (None, 1 << 20, 1 << 20, None):
        run.handle.stream = stream
        run(cudnn.ActivationDescriptor("relu").forward, X, X)
    assert library.streams == [1 << 20, None]


@pytest.mark.parametrize("name", ["CreateTensorDescriptor", "SetStream", "ActivationForward"])
@pytest.mark.parametrize(
    ("code", "status"), [(3007, "ARCH_MISMATCH"), (5099, "EXECUTION_FAILED"), (7, "INTERNAL_ERROR")]
)
def test_every_status_is_checked(library, run, name, code, status):
    library.failures[name], run.handle.stream = code, 1 << 20
    with expect(status, f"cudnn{name} returned {code}. its own words"):
        run(cudnn.ActivationDescriptor("relu").forward, X, X)


def test_what_would_wrap_or_fault_never_reaches_the_library(run):
    relu, tensor = cudnn.ActivationDescriptor("relu"), cudnn.TensorDescriptor(0, (1, 1 << 31))
    with expect("NOT_SUPPORTED", "32-bit integers"):
        relu.forward(run.handle, *[tensor.bind(X.ctypes.data)] * 2)
    tensor.set(0, (1, 1))
    with expect("BAD_PARAM", "must be aligned"):
        relu.forward(run.handle, *[tensor.bind(X.ctypes.data + 1)] * 2)


def test_an_array_on_another_device(run):
    with expect("BAD_PARAM", "x is on cpu, but the handle is on cuda:0"):
        cudnn.ActivationDescriptor("relu").forward(run.handle, X, X.copy())


def test_collection_releases_the_librarys_objects(library):
    runner = Runner(addresses=True)
    runner.handle = cudnn.Handle("cuda", "cudnn")
    runner(cudnn.ActivationDescriptor("relu").forward, X, X)
    assert len(library.live) == 4
    del runner
    gc.collect()
    assert not library.live


def test_a_missing_library_says_what_to_install(monkeypatch):
    def load(name):
        raise cuda.pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(cuda.pathfinder, "load_nvidia_dynamic_lib", load)
    _nvidia.library.cache_clear()
    with expect("RUNTIME_PREREQUISITE_MISSING", "install .* nvidia-cudnn-cu13"):
        cudnn.Handle("cuda:0", "cudnn")
