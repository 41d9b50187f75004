"""Splits an associative pass into several: an axis at a time, or a part of a window at a time."""

import math
from dataclasses import replace
from typing import NamedTuple

from poolkit._problem.axis import Bins, Windows
from poolkit._problem.layout import dense_strides

from .access import Access, Pooled, Taps, TransposedTaps
from .partial import Partial
from .rule import Operand, Rule
from .stencil import SCRATCH, BufferRef, Dim, Stencil

_ALIGN = 256
# A long part is a multiple of this, so that it is whole vectors.
_PART_LANES = 16


class _Strided(NamedTuple):
    """Where an operand is, with its stride along each dimension."""

    ref: BufferRef
    strides: tuple[int, ...]


class Scratch:
    """An allocator of aligned offsets into scratch memory, from `size` on.

    The memory's own address is a multiple of `align`.
    """

    def __init__(self, size: int = 0, align: int = 1) -> None:
        self.size, self._align = size, align

    def take(self, size: int) -> int:
        """The offset of `size` fresh bytes."""
        offset = self.size
        self.size += -(-size // _ALIGN) * _ALIGN
        return offset

    def ref(self, size: int) -> BufferRef:
        """The start of `size` fresh bytes."""
        return BufferRef(SCRATCH, self.take(size), self._align)

    @staticmethod
    def slack(rule: Rule) -> int:
        """What aligning may add to an array of states: a gap a field, or a ping-pong buffer."""
        return max(len(rule.state), 2) * _ALIGN


def by_axis(
    stencil: Stencil, scratch: Scratch, borrows: bool = False, outermost_first: bool = False
) -> list[Stencil]:
    """One pass for each windowed dimension, not yet canonicalised.

    If it `borrows`, states may wait in the memory of the stencil's results. Only a rule with no
    winners may go through the dimensions `outermost_first`.
    """
    ranks = {dim: each.access.pooled.rank for dim, each in enumerate(stencil.dims) if each.access}
    shape, loops = [dim.sources for dim in stencil.dims], []
    # The last logical axis goes first, so that the first of tied elements still wins.
    for reduced in ranks if outermost_first else sorted(ranks, key=lambda dim: -ranks[dim]):
        dims = _pointwise_dims(stencil, shape)
        dims[reduced] = stencil.dims[reduced]
        loops.append(dims)
        shape = [dim.targets for dim in dims]
    shapes = [[dim.targets for dim in dims] for dims in loops[:-1]]
    states = _ping_pong(stencil, shapes, scratch, borrows)
    passes = zip(loops, [None, *states], [*states, None], strict=True)
    return [_partial_pass(stencil, dims, read, written) for dims, read, written in passes]


def _ping_pong(
    stencil: Stencil, shapes: list[list[int]], scratch: Scratch, borrows: bool
) -> list[list[_Strided]]:
    """For each of `shapes`, where each field of its states lies. Two buffers a field alternate."""
    most = max(map(math.prod, shapes))
    results = [operand for operand in stencil.at_target if operand.role == "result"]
    buffers: dict[tuple[int, int], BufferRef] = {}
    states = []
    for from_end, shape in enumerate(reversed(shapes)):
        side, fields = from_end % 2, []
        for field, type in enumerate(stencil.rule.state):
            # The last pass reads side 0 while it writes the results, so only side 1 can borrow.
            lent = results[field] if borrows and side == 1 and field < len(results) else None
            if lent and lent.size == type.size and stencil.shape(lent) == shape:
                fields.append(_in_place(stencil, lent))
                continue
            if (side, field) not in buffers:
                buffers[side, field] = scratch.ref(most * type.size)
            fields.append(_in_scratch(buffers[side, field], shape, type.size))
        states.append(fields)
    return states[::-1]


def split_reduction(stencil: Stencil, dim: int, parts: int, scratch: Scratch) -> list[Stencil]:
    """A pass that reduces so many `parts` of each window along `dim`, and one that joins them."""
    whole = stencil.dims[dim]
    assert isinstance(whole.access, Taps)
    count, rank = whole.targets * parts, whole.access.pooled.rank
    part = -(-whole.length // parts)
    if part >= _PART_LANES**2:
        part += -part % _PART_LANES
    access = replace(whole.access, parts=parts, part=part)
    first = list(stencil.dims)
    first[dim] = replace(whole, targets=count, access=access)
    second = _pointwise_dims(stencil, [each.targets for each in stencil.dims])
    joining = Taps(Pooled.of(Bins(count, whole.targets), rank), numbered=False)
    second[dim] = replace(whole, sources=count, access=joining)
    shape = [each.targets for each in first]
    states = [
        _in_scratch(scratch.ref(math.prod(shape) * type.size), shape, type.size)
        for type in stencil.rule.state
    ]
    return [
        _partial_pass(stencil, first, None, states).canonicalised(),
        _partial_pass(stencil, second, states, None, ordered=False).canonicalised(),
    ]


def read_once(stencil: Stencil, scratch: Scratch) -> list[Stencil]:
    """A pass that stores each source's state, and one that reduces those."""
    shape = [dim.sources for dim in stencil.dims]
    (states,) = _ping_pong(stencil, [shape], scratch, borrows=False)
    return [
        _partial_pass(stencil, _pointwise_dims(stencil, shape), None, states).canonicalised(),
        _partial_pass(stencil, list(stencil.dims), states, None).canonicalised(),
    ]


def transposed_stages(windows: Windows) -> list[Access]:
    """Backward accesses that together are the windows' own, and of which only one overlaps.

    The outputs are spread out to a stride of 1, where the gradient is a forward access. That works
    on blocks of inputs which share all their windows, and a last stage repeats each block's result.
    """
    block = math.gcd(windows.window, windows.stride) if windows.dilation == 1 else 1
    stride, (before, rest) = windows.stride // block, divmod(windows.before, block)
    blocks, spread = -(-(windows.size + rest) // block), (windows.out - 1) * stride + 1
    middle = Windows(blocks, spread, windows.window // block, 1, windows.dilation, before)
    stages: list[Access] = [Taps(Pooled.of(middle.mirrored(), 0))]
    if stride > 1:
        stages.insert(0, TransposedTaps(Pooled.of(Windows(spread, windows.out, 1, stride), 0)))
    if block > 1:
        repeats = Windows(windows.size, blocks, block, block, before=rest)
        stages.append(TransposedTaps(Pooled.of(repeats, 0)))
    return stages


def in_stages(stencil: Stencil, dim: int, stages: list[Access], scratch: Scratch) -> list[Stencil]:
    """One pass for each of the accesses that together are the only one, along `dim`."""
    loops = []
    for access in stages:
        dims, sizes = list(stencil.dims), (access.axis.size, access.axis.out)
        sources, targets = sizes if access.forward else sizes[::-1]
        dims[dim] = replace(dims[dim], sources=sources, targets=targets, access=access)
        loops.append(dims)
    shapes = [[each.targets for each in dims] for dims in loops[:-1]]
    states = _ping_pong(stencil, shapes, scratch, borrows=False)
    passes = zip(loops, [None, *states], [*states, None], strict=True)
    return [_partial_pass(stencil, *each).canonicalised() for each in passes]


def _pointwise_dims(stencil: Stencil, shape: list[int]) -> list[Dim]:
    """The stencil's dimensions over `shape`, with none of them reduced and no strides yet."""
    return [Dim(n, n, (), None, dim.pooled) for n, dim in zip(shape, stencil.dims, strict=True)]


def _in_scratch(ref: BufferRef, shape: list[int], itemsize: int) -> _Strided:
    return _Strided(ref, dense_strides(shape, range(len(shape)), itemsize))


def _in_place(stencil: Stencil, operand: Operand) -> _Strided:
    return _Strided(stencil.ref(operand.name), tuple(stencil.strides(operand.name)))


def _partial_pass(
    stencil: Stencil,
    dims: list[Dim],
    read: list[_Strided] | None,
    written: list[_Strided] | None,
    ordered: bool = True,
) -> Stencil:
    """`stencil` over `dims`, with states `read` for its sources and `written` for its results."""
    rule = stencil.rule
    whole = rule if isinstance(rule, Partial) else Partial(rule, False, False)
    partial = Partial(
        whole.rule,
        reads_state=whole.reads_state or bool(read),
        writes_state=whole.writes_state or bool(written),
        ordered=whole.ordered and ordered,
    )
    sources = read or [_in_place(stencil, operand) for operand in stencil.sources]
    at_target = written or [_in_place(stencil, operand) for operand in stencil.at_target]
    operands = sources + at_target + [_in_place(stencil, each) for each in stencil.uniforms]
    strided = [
        replace(
            each,
            strides=tuple(operand.strides[dim] for operand in operands),
            pooled=each.pooled if rule.needs_windows else None,
        )
        for dim, each in enumerate(dims)
    ]
    refs = tuple(operand.ref for operand in operands)
    return Stencil(partial, tuple(strided), refs)
