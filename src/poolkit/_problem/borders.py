"""Padding that holds values: which element each of its positions repeats, and the edge strips.

A position counts from the axis's first element, so those of the padding in front are negative.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .axis import Size, Windows

REPEATING = ("nearest", "reflect", "mirror", "wrap")
MODES = ("constant", *REPEATING)


def repeated(mode: str, position: Any, size: Any) -> Any:
    """The element that a position holds, under a `REPEATING` mode.

    It takes generated values and arrays too. A generated position must not be negative, unless the
    mode is "nearest".
    """
    if mode == "nearest" or size == 1:
        return (abs(position) - abs(position - (size - 1)) + (size - 1)) // 2
    if mode == "wrap":
        return position % size
    if mode == "mirror":
        return abs((position + (size - 1)) % (2 * size - 2) - (size - 1))
    return abs(2 * ((position + size) % (2 * size)) - (2 * size - 1)) // 2


@dataclass(frozen=True)
class Border:
    """A `REPEATING` mode that a pass resolves as it reads, since no padding is as long as the axis.

    enclosed: each window also holds the elements that its padding repeats.
    """

    mode: str
    enclosed: bool

    @staticmethod
    def of(axis: Windows, mode: str) -> "Border | None":
        """The border of an axis, unless its padding is constant or long, or a window overhangs."""
        padding = max(axis.before, axis.after)
        if mode == "constant" or padding >= axis.size - 1 or axis.beyond > max(axis.after, 0):
            return None
        # From a window's outermost tap to the element that this repeats.
        reach = {"nearest": padding, "reflect": 2 * padding - 1, "mirror": 2 * padding}
        return Border(mode, axis.dilation == 1 and reach.get(mode, axis.window) < axis.window)


class Run(NamedTuple):
    """`length` positions from `first` on hold these `elements`, or all hold the only one."""

    elements: range
    first: int
    length: int
    turned: bool


def runs(mode: str, positions: range, size: int) -> Iterator[Run]:
    """The positions, cut wherever their elements jump, turn or stop."""
    start, stop = positions.start, positions.stop
    cuts: Sequence[int] = [cut for cut in (0, size) if start < cut < stop]
    if mode != "nearest" and size > 1:
        step = size - (mode == "mirror")
        cuts = range((start // step + 1) * step, stop, step)
    for first, end in itertools.pairwise([start, *cuts, stop]):
        a, b = repeated(mode, first, size), repeated(mode, end - 1, size)
        yield Run(range(min(a, b), max(a, b) + 1), first, end - first, turned=a > b)


@dataclass(frozen=True)
class Extension:
    """An axis whose output `o` is the element that position `first + o` repeats.

    It reads the `size` elements from `origin` on, of the `whole` axis's. A periodic mode's `first`
    is moved by whole periods, so that it is not negative.
    """

    size: Size
    out: Size
    mode: str
    whole: Size
    first_past_out: Size
    origin_past_one: Size

    regular = None
    window = dilation = overlap = 1
    is_global = disjoint = False
    all_real = none_empty = True

    @staticmethod
    def of(mode: str, whole: int, positions: range, elements: range | None = None) -> "Extension":
        first, count, elements = positions.start, len(positions), elements or range(whole)
        if mode == "nearest" or whole == 1:
            mode, first = "nearest", max(first, 1 - count)
        else:
            first %= 2 * (whole - (mode == "mirror"))
        # A kernel's sizes are positive, so these two are stored with something added.
        return Extension(len(elements), count, mode, whole, first + count, elements.start + 1)

    @property
    def first(self) -> Any:
        return self.first_past_out - self.out

    @property
    def origin(self) -> Any:
        return self.origin_past_one - 1

    @property
    def extent(self) -> int:
        return int(4 * self.whole + 2 * self.first_past_out + self.out)

    def start(self, output: Any) -> Any:
        return repeated(self.mode, self.first + output, self.whole) - self.origin

    def taps(self, output: Any) -> int:
        return 1


class Part(NamedTuple):
    """Some `outputs` of an axis, the `positions` that they read, and their windows over those.

    `mode` is None if the positions are all the axis's own.
    """

    outputs: range
    positions: range
    windows: Windows
    mode: str | None

    def elements(self, size: int) -> list[range]:
        """The runs of elements that the positions repeat, on an axis of that size."""
        first, last = self.positions[0], self.positions[-1]
        if self.mode is None or self.mode == "constant":
            return [run for run in [range(max(first, 0), min(last + 1, size))] if run]
        if self.mode != "nearest" and last - first >= 2 * size:
            return [range(size)]
        found = [run.elements for run in runs(self.mode, self.positions, size)]
        joined: list[range] = []
        for run in sorted(found, key=lambda run: run.start):
            if joined and run.start <= joined[-1].stop:
                run = range(joined[-1].start, max(joined.pop().stop, run.stop))
            joined.append(run)
        return joined


def interior(axis: Windows) -> range:
    """The outputs whose windows hold no padding. Those before and after are the edge strips."""
    first = min(max(-(-axis.before // axis.stride), 0), axis.out)
    end = (axis.size + axis.before - axis.span) // axis.stride + 1 if axis.after > 0 else axis.out
    return range(first, max(min(end, axis.out), first))


def part(axis: Windows, mode: str, outputs: range) -> Part:
    """Those outputs of an axis that has a border. Overhang stays absent."""
    first = axis.start(outputs[0])
    end = min(axis.start(outputs[-1]) + axis.span, axis.size + max(axis.after, 0))
    windows = replace(axis, size=end - first, out=len(outputs), before=0, after=0)
    inside = first >= 0 and end <= axis.size
    return Part(outputs, range(first, end), windows, None if inside else mode)
