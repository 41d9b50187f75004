"""The functions of LibTorch that native kernels call, and how such a kernel is registered.

All but those in `_internals.cpp_functions` are of its stable C interface, version 2.10.
"""

import ctypes
import functools
import sys
import warnings
from pathlib import Path

import torch

from poolkit._native.function import address_of

from . import _internals

ABI_VERSION = (2 << 56) | (10 << 48)

_STABLE = """
aoti_torch_delete_tensor_object aoti_torch_empty_strided aoti_torch_get_data_ptr
aoti_torch_get_device_index aoti_torch_get_device_type aoti_torch_get_dim aoti_torch_get_dtype
aoti_torch_get_sizes aoti_torch_get_storage_offset aoti_torch_get_storage_size
aoti_torch_get_strides aoti_torch_grad_mode_is_enabled aoti_torch_is_defined
torch_call_dispatcher torch_delete_list torch_delete_string torch_get_const_data_ptr
torch_list_get_item torch_list_push_back torch_list_size torch_new_list_reserve_size
torch_string_c_str torch_string_length
"""


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    file = {"win32": f"{name}.dll", "darwin": f"lib{name}.dylib"}.get(sys.platform, f"lib{name}.so")
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / file))


def has_cuda() -> bool:
    return torch.version.cuda is not None


@functools.cache
def functions() -> dict[str, int] | None:
    """Each function's address, or None if this PyTorch lacks one that no kernel can do without."""
    core, system = (
        _library("torch_cpu"),
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None),
    )
    found = {name: address_of(core[name]) for name in _STABLE.split()}
    # Before 2.13 the box of an optional argument was the kernel's to free.
    found["delete_box"] = address_of(getattr(core, "torch_delete_stable_ivalue", system.free))
    found["madvise"] = address_of(system.madvise) if sys.platform == "linux" else 0
    stream = "aoti_torch_get_current_cuda_stream"
    found[stream] = address_of(_library("torch_cuda")[stream]) if has_cuda() else 0
    found |= _internals.cpp_functions(_library)
    return found if found["raise_through"] else None


def sees_watchers() -> bool:
    """Whether a native kernel can tell that nothing in the dispatcher wants to see its call."""
    found = functions()
    needed = "dispatch_mode_count", "requires_grad", "tangent"
    return bool(found and all(found[name] for name in needed) and _internals.keys_offset())


def code_of(name: str) -> int:
    """The stable number of "dtype_float32", "device_type_cuda" and the like."""
    return int(_library("torch_cpu")[f"aoti_torch_{name}"]())


class Registration:
    """Native kernels for operators of one namespace at one dispatch key, until it is closed."""

    def __init__(self, namespace: str, key: str) -> None:
        self._handle = ctypes.c_void_p()
        arguments = namespace.encode(), key.encode(), b"poolkit", 0, ctypes.byref(self._handle)
        _call("aoti_torch_library_init_impl", *arguments)

    def add(self, operator: str, kernel: int) -> None:
        address, version = ctypes.c_void_p(kernel), ctypes.c_uint64(ABI_VERSION)
        _call("torch_library_impl", self._handle, operator.encode(), address, version)

    def close(self) -> None:
        """Give the operators back the kernels that they had."""
        _call("aoti_torch_delete_library_object", self._handle)


def _call(name: str, *arguments: object) -> None:
    # With the GIL, since PyTorch's Python side reads the dispatcher's tables under it.
    if ctypes.PYFUNCTYPE(ctypes.c_int)((name, _library("torch_cpu")))(*arguments):
        raise RuntimeError(f"LibTorch's {name} failed")


@functools.cache
def silence_overriding() -> None:
    """Use up the warning that PyTorch prints once a process, when a kernel replaces another."""
    library = torch.library.Library("poolkit", "FRAGMENT")  # type: ignore[no-untyped-call]
    name = library.define("_replaced() -> ()")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            library.impl(name, lambda: None, "CPU", allow_override=True)  # type: ignore[no-untyped-call]


def any_tensor() -> int:
    """The handle of a tensor that is never freed."""
    handle, codes = ctypes.c_void_p(), (code_of("dtype_uint8"), code_of("device_type_cpu"))
    _call(
        "aoti_torch_empty_strided", ctypes.c_int64(), None, None, *codes, -1, ctypes.byref(handle)
    )
    return handle.value or 0
