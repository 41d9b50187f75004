"""The C library on a GPU, with PyTorch's memory, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p

import numpy
import pytest
from support.descriptors import ANSWERS, check_row, expect
from support.library import LibraryRunner, device

from poolkit import cudnn

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.gpu

MAX = cudnn.PoolingDescriptor("max", 1, (3, 3), 1, 2)


@pytest.fixture
def handle(lib):
    torch.zeros(1, device="cuda")
    with device(""):
        return lib.new("")


class Pass:
    """A max pool's forward and backward pass. The backward one needs scratch."""

    def __init__(self, channels=3, offset=0):
        memory = torch.rand(offset + 2 * channels * 900, device="cuda")
        self.x = memory[offset:].view(2, channels, 30, 30)
        self.y = torch.zeros(2, channels, 15, 15, device="cuda")
        self.dy, self.dx = torch.ones_like(self.y), torch.zeros_like(self.x)

    def run(self, lib, handle):
        lib.run(handle, MAX, self.x, self.y)
        lib.run(handle, MAX, self.y, self.dy, self.x, self.dx)

    def check(self):
        torch.cuda.synchronize()
        x = self.x.cpu().requires_grad_()
        y = torch.nn.functional.max_pool2d(x, 3, 2, 1)
        y.backward(self.dy.cpu())
        assert torch.equal(self.y.cpu(), y) and torch.equal(self.dx.cpu(), x.grad)


@pytest.mark.parametrize("first", range(0, 160, 40))
def test_some_recorded_results(lib, handle, first):
    rows = (ANSWERS["pooling"] + ANSWERS["activation"])[first::160]
    run = LibraryRunner(lib, handle, on_gpu=True)
    assert sum(check_row(row, run) for row in rows) >= len(rows) >= 3


@pytest.mark.parametrize("offset", [0, 1])
def test_a_handle_is_on_the_current_gpu(lib, handle, offset):
    layer = Pass(offset=offset)
    layer.run(lib, handle)
    layer.check()


def test_memory_of_the_other_side_is_refused(lib, handle):
    x, y = numpy.zeros((1, 1, 5, 5), "float32"), numpy.zeros((1, 1, 3, 3), "float32")
    with expect("BAD_PARAM", "on cpu, but the handle is on cuda:0"):
        lib.run(handle, MAX, x, y)
    with device("cpu"), expect("BAD_PARAM", "on cuda:0, but the handle is on cpu"):
        lib.run(lib.new(""), MAX, torch.from_numpy(x).cuda(), torch.from_numpy(y).cuda())


def test_calls_wait_for_their_stream(lib, handle):
    layer, stream, found = Pass(), torch.cuda.Stream(), c_void_p()
    layer.run(lib, handle)
    lib.SetStream(handle, stream.cuda_stream)
    lib.GetStream(handle, byref(found))
    assert found.value == stream.cuda_stream
    other = torch.rand_like(layer.x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        layer.x.copy_(other)
    layer.run(lib, handle)
    layer.check()


def test_threads_without_a_context(lib, handle):
    layers, streams = [Pass() for _ in range(6)], [torch.cuda.Stream() for _ in range(5)]
    torch.cuda.synchronize()

    def work(layer, stream):
        own = lib.new("")
        lib.SetStream(own, stream)
        for _ in range(50):
            layer.run(lib, own)

    with device(""), ThreadPoolExecutor(6) as threads:
        list(threads.map(work, layers, [None, *(stream.cuda_stream for stream in streams)]))
    for layer in layers:
        layer.check()


@pytest.mark.parametrize("is_warm", [True, False])
def test_calls_can_be_captured(lib, handle, is_warm):
    layer, graph = Pass(channels=3 if is_warm else 5), torch.cuda.CUDAGraph()
    if is_warm:
        layer.run(lib, handle)
    with torch.cuda.graph(graph):
        lib.SetStream(handle, torch.cuda.current_stream().cuda_stream)
        layer.run(lib, handle)
    for _ in range(2):
        layer.x.uniform_()
        graph.replay()
        layer.check()
