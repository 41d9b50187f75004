"""The operators that stand for all the others in a graph that `torch.compile` has made.

Such a graph has been differentiated already, so these have no derivatives, which are in
Python. And PyTorch takes longer to read an operator's seventeen arguments than to launch a kernel,
so here all but the tensors and the sizes are one string.
"""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._kernels import Bound
from ._operators import LIBRARY, OPERATORS, SAVED, Operator, define

# An AOTInductor package stores these calls. The version comes first among the sizes, which also
# keeps that list from being empty: AOTInductor would pass None for it.
_VERSION = 1


def call(operator: Operator, values: Sequence[Any]) -> Any:
    """What the operator gives for those arguments."""
    tensors: list[Tensor | None] = []
    sizes: list[Any] = [_VERSION]
    constants: list[Any] = [operator.name]
    for (kind, _), value in zip(operator.parameters, values, strict=False):
        if kind.startswith("Tensor"):
            tensors.append(value)
        elif kind == "SymInt[]":
            sizes += value
            constants.append(len(value))
        else:
            constants.append(str(value).removeprefix("torch.") if _is_dtype(kind, value) else value)
    # Inductor's cache outlives an upgrade, and must miss if an operator's outputs have changed.
    specs = operator.job_of(*values).outputs
    constants.append(zlib.crc32(str([(shape, dtype.name) for _, shape, dtype in specs]).encode()))
    # Inductor can write a string between double quotes into C++, and escapes nothing in it.
    text = json.dumps(constants, separators=(",", ":")).replace('"', "'")
    if len(tensors) == 1 and len(specs) == 1:
        outputs = [_UNARY(tensors[0], text, sizes)]
    else:
        outputs = _GENERAL(tensors[0], text, sizes, *tensors[1:])
    return outputs if operator.gives_list else outputs[0]


def _is_dtype(kind: str, value: Any) -> bool:
    return kind.startswith("ScalarType") and value is not None


def _unpacked(x: Tensor, text: str, sizes: list[Any], *others: Any) -> tuple[Operator, list[Any]]:
    version, *sizes = sizes
    if version != _VERSION:
        raise ValueError(f"this graph has version {version}, but this poolkit reads {_VERSION}")
    name, *constants = json.loads(text.replace("'", '"'))
    (operator,) = [each for each in OPERATORS.values() if each.name == name]
    tensors = [x, *others]
    values: list[Any] = []
    for kind, _ in operator.parameters:
        if kind.startswith("Tensor"):
            values.append(tensors.pop(0) if tensors else None)  # the dispatcher drops last Nones
            continue
        constant = constants.pop(0)
        if kind == "SymInt[]":
            values.append(sizes[:constant])
            sizes = sizes[constant:]
        else:
            values.append(getattr(torch, constant) if _is_dtype(kind, constant) else constant)
    return operator, values


def _bind(*packed: Any) -> Bound:
    operator, values = _unpacked(*packed)
    return operator.bind(*values)


def _allocate(*packed: Any) -> list[Tensor]:
    operator, values = _unpacked(*packed)
    return operator.allocate(*values)


def _define(schema: str) -> Any:
    op, _ = define(schema, _bind, _allocate)
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")  # type: ignore[no-untyped-call]
    return op


_GENERAL = _define(f"_compiled(Tensor x, str constants, SymInt[] sizes, {SAVED}) -> Tensor[]")
_UNARY = _define("_compiled_unary(Tensor x, str constants, SymInt[] sizes) -> Tensor")
"""Unused parameters and a list of results cost PyTorch some microseconds too."""
