import subprocess
import sys

import pytest

from poolkit import _reference
from poolkit.__main__ import main

ALL_RIGHT = 7  # three jobs forward, two of them backward, and both passes through poolkit.cudnn


def demo_without(packages, folder):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({packages})); "
        "runpy.run_module('poolkit', run_name='__main__')"
    )
    return subprocess.check_output([sys.executable, "-c", script, "demo"], cwd=folder, text=True)


def test_it_pools_a_photograph_and_saves_a_picture_without_pytorch(tmp_path):
    printed = demo_without(["torch", "cuda"], tmp_path)
    assert "photograph of the astronaut" in printed
    assert printed.count("matches the reference") == printed.count("times a copy's") == ALL_RIGHT
    assert "poolkit.cudnn, forward and backward" in printed
    assert printed.count("pass 1: ") == 3
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_it_makes_its_own_image_with_only_the_required_dependencies(tmp_path):
    printed = demo_without(["torch", "cuda", "skimage", "matplotlib", "ml_dtypes"], tmp_path)
    assert "a generated image" in printed
    assert printed.count("matches the reference") == ALL_RIGHT
    assert "No picture was saved" in printed
    assert not list(tmp_path.iterdir())


def test_a_wrong_gradient_fails_it(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(_reference, "backward", lambda problem, x, dy: x)
    assert main(["demo"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 3


@pytest.mark.gpu
def test_it_runs_on_a_gpu(tmp_path, capsys):
    assert main(["demo", "--device", "cuda", "--picture", str(tmp_path / "demo.png")]) == 0
    printed = capsys.readouterr().out
    assert printed.count("matches the reference") == ALL_RIGHT
    assert "on cpu" not in printed
