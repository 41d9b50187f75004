"""A register tile: the targets that one thread computes together.

A schedule says how each dimension is split and where operands are; the rule does the arithmetic.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from poolkit._ir.builder import State
from poolkit._ir.values import Number, all_of, shuffle
from poolkit._stencil.access import tap_weights
from poolkit._stencil.rule import Rule
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Dim, Stencil

from .pivots import pivot_of
from .walks import Pointwise, Slots, States, TileOps, Unrolled, Walk


class Tile:
    """The emitter of one tile, given a walk for each dimension of the stencil."""

    def __init__(self, operands: Operands, walks: Sequence[Walk]) -> None:
        self._operands, self._rule, dims = operands, operands.stencil.rule, operands.stencil.dims
        self._order = fold_order(operands.stencil)
        self._walks = [walks[n] for n in self._order]
        self._weights = [tap_weight(operands.stencil, dims[n]) for n in self._order]
        identity = self._rule.identity(operands.frame.builder)
        self._identity = tuple(value.broadcast(operands.lanes) for value in identity)
        self._pivot = pivot_of(operands, walks)

    def run(self) -> None:
        """Emit the whole tile, with its stores."""
        for at, state in self.states():
            self._operands.store(
                at, self._rule.finish(state, Site(self._operands, at, self._pivot))
            )

    def states(self) -> Iterator[tuple[list[Index], State]]:
        """Yield each target with its final state, as early as possible to free registers."""
        for slots, state in self._reduce([]) if self._rule.associative else self._gather():
            yield self._target(slots), state

    def _in_memory_order(self, points: list[Index]) -> list[Index]:
        return [points[self._order.index(n)] for n in range(len(points))]

    def _target(self, slots: Slots) -> list[Index]:
        pairs = zip(self._walks, slots, strict=True)
        return self._in_memory_order([walk.targets[slot] for walk, slot in pairs])

    def _identities(self, level: int) -> States:
        slots = [range(len(walk.targets)) for walk in self._walks[level:]]
        return dict.fromkeys(itertools.product(*slots), self._identity)

    def _read(self, points: list[Index]) -> State:
        return self._rule.read(Site(self._operands, self._in_memory_order(points), self._pivot))

    def _reduce(self, outer: list[Index]) -> Iterator[tuple[Slots, State]]:
        """Emit an associative rule, one dimension at a time, inside the sources `outer`."""
        level = len(outer)
        if level == len(self._walks):
            yield (), self._read(outer)
            return
        ops = TileOps(self._rule, self._identities(level + 1), self._weights[level])
        folds = self._walks[level].reduce(lambda at: dict(self._reduce([*outer, at])), ops)
        for slot, states in folds:
            for slots, state in states.items():
                yield (slot, *slots), state

    def _gather(self) -> Iterator[tuple[Slots, State]]:
        """Emit any other rule, one (source, target) pair at a time."""
        rule, identities = self._rule, self._identities(0)
        pointwise = {
            slots: rule.pointwise(Site(self._operands, self._target(slots))) for slots in identities
        }

        steps: list[tuple[list[Index], list[tuple[Slots, Number]]]] = []
        # Without loops the order is free, and a CPU's compiler keeps to the one that it is given.
        in_turn = not self._operands.frame.builder.target.is_gpu and all(
            isinstance(walk, Unrolled | Pointwise) for walk in self._walks
        )

        def take(carried: States, at: list[Index], readers: list[tuple[Slots, Number]]) -> States:
            item, valid = self._read(at), all_of([point.valid for point in at])
            if valid is False:
                return carried
            item = item if valid is True else rule.mask(item, valid)
            return carried | {
                slots: rule.gather(carried.get(slots), item, tap_index, pointwise[slots])
                for slots, tap_index in readers
            }

        def visit(
            carried: States, outer: list[Index], readers: list[tuple[Slots, Number]]
        ) -> States:
            level = len(outer)
            if level == len(self._walks) and in_turn:
                steps.append((outer, readers))
                return carried
            if level == len(self._walks):
                return take(carried, outer, readers)

            def visit_source(carried: States, at: Index, taps: list[tuple[int, Number]]) -> States:
                extended = [
                    ((*slots, slot), tap_index + tap * self._weights[level])
                    for slots, tap_index in readers
                    for slot, tap in taps
                ]
                return visit(carried, [*outer, at], extended)

            return self._walks[level].visit(
                carried, lambda carried: identities | carried, visit_source
            )

        carried, done = visit({}, [], [((), 0)]), 0
        ends = {slots: n for n, (_, readers) in enumerate(steps, 1) for slots, _ in readers}
        for slots, identity in identities.items():
            while done < ends.get(slots, 0):
                carried, done = take(carried, *steps[done]), done + 1
            yield slots, carried.get(slots, identity)


def fold_order(stencil: Stencil) -> list[int]:
    """The dimensions in the order in which their loops nest, outermost first.

    Pooled axes nest in logical order whatever the strides, so that the first of a tie wins.
    """
    ranks = [dim.access.pooled.rank if dim.access else math.inf for dim in stencil.dims]
    return sorted(range(len(ranks)), key=ranks.__getitem__)


def tap_weight(stencil: Stencil, dim: Dim) -> Number:
    """What one tap along `dim` adds to a winner's index."""
    if not (dim.access and dim.access.numbered and dim.pooled and stencil.rule.numbering):
        return 0
    pooled = sorted([d.pooled for d in stencil.dims if d.pooled], key=lambda entry: entry.rank)
    ranks = [entry.rank for entry in pooled]
    return tap_weights(pooled, stencil.rule.numbering)[ranks.index(dim.pooled.rank)]


def merge_lanes(rule: Rule, state: State) -> State:
    """Reduce the states in a vector's lanes to one: a horizontal reduction."""
    while (half := state[0].lanes // 2) > 0:
        low, high = (
            tuple(shuffle([field], list(range(first, first + half))) for field in state)
            for first in (0, half)
        )
        state = rule.merge(low, high)
    return state
