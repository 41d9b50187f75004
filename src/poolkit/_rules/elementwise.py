"""Rules with no window: each target is a function of the operands at its position."""

from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import narrow, widen
from poolkit._ir.values import Type, Value
from poolkit._problem.dtypes import DType
from poolkit._stencil.rule import Operand, Output, Rule, pointwise
from poolkit._stencil.sites import Site
from poolkit._stencil.wrapper import Wrapper


class Elementwise(Rule):
    """A subclass gives only `operands`, none of them a source, and `finish`."""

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
        return pointwise("x", self.dtype), Output("y", self.dtype).operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": site.load("x")}


@dataclass(frozen=True)
class Copying(Wrapper):
    """`rule`, which also copies the operand "original" to "copy"."""

    dtype: DType

    @property
    def added(self) -> tuple[Operand, ...]:
        return pointwise("original", self.dtype), Output("copy", self.dtype).operand

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return self.rule.finish(state, site) | {"copy": site.load("original")}


@dataclass(frozen=True)
class Added(Wrapper):
    """`rule`, with the operand "addend" added to its result `name`."""

    name: str
    dtype: DType

    @property
    def added(self) -> tuple[Operand, ...]:
        return (pointwise("addend", self.dtype),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        result = site.unrounded(self.rule.finish(state, site)[self.name], self.dtype)
        return {self.name: narrow(result + widen(site.load("addend"), self.dtype), self.dtype)}
