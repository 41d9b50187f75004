"""Splits one axis of a chunked array into stretches that can be pooled apart."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poolkit._problem.axis import Axis, Windows

# A halo is at most this many times the rest of its stretch. So however long a window is, only a few
# stretches read each chunk, and none is much longer than the window.
_HALO_RATIO = 4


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


def output_edges(axis: Axis, chunks: Sequence[int]) -> list[int]:
    """Where a pooled axis's outputs are cut: at most once a chunk, and into no empty part."""
    inputs, outputs = axis.period
    periods = axis.out // outputs
    # Each period goes with the chunk that it starts in, padding aside.
    starts = itertools.accumulate(chunks[:-1], initial=0)
    ends = {min(-(-start // inputs), periods) for start in starts} | {periods}
    return [end * outputs for end in sorted(ends)]


def pooled_stretches(axis: Axis, chunks: Sequence[int]) -> list[Stretch]:
    """The stretches of a pooled axis, which end at some of its `output_edges`."""
    least = axis.regular.span // (_HALO_RATIO * axis.regular.stride) if axis.regular else 0
    ends = [0]
    for end in output_edges(axis, chunks)[1:]:
        if end - ends[-1] >= least or end == axis.out:
            ends.append(end)
    edges = list(itertools.accumulate(chunks, initial=0))
    stretches = []
    for first, end in itertools.pairwise(ends):
        start, part = axis.cropped(first, end - first)
        stretches.append(Stretch(start, part, tuple(_pieces(start, start + part.size, edges))))
    return stretches


def _pieces(start: int, stop: int, edges: list[int]) -> Iterator[Piece]:
    for chunk in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        edge = edges[chunk]
        low, high = max(start, edge), min(stop, edges[chunk + 1])
        if low < high:
            yield Piece(chunk, slice(low - edge, high - edge), slice(low - start, high - start))
