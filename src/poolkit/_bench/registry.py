"""The contenders by name, and which of them take part."""

import functools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from poolkit._arrays.base import Array

from . import contenders, filters
from .everyday import arrays, own
from .rows import Row

Enter = Callable[[Row, Array], contenders.Entry]


class Contender(NamedTuple):
    """packages: what it imports. suites: where it takes part unasked, if installed.

    everyday: takes the place of `enter` in that suite, where it then takes part unasked.
    compiles: it fills a cache on disk, which is worth doing ahead of the timing.
    """

    enter: Enter | None
    packages: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    suites: tuple[str, ...] = ()
    everyday: Enter | None = None
    compiles: bool = False


def _everyday_torch(row: Row, x: Array) -> contenders.Entry:
    from .everyday import tensors  # which imports PyTorch

    return tensors.entry(row, x)


_CPU, _GPU = ("cpu",), ("cuda",)
_LAYERS, _IMAGES = ("workloads", "random", "kernelbench", "layer"), ("images",)
_FILTERS = (*_IMAGES, "medians")

CONTENDERS = {
    "poolkit": Contender(contenders.ours, everyday=own.direct),
    "poolkit.cudnn": Contender(functools.partial(contenders.descriptors, "poolkit")),
    "torch": Contender(
        contenders.eager,
        ("torch",),
        suites=(*_LAYERS, *_IMAGES, "enabled", "overheads", "masks"),
        everyday=_everyday_torch,
    ),
    "torch.compile": Contender(contenders.compiled, ("torch",), compiles=True),
    "cudnn": Contender(functools.partial(contenders.descriptors, "cudnn"), (), _GPU, _LAYERS),
    "onnxruntime": Contender(contenders.onnx_runtime, ("onnxruntime", "onnx"), _CPU, _LAYERS),
    "openvino": Contender(contenders.openvino, ("openvino",), _CPU, _LAYERS),
    "opencv": Contender(filters.opencv, ("cv2",), _CPU, _LAYERS + _FILTERS, arrays.opencv),
    "scipy": Contender(
        filters.scipy, ("scipy",), _CPU, _FILTERS, functools.partial(arrays.ndimage, "cpu")
    ),
    "skimage": Contender(filters.scikit_image, ("skimage",), _CPU, _IMAGES),
    "numpy": Contender(None, (), _CPU, (), functools.partial(arrays.windows, "cpu")),
    "cupy": Contender(
        filters.cupy,
        ("cupy",),
        _GPU,
        _FILTERS,
        functools.partial(arrays.ndimage, "cuda"),
        compiles=True,
    ),
    "cupy.windows": Contender(
        None, ("cupy",), _GPU, (), functools.partial(arrays.windows, "cuda"), compiles=True
    ),
    "bottleneck": Contender(
        filters.bottleneck, ("bottleneck",), _CPU, ("masks", "medians"), arrays.bottleneck
    ),
    # Last, so that an independent peer is the one that checks poolkit's result.
    "copy-first": Contender(None, everyday=own.copy_first, compiles=True),
}


def entry_of(name: str, row: Row, x: Array) -> contenders.Entry:
    enter = CONTENDERS[name].everyday if row.only else CONTENDERS[name].enter
    if enter is None:
        raise contenders.Unsupported("takes no part in this suite")
    return enter(row, x)


def is_ours(name: str) -> bool:
    return name.startswith("poolkit")


PEERS = tuple(name for name in CONTENDERS if not is_ours(name))


def peers(asked: Sequence[str], suite: str, device: str, tensors: bool) -> list[str]:
    """`asked` holds names, "none", or "installed" for those that suit the suite."""
    chosen = []
    for name in PEERS:
        _, packages, devices, suites, everyday, _ = CONTENDERS[name]
        suites += ("everyday",) * bool(everyday)
        missing = [package for package in packages if not find_spec(package)]
        if device not in devices:
            obstacle = f"it does not run on --device {device}"
        elif missing:
            obstacle = f"{missing[0]} is not installed"
        else:
            obstacle = "--numpy keeps PyTorch out" if "torch" in packages and not tensors else ""
        if obstacle and name in asked:
            raise ValueError(f"--peers names {name}, but {obstacle}")
        if name in asked or ("installed" in asked and suite in suites and not obstacle):
            chosen.append(name)
    return chosen
