"""The benchmark and the command line. Nothing here depends on how long anything takes."""

import functools
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

import poolkit
from poolkit import _reference
from poolkit.__main__ import main
from poolkit._bench import chains, contenders, devices, registry, suites, table
from poolkit._bench.check import Corner
from poolkit._bench.report import load
from poolkit._bench.rows import LAYOUTS, Row, layer_rows, parse_layer
from poolkit._bench.runner import PASSES, Runner

STORED = Path(__file__).parent / "data" / "bench_v1.json"
STEM = "op=max channels=4 size=21x19 window=3 stride=2 padding=1 batch=2"
LAYERS = [
    STEM,
    "name=ceil op=max channels=3 size=12x14 window=3 stride=2 ceil_mode=true",
    "name=mean op=avg channels=3 size=41 window=3 stride=1 padding=1",
    "name=global op=adaptive_avg channels=3 size=5x6x7 output_size=1",
]


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "_SAMPLE_SECONDS", 0)


@pytest.fixture
def bench(tmp_path):
    """Runs the command, and gives its exit status and its JSON."""

    def run(*arguments, layers=()):
        path = tmp_path / "report.json"
        own = [word for layer in layers for word in ("--layer", layer)]
        status = main(["bench", *arguments, *own, "--rounds", "1", "--json", str(path)])
        return status, json.loads(path.read_text())

    return run


def rows_of(*layers, dtypes=("float32",)):
    return list(layer_rows(map(parse_layer, layers), LAYOUTS, dtypes))


def timed(report, name):
    return sum(name in result["seconds"] for result in report["results"])


def results_of(row, *names):
    return list(Runner(devices.Cpu(1, tensors=False), names, PASSES).run(row))


def test_the_workloads_make_58_rows_on_a_gpu_and_29_on_a_cpu():
    on_gpu = list(layer_rows(suites.workloads("cuda"), LAYOUTS, ["float32", "bfloat16"]))
    on_cpu = list(layer_rows(suites.workloads("cpu"), LAYOUTS, ["float32"]))
    assert (len(on_gpu), len(on_cpu)) == (58, 29)
    assert (on_gpu[0].shape, on_cpu[0].shape) == ((256, 64, 112, 112), (8, 64, 112, 112))
    assert on_cpu[0].bytes == 4 * 8 * 64 * (112 * 112 + 56 * 56)


def test_kernelbench_has_its_published_sizes():
    rows = list(layer_rows(suites.kernelbench(), ["first"], ["float32"]))
    assert [round(row.bytes / 1e9, 2) for row in rows] == [6.44, 4.29, 4.78, 4.30, 17.32, 9.66]
    assert [row.problem.out_shape[-1] for row in rows] == [65523, 511, 62, 65537, 186, 128]


def test_drawn_layers_are_valid_varied_and_fixed_by_the_seed():
    layers = suites.drawn("cpu", 0, 500)
    assert layers[:5] == suites.drawn("cpu", 0, 5) != suites.drawn("cpu", 1, 5)
    assert all(row.bytes for row in layer_rows(layers, ["first"], ["float32"]))
    seen = {key: {layer[key] for layer in layers} for key in ("window", "stride", "dilation")}
    assert seen == {"window": set(range(2, 10)), "stride": {1, 2, 3}, "dilation": {1, 2}}
    assert {layer["channels"] for layer in layers} == {1, 2, 3, 4, 24, 100}
    assert {len(layer["size"]) for layer in layers} == {1, 2, 3}
    assert {7, 13, 20} <= {layer["size"][-1] for layer in layers}


def test_inputs_lie_in_the_rows_layout():
    harness = devices.Cpu(1, tensors=False)
    first, last = rows_of(STEM)
    assert harness.input(first).strides == (4 * 4 * 21 * 19, 4 * 21 * 19, 4 * 19, 4)
    assert harness.input(last).strides == (4 * 4 * 21 * 19, 4, 4 * 4 * 19, 4 * 4)
    assert harness.gradient(last).strides[1] == 4


def test_every_installed_peer_and_both_fronts_agree_on_layers(bench):
    status, report = bench("--descriptors", layers=LAYERS)
    assert [result["faults"] for result in report["results"]] == [{}] * 16
    assert status == 0
    counts = {"poolkit": 16, "poolkit.cudnn": 16, "torch": 16, "onnxruntime": 8}
    counts["openvino"] = 8 if find_spec("openvino") else 0
    assert {name: timed(report, name) for name in counts} == counts


def test_the_image_libraries_agree_on_the_image_rows(bench, monkeypatch):
    def shrunk(row):
        shape = tuple(min(size, 120 if len(row.shape) < 3 else 16) for size in row.shape)
        return Row(row.name, row.pool, shape, row.dtype, row.layout, row.content)

    rows = [shrunk(row) for row in suites.images("cpu")]
    monkeypatch.setattr(suites, "images", lambda device: rows)
    status, report = bench("images", "--numpy", "--passes", "forward")
    assert [result["faults"] for result in report["results"]] == [{}] * 11
    assert status == 0
    counts = {"poolkit": 11, "opencv": 7, "scipy": 7, "skimage": 8}
    assert {name: timed(report, name) for name in counts} == counts


def test_pytorch_agrees_on_the_rows_with_borders_masks_and_variances(bench, monkeypatch):
    pytest.importorskip("torch")

    def shrunk(row):
        shape, mask = ([min(size, 12) for size in each or ()] for each in (row.shape, row.mask))
        return Row(row.name, row.pool, (*shape,), row.dtype, row.layout, row.content, mask=(*mask,))

    names = "avg_3_mirror", "std_7", "token_mean", "moving_std_5"
    rows = [shrunk(row) for row in suites.masks("cpu") if row.name in names]
    monkeypatch.setattr(suites, "masks", lambda device: rows)
    status, report = bench("masks")
    assert [result["faults"] for result in report["results"]] == [{}] * 8
    assert (status, timed(report, "poolkit"), timed(report, "torch")) == (0, 8, 6)


def test_the_image_libraries_agree_on_the_median_rows(bench, monkeypatch):
    names = "median_3_rgb", "median_7_grey", "moving_median_11", "mode_of_labels"
    rows = [
        Row(
            row.name, row.pool, tuple(min(n, 24) for n in row.shape), row.dtype, content=row.content
        )
        for row in suites.medians("cpu")
        if row.name in names and row.dtype != "uint16"
    ]
    monkeypatch.setattr(suites, "medians", lambda device: rows)
    status, report = bench("medians", "--numpy")
    assert [result["faults"] for result in report["results"]] == [{}] * 6
    assert status == 0
    counts = {"poolkit": 6, "opencv": 3, "scipy": 2}
    assert {name: timed(report, name) for name in counts} == counts


def test_filter_batch_layout_and_dtypes_choose_the_rows(bench):
    chosen = ["--filter", "GLOBAL", "--batch", "1", "--layouts", "last", "--peers", "none"]
    status, report = bench(*chosen, "--dtypes", "bfloat16,uint8", "--numpy")
    assert (status, report["contenders"]) == (0, ["poolkit"])
    assert [(r["shape"], r["layout"], r["dtype"], r["pass"]) for r in report["results"]] == [
        ([1, 2048, 7, 7], "last", "bfloat16", "forward"),
        ([1, 2048, 7, 7], "last", "bfloat16", "training"),
        ([1, 2048, 7, 7], "last", "uint8", "forward"),
    ]


def test_the_floor_copies_input_plus_output_and_training_does_so_twice(monkeypatch):
    row, asked, copier = rows_of(STEM)[0], [], devices.Cpu._copier
    monkeypatch.setattr(
        devices.Cpu, "_copier", lambda harness, *n: asked.append(n) or copier(harness, *n)
    )
    monkeypatch.setattr(devices.Cpu, "_typical", lambda harness, seconds: devices.Cpu._REPEATS)
    assert [result["floor"] for result in results_of(row, "poolkit")] == [1, 1]
    size = 4 * 2 * 4 * (21 * 19 + 11 * 10) // 2
    assert asked == [(size, 1), (size, 2)]


@pytest.mark.parametrize("tensors", [False, True])
def test_two_copies_have_four_buffers(monkeypatch, tensors):
    if tensors:
        pytest.importorskip("torch")
    buffers = [numpy.zeros(100, "float32") for _ in range(4)]
    monkeypatch.setattr(devices, "_page_aligned", lambda floats, left=[*buffers]: left.pop())
    devices.Cpu(1, tensors).time_beside_copy({}, 800, copies=2)
    assert (buffers[0] == buffers[1]).all() and (buffers[2] == buffers[3]).all()
    assert (buffers[0] != buffers[2]).any()


@pytest.mark.parametrize(("budget", "warm_ups"), [(1e9, 20), (-1, 1)])
def test_a_contender_warms_up_20_times_unless_it_is_slow(monkeypatch, budget, warm_ups):
    calls = []
    monkeypatch.setattr(devices.Cpu, "_WARM_UP_SECONDS", budget)
    monkeypatch.setattr(devices.Cpu, "time", lambda harness, calls: dict.fromkeys(calls, 1.0))
    devices.Cpu(1, tensors=False).time_beside_copy({"a": lambda: calls.append(0)}, 800)
    assert len(calls) == warm_ups


def test_contenders_take_turns():
    order = []
    devices.Cpu(3, tensors=False).time({name: lambda n=name: order.append(n) for name in "ab"})
    assert "".join(order) == "ababab"


def test_the_gpu_clock_counts_launches_and_not_the_sleep_before_them(monkeypatch):
    stream = SimpleNamespace(milliseconds=0.0)

    def enqueue(milliseconds):
        stream.milliseconds += milliseconds

    class Event:
        def __init__(self, enable_timing):
            self.query = self.synchronize = lambda: False

        def record(self):
            self.at = stream.milliseconds

        def elapsed_time(self, end):
            return end.at - self.at

    cuda = SimpleNamespace(Event=Event, is_available=lambda: True, _sleep=lambda n: enqueue(5))
    monkeypatch.setattr(devices, "need", lambda *_: SimpleNamespace(cuda=cuda, manual_seed=int))
    seconds = devices.Gpu(3).time({"quick": lambda: enqueue(0.25), "slow": lambda: enqueue(500)})
    assert seconds == pytest.approx({"quick": 0.00025, "slow": 0.5})


@pytest.mark.parametrize("seed", range(3))
def test_the_corner_accepts_the_reference_and_refuses_one_wrong_element(seed):
    harness = devices.Cpu(1, tensors=False)
    for layer in suites.drawn("cpu", seed, 10):
        span = layer["dilation"] * layer["window"]
        size = [span + n % 11 for n in layer["size"][:2]]
        layer.update(batch=1, channels=2, size=size, ceil_mode=bool(seed))
        (row,) = layer_rows([layer], ["last"], ["float32"])
        x, dy = harness.input(row), harness.gradient(row)
        corner = Corner(row.problem, x, dy)
        y, dx = _reference.forward(row.problem, x), _reference.backward(row.problem, x, dy)
        for result, gradient in [(y, False), (dx, True)]:
            assert corner.fault(result, gradient) is None
            for wrong in (result.flat[-1] + 0.01, numpy.nan):
                result[(-1,) * result.ndim] = wrong
                assert "differs from the reference" in corner.fault(result, gradient)


def spoiled(at):
    """A contender whose y and dx are wrong in one element."""

    def spoil(array):
        array[(at,) * array.ndim] += 1
        return array

    def enter(row, x):
        forward, training, _ = contenders.ours(row, x)
        return contenders.Entry(lambda: spoil(forward()), lambda dy: spoil(training(dy)))

    return registry.Contender(enter)


def test_a_wrong_result_of_ours_is_not_timed_and_fails_the_run(bench, monkeypatch, capsys):
    monkeypatch.setitem(registry.CONTENDERS, "poolkit", spoiled(-1))
    status, report = bench("--numpy", "--peers", "none", layers=[STEM])
    assert (status, timed(report, "poolkit")) == (1, 0)
    assert "forward and 3 more: differs from the reference by 1" in capsys.readouterr().out


def test_a_peer_finds_our_mistake_outside_the_corner(bench, monkeypatch):
    monkeypatch.setitem(registry.CONTENDERS, "torch", registry.CONTENDERS["poolkit"])
    monkeypatch.setitem(registry.CONTENDERS, "poolkit", spoiled(0))
    status, report = bench("--numpy", "--peers", "torch", layers=[STEM])
    assert status == 1
    assert [r["faults"] for r in report["results"]] == [{"poolkit": "differs from torch by 1"}] * 4


def test_peers_that_are_wrong_or_fail_are_reported_and_the_run_goes_on(bench, monkeypatch, capsys):
    def broken(row, x):
        raise RuntimeError("out of memory\nand many more lines")

    monkeypatch.setitem(registry.CONTENDERS, "torch", registry.Contender(broken))
    monkeypatch.setitem(registry.CONTENDERS, "scipy", spoiled(-1))
    status, report = bench("--numpy", "--peers", "torch,scipy,opencv", layers=[STEM])
    assert (status, [timed(report, name) for name in report["contenders"]]) == (0, [4, 0, 0, 4])
    printed = capsys.readouterr().out
    assert (
        "!: torch on layer first float32, forward and 3 more: RuntimeError: out of memory\n"
        in printed
    )
    assert "!: scipy on layer first float32, forward and 3 more: differs from the ref" in printed
    assert "-: opencv has no batches" in printed


def test_ctrl_c_keeps_the_rows_so_far_and_says_so_in_the_status(bench, monkeypatch):
    def enter(row, x):
        if row.layout == "last":
            raise KeyboardInterrupt
        return contenders.ours(row, x)

    monkeypatch.setitem(registry.CONTENDERS, "poolkit", registry.Contender(enter))
    status, report = bench("--numpy", "--peers", "none", layers=[STEM])
    assert (status, timed(report, "poolkit")) == (130, 2)


def test_processes_fill_the_cache_ahead_of_the_run(monkeypatch, tmp_path):
    monkeypatch.setenv("POOLKIT_CACHE_DIR", str(tmp_path))
    Runner(devices.Cpu(1, tensors=False), ["poolkit"], ["forward"]).precompile(rows_of(STEM), 2)
    assert len(list(tmp_path.glob("kernels/poolkit_*"))) >= 2


def test_the_overheads_are_all_measured(bench, request):
    request.addfinalizer(lambda: poolkit.set_num_threads(None))
    poolkit.set_num_threads(2)
    status, report = bench("overheads", "--layouts", "last", layers=[STEM])
    values = {overhead["name"]: overhead["values"] for overhead in report["overheads"]}
    assert (status, len(values)) == (0, 16)
    assert set(values["training step, layer last float32 at batch 32, wall clock"]) == {
        "poolkit",
        "torch",
    }
    assert len(values["gain from 2 threads"]) == 3
    assert values["first call from an empty cache, less a warm one"]["median"] > 0


def test_chains_are_timed_beside_each_frameworks_own(bench, monkeypatch):
    monkeypatch.setattr(chains, "_LAYERS", 2)
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    status, report = bench("overheads", "--parts", "chain", "--compile")
    rows = {each["name"].split(", ")[1]: [*each["values"]] for each in report["overheads"]}
    assert status == 0
    assert rows == {
        "NumPy": ["plain", "out=", "vjp"],
        "PyTorch eager forward": ["poolkit", "torch", "poolkit enabled"],
        "PyTorch eager training": ["poolkit", "torch", "poolkit enabled"],
        "PyTorch compiled forward": ["poolkit", "torch"],
        "PyTorch compiled training": ["poolkit", "torch"],
        "JAX under jit forward": ["poolkit", "lax"],
        "JAX under jit training": ["poolkit", "lax"],
    }


def test_a_stored_report_of_version_1_prints_and_draws(tmp_path, capsys):
    assert main(["bench", "--load", str(STORED), "--chart", str(tmp_path / "chart.svg")]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "small first float32 1.00 ms 2.00 ms 4.00 2.00 16.0 4.00 4.00 ms 2.00" in lines
    assert "poolkit / floor 2 4.00 2.00 8.00" in lines
    assert "best peer / poolkit 2 4.00 2.00 8.00" in lines
    assert "highest poolkit / floor: wide last float32 8.00, small first float32 2.00" in lines
    assert "import, after NumPy's poolkit 50.0 ms" in lines
    assert "wide last float32" in (tmp_path / "chart.svg").read_text()


def test_a_new_report_has_the_fields_of_the_stored_one(bench):
    stored, (_, new) = json.loads(STORED.read_text()), bench("--peers", "none", layers=[STEM])
    assert (new["version"], new.keys()) == (stored["version"], stored.keys())
    assert new["results"][0].keys() == stored["results"][0].keys()


def test_columns_are_never_cut():
    assert table.aligned([["a" * 200, "1"], ["b", "22"]]) == f"{'a' * 200}   1\nb{' ' * 201}22"


def test_a_stored_result_that_lacks_a_field_is_named(tmp_path):
    stored, path = json.loads(STORED.read_text()), tmp_path / "run.json"
    del stored["results"][-1]["floor"]
    path.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=r"a result in .* lacks floor"):
        load(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--filter", "nothing"], "--filter is nothing, but the rows are resnet_stem, vgg"),
        (["--peers", "caffe"], "'caffe' is not among installed, none, torch"),
        (["--peers", "cudnn"], "--peers names cudnn, but it does not run on --device cpu"),
        (["--peers", "torch", "--numpy"], "--numpy keeps PyTorch out"),
        (["--dtypes", "complex64"], "'complex64' is not among"),
        (["--batch", "0"], "'0' is not a whole number above 0"),
        (["--json", "no/such/folder.json"], "is not a file in a folder that exists"),
        (["--chart", "chart.doc"], "--chart is chart.doc, but must end in .png"),
        (["overheads", "--chart", "chart.png"], "the overheads suite has no chart"),
        (["--load", "absent.json"], "absent.json"),
        (["--load", __file__], "is not JSON"),
        (["--load", str(STORED.with_name("edge_cases.json"))], "not written by the benchmark"),
        (["--layer", "window=3"], "has no size"),
        (["--layer", "size=8x8 kernel=3"], "'kernel'"),
        (["--layer", "size=8x8 window=three"], "window is 'three', but must be whole numbers"),
        (["--layer", "size=8x8 window=9"], "the window spans 9"),
        (["--layer", "size=8x8 op=adaptive_max"], "has no output_size"),
        (["random", "--layer", STEM], "--layer takes the place of a suite"),
        (["images", "--batch", "2"], "the images suite takes no --batch"),
        (["--layer", "size=9 window=3", "--dtypes", "int8", "--passes", "training"], "gradients"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_report_from_a_later_release_is_refused(tmp_path, capsys):
    later = tmp_path / "later.json"
    later.write_text(json.dumps({**json.loads(STORED.read_text()), "version": 99}))
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--load", str(later)])
    assert "has version 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("package", "arguments", "message"),
    [
        ("matplotlib", ["--chart", "chart.png"], "install it, or poolkit's 'bench' extra"),
        ("torch", ["--device", "cuda"], "install it, or poolkit's 'torch' extra"),
        ("cv2", ["--peers", "opencv"], "cv2 is not installed"),
    ],
)
def test_a_missing_package_is_named(package, arguments, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_the_inference_engines_start_no_telemetry(bench, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    _, report = bench("--numpy", "--passes", "forward", layers=[STEM])
    assert timed(report, "onnxruntime") == 2
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    assert "openvino_telemetry" not in sys.modules


def test_info_shows_threads_and_the_cache(tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "POOLKIT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "poolkit", "info"]
    printed = " ".join(subprocess.check_output(command, env=environment, text=True).split())
    assert "threads 1 cuda" in printed
    assert f"cache {tmp_path / 'kernels'}, 0 kernels" in printed
    assert printed.split("instruction set ")[1].startswith(("avx", "sse2", "neon"))


@pytest.mark.gpu
def test_both_fronts_pytorch_and_cudnn_agree_on_a_gpu(bench):
    status, report = bench(
        "--device", "cuda", "--descriptors", "--dtypes", "float32", layers=LAYERS
    )
    # PyTorch 2.11's own gradient of a padded mean is wrong with channels last.
    assert [set(result["faults"]) - {"torch"} for result in report["results"]] == [set()] * 16
    assert (status, [timed(report, name) for name in report["contenders"]]) == (0, [16] * 4)
