"""The tool that times the GPU's tiles and fits the cost model's weights."""

import importlib
import json
import math
import shutil
import time
from pathlib import Path

import numpy
import pytest
from support.emulator import emulator

from poolkit._gpu import costs
from poolkit._gpu.kernel import Chip
from poolkit._gpu.runtime import launch
from poolkit._gpu.weights import Weights
from poolkit._native.function import compiled

H200 = Chip(132, 227 << 10, 132 << 17)
SMALL = {
    "layer": {"name": "a", "op": "max", "batch": 2, "channels": 2, "size": [24], "window": 3},
    "layout": "first",
    "dtype": "float32",
    "job": "forward",
}
needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return importlib.import_module("fit_gpu_costs")


def test_a_saved_tile_gives_the_plans_kernel_again(tool):
    device, kinds = tool.host_device(H200), []
    for case in tool.draw_cases(0, 9):
        passes, tiles = tool.choose_tiles(case, device)
        step, *more = tool.plan_of(case, device)[1].steps
        if tiles and not more:
            kernels = [tool.kernel_of(passes, tile) for tile in json.loads(json.dumps(tiles))]
            assert repr(step.kernel) in map(repr, kernels)
            kinds.append(type(step.kernel).__name__)
    assert set(kinds) == {"ChainKernel", "DirectKernel", "SharedKernel"}


def test_the_fit_predicts_held_out_layers_of_a_chip_with_other_weights(tool, tmp_path, capsys):
    pytest.importorskip("scipy")
    other = H200._replace(weights=Weights(instruction_bytes=0.3, narrow_loads=1.5, copy_byte=2))
    cases = []
    for case in tool.draw_cases(0, 20):
        _, tiles = tool.choose_tiles(case, tool.host_device(H200))
        if tiles:
            case |= {"copy_us": 1, "tiles": tiles, "tile_us": [1] * len(tiles)}
            times = [costs.predict(timing.terms, other) for timing in tool.timings_of(case, H200)]
            cases.append(case | {"tile_us": times})
    tool.save(tmp_path / "timings.json", "synthetic", H200, cases)
    tool.main(["fit", str(tmp_path / "timings.json")])
    lines = capsys.readouterr().out.splitlines()
    (narrow_loads,) = [float(line.split()[2]) for line in lines if line.startswith("narrow_loads")]
    old_error, new_error = (float(line.split()[-3].rstrip("%")) for line in lines[-2:])
    assert old_error > 10 and new_error < 2
    assert narrow_loads == pytest.approx(1.5, rel=0.05)


def test_regret_is_the_chosen_kernels_time_over_the_fastest(tool):
    (case,) = tool.draw_cases(0, 1)
    device = tool.host_device(H200)
    _, tiles = tool.choose_tiles(case, device)
    times = [1 + index for index in range(len(tiles))][::-1]
    timings = tool.timings_of(case | {"copy_us": 7, "tiles": tiles, "tile_us": times}, H200)
    chosen = tiles.index(tool.tile_of(tool.plan_of(case, device)[1].steps[0].kernel))
    assert tool.regret(timings, H200) == pytest.approx(times[chosen]) != 1


class HostTimer:
    """Runs each kernel once in host memory, and keeps its result in place of timing it."""

    def __init__(self):
        self.arrays, self.results = [], []

    def array(self, spec):
        self.arrays.append(numpy.random.default_rng(0).random(math.prod(spec.shape), "float32"))
        return self.arrays[-1], self.arrays[-1].ctypes.data

    def microseconds(self, launch):
        self.arrays[-1][:] = numpy.nan
        launch()
        self.results.append(self.arrays[-1].copy())
        return len(self.results)

    def copy_microseconds(self, traffic):
        return traffic


def test_every_timed_tile_computes_the_layer(tool):
    timer = HostTimer()
    _, tiles = tool.choose_tiles(SMALL, emulator())
    timed = tool.time_case(SMALL, tiles, emulator(), timer)
    assert {kind for kind, *_ in tiles} == {"direct", "shared"}
    assert timed["tile_us"] == list(range(1, len(tiles) + 1))
    assert timed["copy_us"] == sum(array.nbytes for array in timer.arrays)
    for result in timer.results:
        numpy.testing.assert_array_equal(result, timer.arrays[0].reshape(-1, 3).max(axis=1))


@needs_ptxas
def test_workers_assemble_the_kernels_that_are_then_loaded(tool, monkeypatch):
    compiler, loaded = tool.Compiler(H200, 90, "ptxas"), []
    assert not list(tool.compile_cases([SMALL], compiler, 1, deadline=time.monotonic()))
    ((case, tiles, binaries),) = tool.compile_cases([SMALL], compiler, 1, time.monotonic() + 600)
    monkeypatch.setattr(tool.driver, "load", lambda gpu, symbol, binary: loaded.append(binary) or 0)
    monkeypatch.setattr(tool.driver, "context", lambda gpu: 0)
    monkeypatch.setattr(launch, "start", lambda: compiled("nothing", lambda f: None, {}))
    device = tool.PrecompiledGpu(0, "any", tool.target_for(90), H200, binaries=binaries)
    tool.time_case(case, tiles, device, HostTimer())
    assert len(set(loaded)) == len(tiles) > 1
    assert all(binary.startswith(b"\x7fELF") for binary in loaded)


@pytest.mark.gpu
@needs_ptxas
def test_timing_on_a_gpu(tool, tmp_path):
    pytest.importorskip("cupy")
    tool.main(["time", str(tmp_path / "timings.json"), "--cases", "1", "--workers", "1"])
    (case,) = json.loads((tmp_path / "timings.json").read_text())["cases"]
    assert len(case["tile_us"]) == len(case["tiles"]) > 1
    assert min(case["copy_us"], *case["tile_us"]) > 0
