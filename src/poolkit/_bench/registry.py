"""The contenders by name, and which of them take part."""

import functools
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

from poolkit._arrays.base import Array

from . import contenders, filters
from .rows import Row


class Contender(NamedTuple):
    """packages: what it imports. suites: where it takes part unasked, if installed."""

    enter: Callable[[Row, Array], contenders.Entry]
    packages: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    suites: tuple[str, ...] = ()


_CPU, _GPU = ("cpu",), ("cuda",)
_LAYERS, _IMAGES = ("workloads", "random", "kernelbench", "layer"), ("images",)
_FILTERS = (*_IMAGES, "medians")

CONTENDERS = {
    "poolkit": Contender(contenders.ours),
    "poolkit.cudnn": Contender(functools.partial(contenders.descriptors, "poolkit")),
    "torch": Contender(
        contenders.eager, ("torch",), suites=(*_LAYERS, *_IMAGES, "enabled", "overheads", "masks")
    ),
    "torch.compile": Contender(contenders.compiled, ("torch",)),
    "cudnn": Contender(functools.partial(contenders.descriptors, "cudnn"), (), _GPU, _LAYERS),
    "onnxruntime": Contender(contenders.onnx_runtime, ("onnxruntime", "onnx"), _CPU, _LAYERS),
    "openvino": Contender(contenders.openvino, ("openvino",), _CPU, _LAYERS),
    "opencv": Contender(filters.opencv, ("cv2",), _CPU, _LAYERS + _FILTERS),
    "scipy": Contender(filters.scipy, ("scipy",), _CPU, _FILTERS),
    "skimage": Contender(filters.scikit_image, ("skimage",), _CPU, _IMAGES),
    "cupy": Contender(filters.cupy, ("cupy",), _GPU, _FILTERS),
    "bottleneck": Contender(filters.bottleneck, ("bottleneck",), _CPU, ("masks", "medians")),
}


def is_ours(name: str) -> bool:
    return name.startswith("poolkit")


PEERS = tuple(name for name in CONTENDERS if not is_ours(name))


def peers(asked: Sequence[str], suite: str, device: str, tensors: bool) -> list[str]:
    """`asked` holds names, "none", or "installed" for those that suit the suite."""
    chosen = []
    for name in PEERS:
        _, packages, devices, suites = CONTENDERS[name]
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
