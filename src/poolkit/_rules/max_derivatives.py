"""The derivatives of max and min: values travel between an output and its winner."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import arithmetic, storage, widen
from poolkit._ir.values import F32, U16, Number, Type, Value, compare, equal, negate, select
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Blend
from poolkit._stencil.rule import Operand, Output, Rule, pointwise, source
from poolkit._stencil.sites import Site

from .elementwise import Elementwise


def is_tap(winner: Value, tap: Number) -> Number:
    return equal(winner, tap.wrapping().to(winner.type) if isinstance(tap, Value) else tap)


def add_where(mask: Number, state: State | None, term: Value) -> State:
    if state is None:
        return (select(mask, term, 0),)
    if isinstance(mask, bool):
        return (state[0] + term,) if mask else state
    return (term.builder.add_where(mask, state[0], term),)


def no_winner_unless(valid: Value, winner: Value) -> Value:
    if valid.lanes > 1 or winner.builder.target.is_gpu:
        return select(valid, winner, -1)
    return winner | negate(valid).spread(winner.type)  # a CPU would branch on a lone mask


@dataclass(frozen=True)
class _ByWinner(Rule):
    dtype: DType
    winners: DType

    associative = False

    @property
    def numbering(self) -> str | None:
        return "window"

    def _winner(self, site: Site) -> Value:
        """The site's winner, in lanes as wide as the state's so that a comparison's mask fits."""
        winner = site.load("winners")
        return winner.to(Type(winner.type.kind, max(winner.type.bits, self.state[0].bits)))


@dataclass(frozen=True)
class Epilogue(Elementwise):
    """How sums of `dy` become the gradient. A `signed` one takes the sign of x."""

    sums: DType
    output: Output
    signed: bool = False

    @property
    def at_input(self) -> tuple[Operand, ...]:
        x = [pointwise("x", self.output.dtype)] if self.signed else []
        return *x, self.output.operand

    @property
    def reads_input(self) -> bool:
        return self.signed or self.output.blend is Blend.ADD

    @property
    def operands(self) -> tuple[Operand, ...]:
        return pointwise("sums", self.sums), *self.at_input

    def write(self, total: Value, site: Site) -> dict[str, Value]:
        if self.signed:
            x = widen(site.load("x"), self.output.dtype)
            total = select(x < 0, -total, select(equal(x, 0), 0, total))
        return self.output.write(total, site)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.write(site.load("sums"), site)


@dataclass(frozen=True)
class MaxBackward(_ByWinner):
    """Each input adds up `dy` over the windows that it won.

    If windows are `disjoint` there is nothing to add.
    If winners are `monotone`, a later window's never lies before an earlier window's.
    """

    epilogue: Epilogue
    disjoint: bool
    monotone: bool = False
    total: Type = F32

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("dy", self.dtype), source("winners", self.winners), *self.epilogue.at_input

    @property
    def _moves_bits(self) -> bool:
        """Whether dx is a bit-for-bit copy of dy or 0, with no arithmetic."""
        plain = self.epilogue.output == Output("dx", self.dtype)
        return self.disjoint and plain and not self.epilogue.signed

    @property
    def state(self) -> tuple[Type, ...]:
        return (storage(self.dtype) if self._moves_bits else self.total,)

    def _pairs(self, winner: Value) -> bool:
        """Whether one test serves two taps, or two lanes, as it can on a GPU."""
        return self.winners.bits == 8 and not self.disjoint and winner.builder.target.is_gpu

    def read(self, site: Site) -> State:
        dy, winner = site.load("dy"), site.load("winners")
        winner = winner.to(U16) if self._pairs(winner) else self._winner(site)
        return dy if self._moves_bits else widen(dy, self.dtype).to(self.total), winner

    def mask(self, state: State, valid: Value) -> State:
        return state[0], no_winner_unless(valid, state[1])

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        dy, winner = item
        if self._pairs(winner) and isinstance(tap, int) and winner.lanes > 1:
            won = winner.builder.small_equal(winner, winner.builder.constant(winner.type, tap))
        elif self._pairs(winner) and isinstance(tap, int):
            two = winner.builder.vector([tap & ~1, tap | 1], U16)
            won = winner.builder.small_equal(winner.to(U16).broadcast(2), two).lane(tap & 1)
        else:
            won = is_tap(winner, tap)
        if self._moves_bits:
            return (select(won, dy, state[0] if state else 0),)
        return add_where(won, state, dy)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"dx": state[0]} if self._moves_bits else self.epilogue.write(state[0], site)


@dataclass(frozen=True)
class MaxTangent(_ByWinner):
    """Each output takes the element at its winner."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (
            source("x", self.dtype),
            pointwise("winners", self.winners),
            Output("y", self.dtype).operand,
        )

    @property
    def state(self) -> tuple[Type, ...]:
        return (storage(self.dtype),)

    def read(self, site: Site) -> State:
        return (site.load("x"),)

    def pointwise(self, site: Site) -> State:
        return (self._winner(site),)

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        return (select(is_tap(pointwise[0], tap), item[0], state[0] if state else 0),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": state[0]}


@dataclass(frozen=True)
class MaxBackwardAllTies(Rule):
    """Each input adds up `dy` over the windows whose result equals it."""

    dtype: DType
    output: Output

    associative = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        dtype = self.dtype
        return source("dy", dtype), source("y", dtype), pointwise("x", dtype), self.output.operand

    @property
    def state(self) -> tuple[Type, ...]:
        return (arithmetic(self.dtype),)

    def read(self, site: Site) -> State:
        return widen(site.load("dy"), self.dtype), widen(site.load("y"), self.dtype)

    def mask(self, state: State, valid: Value) -> State:
        return select(valid, state[0], 0), state[1]

    def pointwise(self, site: Site) -> State:
        return (widen(site.load("x"), self.dtype),)

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        return add_where(compare("eq", item[1], pointwise[0]), state, item[0])

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.output.write(state[0], site)
