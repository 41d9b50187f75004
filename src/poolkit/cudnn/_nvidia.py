"""The engine "cudnn": NVIDIA's library, through ctypes."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_double, c_float, c_int, c_size_t, c_void_p
from typing import Any

from poolkit._gpu.runtime import driver
from poolkit._problem.activations import ActivationBackward, ActivationForward
from poolkit._problem.dtypes import FLOAT64
from poolkit._problem.layout import Layout

from . import _arguments as arguments
from ._engine import Engine, Launch, Request
from ._enums import ActivationMode, Status, TensorFormat
from ._errors import CudnnError, bad_param, nearest_status, not_supported
from ._tensors import common_format, element_strides, packed_strides

INSTALL = "install poolkit's 'cudnn' extra, and nvidia-cudnn-cu13 (or -cu12, for CUDA 12)"

_MESSAGE_BYTES = 1024

# Pointers are the common case; these calls take something else too.
_SIGNATURES: dict[str, list[Any]] = {
    "GetLastErrorString": [c_void_p, c_size_t],
    "SetTensorNdDescriptor": [c_void_p, c_int, c_int, c_void_p, c_void_p],
    "SetPoolingNdDescriptor": [c_void_p, c_int, c_int, c_int, c_void_p, c_void_p, c_void_p],
    "SetActivationDescriptor": [c_void_p, c_int, c_int, c_double],
    "SetActivationDescriptorSwishBeta": [c_void_p, c_double],
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("cudnn").abs_path)
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"engine 'cudnn' did not find NVIDIA's cuDNN 9: {INSTALL}"
        raise CudnnError(Status.RUNTIME_PREREQUISITE_MISSING, reason) from error


@functools.cache
def _function(name: str, count: int) -> Any:
    function = library()[f"cudnn{name}"]
    function.argtypes = _SIGNATURES.get(name, [c_void_p] * count)
    return function


def _call(name: str, *values: Any) -> None:
    code = _function(name, len(values))(*values)
    if code:
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        _function("GetLastErrorString", 2)(message, _MESSAGE_BYTES)
        detail = message.value.decode(errors="replace").strip()
        raise CudnnError(nearest_status(code), f"cudnn{name} returned {code}. {detail}".strip())


def _ints(values: Sequence[int], name: str) -> Any:
    if max(values) >= 1 << 31:
        raise not_supported(f"{name} is {tuple(values)}, but NVIDIA's cuDNN takes 32-bit integers")
    return (c_int * len(values))(*values)


def _at_least_4d(layout: Layout) -> Layout:
    shape, strides, dtype = layout
    extra = 4 - len(shape)
    return Layout(shape + (1,) * extra, strides + (dtype.size,) * extra, dtype)


class _Descriptors:
    """A request as NVIDIA's descriptors, which live as long as this does."""

    def __init__(self, request: Request) -> None:
        fields, layouts = request.fields, request.layouts
        if isinstance(request.job, ActivationForward | ActivationBackward):
            kind, self.operation = "Activation", self._create("Activation")
            _call("SetActivationDescriptor", self.operation, fields.mode, fields.nan, fields.coef)
            if fields.mode is ActivationMode.SWISH:
                _call("SetActivationDescriptorSwishBeta", self.operation, fields.swish_beta)
            layouts = {name: _at_least_4d(layout) for name, layout in layouts.items()}
        else:
            kind, self.operation = "Pooling", self._create("Pooling")
            axes = [_ints(getattr(fields, name), name) for name in ("window", "padding", "stride")]
            settings = fields.mode, fields.nan, len(fields.window)
            _call("SetPoolingNdDescriptor", self.operation, *settings, *axes)
        self.function = kind + ("Backward" if "dx" in layouts else "Forward")
        # cuDNN picks its kernel by strides, even the arbitrary ones of length-1 dimensions.
        format = common_format(*layouts.values())
        self.tensors = [self._tensor(layout, name, format) for name, layout in layouts.items()]

    def _create(self, kind: str) -> c_void_p:
        descriptor = c_void_p()
        _call(f"Create{kind}Descriptor", ctypes.byref(descriptor))
        weakref.finalize(self, _call, f"Destroy{kind}Descriptor", descriptor).atexit = False
        return descriptor

    def _tensor(self, layout: Layout, name: str, format: TensorFormat | None) -> c_void_p:
        dtype = arguments.data_type(layout.dtype.name, f"{name}'s dtype")
        shape = layout.shape
        steps = element_strides(layout, name) if format is None else packed_strides(shape, format)
        dims, strides = _ints(shape, f"{name}'s shape"), _ints(steps, f"{name}'s strides")
        descriptor = self._create("Tensor")
        _call("SetTensorNdDescriptor", descriptor, dtype, len(dims), dims, strides)
        return descriptor


class NvidiaEngine(Engine):
    """One `cudnnHandle_t`. That is not safe for threads, so a lock guards it."""

    name = "cudnn"

    def __init__(self, gpu: int) -> None:
        super().__init__(gpu)
        self._gpu, self._handle, self._stream = gpu, c_void_p(), 0
        self._lock = threading.Lock()
        with driver.current(gpu):
            _call("Create", ctypes.byref(self._handle))

    def close(self) -> None:
        with self._lock, driver.current(self._gpu):
            handle, self._handle = self._handle, c_void_p()
            self.calls.clear()
            _call("Destroy", handle)

    def prepare(self, request: Request) -> Launch:
        descriptors, names = _Descriptors(request), list(request.layouts)
        dtype = request.layouts[names[-1]].dtype
        scalar = c_double if dtype is FLOAT64 else c_float
        # An average's backward pass may come without y and x, which cuDNN then does not read.
        inputs = [0, 0, 1] if names == ["dy", "dx"] else range(len(names) - 1)
        with driver.current(self._gpu):
            get_context = driver.bindings().cuCtxGetCurrent
            context = int(get_context()[1])

        def launch(addresses: list[int], stream: int, alpha: float, beta: float) -> None:
            if int(get_context()[1]) != context:
                with driver.current(self._gpu):
                    return launch(addresses, stream, alpha, beta)
            for name, address in zip(names, addresses, strict=True):
                if address % dtype.size:
                    raise bad_param(f"{name} is at {address:#x}, but must be aligned for {dtype}")
            tensors = descriptors.tensors
            values: list[Any] = [ctypes.byref(scalar(alpha))]
            for number in inputs:
                values += tensors[number], addresses[number]
            values += ctypes.byref(scalar(beta)), tensors[-1], addresses[-1]
            with self._lock:
                if not self._handle:
                    raise CudnnError(Status.NOT_INITIALIZED, "the Handle has been destroyed")
                if stream != self._stream:
                    _call("SetStream", self._handle, stream)
                    self._stream = stream
                return _call(descriptors.function, self._handle, descriptors.operation, *values)

        return launch
