"""Picks a tile that shares the most work and still fits the vector registers."""

import itertools
from collections.abc import Iterator

from poolkit._ir.target import Target
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import count_ops, power_of_two_up_to, unrolled, unrolls
from poolkit._tiles.splits import Split

_COUNTS = (1, 2, 3, 4, 6, 8)
_WHOLE_LINES = (12, 16, 20, 24, 32)
_MAX_CODE = 360

# On longer dimensions a last partial tile hardly matters, and all sizes get the same tile.
_SHORT = 32

# Rows of up to this many bytes are one stream together.
_NARROW = 160


def native_lanes(stencil: Stencil, target: Target) -> int:
    """The lanes of a register that holds the rule's state."""
    state = stencil.rule.state
    return target.vector_bytes // (state[0].size if state else max(stencil.operands[0].size, 4))


def registers(stencil: Stencil, target: Target, lanes: int) -> int:
    """Of one state."""
    return sum(-(-type.size * lanes // target.vector_bytes) for type in stencil.rule.state) or 1


def _most_cells(stencil: Stencil, number: int) -> int:
    """Each row of a tile is a stream from memory, and only shared work pays for more streams.

    On Zen 3, tiles of 4 x 4 pixels ran at half the speed of columns of 2, channels last.
    """
    dim, inner = stencil.dims[number], stencil.dims[number + 1 :]
    assert dim.access
    if dim.overlap > 3 or abs(dim.strides[0]) <= _NARROW:
        return 8
    if not any(other.access for other in inner):
        return 1
    return max(2 ** (dim.overlap - 1) // dim.access.cell, 1)


def is_short_line(stencil: Stencil) -> bool:
    """Whether one tile can take all of the only pooled dimension, and so have no borders."""
    if len(stencil.windowed) != 1:
        return False
    dim = stencil.dims[stencil.windowed[0]]
    # Out of the cache, that many streams at such a pitch would evict each other.
    aliased = dim.strides[0] % 1024 == 0 and stencil.traffic > 1 << 20
    return unrolls(dim) and dim.overlap > 3 and dim.targets <= _WHOLE_LINES[-1] and not aliased


def _ways(stencil: Stencil, number: int, grows: bool) -> Iterator[Split]:
    if unrolls(stencil.dims[number]):
        cells = Split("unrolled").tiles(stencil.dims[number])
        most = min(_most_cells(stencil, number), cells) if grows else 1
        yield from (unrolled(stencil.dims[number], count) for count in _COUNTS if count <= most)
        if is_short_line(stencil) and cells > _COUNTS[-1]:
            yield Split("unrolled", next(count for count in _WHOLE_LINES if count >= cells))
    yield Split()


def cheapest_splits(
    stencil: Stencil, target: Target, lanes: int, given: dict[int, Split]
) -> tuple[Split, ...]:
    """Cuts for all dimensions, some of them `given`. Only the last two others get long tiles."""
    free = [number for number in stencil.windowed if number not in given]
    options = [
        list(_ways(stencil, n, n in free[-2:])) if n in free else [given.get(n, Split())]
        for n in range(len(stencil.dims))
    ]
    if len(free) > 3:
        options = [ways if n in free[-3:] else ways[-1:] for n, ways in enumerate(options)]
    size, rule = registers(stencil, target, lanes), stencil.rule
    step = 3 if rule.numbering else 2 if rule.idempotent else 1

    def cost(splits: tuple[Split, ...]) -> float:
        counted = count_ops(stencil, splits)
        work = 10 + 20 * counted.iterations + 2 * counted.reads + step * counted.combines
        for split, dim in zip(splits, stencil.dims, strict=True):
            if dim.targets < _SHORT and split.tiles(dim) > 1:
                work *= split.tiles(dim) * split.width(dim) / dim.targets
        spills = max(counted.live * size / target.registers, 1) ** 0.5
        excess = max(counted.code * rule.bulk * size**0.5 / _MAX_CODE, 1) ** 4
        return float((work / counted.targets + 4) * spills * excess + counted.code / 200)

    return min(itertools.product(*options), key=cost)


def vectors_per_loop(stencil: Stencil, target: Target, lanes: int, available: int) -> int:
    """How many vectors one loop should carry, to share its overhead and hide latency."""
    room = target.registers // 2 // registers(stencil, target, lanes)
    return power_of_two_up_to(min(room, available, 8 // stencil.rule.bulk))
