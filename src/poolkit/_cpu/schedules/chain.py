"""A chain: passes in a row that one kernel runs, a block of the arrays at a time.

The arrays that its passes only hand to each other are local: each thread keeps the current block of
them in its workspace. `slabs`, `bands` and `scatter` are made of chains.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkit._cpu.costs import shuffles_bytes
from poolkit._problem.layout import dense_strides
from poolkit._stencil.parameters import Strides
from poolkit._stencil.passes import Scratch, by_axis
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import FIRST_ARRAY, SCRATCH, WORKSPACE, BufferRef, Dim, Stencil

Block = Mapping[int, int]
"""A block's extent along each of the dimensions that are divided into blocks."""


@dataclass(frozen=True)
class Place:
    """Where an array's blocks are: at `ref`, with a stride for each divided dimension.

    A local array has no strides, and its `ref` counts from the start of a thread's workspace.
    """

    ref: BufferRef
    strides: Strides = ()


class Use(NamedTuple):
    """An array as the operand of one pass."""

    slot: int
    operand: Operand
    shape: list[int]
    strides: list[int]

    @property
    def bytes(self) -> int:
        """Its size if it is dense."""
        return math.prod(self.shape) * self.operand.size

    def dense(self) -> "Use":
        strides = dense_strides(self.shape, range(len(self.shape)), self.operand.size)
        return self._replace(strides=list(strides))


def uses(stencil: Stencil) -> Iterator[Use]:
    for operand, ref in zip(stencil.operands, stencil.refs, strict=True):
        yield Use(ref.slot, operand, stencil.shape(operand), stencil.strides(operand.name))


def moved(stencil: Stencil, move: Callable[[Use], Use]) -> Stencil:
    """The pass with each operand in the slot, and with the strides, that `move` gives it."""
    new = [move(use) for use in uses(stencil)]
    strides = zip(*[use.strides for use in new], strict=True)
    dims = [replace(dim, strides=each) for dim, each in zip(stencil.dims, strides, strict=True)]
    return replace(stencil, dims=tuple(dims), refs=tuple(BufferRef(use.slot) for use in new))


@dataclass(frozen=True)
class Chain:
    """`passes` over the same dimensions, in which each array has a slot of its own.

    `outside` says where the arrays are that are not local, by slot. Each array is written once.
    """

    passes: tuple[Stencil, ...]
    outside: Mapping[int, BufferRef]

    @staticmethod
    def of(stencils: Sequence[Stencil]) -> "Chain | str":
        """The chain whose local arrays are those in the slot `WORKSPACE`, or why there is none."""
        if any(each.rule.whole_window for each in stencils):
            return "it takes no rule that needs a whole window at once"
        slots: dict[object, int] = {}
        outside: dict[int, BufferRef] = {}
        passes, fresh = [], iter(range(FIRST_ARRAY, 1 << 30))
        for stencil in stencils:
            refs = []
            for use, ref in zip(uses(stencil), stencil.refs, strict=True):
                local, role = ref.slot == WORKSPACE, use.operand.role
                key = ref if local else (ref, use.operand.size, *use.strides)
                # A last block is shifted over its neighbour, which another thread may have.
                if role in ("update", "indexed") or (
                    role == "result" and key in slots and not local
                ):
                    return "results cannot be written twice"
                if role == "result" or key not in slots:
                    slots[key] = next(fresh)
                if not local:
                    outside[slots[key]] = ref
                refs.append(BufferRef(slots[key]))
            passes.append(replace(stencil, refs=tuple(refs)))
        return Chain(tuple(passes), outside)._merged()

    @property
    def uses(self) -> list[Use]:
        return [use for stencil in self.passes for use in uses(stencil)]

    @property
    def end_slot(self) -> int:
        """The first slot that no array has."""
        return max(use.slot for use in self.uses) + 1

    @property
    def extents(self) -> list[int]:
        """The most elements that any array has along each dimension."""
        return [max(each) for each in zip(*[use.shape for use in self.uses], strict=True)]

    @property
    def overlap(self) -> int:
        """About how many windows share an input, through all passes."""
        return math.prod(each.overlap for each in self.passes)

    @property
    def volume(self) -> int:
        """The sources of one target, through all passes."""
        return math.prod(each.volume for each in self.passes)

    def has_locals(self, stencil: Stencil) -> bool:
        return any(ref.slot not in self.outside for ref in stencil.refs)

    def is_free(self, dim: int) -> bool:
        """Whether no pass pools a dimension, so that its blocks are independent."""
        along = [each.dims[dim] for each in self.passes]
        return not any(each.access or each.pooled for each in along)

    @property
    def leading(self) -> int:
        """How many free dimensions come first. The last of them counts the planes."""
        dims = range(len(self.extents))
        return next((dim for dim in dims if not self.is_free(dim)), len(dims))

    @property
    def channels(self) -> int | None:
        """The extent of the innermost dimension, if that is free."""
        return self.extents[-1] if self.is_free(-1) else None

    @property
    def plane_elements(self) -> int:
        """A bound on the elements of one channel of one plane, before or after any pass."""
        return math.prod(self.extents[self.leading :]) // (self.channels or 1)

    def _with_dims(self, change: Callable[[Stencil], Sequence[Dim]]) -> "Chain":
        passes = [replace(each, dims=tuple(change(each))) for each in self.passes]
        return replace(self, passes=tuple(passes))

    def _merged(self) -> "Chain":
        """The same chain with the fewest free dimensions, of which one comes first."""
        kept = [n for n, size in enumerate(self.extents) if size > 1 or not self.is_free(n)]
        chain = self._with_dims(lambda stencil: [stencil.dims[n] for n in kept])
        for n in reversed(range(len(kept) - 1)):
            dense = all(
                use.strides[n] == use.strides[n + 1] * use.shape[n + 1] for use in chain.uses
            )
            if dense and chain.is_free(n) and chain.is_free(n + 1):

                def joined(stencil: Stencil, n: int = n) -> list[Dim]:
                    outer, inner, *rest = stencil.dims[n:]
                    size = outer.targets * inner.targets
                    return [*stencil.dims[:n], Dim(size, size, inner.strides), *rest]

                chain = chain._with_dims(joined)
        if chain.leading:
            return chain
        return chain._with_dims(lambda each: [Dim(1, 1, (0,) * len(each.refs)), *each.dims])

    def cut(self, block: Block) -> "Chain":
        """The chain over one block."""

        def cut(stencil: Stencil) -> list[Dim]:
            return [
                replace(dim, sources=block[n], targets=block[n]) if n in block else dim
                for n, dim in enumerate(stencil.dims)
            ]

        return self._with_dims(cut)

    def by_axis(self) -> "Chain":
        """The same work, with one pass for each axis of every associative rule."""
        passes, fresh = list[Stencil](), iter(range(self.end_slot, 1 << 30))
        for whole in self.passes:
            if len(whole.windowed) < 2 or not whole.rule.associative:
                passes.append(whole)
                continue
            states: dict[BufferRef, BufferRef] = {}
            for each in by_axis(whole, Scratch(), outermost_first=shuffles_bytes(whole)):
                for operand, ref in zip(each.operands, each.refs, strict=True):
                    if ref.slot == SCRATCH and operand.is_written:
                        states[ref] = BufferRef(next(fresh))
                passes.append(replace(each, refs=tuple(states.get(ref, ref) for ref in each.refs)))
        return replace(self, passes=tuple(passes))

    def places(self, block: Block, offsets: Mapping[int, int]) -> tuple[Place, ...]:
        """The place of each slot's array, given the `offsets` of the local ones."""
        places = {slot: Place(BufferRef(WORKSPACE, offset)) for slot, offset in offsets.items()}
        for use in self.uses:
            if use.slot in self.outside:
                strides = tuple(use.strides[dim] for dim in block)
                places[use.slot] = Place(self.outside[use.slot], strides)
        return tuple(places[slot] for slot in sorted(places))

    def as_stencil(self) -> Stencil:
        """The last pass, by which a kernel of the whole chain is known."""
        wide = any(each.canonicalised().wide for each in self.passes)
        return replace(self.passes[-1].canonicalised(), wide=wide)
