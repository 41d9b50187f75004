"""The mean and the variance in one pass, accurate however far the elements lie from zero."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import arithmetic, widen
from poolkit._ir.elementary import multiply_add
from poolkit._ir.values import Type, Value, maximum, select
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Rule, source
from poolkit._stencil.sites import Site


@dataclass(frozen=True)
class Deviations(Rule):
    """The base of the rules that work out a variance of "x", in `total`.

    A state has a count, a pivot, and the sums of the deviations from the pivot and of their
    squares. The pivot is one of the elements, so a constant run has a variance of exactly 0.
    """

    dtype: DType
    total: Type

    counts = True

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,) * 4

    def read(self, site: Site) -> State:
        zero, one = (site.builder.constant(self.total, number) for number in (0, 1))
        return one, widen(site.load("x"), self.dtype).to(self.state[1]), zero, zero

    def _gap(self, other: Value, pivot: Value) -> Value:
        return other - pivot

    def combine(self, a: State, b: State) -> State:
        (count, pivot, deviations, squares), (more, other, more_deviations, more_squares) = a, b
        pivot = select(count > 0, pivot, other)
        gap = self._gap(other, pivot)
        if more.name is None and more.offset == 1:  # one element, as nearly all are
            return count + 1, pivot, deviations + gap, multiply_add(gap, gap, squares)
        moved = multiply_add(more, gap, more_deviations)
        # One element must round as it does above, which only a specialised kernel may foresee.
        squares = multiply_add(gap, moved + more_deviations, squares + more_squares)
        return count + more, pivot, deviations + moved, squares


@dataclass(frozen=True)
class Moments(Deviations):
    """The mean and the biased variance, for a wrapper to write."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (source("x", self.dtype),)

    def totals(self, state: State) -> dict[str, Value]:
        """They are rounded as they will be stored, so the gradient sees the same numbers."""
        count, pivot, deviations, squares = state
        offset, stored = deviations / count, arithmetic(self.dtype)
        variance = maximum(0.0, squares / count - offset * offset)
        return {"mean": (pivot + offset).to(stored), "variance": variance.to(stored)}
