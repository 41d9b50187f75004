"""What a rule offers to schedules, and what it may ask of them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import arithmetic, narrow, storage, widen
from poolkit._ir.values import Number, Type, Value, select
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Blend

if TYPE_CHECKING:
    from .sites import Site


class Operand(NamedTuple):
    """A "source" is read at each tap. The others lie at the target: read, written, or both.

    The exception is an "indexed" one, which the rule reads and writes where it likes, on one lane.
    """

    name: str
    type: Type
    role: Literal["source", "pointwise", "result", "update", "indexed"]

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def is_source(self) -> bool:
        return self.role == "source"

    @property
    def is_written(self) -> bool:
        return self.role in ("result", "update", "indexed")


def source(name: str, dtype: DType) -> Operand:
    return Operand(name, storage(dtype), "source")


def pointwise(name: str, dtype: DType) -> Operand:
    return Operand(name, storage(dtype), "pointwise")


@dataclass(frozen=True)
class Output:
    """Where a rule's number goes, scaled and blended on the way."""

    name: str
    dtype: DType
    blend: Blend = Blend.PLAIN

    @property
    def operand(self) -> Operand:
        role: Literal["update", "result"] = "update" if self.blend is Blend.ADD else "result"
        return Operand(self.name, storage(self.dtype), role)

    def write(self, number: Value, site: "Site") -> dict[str, Value]:
        if self.blend is not Blend.PLAIN:
            real = number.type if number.is_float else arithmetic(self.dtype)
            number = number.to(real) * site.alpha.to(real)
            if self.blend is Blend.ADD:
                number += widen(site.load(self.name), self.dtype).to(real) * site.beta.to(real)
        return {self.name: narrow(number, self.dtype)}


class Rule:
    """A frozen dataclass that turns sources into a target, on values of any number of lanes.

    A separable rule `read`s each source into a state and `combine`s states, in any grouping, so
    it can go axis by axis. Any other `gather`s each (source, target) pair on its own.
    """

    associative = True
    in_place = False
    """A result may be the very memory of a source."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    @property
    def state(self) -> tuple[Type, ...]:
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        return sum(type.size for type in self.state)

    @property
    def idempotent(self) -> bool:
        """Meeting a source twice changes nothing."""
        return False

    @property
    def bulk(self) -> int:
        """How many times a sum's code its reads and results take."""
        return 1

    @property
    def numbering(self) -> str | None:
        """Whether taps are numbered within their "window" or their "plane", if at all."""
        return None

    @property
    def largest_number(self) -> int:
        """A bound on those numbers."""
        return 0

    @property
    def needs_windows(self) -> bool:
        """It asks its sites for their `windows`."""
        return False

    def identity(self, builder: Builder) -> State:
        return tuple(builder.constant(type, 0) for type in self.state)

    def read(self, site: "Site") -> State:
        raise NotImplementedError

    def mask(self, state: State, valid: Value) -> State:
        """`state` where `valid`, and elsewhere one that changes nothing."""
        blanks = self.identity(valid.builder)
        return tuple(select(valid, *pair) for pair in zip(state, blanks, strict=True))

    def offset_index(self, state: State, number: Number) -> State:
        """Add to the number of the tap that `state` remembers."""
        return state

    def combine(self, a: State, b: State) -> State:
        """All of `a`'s sources come before `b`'s."""
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def merge(self, a: State, b: State) -> State:
        """`combine` for sources in any order."""
        return self.combine(a, b)

    def pointwise(self, site: "Site") -> State:
        """What `gather` needs to know of the target."""
        return ()

    def gather(self, state: State | None, item: State, number: Number, pointwise: State) -> State:
        """Take in a source that was `read` as `item`, and is tap `number` of their window."""
        raise NotImplementedError

    def finish(self, state: State, site: "Site") -> dict[str, Value]:
        """The bits of each written operand."""
        raise NotImplementedError
