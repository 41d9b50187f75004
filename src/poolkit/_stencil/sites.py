"""The elements that a kernel visits, and how it reads and writes their operands."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

from poolkit._ir.convert import arithmetic, narrow, widen
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, all_of, lanes_of
from poolkit._problem.dtypes import DType

from .access import Window
from .frame import Frame
from .rule import Operand
from .stencil import Stencil


class Index(NamedTuple):
    """An index on one dimension: where to load, its lanes' coordinates, and whether it exists.

    A source is in the `halo` if the tile before this one has read it too.
    """

    position: Number
    coordinate: Number
    valid: Number = True
    halo: bool = False


def with_index(line: list[Index], dim: int, position: Number) -> list[Index]:
    """The element at `position` on a line that runs along `dim`."""
    return [*line[:dim], Index(position, position), *line[dim + 1 :]]


class Operands:
    """Loads and stores of operands in main memory, as vectors along the last dimension."""

    def __init__(self, frame: Frame, stencil: Stencil, lanes: int = 1) -> None:
        self.frame, self.stencil, self.lanes = frame, stencil, lanes

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        return self.frame.locate(self.stencil, name, [each.position for each in at], lanes)

    def load(self, name: str, at: Sequence[Index]) -> Value:
        index = self.stencil.operand_index(name)
        operand, stride = self.stencil.operands[index], self.stencil.dims[-1].strides[index]
        repeats = isinstance(stride, int) and stride == 0
        lanes = 1 if repeats else lanes_of(at[-1].coordinate)
        if operand.is_uniform:
            return self.load_uniform(operand, at, lanes)
        return self.locate(name, at, lanes).load(operand.type.times(lanes))

    def load_uniform(self, operand: Operand, at: Sequence[Index], lanes: int) -> Value:
        """A load that counts as a pure expression, so all taps of a tile share it."""
        builder, type = self.frame.builder, operand.type.times(lanes)
        pointer = Operands.locate(self, operand.name, at, lanes)
        align = min(pointer.align, type.size & -type.size)
        builder.check_access(pointer.value, pointer.space, type.size, align, writes=False)
        template = f"load {type}, {{0.type}} {{0.name}}, align {align}, !invariant.load !0"
        return builder.pure(type, template, pointer.value)

    def store(self, at: Sequence[Index], results: dict[str, Value]) -> None:
        builder, lanes = self.frame.builder, lanes_of(at[-1].coordinate)
        valid = all_of([each.valid for each in at])
        if valid is not True:
            results = {name: builder.opaque(value) for name, value in results.items()}
        with builder.when(valid):
            for name, value in results.items():
                self.locate(name, at, lanes).store(value.broadcast(lanes))


class Site:
    """One source or one target as a rule sees it, with as many lanes as the schedule likes."""

    kept: Value | None = None
    """How many elements a target's window has, if any but padding may have been left out."""

    def __init__(self, operands: Operands, at: Sequence[Index], pivot: Value | None = None) -> None:
        self.pivot = pivot
        """The mean of some elements that all the tile's windows hold, for a rule that takes it."""
        self._operands, self._loaded = operands, dict[str, Value]()
        self.at, self.frame, self.builder = at, operands.frame, operands.frame.builder
        self._changes: dict[str, Callable[[Value], Value]] = {}
        self._unrounded: dict[Value, Value] = {}

    def load(self, name: str) -> Value:
        """An operand's bits."""
        if name not in self._loaded:
            self._loaded[name] = self._operands.load(name, self.at)
        bits = self._loaded[name]
        return self._changes[name](bits) if name in self._changes else bits

    def through(self, name: str, change: Callable[[Value], Value]) -> "Site":
        """The same site, at which an operand's bits pass through `change` as they are loaded."""
        view = copy.copy(self)
        view._changes = self._changes | {name: change}
        return view

    def holding(self, name: str, bits: Value) -> "Site":
        """A site like this one, at which an operand has these bits and is not loaded."""
        view = copy.copy(self)
        view._loaded = {name: bits}
        return view

    def of(self, kept: Value) -> "Site":
        """The same target, whose window has so many elements."""
        view = copy.copy(self)
        view.kept = kept
        return view

    def rounded(self, number: Value, dtype: DType) -> Value:
        """The bits of a result."""
        bits = narrow(number, dtype)
        self._unrounded[bits] = number
        return bits

    def unrounded(self, bits: Value, dtype: DType) -> Value:
        """The float behind a result's bits, for a wrapper that goes on computing with it."""
        number = self._unrounded[bits] if bits in self._unrounded else widen(bits, dtype)
        return number.to(arithmetic(dtype))

    def pointer(self, name: str) -> Pointer:
        """Where an operand's element is."""
        return self._operands.locate(name, self.at, 1)

    @property
    def inside(self) -> Number:
        """Whether the site exists. Results are stored only then; a rule's own stores must ask."""
        return all_of([each.valid for each in self.at])

    @property
    def alpha(self) -> Value:
        return self.frame.alpha

    @property
    def beta(self) -> Value:
        return self.frame.beta

    @property
    def windows(self) -> list[Window]:
        """The window of a site that is an output, on each pooled axis in logical order."""
        dims = zip(self._operands.stencil.dims, self.at, strict=True)
        windows = [
            Window(dim.pooled, each.coordinate // dim.pooled.spread + dim.pooled.skipped)
            for dim, each in dims
            if dim.pooled
        ]
        return sorted(windows, key=lambda window: window.pooled.rank)
