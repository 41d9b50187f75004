"""Times poolkit beside `lax.reduce_window`, forward and with the gradient, on JAX's default device.

python examples/jax_speed.py
"""

import functools
import statistics
import time

import jax
import numpy
from jax import lax

import poolkit

# Channels last, as JAX's networks are: kind, (height, width, channels), window, stride, padding.
LAYERS = {
    "ResNet stem": ("max", (112, 112, 64), 3, 2, 1),
    "VGG block": ("max", (112, 112, 128), 2, 2, 0),
    "GoogLeNet branch": ("max", (28, 28, 256), 3, 1, 1),
    "YOLO SPPF": ("max", (20, 20, 512), 5, 1, 2),
    "DenseNet transition": ("avg", (56, 56, 128), 2, 2, 0),
    "Inception branch": ("avg", (35, 35, 288), 3, 1, 1),
    "Small call": ("max", (4, 4, 1), 2, 2, 0),
}


def reduce_window(kind, window, stride, padding, x):
    geometry = (
        (1, window, window, 1),
        (1, stride, stride, 1),
        [(0, 0), *[(padding,) * 2] * 2, (0, 0)],
    )
    if kind == "max":
        return lax.reduce_window(x, -numpy.inf, lax.max, *geometry)
    return lax.reduce_window(x, 0.0, lax.add, *geometry) / window**2


def with_gradient(pool):
    def both(x, dy):
        y, pull_back = jax.vjp(pool, x)
        return y, *pull_back(dy)

    return both


def microseconds(function, *arguments):
    """The median of several bursts of calls. JAX queues a burst, as it does a training loop."""

    def burst(calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = function(*arguments)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = max(1, min(200, int(0.05 / burst(1))))
    return 1e6 * statistics.median(burst(calls) for _ in range(7))


def compare(ours, theirs, *arguments):
    ours, theirs = jax.jit(ours), jax.jit(theirs)
    agree = functools.partial(numpy.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    jax.tree.map(agree, ours(*arguments), theirs(*arguments))
    our_time, their_time = microseconds(ours, *arguments), microseconds(theirs, *arguments)
    return f"{our_time:,.0f} | {their_time:,.0f} | {their_time / our_time:.2f}"


def main():
    device = jax.devices()[0]
    batch = 8 if device.platform == "cpu" else 128
    print(f"JAX {jax.__version__} on {device.device_kind}, float32, batch {batch}, times in µs\n")
    print("| Layer | poolkit | lax | Speed-up | With gradient: poolkit | lax | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rng = numpy.random.default_rng(0)
    for name, (kind, shape, *geometry) in LAYERS.items():
        ours = poolkit.Pool(kind, *geometry, axes=(1, 2), count_include_pad=kind == "avg")
        theirs = functools.partial(reduce_window, kind, *geometry)
        # Backends differ in which of two equal elements wins, so no plane has any.
        height, width, channels = shape
        planes = numpy.arange(height * width, dtype="float32")[:, None] / (height * width)
        image = rng.permuted(numpy.tile(planes, channels), axis=0).reshape(shape)
        x = jax.numpy.tile(image, (batch, 1, 1, 1))
        dy = jax.random.uniform(jax.random.key(0), ours.output_shape(x.shape))
        forward = compare(ours, theirs, x)
        both = compare(with_gradient(ours), with_gradient(theirs), x, dy)
        print(f"| {name}, {kind} {geometry[0]}/{geometry[1]} | {forward} | {both} |", flush=True)


if __name__ == "__main__":
    main()
