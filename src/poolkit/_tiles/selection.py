"""A tile of a whole-window rule, on either device."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._ir.values import Number, Value, all_of, ceil_div, minimum, unravel
from poolkit._rules.order import Element, QuantileTaps, Ranking, position
from poolkit._stencil.sites import Operands
from poolkit._stencil.stencil import Stencil

from .elements import Looped, Selected, Sorted, extreme, pooled_dims
from .networks import Network, Point, Span, network

# These keep a first call within about two seconds.
MOST_WIRES = 7000
_MOST_NETWORK_TAPS = 256
_MOST_SORTED_TAPS = 64
# Beside a network, only edges are sorted, so they get less code.
_MOST_SORTED_EDGE_TAPS = 27

# A small pass, such as a border's strip, is not worth compiling a large network for.
_FREE_WIRES = 1000
_TARGETS_A_WIRE = 16

# A larger tile must save this share of the work, since it also needs more registers.
_WORTHWHILE = 0.1


@dataclass(frozen=True)
class Selection:
    """How a tile of `outputs` along each dimension finds its results.

    If there are `ranks`, one network selects them from all the tile's windows, provided that none
    holds padding. Otherwise each window is on its own: sorted if it `sorts`, or else bisected.
    """

    outputs: tuple[int, ...]
    sorts: bool
    ranks: range | None = None

    @staticmethod
    def of(
        stencil: Stencil,
        tiled: Sequence[int],
        longest: int,
        most_wires: int = MOST_WIRES,
        targets: int = 0,
    ) -> "Selection":
        """The cheapest, with at most `longest` outputs along each of the `tiled` dimensions.

        Its code serves the stencil's targets, or so many `targets` if it runs again and again.
        """
        rule, volume = stencil.rule, stencil.volume
        single = (1,) * len(stencil.dims)
        regular = all(stencil.dims[dim].regular for dim in stencil.windowed)
        best = Selection(single, regular and volume <= _MOST_SORTED_TAPS)
        # The gradient's search for taps is written out for every output.
        most = _MOST_SORTED_TAPS if isinstance(rule, QuantileTaps) else _MOST_NETWORK_TAPS
        if not (isinstance(rule, Ranking) and regular and volume <= most) or rule.leaves_out:
            return best
        lower, upper, _ = position(rule.q, rule.method, volume)
        least = math.inf
        allowed = min(max((targets or stencil.targets) // _TARGETS_A_WIRE, _FREE_WIRES), most_wires)
        for lengths in _tile_shapes(len(tiled), 2 if isinstance(rule, QuantileTaps) else longest):
            along = dict(zip(tiled, lengths, strict=True))
            if any(
                n > min(stencil.dims[d].targets, stencil.dims[d].overlap + 1)
                for d, n in along.items()
            ):
                continue
            outputs = tuple(along.get(dim, 1) for dim in range(len(single)))
            tile = Selection(outputs, volume <= _MOST_SORTED_EDGE_TAPS, range(lower, upper + 1))
            wires = len(tile.network(stencil).wires)
            if wires > allowed:
                break
            if wires / math.prod(outputs) < least * (1 - _WORTHWHILE):
                best, least = tile, wires / math.prod(outputs)
        return best

    @property
    def loops(self) -> bool:
        """Whether its code is the same for windows of any size."""
        return not (self.ranks or self.sorts)

    @property
    def method(self) -> str:
        return "shared network" if self.ranks else "sorted" if self.sorts else "looped"

    def network(self, stencil: Stencil) -> Network:
        assert self.ranks
        return network(self._spans(stencil), self.ranks)

    def _spans(self, stencil: Stencil) -> tuple[Span, ...]:
        axes = {dim: stencil.dims[dim].windows for dim in pooled_dims(stencil)}
        return tuple(
            Span(self.outputs[dim], axis.window, axis.stride, axis.dilation)
            for dim, axis in axes.items()
        )

    def operations(self, stencil: Stencil) -> int:
        """Roughly the instructions of one tile."""
        if self.ranks:
            return len(self.network(stencil).wires)
        return stencil.volume * (16 if self.sorts else 24 * stencil.sources[0].size)

    def grid(self, stencil: Stencil) -> list[Number]:
        """The tiles along each dimension."""
        pairs = zip(stencil.dims, self.outputs, strict=True)
        return [ceil_div(dim.targets, outputs) for dim, outputs in pairs]

    def emit(self, operands: Operands, tile: Sequence[Value], inside: Sequence[int] = ()) -> None:
        """Emit one tile of the `grid`. Along the dimensions `inside`, it meets no padding."""
        builder, dims = operands.frame.builder, operands.stencil.dims
        # A last tile moves back, and so writes some results a second time.
        first = [
            minimum(index * outputs, dim.targets - outputs) if outputs > 1 else index
            for index, outputs, dim in zip(tile, self.outputs, dims, strict=True)
        ]

        def one(number: Value) -> None:
            at = [a + b for a, b in zip(first, unravel(number, self.outputs), strict=True)]
            (Sorted if self.sorts else Looped)(operands, at, inside).store()

        def one_by_one() -> None:
            builder.loop(0, math.prod(self.outputs), one)

        full = []
        for dim, pooled in pooled_dims(operands.stencil).items():
            if self.ranks and not (pooled.all_real or dim in inside):
                axis = dims[dim].windows
                end = axis.start(first[dim] + (self.outputs[dim] - 1)) + axis.span
                full += [axis.start(first[dim]) >= 0, end <= axis.size]
        shares = all_of(full) if self.ranks else False
        builder.choose(shares, lambda: self._emit_network(operands, first), one_by_one)

    def _emit_network(self, operands: Operands, first: list[Number]) -> None:
        corner, spans = Looped(operands, first), self._spans(operands.stencil)

        @functools.cache
        def load(point: Point) -> Value:
            windows = zip(corner.windows.items(), point, strict=True)
            return corner.read({dim: window.start + n for (dim, window), n in windows}).value

        for output, found in self.network(operands.stencil).run(load, extreme).items():
            along = dict(zip(corner.windows, output, strict=True))
            points = itertools.product(*map(Span.taps, spans, output))
            elements = [Element(load(point), True, tap) for tap, point in enumerate(points)]
            at = [start + along.get(dim, 0) for dim, start in enumerate(first)]
            Selected(operands, at, elements, found).store()


def _tile_shapes(rank: int, longest: int) -> list[tuple[int, ...]]:
    """From one output up, doubling each dimension in turn."""
    shapes = [(1,) * rank]
    for step in range(rank * (longest.bit_length() - 1)):
        shapes.append(tuple(n * 2 if dim == step % rank else n for dim, n in enumerate(shapes[-1])))
    return shapes
