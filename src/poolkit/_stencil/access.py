"""Which sources each target reads along one dimension, forward and backward.

Every method takes and gives Python ints or generated values alike.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._ir.values import Number, ceil_div, equal, maximum, minimum
from poolkit._problem.axis import Axis, Bins, Size, Windows

from .parameters import Static

_NONE = Static(0)


@dataclass(frozen=True)
class Pooled:
    """A pooled axis, its place among them, and what a kernel may assume whatever its sizes.

    No window's first `early_taps` lie past the input's end.
    In a slice of a pass, `skipped` outputs come before the first target.
    """

    axis: Axis
    rank: int
    all_real: bool
    none_empty: bool
    early_taps: int
    skipped: Size = _NONE

    @staticmethod
    def of(axis: Axis, rank: int) -> "Pooled":
        early_taps = 0
        if isinstance(axis, Windows):
            # Rounded to the padding, so that all sizes agree.
            beyond = 0 if axis.all_real else max(axis.beyond, axis.after)
            early_taps = ceil_div(max(axis.span - beyond, 0), axis.dilation)
        return Pooled(axis, rank, axis.all_real, axis.none_empty, early_taps)


@dataclass(frozen=True, eq=False)
class Window:
    """The window of output `index`."""

    pooled: Pooled
    index: Number

    @functools.cached_property
    def start(self) -> Number:
        axis = self.pooled.axis
        if isinstance(axis, Bins):
            return 0 if _is_one(axis.out) else self.index * axis.size // axis.out
        return self.index * axis.stride - axis.before

    def _taps_below(self, limit: Number) -> Number:
        axis = self.pooled.axis
        return minimum(ceil_div(maximum(limit - self.start, 0), axis.dilation), axis.window)

    @property
    def first_real(self) -> Number:
        return 0 if self.pooled.all_real else self._taps_below(0)

    @property
    def real_end(self) -> Number:
        """One past the last real tap."""
        axis = self.pooled.axis
        if isinstance(axis, Windows):
            return axis.window if self.pooled.all_real else self._taps_below(axis.size)
        if _is_one(axis.out):
            return axis.size
        return ceil_div((self.index + 1) * axis.size, axis.out) - self.start

    def count(self, taps: str) -> Number:
        """How many of its taps are "real", are real or "padded", or are in the "window" at all."""
        axis = self.pooled.axis
        if isinstance(axis, Bins) or taps == "real":
            return self.real_end - self.first_real
        if taps == "window" or (self.pooled.all_real and axis.after >= 0):
            return axis.window
        return self._taps_below(axis.size + axis.after)


def _is_one(number: Number) -> bool:
    return isinstance(number, int) and number == 1


def tap_weights(pooled: list[Pooled], within: str) -> list[Number]:
    """What one tap along each axis adds to a winner's number "within" its "window" or "plane"."""
    weights, weight = [], 1
    for axis in reversed([entry.axis for entry in pooled]):
        weights.append(weight * axis.dilation if within == "plane" else weight)
        weight = weight * (axis.size if within == "plane" else axis.window)
    return weights[::-1]


@dataclass(frozen=True)
class Taps:
    """Targets are outputs. With `parts`, that many targets share a window, `part` taps each.

    Taps that are not `numbered` hold earlier results, whose winners are numbered already.
    """

    pooled: Pooled
    parts: int = 1
    part: Size = 1
    numbered: bool = True

    cell = 1

    @property
    def axis(self) -> Axis:
        return self.pooled.axis

    @property
    def periodic(self) -> bool:
        """Each `cell` targets read the same `pattern`, `step` sources further on."""
        return isinstance(self.axis, Windows) and self.parts == 1

    @property
    def step(self) -> int:
        assert isinstance(self.axis, Windows)
        return self.axis.stride

    @property
    def length(self) -> int:
        """The sources of one target, at most."""
        return int(self.part if self.parts > 1 else self.axis.window)

    @property
    def offsets(self) -> Sequence[int]:
        """Of the sources that cell 0 reads, in ascending order."""
        axis = self.axis
        assert isinstance(axis, Windows)
        return range(-axis.before, axis.span - axis.before, axis.dilation)

    def pattern(self, phase: int) -> list[tuple[int, int]]:
        """(source offset, tap) pairs in ascending order, for one target of cell 0."""
        return [(offset, tap) for tap, offset in enumerate(self.offsets)]

    def turns(self, target: Number, last: Number) -> tuple[Number, Number]:
        """The range of a loop over the target's real taps."""
        window = Window(self.pooled, target // self.parts)
        if self.parts == 1:
            return window.first_real, window.real_end
        first = target % self.parts * self.part
        return maximum(window.first_real, first), minimum(window.real_end, first + self.part)

    def turn(self, target: Number, turn: Number, alone: bool) -> tuple[Number, Number, Number]:
        """(source, tap, whether they belong to the target) on one turn of that loop.

        A target that is not `alone` shares the loop with its neighbours.
        """
        start = Window(self.pooled, target // self.parts).start
        return start + turn * self.axis.dilation, turn, True


@dataclass(frozen=True)
class TransposedTaps:
    """Targets are inputs, and each reads the outputs whose windows cover it."""

    pooled: Pooled

    step = 1
    parts = 1
    numbered = True

    @property
    def axis(self) -> Axis:
        return self.pooled.axis

    @property
    def periodic(self) -> bool:
        return isinstance(self.axis, Windows)

    @property
    def cell(self) -> int:
        assert isinstance(self.axis, Windows)
        return self.axis.stride

    @property
    def length(self) -> int:
        return self.axis.overlap

    @property
    def turns_by_tap(self) -> bool:
        """Widely spaced taps are fewer than the outputs that they lie among."""
        return isinstance(self.axis, Windows) and self.axis.dilation > self.axis.stride

    @functools.cached_property
    def offsets(self) -> Sequence[int]:
        return tuple(sorted({at for phase in range(self.cell) for at, _ in self.pattern(phase)}))

    def pattern(self, phase: int) -> list[tuple[int, int]]:
        axis = self.axis
        assert isinstance(axis, Windows)
        starts = [(phase + axis.before - tap * axis.dilation, tap) for tap in range(axis.window)]
        return [(at // axis.stride, tap) for at, tap in starts[::-1] if at % axis.stride == 0]

    def turns(self, target: Number, last: Number) -> tuple[Number, Number]:
        """The range of a loop over the windows that cover any target up to `last`."""
        axis = self.axis
        if isinstance(axis, Bins):
            if _is_one(axis.out):
                return 0, 1
            return target * axis.out // axis.size, ceil_div((last + 1) * axis.out, axis.size)
        if self.turns_by_tap:
            beyond = target + axis.before - (axis.out - 1) * axis.stride
            first = ceil_div(maximum(beyond, 0), axis.dilation)
            end = ceil_div(maximum(last + (axis.before + 1), 0), axis.dilation)
            return first, minimum(end, axis.window)
        return self.outputs(target, last)

    def outputs(self, target: Number, last: Number) -> tuple[Number, Number]:
        """The range of the regular windows whose spans meet any target up to `last`."""
        axis = self.axis
        assert isinstance(axis, Windows)
        first = ceil_div(maximum(target + (axis.before - axis.span + 1), 0), axis.stride)
        return first, minimum(ceil_div(maximum(last + (axis.before + 1), 0), axis.stride), axis.out)

    def turn(self, target: Number, turn: Number, alone: bool) -> tuple[Number, Number, Number]:
        axis = self.axis
        if isinstance(axis, Windows) and self.turns_by_tap:
            start = target + axis.before - turn * axis.dilation
            source = minimum(maximum(start, 0) // axis.stride, axis.out - 1)
            return source, turn, equal(source * axis.stride, start)
        window = Window(self.pooled, turn)
        distance, inside = target - window.start, True
        if not alone and not (isinstance(axis, Bins) and _is_one(axis.out)):
            span = axis.span if isinstance(axis, Windows) else window.real_end
            inside, distance = (distance >= 0) & (distance < span), maximum(distance, 0)
        return turn, distance // axis.dilation, inside & equal(distance % axis.dilation, 0)


Access = Taps | TransposedTaps
