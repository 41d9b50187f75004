"""One pass over memory: every target is a rule folded over the sources that it reads.

Pooling, its gradient and elementwise maps are all stencils, so every schedule serves them all.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from poolkit._ir.values import F32, Number
from poolkit._problem.axis import Bins, Size, Windows
from poolkit._problem.layout import dense_strides
from poolkit._problem.memo import cached_property

from .access import Access, Pooled
from .parameters import Bytes, Dynamic, Static, Strides
from .rule import Operand, Rule

# A launch's slots: what passes hand to each other, what one kernel needs within, and the arrays.
SCRATCH, WORKSPACE, FIRST_ARRAY = range(3)

_AT_START = Static(0)
# Whole axes join into one loop of additions only up to this many.
_JOINED_RUN = 256
_FEW_CHANNELS = 7
# Positions from here on could overflow 32 bits when two are added.
_WIDE = 1 << 30


@dataclass(frozen=True)
class BufferRef:
    """An operand's start: `offset` bytes from the address in one of a launch's slots.

    That start is a multiple of `align`.
    """

    slot: int
    offset: Bytes = _AT_START
    align: int = 1

    def moved(self, distance: int) -> "BufferRef":
        return BufferRef(self.slot, self.offset + distance, math.gcd(self.align, distance))


@dataclass(frozen=True)
class Dim:
    """One loop of the pass, with a stride for each operand.

    Without an `access`, a target reads the source at its coordinate. `pooled` is the axis that
    the rule counts windows along, even in a pass that does not reduce it.
    """

    sources: Size
    targets: Size
    strides: Strides
    access: Access | None = None
    pooled: Pooled | None = None

    @property
    def regular(self) -> Windows | None:
        """The equally spaced windows that the dimension is reduced by, if it is."""
        return self.access.regular if self.access else None

    @property
    def windows(self) -> Windows:
        """The same, for a caller that already knows the dimension to be `regular`."""
        assert self.access
        return self.access.windows

    def extent(self, operand: Operand) -> Size:
        """How many elements an operand has along the dimension."""
        return self.sources if operand.is_source else self.targets

    def touched(self, operand: Operand) -> int:
        """About how many of those a pass uses."""
        if operand.is_source and self.access and self.access.scattered:
            return int(min(self.sources, self.targets * self.length))
        return int(self.extent(operand))

    @property
    def length(self) -> int:
        """The sources of one target, at most."""
        return self.access.length if self.access else 1

    @property
    def overlap(self) -> int:
        """About how many windows share an input."""
        return self.access.axis.overlap if self.access else 1

    @property
    def is_whole(self) -> bool:
        """Whether one window covers the whole dimension."""
        if not self.access or self.access.pooled != self.pooled:
            return False
        return self.access.axis.is_global and self.access.parts == 1


@dataclass(frozen=True)
class Stencil:
    """A rule, the loops that it runs in, and where its operands are.

    dims: in memory order, outermost first.
    refs: one for each of the rule's operands.
    wide: positions need 64 bits.
    """

    rule: Rule
    dims: tuple[Dim, ...]
    refs: tuple[BufferRef, ...]
    wide: bool = False

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return self.rule.operands

    def strides(self, name: str) -> list[Number]:
        """An operand's stride along each dimension, in bytes."""
        index = self.operand_index(name)
        return [dim.strides[index] for dim in self.dims]

    def ref(self, name: str) -> BufferRef:
        return self.refs[self.operand_index(name)]

    def operand(self, name: str) -> Operand:
        return self.operands[self.operand_index(name)]

    def operand_index(self, name: str) -> int:
        """An operand's position in `operands`, `refs` and each dimension's strides."""
        return [operand.name for operand in self.operands].index(name)

    def shape(self, operand: Operand) -> list[Number]:
        return [dim.extent(operand) for dim in self.dims]

    def grid(self, counts: Mapping[int, Number]) -> list[Number]:
        """The targets along each dimension, or the count that `counts` has for it."""
        return [counts.get(dim, each.targets) for dim, each in enumerate(self.dims)]

    @property
    def windowed(self) -> list[int]:
        """The dimensions that have an access, and so are reduced."""
        return [dim for dim, each in enumerate(self.dims) if each.access]

    @property
    def has_border(self) -> bool:
        return any(dim.access and dim.access.border for dim in self.dims)

    @property
    def volume(self) -> int:
        """The sources of one target, at most."""
        return math.prod(dim.length for dim in self.dims)

    @property
    def overlap(self) -> int:
        """About how many windows share an input."""
        return math.prod(dim.overlap for dim in self.dims)

    @property
    def targets(self) -> int:
        return math.prod(dim.targets for dim in self.dims)

    @cached_property
    def traffic(self) -> int:
        """The bytes of its operands, but for the few of the uniform ones."""
        return sum(map(self.moved, [*self.sources, *self.at_target]))

    def moved(self, operand: Operand) -> int:
        """An operand's bytes. The first paces the work, so it counts in full where it repeats."""
        in_full = operand == self.operands[0] or operand.role == "indexed"
        steps = zip(self.dims, self.strides(operand.name), strict=True)
        return (
            math.prod(dim.touched(operand) for dim, step in steps if step or in_full) * operand.size
        )

    def why_not_contiguous(
        self, operands: Sequence[Operand], depth: int = 1, repeats: bool = False
    ) -> str | None:
        """Why the last `depth` dimensions are not one run of memory, if they are not.

        With `repeats`, an operand that is only read may instead be one element throughout.
        """
        for operand in operands:
            if operand.role == "indexed":
                return f"{operand.name} is scattered"
            if operand.is_uniform and self.strides(operand.name)[-1] in (0, operand.size):
                continue
            strides, shape = self.strides(operand.name)[-depth:], self.shape(operand)[-depth:]
            run = dense_strides(shape, range(depth), operand.size)
            if tuple(strides) != run and (any(strides) or operand.is_written or not repeats):
                return f"{operand.name} is not contiguous along its innermost axes"
        return None

    @cached_property
    def sources(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.is_source]

    @cached_property
    def at_target(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.is_at_target]

    @cached_property
    def uniforms(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.is_uniform]

    def canonicalised(self, spreads: bool = False) -> "Stencil":
        """The same pass with the fewest dimensions, of which the first is not pooled.

        That one's size is always an argument of the kernel, and an innermost stride that is dense
        or 0 is always a constant, as is any stride of 0 of a uniform operand. If it `spreads`,
        a row that is only counted along takes in its few channels, which fill no vector alone.
        """
        dims = [dim for dim in self.dims if dim.pooled or dim.access or dim.targets > 1]
        sizes = [operand.size for operand in self.operands]
        dense = tuple(sizes)
        for dim, each in reversed(list(enumerate(dims))):
            # The stride of a single element is free; as if dense, it blocks no merge or schedule.
            strides = [
                stride if each.extent(operand) > 1 else packed
                for operand, stride, packed in zip(self.operands, each.strides, dense, strict=True)
            ]
            for index, operand in enumerate(self.operands):
                if operand.is_uniform:
                    strides[index] = each.strides[index] or Static(0)
            dims[dim] = replace(each, strides=tuple(strides))
            dense = self._strides_past(dims[dim])
        for dim in reversed(range(len(dims) - 1)):
            if merged := self._merged(dims[dim], dims[dim + 1]):
                dims[dim : dim + 2] = [merged]
        if spreads and any(dim.access for dim in dims[:-2]):
            dims[-2:] = self._spread(*dims[-2:])
        if not dims or dims[0].pooled or dims[0].access:
            dims.insert(0, Dim(1, 1, dense))
        first = dims[0]
        dims[0] = replace(first, sources=Dynamic(first.sources), targets=Dynamic(first.targets))
        innermost = [
            Static(stride) if stride in (0, size) else stride
            for stride, size in zip(dims[-1].strides, sizes, strict=True)
        ]
        dims[-1] = replace(dims[-1], strides=tuple(innermost))
        return replace(self, dims=tuple(dims), wide=self._largest_position(dims) >= _WIDE)

    def _largest_position(self, dims: list[Dim]) -> int:
        """A bound on the positions and indices that a kernel over `dims` works out."""
        axes = [dim.pooled.axis for dim in dims if dim.pooled]
        volume = math.prod(axis.window for axis in axes)
        axes += [dim.access.axis for dim in dims if dim.access]
        bounds = [*(axis.extent for axis in axes), *(dim.targets for dim in dims)]
        bounds += [dim.access.extent for dim in dims if dim.access]
        bounds += [max(axis.regular.stride, axis.dilation) for axis in axes if axis.regular]
        return max(*bounds, volume, self.rule.largest_index)

    def _strides_past(self, dim: Dim) -> tuple[int, ...]:
        """The strides that a dimension has if it lies densely just outside `dim`."""
        pairs = zip(self.operands, dim.strides, strict=True)
        return tuple(stride * dim.extent(operand) for operand, stride in pairs)

    def continues(self, outer: Dim, inner: Dim) -> bool:
        """Whether in every source and uniform operand `outer` lies densely around `inner`."""
        strides = zip(self.operands, outer.strides, self._strides_past(inner), strict=True)
        return all(stride == past for operand, stride, past in strides if not operand.is_at_target)

    def _spread(self, row: Dim, channels: Dim) -> list[Dim]:
        count = channels.targets
        if not row.pooled or row.access or channels.access or channels.pooled:
            return [row, channels]
        # A static count is that of the planes that a slab has put in the lanes.
        few = count <= _FEW_CHANNELS and not isinstance(count, Static)
        if not few or row.strides != self._strides_past(channels):
            return [row, channels]
        size, pooled = row.targets * count, replace(row.pooled, spread=count)
        return [Dim(size, size, channels.strides, None, pooled)]

    def _merged(self, outer: Dim, inner: Dim) -> Dim | None:
        """Two neighbouring dimensions as one, if both are unpooled or both pooled whole."""
        sources, targets = outer.sources * inner.sources, outer.targets * inner.targets
        if outer.strides != self._strides_past(inner):
            return None
        if not any([outer.pooled, outer.access, inner.pooled, inner.access]):
            return Dim(sources, targets, inner.strides)
        if outer.pooled and inner.pooled and inner.access and outer.is_whole and inner.is_whole:
            between = range(outer.pooled.rank + 1, inner.pooled.rank)
            skipped = [d for d in self.dims if d.pooled and d.pooled.rank in between]
            # Where lanes do not share it, one long run of float32 additions would lose accuracy.
            alone = inner.strides[0] != self.operands[0].size and not self.rule.idempotent
            drifts = alone and F32 in self.rule.state and sources > _JOINED_RUN
            in_order = outer.pooled.rank < inner.pooled.rank and not skipped
            any_order = self.rule.takes_any_order
            if (in_order or any_order) and not drifts:
                pooled = Pooled.of(Bins(sources * targets, Static(1)), outer.pooled.rank)
                access = type(inner.access)(pooled)
                return Dim(sources, targets, inner.strides, access, pooled)
        return None

    @property
    def loops_any_window(self) -> bool:
        """Whether the same loops would find the sources of other windows and strides."""
        accesses = [dim.access for dim in self.dims if dim.access]
        alike = all(each.forward or each.axis.dilation == 1 for each in accesses)
        return alike and not self.rule.pivot_taps

    @property
    def window_sizes(self) -> object:
        """The window, stride and dilation along each dimension that has them."""
        axes = [each.axis.regular for dim in self.dims if (each := dim.access or dim.pooled)]
        return tuple((axis.window, axis.stride, axis.dilation) if axis else () for axis in axes)
