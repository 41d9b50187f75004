"""The GPU's handlers, called by a stand-in for XLA, with plans that run on the host."""

import ctypes
import itertools

import numpy
import pytest

from poolkit import Pool
from poolkit._jax import abi, description, handler, miss
from poolkit._native.function import address_of
from poolkit._native.launches import Launch
from poolkit._plan import Plan
from poolkit._plans import device_at
from poolkit._problem.dtypes import FLOAT32
from poolkit._problem.jobs import Backward

WIDE = Pool("max", (9, 9), 1, "same")
STREAM = 1  # which a host's plan takes for a count of threads
CODES = {name: number for number, name in abi.DTYPES.items()}
_gpus = itertools.count(100)


def pointers(layout, structures):
    return (ctypes.POINTER(layout) * len(structures))(*map(ctypes.pointer, structures))


class Xla:
    """Runs the gradient of `WIDE`, which needs scratch, on a GPU that no other test has."""

    def __init__(self, monkeypatch):
        self.gpu, self.log, self.memory, self.is_full = next(_gpus), [], None, False
        x = numpy.arange(30 * 20, dtype="float32").reshape(30, 20) * 37 % 601
        job = Backward(WIDE._problem(x.shape, FLOAT32))
        self.text = description.describe(job).encode()
        self.inputs = WIDE._bind(x, train=True)([x])
        self.expected = WIDE.vjp(x)[1](self.inputs[0])
        strides = [array.strides for array in (*self.inputs, x)]
        self.plan = Plan(job, strides, device_at(None))
        monkeypatch.setattr(miss, "dense_plan", self._plan)
        monkeypatch.setattr(miss, "device_at", lambda _: device_at(None))
        self.api = abi.Api()
        self.api.XLA_FFI_Error_Create = type(self.api.XLA_FFI_Error_Create)(self._error)
        self._functions = []
        self._offer(abi.Stream, lambda asked: setattr(asked, "stream", STREAM))
        self._offer(abi.Ordinal, lambda asked: setattr(asked, "device_ordinal", self.gpu))
        self._offer(abi.Allocate, self._allocate)
        self._offer(abi.Free, self._free)

    def _offer(self, layout, function):
        def answer(asked):
            is_valid = (asked[0].struct_size, asked[0].ctx) == (ctypes.sizeof(layout), 77)
            return function(asked[0]) if is_valid else 99

        self._functions.append(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(layout))(answer))
        name = f"XLA_FFI_{layout.__name__.removesuffix('_Args')}"
        setattr(self.api, name, address_of(self._functions[-1]))

    def _plan(self, job, gpu, align):
        self.log.append(("miss", gpu, align))
        return self.plan

    def _error(self, asked):
        self.message = asked[0].message.decode()
        return 1

    def _allocate(self, asked):
        if self.is_full:
            return 2
        self.memory = numpy.empty(asked.size, "uint8")
        asked.data = self.memory.ctypes.data
        self.log.append(("allocate", asked.size, asked.alignment))
        return None

    def _free(self, asked):
        self.log.append(("free", asked.size, asked.data == self.memory.ctypes.data))

    def call(self, recorded, scratch_bytes):
        """The handler's error or None, once its result is checked."""
        dx = numpy.zeros_like(self.expected)
        arrays = [*self.inputs, dx, numpy.empty(scratch_bytes, "uint8")]
        buffers = [abi.Buffer(0, None, CODES[a.dtype.name], a.ctypes.data, a.ndim) for a in arrays]
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.dims = (ctypes.c_int64 * array.ndim)(*array.shape)
        frame, string = abi.Frame(api=ctypes.pointer(self.api), ctx=77), ctypes.c_int(abi.STRING)
        frame.args.size, frame.args.args = len(self.inputs), pointers(abi.Buffer, buffers[:-2])
        frame.rets.size, frame.rets.rets = 2, pointers(abi.Buffer, buffers[-2:])
        frame.attrs.size, frame.attrs.types = 1, ctypes.addressof(string)
        frame.attrs.attrs = pointers(abi.Text, [abi.Text(address_of(self.text), len(self.text))])
        error = invoke(frame, True, recorded)
        assert (dx == (0 if error else self.expected)).all()
        return error


def invoke(frame, on_gpu, recorded):
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler.address(on_gpu, recorded))
    return function(ctypes.addressof(frame))


@pytest.fixture
def xla(monkeypatch):
    return Xla(monkeypatch)


@pytest.mark.parametrize(("on_gpu", "recorded"), [(False, False), (True, False), (True, True)])
def test_a_query_gets_the_version_and_traits(on_gpu, recorded):
    metadata = abi.Metadata(traits=7)
    extension = abi.Extension(type=abi.METADATA, metadata=ctypes.addressof(metadata))
    assert not invoke(abi.Frame(extension_start=ctypes.addressof(extension)), on_gpu, recorded)
    version = metadata.api_version
    assert (version.major_version, version.minor_version, metadata.traits) == (0, 3, recorded)


def test_a_recorded_call_misses_once_and_allocates_nothing(xla):
    assert [xla.call(True, xla.plan.scratch) for _ in range(3)] == [None] * 3
    assert xla.log == [("miss", xla.gpu, 16)]


def test_it_never_runs_with_too_little_scratch(xla):
    for _ in range(2):
        assert xla.call(True, xla.plan.scratch - 1) == 1
        assert f"bytes of scratch, but needs {xla.plan.scratch}" in xla.message
    assert xla.log == [("miss", xla.gpu, 16)]


def test_an_exported_call_borrows_scratch_and_gives_it_back(xla):
    assert [xla.call(False, 1) for _ in range(2)] == [None] * 2
    loan = [("allocate", xla.plan.scratch, 16), ("free", xla.plan.scratch, True)]
    assert xla.log == [("miss", xla.gpu, 16), *loan, *loan]
    xla.is_full = True
    assert xla.call(False, 1) == 2


def test_a_warm_launch_that_fails_is_an_error(xla):
    assert xla.call(False, 1) is None
    streams = []
    start = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)
    failing = start(lambda launch, words, stream: streams.append(stream) or 719)
    Launch.from_address(xla.plan.table.launches).start = address_of(failing)
    assert (xla.call(False, 1), streams, xla.log[-1][0]) == (1, [STREAM], "free")
    assert "gave 719" in xla.message
