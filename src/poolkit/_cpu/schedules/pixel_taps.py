"""The kernel of `taps` for rows of pixels: lanes are the taps of one window, with their channels.

As many vectors as a pixel has channels hold a whole number of pixels. Each lane of each keeps to
one channel, so the channels are parted only once, at a window's end.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from poolkit._cpu import costs
from poolkit._cpu.kernel import LINE, CpuKernel, loop_nest
from poolkit._ir.builder import Builder
from poolkit._ir.target import Target
from poolkit._ir.values import Number, Value, maximum, minimum, shuffle
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import power_of_two_up_to
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import InnerFold, Pointwise, States, TileOps, Walk, carry

from .row_operands import MAX_CHANNELS

_LEAST_TAPS = 8
# The masked loads of a window's last run do not set off the processor's own prefetcher.
_PREFETCH_BYTES = 2048


class _PixelOperands(Operands):
    """Along the channels, a position numbers the vectors of a run of `lanes` pixels."""

    channels: int

    def load(self, name: str, at: Sequence[Index]) -> Value:
        operand, first = self.stencil.operand(name), at[-1].position.offset * self.lanes
        if not operand.is_uniform:
            pointer = self.locate(name, at[:-1], 1) + first * operand.size
            for line in range(0, self.lanes * operand.size, LINE):
                (pointer + _PREFETCH_BYTES + line).prefetch()
            return pointer.load(operand.type.times(self.lanes))
        stride = self.stencil.strides(name)[-1]
        if stride == 0:
            return self.load_uniform(operand, at[:-1], 1)
        picks = [(first + lane) % self.channels for lane in range(self.lanes)]
        return shuffle([self.load_uniform(operand, at[:-1], self.channels)], picks)


class _Vectors(Pointwise):
    """The walk of the channels, whose targets are the vectors of one run."""

    def __init__(self, builder: Builder, channels: int) -> None:
        self.targets = [Index(builder.index(n), builder.index(n)) for n in range(channels)]


class _Runs(Walk):
    """The walk of one window in runs of `lanes` pixels, of which the last may move back."""

    def __init__(self, builder: Builder, dim: Dim, target: Value, lanes: int, channels: int):
        assert dim.access
        self._builder, self._lanes, self._size = builder, lanes, dim.sources
        self.targets = [Index(target, target)]
        self._start = dim.access.source_at(target, 0, alone=True)[0]
        self._taps = dim.access.loop_range(target, target)
        self._pixels = [
            builder.vector([(n * lanes + lane) // channels for lane in range(lanes)])
            for n in range(channels)
        ]

    def reduce(self, inner: InnerFold, ops: TileOps) -> Iterator[tuple[int, States]]:
        lanes, (first, stop) = self._lanes, (self._start + tap for tap in self._taps)

        def add(at: Number, states: States, least: Number = None) -> States:
            """Fold in the run from `at` on, or only its pixels from `least` to the window's end."""
            added = States()
            for slots, state in inner(Index(at, at)).items():
                pixels = at + self._pixels[slots[-1]]
                valid = least is None or (pixels >= least) & (pixels < stop)
                read = ops._replace(identity={slots: ops.identity[slots]}).mask(
                    {slots: state}, valid
                )
                added |= ops.offset_index(read, pixels - self._start)
            return ops.combine(states, added)

        def remainder(at: Number, states: States) -> States:
            return add(minimum(at, self._size - lanes), states, at)

        end = first + maximum(stop - first, 0) // lanes * lanes
        states = carry(self._builder, first, end, ops.identity, add, lanes)
        yield 0, carry(self._builder, end, stop, states, remainder, lanes)


@dataclass(frozen=True)
class PixelTaps(CpuKernel):
    """A kernel whose tile is one window of all `channels`."""

    lanes: int
    channels: int

    @staticmethod
    def of(stencil: Stencil, isa: Target) -> "PixelTaps | None":
        *_, row, pixel = Dim(1, 1, ()), *stencil.dims
        access, taps = row.access, min(row.length, row.sources)
        if pixel.access or pixel.pooled or pixel.targets > MAX_CHANNELS:
            return None
        if not (access and access.forward and stencil.rule.associative):
            return None
        if access.scattered or access.border:
            return None
        # At stride 1 it may be a gradient, which asks for each source's window. A run's vectors
        # all have the position of its first pixel.
        if access.regular and access.regular.stride == 1 and stencil.rule.needs_windows:
            return None
        if taps < _LEAST_TAPS or access.axis.dilation > 1 or stencil.rule.pivot_taps:
            return None
        if stencil.why_not_contiguous([*stencil.sources, *stencil.uniforms], depth=2):
            return None
        lanes = costs.native_lanes(stencil, isa)
        # More accumulators hide the latency of a long chain of dependent operations.
        if taps >= 32 * lanes:
            lanes *= max(costs.vectors_per_loop(stencil, isa, lanes, 8) // 2, 1)
        return PixelTaps(stencil, min(lanes, power_of_two_up_to(taps)), int(pixel.targets))

    @property
    def grid(self) -> list[Number]:
        return [dim.targets for dim in self.stencil.dims[:-1]]

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def summary(self) -> str:
        return self._summarise([*[1] * len(self.grid), self.channels], self.lanes * self.channels)

    def emit(self, operands: Operands, ranges: list[tuple[Value, Value]], thread: Value) -> None:
        frame, stencil, rule = operands.frame, self.stencil, self.stencil.rule
        builder, lanes, channels = frame.builder, self.lanes, self.channels
        runs = _PixelOperands(frame, stencil, lanes)
        runs.channels = channels

        def window(at: list[Value]) -> None:
            outer = zip(stencil.dims, at[:-1], strict=False)
            walks = [Split().start(frame, dim, index) for dim, index in outer]
            walks += (
                _Runs(builder, stencil.dims[-2], at[-1], lanes, channels),
                _Vectors(builder, channels),
            )
            targets, states = zip(*Tile(runs, walks).states(), strict=True)
            fields = [[v.broadcast(lanes) for v in field] for field in zip(*states, strict=True)]
            for channel, target in enumerate(targets):
                picks = list(range(channel, channels * lanes, channels))
                state = merge_lanes(rule, tuple(shuffle(field, picks) for field in fields))
                operands.store(target, rule.finish(state, Site(operands, target)))

        loop_nest(builder, ranges, window)
