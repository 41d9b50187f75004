"""The activations' error bounds, on the CPU, on the GPU's host emulator and on a GPU."""

import itertools

import ml_dtypes
import numpy
import pytest
from support.descriptors import Runner, expect, in_format
from support.emulator import emulator
from support.memory import guarded_bytes

from poolkit import _engine, cudnn
from poolkit._plan import Plan
from poolkit._problem.activations import Activation, ActivationBackward, ActivationForward
from poolkit._problem.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

WIDE = numpy.longdouble
COEF = 1.5

# In units in the last place, forward and backward, as docs/cudnn.md states them.
BOUNDS = {
    "relu": (0, 0),
    "clipped_relu": (0, 0),
    "leaky_relu": (0.5, 0.5),
    "sigmoid": (3, 3),
    "tanh": (3, 4),
    "elu": (3, 2),
    "swish": (4, 6),
}


def sigmoid(x):
    return 1 / (1 + numpy.exp(-x))


def exact(kind, x, y, dy, product):
    """y, dx and the size that dx's error is relative to. `product` is `COEF * x`, rounded."""
    if kind == "swish":
        rising, bump = sigmoid(product), product * sigmoid(product) * sigmoid(-product)
        return x * rising, dy * (rising + bump), dy * (rising + abs(bump))
    value, slope = {
        "relu": (numpy.maximum(x, 0), x > 0),
        "clipped_relu": (numpy.clip(x, 0, COEF), (x > 0) & (x <= COEF)),
        "leaky_relu": (numpy.where(x > 0, x, COEF * x), numpy.where(x > 0, 1, COEF)),
        "sigmoid": (sigmoid(x), y * (1 - y)),
        "tanh": (numpy.tanh(x), (1 - y) * (1 + y)),
        "elu": (numpy.where(x < 0, COEF * numpy.expm1(x), x), numpy.where(x < 0, y + COEF, 1)),
    }[kind]
    return value, dy * slope, dy * slope


def samples(dtype, count):
    """Every 16-bit value; or any bits, the curved range, and where the exponential underflows."""
    rng = numpy.random.default_rng(0)
    if dtype.bits == 16:
        x = numpy.arange(1 << 16, dtype="uint16").view(dtype.numpy)
    else:
        patterns = numpy.frombuffer(rng.bytes(count * dtype.size), dtype.numpy)
        spreads = [rng.uniform(-limit, limit, count) for limit in (1, 4, 20, 110, 760)]
        x = numpy.concatenate([patterns, *spreads, [0, COEF]], dtype=dtype.numpy)
    x = x[abs(x.astype(WIDE)) < dtype.largest / 2]
    return x, rng.uniform(1, 2, x.size).astype(dtype.numpy)


def ulps(actual, wanted, size, dtype):
    exponents = numpy.frexp(numpy.maximum(abs(size), float(ml_dtypes.finfo(dtype.numpy).tiny)))[1]
    return abs(actual.astype(WIDE) - wanted) / numpy.ldexp(WIDE(1), exponents - 1 - dtype.mantissa)


def errors(run, kind, dtype, count=50_000):
    activation, real = Activation(kind, COEF), "float64" if dtype is FLOAT64 else "float32"
    with numpy.errstate(all="ignore"):
        x, dy = samples(dtype, count)
        product = x.astype(real) * COEF
        if kind == "swish":
            normal = sigmoid(product.astype(WIDE)) >= numpy.finfo(real).tiny
            x, dy, product = x[normal], dy[normal], product[normal]
        y = run(ActivationForward(activation, x.shape, dtype), x)
        residuals = [{"x": x, "y": y}[name] for name in activation.residuals]
        dx = run(ActivationBackward(activation, x.shape, dtype), dy, *residuals)
        value, gradient, size = exact(kind, *(each.astype(WIDE) for each in (x, y, dy, product)))
    assert x.size > 40_000
    return ulps(y, value, value, dtype).max(), ulps(dx, gradient, size, dtype).max()


def on_cpu(job, *inputs):
    return _engine.run(job, *inputs)[0]


def on_emulator(job, *inputs):
    arrays = [guarded_bytes(inputs[0].nbytes, align=16).view(inputs[0].dtype) for _ in (*inputs, 0)]
    for array, values in zip(arrays, inputs, strict=False):
        array[:] = values
    plan = Plan(job, [array.strides for array in arrays], emulator(), 16)
    plan.run([array.ctypes.data for array in arrays])
    return arrays[-1]


def on_gpu(job, *inputs):
    import torch

    dtype = getattr(torch, job.dtype.name)
    tensors = [torch.from_numpy(array.view("uint8")).cuda().view(dtype) for array in inputs]
    return _engine.run(job, *tensors)[0].view(torch.uint8).cpu().numpy().view(inputs[0].dtype)


@pytest.mark.parametrize("run", [on_cpu, on_emulator, pytest.param(on_gpu, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("kind", BOUNDS)
def test_errors_are_within_the_stated_bounds(kind, dtype, run):
    if dtype is FLOAT64 and numpy.finfo(WIDE).nmant < 63:
        pytest.skip("no type is wider than float64")
    found = errors(run, kind, dtype)
    for error, bound in zip(found, BOUNDS[kind], strict=True):
        assert error <= (bound if dtype.bits > 16 else min(bound, 0.501)), found


@pytest.mark.parametrize("mode", ["sigmoid", "relu", "tanh", "clipped_relu", "elu", "swish"])
def test_in_place_gives_the_same_bits(mode):
    handle, layer = cudnn.Handle(), cudnn.ActivationDescriptor(mode, coef=COEF)
    # Lengths that end in part of a vector, where a kernel might visit an element twice.
    for length in (1, 7, 37, 100_003):
        x, dy = numpy.random.default_rng(length).standard_normal((2, 1, length), "float32")
        y, dx, x_then_y, dy_then_dx = x * 0, x * 0, x.copy(), dy.copy()
        layer.forward(handle, x, y)
        layer.backward(handle, y, dy, x, dx)
        layer.forward(handle, x_then_y, x_then_y)
        layer.backward(handle, y, dy_then_dx, x, dy_then_dx)
        assert (x_then_y == y).all() and (dy_then_dx == dx).all()


def test_blending_in_place_reads_each_element_before_it_is_written():
    x = numpy.arange(-18.0, 19.0).reshape(1, 37)
    wanted = 2 * x.clip(0) + 3 * x
    cudnn.ActivationDescriptor("relu").forward(cudnn.Handle(), x, x, alpha=2, beta=3)
    assert (x == wanted).all()


def test_every_mix_of_layouts():
    x, dy = numpy.random.default_rng(0).standard_normal((2, 2, 3, 4, 5))
    run, layer = Runner(), cudnn.ActivationDescriptor("elu", coef=COEF)
    y = run(layer.forward, x, x)
    dx = run(layer.backward, y, dy, x, x)
    for formats in itertools.product(["NCHW", "NHWC"], repeat=4):
        assert (run(layer.backward, *map(in_format, (y, dy, x, x), formats)) == dx).all()


def test_coefficients_are_not_compiled_in():
    run, x = Runner(), numpy.array([[-1.0, 2.0, 9.0]])
    layer = cudnn.ActivationDescriptor()
    for ceiling in (6.0, 1.0, -1.0):
        layer.set("clipped_relu", "propagate", ceiling)
        assert (run(layer.forward, x, x) == numpy.minimum(x.clip(0), ceiling)).all()


def test_a_leaky_relu_passes_nan_on_and_has_its_slope_at_zero():
    x, activation = numpy.array([-2, 0, 3, numpy.nan]), Activation("leaky_relu", 0.25)
    y = on_cpu(ActivationForward(activation, x.shape, FLOAT64), x)
    dx = on_cpu(ActivationBackward(activation, x.shape, FLOAT64), numpy.ones(4), x)
    numpy.testing.assert_array_equal([y, dx], [[-0.5, 0, 3, numpy.nan], [0.25, 0.25, 1, 0.25]])


def test_integers_are_not_supported():
    x = numpy.ones((1, 4), "int8")
    with expect("NOT_SUPPORTED", "x has dtype int8"):
        cudnn.ActivationDescriptor("relu").forward(cudnn.Handle(), x, x)
