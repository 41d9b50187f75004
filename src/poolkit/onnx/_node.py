"""A node, held to ONNX's own schema of its operator in one opset."""

from collections.abc import Sequence
from typing import Any

import onnx

from poolkit._arrays.base import Array
from poolkit._arrays.numpy import ADAPTER
from poolkit._problem import arguments
from poolkit._problem.dtypes import as_dtype

_NUMPY_NAMES = {"float": "float32", "double": "float64"}


class Node:
    """A node's checked attributes and inputs. `outputs` is how many outputs it asks for."""

    def __init__(
        self, proto: onnx.NodeProto, attributes: dict[str, Any], opset: int | None
    ) -> None:
        newest = onnx.defs.onnx_opset_version()
        opset = newest if opset is None else arguments.integer(opset, "opset")
        if opset > newest or not onnx.defs.has(proto.op_type, opset):
            raise ValueError(
                f"opset is {opset}, but onnx {onnx.__version__} has no {proto.op_type} in it"
            )
        self._schema = schema = onnx.defs.get_schema(proto.op_type, opset)
        self._title = f"{proto.op_type} of opset {opset}"
        self._attributes = attributes
        # An optional output that is left out may still have a place, with no name.
        self.outputs = 1 + len([name for name in proto.output[1:] if name])
        if self.outputs > schema.max_output:
            raise ValueError(
                f"node has outputs {proto.output}, but {self._title} gives {schema.max_output}"
            )
        for name, value in attributes.items():
            if name not in schema.attributes:
                raise ValueError(f"{name} is {value!r}, but {self._title} has no such attribute")

    def get(self, name: str, default: Any = None) -> Any:
        value = self._attributes.get(name, default)
        if value is None:
            raise ValueError(f"{name} is missing, but {self._title} needs it")
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def integers(self, name: str, count: int, default: int | None = None) -> tuple[int, ...]:
        """A list attribute, whose default, if it has one, is also its least value."""
        value = self.get(name, None if default is None else [default] * count)
        numbers = arguments.integers(value, name, 1 if default is None else default)
        if not isinstance(numbers, tuple) or len(numbers) != count:
            raise ValueError(f"{name} is {value!r}, but for X's rank must list {count} integers")
        return numbers

    def checked(self, inputs: Sequence[Any]) -> list[Array]:
        """The inputs as NumPy arrays, less an optional one that is None."""
        if not isinstance(inputs, list | tuple):
            raise TypeError(f"inputs is a {type(inputs).__name__}, but must be a list of arrays")
        schema = self._schema
        if not schema.min_input <= len(inputs) <= schema.max_input:
            names = ", ".join(formal.name for formal in schema.inputs)
            raise ValueError(f"inputs has {len(inputs)} entries, but {self._title} takes {names}")
        arrays = [
            self._typed(ADAPTER.adopt(value, formal.name), formal)
            for number, (formal, value) in enumerate(zip(schema.inputs, inputs, strict=False))
            if value is not None or number < schema.min_input
        ]
        if arrays[0].ndim < 3:
            raise ValueError(f"X has shape {arrays[0].shape}, but must have shape (N, C, D1, ...)")
        return arrays

    def _typed(self, array: Array, formal: Any) -> Array:
        names = [each.removeprefix("tensor(").removesuffix(")") for each in formal.types]
        allowed = sorted(_NUMPY_NAMES.get(name, name) for name in names)
        if as_dtype(array.dtype, f"{formal.name}'s dtype").name not in allowed:
            raise TypeError(
                f"{formal.name} has dtype {array.dtype}, "
                f"but {self._title} takes {', '.join(allowed)}"
            )
        return array
