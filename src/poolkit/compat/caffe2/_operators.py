"""The table of operator types, and how a list of operators runs."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from poolkit._arrays.base import Array

from .._shared import Input
from ._definitions import OperatorDef
from ._elementwise import ACTIVATIONS, ConstantFill, Neuron, Sum
from ._pooling import AveragePool, LpPool, MaxPool, MaxPoolWithIndex


class Schema(NamedTuple):
    """`inputs` and `outputs` name an operator's slots; a gradient's are among its operator's."""

    operator: Callable[[OperatorDef], Any]
    inputs: tuple[str, ...] = ("X",)
    outputs: tuple[str, ...] = ("Y",)


def _with_gradient(type: str, forward: Schema, *needs: str) -> dict[str, Schema]:
    return {type: forward, type + "Gradient": Schema(forward.operator, needs, ("dX",))}


def _schemas() -> dict[str, Schema]:
    schemas = {"ConstantFill": Schema(ConstantFill), "Sum": Schema(Sum, ("A", "B"))}
    for suffix in ("", "1D", "2D", "3D"):
        schemas |= _with_gradient("MaxPool" + suffix, Schema(MaxPool), "X", "Y", "dY")
        schemas |= _with_gradient("AveragePool" + suffix, Schema(AveragePool), "X", "Y", "dY")
    schemas |= _with_gradient("LpPool", Schema(LpPool), "X", "Y", "dY")
    indexed = Schema(MaxPoolWithIndex, outputs=("Y", "Index"))
    schemas |= _with_gradient("MaxPoolWithIndex", indexed, "X", "dY", "Index")
    for type in ACTIVATIONS:
        schemas |= _with_gradient(type, Schema(Neuron), "Y", "dY")
    return schemas


SCHEMAS = _schemas()


def unknown(type: str) -> str:
    known = ", ".join(sorted(name for name in SCHEMAS if not name.endswith("Gradient")))
    return f"{type} is not a known operator; there are {known}, and their gradients"


def slots(op: OperatorDef) -> dict[str, str]:
    """The blob in each of the operator's slots."""
    if op.type not in SCHEMAS:
        raise RuntimeError(unknown(op.type))
    _, inputs, outputs = SCHEMAS[op.type]
    repeats_output = len(set(op.output)) < len(op.output)
    if len(op.input) != len(inputs) or len(op.output) != len(outputs) or repeats_output:
        raise ValueError(f"{op}: the blobs must be ({', '.join(inputs)}) -> {', '.join(outputs)}")
    return dict(zip((*inputs, *outputs), (*op.input, *op.output), strict=True))


@contextlib.contextmanager
def _blaming(op: OperatorDef) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"{op}: {error}",)
        raise


class _Step:
    def __init__(self, op: OperatorDef) -> None:
        self.op, blobs = op, slots(op)
        self._holds_floats = [slot != "Index" for slot in SCHEMAS[op.type].inputs]
        with _blaming(op):
            if "Pool" in op.type and blobs["X"] in op.output:
                raise ValueError("pooling cannot run in place")
            operator = SCHEMAS[op.type].operator(op)
        self._run = operator.backward if op.type.endswith("Gradient") else operator.forward

    def run(self, blobs: Mapping[str, Array]) -> dict[str, Array]:
        with _blaming(self.op):
            inputs = [
                (Input.floats if floats else Input.of)(blobs[name], f"blob {name!r}")
                for name, floats in zip(self.op.input, self._holds_floats, strict=True)
            ]
            return dict(zip(self.op.output, self._run(*inputs), strict=True))


class Program:
    """Operators whose types and arguments have been checked."""

    def __init__(self, ops: Sequence[OperatorDef]) -> None:
        self._steps = [_Step(op) for op in ops]

    def check_inputs(self, fed: Collection[str]) -> None:
        present = set(fed)
        for step in self._steps:
            for name in (*step.op.input, *step.op.control_input):
                if name not in present:
                    raise RuntimeError(f"{step.op}: blob {name!r} is neither fed nor made earlier")
            present.update(step.op.output)

    def run(self, blobs: dict[str, Array]) -> None:
        """Run the operators. None writes into an array; `blobs` changes only if all succeed."""
        self.check_inputs(blobs)
        latest = dict(blobs)
        for step in self._steps:
            latest |= step.run(latest)
        blobs |= latest
