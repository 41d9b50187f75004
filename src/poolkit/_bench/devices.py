"""A device as the benchmark sees it: its arrays, its clock and its plain copy."""

import contextlib
import importlib
import math
import mmap
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy

import poolkit
from poolkit._arrays.base import Array
from poolkit._problem.dtypes import DTYPES
from poolkit._problem.memo import cached_property

from .rows import Row

Call = Callable[[], Any]

_GAPS = 0.05
_MEAN = 0.5  # off zero, so that the mean of a large window can be judged by its relative error


def need(module: str, extra: str, purpose: str) -> Any:
    """An optional module, or an error that says how to get it."""
    package = module.partition(".")[0]
    if not find_spec(package):
        raise ImportError(f"{purpose} needs {package}: install it, or poolkit's {extra!r} extra")
    return importlib.import_module(module)


def is_tensor(array: Array) -> bool:
    """The benchmark's other arrays are NumPy's and CuPy's."""
    return hasattr(array, "detach")


def to_tensor(array: Array) -> Array:
    """A tensor on the same memory. Its strides must not be negative."""
    return array if is_tensor(array) else importlib.import_module("torch").from_dlpack(array)


def to_numpy(array: Array) -> Array:
    """As float64, on the host."""
    if is_tensor(array):
        return array.detach().cpu().double().numpy()
    return (array if isinstance(array, numpy.ndarray) else array.get()).astype(numpy.float64)


def _page_aligned(floats: int) -> Array:
    array = numpy.empty(floats + mmap.PAGESIZE, numpy.float32)
    return array[-array.ctypes.data % mmap.PAGESIZE // 4 :][:floats]


class Harness:
    """`torch` is the module, where layers are given tensors."""

    device: str
    torch: Any
    budget: float
    """The seconds after which a slow contender sits out the remaining rounds."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds

    def input(self, row: Row) -> Array:
        """An x for the row, the same in every run."""
        if row.view:
            return row.view.of(self.input(row.base))
        dtype, shape = DTYPES[row.dtype], [row.shape[axis] for axis in row.order]
        if row.content == "photograph" and find_spec("skimage"):
            photograph = importlib.import_module("skimage.data").astronaut()
            photograph = photograph if len(shape) == 3 else photograph[..., 1]
            more = [(0, max(n - m, 0)) for n, m in zip(shape, photograph.shape, strict=True)]
            values = numpy.pad(photograph, more, "symmetric")[: shape[0], : shape[1]]
        elif not dtype.is_float:
            most = min(int(dtype.largest), 7 if row.content == "labels" else 4095)
            values = numpy.random.default_rng(0).integers(0, most + 1, shape, "i2")
        else:
            values = self._noise(shape)
            if row.content == "gaps":
                values[values > statistics.NormalDist(_MEAN).inv_cdf(1 - _GAPS)] = math.nan
        return self.place(values, row)

    def gradient(self, row: Row) -> Array:
        """A dy of small whole numbers, whose sums even bfloat16 holds exactly."""
        shape = [row.problem.out_shape[axis] for axis in row.order]
        return self.place((2 * self._noise(shape) - 2 * _MEAN).round(), row)

    def place(self, values: Array, row: Row) -> Array:
        """Values in the row's memory order as an array on the device, in its logical one."""
        if self.torch and (row.layout != "image" or self.device != "cpu"):
            # A copy has PyTorch's own alignment, which is wider than NumPy's.
            dtype, copy = getattr(self.torch, row.dtype), self.device == "cpu"
            tensor = self.torch.as_tensor(values).to(dtype, copy=copy)
            tensor = tensor.contiguous().to(self.device).permute(row.inverse_order)
            if row.layout == "image" and row.only:  # CuPy's arrays can be flipped
                return need("cupy", "cupy", "the everyday suite on a GPU").asarray(tensor)
            return tensor
        if row.dtype == "bfloat16":
            need("ml_dtypes", "bench", "bfloat16 in NumPy arrays")
        array = numpy.ascontiguousarray(values, DTYPES[row.dtype].numpy)
        return array.transpose(row.inverse_order)

    def time(self, calls: Mapping[str, Call]) -> dict[str, float]:
        """Seconds for one of each call. They are warm already, and take turns."""
        samples: dict[str, list[float]] = {name: [] for name in calls}
        samplers = {name: self._samples(call) for name, call in calls.items()}
        for _ in range(self.rounds):
            for name, sampler in samplers.items():
                if sum(samples[name]) < self.budget:
                    samples[name].append(next(sampler))
        return {name: self._typical(seconds) for name, seconds in samples.items()}

    def time_beside_copy(
        self, calls: Mapping[str, Call], size: int, copies: int = 1
    ) -> tuple[dict[str, float], float]:
        """`time`, and the seconds that `copies` copies take, each of `size` bytes in and out."""
        raise NotImplementedError

    def by_wall_clock(
        self, calls: Mapping[str, Call], count: int, wait: bool = False
    ) -> dict[str, float]:
        """The least mean of `count` calls in a row. Without `wait`, that is the host's part."""
        best = dict.fromkeys(calls, math.inf)
        for _ in range(self.rounds + 1):
            for name, call in calls.items():
                self.wait()
                start = time.perf_counter()
                for _ in range(count):
                    call()
                if wait:
                    self.wait()
                best[name] = min(best[name], (time.perf_counter() - start) / count)
        return best

    def set_threads(self, count: int) -> None:
        poolkit.set_num_threads(count)
        if self.torch:
            self.torch.set_num_threads(count)

    def wait(self) -> None:
        """Until the device is idle."""

    def _noise(self, shape: list[int]) -> Array:
        raise NotImplementedError

    def _samples(self, call: Call) -> Iterator[float]:
        raise NotImplementedError

    def _typical(self, seconds: list[float]) -> float:
        raise NotImplementedError


class Cpu(Harness):
    device = "cpu"
    budget = 0.5
    # Outlasts the 9 ms for which PyTorch's workers spin after the sample before.
    _SAMPLE_SECONDS = 0.025
    # Repeats in one call, so that handing the copies to Python's threads does not count.
    _REPEATS = 8
    # The heap grows for about ten calls, and a virtual machine's first touch of memory is slow.
    _WARM_UP, _WARM_UP_SECONDS = 20, 0.5
    _BYTES_A_THREAD = 1 << 19

    def __init__(self, rounds: int, tensors: bool) -> None:
        super().__init__(rounds)
        self.torch = importlib.import_module("torch") if tensors else None
        self._generator = numpy.random.default_rng(0)

    def time_beside_copy(
        self, calls: Mapping[str, Call], size: int, copies: int = 1
    ) -> tuple[dict[str, float], float]:
        with self._copier(size // 2, copies) as (copy, repeats):
            calls = {**calls, "copy": copy}
            for call in calls.values():
                self._warm_up(call)
            seconds = self.time(calls)
        return seconds, seconds.pop("copy") / repeats

    def _warm_up(self, call: Call) -> None:
        end = time.perf_counter() + self._WARM_UP_SECONDS
        for _ in range(self._WARM_UP):
            call()
            if time.perf_counter() > end:
                break

    @contextlib.contextmanager
    def _copier(self, size: int, copies: int) -> Iterator[tuple[Call, int]]:
        """A call that makes the copies of `size` bytes on every thread, and how often it does.

        Each copy has buffers of its own, or the second would find in the cache what a backward
        pass does not.
        """
        # All start on a page: a misaligned copy can be several times slower, and so flatter us.
        pairs = [[_page_aligned(-(-size // 4)) for _ in range(2)] for _ in range(copies)]
        for _, source in pairs:
            self._generator.random(dtype=numpy.float32, out=source)
        if self.torch:
            tensors = [[self.torch.from_numpy(array) for array in pair] for pair in pairs]
            yield lambda: [target.copy_(source) for target, source in tensors], 1
            return

        threads = min(poolkit.get_num_threads(), size // self._BYTES_A_THREAD + 1)
        parts = [[numpy.array_split(array, threads) for array in pair] for pair in pairs]

        def repeat(thread: int) -> None:
            for targets, sources in parts * self._REPEATS:
                numpy.copyto(targets[thread], sources[thread])

        with ThreadPoolExecutor(threads) as pool:
            each: Any = pool.map if threads > 1 else map
            yield lambda: list(each(repeat, range(threads))), self._REPEATS

    def _noise(self, shape: list[int]) -> Array:
        return self._generator.standard_normal(shape, numpy.float32) + _MEAN

    def _samples(self, call: Call) -> Iterator[float]:
        while True:
            best, end = math.inf, time.perf_counter() + self._SAMPLE_SECONDS
            while (start := time.perf_counter()) < end or best == math.inf:
                call()
                best = min(best, time.perf_counter() - start)
            yield best

    def _typical(self, seconds: list[float]) -> float:
        """Other programs only ever add time."""
        return min(seconds)


class Gpu(Harness):
    device = "cuda"
    budget = 0.02
    _SAMPLE_SECONDS = 0.002
    _MOST_LAUNCHES = 10
    _COPY_BYTES = 1 << 30
    _CYCLES_A_SECOND = 2e9

    def __init__(self, rounds: int) -> None:
        super().__init__(rounds)
        self.torch = need("torch", "torch", "--device cuda")
        if not self.torch.cuda.is_available():
            raise ValueError(f"--device is cuda, but PyTorch {self.torch.__version__} finds no GPU")
        self.torch.manual_seed(0)

    def time_beside_copy(
        self, calls: Mapping[str, Call], size: int, copies: int = 1
    ) -> tuple[dict[str, float], float]:
        return self.time(calls), copies * size / self._bandwidth

    def wait(self) -> None:
        self.torch.cuda.synchronize()

    @cached_property
    def _bandwidth(self) -> float:
        source = self._noise([self._COPY_BYTES // 4])
        target = source.clone()
        return 2 * self._COPY_BYTES / self.time({"copy": lambda: target.copy_(source)})["copy"]

    def _noise(self, shape: list[int]) -> Array:
        return self.torch.empty(shape, device="cuda").normal_(_MEAN)

    def _samples(self, call: Call) -> Iterator[float]:
        seconds, host, _ = self._queued(call, 1, 0.001)
        launches = max(1, min(int(self._SAMPLE_SECONDS / seconds), self._MOST_LAUNCHES))
        if seconds > self.budget:
            yield seconds
        while True:
            for patience in (1.5, 6):
                # Bounded, since no sleep hides a contender that waits for the GPU.
                sleep = min(patience * host * launches, self.budget)
                seconds, host, hidden = self._queued(call, launches, sleep)
                if hidden:
                    break
            yield seconds

    def _queued(self, call: Call, launches: int, sleep: float) -> tuple[float, float, bool]:
        """A launch's seconds on the GPU and on the host, and whether the sleep hid the host's."""
        cuda = self.torch.cuda
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        cuda._sleep(int((sleep + 0.0002) * self._CYCLES_A_SECOND))
        start.record()
        began = time.perf_counter()
        for _ in range(launches):
            call()
        host = time.perf_counter() - began
        end.record()
        hidden = not start.query()
        end.synchronize()
        return start.elapsed_time(end) / 1000 / launches, host / launches, hidden

    def _typical(self, seconds: list[float]) -> float:
        return statistics.median(seconds)


def harness_for(device: str, rounds: int, tensors: bool) -> Harness:
    return Cpu(rounds, tensors) if device == "cpu" else Gpu(rounds)
