"""The base of rules that change one part of another rule."""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.values import Number, Type, Value

from .rule import Operand, Rule
from .sites import Site


@dataclass(frozen=True)
class Wrapper(Rule):
    """A rule that does all that `rule` does, until a subclass overrides some of it."""

    rule: Rule

    @property
    def added(self) -> tuple[Operand, ...]:
        """The operands that it needs besides the rule's."""
        return ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(dict.fromkeys([*self.rule.operands, *self.added]))

    @property
    def associative(self) -> bool:  # type: ignore[override]
        return self.rule.associative

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return self.rule.in_place

    @property
    def counts(self) -> bool:  # type: ignore[override]
        return self.rule.counts

    @property
    def state(self) -> tuple[Type, ...]:
        return self.rule.state

    @property
    def idempotent(self) -> bool:
        return self.rule.idempotent

    @property
    def code_size(self) -> int:
        return self.rule.code_size

    @property
    def costly_read(self) -> bool:
        return self.rule.costly_read

    @property
    def numbering(self) -> str | None:
        return self.rule.numbering

    @property
    def largest_index(self) -> int:
        return self.rule.largest_index

    @property
    def needs_windows(self) -> bool:
        return self.rule.needs_windows

    @property
    def linear_fields(self) -> tuple[int, ...]:
        return self.rule.linear_fields

    @property
    def pivot_taps(self) -> int:
        return self.rule.pivot_taps

    def identity(self, builder: Builder) -> State:
        return self.rule.identity(builder)

    def read(self, site: Site) -> State:
        return self.rule.read(site)

    def mask(self, state: State, valid: Value) -> State:
        return self.rule.mask(state, valid)

    def offset_index(self, state: State, offset: Number) -> State:
        return self.rule.offset_index(state, offset)

    def combine(self, a: State, b: State) -> State:
        return self.rule.combine(a, b)

    def merge(self, a: State, b: State) -> State:
        return self.rule.merge(a, b)

    def pointwise(self, site: Site) -> State:
        return self.rule.pointwise(site)

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        return self.rule.gather(state, item, tap, pointwise)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.rule.finish(state, site)
