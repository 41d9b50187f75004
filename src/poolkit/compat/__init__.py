"""The pooling interfaces of Caffe, Caffe2, Chainer and CuPy, under their own names and rules."""

import importlib
from types import ModuleType

__all__ = ["caffe", "caffe2", "chainer", "cupy"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
