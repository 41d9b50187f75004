"""Which sources each target reads along one dimension, forward and backward.

Every method takes and returns Python ints or generated values alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from poolkit._ir.values import Number, ceil_div, clamp, equal, maximum, minimum, select
from poolkit._problem.axis import Axis, Length, Size, Windows
from poolkit._problem.borders import Border, Extension
from poolkit._problem.memo import cached_property

from .parameters import Static

_NONE = Static(0)


@dataclass(frozen=True)
class Pooled:
    """A pooled axis, with the facts that a kernel may assume of it whatever its sizes.

    rank: its position among the problem's pooled axes.
    early_taps: so many of each window's first taps never lie past the input's end.
    skipped: in a slice of a pass, the outputs that come before the first target.
    spread: the targets of each output, in a dimension that has taken in a pixel's channels.
    """

    axis: Axis
    rank: int
    all_real: bool
    none_empty: bool
    early_taps: Length
    skipped: Size = _NONE
    spread: int = 1

    @staticmethod
    def of(axis: Axis, rank: int) -> "Pooled":
        early_taps = 0
        if windows := axis.regular:
            # Rounded to the padding, so that all sizes agree.
            beyond = 0 if windows.all_real else max(windows.beyond, windows.after)
            early_taps = ceil_div(max(windows.span - beyond, 0), windows.dilation)
        return Pooled(axis, rank, axis.all_real, axis.none_empty, early_taps)


@dataclass(frozen=True, eq=False)
class Window:
    """The window of output `index`."""

    pooled: Pooled
    index: Number

    @cached_property
    def start(self) -> Number:
        """The position of the first tap, real or not."""
        return self.pooled.axis.start(self.index)

    def _taps_below(self, limit: Number) -> Number:
        axis = self.pooled.axis
        return minimum(ceil_div(maximum(limit - self.start, 0), axis.dilation), axis.window)

    @property
    def first_real(self) -> Number:
        """The first real tap."""
        return 0 if self.pooled.all_real else self._taps_below(0)

    @property
    def real_end(self) -> Number:
        """One past the last real tap."""
        axis = self.pooled.axis
        return axis.taps(self.index) if self.pooled.all_real else self._taps_below(axis.size)

    def counts_alike(self, taps: str) -> bool:
        """Whether all windows of the axis are known to have the same `count`."""
        windows = self.pooled.axis.regular
        if not windows:
            return self.pooled.axis.is_global
        return taps == "window" or (self.pooled.all_real and (taps == "real" or windows.after >= 0))

    def count(self, taps: str) -> Number:
        """How many of its taps are "real", are real or "padded", or are in the "window" at all."""
        windows = self.pooled.axis.regular
        if not windows or taps == "real":
            return self.real_end - self.first_real
        if self.counts_alike(taps):
            return windows.window
        return self._taps_below(windows.size + windows.after)


def tap_weights(pooled: list[Pooled], within: str) -> list[Number]:
    """What one tap along each axis adds to a winner's index "within" its "window" or "plane"."""
    weights, weight = [], 1
    for axis in reversed([entry.axis for entry in pooled]):
        weights.append(weight * axis.dilation if within == "plane" else weight)
        weight = weight * (axis.size if within == "plane" else axis.window)
    return weights[::-1]


def turned(mode: str, position: Number, first: Number | None, last: Number | None) -> Number:
    """The element that a position repeats under "nearest", "reflect" or "mirror".

    The position lies less than the axis's length before its `first` element or past its `last`.
    Either is None if the position cannot lie beyond it.
    """
    gap = int(mode == "reflect")
    if first is not None:
        position = maximum(position, first if mode == "nearest" else 2 * first - gap - position)
    if last is not None:
        position = minimum(position, last if mode == "nearest" else 2 * last + gap - position)
    return position


@dataclass(frozen=True)
class _Access:
    """What both directions share. `Taps` documents the members that each defines."""

    pooled: Pooled
    border: Border | None = field(default=None, kw_only=True)
    """With a border, a tap in the padding reads the source that it repeats."""

    scattered = False
    """Whether a target's few sources may lie anywhere along the axis."""

    @property
    def extent(self) -> int:
        """A bound on the numbers that are met while locating sources."""
        return self.axis.extent

    @property
    def axis(self) -> Axis:
        return self.pooled.axis

    @property
    def regular(self) -> Windows | None:
        """The axis as equally spaced windows of one length, or None if they are not."""
        return self.pooled.axis.regular

    @property
    def windows(self) -> Windows:
        """The axis, for a caller that already knows it to be `regular` or `periodic`."""
        assert self.regular
        return self.regular

    @property
    def reach(self) -> Number:
        """Under a border, how far past the last source a real target may read."""
        return maximum(self.windows.after, 0)

    def repeated(self, position: Number, late: bool = True) -> Number:
        """The source that a position repeats. Only a `late` one can lie past the last source."""
        assert self.border
        size, mode = self.windows.size, self.border.mode
        if late:  # a tile's last targets may not exist
            position = minimum(position, size - 1 + self.reach)
        if mode != "wrap":
            return turned(mode, position, 0, size - 1 if late else None)
        position = select(position < 0, position + size, position)
        return select(late and position >= size, position - size, position)


@dataclass(frozen=True)
class Taps(_Access):
    """The forward access: targets are outputs, and each reads the taps of its window.

    In a split reduction, `parts` targets share a window and read `part` taps each. Taps that are
    not `numbered` hold partial results, whose winners have their indices already.
    """

    parts: int = 1
    part: Size = 1
    numbered: bool = True

    forward = True
    """Whether each target reads one window of sources."""

    shares_loop = False
    """Whether neighbouring targets can go through one loop over their sources together."""

    cell = 1
    """The targets in one period of a `periodic` access."""

    @property
    def periodic(self) -> bool:
        """Whether each `cell` targets read the same `pattern`, `step` sources further on."""
        return bool(self.regular) and self.parts == 1

    @property
    def all_real(self) -> bool:
        """Whether every source in a real target's `pattern` exists."""
        return self.pooled.all_real

    @property
    def step(self) -> int:
        """The sources in one period of a `periodic` access."""
        return self.windows.stride

    @property
    def length(self) -> int:
        """The sources of one target, at most."""
        return int(self.part if self.parts > 1 else self.axis.window)

    @property
    def offsets(self) -> Sequence[int]:
        """The positions of the sources that cell 0 reads, in ascending order."""
        windows = self.windows
        return range(-windows.before, windows.span - windows.before, windows.dilation)

    @property
    def late_offsets(self) -> Sequence[int]:
        """Those `offsets` at which some cell may read past the last source."""
        return self.offsets[self.pooled.early_taps :]

    def pattern(self, phase: int) -> list[tuple[int, int]]:
        """The (source offset, tap) pairs of one target of cell 0, in ascending order."""
        return [(offset, tap) for tap, offset in enumerate(self.offsets)]

    def loop_range(self, target: Number, last: Number) -> tuple[Number, Number]:
        """The range of a loop over the sources of the targets from `target` to `last`.

        The two differ only if the access `shares_loop`.
        """
        window = Window(self.pooled, target // self.parts)
        start, end = (0, self.axis.window) if self.border else (window.first_real, window.real_end)
        if self.parts == 1:
            return start, end
        first = target % self.parts * self.part
        return maximum(start, first), minimum(end, first + self.part)

    def source_at(
        self, target: Number, iteration: Number, alone: bool
    ) -> tuple[Number, Number, Number]:
        """The source and tap of one iteration of that loop, and whether the target reads them.

        A target that is not `alone` shares the loop with its neighbours.
        """
        source = Window(self.pooled, target // self.parts).start + iteration * self.axis.dilation
        return self.repeated(source) if self.border else source, iteration, True


@dataclass(frozen=True)
class RepeatedTaps(Taps):
    """Windows, `stride` apart, over the positions of an `extension` that is never stored."""

    extension: Extension = field(kw_only=True)
    stride: Size = field(kw_only=True)

    regular = None
    scattered = True

    @property
    def extent(self) -> int:
        return self.extension.extent

    def source_at(
        self, target: Number, iteration: Number, alone: bool
    ) -> tuple[Number, Number, Number]:
        position = target * self.stride + iteration * self.axis.dilation
        return self.extension.start(position), iteration, True


@dataclass(frozen=True)
class TransposedTaps(_Access):
    """The backward access: targets are inputs, and each reads the outputs that cover it.

    Its only border is "wrap", on an axis that has an output for each input.
    """

    forward = False
    all_real = False
    step = 1
    parts = 1
    numbered = True

    @property
    def periodic(self) -> bool:
        return bool(self.regular)

    @property
    def cell(self) -> int:
        return self.windows.stride

    @property
    def length(self) -> int:
        return self.axis.overlap

    @property
    def shares_loop(self) -> bool:
        # Widely spaced taps are fewer than the outputs that they lie among, so each target then
        # loops over its own taps.
        return not self.border and (
            not self.regular or self.regular.dilation <= self.regular.stride
        )

    @property
    def reach(self) -> Number:
        return self.windows.before

    @cached_property
    def offsets(self) -> Sequence[int]:
        return tuple(sorted({at for phase in range(self.cell) for at, _ in self.pattern(phase)}))

    @property
    def late_offsets(self) -> Sequence[int]:
        return self.offsets

    def pattern(self, phase: int) -> list[tuple[int, int]]:
        axis = self.windows
        starts = [(phase + axis.before - tap * axis.dilation, tap) for tap in range(axis.window)]
        return [(at // axis.stride, tap) for at, tap in starts[::-1] if at % axis.stride == 0]

    def loop_range(self, target: Number, last: Number) -> tuple[Number, Number]:
        if self.shares_loop:
            return self.outputs(target, last)
        axis = self.windows
        if self.border:
            return 0, axis.window
        beyond = target + axis.before - (axis.out - 1) * axis.stride
        first = ceil_div(maximum(beyond, 0), axis.dilation)
        end = ceil_div(maximum(last + (axis.before + 1), 0), axis.dilation)
        return first, minimum(end, axis.window)

    def outputs(self, target: Number, last: Number) -> tuple[Number, Number]:
        """The range of the outputs whose spans meet any target from `target` to `last`."""
        axis = self.axis
        if not isinstance(axis, Windows):
            return axis.covering(target, last)
        # Padding needs clamps, which an axis cannot generate with operators alone.
        first = ceil_div(maximum(target + (axis.before - axis.span + 1), 0), axis.stride)
        return first, minimum(ceil_div(maximum(last + (axis.before + 1), 0), axis.stride), axis.out)

    def source_at(
        self, target: Number, iteration: Number, alone: bool
    ) -> tuple[Number, Number, Number]:
        if not self.shares_loop:
            windows = self.windows
            start = target + windows.before - iteration * windows.dilation
            if self.border:
                return self.repeated(start), iteration, True
            source = minimum(maximum(start, 0) // windows.stride, windows.out - 1)
            return source, iteration, equal(source * windows.stride, start)
        axis, window = self.axis, Window(self.pooled, iteration)
        distance, inside = target - window.start, True
        if not alone and not axis.is_global:
            span = self.regular.span if self.regular else window.real_end
            inside, distance = (distance >= 0) & (distance < span), maximum(distance, 0)
        return iteration, distance // axis.dilation, inside & equal(distance % axis.dilation, 0)


@dataclass(frozen=True)
class Repeats(TransposedTaps):
    """The backward access of an `Extension`: each element reads the positions that repeat it.

    Under a periodic mode it has one in each copy of the axis, of which every second may be turned.
    """

    shares_loop = False

    @property
    def _extension(self) -> Extension:
        assert isinstance(self.axis, Extension)
        return self.axis

    @property
    def _copy_length(self) -> Number:
        axis = self._extension
        return axis.whole - 1 if axis.mode == "mirror" else axis.whole

    def loop_range(self, target: Number, last: Number) -> tuple[Number, Number]:
        axis = self._extension
        if axis.mode != "nearest":
            end = ceil_div(axis.first + axis.out, self._copy_length)
            return maximum(axis.first, 0) // self._copy_length, end
        element = target + axis.origin
        own = element - axis.first
        first = select(equal(element, 0), 0, own)
        end = select(equal(element, axis.whole - 1), axis.out, own + 1)
        return clamp(first, 0, axis.out), clamp(end, 0, axis.out)

    def source_at(
        self, target: Number, iteration: Number, alone: bool
    ) -> tuple[Number, Number, Number]:
        axis, length = self._extension, self._copy_length
        if axis.mode == "nearest":
            return iteration, 0, True
        within = target + axis.origin
        if axis.mode != "wrap":
            within = select(equal(iteration % 2, 0), within, axis.whole - 1 - within)
        position = iteration * length + within - axis.first
        valid = (within < length) & (position >= 0) & (position < axis.out)
        return clamp(position, 0, axis.out - 1), 0, valid


Access = Taps | TransposedTaps
