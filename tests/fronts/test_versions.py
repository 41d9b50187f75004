"""A framework that is too old is refused with the version that is needed."""

import importlib
import re
import sys
import tomllib
from pathlib import Path

import pytest

import poolkit
from poolkit import _arrays
from poolkit._problem.versions import require


@pytest.mark.parametrize(
    ("found", "least"),
    [
        ("2.13.0+cpu", "2.11"),
        ("2.15.0a0+git", "2.15"),
        ("0.10.2.dev2026", "0.10"),
        ("0.10", "0.10.0"),
        ("1.0", "0.10"),
        ("2025.1.0", "2025.1"),
    ],
)
def test_a_version_that_is_new_enough_passes(found, least):
    assert require("package", found, least) is None


@pytest.mark.parametrize(
    ("found", "least"),
    [("2.9.1+cu128", "2.11"), ("0.7.2", "0.10"), ("0.9.dev2026", "0.9.1"), ("2.10.0rc12", "2.11")],
)
def test_an_older_version_is_refused_with_both_numbers(found, least):
    message = f"poolkit needs package {least} or later, but {found} is installed."
    with pytest.raises(ImportError, match=re.escape(message)):
        require("package", found, least)


@pytest.mark.parametrize(
    ("package", "arrays", "old"),
    [("jax", "jax.numpy", "0.7.2"), ("dask", "dask.array", "2024.8.2")],
)
def test_every_call_names_the_version_of_the_extra(package, arrays, old, monkeypatch):
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text())
    least = project["project"]["optional-dependencies"][package][0].split(">=")[1]
    x = importlib.import_module(arrays).ones(4)
    monkeypatch.setattr(sys.modules[package], "__version__", old)
    monkeypatch.delitem(sys.modules, f"poolkit._{package}", raising=False)
    monkeypatch.setattr(_arrays, "_by_type", {})
    for _ in range(2):
        with pytest.raises(ImportError, match=f"needs {package} {least} or later, but {old} is"):
            poolkit.max_pool(x, 2)
