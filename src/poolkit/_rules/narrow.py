"""Sums of so few small integers that 32-bit lanes hold them, where all of them need 64 bits."""

import itertools
import operator
from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import widen
from poolkit._ir.values import I32, Type, Value
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Rule
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper


@dataclass(frozen=True)
class Narrow(Wrapper):
    """A `rule` whose state is the sum of the elements, and perhaps that of their squares."""

    dtype: DType

    @property
    def state(self) -> tuple[Type, ...]:
        return (I32,) * len(self.rule.state)

    def identity(self, builder: Builder) -> State:
        return Rule.identity(self, builder)

    def read(self, site: Site) -> State:
        element = widen(site.load("x"), self.dtype).to(I32)
        return tuple(itertools.accumulate([element] * len(self.state), operator.mul))

    def mask(self, state: State, valid: Value) -> State:
        return Rule.mask(self, state, valid)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.rule.finish(tuple(map(Value.to, state, self.rule.state)), site)


def narrow(rule: Rule, dtype: DType, sources: int) -> Rule:
    """The rule in 32 bits, if its state is wider and those hold so many `sources` of `dtype`."""
    if dtype.is_float or rule.state[0].bits <= 32:
        return rule
    largest = max(dtype.largest, -dtype.lowest) ** len(rule.state)
    return Narrow(rule, dtype) if largest * sources <= I32.range[1] else rule
