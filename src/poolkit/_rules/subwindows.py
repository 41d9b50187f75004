"""The gradient of a max in stages, which compare far fewer winners than one pass would.

A window's winner also wins every part of the window that holds it. So all windows whose winners lie
in one sub-window have the same winner, and their gradients can be summed before it is sought.
"""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import float_dtype, storage, widen
from poolkit._ir.values import I32, Number, Type, Value, minimum, select
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, Rule, source
from poolkit._stencil.sites import Site

from .max_derivatives import add_where, no_winner_unless

# With this added, a signed comparison orders numbers as an unsigned one would, which AVX2 lacks.
_BIAS = -(1 << 31)


@dataclass(frozen=True)
class ToSubwindows(Rule):
    """Each sub-window adds up `dy` over the windows whose winner it holds, and notes that winner.

    A window has `count` sub-windows, which are the taps of this pass. Each starts `step` winners'
    numbers after the one before, and has `length` numbers. One that holds no winner gets a number
    that is not below `length`, in the dtype `winners`.
    """

    dtype: DType
    winners: DType
    total: Type
    count: int
    step: int
    length: int

    associative = False

    @property
    def operands(self) -> tuple[Operand, ...]:
        results = Output("sums", float_dtype(self.total)), Output("subwinners", self.winners)
        sources = source("dy", self.dtype), source("winners", self.winners)
        return *sources, *[each.operand for each in results]

    @property
    def state(self) -> tuple[Type, ...]:
        return self.total, I32

    @property
    def numbering(self) -> str | None:
        return "window"

    def identity(self, builder: Builder) -> State:
        return builder.constant(self.total, 0), builder.constant(I32, I32.range[1]).wrapping()

    def read(self, site: Site) -> State:
        dy = widen(site.load("dy"), self.dtype).to(self.total)
        return dy, site.load("winners").to(I32).wrapping()

    def mask(self, state: State, valid: Value) -> State:
        return state[0], no_winner_unless(valid, state[1])

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        dy, winner = item
        tap = tap.wrapping().to(I32) if isinstance(tap, Value) else tap
        number = (winner - tap * self.step + _BIAS).wrapping().materialised()
        # Sub-windows may overlap, and the last to hold a winner takes its gradient.
        end = select(tap < self.count - 1, _BIAS + self.step, _BIAS + self.length)
        (total,) = add_where(number < end, state and state[:1], dy)
        return total, minimum(state[1], number) if state else number

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        number = state[1] if self.winners.bits < 32 else state[1] ^ _BIAS
        return {"sums": state[0], "subwinners": number.to(storage(self.winners))}
