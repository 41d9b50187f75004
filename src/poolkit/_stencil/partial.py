"""An associative rule carried out in several passes, which hand on its states through memory."""

from dataclasses import dataclass, replace

from poolkit._ir.builder import State
from poolkit._ir.values import Value

from .rule import Operand, Rule
from .sites import Site
from .wrapper import Wrapper


@dataclass(frozen=True)
class Partial(Wrapper):
    """One pass of `rule`.

    reads_state: its sources are the states that an earlier pass wrote, not the rule's own.
    writes_state: it stores its states unfinished, for a later pass.
    ordered: the states that it reads come in their sources' order; otherwise they are merged.
    """

    reads_state: bool
    writes_state: bool
    ordered: bool = True

    @property
    def operands(self) -> tuple[Operand, ...]:
        sources = [operand for operand in self.rule.operands if operand.is_source]
        at_target = [operand for operand in self.rule.operands if operand.is_at_target]
        uniforms = [operand for operand in self.rule.operands if operand.is_uniform]
        fields = list(enumerate(self.state))
        if self.reads_state:
            sources = [Operand(f"state_in{n}", type, "source") for n, type in fields]
        if self.writes_state:
            at_target = [Operand(f"state_out{n}", type, "result") for n, type in fields]
        return *sources, *at_target, *uniforms

    @property
    def costly_read(self) -> bool:
        return self.rule.costly_read and not self.reads_state

    def narrowed(self, sources: int) -> Rule:
        inner = self.rule.narrowed(sources)
        if self.reads_state or inner is self.rule:
            return self
        assert isinstance(inner, Wrapper)
        return replace(inner, rule=self)

    def read(self, site: Site) -> State:
        if not self.reads_state:
            return self.rule.read(site)
        return tuple(site.load(f"state_in{n}") for n in range(len(self.state)))

    def combine(self, a: State, b: State) -> State:
        return self.rule.combine(a, b) if self.ordered else self.merge(a, b)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        if not self.writes_state:
            return self.rule.finish(state, site)
        return {f"state_out{n}": value for n, value in enumerate(state)}
