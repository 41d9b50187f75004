"""The places that a kernel visits, and their operands."""

from collections.abc import Sequence
from typing import NamedTuple

from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, all_of, lanes_of

from .access import Window
from .frame import Frame
from .stencil import Stencil


class Index(NamedTuple):
    """A place on one dimension: where to load it, its lanes' coordinates, and whether it exists."""

    position: Number
    coordinate: Number
    valid: Number = True


def with_index(line: list[Index], number: int, position: Number) -> list[Index]:
    """The place at `position` on a line that runs along dimension `number`."""
    return [*line[:number], Index(position, position), *line[number + 1 :]]


class Operands:
    """Operands where the caller has them, read and written as vectors along the last dimension."""

    def __init__(self, frame: Frame, stencil: Stencil, lanes: int = 1) -> None:
        self.frame, self.stencil, self.lanes = frame, stencil, lanes

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        return self.frame.locate(self.stencil, name, [point.position for point in at], lanes)

    def load(self, name: str, at: Sequence[Index]) -> Value:
        number = self.stencil.number(name)
        operand, stride = self.stencil.operands[number], self.stencil.dims[-1].strides[number]
        repeats = isinstance(stride, int) and stride == 0
        lanes = 1 if repeats else lanes_of(at[-1].coordinate)
        return self.locate(name, at, lanes).load(operand.type.times(lanes))

    def store(self, at: Sequence[Index], results: dict[str, Value]) -> None:
        builder, lanes = self.frame.builder, lanes_of(at[-1].coordinate)
        valid = all_of([point.valid for point in at])
        if valid is not True:
            results = {name: builder.opaque(value) for name, value in results.items()}
        with builder.when(valid):
            for name, value in results.items():
                self.locate(name, at, lanes).store(value.broadcast(lanes))


class Site:
    """One source or target, as a rule sees it."""

    def __init__(self, memory: Operands, at: Sequence[Index]) -> None:
        self._memory, self._loaded = memory, dict[str, Value]()
        self.at, self.frame, self.builder = at, memory.frame, memory.frame.builder

    def load(self, name: str) -> Value:
        if name not in self._loaded:
            self._loaded[name] = self._memory.load(name, self.at)
        return self._loaded[name]

    def pointer(self, name: str) -> Pointer:
        return self._memory.locate(name, self.at, 1)

    @property
    def inside(self) -> Number:
        return all_of([point.valid for point in self.at])

    @property
    def alpha(self) -> Value:
        return self.frame.alpha

    @property
    def beta(self) -> Value:
        return self.frame.beta

    @property
    def windows(self) -> list[Window]:
        dims = zip(self._memory.stencil.dims, self.at, strict=True)
        windows = [
            Window(dim.pooled, point.coordinate + dim.pooled.skipped)
            for dim, point in dims
            if dim.pooled
        ]
        return sorted(windows, key=lambda window: window.pooled.rank)
