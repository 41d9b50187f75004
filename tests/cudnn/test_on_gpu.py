"""Both engines on a real GPU: random problems, streams, scratch and the sides of addresses."""

import itertools
import random

import numpy
import pytest
import torch
from support.descriptors import Runner, assert_close, expect, in_format

from poolkit import cudnn
from poolkit._problem.dtypes import DTYPES

pytestmark = pytest.mark.gpu

FLOATS = ["float32", "float64", "float16", "bfloat16"]
ENGINES = ["poolkit", "cudnn"]

# Every mode in every type. A layer keeps its kernels across sizes, which bounds the compiling.
CHUNKS = list(itertools.product(cudnn.PoolingMode, FLOATS))
LAYERS, SIZES = 3, 22
BLENDS = [(1.0, 0.0), (1.0, 0.0), (-2.0, 0.0), (0.5, 2.0)]


def values(rng, shape, dtype, format):
    """Multiples of 1/4, full of ties, whose sums are exact in every type and order."""
    quarters = numpy.random.default_rng(rng.getrandbits(32)).integers(-4, 5, shape)
    return in_format((quarters / 4).astype(DTYPES[dtype].numpy), format)


def random_shapes(rng, layer):
    """Of x and y. Some outputs are rounded up as Caffe's are, which leaves no window empty."""
    _, _, window, padding, stride = layer.get()
    x_shape = [rng.randint(2, 3), rng.choice([3, 8, 24])]
    x_shape += [k + rng.randrange(2, 40 if len(window) == 2 else 10) for k in window]
    y_shape = list(layer.output_dims(cudnn.TensorDescriptor("float", x_shape)))
    if rng.random() < 0.3:
        for dim, (k, p, s) in enumerate(zip(window, padding, stride, strict=True), 2):
            uneven = (x_shape[dim] + 2 * p - k) % s > 0
            y_shape[dim] += uneven and y_shape[dim] * s < x_shape[dim] + p
    return x_shape, y_shape


def disagreements(ours, theirs, layer, x, dy, alpha, beta, slack):
    y, found = theirs(layer.forward, x, dy), []
    for method, arrays in ((layer.forward, (x, dy)), (layer.backward, (y, dy, x, x))):
        try:
            results = [run(method, *arrays, alpha=alpha, beta=beta) for run in (ours, theirs)]
            assert_close(*results, slack=slack)
        except (AssertionError, cudnn.CudnnError) as error:
            found.append(f"{method} {x.shape} {x.strides} -> {dy.shape} {alpha} {beta}: {error}")
    return found


@pytest.mark.parametrize(("mode", "dtype"), CHUNKS, ids=lambda part: getattr(part, "name", part))
def test_both_engines_agree_on_random_pooling(mode, dtype):
    rng, found, ran = random.Random(f"{mode} {dtype}"), [], 0
    theirs = Runner("cuda", "cudnn")
    for axes, format in [(2, "NCHW"), (2, "NHWC"), (3, rng.choice(["NCHW", "NHWC"]))]:
        window = [rng.randint(1, 5 if axes == 2 else 3) for _ in range(axes)]
        padding, stride = [rng.randrange(k) for k in window], [rng.randint(1, 3) for _ in window]
        layer = cudnn.PoolingDescriptor(mode, rng.randrange(2), window, padding, stride)
        ours, blend = Runner("cuda", addresses=rng.random() < 0.5), rng.choice(BLENDS)
        for _ in range(SIZES):
            x, dy = (values(rng, shape, dtype, format) for shape in random_shapes(rng, layer))
            slack = 0 if "MAX" in mode.name else 2
            found += disagreements(ours, theirs, layer, x, dy, *blend, slack)
            ran += 1
    assert not found, f"{len(found)} differ:\n" + "\n".join(found[:: len(found) // 5 + 1])
    assert ran == LAYERS * SIZES and ran * len(CHUNKS) >= 1000


@pytest.mark.parametrize("mode", ["sigmoid", "relu", "tanh", "clipped_relu", "elu", "swish"])
def test_both_engines_agree_on_random_activations(mode):
    rng, found = random.Random(mode), []
    ours, theirs = (Runner("cuda", engine) for engine in ENGINES)
    for dtype, blend in zip(FLOATS, BLENDS, strict=True):
        for rank in (2, 4, 5):
            coef, swish_beta = rng.randint(1, 15) / 16, rng.randint(2, 8) / 4
            layer = cudnn.ActivationDescriptor(mode, 1, coef, swish_beta)
            shape, format = [rng.randint(2, 9) for _ in range(rank)], rng.choice(["NCHW", "NHWC"])
            x, dy = (values(rng, shape, dtype, format) for _ in range(2))
            found += disagreements(ours, theirs, layer, x, dy, *blend, slack=2)
    assert not found, "\n".join(found)


class Step:
    """A max's backward pass, which needs scratch."""

    def __init__(self, addresses):
        self.layer = cudnn.PoolingDescriptor("max_deterministic", 1, (2, 2), 0, 2)
        self.x = torch.arange(512.0, device="cuda").reshape(2, 4, 8, 8)
        self.y, self.dx = self.x[..., 1::2, 1::2].contiguous(), torch.zeros_like(self.x)
        self.dy = torch.zeros_like(self.y)
        self.tensors = [self.y, self.dy, self.x, self.dx]
        if addresses:
            describe = cudnn.TensorDescriptor.from_array
            self.tensors = [describe(each).bind(each.data_ptr()) for each in self.tensors]

    def __call__(self, handle):
        self.layer.backward(handle, *self.tensors)

    def check(self, dy):
        torch.cuda.synchronize()
        assert (self.dx[..., 1::2, 1::2] == dy).all() and self.dx.sum() == dy * self.dy.numel()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("how", ["current", "explicit", "addresses"])
def test_work_waits_its_turn_on_the_stream(engine, how):
    step, stream = Step(how == "addresses"), torch.cuda.Stream()
    with cudnn.Handle("cuda:0", engine, None if how == "current" else stream) as handle:
        step(handle)
        step.dy.fill_(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)
            step.dy.fill_(3)
        with torch.cuda.stream(stream if how == "current" else None):
            step(handle)
        step.check(3)


@pytest.mark.parametrize("addresses", [False, True])
def test_a_call_can_be_captured_in_a_graph(addresses):
    step, stream, graph = Step(addresses), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    handle = cudnn.Handle("cuda", stream=stream)
    torch.cuda.synchronize()
    step(handle)
    with torch.cuda.graph(graph, stream=stream):
        step(handle)
    step.dy.fill_(5)
    graph.replay()
    step.check(5)


@pytest.mark.parametrize("engine", ENGINES)
def test_memory_on_the_wrong_side(engine):
    relu, tensor = cudnn.ActivationDescriptor("relu"), cudnn.TensorDescriptor("float", (1, 4))
    host, device = torch.full((1, 4), -1.0), torch.full((1, 4), -1.0, device="cuda")
    cpu, gpu = cudnn.Handle(), cudnn.Handle("cuda:0", engine)
    for handle, x, y, side in [(gpu, host, device, "cpu"), (cpu, device, host, "cuda:0")]:
        for wrong in (x, tensor.bind(x), tensor.bind(x.data_ptr())):
            with expect("BAD_PARAM", f"x is .*on {side}, but the handle is on"):
                relu.forward(handle, wrong, y)
        assert (y == -1).all()
    pinned = host.pin_memory()
    relu.forward(gpu, tensor.bind(pinned.data_ptr()), device)
    assert (device == 0).all()


def test_nvidias_refusal_keeps_its_status():
    x = torch.ones((1, 1, 4, 4), dtype=torch.uint8, device="cuda")
    with expect("NOT_SUPPORTED", "cudnnPoolingForward returned 3"):
        cudnn.PoolingDescriptor(0, 0, (2, 2), 0, 1).forward(
            cudnn.Handle("cuda", "cudnn"), x, x[..., :3, :3].clone()
        )
