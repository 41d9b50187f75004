"""The wrappers by which a pass resolves a border, and the rules of edge strips.

Those fill a strip, add its gradient back, and correct its indices.
"""

import math
from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import narrow, storage, widen
from poolkit._ir.values import (
    I32,
    I64,
    Number,
    Type,
    Value,
    any_lane,
    ceil_div,
    equal,
    lanes_of,
    select,
)
from poolkit._problem.axis import Size
from poolkit._problem.borders import Extension
from poolkit._problem.dtypes import DType
from poolkit._stencil.access import Pooled, Window, turned
from poolkit._stencil.parameters import Bytes
from poolkit._stencil.rule import Operand, Output, Rule, source
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper

from .elementwise import Elementwise


@dataclass(frozen=True)
class Filled(Wrapper):
    """A `rule` that reads only real taps, and then takes in the bits `cval` for all the others.

    It must be idempotent or have linear fields. `axes` are as they were before they were padded, by
    rank. One with no border is None, since a pass may have merged it with its neighbour.
    """

    cval: int
    axes: tuple[Pooled | None, ...]

    @property
    def needs_windows(self) -> bool:
        return True

    def _element(self, builder: Builder) -> Value:
        type = self.operands[0].type
        word = Type("int", type.bits) if type.kind == "float" else type
        least = word.range[0]
        return builder.constant(word, (self.cval - least) % (1 << word.bits) + least).bitcast(type)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        builder, linear = site.builder, self.rule.linear_fields
        if linear and len(state) == 1 and not self.cval:  # a sum of zeros
            return self.rule.finish(state, site)
        padded = site.windows
        real = [Window(self.axes[each.pooled.rank] or each.pooled, each.index) for each in padded]
        counts = [math.prod(window.count("real") for window in each) for each in (padded, real)]
        missing = builder.index(counts[0] - counts[1])
        fill = list(self.rule.read(site.holding("x", self._element(builder))))
        for field in linear:
            fill[field] *= missing.wrapping().to(fill[field].type.times(1))
        filled = zip(self.rule.combine(state, tuple(fill)), state, strict=True)
        return self.rule.finish(tuple(select(missing > 0, *pair) for pair in filled), site)


@dataclass(frozen=True)
class Folded(Wrapper):
    """A `rule` whose "winners" name, for a tap in the padding, the tap that this repeats.

    Its gradient then needs no border. `axes` are as they were before they were padded. Along one
    that has None in `modes`, taps stay as they are.
    """

    axes: tuple[Pooled, ...]
    modes: tuple[str | None, ...]

    @property
    def needs_windows(self) -> bool:
        return True

    def _folded(self, bits: Value, starts: dict[int, Number]) -> Value:
        rest, folded, weight = bits.wrapping().to(I32), bits.builder.constant(I32, 0), 1
        for rank in reversed(range(len(self.axes))):
            axis, mode, tap = self.axes[rank].axis, self.modes[rank], rest
            if rank:
                rest = _quotient(rest, axis.window, bits.type)
                tap -= rest * axis.window
            if mode:
                tap = turned(mode, tap, -starts[rank], axis.size - 1 - starts[rank])
            folded, weight = tap * weight + folded, weight * axis.window
        winners: Value = select(equal(bits, -1), bits, folded.wrapping().to(bits.type.times(1)))
        return winners

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        results, builder = self.rule.finish(state, site), site.builder
        bits, starts = results["winners"], {}
        at_edge: Number = builder.target.is_gpu  # where a branch would cost more than it saves
        for window in [each for each in site.windows if self.modes[each.pooled.rank]]:
            axis = self.axes[window.pooled.rank].axis
            start = starts[window.pooled.rank] = axis.start(window.index)
            padded = (start < 0) | (start + axis.window > axis.size)
            at_edge |= any_lane(padded) if lanes_of(padded) > 1 else padded
        bits = bits.broadcast(max(bits.lanes, *map(lanes_of, starts.values())))
        (bits,) = builder.choose(at_edge, lambda: (self._folded(bits, starts),), lambda: (bits,))
        return results | {"winners": bits}


def _quotient(number: Value, divisor: Number, source: Type) -> Value:
    """`number // divisor`. One that came from a byte needs no vectors of 64-bit products."""
    if source.bits > 8 or isinstance(divisor, Value):
        return number // divisor
    return (number * ceil_div(1 << 16, divisor)) >> 16


@dataclass(frozen=True)
class MirrorTransposed(Wrapper):
    """A gradient's `rule`, over centred windows of stride 1 that are mirrored on the axes `ranks`.

    Those windows are their own transpose if dy counts twice at an axis's ends, and dx half.
    """

    ranks: tuple[int, ...]

    @property
    def needs_windows(self) -> bool:
        return True

    def _at_ends(self, state: State, site: Site, factor: float) -> State:
        """`state`, times `factor` for each axis at whose end the site lies."""
        linear = self.rule.linear_fields
        one = site.builder.constant(self.state[linear[0]], 1)
        factors = [
            select(
                equal(window.index, 0) | equal(window.index, window.pooled.axis.out - 1),
                factor,
                one,
            )
            for window in site.windows
            if window.pooled.rank in self.ranks
        ]
        weight = math.prod(factors, start=one)
        return tuple(field * weight if n in linear else field for n, field in enumerate(state))

    def read(self, site: Site) -> State:
        return self._at_ends(self.rule.read(site), site, 2.0)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.rule.finish(self._at_ends(state, site, 0.5), site)


@dataclass(frozen=True)
class Ahead:
    """How far ahead a CPU prefetches, where a strip has only a few elements of each row."""

    distance: Bytes

    def prefetch(self, site: Site, name: str) -> None:
        (site.pointer(name) + self.distance).prefetch()


@dataclass(frozen=True)
class Extend(Rule):
    """Each target copies its one source's `bits`, or takes `fill` if it has none."""

    bits: int
    fill: int
    ahead: Ahead | None = None

    @property
    def state(self) -> tuple[Type, ...]:
        return (Type("uint", self.bits),)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return Operand("x", self.state[0], "source"), Operand("y", self.state[0], "result")

    def identity(self, builder: Builder) -> State:
        return (builder.constant(self.state[0], self.fill).wrapping(),)

    def read(self, site: Site) -> State:
        if self.ahead:
            self.ahead.prefetch(site, "x")
        return (site.load("x"),)

    def combine(self, a: State, b: State) -> State:
        return (b[0].broadcast(max(a[0].lanes, b[0].lanes)),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": state[0]}


@dataclass(frozen=True)
class AddBack(Rule):
    """Each element of "dx" gains the gradient of the positions of a "strip" that repeat it."""

    dtype: DType
    total: Type
    ahead: Ahead | None = None

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("strip", self.dtype), Operand("dx", storage(self.dtype), "update")

    def read(self, site: Site) -> State:
        return (widen(site.load("strip"), self.dtype).to(self.total),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        if self.ahead:
            self.ahead.prefetch(site, "dx")
        old = widen(site.load("dx"), self.dtype).to(self.total)
        return {"dx": narrow(old + state[0], self.dtype)}


@dataclass(frozen=True)
class Zeros(Elementwise):
    dtype: DType

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Output("y", self.dtype).operand,)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": site.builder.constant(storage(self.dtype), 0)}


@dataclass(frozen=True)
class Shift:
    """`out` positions from `first` on, of an axis that has `size` elements and repeats none."""

    size: Size
    out: Size
    first: Bytes

    def start(self, output: Number) -> Number:
        return output + self.first


@dataclass(frozen=True)
class StripIndices(Elementwise):
    """Turns "indices" into a strip into those of the elements that it repeats, or -1 for `cval`."""

    dtype: DType
    axes: tuple[Extension | Shift, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand("indices", storage(self.dtype), "update"),)

    @property
    def largest_index(self) -> int:
        return 1 << 62

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        rest = site.load("indices").to(I64)
        found, index, step = rest >= 0, site.builder.constant(I64, 0), 1
        rest = select(found, rest, 0)
        for axis in reversed(self.axes):
            element = axis.start(rest % axis.out)
            found &= (element >= 0) & (element < axis.size)
            index, rest, step = index + element * step, rest // axis.out, step * axis.size
        return {"indices": select(found, index, -1).to(storage(self.dtype))}
