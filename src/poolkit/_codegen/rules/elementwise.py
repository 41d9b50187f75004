"""Rules with no window: each target is a function of the operands at its own place."""

from dataclasses import dataclass

from poolkit._problem.dtypes import DType

from ..builder import State
from ..values import Type, Value
from .base import Operand, Output, Rule, Site, own


class Elementwise(Rule):
    """Needs only `operands`, none of them a source, and `finish`."""

    in_place = True

    @property
    def state(self) -> tuple[Type, ...]:
        return ()

    def read(self, site: Site) -> State:
        return ()


@dataclass(frozen=True)
class Copy(Elementwise):
    dtype: DType

    @property
    def operands(self) -> tuple[Operand, ...]:
        return own("x", self.dtype), Output("y", self.dtype).operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": site.load("x")}
