"""Finds poolkit for the C library, which carries this text and runs it first."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder

_PACKAGES = ("poolkit", "numpy", "llvmlite", "platformdirs", "cuda")


class _LastResort:
    """Finds poolkit and what it needs for a host's Python that lacks them, and nothing else."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, self._paths) if name in _PACKAGES else None


def connect(natives: int, settings: bytes, is_ours: int) -> Callable[[int], None]:
    """The planner. `settings` are lines: a fingerprint, the builder's Python, and its paths."""
    fingerprint, version, *paths = os.fsdecode(settings).split("\n")
    if is_ours:
        sys.path[:] = paths
    elif version == sys.implementation.cache_tag and not importlib.util.find_spec("poolkit"):
        sys.meta_path.append(_LastResort(paths))
    planner = importlib.import_module("poolkit._library.planner")
    planner.connect(natives, fingerprint)
    plan: Callable[[int], None] = planner.plan
    return plan
