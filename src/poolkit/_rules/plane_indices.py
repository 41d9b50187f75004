"""From an index in the plane to the number of a tap in the window."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import storage
from poolkit._ir.values import I64, U64, Value, equal, select
from poolkit._problem.dtypes import INT64, DType
from poolkit._stencil.access import tap_weights
from poolkit._stencil.rule import Operand, Output, pointwise
from poolkit._stencil.sites import Site

from .elementwise import Elementwise


@dataclass(frozen=True)
class TapOfIndex(Elementwise):
    """Each output's winner as the max's gradient reads it, or -1 for an index outside the window.

    A `large` plane has 2**30 elements or more.
    """

    winners: DType
    large: bool

    @property
    def operands(self) -> tuple[Operand, ...]:
        return pointwise("indices", INT64), Output("winners", self.winners).operand

    @property
    def numbering(self) -> str | None:
        return "plane"

    @property
    def largest_index(self) -> int:
        return 1 << 62 if self.large else 0

    @property
    def needs_windows(self) -> bool:
        return True

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        builder, index, windows = site.builder, site.load("indices"), site.windows
        inside = index.to(U64) < 1 << builder.index_type.bits - 2
        rest = select(inside, index.to(builder.index_type), 0)
        winner = builder.index(0)
        weights = tap_weights([window.pooled for window in windows], "window")
        for window, weight in reversed(list(zip(windows, weights, strict=True))):
            axis, position = window.pooled.axis, rest
            if window is not windows[0]:
                rest = position // axis.size
                position -= rest * axis.size
            distance = (position - window.start).wrapping()
            tap = select(distance < 0, 0, distance) // axis.dilation
            inside &= equal(tap * axis.dilation, distance) & (tap < window.real_end)
            winner = (winner + tap * weight).wrapping()
        if not windows:
            inside = equal(index, builder.constant(I64, 0))
        return {"winners": select(inside, winner, -1).to(storage(self.winners))}
