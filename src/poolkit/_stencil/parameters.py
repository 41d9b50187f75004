"""Which numbers of a kernel are compiled in, and which arrive with each launch.

A kernel is a tree of frozen dataclasses. Its floats and `Dynamic`s are always arguments. Its
`Size`, `Bytes` and `Flag` fields are constants in a specialised kernel and arguments in a generic
one, unless they are `Static`. In a generic kernel for any window, its `Length` and `Padding` fields
are arguments too. Everything else is a constant. One `emit` therefore writes all three kernels.
"""

import dataclasses
import functools
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from poolkit._ir.values import F64, I32, I64, U32, Value
from poolkit._problem.axis import Length, Padding, Size

Sizes = Annotated[tuple[Any, ...], "size"]
Lengths = Annotated[tuple[int, ...], "length"]
Bytes = Annotated[Any, "bytes"]
Strides = Annotated[tuple[Any, ...], "bytes"]

Flag = Annotated[Any, "flag"]
Tree = TypeVar("Tree")

_MARKED: list[Any] = [Size, Sizes, Bytes, Strides, Flag, Length, Lengths, Padding]
_KINDS = {marked: marked.__metadata__[0] for marked in _MARKED}
# Shorter ones, such as a stride of 1 or no padding, make for simpler code.
_ARGUMENT_RANGES = {"length": range(2, 1 << 30), "padding": range(1, 1 << 30)}


class Dynamic(int):
    """A size that is never compiled in."""


class Static(int):
    """A size or stride that is always compiled in."""


class Slot(NamedTuple):
    """A placeholder for one `word` of the arguments. A size's reciprocal is the next word."""

    word: int
    kind: str


@functools.cache
def _field_kinds(node_type: Any) -> list[tuple[str, str | None]]:
    return [(field.name, _KINDS.get(field.type)) for field in dataclasses.fields(node_type)]


def _rebuild(node: Any, leaf: Callable[[Any, str | None], Any], kind: str | None = None) -> Any:
    """A copy of a tree, with `leaf(value, kind of its field)` in the place of each value."""
    if type(node) is tuple:
        return tuple([_rebuild(entry, leaf, kind) for entry in node])
    fields = getattr(node, "__dataclass_fields__", None)
    if fields is None or not node.__dataclass_params__.eq:
        return leaf(node, kind)
    kinds = _field_kinds(node.__class__)
    return type(node)(**{name: _rebuild(getattr(node, name), leaf, each) for name, each in kinds})


def _reciprocal(size: int) -> tuple[int, int]:
    """`(m, s)` such that `n // size == (2 * n * m) >> (32 + s)` for every n below 2**31."""
    shift = (size - 1).bit_length()
    return -(-(1 << (31 + shift)) // max(size, 1)) % (1 << 32), shift


def abstract(kernel: Tree, specialise: bool, any_window: bool = False) -> tuple[Tree, bytes]:
    """The kernel with a `Slot` for each argument, and the arguments as 64-bit words."""
    words: list[bytes] = []

    def leaf(number: Any, kind: str | None) -> Any:
        if isinstance(number, float):
            kind = "float"
        elif isinstance(number, Dynamic):
            kind = "size"
        elif specialise or kind is None or isinstance(number, Static):
            return number
        elif kind in _ARGUMENT_RANGES:
            if not any_window or number not in _ARGUMENT_RANGES[kind]:
                return number
            kind = "size"
        elif kind == "bytes" and abs(number) < 1 << 31:
            kind = "few bytes"  # which a GPU multiplies and adds in one instruction
        slot = Slot(len(words), kind)
        words.append(struct.pack("d" if kind == "float" else "q", number))
        if kind == "size":
            words.append(struct.pack("II", *_reciprocal(number)))
        return slot

    return _rebuild(kernel, leaf), b"".join(words)


def instantiate(template: Tree, word: Callable[[int], Value]) -> tuple[Tree, int]:
    """The kernel with a value for each `Slot`, and how many words those take."""
    used = 0

    def leaf(slot: Any, _: str | None) -> Any:
        nonlocal used
        if not isinstance(slot, Slot):
            return slot
        used = slot.word + (2 if slot.kind == "size" else 1)
        value = word(slot.word)
        if slot.kind == "float":
            return value.bitcast(F64)
        if slot.kind == "flag":
            return value > 0
        if slot.kind == "few bytes":
            return value.to(I32).assume(*I32.range).to(I64)
        if slot.kind == "bytes":
            return value.assume(-(1 << 62), 1 << 62)
        builder = value.builder
        size = value.to(builder.index_type).assume(1, 1 << (builder.index_type.bits - 2))
        if size.type == I32:
            both = word(slot.word + 1)
            builder.reciprocals[size.name] = both.to(U32), (both >> 32).to(U32)
        return size

    return _rebuild(template, leaf), used
