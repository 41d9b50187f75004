"""Proves the C library and the preload on a GPU, against NVIDIA's header and library.

    python tools/library/on_gpu.py [--seconds 110]

It needs a C compiler, the CUDA toolkit, and the wheels of cuDNN 9, PyTorch and pytest. A step that
fails is reported and the rest go on. It prints each timed row, and then a summary.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy

HERE = Path(__file__).absolute().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(ROOT / "src"))

from poolkit._bench import rows, suites  # noqa: E402

LEAST_SPEED_UP, MOST_SLOWDOWN, MOST_HOST_RATIO = 4, 1.05, 1.2
TIMING_SECONDS = 25  # kept for the timings, however long the other steps take
TOLERANCES = {"float32": 1e-4, "float16": 2e-2}

# So small that the host, and not the GPU, sets their pace.
SMALL = {"batch": 2, "channels": 8, "size": [16, 16], "stride": 2}
SMALL_LAYERS = [
    {"name": "small_max3", "op": "max", "window": 3, "padding": 1, **SMALL},
    {"name": "small_max2", "op": "max", "window": 2, "padding": 0, **SMALL},
    {"name": "small_avg2", "op": "avg", "window": 2, "padding": 0, **SMALL},
]


class Timing(NamedTuple):
    """One pass of one layer. Times are microseconds a call."""

    name: str
    layout: str
    dtype: str
    direction: str
    cudnn: float
    poolkit: float
    cudnn_host: float
    poolkit_host: float
    difference: float

    @property
    def label(self):
        return " ".join(self[:4])


def timing_arguments(layer):
    (row,) = rows.layer_rows([layer], ["first"], ["float32"])
    shapes = row.shape, row.problem.out_shape
    dims = [n for shape in shapes for n in (*shape[:2], *[1] * (len(shape) == 3), *shape[2:])]
    mode = 0 if layer["op"] == "max" else 1 if layer.get("count_include_pad", True) else 2
    geometry = layer.get("window", 0), layer.get("stride", 1), layer.get("padding", 0)
    return [200 if layer in SMALL_LAYERS else 20, mode, *geometry, *dims]


class Proof:
    def __init__(self, work, seconds):
        self.work, self.deadline, self.summary = work, time.monotonic() + seconds, []
        self.wheels = [*map(Path, importlib.util.find_spec("nvidia").submodule_search_locations)]
        toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
        self.includes = [*self.in_wheels("cudnn/include"), toolkit / "include"]
        self.includes += self.in_wheels("*/include")
        self.libraries = [*self.in_wheels("*/lib"), toolkit / "lib64"]
        search = [os.environ.get("LD_LIBRARY_PATH"), *self.libraries, work / "lib"]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "LD_LIBRARY_PATH": ":".join(map(str, filter(None, search))),
        }
        self.preloaded = self.environment | {"LD_PRELOAD": "libpoolkit_preload.so"}

    def in_wheels(self, pattern):
        return [path for folder in self.wheels for path in sorted(folder.glob(pattern))]

    def seconds_left(self):
        return max(self.deadline - time.monotonic(), 1)

    def note(self, name, is_good, text):
        self.summary.append((name, "ok" if is_good else "FAILED", text))

    def step(self, name, function, *arguments):
        try:
            self.note(name, True, function(*arguments))
        except Exception as error:
            print(f"== {name} failed: {error!r}".replace("\\n", "\n")[-2500:], flush=True)
            self.note(name, False, "see above")

    def run(self, *command, environment=None):
        done = subprocess.run(
            [*map(str, command)],
            env=environment or self.environment,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=max(self.seconds_left() - TIMING_SECONDS, 1),
        )
        if done.returncode or "poolkit:" in done.stderr:
            raise RuntimeError(f"{done.stdout[-1500:]}{done.stderr[-900:]}\nexit {done.returncode}")
        return done.stdout

    def compile(self, name, source, *flags):
        runtime = next(path for each in self.libraries for path in each.glob("libcudart.so.*"))
        includes = [f"-I{path}" for path in self.includes]
        command = "cc", "-O2", "-w", *includes, HERE / source, *flags, runtime, "-ldl", "-lm"
        self.run(*command, "-o", self.work / name)

    def build(self):
        self.run(sys.executable, "-m", "poolkit", "build-library", self.work)
        cudnn, ours = self.in_wheels("cudnn/lib/libcudnn.so.9")[0], "lib/libpoolkit_cudnn.so"
        self.compile("timing", "timing.c", cudnn)
        self.compile("network", "network.c", cudnn)
        self.compile("layers_on_cudnn", "network.c", "-DNO_CONVOLUTION", cudnn)
        self.compile("layers_on_poolkit", "network.c", "-DNO_CONVOLUTION", self.work / ours)
        return "two libraries, and four programs on NVIDIA's header"

    def test(self):
        options = (
            "-q",
            "-k",
            "test_gpu or nvidia",
            "--tb=short",
            "--no-header",
            "-p",
            "no:cacheprovider",
        )
        last = self.run(sys.executable, "-m", "pytest", *options, "tests/library").splitlines()[-1]
        if "skipped" in last:
            raise RuntimeError(last)
        return last

    def compare(self, theirs, ours, environment):
        expected, their_python = self.run(self.work / theirs).splitlines()
        found, our_python = self.run(self.work / ours, environment=environment).splitlines()
        if (their_python, our_python) != ("0", "1"):
            raise RuntimeError("poolkit did not run in the second program alone")
        expected, found = (numpy.array(text.split(), float) for text in (expected, found))
        numpy.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
        maxima = slice(found.size // 2)
        numpy.testing.assert_array_equal(found[maxima], expected[maxima])
        return f"{found.size} values agree, direct and from a CUDA graph; the maximum's exactly"

    def start_timing(self, layer):
        """The layer's process, once it has planned or failed. It ends by the deadline."""
        with (self.work / f"{layer['name']}.log").open("w") as log:
            process = subprocess.Popen(
                [self.work / "timing", *map(str, timing_arguments(layer))],
                env=self.preloaded,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        watchdog = threading.Timer(self.seconds_left(), process.kill)
        watchdog.daemon = True
        watchdog.start()
        process.stdout.readline()
        return process

    def finish_timing(self, name, started):
        try:
            process = started.result()
        except OSError as error:
            self.note(name, False, str(error))
            return
        for line in process.communicate("\n")[0].splitlines():
            words = line.split()
            yield Timing(name, *words[:3], *map(float, words[3:]))
        errors = (self.work / f"{name}.log").read_text().strip()
        if process.returncode or "poolkit:" in errors:
            self.note(name, False, f"exit {process.returncode}: {errors[-300:]}")

    def judge(self, timings):
        small = [each for each in timings if each.name.startswith("small")]
        large = [each for each in timings if each not in small]
        for direction in "forward", "backward":
            gains = {t.label: t.cudnn / t.poolkit for t in large if t.direction == direction}
            if gains:
                mean, worst = statistics.geometric_mean(gains.values()), min(gains, key=gains.get)
                text = f"{mean:.2f} x, the geometric mean of {len(gains)} rows"
                self.note(f"{direction} speed-up", mean >= LEAST_SPEED_UP, text)
                text = f"{gains[worst]:.2f} x, {worst}"
                self.note(f"{direction} worst row", gains[worst] * MOST_SLOWDOWN >= 1, text)
            if chosen := [each for each in small if each.direction == direction]:
                ratios = [each.poolkit_host / each.cudnn_host for each in chosen]
                ours = statistics.median(each.poolkit_host for each in chosen)
                theirs = statistics.median(each.cudnn_host for each in chosen)
                text = f"median {ours:.1f} µs, cuDNN {theirs:.1f} µs; at worst {max(ratios):.2f} x"
                self.note(f"{direction} host time", max(ratios) <= MOST_HOST_RATIO, text)
        wrong = [each.label for each in timings if each.difference > TOLERANCES[each.dtype]]
        text = f"{len(wrong)} of {len(timings)} differ from cuDNN's {', '.join(wrong[:3])}"
        self.note("timed results", timings and not wrong, text)

    def prove(self):
        self.step("build", self.build)
        # cuDNN has no adaptive pooling, except where that is global.
        layers = [
            each for each in suites.workloads("cuda") if max(each.get("output_size", [1])) == 1
        ]
        layers = SMALL_LAYERS + layers
        with ThreadPoolExecutor(len(layers) + 3) as threads:
            started = {each["name"]: threads.submit(self.start_timing, each) for each in layers}
            threads.submit(self.step, "gpu tests", self.test)
            preload = "network", "network", self.preloaded
            threads.submit(self.step, "preload", self.compare, *preload)
            relinked = "layers_on_cudnn", "layers_on_poolkit", self.environment
            threads.submit(self.step, "relinked", self.compare, *relinked)
        print("row: µs on the GPU for cuDNN and poolkit, µs on the host for both, difference")
        timings = [t for name, each in started.items() for t in self.finish_timing(name, each)]
        for each in timings:
            print(each.label, *(f"{n:.1f}" for n in each[4:8]), f"{each.difference:.0e}")
        self.judge(timings)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=110, help="when to stop what still runs")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as work:
        proof = Proof(Path(work), seconds)
        proof.prove()
    print("\n| Step | Verdict | Result |\n|---|---|---|")
    for cells in proof.summary:
        print(f"| {' | '.join(cells)} |")
    return any(verdict != "ok" for _, verdict, _ in proof.summary)


if __name__ == "__main__":
    sys.exit(main())
