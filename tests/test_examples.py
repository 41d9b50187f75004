"""The scripts in examples/, shrunk. The two ResNets are left out, since they download models."""

import importlib.util
from pathlib import Path

import pytest

import poolkit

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


def test_zarr_pyramid(tmp_path):
    zarr = pytest.importorskip("zarr")
    with dask.config.set(scheduler="synchronous"):
        load("zarr_pyramid", SHAPE=(9, 18, 21), CHUNKS=(4, 8, 8), LEVELS=3).build(tmp_path)
    group = zarr.open_group(tmp_path)
    for name, pool in ("image", poolkit.median_pool), ("labels", poolkit.mode_pool):
        levels = [group[f"{name}/{level}"][...] for level in range(3)]
        assert [level.shape for level in levels] == [(9, 18, 21), (5, 9, 11), (3, 5, 6)]
        halved = pool(levels[1], (2, 2, 2), ceil_mode=True).round()
        assert levels[2].dtype == levels[0].dtype and (levels[2] == halved).all()
