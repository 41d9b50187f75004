"""Cuts a separable pass into several: an axis at a time, or a part of each window at a time."""

import math
from dataclasses import replace

from poolkit._problem.axis import Bins
from poolkit._problem.layout import dense_strides

from .access import Pooled, Taps
from .partial import Partial
from .rule import Rule
from .stencil import SCRATCH, BufferRef, Dim, Stencil

_ALIGN = 256

Store = list[tuple[BufferRef, tuple[int, ...]]]
"""Where some operands are: a place, and a stride for each dimension."""


class Scratch:
    """Hands out offsets from `size` on."""

    def __init__(self, size: int = 0) -> None:
        self.size = size

    def take(self, size: int) -> int:
        offset = self.size
        self.size += -(-size // _ALIGN) * _ALIGN
        return offset

    @staticmethod
    def slack(rule: Rule) -> int:
        """What aligning may add to an array of states: a gap a field, or a ping-pong buffer."""
        return max(len(rule.state), 2) * _ALIGN


def by_axis(stencil: Stencil, scratch: Scratch, borrows: bool = False) -> list[Stencil]:
    """The last logical axis goes first, so that the first of tied elements still wins."""
    ranks = {n: dim.access.pooled.rank for n, dim in enumerate(stencil.dims) if dim.access}
    shape, steps = [dim.sources for dim in stencil.dims], []
    for number in sorted(ranks, key=lambda n: -ranks[n]):
        dims = [Dim(n, n, (), None, dim.pooled) for n, dim in zip(shape, stencil.dims, strict=True)]
        dims[number] = stencil.dims[number]
        steps.append(dims)
        shape = [dim.targets for dim in dims]
    shapes = [[dim.targets for dim in dims] for dims in steps[:-1]]
    stores = _alternating(stencil, shapes, scratch, borrows)
    passes = zip(steps, [None, *stores], [*stores, None], strict=True)
    return [_partial_pass(stencil, dims, taken, given) for dims, taken, given in passes]


def _alternating(
    stencil: Stencil, shapes: list[list[int]], scratch: Scratch, borrows: bool
) -> list[Store]:
    """Two buffers take turns, and if it `borrows` the results' memory is one where that will do."""
    most = max(map(math.prod, shapes))
    results = [operand for operand in stencil.at_target if operand.role == "result"]
    offsets: dict[tuple[int, int], int] = {}
    stores = []
    for turn, shape in enumerate(reversed(shapes)):
        store = []
        for field, type in enumerate(stencil.rule.state):
            lent = results[field : field + 1] if borrows and turn % 2 else []
            if lent and lent[0].size == type.size and stencil.shape(lent[0]) == shape:
                store += _store(stencil, [lent[0].name])
                continue
            if (turn % 2, field) not in offsets:
                offsets[turn % 2, field] = scratch.take(most * type.size)
            store.append(_in_scratch(offsets[turn % 2, field], shape, type.size))
        stores.append(store)
    return stores[::-1]


def split_reduction(stencil: Stencil, number: int, parts: int, scratch: Scratch) -> list[Stencil]:
    """One leg folds so many `parts` of each window along dimension `number`, and one joins them."""
    dim = stencil.dims[number]
    assert isinstance(dim.access, Taps)
    count, rank = dim.targets * parts, dim.access.pooled.rank
    access = replace(dim.access, parts=parts, part=-(-dim.length // parts))
    first = list(stencil.dims)
    first[number] = replace(dim, targets=count, access=access)
    second = [Dim(d.targets, d.targets, (), None, d.pooled) for d in stencil.dims]
    gather = Taps(Pooled.of(Bins(count, dim.targets), rank), numbered=False)
    second[number] = replace(dim, sources=count, access=gather)
    shape = [d.targets for d in first]
    store = [
        _in_scratch(scratch.take(math.prod(shape) * type.size), shape, type.size)
        for type in stencil.rule.state
    ]
    return [
        _partial_pass(stencil, first, None, store),
        _partial_pass(stencil, second, store, None, ordered=False),
    ]


def _in_scratch(offset: int, shape: list[int], itemsize: int) -> tuple[BufferRef, tuple[int, ...]]:
    return BufferRef(SCRATCH, offset), dense_strides(shape, range(len(shape)), itemsize)


def _store(stencil: Stencil, names: list[str]) -> Store:
    return [(stencil.refs[stencil.number(name)], tuple(stencil.strides(name))) for name in names]


def _partial_pass(
    stencil: Stencil,
    dims: list[Dim],
    taken: Store | None,
    given: Store | None,
    ordered: bool = True,
) -> Stencil:
    """`stencil` over `dims`, with states in the place of its own sources or results."""
    rule = stencil.rule
    whole = rule if isinstance(rule, Partial) else Partial(rule, takes=False, gives=False)
    leg = Partial(
        whole.rule,
        whole.takes or bool(taken),
        whole.gives or bool(given),
        whole.ordered and ordered,
    )
    store = (taken or _store(stencil, [operand.name for operand in stencil.sources])) + (
        given or _store(stencil, [operand.name for operand in stencil.at_target])
    )
    dims = [
        replace(
            dim,
            strides=tuple(strides[number] for _, strides in store),
            pooled=dim.pooled if rule.needs_windows else None,
        )
        for number, dim in enumerate(dims)
    ]
    return Stencil(
        leg, tuple(dims), tuple(place for place, _ in store), stencil.align
    ).canonicalised()
