"""What a kernel is launched with, and where that puts a stencil's operands."""

import itertools
from collections.abc import Callable, Container, Sequence
from typing import Self

from poolkit._ir.builder import Builder
from poolkit._ir.pointer import GENERIC, GLOBAL, Pointer
from poolkit._ir.values import F64, I64, Number, Value, maximum, minimum

from .rule import Operand
from .stencil import BufferRef, Stencil


class Frame:
    """The arguments that every launch ends with: alpha, beta, then each slot's address."""

    cached: Container[int] = ()
    """The slots whose arrays are known to be in a CPU's cache."""

    def __init__(self, builder: Builder, word: Callable[[int], Value], first: int) -> None:
        self.builder, self._word, self._first = builder, word, first

    @property
    def alpha(self) -> Value:
        return self._word(self._first).bitcast(F64)

    @property
    def beta(self) -> Value:
        return self._word(self._first + 1).bitcast(F64)

    def over(self, slots: Sequence[Pointer], cached: Container[int]) -> "InnerFrame":
        """A frame with the same alpha and beta, and these addresses in its slots."""
        scalars = [self._word(self._first + n) for n in range(2)]
        words = [*scalars, *(slot.address for slot in slots)]
        inner = InnerFrame(self.builder, words.__getitem__, 0)
        inner.cached = cached
        return inner

    def pointer(self, ref: BufferRef, align: int, constant: bool = False) -> Pointer:
        address = self._word(self._first + 2 + ref.slot)
        space = GLOBAL if self.builder.target.is_gpu else GENERIC
        return Pointer.at(address, space, align, constant) + ref.offset

    def bounds(self, stencil: Stencil, operand: Operand) -> tuple[Value, Value]:
        """The address of an operand's first byte, and the one past its last."""
        first = self.locate(stencil, operand.name, []).address
        end = first + operand.size
        for extent, stride in zip(
            stencil.shape(operand), stencil.strides(operand.name), strict=True
        ):
            distance = self.builder.index(extent - 1).to(I64) * stride
            first, end = first + minimum(distance, 0), end + maximum(distance, 0)
        return first, end

    def locate(self, stencil: Stencil, name: str, at: Sequence[Number], lanes: int = 1) -> Pointer:
        """The pointer to an element. Schedules use `lanes` only where such vectors are aligned."""
        operand, ref = stencil.operand(name), stencil.ref(name)
        align = min(ref.align, operand.size) if lanes == 1 else ref.align
        constant = not operand.is_written and not stencil.rule.in_place
        pointer = self.pointer(ref, align, constant)
        for position, stride in itertools.zip_longest(at, stencil.strides(name), fillvalue=0):
            pointer = pointer.step(position, stride)
        return pointer


class InnerFrame(Frame):
    """The frame of a pass within a kernel, whose other passes write what this one reads."""

    @classmethod
    def like(cls, frame: Frame) -> Self:
        """A frame of this class with another's arguments."""
        inner = cls(frame.builder, frame._word, frame._first)
        inner.cached = frame.cached
        return inner

    def pointer(self, ref: BufferRef, align: int, constant: bool = False) -> Pointer:
        return super().pointer(ref, align)
