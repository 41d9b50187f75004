"""Runs layers through `poolkit.cudnn`, and knows what cuDNN 9.19 answered."""

import contextlib
import gzip
import json
from pathlib import Path

import numpy
import pytest

from poolkit import cudnn
from poolkit._problem.dtypes import DTYPES

from .checks import TOLERANCE

ANSWERS = json.loads(
    gzip.decompress((Path(__file__).parents[1] / "data/cudnn_answers.json.gz").read_bytes())
)


@contextlib.contextmanager
def expect(status, match=None):
    """`status` is a name, with or without its prefix."""
    status = cudnn.Status[status.removeprefix("CUDNN_STATUS_")]
    if status is cudnn.Status.SUCCESS:
        yield
        return
    with pytest.raises(cudnn.CudnnError, match=match) as caught:
        yield
    assert caught.value.status is status, caught.value


def in_format(array, format):
    """A copy with the same logical shape."""
    if format == "NCHW":
        return array.copy()
    return numpy.moveaxis(numpy.moveaxis(array, 1, -1).copy(), -1, 1)


def situation(name, x, y):
    """The x and y of a recorded situation, from two that suit each other."""
    return {
        "batch differs": (x, y[:1]),
        "channels differ": (x, y[:, :2]),
        "dtypes differ": (x, y.astype("float64")),
        "ranks differ": (x, y[..., None]),
        "shapes differ": (x, y[..., :1]),
        "NCHW in, NHWC out": (x, in_format(y, "NHWC")),
        "input with w stride 2": (x.repeat(2, -1)[..., ::2], y),
        "in place": (x, x),
    }[name]


class Runner:
    """Copies NumPy arrays to a handle's device, and gives them as arrays or as addresses."""

    def __init__(self, device="cpu", engine="poolkit", addresses=False):
        self.handle, self.addresses = cudnn.Handle(device, engine), addresses
        self.on_gpu = device != "cpu"

    def _put(self, array):
        if not self.on_gpu:
            return array.copy("K")
        import torch

        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.cuda().view(getattr(torch, array.dtype.name))

    def _get(self, array, like):
        if not self.on_gpu:
            return array
        import torch

        return array.view(getattr(torch, f"int{8 * like.itemsize}")).cpu().numpy().view(like.dtype)

    def _argument(self, array):
        if not self.addresses:
            return array
        address = array.data_ptr() if self.on_gpu else array.ctypes.data
        return cudnn.TensorDescriptor.from_array(array).bind(address)

    def __call__(self, method, *arrays, alpha=1.0, beta=0.0):
        """What the last array would become."""
        copies = [self._put(array) for array in arrays]
        method(self.handle, *map(self._argument, copies), alpha=alpha, beta=beta)
        return self._get(copies[-1], arrays[-1])


def assert_close(actual, expected, slack=1):
    """Within `slack` times the dtype's tolerance, of each value or of a usual input's size."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = TOLERANCE.get(expected.dtype.name, 0) * slack
    actual, expected = actual.astype("float64"), expected.astype("float64")
    numpy.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def check_row(row, run):
    """Returns how many results or refusals it compared with the recorded ones."""
    dtype, x_shape = DTYPES[row["dtype"]].numpy, row["x_shape"]
    y_shape, blend = row.get("y_shape", x_shape), {"alpha": row["alpha"], "beta": row["beta"]}

    def array(name, shape):
        # Where an output's old contents were not recorded, they must not be read.
        flat = row.get(name) or ["nan" if dtype.kind != "i" else 99] * numpy.prod(shape)
        values = numpy.array([float(value) for value in flat]).astype(dtype).reshape(shape)
        return in_format(values, row.get("layout", "NCHW"))

    x, nan = array("x", x_shape), int(row["propagate_nan"])
    if "window" in row:
        geometry = row["window"], row["padding"], row["stride"]
        layer = cudnn.PoolingDescriptor(row["mode"], nan, *geometry)
        with expect(row.get("setup_status", "SUCCESS")):
            assert layer.output_dims(x) == tuple(row["output_dim"])
        if "setup_status" in row:
            return 1
    else:
        layer = cudnn.ActivationDescriptor(row["mode"], nan, row["coef"], row.get("swish_beta", 1))
    with expect(row["forward_status"]):
        y = run(layer.forward, x, array("y_before", y_shape), **blend)
    if "y" not in row:
        return 1
    exact = row["mode"].startswith("MAX") or row["mode"].endswith("RELU")
    assert_close(y, array("y", y_shape), slack=0 if exact else 1)
    if "dx" not in row:
        return 1
    y = run(layer.forward, x, array("nothing", y_shape))
    dx = run(layer.backward, y, array("dy", y_shape), x, array("dx_before", x_shape), **blend)
    assert_close(dx, array("dx", x_shape), slack=0 if exact else 1)
    return 2
