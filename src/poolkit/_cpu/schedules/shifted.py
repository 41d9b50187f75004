"""Tail handling for a dimension that is no multiple of the lanes: shift inwards."""

from collections.abc import Sequence

from poolkit._cpu.kernel import LINE
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, all_of, equal
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands
from poolkit._stencil.stencil import Stencil


class ShiftedOperands(Operands):
    """An accessor for vectors of which the last overlaps its neighbour.

    If writing an element twice would change it, that vector stores only its new lanes. Each vector
    access prefetches `prefetch_distance` elements ahead, unless the distance is 0 or those are in
    the cache already.
    """

    def __init__(
        self, frame: Frame, stencil: Stencil, lanes: int, prefetch_distance: Number = 0
    ) -> None:
        super().__init__(frame, stencil, lanes)
        self._prefetch_distance = prefetch_distance

    def locate(self, name: str, at: Sequence[Index], lanes: int) -> Pointer:
        pointer, stencil = super().locate(name, at, lanes), self.stencil
        index, distance = stencil.operand_index(name), self._prefetch_distance
        is_cached = stencil.refs[index].slot in self.frame.cached or any(n.halo for n in at)
        if lanes > 1 and not is_cached and equal(distance, 0) is not True:
            size = stencil.operands[index].size
            for line in range(0, lanes * size, LINE):
                (pointer.step(distance, size) + line).prefetch()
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
                    buffer = Pointer.on_stack(builder, value.type.times(lanes).size)
                    buffer.store(value.broadcast(lanes))
                    size = value.type.bits // 8
                    destination = self.locate(name, at, lanes).step(old, size)
                    destination.copy_from(buffer.step(old, size), (lanes - old) * size)

        shifted = at[-1].position % lanes > 0
        builder.choose(shifted, only_new_lanes, lambda: Operands.store(self, at, results))
        return None
