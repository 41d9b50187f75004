"""Nets, operators and references to blobs. These only record; `workspace` runs them."""

import copy
import functools
import itertools
import numbers
from collections.abc import Callable, Container, Mapping
from typing import Any

from poolkit._problem import arguments

from ._definitions import NetDef, OperatorDef, blob_name, blob_names, refuse_device_option
from ._gradients import backward_pass
from ._operators import SCHEMAS, unknown

__all__ = ["BlobReference", "CreateOperator", "Net"]

_net_names: set[str] = set()


class BlobReference(str):
    """A blob's name. Adding a suffix gives another reference.

    >>> BlobReference("pool1") + "_index"
    BlobReference("pool1_index")
    """

    __slots__ = ()

    def __add__(self, suffix: str) -> "BlobReference":
        return BlobReference(super().__add__(suffix))

    def __repr__(self) -> str:
        return f'BlobReference("{self}")'


def CreateOperator(
    operator_type: str,
    inputs: Any,
    outputs: Any,
    name: str = "",
    control_input: Any = None,
    device_option: None = None,
    arg: Mapping[str, Any] | None = None,
    engine: str | None = None,
    **kwargs: Any,
) -> OperatorDef:
    """An operator outside any net. Its arguments are `arg` and `kwargs`, less those that are None.

    >>> op = CreateOperator("MaxPool", "x", "y", kernel=2)
    >>> op.type, op.input, op.output, op.arg
    ('MaxPool', ['x'], ['y'], {'kernel': 2})
    """
    refuse_device_option(device_option)
    for argument, text in {"operator_type": operator_type, "engine": engine or ""}.items():
        if not isinstance(text, str):
            raise TypeError(f"{argument} is {text!r}, but must be a string")
    if not isinstance(arg, Mapping | None):
        raise TypeError(f"arg is {arg!r}, but must be a mapping from names to values")
    args = {key: value for key, value in {**(arg or {}), **kwargs}.items() if value is not None}
    return OperatorDef(
        operator_type,
        blob_names(inputs, "inputs"),
        blob_names(outputs, "outputs"),
        copy.deepcopy(args),
        engine or "",
        name,
        blob_names(control_input or [], "control_input"),
    )


def _unused(name: str, taken: Container[str], first: int) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(first))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


class Net:
    """A list of operators, to which `net.<Type>(inputs, outputs=None, **args)` adds one.

    That gives a `BlobReference`, or a tuple for several outputs. `outputs` may also be their
    number. A name that another net already has gets a numbered suffix.

    >>> net = Net("example")
    >>> net.MaxPool(net.Relu("x"), "y", kernel=2)
    BlobReference("y")
    >>> [op.type for op in net.Proto().op]
    ['Relu', 'MaxPool']
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name is {name!r}, but must be a string")
        self._definition = NetDef(_unused(name, _net_names, first=1))
        _net_names.add(self.Name())

    def Name(self) -> str:
        """The name under which the workspace keeps the net."""
        return self._definition.name

    def __str__(self) -> str:
        return self.Name()

    def Proto(self) -> NetDef:
        """The net's definition: its `name`, and its operators as the list `op`."""
        return self._definition

    def __getattr__(self, type: str) -> Callable[..., Any]:
        if type not in SCHEMAS:
            raise AttributeError(unknown(type))
        return functools.partial(self._add, type)

    def _add(self, type: str, /, inputs: Any, outputs: Any = None, **args: Any) -> Any:
        stem = f"{self}/{type}"
        if outputs is None:
            outputs = _unused(stem, self._blobs(), first=2)
        elif isinstance(outputs, numbers.Integral):
            count, taken = arguments.integer(outputs, "outputs"), self._blobs()
            outputs = [_unused(f"{stem}:{number}", taken, first=2) for number in range(count)]
        op = CreateOperator(type, inputs, outputs, **args)
        self._definition.op.append(op)
        references = tuple(map(BlobReference, op.output))
        return references[0] if len(references) == 1 else references

    def _blobs(self) -> set[str]:
        return {name for op in self._definition.op for name in (*op.input, *op.output)}

    def AddGradientOperators(self, ys: Any, skip: int = 0) -> dict[BlobReference, BlobReference]:
        """Append the backward pass of all but the first `skip` operators; map blobs to gradients.

        `ys` is a list of blobs, whose gradients are ones, or a dict of each blob's gradient blob.

        >>> net = Net("example")
        >>> net.AddGradientOperators([net.Tanh("x", "y")])["x"]
        BlobReference("x_grad")
        """
        given = ys if isinstance(ys, Mapping) else dict.fromkeys(blob_names(ys, "ys"))
        seeds = {
            blob_name(y, "a key of ys"): None if dy is None else blob_name(dy, f"ys[{y!r}]")
            for y, dy in given.items()
        }
        if missing := sorted(seeds.keys() - self._blobs()):
            raise RuntimeError(f"ys names {missing}, but net {self} has no such blob")
        ops = self._definition.op
        added, gradients = backward_pass(ops[arguments.integer(skip, "skip", 0) :], seeds)
        ops += added
        return {BlobReference(blob): BlobReference(grad) for blob, grad in gradients.items()}
