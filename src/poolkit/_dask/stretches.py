"""Splits one axis of a chunked array into stretches that can be pooled apart."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poolkit._problem.axis import Axis, Windows


class Piece(NamedTuple):
    """The elements `taken` of one `chunk` go to `place` in a stretch."""

    chunk: int
    taken: slice
    place: slice


class Stretch(NamedTuple):
    """The elements from `start` on, with their halo, and their windows as an axis."""

    start: int
    axis: Axis
    pieces: tuple[Piece, ...]


def unpooled_stretches(chunks: Sequence[int]) -> list[Stretch]:
    """The stretches of an axis that is not pooled, which are its chunks."""
    starts = itertools.accumulate(chunks, initial=0)
    return [
        Stretch(start, Windows(size, size, 1), (Piece(chunk, slice(0, size), slice(0, size)),))
        for chunk, (start, size) in enumerate(zip(starts, chunks, strict=False))
    ]


def pooled_stretches(axis: Axis, chunks: Sequence[int]) -> list[Stretch]:
    """The stretches of a pooled axis: at most one a chunk, and none without an output."""
    edges = list(itertools.accumulate(chunks, initial=0))
    inputs, outputs = axis.period
    periods = axis.out // outputs
    # Each period goes with the chunk that it starts in, padding aside.
    ends = {min(-(-edge // inputs), periods) for edge in edges[:-1]} | {periods}
    stretches = []
    for first, end in itertools.pairwise(sorted(ends)):
        start, part = axis.cropped(first * outputs, (end - first) * outputs)
        stretches.append(Stretch(start, part, tuple(_pieces(start, start + part.size, edges))))
    return stretches


def _pieces(start: int, stop: int, edges: list[int]) -> Iterator[Piece]:
    for chunk in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        edge = edges[chunk]
        low, high = max(start, edge), min(stop, edges[chunk + 1])
        if low < high:
            yield Piece(chunk, slice(low - edge, high - edge), slice(low - start, high - start))
