"""The scripts in examples/, shrunk. resnet.py is left out, since it downloads a model."""

import importlib.util
from pathlib import Path

import pytest

dask = pytest.importorskip("dask")

EXAMPLES = Path(__file__).parents[1] / "examples"


def load(name, **constants):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert constants.keys() <= vars(module).keys()
    vars(module).update(constants)
    return module


def test_dask_zarr(tmp_path, capsys):
    with dask.config.set(scheduler="synchronous"):
        load("dask_zarr", SHAPE=(16, 8, 8), CHUNKS=(8, 8, 8)).compare(tmp_path)
    assert "| max 3/2, padded, with halos |" in capsys.readouterr().out


def test_jax_speed(capsys):
    load("jax_speed", LAYERS={"Small": ("max", (4, 4, 1), 2, 2, 0)}).main()
    assert "| Small, max 2/2 |" in capsys.readouterr().out
