"""CuPy arrays and PyTorch's CUDA tensors."""

import functools

import numpy
import pytest
from api.common import equal, sample
from support.checks import assert_same

import poolkit
from poolkit import Pool, max_pool, max_unpool, max_unpool_vjp

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu

MAX = Pool("max", (3, 3), 2, 1, return_indices=True)
GLOBAL = Pool("avg", output_size=(1, 1))


class Cupy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.put, self.get = self.cupy.asarray, self.cupy.asnumpy

    def side_stream(self):
        stream = self.cupy.cuda.Stream(non_blocking=True)
        return stream, stream.ptr


class Torch:
    def put(self, array):
        return torch.from_numpy(array).cuda()

    def get(self, tensor):
        return tensor.cpu().numpy()

    def side_stream(self):
        stream = torch.cuda.Stream()
        return torch.cuda.stream(stream), stream.cuda_stream


@pytest.fixture(params=[Cupy, Torch])
def framework(request):
    return request.param()


def results(pool, x):
    y, backward = pool.vjp(x)
    outputs = list(y) if pool.return_indices else [y]
    return [*outputs, backward(outputs[0])]


def training_step(x):
    """Every kind of job, some with scratch."""
    y, indices, dx = results(MAX, x)
    return [dx, max_unpool(y, indices, tuple(x.shape[2:])), *results(GLOBAL, x)]


def assert_all_same(framework, actual, expected):
    for array, wanted in zip(actual, expected, strict=True):
        assert_same(framework.get(array), wanted)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(
    ("pool", "dtype"),
    [
        (MAX, "float32"),
        (MAX, "float16"),
        (GLOBAL, "float32"),
        (Pool("avg", (35, 35), 1, 17, nan="skip"), "float64"),
        (Pool("lp", (2, 2), p=3), "float32"),
    ],
    ids=str,
)
def test_results_are_the_cpus_in_the_same_order(framework, pool, dtype, order):
    x = sample((2, 8, 37, 40), dtype).transpose(order).copy().transpose(numpy.argsort(order))
    on_gpu = framework.put(x.transpose(order))
    on_gpu = (on_gpu.permute if torch.is_tensor(on_gpu) else on_gpu.transpose)(
        numpy.argsort(order).tolist()
    )
    actual = results(pool, on_gpu)
    assert_all_same(framework, actual, results(pool, x))
    dx = actual[-1]
    assert type(dx) is type(on_gpu) and dx.device == on_gpu.device
    assert dx.stride() == on_gpu.stride() if torch.is_tensor(dx) else dx.strides == on_gpu.strides


def test_views_and_out(framework):
    x = sample((40, 50, 3), "uint8", special=True)
    pool, out = Pool("avg", 2, axes=(0, 1), dtype="uint8"), numpy.zeros((19, 25, 3), "uint8")
    on_gpu, gpu_out = framework.put(x), framework.put(out)
    pool(x[1:, 1::2], out=out[:, 1::2])
    pool(on_gpu[1:, 1::2], out=gpu_out[:, 1::2])
    equal(framework.get(gpu_out), out)
    assert tuple(max_pool(on_gpu[:0], (2, 1)).shape) == (0, 25, 3)


def test_an_unaligned_view_leaves_new_arrays_aligned(framework):
    x, pool = sample((600, 1401), "int16"), Pool("avg", (11, 11), 1)
    view = framework.put(x)[:, 1::2]
    assert "pass 2: shared" in pool.explain(view)
    for _ in range(3):  # later calls on a tensor are native
        assert_same(framework.get(pool(view)), pool(x[:, 1::2]))


@pytest.mark.parametrize("rows", [30, 300], ids=["one pass", "three passes"])
def test_unpooling_with_repeated_and_wild_indices(framework, rows):
    y, dx = sample((3, rows, 200)), sample((3, 20, 30), seed=1)
    indices = numpy.random.default_rng(0).integers(-3, 610, y.shape)
    indices[0, -1, -2:] = 2**62, 2**32
    x, backward = max_unpool_vjp(y, indices, (20, 30), check_indices=False)
    arguments = framework.put(y), framework.put(indices), (20, 30)
    on_gpu, gpu_backward = max_unpool_vjp(*arguments)
    assert_all_same(framework, [on_gpu, gpu_backward(framework.put(dx))], [x, backward(dx)])
    with pytest.raises(ValueError, match="indices holds -3"):
        max_unpool(*arguments, check_indices=True)


def test_calls_queue_on_the_current_stream_and_do_not_wait(framework):
    x = sample((2, 2, 300, 300))
    context, stream = framework.side_stream()
    same_stream = torch.cuda.ExternalStream(stream)
    with context:
        zeros, source = framework.put(x * 0), framework.put(x)
        training_step(zeros)  # loading a kernel and growing the allocator may wait
        torch.cuda.synchronize()
        # The stream sleeps for about a second, and only then does x arrive.
        with torch.cuda.stream(same_stream):
            torch.cuda._sleep(2 * 10**9)
        zeros[...] = source
        actual = training_step(zeros)
        assert not same_stream.query()
        same_stream.synchronize()
    assert_all_same(framework, actual, training_step(x))


def test_a_cuda_graph_replays_on_new_values():
    x = torch.zeros(2, 2, 300, 300, device="cuda")
    training_step(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Enough calls for a plan to change to its hot kernels in mid-capture.
        for _ in range(110):
            actual = training_step(x)
    for seed in range(2):
        values = sample(tuple(x.shape), seed=seed)
        x.copy_(torch.from_numpy(values))
        graph.replay()
        assert_all_same(Torch(), actual, training_step(values))


def test_arrays_on_another_device_are_refused():
    x, on_cpu = torch.ones(4, device="cuda"), torch.zeros(2)
    with pytest.raises(ValueError, match="out is on the CPU, but must be on cuda:0"):
        max_pool(x, 2, out=on_cpu)
    with pytest.raises(ValueError, match="dy is on the CPU"):
        Pool("avg", 2).vjp(x)[1](on_cpu)
    with pytest.raises(ValueError, match="indices is on the CPU"):
        max_unpool(x[:2], on_cpu.long(), 4)
    with pytest.raises(TypeError, match=r"out is a numpy\.ndarray, but must be a CuPy array"):
        max_pool(Cupy().put(numpy.ones(4)), 2, out=numpy.zeros(2))


@pytest.mark.parametrize("bits", [31, 32])
@pytest.mark.parametrize("planes", ["one", "many"])
def test_huge_tensors(bits, planes):
    """Each window of four has one 1, in a place that repeats every third window."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 50 << 30:
        pytest.skip("needs 50 GiB of free GPU memory")
    half = functools.partial(torch.tensor, dtype=torch.float16, device="cuda")
    period, rows = half([1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1]), (1 << bits) // 12_000 + 2
    x = period.expand(rows * 1000, 12).contiguous().view(rows if planes == "many" else 1, -1)
    assert x.numel() > 1 << bits

    def repeats(tensor, pattern):
        pieces = tensor.view(-1, len(pattern)).split(1 << 24)
        return all(bool((piece == pattern).all()) for piece in pieces)

    (y, indices), backward = Pool("max", (4,), return_indices=True).vjp(x)
    assert repeats(y, half([1])) and repeats(backward(y), period)
    assert torch.equal(max_unpool(y[-1:], indices[-1:], x.shape[1:]), x[-1:])
    indices -= torch.arange(0, x.shape[1], 4, device="cuda")
    assert repeats(indices, half([0, 2, 3]))
    del y, indices, backward
    y, backward = Pool("avg", (4,)).vjp(x)
    assert repeats(y, half([0.25])) and repeats(backward(y), half([0.0625]))
    x[-1, -2] = 2
    y, indices = poolkit.adaptive_max_pool(x, (1, 1), return_indices=True)
    assert (y.item(), indices.item()) == (2, x.numel() - 2)
