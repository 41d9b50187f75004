"""Which numbers of a kernel are compiled in, and which arrive with each launch.

A kernel is a tree of frozen dataclasses. Its floats and `Count`s are always arguments. Its `Size`
and `Bytes` fields are constants in a specialised kernel and arguments in a shared one, unless
they are `Fixed`. Everything else is a constant. One `emit` therefore writes both kernels.
"""

import dataclasses
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from poolkit._problem.axis import Size

from .values import F64, Value

Sizes = Annotated[tuple[Any, ...], "size"]
Bytes = Annotated[Any, "bytes"]
Strides = Annotated[tuple[Any, ...], "bytes"]

Tree = TypeVar("Tree")

_KINDS: dict[Any, str] = {Size: "size", Sizes: "size", Bytes: "bytes", Strides: "bytes"}


class Count(int):
    """A size that is never compiled in."""


class Fixed(int):
    """A size or stride that is always compiled in."""


class Slot(NamedTuple):
    """Stands for word `number` of the arguments."""

    number: int
    kind: str


def _rebuild(node: Any, leaf: Callable[[Any, str | None], Any], kind: str | None = None) -> Any:
    if type(node) is tuple:
        return tuple([_rebuild(entry, leaf, kind) for entry in node])
    fields = getattr(node, "__dataclass_fields__", None)
    if fields is None or not node.__dataclass_params__.eq:
        return leaf(node, kind)
    return type(node)(
        **{
            field.name: _rebuild(getattr(node, field.name), leaf, _KINDS.get(field.type))
            for field in dataclasses.fields(node)
        }
    )


def abstract(kernel: Tree, specialise: bool) -> tuple[Tree, bytes]:
    """The kernel with a `Slot` for each argument, and the arguments as 64-bit words."""
    words: list[bytes] = []

    def leaf(number: Any, kind: str | None) -> Any:
        if isinstance(number, float):
            kind = "float"
        elif isinstance(number, Count):
            kind = "size"
        elif specialise or kind is None or isinstance(number, Fixed):
            return number
        words.append(struct.pack("d" if kind == "float" else "q", number))
        return Slot(len(words) - 1, kind)

    return _rebuild(kernel, leaf), b"".join(words)


def instantiate(template: Tree, word: Callable[[int], Value]) -> tuple[Tree, int]:
    """The kernel with a value for each `Slot`, and how many words those take."""
    slots = []

    def leaf(slot: Any, _: str | None) -> Any:
        if not isinstance(slot, Slot):
            return slot
        slots.append(slot)
        value = word(slot.number)
        if slot.kind == "float":
            return value.bitcast(F64)
        if slot.kind == "bytes":
            return value.within(-(1 << 62), 1 << 62)
        index = value.builder.index_type
        return value.to(index).within(1, 1 << index.bits - 2)

    return _rebuild(template, leaf), len(slots)
