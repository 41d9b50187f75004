"""The wrappers that give any rule a mask, a least count and a result for empty windows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import widen
from poolkit._ir.values import I64, Number, Type, Value, all_of, equal, is_nan, negate, select
from poolkit._problem.axis import Length
from poolkit._problem.dtypes import BOOL, DType
from poolkit._stencil.rule import Operand, pointwise, source
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper


@dataclass(frozen=True)
class Counted(Wrapper):
    """`rule` over the elements of "x" that are kept, whose number it finds as `site.kept`.

    masked: an element is left out if "where" is false. To the rule it is then like padding.
    skipped: x's type, if NaN is left out too.
    least: a window with fewer elements is short. It has no winner, its "y" has the bits `empty`,
        and any other result is 0.
    """

    masked: bool
    skipped: DType | None
    counter: Type
    least: Length
    empty: int

    @property
    def _leaves_out(self) -> bool:
        return self.masked or self.skipped is not None

    @property
    def _adds_field(self) -> bool:
        return self._leaves_out and not self.rule.counts

    @property
    def added(self) -> tuple[Operand, ...]:
        return (source("where", BOOL),) if self.masked else ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        # Schedules take the first operand for a source, and the rule may have none.
        return tuple(sorted(super().operands, key=lambda operand: not operand.is_source))

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.counter, *self.rule.state) if self._adds_field else self.rule.state

    @property
    def counts(self) -> bool:  # type: ignore[override]
        return self._leaves_out or self.rule.counts

    @property
    def idempotent(self) -> bool:
        return self.rule.idempotent and not self._leaves_out

    @property
    def needs_windows(self) -> bool:
        return True

    def _split(self, state: State) -> tuple[State, State]:
        """The added field, if there is one, and the rule's own."""
        return state[: self._adds_field], state[self._adds_field :]

    def _count(self, builder: Builder, count: int) -> State:
        return (builder.constant(self.counter, count).wrapping(),) if self._adds_field else ()

    def identity(self, builder: Builder) -> State:
        return *self._count(builder, 0), *self.rule.identity(builder)

    def read(self, site: Site) -> State:
        kept = [site.load("where") > 0] if self.masked else []
        if self.skipped:
            kept.append(negate(is_nan(widen(site.load("x"), self.skipped))))
        state = *self._count(site.builder, 1), *self.rule.read(site)
        return self.mask(state, all_of(kept)) if kept else state

    def mask(self, state: State, valid: Value) -> State:
        count, own = self._split(state)
        return *[select(valid, each, 0).wrapping() for each in count], *self.rule.mask(own, valid)

    def offset_index(self, state: State, offset: Number) -> State:
        count, own = self._split(state)
        return *count, *self.rule.offset_index(own, offset)

    def _joined(self, a: State, b: State, join: Callable[[State, State], State]) -> State:
        if not self._adds_field:
            return join(a, b)
        own = join(a[1:], b[1:])
        if self.rule.numbering:  # what is left out must not win a tie with the worst element
            for empty, other in (a, b), (b, a):
                pairs = zip(other[1:], own, strict=True)
                own = tuple(select(equal(empty[0], 0), *pair) for pair in pairs)
        return (a[0] + b[0]).wrapping(), *own

    def combine(self, a: State, b: State) -> State:
        return self._joined(a, b, self.rule.combine)

    def merge(self, a: State, b: State) -> State:
        return self._joined(a, b, self.rule.merge)

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        if not self._adds_field:
            return self.rule.gather(state, item, tap, pointwise)
        count = (state[0] + item[0]).wrapping() if state else item[0]
        return count, *self.rule.gather(state and state[1:], item[1:], tap, pointwise)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        count: Number
        if self._leaves_out:
            count, results = state[0], self.rule.finish(self._split(state)[1], site.of(state[0]))
        else:
            count = math.prod(window.count("real") for window in site.windows)
            results = self.rule.finish(state, site)
        if (self.least > 0) is False:
            return results
        least: Number = self.least
        if isinstance(count, Value) and isinstance(least, Value):
            least = least.to(count.type) if count.is_float else least
        elif isinstance(count, Value) and not count.is_float and least >= 1 << 31:
            count = count.to(I64)
        short = count < least
        return {
            name: select(short, self._blank(name, bits), bits) for name, bits in results.items()
        }

    def _blank(self, name: str, like: Value) -> Value:
        bits = {"y": self.empty, "indices": -1}.get(name, -1 if name.startswith("winners") else 0)
        word = like.builder.constant(Type("int", like.type.bits), bits).wrapping()
        return word.bitcast(like.type.times(1))


@dataclass(frozen=True)
class Masked(Wrapper):
    """A gradient's `rule`, whose result is 0 at the elements for which "where" is false."""

    @property
    def added(self) -> tuple[Operand, ...]:
        return (pointwise("where", BOOL),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        kept = site.load("where") > 0
        return {name: select(kept, bits, 0) for name, bits in self.rule.finish(state, site).items()}
