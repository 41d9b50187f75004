"""A separable rule carried out in several passes, which hand on its raw states through memory."""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.values import Number, Type, Value

from .rule import Operand, Rule
from .sites import Site


@dataclass(frozen=True)
class Partial(Rule):
    """One leg. It `takes` states in place of reading, and `gives` them in place of finishing.

    States that are not `ordered` as their sources were are merged.
    """

    rule: Rule
    takes: bool
    gives: bool
    ordered: bool = True

    @property
    def operands(self) -> tuple[Operand, ...]:
        inner = self.rule.operands
        taken = [Operand(f"taken{n}", type, "source") for n, type in enumerate(self.state)]
        given = [Operand(f"given{n}", type, "result") for n, type in enumerate(self.state)]
        return (
            *(taken if self.takes else [operand for operand in inner if operand.is_source]),
            *(given if self.gives else [operand for operand in inner if not operand.is_source]),
        )

    @property
    def state(self) -> tuple[Type, ...]:
        return self.rule.state

    @property
    def idempotent(self) -> bool:
        return self.rule.idempotent

    @property
    def bulk(self) -> int:
        return self.rule.bulk

    @property
    def numbering(self) -> str | None:
        return self.rule.numbering

    @property
    def largest_number(self) -> int:
        return self.rule.largest_number

    @property
    def needs_windows(self) -> bool:
        return self.rule.needs_windows

    def identity(self, builder: Builder) -> State:
        return self.rule.identity(builder)

    def read(self, site: Site) -> State:
        if not self.takes:
            return self.rule.read(site)
        return tuple(site.load(f"taken{n}") for n in range(len(self.state)))

    def mask(self, state: State, valid: Value) -> State:
        return self.rule.mask(state, valid)

    def offset_index(self, state: State, number: Number) -> State:
        return self.rule.offset_index(state, number)

    def combine(self, a: State, b: State) -> State:
        return self.rule.combine(a, b) if self.ordered else self.merge(a, b)

    def merge(self, a: State, b: State) -> State:
        return self.rule.merge(a, b)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        if not self.gives:
            return self.rule.finish(state, site)
        return {f"given{n}": value for n, value in enumerate(state)}
