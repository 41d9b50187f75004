"""Sizes under `torch.jit.trace`, which gives each size of a tensor as a tensor of one integer.

The tracer takes the integers of a custom operator for constants. So a call with traced sizes goes
through a TorchScript function that turns them into integers on each run.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from poolkit._problem.arguments import TracedInteger

Result = TypeVar("Result")

_SCRIPT_TYPES = {
    "Tensor": "Tensor",
    "Tensor?": "Optional[Tensor]",
    "int[]": "List[int]",
    "int[]?": "Optional[List[int]]",
    "SymInt[]": "List[int]",
    "ScalarType": "int",
    "ScalarType?": "Optional[int]",
    "bool": "bool",
    "bool?": "Optional[bool]",
    "float": "float",
    "float?": "Optional[float]",
    "str": "str",
}

schemas: dict[Any, str] = {}
"""Each of poolkit's operators, and the schema that defined it."""


def parameters(schema: str) -> list[tuple[str, str]]:
    """Give the type and the name of each of a schema's parameters."""
    listed = schema[schema.index("(") + 1 : schema.index(")")]
    pairs = [parameter.partition("=")[0].split() for parameter in listed.split(", ")]
    return [(kind, name) for kind, name in pairs]


def is_traced_size(value: Any) -> bool:
    return isinstance(value, Tensor) and _is_tracing() and _holds_one_size(value)


def _is_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined,no-untyped-call]


def _holds_one_size(tensor: Tensor) -> bool:
    return tensor.dim() == 0 and tensor.dtype == torch.int64


def checked(check: Callable[..., Result], *values: Any) -> Result:
    """Run a check of arguments. The tracer would warn that it freezes each size that it reads."""
    if not _is_tracing():
        return check(*values)
    with warnings.catch_warnings():
        tracer_warning = torch.jit.TracerWarning  # type: ignore[attr-defined]
        warnings.filterwarnings("ignore", category=tracer_warning, module=r"poolkit\.torch\.")
        return check(*values)


def call(op: Any, *values: Any) -> Any:
    """Call one of poolkit's operators, so that a trace follows any sizes among the values."""
    if not _is_tracing():
        return op(*values)
    arguments, traced = list(values), []
    for position, (kind, name) in enumerate(parameters(schemas[op])[: len(values)]):
        value = values[position]
        if kind in ("int[]", "SymInt[]") and any(map(_is_followed, value)):
            arguments[position] = [_as_tensor(size) for size in value]
            traced.append(name)
        elif kind == "float?" and is_traced_size(value):
            traced.append(name)
    if not traced:
        return op(*values)
    return _script(schemas[op], len(values), tuple(traced))(*arguments)


def _is_followed(size: Any) -> bool:
    return isinstance(size, TracedInteger) or is_traced_size(size)


def _as_tensor(size: Any) -> Tensor:
    if isinstance(size, TracedInteger):
        size = size.source
    return size if isinstance(size, Tensor) else torch.full((), size, device="cpu")


@functools.cache
def _script(schema: str, count: int, traced: tuple[str, ...]) -> Any:
    """Compile a call with `count` arguments, of which those named in `traced` come as tensors."""
    declared, passed = [], []
    for kind, name in parameters(schema)[:count]:
        if name not in traced:
            declared.append(f"{name}: {_SCRIPT_TYPES[kind]}")
            passed.append(name)
        elif kind == "float?":
            declared.append(f"{name}: Tensor")
            # Without `int`, TorchScript optimises the conversion away and passes an integer.
            passed.append(f"float(int({name}))")
        else:
            declared.append(f"{name}: List[Tensor]")
            passed.append(f"[int(size) for size in {name}]")
    operator = schema[: schema.index("(")]
    body = f"return torch.ops.poolkit.{operator}({', '.join(passed)})"
    unit = torch.jit.CompilationUnit(f"def call({', '.join(declared)}):\n    {body}\n")
    # A stored trace can hold the function only under a qualified name of its own.
    name = f"__torch__.poolkit.{operator}_{count}_{'_'.join(traced)}"
    return unit.create_function(name, unit.call.graph)
