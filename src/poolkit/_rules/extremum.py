"""Max and min, with or without their winners."""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import arithmetic, narrow, storage, widen
from poolkit._ir.values import Number, Type, Value, all_of, compare, negate, select
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Blend
from poolkit._stencil.access import Window, tap_weights
from poolkit._stencil.rule import Operand, Output, Rule, source
from poolkit._stencil.sites import Site

from .comparators import Comparator


@dataclass(frozen=True)
class Winners:
    """Where winners' indices go, what they count `within`, and the type that carries them."""

    output: Output
    within: str
    type: Type


@dataclass(frozen=True)
class Extremum(Rule):
    """A max or min. Its state is the best key so far and, if winners are wanted, that key's index.

    With `magnitude` it compares the elements' absolute values, in the comparator's dtype.
    """

    dtype: DType
    comparator: Comparator
    output: Output | None
    winners: Winners | None = None
    finite: bool = False
    magnitude: bool = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        outputs = [self.output, self.winners and self.winners.output]
        return source("x", self.dtype), *[output.operand for output in outputs if output]

    @property
    def state(self) -> tuple[Type, ...]:
        return (
            (self.comparator.type, self.winners.type) if self.winners else (self.comparator.type,)
        )

    @property
    def idempotent(self) -> bool:
        return True

    @property
    def numbering(self) -> str | None:
        return self.winners.within if self.winners else None

    @property
    def largest_index(self) -> int:
        return 1 << 62 if self.winners and self.winners.type.bits == 64 else 0

    @property
    def needs_windows(self) -> bool:
        return bool(self.winners) or self.comparator.skip_nan

    def identity(self, builder: Builder) -> State:
        return self.comparator.worst(builder), *self._zero_index(builder)

    def _zero_index(self, builder: Builder) -> State:
        return tuple(builder.constant(type, 0).wrapping() for type in self.state[1:])

    def read(self, site: Site) -> State:
        bits = site.load("x")
        if self.magnitude:
            number = widen(bits, self.dtype).to(arithmetic(self.dtype))
            bits = narrow(abs(number), self.comparator.dtype)
        return self.comparator.key(bits), *self._zero_index(site.builder)

    def mask(self, state: State, valid: Value) -> State:
        # A masked tap can only win a window of worst keys, whose winner `finish` corrects.
        return select(valid, state[0], self.comparator.worst(valid.builder)), *state[1:]

    def offset_index(self, state: State, offset: Number) -> State:
        if not self.winners:
            return state
        if isinstance(offset, Value):
            offset = offset.wrapping().to(self.winners.type)
        return state[0], (state[1] + offset).wrapping()

    def combine(self, a: State, b: State) -> State:
        if not self.winners:
            return (self.comparator.best(a[0], b[0]),)
        return self.comparator.best_pair((a[0], a[1]), (b[0], b[1]))

    def merge(self, a: State, b: State) -> State:
        if not self.winners:
            return self.combine(a, b)
        wins = self.wins(b, a, ordered=False)
        return select(wins, b[0], a[0]), select(wins, b[1], a[1])

    def wins(self, b: State, a: State, ordered: bool) -> Number:
        """Whether the winner of both states is `b`'s, as `combine` or else `merge` has it."""
        beats = self.comparator.beats
        if ordered:
            return beats(b[0], a[0])
        return beats(b[0], a[0]) | (negate(beats(a[0], b[0])) & (b[1] < a[1]))

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        comparator, key, builder = self.comparator, state[0], site.builder
        windows = site.windows if self.needs_windows else []
        found = all_of([w.pooled.none_empty or w.count("real") > 0 for w in windows])
        if site.kept is not None and not comparator.skip_nan:
            found = site.kept > 0
        if comparator.skip_nan:
            key = select(found, key, comparator.element(builder, comparator.empty))
        if self.finite:
            lowest = comparator.element(builder, comparator.dtype.lowest)
            found = comparator.beats(key, lowest)
            key = select(found, key, lowest)
        results = self._value(comparator.bits(key), site)
        if self.winners:
            if comparator.skip_nan:
                found &= negate(comparator.is_worst(key))
            index = self._index(state, windows, self.winners, site.kept is not None)
            output = self.winners.output
            signed = arithmetic(output.dtype) if output.dtype.is_float else storage(output.dtype)
            results |= output.write(select(found, index.to(signed), -1), site)
        return results

    def _value(self, bits: Value, site: Site) -> dict[str, Value]:
        if not self.output:
            return {}
        if self.output.blend is Blend.PLAIN and not self.magnitude:
            return {self.output.name: bits}
        number = widen(bits, self.comparator.dtype)
        if self.magnitude:
            nothing = compare("lt", number, 0, unordered=self.comparator.skip_nan)
            number = select(nothing, 0, number)
        return self.output.write(number, site)

    def _index(self, state: State, windows: list[Window], winners: Winners, counted: bool) -> Value:
        """The winner's index as it is stored. A `counted` window's is always a real tap's."""
        key, index = state
        weights = tap_weights([window.pooled for window in windows], winners.within)
        if not (self.comparator.skip_nan or counted):
            # Among worst keys a masked tap may have won, in the place of the first real one.
            first = sum(w.first_real * weight for w, weight in zip(windows, weights, strict=True))
            blank = key, *self._zero_index(key.builder)
            index = select(self.comparator.is_worst(key), self.offset_index(blank, first)[1], index)
        if winners.within == "plane":
            origin = 0
            for window in windows:
                origin = origin * window.pooled.axis.size + window.start
            index = self.offset_index((key, index), origin)[1]
        return index
