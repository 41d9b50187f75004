"""The CPU's cost model, which picks the tile that shares most work and fits the registers."""

import itertools
from collections.abc import Iterator

from poolkit._ir.target import Target
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import count_ops, power_of_two_up_to, unrolled, unrolls
from poolkit._tiles.splits import Split

from .kernel import LINE

_CELL_COUNTS = (1, 2, 3, 4, 6, 8)
_WHOLE_LINE_COUNTS = (12, 16, 20, 24, 32)

# A tile's cost rises steeply once its code has more operations than this.
_MAX_CODE = 360

# On longer dimensions a last partial tile hardly matters, and all sizes get the same tile.
_SHORT_DIM = 32

# Neighbouring rows of up to this many bytes count as one stream from memory.
_NARROW_BYTES = 160

# A gradient that gathers from more windows has no registers to spare.
_FEW_GATHERED = 9

# From these on, a pass that only repeats rows pays for its scratch.
_FEWEST_REPEATS, _FEWEST_IN_A_ROW = 3, 16

# On Zen 5, prefetching this far ahead halved the time of global and adaptive pooling from memory.
_AHEAD_BYTES, _MOST_AHEAD_BYTES = 16 << 10, 128 << 10

# A single stream of fewer bytes is likely cached, and on Zen 5 prefetching then costs a quarter.
CACHED_STREAM = 16 << 20

# Measured on Zen 5. Windows of longer strides are read as runs of taps.
_MOST_SHUFFLED_STRIDE, _LEAST_SHUFFLED_SIDE, _LEAST_SHUFFLED_TAPS = 8, 128, 16


def native_lanes(stencil: Stencil, isa: Target) -> int:
    """The lanes of a register that holds the rule's state."""
    state = stencil.rule.state
    return isa.vector_bytes // (state[0].size if state else max(stencil.operands[0].size, 4))


def _state_registers(stencil: Stencil, isa: Target, lanes: int) -> int:
    """The vector registers that one state of `lanes` lanes takes."""
    return sum(-(-type.size * lanes // isa.vector_bytes) for type in stencil.rule.state) or 1


def _most_cells(stencil: Stencil, index: int) -> int:
    """The most cells that a tile should have along a dimension.

    Each row of a tile is a stream from memory, and only shared work pays for more streams.
    On Zen 3, tiles of 4 x 4 pixels ran at half the speed of columns of 2, channels last.
    """
    dim, inner = stencil.dims[index], stencil.dims[index + 1 :]
    assert dim.access
    if dim.overlap > 3 or abs(dim.strides[0]) <= _NARROW_BYTES:
        return 8
    if not any(other.access for other in inner):
        return 1
    return max(2 ** (dim.overlap - 1) // dim.access.cell, 1)


def planes_ahead(stencil: Stencil, operand: Operand, planes: int) -> int:
    """The elements by which to prefetch ahead of a tile that goes through `planes` side by side."""
    tile = planes * stencil.strides(operand.name)[0] if planes > 1 else 0
    return (tile if _AHEAD_BYTES < tile <= _MOST_AHEAD_BYTES else _AHEAD_BYTES) // operand.size


def aliases(dim: Dim) -> bool:
    """Whether the sources along a dimension lie in so few of the cache's sets as to fill them."""
    return bool(dim.strides[0] % 1024 == 0)


def vectors_per_line(stencil: Stencil, lanes: int) -> int:
    """The vectors with which a tile uses all of a cache line at once, if it has the registers."""
    rule = stencil.rule
    if (
        lanes == 1
        or len(rule.state) != 1
        or (not rule.associative and stencil.overlap > _FEW_GATHERED)
    ):
        return 1
    return max(LINE // (lanes * rule.state[0].size), 1)


def is_crowded(stencil: Stencil) -> bool:
    """Whether one pass an axis beats a single pass, even through main memory."""
    return stencil.overlap > 49 or max(dim.overlap for dim in stencil.dims) > 12


def shuffles_bytes(stencil: Stencil) -> bool:
    """Whether strided windows take rows of bytes apart, at a step that no one instruction serves.

    It is then quicker to reduce across the rows first, which leaves fewer and changes no integer.
    """
    rule, dims = stencil.rule, [stencil.dims[dim] for dim in stencil.windowed]
    exact = rule.associative and not rule.numbering and all(t.kind != "float" for t in rule.state)
    short = all(unrolls(dim) and dim.access and dim.access.forward for dim in dims)
    if not (exact and short and len(dims) == 2 and stencil.sources[0].size == 1):
        return False
    pixel, strides = dims[1].strides[0], [dim.windows.stride for dim in dims]
    odd = pixel in (1, 3) and (pixel * strides[1]).bit_count() > 1
    strided = all(1 < stride <= _MOST_SHUFFLED_STRIDE for stride in strides)
    large = min(dim.sources for dim in dims) >= _LEAST_SHUFFLED_SIDE
    return odd and strided and large and stencil.volume >= _LEAST_SHUFFLED_TAPS


def repeats_rows(stencil: Stencil) -> bool:
    """Whether this is a gradient of bins in which one row, once worked out, serves several."""
    rows, inner = stencil.dims[stencil.windowed[-2]], stencil.dims[-1]
    if not inner.access or inner.access.forward or inner.access.periodic:
        return False
    is_wide = inner.targets >= _FEWEST_IN_A_ROW
    return bool(is_wide and rows.targets >= _FEWEST_REPEATS * rows.sources)


def is_short_line(stencil: Stencil) -> bool:
    """Whether one tile can take all of the only pooled dimension, and so have no borders."""
    if len(stencil.windowed) != 1:
        return False
    dim = stencil.dims[stencil.windowed[0]]
    return unrolls(dim) and dim.overlap > 3 and dim.targets <= _WHOLE_LINE_COUNTS[-1]


def _candidates(stencil: Stencil, index: int, grows: bool) -> Iterator[Split]:
    if unrolls(stencil.dims[index]):
        cells = Split("unrolled").tiles(stencil.dims[index])
        most = min(_most_cells(stencil, index), cells) if grows else 1
        yield from (unrolled(stencil.dims[index], count) for count in _CELL_COUNTS if count <= most)
        if is_short_line(stencil) and cells > _CELL_COUNTS[-1]:
            yield Split("unrolled", next(count for count in _WHOLE_LINE_COUNTS if count >= cells))
    yield Split()


def cheapest_splits(
    stencil: Stencil, isa: Target, lanes: int, given: dict[int, Split]
) -> tuple[Split, ...]:
    """A split for each dimension, some of them `given`.

    Of the other pooled dimensions, only the last three may unroll, and the last two have tiles of
    several cells.
    """
    free = [index for index in stencil.windowed if index not in given]
    options = [
        list(_candidates(stencil, n, n in free[-2:])) if n in free else [given.get(n, Split())]
        for n in range(len(stencil.dims))
    ]
    if len(free) > 3:
        options = [each if n in free[-3:] else each[-1:] for n, each in enumerate(options)]
    size, rule = _state_registers(stencil, isa, lanes), stencil.rule
    if rule.numbering:
        combine_cost = 3
    elif rule.idempotent:
        combine_cost = 2
    else:
        combine_cost = 1

    def cost(splits: tuple[Split, ...]) -> float:
        counts = count_ops(stencil, splits)
        work = 10 + 20 * counts.iterations + 2 * counts.reads + combine_cost * counts.combines
        for split, dim in zip(splits, stencil.dims, strict=True):
            if dim.targets < _SHORT_DIM and split.tiles(dim) > 1:
                work *= split.tiles(dim) * split.width(dim) / dim.targets
        spills = max(counts.live * size / isa.registers, 1) ** 0.5
        excess = max(counts.code * rule.code_size * size**0.5 / _MAX_CODE, 1) ** 4
        return float((work / counts.targets + 4) * spills * excess + counts.code / 200)

    return min(itertools.product(*options), key=cost)


def vectors_per_loop(stencil: Stencil, isa: Target, lanes: int, available: int) -> int:
    """How many vectors one loop should carry, to share its overhead and hide latency."""
    fitting = isa.registers // 2 // _state_registers(stencil, isa, lanes)
    return power_of_two_up_to(min(fitting, available, 8 // stencil.rule.code_size))
