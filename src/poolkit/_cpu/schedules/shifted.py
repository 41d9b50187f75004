"""Vectors along a dimension whose length is no multiple of theirs."""

from collections.abc import Sequence

from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Value, all_of
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil


class ShiftedOperands(Operands):
    """A last vector lies over its neighbour. Where writing twice would show, it writes once.

    Where the processor cannot foresee the accesses, each prefetches so many elements `ahead`.
    """

    def __init__(self, frame: Frame, stencil: Stencil, lanes: int, ahead: int = 0) -> None:
        super().__init__(frame, stencil, lanes)
        self._ahead = ahead

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        pointer, stencil = super().locate(name, at, lanes), self.stencil
        if self._ahead and lanes > 1:
            (pointer + self._ahead * stencil.operands[stencil.number(name)].size).prefetch()
        return pointer

    def store(self, at: Sequence[Index], results: dict[str, Value]) -> None:
        stencil, builder, lanes = self.stencil, self.frame.builder, self.lanes
        rereads = stencil.rule.in_place or any(o.role == "update" for o in stencil.operands)
        if lanes == 1 or not rereads:
            return super().store(at, results)

        def only_new_lanes() -> None:
            old = lanes - at[-1].position % lanes
            with builder.when(all_of([point.valid for point in at])):
                for name, value in results.items():
                    spare = Pointer.on_stack(builder, value.type.times(lanes).size)
                    spare.store(value.broadcast(lanes))
                    size = value.type.bits // 8
                    to = self.locate(name, at, lanes).step(old, size)
                    to.copy_from(spare.step(old, size), (lanes - old) * size)

        shifted = at[-1].position % lanes > 0
        builder.choose(shifted, only_new_lanes, lambda: Operands.store(self, at, results))
        return None
