"""From an index in the plane to the number of a tap in the window."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import storage
from poolkit._ir.values import I64, U64, Number, Value, equal, select
from poolkit._problem.dtypes import INT64
from poolkit._stencil.access import Window, tap_weights
from poolkit._stencil.rule import Operand, Output, pointwise
from poolkit._stencil.sites import Site

from .elementwise import Elementwise
from .unpool import Plane


@dataclass(frozen=True)
class TapOfIndex(Elementwise):
    """Each output's winner as the max's gradient reads it, or -1 for an index outside the window.

    Winners may be kept for groups of axes, innermost first, each of which begins at one of the
    `first_ranks`. The last group's go to `output`. An `inner` group's belong to a row of x, so they
    are scattered to the row that the index names; outputs that name one row write the same number.

    A `large` plane has 2**30 elements or more.
    """

    output: Output
    large: bool
    first_ranks: tuple[int, ...] = (0,)
    inner: tuple[Plane, ...] = ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        planes = [plane.operand for plane in self.inner]
        return pointwise("indices", INT64), *planes, self.output.operand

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
        if not windows:
            inside = equal(index, builder.constant(I64, 0))
        rest, winners, rows = select(inside, index.to(builder.index_type), 0), [], []
        for first_rank in self.first_ranks:
            group = [window for window in windows if window.pooled.rank >= first_rank]
            windows = windows[: len(windows) - len(group)]
            winner, rest, found = _split(rest, group, is_outermost=not windows)
            inside &= found
            winners.append(winner)
            rows.append(rest)
        for plane, row, winner in zip(self.inner, rows, winners, strict=False):
            with builder.when(inside & site.inside):
                plane.locate(site, row).store(winner.to(storage(plane.dtype)))
        return {self.output.name: select(inside, winners[-1], -1).to(storage(self.output.dtype))}


def _split(index: Value, group: list[Window], is_outermost: bool) -> tuple[Value, Value, Number]:
    """An index's tap in these windows, its part outside their axes, and whether it has a tap."""
    winner, found = index.builder.index(0), True
    weights = tap_weights([window.pooled for window in group], "window")
    for window, weight in reversed(list(zip(group, weights, strict=True))):
        axis, position = window.pooled.axis, index
        if is_outermost and window is group[0]:
            index = index.builder.index(0)
        else:
            index = position // axis.size
            position -= index * axis.size
        distance = (position - window.start).wrapping()
        tap = select(distance < 0, 0, distance) // axis.dilation
        found &= equal(tap * axis.dilation, distance) & (tap < window.real_end)
        winner = (winner + tap * weight).wrapping()
    return winner, index, found
