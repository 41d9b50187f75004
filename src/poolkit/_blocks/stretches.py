"""Splits one axis of a chunked array into stretches that can be pooled apart."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from poolkit._problem import borders
from poolkit._problem.axis import Axis, Windows
from poolkit._problem.borders import REPEATING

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


def pooled_stretches(axis: Axis, chunks: Sequence[int], border: str | None = None) -> list[Stretch]:
    """The stretches of a pooled axis, which end at some of its `output_edges`.

    With a `border` that repeats elements, a stretch holds those in the place of its padding.
    """
    least = axis.regular.span // (_HALO_RATIO * axis.regular.stride) if axis.regular else 0
    ends = [0]
    for end in output_edges(axis, chunks)[1:]:
        if end - ends[-1] >= least or end == axis.out:
            ends.append(end)
    edges = list(itertools.accumulate(chunks, initial=0))
    stretches = []
    for first, end in itertools.pairwise(ends):
        if border in REPEATING and axis.regular:
            _, positions, windows, _ = borders.part(axis.regular, border, range(first, end))
            stretches.append(
                Stretch(positions.start, windows, tuple(_repeats(border, positions, edges)))
            )
            continue
        start, part = axis.cropped(first, end - first)
        stretches.append(Stretch(start, part, tuple(_pieces(start, start + part.size, edges))))
    return stretches


def _repeats(mode: str, positions: range, edges: list[int]) -> Iterator[Piece]:
    """The pieces of the elements that those positions hold, some turned and some broadcast."""
    for elements, first, count, turned in borders.runs(mode, positions, edges[-1]):
        for chunk, taken, place in _pieces(elements.start, elements.stop, edges):
            start, stop = first - positions.start, first - positions.start + count
            if len(elements) < count:
                yield Piece(chunk, taken, slice(start, stop))
            elif turned:
                past = stop - 1 - place.stop
                yield Piece(
                    chunk, taken, slice(stop - 1 - place.start, past if past >= 0 else None, -1)
                )
            else:
                yield Piece(chunk, taken, slice(start + place.start, start + place.stop))


def _pieces(start: int, stop: int, edges: list[int]) -> Iterator[Piece]:
    for chunk in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        edge = edges[chunk]
        low, high = max(start, edge), min(stop, edges[chunk + 1])
        if low < high:
            yield Piece(chunk, slice(low - edge, high - edge), slice(low - start, high - start))
