"""Puts poolkit's native kernels under PyTorch's own pooling operators, for the whole process."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from poolkit._problem.lock import GENERATING

from . import _aten, _internals, _libtorch
from ._kernels import Kernel

_registrations: list[_libtorch.Registration] = []


def enable() -> None:
    """Run PyTorch's pooling on poolkit's kernels from now on, in every thread and every model.

    What poolkit does not take goes to PyTorch's own kernel. The logger "poolkit" says at the INFO
    level which layers were planned or declined, and why. Call it while no other thread is pooling.

    >>> import torch, poolkit
    >>> poolkit.torch.enable()
    >>> torch.nn.functional.max_pool2d(torch.tensor([[[1.0, 4.0], [3.0, 2.0]]]), 2)
    tensor([[[4.]]])
    >>> poolkit.torch.disable()
    """
    with GENERATING:
        if _registrations:
            return
        kernels = _kernels()
        _libtorch.silence_overriding()
        try:
            for key, addresses in kernels.items():
                _registrations.append(registration := _libtorch.Registration("aten", key))
                for name, address in addresses.items():
                    registration.add(name, address)
        except BaseException:
            disable()
            raise


def disable() -> None:
    """Give PyTorch its own kernels back, as they were before `enable`.

    >>> import poolkit
    >>> poolkit.torch.disable()
    """
    with GENERATING:
        while _registrations:
            _registrations.pop().close()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """`enable` for a `with` block, after which it is on only if it was before.

    Backward passes that run after the block are PyTorch's.

    >>> import torch, poolkit
    >>> with poolkit.torch.enabled():
    ...     torch.nn.functional.avg_pool1d(torch.tensor([[1.0, 4.0, 3.0, 2.0]]), 2)
    tensor([[2.5000, 2.5000]])
    """
    before = bool(_registrations)
    enable()
    try:
        yield
    finally:
        if not before:
            disable()


@functools.cache
def _kernels() -> dict[str, dict[str, int]]:
    """For each dispatch key, the native kernel of each operator."""
    if not _libtorch.functions():
        raise NotImplementedError(_internals.why(_internals.NO_NATIVE_KERNELS))
    backends = ["CPU", "CUDA"] if _libtorch.has_cuda() else ["CPU"]
    addresses = {}
    for operator in *_aten.BACKEND_OPERATORS, *_aten.UNPOOLING:
        op = getattr(torch.ops.aten, operator.name).default
        originals = {backend: torch.library.get_kernel(op, backend) for backend in backends}
        kernel = _kernel(operator, functools.partial(_call_original, originals))
        addresses[operator.name] = kernel.at_backend()
    kernels = dict.fromkeys(backends, addresses)
    # Autograd's key composes these. A call gets below it only where autograd is off altogether,
    # as in inference mode. A kernel at a backend's key would take their derivatives away.
    if _libtorch.sees_watchers():
        kernels["BackendSelect"] = {}
        for operator in _aten.WITHOUT_INDICES:
            onward = functools.partial(_redispatch, getattr(torch.ops.aten, operator.name).default)
            address = _kernel(operator, onward).above_backend("BackendSelect", onward)
            kernels["BackendSelect"][operator.name] = address
    return kernels


def _kernel(operator: _aten.Operator, otherwise: Callable[..., Any]) -> Kernel:
    parameters, results = _internals.schema_of(getattr(torch.ops.aten, operator.name).default)
    setting = torch.are_deterministic_algorithms_enabled if operator in _aten.UNPOOLING else None
    return Kernel(operator.name, parameters, results, operator.bind_or_decline, otherwise, setting)


def _call_original(originals: dict[str, Any], *values: Any) -> Any:
    on_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in values)
    backend = "CUDA" if on_gpu else "CPU"
    return originals[backend].call_boxed(_internals.key_set(backend), *values)


def _redispatch(op: Any, x: Tensor, *values: Any) -> Any:
    """Go on from BackendSelect, as the dispatcher would have without a kernel there."""
    return op.redispatch(_internals.keys_below_backend_select(x), x, *values)
