"""A rule is a reduction's arithmetic, apart from any loop. This is what it offers to schedules."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from poolkit._ir.builder import Builder, State
from poolkit._ir.convert import arithmetic, storage, widen
from poolkit._ir.values import Number, Type, Value, select
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Blend

if TYPE_CHECKING:
    from .sites import Site


class Operand(NamedTuple):
    """An array that a rule uses, in one of these roles.

    source: read at each tap.
    pointwise, result, update: at the target, and read, written, or both.
    indexed: read and written where the rule likes, on one lane.
    uniform: read at a source or a target alike, since it is constant along the pooled axes.
    """

    name: str
    type: Type
    role: Literal["source", "pointwise", "result", "update", "indexed", "uniform"]

    @property
    def size(self) -> int:
        return self.type.size

    @property
    def is_source(self) -> bool:
        return self.role == "source"

    @property
    def is_uniform(self) -> bool:
        return self.role == "uniform"

    @property
    def is_at_target(self) -> bool:
        return not (self.is_source or self.is_uniform)

    @property
    def is_written(self) -> bool:
        return self.role in ("result", "update", "indexed")


def source(name: str, dtype: DType) -> Operand:
    return Operand(name, storage(dtype), "source")


def pointwise(name: str, dtype: DType) -> Operand:
    return Operand(name, storage(dtype), "pointwise")


def uniform(name: str, dtype: DType) -> Operand:
    return Operand(name, storage(dtype), "uniform")


@dataclass(frozen=True)
class Output:
    """Where a rule's result goes, scaled and blended on the way."""

    name: str
    dtype: DType
    blend: Blend = Blend.PLAIN

    @property
    def operand(self) -> Operand:
        role: Literal["update", "result"] = "update" if self.blend is Blend.ADD else "result"
        return Operand(self.name, storage(self.dtype), role)

    def write(self, number: Value, site: "Site") -> dict[str, Value]:
        """The bits to store for `number`, as `Rule.finish` returns them."""
        if self.blend is not Blend.PLAIN:
            real = number.type if number.is_float else arithmetic(self.dtype)
            number = number.to(real) * site.alpha.to(real)
            if self.blend is Blend.ADD:
                number += widen(site.load(self.name), self.dtype).to(real) * site.beta.to(real)
        return {self.name: site.rounded(number, self.dtype)}


class Rule:
    """A frozen dataclass that turns sources into a target, on values of any number of lanes.

    An associative rule `read`s each source into a state and `combine`s states, in any grouping, so
    it can go axis by axis. Any other `gather`s its sources one at a time for each target.
    """

    associative = True
    in_place = False
    """Whether a result may be the very memory of a source."""
    whole_window = False
    """Whether it does neither, but takes each window at once, from schedules of its own."""

    counts = False
    """Whether the first field of its state is the number of sources."""

    @property
    def operands(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    @property
    def state(self) -> tuple[Type, ...]:
        """The type of each field of the accumulator."""
        raise NotImplementedError

    @property
    def state_bytes(self) -> int:
        return sum(type.size for type in self.state)

    @property
    def idempotent(self) -> bool:
        """Whether reading a source twice changes nothing."""
        return False

    @property
    def code_size(self) -> int:
        """The size of the code that reads and finishes, as a multiple of a sum's."""
        return 1

    @property
    def costly_read(self) -> bool:
        """Whether reading a source takes longer than a trip of its state through memory."""
        return False

    @property
    def numbering(self) -> str | None:
        """Whether a winner's index counts within its "window" or "plane"; None if there is none."""
        return None

    @property
    def takes_any_order(self) -> bool:
        """Whether a target's sources may be visited in any order."""
        return self.associative and not self.numbering

    @property
    def largest_index(self) -> int:
        """A bound on the indices that the rule works out, if they may pass 32 bits."""
        return 0

    @property
    def needs_windows(self) -> bool:
        """Whether it asks its sites for their `windows`."""
        return False

    @property
    def linear_fields(self) -> tuple[int, ...]:
        """The fields to multiply by n, so that a state's sources count n times, if any can be."""
        return ()

    @property
    def pivot_taps(self) -> int:
        """If it takes a `Site.pivot`, how many taps all the windows of a tile must share.

        A state's first field is then its sources' deviation from that, or from 0 if there is none.
        """
        return 0

    def narrowed(self, sources: int) -> "Rule":
        """The rule, or a wrapper with a narrower state for targets of at most so many sources."""
        return self

    def identity(self, builder: Builder) -> State:
        """The state of no sources."""
        return tuple(builder.constant(type, 0) for type in self.state)

    def read(self, site: "Site") -> State:
        """The state of one source, or for a rule that gathers the item that it takes in."""
        raise NotImplementedError

    def mask(self, state: State, valid: Value) -> State:
        """`state` where `valid`, and elsewhere one that changes nothing."""
        blanks = self.identity(valid.builder)
        return tuple(select(valid, *pair) for pair in zip(state, blanks, strict=True))

    def offset_index(self, state: State, offset: Number) -> State:
        """`state` with `offset` added to its winner's index."""
        return state

    def combine(self, a: State, b: State) -> State:
        """The state of both states' sources. All of `a`'s come before `b`'s."""
        return tuple(x + y for x, y in zip(a, b, strict=True))

    def extend(self, state: State, latest: State) -> State:
        """The same as `combine`, where `state` ends a long chain of dependent operations.

        On x86 a max first tests its first operand for NaN, so that had better not be `state`.
        """
        commutes = self.idempotent and not self.numbering
        return self.combine(latest, state) if commutes else self.combine(state, latest)

    def merge(self, a: State, b: State) -> State:
        """The same as `combine`, for sources in any order."""
        return self.combine(a, b)

    def pointwise(self, site: "Site") -> State:
        """What `gather` needs to know of the target."""
        return ()

    def gather(self, state: State | None, item: State, tap: Number, pointwise: State) -> State:
        """`state` with one more source, which was `read` as `item` and is this `tap`."""
        raise NotImplementedError

    def finish(self, state: State, site: "Site") -> dict[str, Value]:
        """The bits of each written operand."""
        raise NotImplementedError
