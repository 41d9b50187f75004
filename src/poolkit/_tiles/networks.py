"""Comparison networks that select ranks from the overlapping windows of a tile.

What all the windows share is sorted once. The tile is then halved again and again, and each half
merges in what its own windows share, having dropped the elements that can no longer have a wanted
rank. This is the hierarchical tiling of arXiv 2507.19926, after Adams (2021).
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")
Point = tuple[int, ...]
Box = tuple[tuple[int, ...], ...]
"""A set of points, as its positions along each axis."""


class Span(NamedTuple):
    """One axis of a tile: so many `outputs`, and their windows."""

    outputs: int
    window: int
    stride: int = 1
    dilation: int = 1

    def taps(self, output: int) -> range:
        first = output * self.stride
        return range(first, first + self.window * self.dilation, self.dilation)

    def shared(self, outputs: range) -> tuple[int, ...]:
        """The positions that all these outputs read."""
        return tuple(sorted(set.intersection(*[set(self.taps(output)) for output in outputs])))


class Network(NamedTuple):
    """Numbered wires, in an order in which they can be computed.

    wires: each is an "input" and its point, or a "min" or "max" and its two wires.
    results: for each output of the tile, the wires of its wanted ranks.
    """

    wires: dict[int, tuple[str, Point]]
    results: dict[Point, list[int]]

    def run(
        self, load: Callable[[Point], Item], extreme: Callable[[str, Item, Item], Item]
    ) -> dict[Point, list[Item]]:
        items: dict[int, Item] = {}
        for wire, (operation, operands) in self.wires.items():
            if operation == "input":
                items[wire] = load(operands)
            else:
                items[wire] = extreme(operation, items[operands[0]], items[operands[1]])
        return {output: [items[wire] for wire in wires] for output, wires in self.results.items()}


class _Wiring:
    """A network while it is built."""

    def __init__(self, spans: Sequence[Span], ranks: range) -> None:
        self.spans, self.ranks = spans, ranks
        self.wires: list[tuple[str, Point]] = []
        self.results: dict[Point, list[int]] = {}
        self._sorted: dict[Box, list[int]] = {}
        # For an axis and what a half shares along it, what the whole had shared.
        self._grew_from: dict[tuple[int, tuple[int, ...]], tuple[int, ...]] = {}

    def _add(self, operation: str, operands: Point) -> int:
        self.wires.append((operation, operands))
        return len(self.wires) - 1

    def _exchange(self, a: int, b: int) -> list[int]:
        return [self._add("min", (a, b)), self._add("max", (a, b))]

    def _merge(self, a: list[int], b: list[int]) -> list[int]:
        """Batcher's odd-even merge of two sorted lists of any lengths."""
        if not a or not b:
            return a + b
        if len(a) == len(b) == 1:
            return self._exchange(a[0], b[0])
        (first, *even), odd = self._merge(a[::2], b[::2]), self._merge(a[1::2], b[1::2])
        pairs = min(len(even), len(odd))
        middle = [wire for n in range(pairs) for wire in self._exchange(odd[n], even[n])]
        return [first, *middle, *odd[pairs:], *even[pairs:]]

    def sort(self, box: Box) -> list[int]:
        if not all(box):
            return []
        if box not in self._sorted:
            if all(len(positions) == 1 for positions in box):
                self._sorted[box] = [self._add("input", tuple(each[0] for each in box))]
            else:
                self._sorted[box] = self._merge(*map(self.sort, self._parts(box)))
        return self._sorted[box]

    def _parts(self, box: Box) -> tuple[Box, Box]:
        """Two parts of a box, chosen so that other boxes are likely to have them too."""
        for axis, positions in enumerate(box):
            if part := self._grew_from.get((axis, positions)):
                break
        else:
            axis = min((len(each), axis) for axis, each in enumerate(box) if len(each) > 1)[1]
            part = box[axis][: len(box[axis]) // 2]
        return _with(box, axis, part), _with(box, axis, _without(box[axis], part))

    def select(self, tile: tuple[range, ...], shared: Box, kept: list[int], dropped: int) -> None:
        """Finish a tile. `kept` is its `shared` box in order, less the `dropped` smallest."""
        unseen = math.prod(span.window for span in self.spans) - math.prod(map(len, shared))
        first = max(self.ranks.start - unseen, dropped)
        kept = kept[first - dropped : self.ranks.stop - dropped]
        if all(len(outputs) == 1 for outputs in tile):
            self.results[tuple(outputs[0] for outputs in tile)] = kept
            return
        axis = max(range(len(tile)), key=lambda axis: len(tile[axis]))
        middle = len(tile[axis]) // 2
        for half in tile[axis][:middle], tile[axis][middle:]:
            positions = self.spans[axis].shared(half)
            added = _without(positions, shared[axis])
            if added:
                self._grew_from[axis, positions] = shared[axis]
            merged = self._merge(kept, self.sort(_with(shared, axis, added)))
            self.select(_with(tile, axis, half), _with(shared, axis, positions), merged, first)


def _with(entries: tuple[Item, ...], axis: int, entry: Item) -> tuple[Item, ...]:
    return *entries[:axis], entry, *entries[axis + 1 :]


def _without(positions: tuple[int, ...], others: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(position for position in positions if position not in others)


@functools.lru_cache(64)
def network(spans: tuple[Span, ...], ranks: range) -> Network:
    """The network that gives these `ranks` of each window of a tile, with no wire to spare."""
    wiring, tile = _Wiring(spans, ranks), tuple(range(span.outputs) for span in spans)
    shared = tuple(span.shared(outputs) for span, outputs in zip(spans, tile, strict=True))
    wiring.select(tile, shared, wiring.sort(shared), 0)
    needed = set(itertools.chain(*wiring.results.values()))
    for wire, (operation, operands) in reversed(list(enumerate(wiring.wires))):
        if wire in needed and operation != "input":
            needed.update(operands)
    return Network({wire: wiring.wires[wire] for wire in sorted(needed)}, wiring.results)
