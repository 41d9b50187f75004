"""The rules that fill an edge strip, add its gradient back, and correct its indices."""

from dataclasses import dataclass

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import narrow, storage, widen
from poolkit._ir.values import I64, Number, Type, Value, select
from poolkit._problem.axis import Size
from poolkit._problem.borders import Extension
from poolkit._problem.dtypes import DType
from poolkit._stencil.parameters import Bytes
from poolkit._stencil.rule import Operand, Output, Rule, source
from poolkit._stencil.sites import Site

from .elementwise import Elementwise


@dataclass(frozen=True)
class Ahead:
    """How far ahead a CPU prefetches, where a strip has only a few elements of each row."""

    distance: Bytes

    def prefetch(self, site: Site, name: str) -> None:
        (site.pointer(name) + self.distance).prefetch()


@dataclass(frozen=True)
class Extend(Rule):
    """Each target copies its one source's `bits`, or takes `fill` if it has none."""

    bits: int
    fill: int
    ahead: Ahead | None = None

    @property
    def state(self) -> tuple[Type, ...]:
        return (Type("uint", self.bits),)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return Operand("x", self.state[0], "source"), Operand("y", self.state[0], "result")

    def identity(self, builder: Builder) -> State:
        return (builder.constant(self.state[0], self.fill).wrapping(),)

    def read(self, site: Site) -> State:
        if self.ahead:
            self.ahead.prefetch(site, "x")
        return (site.load("x"),)

    def combine(self, a: State, b: State) -> State:
        return (b[0].broadcast(max(a[0].lanes, b[0].lanes)),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": state[0]}


@dataclass(frozen=True)
class AddBack(Rule):
    """Each element of "dx" gains the gradient of the positions of a "strip" that repeat it."""

    dtype: DType
    total: Type
    ahead: Ahead | None = None

    @property
    def state(self) -> tuple[Type, ...]:
        return (self.total,)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return source("strip", self.dtype), Operand("dx", storage(self.dtype), "update")

    def read(self, site: Site) -> State:
        return (widen(site.load("strip"), self.dtype).to(self.total),)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        if self.ahead:
            self.ahead.prefetch(site, "dx")
        old = widen(site.load("dx"), self.dtype).to(self.total)
        return {"dx": narrow(old + state[0], self.dtype)}


@dataclass(frozen=True)
class Zeros(Elementwise):
    dtype: DType

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Output("y", self.dtype).operand,)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"y": site.builder.constant(storage(self.dtype), 0)}


@dataclass(frozen=True)
class Shift:
    """`out` positions from `first` on, of an axis that has `size` elements and repeats none."""

    size: Size
    out: Size
    first: Bytes

    def start(self, output: Number) -> Number:
        return output + self.first


@dataclass(frozen=True)
class StripIndices(Elementwise):
    """Turns "indices" into a strip into those of the elements that it repeats, or -1 for `cval`."""

    dtype: DType
    axes: tuple[Extension | Shift, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Operand("indices", storage(self.dtype), "update"),)

    @property
    def largest_index(self) -> int:
        return 1 << 62

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        rest = site.load("indices").to(I64)
        found, index, step = rest >= 0, site.builder.constant(I64, 0), 1
        rest = select(found, rest, 0)
        for axis in reversed(self.axes):
            element = axis.start(rest % axis.out)
            found &= (element >= 0) & (element < axis.size)
            index, rest, step = index + element * step, rest // axis.out, step * axis.size
        return {"indices": select(found, index, -1).to(storage(self.dtype))}
