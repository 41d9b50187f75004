"""A native Python function that pools a tensor with no dispatcher, for eager inference.

`run(tensor's implementation, text)` looks for a plan under the tensor's layout and the text, which
spells the layer. It gives y; or on a miss the key to publish, which is empty if there can be none.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from poolkit._ir.values import Value, compare, equal
from poolkit._native.function import Function, Words, address_of, compiled, immortal

from . import _boxed, _internals, _libtorch
from ._boxed import Kind, Signature

_NUMBER = 0  # the operators' keys start with 1 and up
_FASTCALL = 0x80
_PYTHON = (
    "PyBytes_AsString",
    "PyBytes_FromStringAndSize",
    "PyBytes_Size",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
)


class _Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _run(f: Function, _: Value, arguments: Value, count: Value) -> Value:
    signature, text = f.imported("signature"), Words(arguments)[1]
    key, tensors, handles = _boxed.buffers(f)
    # A handle points to a tensor, which is a pointer to its implementation.
    tensor, stack = f.words(1), f.words(1)
    tensor[0], stack[0] = f.invoke("PyLong_AsVoidPtr", Words(arguments)[0]), tensor.address
    with f.when(equal(f.invoke("is_unwatched", tensor.address, signature), 0)):
        f.leave(f.invoke("PyBytes_FromStringAndSize", 0, 0))
    spelling = f.invoke("PyBytes_AsString", text), f.invoke("PyBytes_Size", text)
    length = f.invoke("read", stack.address, signature, key.address, tensors.address, *spelling)
    thread = f.invoke("PyEval_SaveThread")
    made = f.invoke("serve", key.address, length, tensors.address, handles.address)
    f.invoke("PyEval_RestoreThread", thread)
    with f.when(compare("ne", made, 0)):
        y = f.invoke("to_python", handles[0])
        f.invoke("aoti_torch_delete_tensor_object", handles[0])
        f.leave(y)
    return f.invoke("PyBytes_FromStringAndSize", key.address, 8 * length)


def _build() -> Callable[[int, bytes], Any] | None:
    libtorch = _libtorch.functions()
    if not (libtorch and libtorch["to_python"] and _libtorch.sees_watchers()):
        return None
    signature = Signature(
        kinds=(ctypes.c_int64 * 1)(Kind.TENSOR),
        number=_NUMBER,
        count=1,
        other_keys=_internals.unusual_keys(),
        keys_offset=_internals.keys_offset(),
    )
    imports = _boxed.parts(libtorch) | {"signature": ctypes.addressof(immortal(signature))}
    imports |= {name: address_of(ctypes.pythonapi[name]) for name in _PYTHON}
    method = immortal(_Method(b"run", compiled("torch_direct", _run, imports), _FASTCALL))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    function: Callable[[int, bytes], Any] = new(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(method), None, None
    )
    return function


run = _build()
"""None where this PyTorch lacks what it needs."""
