"""The derivatives of max and min: values travel between an output and its winner."""

from dataclasses import dataclass

from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Blend

from ..builder import State
from ..convert import arithmetic, storage, widen
from ..values import F32, U32, Number, Type, Value, compare, equal, minimum, select
from .base import Operand, Output, Rule, Site, own, source


def _is_tap(winner: Value, number: Number) -> Number:
    return equal(winner, number.wrapping().to(winner.type) if isinstance(number, Value) else number)


def _add_where(mask: Number, state: State | None, term: Value) -> State:
    if state is None:
        return (select(mask, term, 0),)
    if term.builder.target.is_gpu:  # one predicated addition
        return (select(mask, state[0] + term, state[0]),)
    return (state[0] + select(mask, term, 0),)


@dataclass(frozen=True)
class _ByWinner(Rule):
    dtype: DType
    winners: DType

    separable = False

    @property
    def numbering(self) -> str | None:
        return "window"

    def _winner(self, site: Site) -> Value:
        """In lanes as wide as the state's, so that a comparison's mask fits it."""
        winner = site.load("winners")
        return winner.to(Type(winner.type.kind, max(winner.type.bits, self.state[0].bits)))


@dataclass(frozen=True)
class Route(_ByWinner):
    """Each input adds up `dy` over the windows that it won.

    If windows are `disjoint` there is nothing to add. A `signed` gradient takes the sign of x.
    Winners that poolkit found are `monotone`: a later window's never lies before an earlier one's.
    With under 32 taps single ones can be `one_hot`: a GPU tests seven bits at once.
    """

    output: Output
    disjoint: bool
    signed: bool = False
    monotone: bool = False
    one_hot: bool = False
    total: Type = F32

    @property
    def operands(self) -> tuple[Operand, ...]:
        x = [own("x", self.output.dtype)] * self.signed
        return source("dy", self.dtype), source("winners", self.winners), *x, self.output.operand

    @property
    def _moves_bits(self) -> bool:
        plain = self.output.blend is Blend.PLAIN and self.output.dtype is self.dtype
        return self.disjoint and plain and not self.signed

    @property
    def state(self) -> tuple[Type, ...]:
        return (storage(self.dtype) if self._moves_bits else self.total,)

    def _is_one_hot(self, winner: Value) -> bool:
        return self.one_hot and winner.lanes == 1

    def read(self, site: Site) -> State:
        dy, winner = site.load("dy"), self._winner(site)
        if self._is_one_hot(winner):
            winner = site.builder.constant(U32, 1) << minimum(winner.to(U32), 31)
        return dy if self._moves_bits else widen(dy, self.dtype).to(self.total), winner

    def mask(self, state: State, valid: Value) -> State:
        return state[0], select(valid, state[1], 0 if self._is_one_hot(state[1]) else -1)

    def gather(self, state: State | None, item: State, number: Number, own: State) -> State:
        if not self._is_one_hot(item[1]):
            won = _is_tap(item[1], number)
        elif isinstance(number, int):
            won = item[1].builder.has_bit(item[1], number)
        else:
            won = compare("ne", item[1] >> minimum(number, 30).to(U32) & 1, 0)
        if self._moves_bits:
            return (select(won, item[0], state[0] if state else 0),)
        return _add_where(won, state, item[0])

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        (total,) = state
        if self._moves_bits:
            return {self.output.name: total}
        if self.signed:
            x = widen(site.load("x"), self.output.dtype)
            total = select(x < 0, -total, select(equal(x, 0), 0, total))
        return self.output.write(total, site)


@dataclass(frozen=True)
class Pick(_ByWinner):
    """Each output takes the element at its winner."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (
            source("x", self.dtype),
            own("winners", self.winners),
            Output("y", self.dtype).operand,
        )

    @property
    def state(self) -> tuple[Type, ...]:
        return (storage(self.dtype),)

    def read(self, site: Site) -> State:
        return (site.load("x"),)

    def own(self, site: Site) -> State:
        return (self._winner(site),)

    def gather(self, state: State | None, item: State, number: Number, own: State) -> State:
        return (select(_is_tap(own[0], number), item[0], state[0] if state else 0),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": state[0]}


@dataclass(frozen=True)
class Ties(Rule):
    """Each input adds up `dy` over the windows whose result equals it."""

    dtype: DType
    output: Output

    separable = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        dtype = self.dtype
        return source("dy", dtype), source("y", dtype), own("x", dtype), self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        return (arithmetic(self.dtype),)

    def read(self, site: Site) -> State:
        return widen(site.load("dy"), self.dtype), widen(site.load("y"), self.dtype)

    def mask(self, state: State, valid: Value) -> State:
        return select(valid, state[0], 0), state[1]

    def own(self, site: Site) -> State:
        return (widen(site.load("x"), self.dtype),)

    def gather(self, state: State | None, item: State, number: Number, own: State) -> State:
        return _add_where(compare("eq", item[1], own[0]), state, item[0])

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.output.write(state[0], site)
