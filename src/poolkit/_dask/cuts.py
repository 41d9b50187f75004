"""Cuts one axis of a chunked array into stretches that can be pooled apart."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from poolkit._problem.axis import Axis, Bins, Windows


class Piece(NamedTuple):
    """The elements `taken` of chunk number `chunk` go to `place` in a stretch."""

    chunk: int
    taken: slice
    place: slice


class Stretch(NamedTuple):
    """The elements from `start` on, with their halo, and their windows as an axis of its own."""

    start: int
    axis: Axis
    pieces: tuple[Piece, ...]


def whole_chunks(chunks: Sequence[int]) -> list[Stretch]:
    """An axis that is not pooled keeps its chunks."""
    starts = itertools.accumulate(chunks, initial=0)
    return [
        Stretch(start, Windows(size, size, 1), (Piece(number, slice(0, size), slice(0, size)),))
        for number, (start, size) in enumerate(zip(starts, chunks, strict=False))
    ]


def cut(axis: Axis, chunks: Sequence[int]) -> list[Stretch]:
    """At most one stretch a chunk, and none without an output."""
    edges = list(itertools.accumulate(chunks, initial=0))
    parts = _bins(axis, edges) if isinstance(axis, Bins) else _windows(axis, edges)
    return [
        Stretch(start, part, tuple(_pieces(start, start + part.size, edges)))
        for start, part in parts
    ]


def _steps(edges: list[int], step: int, count: int) -> Iterator[tuple[int, int]]:
    """`range(count)` in runs, each of the multiples of `step` that fall in one chunk."""
    ends = {min(-(-edge // step), count) for edge in edges[:-1]} | {count}
    return itertools.pairwise(sorted(ends))


def _windows(axis: Windows, edges: list[int]) -> Iterator[tuple[int, Axis]]:
    for first, end in _steps(edges, axis.stride, axis.out):
        low = first * axis.stride - axis.before
        high = (end - 1) * axis.stride - axis.before + axis.span
        # Windows that are all padding still get one element, since no axis may be empty.
        start = min(max(low, 0), axis.size - 1)
        stop = max(min(high, axis.size), start + 1)
        after = max(min(high, axis.size + axis.after) - stop, 0)
        yield (
            start,
            replace(axis, size=stop - start, out=end - first, before=start - low, after=after),
        )


def _bins(axis: Bins, edges: list[int]) -> Iterator[tuple[int, Axis]]:
    # The bins' pattern repeats, and only a whole number of its periods is again a `Bins`.
    periods = math.gcd(axis.size, axis.out)
    size, out = axis.size // periods, axis.out // periods
    for first, end in _steps(edges, size, periods):
        yield first * size, Bins((end - first) * size, (end - first) * out)


def _pieces(start: int, stop: int, edges: list[int]) -> Iterator[Piece]:
    for chunk in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        edge = edges[chunk]
        low, high = max(start, edge), min(stop, edges[chunk + 1])
        if low < high:
            yield Piece(chunk, slice(low - edge, high - edge), slice(low - start, high - start))
