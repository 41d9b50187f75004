"""The everyday suite: its draw, its peers' answers and its report."""

import json
from collections import Counter
from dataclasses import replace

import numpy
import pytest

from poolkit.__main__ import main
from poolkit._bench import devices, registry, report, table
from poolkit._bench.check import Corner
from poolkit._bench.everyday import draw
from poolkit._bench.runner import PASSES, Runner
from poolkit._problem.dtypes import DTYPES
from poolkit._problem.kinds import KINDS

ROWS = draw.rows("cpu", 0, 600)


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(devices.Cpu, "_SAMPLE_SECONDS", 0)
    monkeypatch.setattr(devices.Cpu, "_WARM_UP", 0)


def shrunk(row):
    shape = [min(size, 4) for size in row.shape]
    for dim in row.problem.dims:
        shape[dim] = min(row.shape[dim], 2 * (row.pool.window or 8) + 5)
    return replace(row, shape=tuple(shape))


def test_the_seed_fixes_the_rows():
    assert draw.rows("cpu", 0, 20) == ROWS[:20] != draw.rows("cpu", 1, 20)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_draw_holds_every_kind_of_problem(device):
    rows = draw.rows(device, 0, 1500)
    assert {row.pool.kind for row in rows} == set(KINDS)
    assert {row.dtype for row in rows} == set(DTYPES)
    assert {row.layout for row in rows} == {"first", "last", "image"}
    assert {row.only for row in rows} == set(PASSES)
    views = Counter(row.view.kind for row in rows if row.view)
    assert set(views) == {"channel", "flip", "step", "crop", "transpose"}
    assert 0.15 < views.total() / len(rows) < 0.25
    assert {1, 7} <= {row.pool.output_size for row in rows}
    assert {(row.pool.return_indices, row.unpools) for row in rows} == {
        (False, False),
        (True, False),
        (True, True),
    }


def test_a_view_has_its_rows_shape_and_is_no_plain_array():
    harness = devices.Cpu(1, tensors=False)
    rows = [shrunk(row) for row in ROWS if row.view]
    assert len(rows) > 100
    for row in rows:
        x = harness.input(row)
        assert x.shape == row.shape
        assert x.strides != harness.input(replace(row, view=None)).strides


def test_the_peers_agree_with_the_reference():
    pytest.importorskip("torch")
    names = list(registry.peers(["installed"], "everyday", "cpu", True))
    names.remove("copy-first")
    runner = Runner(devices.Cpu(1, tensors=True), names, PASSES)
    timed = Counter()
    for row in map(shrunk, ROWS[:300]):
        (result,) = runner.run(row)
        assert result["seconds"], row
        timed.update(result["seconds"].keys())
        x = runner.harness.input(row)
        for name, fault in result["faults"].items():
            assert fault.startswith("differs"), (row, name, fault)
            assert not registry.entry_of(name, row, x).judges, (row, name, fault)
    least = {"torch": 250, "numpy": 200, "scipy": 70, "opencv": 50}
    assert all(timed[name] >= count for name, count in least.items()), timed


def test_poolkit_is_checked_on_views_indices_unpooling_and_gradients(monkeypatch, tmp_path, capsys):
    wanted = [
        lambda row: row.view and row.view.kind == "flip",
        lambda row: row.view and row.only == "training",
        lambda row: row.pool.return_indices and not row.unpools,
        lambda row: row.unpools,
    ]
    rows = [shrunk(next(filter(want, ROWS))) for want in wanted]
    monkeypatch.setattr(draw, "rows", lambda *_: rows)
    path = tmp_path / "run.json"
    assert main(["bench", "everyday", "--rounds", "1", "--json", str(path)]) == 0
    results = report.load(path)["results"]
    assert ["poolkit" in result["seconds"] for result in results] == [True] * 4
    assert ["copy-first" in result["seconds"] for result in results[:2]] == [True] * 2
    assert " of 4 rows are over 1.25 times" in capsys.readouterr().out.splitlines()[-1]


def test_wrong_indices_are_a_fault():
    row = shrunk(next(row for row in ROWS if row.pool.return_indices and not row.unpools))
    x = devices.Cpu(1, tensors=False).input(row)
    y, indices = row.pool(x)
    corner = Corner(row.problem, x)
    assert corner.fault((y, indices), gradient=False) is None
    assert "other indices" in corner.fault((y, numpy.add(indices, 1)), gradient=False)


def test_the_report_ends_with_the_rows_that_a_peer_wins_worst_first():
    def result(name, **seconds):
        fixed = {"layout": "image", "dtype": "uint8", "pass": "forward", "overlap": 1, "bytes": 8}
        return fixed | {
            "name": name,
            "floor": 1,
            "seconds": seconds,
            "unsupported": {},
            "faults": {},
        }

    run = report.new("everyday", "cpu", {}, ["poolkit", "numpy", "opencv"])
    run["results"] = [
        result("close", poolkit=5, numpy=4),
        result("bad", poolkit=4, numpy=9, opencv=2),
        result("alone", poolkit=4),
        result("worse", poolkit=6, numpy=2),
    ]
    *_, worse, bad, count = table.text(run).splitlines()
    assert worse.split() == [
        "worse",
        "image",
        "uint8",
        "forward",
        "numpy",
        "6.00",
        "s",
        "2.00",
        "s",
        "3.00",
    ]
    assert bad.split() == [
        "bad",
        "image",
        "uint8",
        "forward",
        "opencv",
        "4.00",
        "s",
        "2.00",
        "s",
        "2.00",
    ]
    assert count == "2 of 4 rows are over 1.25 times their best peer's time; 1 had no peer."


@pytest.mark.gpu
def test_the_suite_runs_on_a_gpu(tmp_path):
    pytest.importorskip("cupy")
    path = tmp_path / "run.json"
    options = ["--device", "cuda", "--count", "12", "--rounds", "1", "--json", str(path)]
    assert main(["bench", "everyday", *options]) == 0
    results = json.loads(path.read_text())["results"]
    assert [len(result["seconds"]) > 1 for result in results] == [True] * 12
