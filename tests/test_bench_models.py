"""The benchmark's suites of whole models, and of layers under `enable`."""

import json

import pytest

from poolkit.__main__ import main

torch = pytest.importorskip("torch")


def test_a_model_is_timed_each_way_and_its_results_load(tmp_path, monkeypatch, capsys):
    from torch_front.watch import kernel_runs

    from poolkit._bench.networks import NETWORKS, Network, Sppf

    monkeypatch.setitem(NETWORKS, "sppf", Network(lambda: Sppf(4), (4, 6, 6), (2, 2)))
    path, before = str(tmp_path / "models.json"), kernel_runs()
    options = "bench models --filter sppf --ways Enable --rounds 1 --quiet --json"
    assert main([*options.split(), path]) == 0
    assert kernel_runs() > before
    results = json.loads((tmp_path / "models.json").read_text())["models"]
    jobs = [(result["pass"], result["batch"]) for result in results]
    assert jobs == [("forward", 2), ("training", 2), ("forward", 1), ("training", 1)]
    assert all(list(result["seconds"]) == ["PyTorch", "enable"] for result in results)
    shown = capsys.readouterr().out
    assert main(["bench", "--load", path]) == 0
    assert capsys.readouterr().out == shown and "speed-up" in shown


@pytest.mark.parametrize(
    ("option", "message"),
    [("--ways fastest", "--ways is 'fastest'"), ("--filter bert", "the rows are resnet18")],
)
def test_a_wrong_option_is_named(option, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "models", *option.split()])
    assert message in capsys.readouterr().err


def test_the_floor_under_enable_counts_the_indices(tmp_path):
    from torch_front.watch import kernel_runs

    options = "bench enabled --filter signal_1d --batch 1 --layouts first --rounds 1 --quiet --json"
    assert main([*options.split(), str(tmp_path / "rows.json")]) == 0
    forward, training = json.loads((tmp_path / "rows.json").read_text())["results"]
    assert training["bytes"] == 2 * forward["bytes"] == 2 * 256 * (4096 * 4 + 2048 * 12)
    assert list(training["seconds"]) == ["poolkit", "torch"]
    after = kernel_runs()
    torch.nn.functional.max_pool2d(torch.ones(1, 2, 2), 2)
    assert kernel_runs() == after
