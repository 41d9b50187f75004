"""Every private name of PyTorch's that this package uses, and what happens if one is missing.

A release may drop any of them. That costs speed or one feature, and a warning says which.
"""

import contextlib
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_SLOWER = "poolkit's calls are slower"
_NEVER_PLAIN = f"{_SLOWER}, and max_unpool_vjp refuses tensors"
_NO_TRANSFORMS = "torch.func cannot differentiate poolkit's layers"
_NO_OPERATORS = (
    "poolkit's operators cannot run, which tracing, higher derivatives and unpooling need"
)

_missing: dict[str, str] = {}
"""The message for each cost that a missing name has."""


def _find(name: str, stand_in: Any, cost: str = _SLOWER) -> Any:
    """PyTorch's object of that dotted name, or else `stand_in`, with a warning."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing[cost] = f"PyTorch {torch.__version__} has no {name}, so {cost}"
        warnings.warn(_missing[cost], RuntimeWarning, stacklevel=1)
        return stand_in


# Memory and streams. Inductor's allocators skip the dispatcher.


def _empty_on(device: str) -> Callable[..., Tensor]:
    def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return empty


def _current_stream(gpu: int) -> int:
    return torch.cuda.current_stream(gpu).cuda_stream


empty_cpu = _find("torch._C._dynamo.guards._empty_strided_cpu", _empty_on("cpu"))
empty_cuda = _find("torch._C._dynamo.guards._empty_strided_cuda", _empty_on("cuda"))

current_gpu: Callable[[], int] = torch.cuda.current_device
current_stream: Callable[[int], int] = _current_stream
if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
    current_gpu = _find("torch._C._cuda_getDevice", current_gpu)
    current_stream = _find("torch._C._cuda_getCurrentRawStream", current_stream)


# What is watching a call. Where no public call can tell, the stand-in says that something is.


def _has_address(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _lies_at_null(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and tensor.data_ptr() == 0


def _any_requires_grad(*values: Any) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


def _in_dual_level(*_: Any) -> bool:
    return forward_ad._current_level >= 0


def _any_has_tangent(*values: Any) -> bool:
    tensors = [value for value in values if isinstance(value, Tensor)]
    return any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)  # type: ignore[no-untyped-call]


has_storage = _find("torch._C._has_storage", _has_address)
is_zero_tensor = _find("torch.Tensor._is_zerotensor", _lies_at_null)
any_requires_grad = _find("torch._C._any_requires_grad", _any_requires_grad)
is_jit_tracing = _find("torch._C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
dispatch_mode_count = _find("torch._C._len_torch_dispatch_stack", lambda: 1, _NEVER_PLAIN)

_in_transform = _find("torch._C._are_functorch_transforms_active", None, _NEVER_PLAIN)
may_be_in_transform: Callable[[], bool] = _in_transform or (lambda: True)

may_have_tangent: Callable[..., bool] = _in_dual_level
if _find("torch.autograd.forward_ad._current_level", None) is None:
    may_have_tangent = _any_has_tangent


# Operators and their derivatives.


def _refuse_operators() -> Any:
    raise NotImplementedError(_missing[_NO_OPERATORS])


# Unlike the public call, this does not import Dynamo until the function is called.
disable_dynamo = _find("torch._compile._disable_dynamo", torch.compiler.disable)
below_autograd = _find("torch._C._AutoDispatchBelowAutograd", _refuse_operators, _NO_OPERATORS)

set_forward_mode = _find(
    "torch.autograd.forward_ad._set_fwd_grad_enabled", contextlib.nullcontext, _NO_TRANSFORMS
)
_allow_single_level = _find(
    "torch._functorch.utils.enable_single_level_autograd_function",
    contextlib.nullcontext,
    _NO_TRANSFORMS,
)
_graph_key = _find(
    "torch.autograd.Function._compiled_autograd_key",
    None,
    "compiled autograd may not follow poolkit's layers",
)

if TYPE_CHECKING:
    _Base = torch.autograd.Function
else:
    _Base = _find(
        "torch.autograd.function._SingleLevelFunction", torch.autograd.Function, _NO_TRANSFORMS
    )


class SingleLevelFunction(_Base):
    """A `Function` whose `apply` records one level of autograd, and leaves `torch.func` out."""

    if _graph_key is not None:
        _compiled_autograd_key = staticmethod(_graph_key)


def apply_at_this_level(function: type[SingleLevelFunction], *values: Any) -> Any:
    """Apply the function from an operator's autograd kernel, which a transform may have called."""
    if _NO_TRANSFORMS in _missing and _in_transform is not None and _in_transform():
        raise NotImplementedError(_missing[_NO_TRANSFORMS])
    with _allow_single_level():
        return function.apply(*values)  # type: ignore[no-untyped-call]
