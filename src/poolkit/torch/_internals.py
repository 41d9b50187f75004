"""Every private name of PyTorch's that this package uses, and what happens if one is missing.

A release may drop any of them. That costs speed or one feature, and a warning says which.
"""

import contextlib
import ctypes
import functools
import operator
import pkgutil
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from poolkit._native.function import address_of

_SLOWER = "poolkit's calls are slower"
_NEVER_PLAIN = f"{_SLOWER}, and max_unpool_vjp refuses tensors"
_NO_TRANSFORMS = "torch.func cannot differentiate poolkit's layers"
_NO_OPERATORS = "poolkit's operators cannot run, which tracing and higher derivatives need"

_missing: dict[str, str] = {}
"""The message for each cost that a missing name has."""


def _find(name: str, stand_in: Any, cost: str = _SLOWER) -> Any:
    """PyTorch's object of that dotted name, or else `stand_in`, with a warning."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _lacks(name, cost)
        return stand_in


def why(cost: str) -> str:
    """The message of the warning that a missing name gave."""
    return _missing[cost]


def _lacks(name: str, cost: str) -> None:
    _missing[cost] = f"PyTorch {torch.__version__} has no {name}, so {cost}"
    warnings.warn(_missing[cost], RuntimeWarning, stacklevel=1)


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
is_profiling = _find(
    "torch.autograd._profiler_enabled", bool, "the profiler may not show poolkit's layers"
)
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
hidden_from_dynamo = _find("torch._compile._disable_dynamo", torch.compiler.disable)
below_autograd = _find("torch._C._AutoDispatchBelowAutograd", _refuse_operators, _NO_OPERATORS)
without_torch_function = _find(
    "torch._C.DisableTorchFunction",
    contextlib.nullcontext,
    "function modes and tensor subclasses see poolkit's planning",
)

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


# Modules and compilers.


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs any hook of its own."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
CHILDREN = "_modules"

structure_of = operator.attrgetter("training", CHILDREN, *_HOOKS)
"""A module's mode, and the dictionaries of its children and of its hooks."""


def check_norm_rank(norm: Any, x: Tensor) -> None:
    """Raise what a batch norm module raises for an input of the wrong rank."""
    norm._check_input_dim(x)


def inductor(mode: str | None, options: dict[str, Any] | None) -> Callable[..., Any]:
    """What `torch.compile` makes of its default backend, for that mode and those options."""
    return torch._TorchCompileInductorWrapper(mode, options, None)  # type: ignore[no-untyped-call]


# What native kernels need beyond LibTorch's stable interface.

NO_NATIVE_KERNELS = "poolkit's operators run in Python, and poolkit.torch.enable cannot work"

_TENSOR_WORDS = 32  # the dispatch keys are within so many words of a `TensorImpl`'s start

RAISING_OPERATOR, RAISING_KEY = "_assert_async", "PrivateUse3"
"""An operator of one tensor, and a dispatch key at which nobody has a kernel for it."""

# Each C++ function's library, its symbols under GCC or Clang and under MSVC, and its loss's cost.
_CPP_FUNCTIONS = {
    "raise_through": (
        "torch_cpu",
        "_ZN2at4_ops13_assert_async10redispatchEN3c1014DispatchKeySetERKNS_6TensorE",
        "?redispatch@_assert_async@_ops@at@@SAXVDispatchKeySet@c10@@AEBVTensor@3@@Z",
        NO_NATIVE_KERNELS,
    ),
    "dispatch_mode_count": (
        "c10",
        "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv",
        "?stack_len@TorchDispatchModeTLS@impl@c10@@SA_JXZ",
        _SLOWER,
    ),
    "requires_grad": (
        "c10",
        "_ZNK3c1010TensorImpl13requires_gradEv",
        "?requires_grad@TensorImpl@c10@@QEBA_NXZ",
        _SLOWER,
    ),
    "to_python": (
        "torch_python",
        "_Z16THPVariable_WrapRKN2at10TensorBaseE",
        "?THPVariable_Wrap@@YAPEAU_object@@AEBVTensorBase@at@@@Z",
        _SLOWER,
    ),
    "tangent": (
        "c10",
        "_ZNK3c1010TensorImpl8_fw_gradEmRKN2at10TensorBaseE",
        "?_fw_grad@TensorImpl@c10@@QEBAAEBVTensor@at@@_KAEBVTensorBase@4@@Z",
        _SLOWER,
    ),
}


def cpp_functions(library: Callable[[str], ctypes.CDLL]) -> dict[str, int]:
    """The address of each, or 0 with a warning."""
    found = {}
    for name, (home, itanium, microsoft, cost) in _CPP_FUNCTIONS.items():
        symbol = microsoft if sys.platform == "win32" else itanium
        found[name] = address_of(getattr(library(home), symbol, 0))
        if not found[name]:
            _lacks(symbol, cost)
    return found


keys_of_tensor = _find("torch._C._dispatch_keys", None)
keys_below = _find("torch._C._dispatch_keyset_full_after", None)
_implementation = _find("torch.Tensor._cdata", None)
IMPLEMENTATION = "_cdata"
implementation_of = operator.attrgetter(IMPLEMENTATION)
_functional_tensor = _find("torch._subclasses.functional_tensor.FunctionalTensor", ())


def keys_of(*names: str) -> int:
    """Some dispatch keys as the word that C++ has for them."""
    words = [key_set(name).raw_repr() for name in names]
    return int(functools.reduce(operator.or_, words))


def key_set(name: str) -> Any:
    return torch.DispatchKeySet(getattr(torch.DispatchKey, name))


def unusual_keys() -> int:
    """The dispatch keys that an ordinary tensor on a CPU or a CUDA GPU lacks."""
    usual = [
        f"{kind}{device}" for kind in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")
    ]
    return ~keys_of("ADInplaceOrView", *usual)


@functools.cache
def keys_offset() -> int:
    """Where a `TensorImpl` holds its dispatch keys, found by looking at two, or 0 if unknown."""
    if None in (keys_of_tensor, keys_below, _implementation):
        return 0
    with ThreadPoolExecutor(1) as thread:  # in which none of the caller's modes is active
        tensors = [*thread.map(lambda device: torch.empty(0, device=device), ("cpu", "meta"))]
    wanted = [keys_of_tensor(tensor).raw_repr() for tensor in tensors]
    for offset in range(8, 8 * _TENSOR_WORDS, 8):
        if wanted == [ctypes.c_uint64.from_address(t._cdata + offset).value for t in tensors]:
            return offset
    _lacks("dispatch keys where poolkit looks for them", _SLOWER)
    return 0


def keys_below_backend_select(tensor: Tensor) -> Any:
    return keys_of_tensor(tensor) & keys_below(torch.DispatchKey.BackendSelect)


def schema_of(op: Any) -> tuple[list[tuple[str, str]], int]:
    """The type and name of each parameter of one of PyTorch's operators, and its results' count."""
    spellings = {"List[int]": "int[]", "Optional[int]": "int?"}
    types = [(str(each.type), each.name) for each in op._schema.arguments]
    return [(spellings.get(kind, kind), name) for kind, name in types], len(op._schema.returns)


def is_being_compiled(tensor: Tensor) -> bool:
    """Whether the call is going into a graph for a compiler, whose derivatives have been taken."""
    if not isinstance(tensor, _functional_tensor):
        return False
    inductor = getattr(sys.modules.get("torch._inductor.virtualized"), "V", None)
    ahead_of_time = getattr(inductor, "aot_compilation", False) is True
    return ahead_of_time or not torch.compiler.is_exporting()
