"""Native Python functions that run a plan on tensors with no dispatcher, for eager calls.

`run(tensor's implementation, text)` looks for a plan under the tensor's layout and the text, which
spells the layer. It gives y; or on a miss the key to publish, which is empty if there can be none.

`run_on_all(number, alpha, *tensors)` does the same for several tensors, of which any may be None or
need a gradient. The number stands for the job, and beta is `1 - alpha`. It gives a list of the
outputs, followed by the owner that was published with the plan.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from poolkit._ir.pointer import Pointer
from poolkit._ir.values import F64, I64, Value, compare, equal
from poolkit._native import lookup
from poolkit._native.function import Function, Record, Words, address_of, compiled, immortal

from . import _boxed, _internals, _libtorch
from ._boxed import MAX_TENSORS, Details, Kind, Signature

_NUMBER, _NUMBER_OF_ALL = 0, -1  # the operators' keys start with 1 and up
_FASTCALL = 0x80
_PYTHON = (
    "PyBytes_AsString",
    "PyBytes_FromStringAndSize",
    "PyBytes_Size",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyFloat_AsDouble",
    "PyList_New",
    "PyList_SetItem",
    "PyLong_AsVoidPtr",
    "PyObject_GetAttr",
    "PyObject_Type",
    "Py_DecRef",
    "Py_IncRef",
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


def _run_on_all(f: Function, _: Value, arguments: Value, count: Value) -> Value:
    number, alpha, given = Words(arguments)[0], Words(arguments)[1], Words(arguments) + 2
    key, tensors, handles = _boxed.buffers(f)
    implementations, stack, spelling = f.words(MAX_TENSORS), f.words(MAX_TENSORS), f.words(2)
    signature, constant = f.record(Signature), Record(f.imported("signature"), Signature)
    signature.number, signature.kinds, signature.count = _NUMBER_OF_ALL, constant.kinds, 0
    # The second word has two bits for each tensor: it is there, and it needs a gradient.
    spelling[0], spelling[1] = f.invoke("PyLong_AsVoidPtr", number), 1

    def take(position: Value) -> None:
        spelling[1] *= 4
        with f.when(compare("ne", given[position], f.imported("None"))):
            kind, handle = (
                f.invoke("PyObject_Type", given[position]),
                implementations + signature.count,
            )
            f.invoke("Py_DecRef", kind)
            with f.when(
                compare("ne", kind, f.imported("Tensor"))
                & compare("ne", kind, f.imported("Parameter"))
            ):
                f.leave(f.invoke("PyBytes_FromStringAndSize", 0, 0))
            address = f.invoke("PyObject_GetAttr", given[position], f.imported("implementation"))
            with f.when(equal(address, 0)):
                f.leave(address)
            handle[0] = f.invoke("PyLong_AsVoidPtr", address)
            f.invoke("Py_DecRef", address)
            with f.when(equal(f.invoke("is_plain", handle.address, constant.address), 0)):
                f.leave(f.invoke("PyBytes_FromStringAndSize", 0, 0))
            spelling[1] += 2 + f.invoke("needs_gradient", handle.address)
            stack[signature.count] = handle.address
            signature.count += 1

    def give(position: Value) -> None:
        f.invoke("PyList_SetItem", outputs, position, f.invoke("to_python", handles[position]))
        f.invoke("aoti_torch_delete_tensor_object", handles[position])

    f.loop(0, count - 2, take)
    length = f.invoke(
        "read", stack.address, signature.address, key.address, tensors.address, spelling.address, 16
    )
    share = f.call(F64, Pointer.at(f.imported("PyFloat_AsDouble")).base, alpha)
    slot = f.invoke("pin", key.address, length)
    with f.when(compare("ne", slot, 0)):
        entry, blend = lookup.entry_in(slot), [each.bitcast(I64) for each in (share, 1 - share)]
        owner = Record(entry.details, Details).owner
        f.invoke("Py_IncRef", owner)
        thread = f.invoke("PyEval_SaveThread")
        made = f.invoke("launch", entry.address, tensors.address, handles.address, *blend)
        lookup.unpin(f, slot)
        f.invoke("PyEval_RestoreThread", thread)
        with f.when(compare("ne", made, 0)):
            outputs = f.invoke("PyList_New", made + 1)
            with f.when(compare("ne", outputs, 0)):
                f.loop(0, made, give)
                f.invoke("PyList_SetItem", outputs, made, owner)
            f.leave(outputs)
        f.invoke("Py_DecRef", owner)
    return f.invoke("PyBytes_FromStringAndSize", key.address, 8 * length)


def _build(emit: Callable[..., Value]) -> Callable[..., Any] | None:
    libtorch = _libtorch.functions()
    if not (libtorch and libtorch["to_python"] and _libtorch.sees_watchers()):
        return None
    signature = Signature(
        kinds=(ctypes.c_int64 * MAX_TENSORS)(*[Kind.TENSOR] * MAX_TENSORS),
        number=_NUMBER,
        count=1,
        other_keys=_internals.unusual_keys(),
        keys_offset=_internals.keys_offset(),
    )
    imports = _boxed.parts(libtorch) | {"signature": ctypes.addressof(immortal(signature))}
    imports |= {name: address_of(ctypes.pythonapi[name]) for name in _PYTHON}
    objects = {"None": None, "Tensor": torch.Tensor, "Parameter": torch.nn.Parameter}
    named = objects | {"implementation": _internals.IMPLEMENTATION}
    imports |= {name: id(immortal([each])[0]) for name, each in named.items()}
    code = compiled(f"torch{emit.__name__}", emit, imports)
    method = immortal(_Method(emit.__name__.encode(), code, _FASTCALL))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    function: Callable[..., Any] = new(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(method), None, None
    )
    return function


run, run_on_all = _build(_run), _build(_run_on_all)
"""Each is None where this PyTorch lacks what it needs."""
