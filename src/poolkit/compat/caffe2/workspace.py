"""The process's blobs and created nets. A run that fails leaves every blob as it was."""

import copy
from typing import Any

from poolkit._arrays.base import Array
from poolkit._problem import arguments

from .._shared import Input
from ._definitions import NetDef, OperatorDef, blob_name, blob_names, refuse_device_option
from ._operators import Program
from .core import Net

__all__ = [
    "Blobs",
    "CreateNet",
    "FeedBlob",
    "FetchBlob",
    "FetchBlobs",
    "HasBlob",
    "ResetWorkspace",
    "RunNet",
    "RunNetOnce",
    "RunOperatorOnce",
]

_blobs: dict[str, Array] = {}
_nets: dict[str, Program] = {}


def _copy(array: Any, name: str) -> Array:
    source = Input.of(array, name)
    return source.filled(source.array)


def _definition(net: Any) -> NetDef:
    definition = net.Proto() if isinstance(net, Net) else net
    if not isinstance(definition, NetDef):
        raise TypeError(f"net is {net!r}, but must be a Net, such as model.net")
    return definition


def FeedBlob(name: str, arr: Array, device_option: None = None) -> bool:
    """Store a copy of the array, on its own device.

    >>> FeedBlob("x", [1.0, 2.0])
    True
    """
    refuse_device_option(device_option)
    _blobs[blob_name(name, "name")] = _copy(arr, "arr")
    return True


def FetchBlob(name: str) -> Array:
    """A copy of the blob, of the kind and on the device of what was fed.

    >>> FeedBlob("x", [1.0, 2.0]), FetchBlob("x")
    (True, array([1., 2.]))
    """
    if not HasBlob(name):
        raise RuntimeError(f"blob {str(name)!r} is not in the workspace, which has {Blobs()}")
    return _copy(_blobs[name], name)


def FetchBlobs(names: Any) -> list[Array]:
    """A copy of each blob, as `FetchBlob` gives it.

    >>> FeedBlob("x", [1.0]), FetchBlobs(["x"])
    (True, [array([1.])])
    """
    return [FetchBlob(name) for name in blob_names(names, "names")]


def HasBlob(name: str) -> bool:
    """Whether the blob has been fed or made.

    >>> HasBlob("never fed")
    False
    """
    return blob_name(name, "name") in _blobs


def Blobs() -> list[str]:
    """The names of all blobs, sorted.

    >>> ResetWorkspace(), FeedBlob("x", [1.0]), Blobs()
    (True, True, ['x'])
    """
    return sorted(_blobs)


def ResetWorkspace() -> bool:
    """Forget every blob and created net.

    >>> ResetWorkspace(), Blobs()
    (True, [])
    """
    _blobs.clear()
    _nets.clear()
    return True


def RunOperatorOnce(operator: OperatorDef) -> bool:
    """Run an operator from `core.CreateOperator`.

    >>> from poolkit.compat.caffe2.core import CreateOperator
    >>> FeedBlob("x", [-1.0]), RunOperatorOnce(CreateOperator("Relu", "x", "y")), FetchBlob("y")
    (True, True, array([0.]))
    """
    if not isinstance(operator, OperatorDef):
        raise TypeError(f"operator is {operator!r}, but must come from core.CreateOperator")
    Program([operator]).run(_blobs)
    return True


def RunNetOnce(net: Net | NetDef) -> bool:
    """Run a net's operators in order.

    >>> net = Net("example")
    >>> y = net.Relu("x", "y")
    >>> FeedBlob("x", [-1.0]), RunNetOnce(net), FetchBlob(y)
    (True, True, array([0.]))
    """
    Program(_definition(net).op).run(_blobs)
    return True


def CreateNet(net: Net | NetDef, overwrite: bool = False) -> bool:
    """Check the net as it is now, and keep it for `RunNet`. Its inputs must have been fed.

    >>> CreateNet(Net("example"))
    True
    """
    definition = copy.deepcopy(_definition(net))
    if not arguments.flag(overwrite, "overwrite") and definition.name in _nets:
        raise RuntimeError(f"net {definition.name} exists already; pass overwrite=True")
    program = Program(definition.op)
    program.check_inputs(_blobs)
    _nets[definition.name] = program
    return True


def RunNet(name: str | Net | NetDef, num_iter: int = 1) -> bool:
    """Run a created net, given as itself or by its name, `num_iter` times.

    >>> net = Net("example")
    >>> CreateNet(net), RunNet(net.Name(), num_iter=2)
    (True, True)
    """
    name = name if isinstance(name, str) else _definition(name).name
    if name not in _nets:
        raise RuntimeError(f"net {name} has not been created; the workspace has {sorted(_nets)}")
    latest = dict(_blobs)
    for _ in range(arguments.integer(num_iter, "num_iter", 0)):
        _nets[name].run(latest)
    _blobs.update(latest)
    return True
