"""The benchmark's suite of fused chains."""

import json

import pytest

from poolkit.__main__ import main

pytest.importorskip("torch")


def bench(tmp_path, options):
    path = tmp_path / "results.json"
    fixed = f"bench fusion --batch 1 --layouts last --rounds 1 --quiet {options} --json"
    return main([*fixed.split(), str(path)]), json.loads(path.read_text())["results"]


def test_chains_are_timed_beside_their_fused_floor(tmp_path, capsys):
    status, results = bench(tmp_path, "--filter norm_relu_max3s2,sppf")
    stem, pyramid = 4 * 64 * (2 * 112**2 + 56**2), 4 * 5 * 256 * 20**2
    assert [result["bytes"] for result in results] == [stem, 2 * stem, pyramid, 2 * pyramid]
    assert all([*each["seconds"]] == ["poolkit", "poolkit.apart", "torch"] for each in results)
    assert status == 0 and "poolkit.apart / floor" in capsys.readouterr().out


def test_a_wrong_result_fails_the_run(tmp_path, monkeypatch):
    from poolkit._bench import fusion

    monkeypatch.setitem(fusion.CONTENDERS, "poolkit", lambda model: lambda x: 2 * model(x))
    status, (result,) = bench(tmp_path, "--filter sppf --passes forward --peers none")
    assert status == 1 and result["faults"] == {"poolkit": "differs from PyTorch's layers"}
