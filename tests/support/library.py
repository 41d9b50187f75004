"""Calls the C library through ctypes, with the prototypes of its own header."""

import contextlib
import ctypes
import os
import re
import subprocess
from ctypes import byref, c_double, c_float, c_int, c_void_p
from pathlib import Path

from poolkit import cudnn

from .descriptors import Runner

PROGRAMS = Path(__file__).parents[1] / "library/programs"

_PROTOTYPE = re.compile(r"^(\w[\w ]*[ *])cudnn(\w+)\(([^)]*)\);", re.MULTILINE)
_RESULTS = {"size_t": ctypes.c_size_t, "const char *": ctypes.c_char_p, "void": None}


def prototypes(header):
    """For each function's name less `cudnn`, its result's type and its parameters."""
    return {
        name: (result.strip(), [] if listed == "void" else [*map(str.strip, listed.split(","))])
        for result, name, listed in _PROTOTYPE.findall(header)
    }


def _ctype(parameter):
    if re.search(r"[*\[]|Descriptor_t|Handle_t|Stream_t", parameter):
        return c_void_p
    return {"double": c_double, "size_t": ctypes.c_size_t}.get(parameter.split()[0], c_int)


class Library:
    """Its attributes are the C functions less `cudnn`. They take lists, and raise on a failure."""

    def __init__(self, folder):
        self.raw = ctypes.CDLL(str(folder / "lib/libpoolkit_cudnn.so"))
        self.prototypes = prototypes((folder / "include/cudnn.h").read_text())
        for name, (result, parameters) in self.prototypes.items():
            function = getattr(self.raw, f"cudnn{name}")
            function.restype = _RESULTS.get(result, c_int)
            function.argtypes = [*map(_ctype, parameters)]

    def __getattr__(self, name):
        def call(*values):
            values = [(c_int * len(v))(*v) if isinstance(v, list | tuple) else v for v in values]
            status = getattr(self.raw, f"cudnn{name}")(*values)
            if status:
                raise cudnn.CudnnError(status, self.last_error())

        return call

    def last_error(self):
        message = ctypes.create_string_buffer(1024)
        self.raw.cudnnGetLastErrorString(message, len(message))
        return message.value.decode()

    def new(self, kind):
        """A handle for "", and else a descriptor."""
        value = c_void_p()
        getattr(self, f"Create{kind}Descriptor" if kind else "Create")(byref(value))
        return value.value

    def tensor(self, array):
        dtype, dims, strides = cudnn.TensorDescriptor.from_array(array).get()
        value = self.new("Tensor")
        self.SetTensorNdDescriptor(value, dtype, len(dims), dims, strides)
        return value

    def operation(self, layer):
        """The kind and the value of a descriptor like one of `poolkit.cudnn`'s."""
        if isinstance(layer, cudnn.PoolingDescriptor):
            mode, nan, *geometry = layer.get()
            value = self.new("Pooling")
            self.SetPoolingNdDescriptor(value, mode, nan, len(geometry[0]), *geometry)
            return "Pooling", value
        value = self.new("Activation")
        self.SetActivationDescriptor(value, *layer.get()[:3])
        self.SetActivationDescriptorSwishBeta(value, layer.swish_beta)
        return "Activation", value

    def arguments(self, handle, layer, *arrays, alpha=1.0, beta=0.0):
        """The name of a forward or backward call on NumPy or PyTorch arrays, and its arguments."""
        kind, operation = self.operation(layer)
        scalar = c_double if "float64" in str(arrays[-1].dtype) else c_float
        values = [handle, operation, byref(scalar(alpha))]
        for array in arrays:
            is_numpy = hasattr(array, "ctypes")
            values += self.tensor(array), array.ctypes.data if is_numpy else array.data_ptr()
        values.insert(-2, byref(scalar(beta)))
        return kind + ("Forward" if len(arrays) == 2 else "Backward"), values

    def run(self, handle, layer, *arrays, **blend):
        name, values = self.arguments(handle, layer, *arrays, **blend)
        getattr(self, name)(*values)


class LibraryRunner(Runner):
    """Sends the calls of `poolkit.cudnn`'s descriptors through the C library."""

    def __init__(self, library, handle, on_gpu=False):
        self.library, self.handle, self.on_gpu = library, handle, on_gpu

    def __call__(self, method, *arrays, **blend):
        copies = [self._put(array) for array in arrays]
        self.library.run(self.handle, method.__self__, *copies, **blend)
        return self._get(copies[-1], arrays[-1])


@contextlib.contextmanager
def device(name):
    """Within the block, new handles are on that device."""
    before = os.environ.get("POOLKIT_DEVICE", "")
    os.environ["POOLKIT_DEVICE"] = name
    try:
        yield
    finally:
        os.environ["POOLKIT_DEVICE"] = before


def compile_c(output, *arguments, compiler="cc"):
    subprocess.run([compiler, "-Wall", "-Werror", "-pthread", "-o", output, *arguments], check=True)
    return output


def linked(folder):
    """The compiler's arguments for a program that uses the library."""
    return f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lpoolkit_cudnn"


def run_program(*command, **environment):
    """Its output and its errors. It sees no GPU, and none of Python's settings."""
    kept = {k: v for k, v in os.environ.items() if k in ("POOLKIT_CACHE_DIR", "LD_LIBRARY_PATH")}
    environment = {"CUDA_VISIBLE_DEVICES": "", **kept, **environment}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, done.stderr
