"""Each framework's arrays, made from NumPy's and read back. None is imported until it is used."""

import math
import os

import numpy

from poolkit._problem.dtypes import BFLOAT16, DTYPES, as_dtype


class Numpy:
    """A block is a row of bytes on the device, and `view` lays an array over all of one."""

    dtypes = tuple(DTYPES.values())
    has_views = has_negative_strides = True

    def __init__(self, device):
        self.device = device

    def put(self, array):
        return array

    def get(self, array):
        assert type(array) is numpy.ndarray
        return array

    def view(self, block, layout):
        shape, strides, dtype = layout
        return numpy.ndarray(shape, dtype.numpy, block, -layout.extent[0], strides)

    def address(self, array):
        return array.ctypes.data


class Torch(Numpy):
    has_negative_strides = False

    def __init__(self, device):
        # Within a pool's blocks, a sanitizer would see no overrun.
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        import torch

        self.torch, self.device = torch, device

    def put(self, array):
        return self.torch.from_numpy(array).to(self.device)

    def get(self, array):
        assert array.device.type == self.device
        dtype = as_dtype(array.dtype, "dtype")
        bits = array.detach().cpu().view(getattr(self.torch, f"int{dtype.bits}"))
        return bits.numpy().view(dtype.numpy)

    def view(self, block, layout):
        shape, strides, dtype = layout
        elements = block.view(getattr(self.torch, dtype.name))
        return elements.as_strided(shape, [stride // dtype.size for stride in strides])

    def address(self, array):
        return array.data_ptr()


class Cupy(Numpy):
    dtypes = tuple(dtype for dtype in DTYPES.values() if dtype is not BFLOAT16)

    def __init__(self, device):
        import cupy

        cupy.cuda.set_allocator(None)
        self.cupy, self.device = cupy, device

    def put(self, array):
        return self.cupy.asarray(array)

    def get(self, array):
        # In memory order it is one plain copy, for which CuPy compiles nothing.
        order = numpy.argsort([-stride for stride in array.strides]).tolist()
        return array.transpose(order).get().transpose(numpy.argsort(order))

    def view(self, block, layout):
        shape, strides, dtype = layout
        return self.cupy.ndarray(shape, dtype.numpy, block.data + -layout.extent[0], strides)

    def address(self, array):
        return array.data.ptr


class Jax(Numpy):
    has_views = False

    def __init__(self, device):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
        import jax

        jax.config.update("jax_platforms", "cpu" if device == "cpu" else "cuda,cpu")
        jax.config.update("jax_enable_x64", True)
        self.jax, self.device = jax, device

    def put(self, array):
        return self.jax.device_put(array)

    def get(self, array):
        assert (array.device.platform == "cpu") == (self.device == "cpu")
        return numpy.asarray(array)


class Dask(Numpy):
    has_views = False

    def __init__(self, device):
        import dask.array

        self.dask, self.device = dask, device

    def put(self, array):
        """The last axis in up to three uneven chunks, and the one before in up to two."""
        *whole, rows, columns = array.shape
        chunks = *whole, math.ceil(rows * 0.6), math.ceil(columns * 0.4)
        return self.dask.array.from_array(array, chunks)

    def get(self, array):
        return array.compute(scheduler="synchronous")
