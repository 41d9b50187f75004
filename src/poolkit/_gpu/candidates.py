"""The tiles that are worth a look."""

import itertools
from collections.abc import Iterator

from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import OpCounts, count_ops, shares_loop, slides, unrolled, unrolls
from poolkit._tiles.splits import Split

from .kernel import Chip

Splits = tuple[Split, ...]

_COUNTS = (1, 2, 3, 4, 5, 7, 8, 10, 14, 16)
_FEW_COUNTS = (1, 2, 4)
_LONG_COUNTS = (1, 2, 4, 7, 14)
_SLIDING_COUNTS = (8, 15, 31)

# Counts that divide a dimension matter only where it is short.
_SHORT = 128

# Either takes about a second and a half to compile. Loads at 64-bit indices count fourfold.
_MAX_CODE = 2400
_MAX_LOADS = 512


def _usual_count(stencil: Stencil, dim: Dim) -> int:
    """Neighbouring threads lie along the innermost dimension, and tiles across it."""
    if dim is stencil.dims[stencil.windowed[-1]]:
        return 1 if dim.overlap <= 3 else 7
    return 4 if len(stencil.windowed) == 2 else 2


def is_usual(stencil: Stencil, splits: Splits) -> bool:
    """Whether it is the tile that all sizes of a layer get unless another is clearly better."""
    pairs = zip(stencil.dims, splits, strict=True)
    return all(c.count == _usual_count(stencil, dim) for dim, c in pairs if c.walk == "unrolled")


def _ways(stencil: Stencil, dim: Dim, counts: tuple[int, ...]) -> Iterator[Split]:
    """The cuts of one pooled dimension."""
    assert dim.access
    if unrolls(dim):
        cells = Split("unrolled").tiles(dim)
        yield from (unrolled(dim, n) for n in [n for n in counts if n <= cells] or [1])
    if slides(stencil, dim) and dim.overlap > 12:
        most = min(dim.length // dim.access.step, dim.targets)
        yield from (Split("sliding", count, unroll=4) for count in _SLIDING_COUNTS if count <= most)
    if not unrolls(dim) or (dim.length > 9 and dim.overlap < 4):
        innermost = dim is stencil.dims[stencil.windowed[-1]]
        yield Split(unroll=(8 if dim.length >= 32 else 4) if innermost and dim.length >= 4 else 1)
        if shares_loop(dim):
            yield from (Split(count=count) for count in (4, 7) if count <= dim.targets)


def _compiles_soon(stencil: Stencil, counted: OpCounts) -> bool:
    loads = counted.loads * len(stencil.sources) * (4 if stencil.wide else 1)
    return counted.code <= _MAX_CODE and loads <= _MAX_LOADS


def candidates(stencil: Stencil, chip: Chip, lanes: int) -> list[tuple[Splits, OpCounts]]:
    """Only the last three pooled dimensions get tiles, and a small pass only the usual one."""
    options = [[Split()] for _ in stencil.dims[:-1]] + [[Split(lanes=lanes)]]
    plainest = tuple(ways[0] for ways in options)
    for depth, number in enumerate(stencil.windowed[::-1][:3]):
        dim = stencil.dims[number]
        counts = _FEW_COUNTS if depth == 2 else _COUNTS if dim.targets <= _SHORT else _LONG_COUNTS
        if options[number][0].lanes == 1:
            small = stencil.traffic < chip.small_traffic
            usual = (_usual_count(stencil, dim),)
            options[number] = list(_ways(stencil, dim, usual if small else counts))
    if len(stencil.dims) > 1 and not all(unrolls(stencil.dims[n]) for n in stencil.windowed):
        # Several planes at once share a loop's index arithmetic.
        options[0] += [Split(count=count) for count in (4, 8) if count <= stencil.dims[0].targets]
    tallied = [(splits, count_ops(stencil, splits)) for splits in itertools.product(*options)]
    short = [(splits, counted) for splits, counted in tallied if _compiles_soon(stencil, counted)]
    return short or [(plainest, count_ops(stencil, plainest))]
