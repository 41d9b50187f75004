"""Rules that follow an index to any place in a plane.

A CPU thread goes through a whole plane in order, with `Place` and `GatherLast`. On a GPU only
integers are scattered: each source claims its place with an atomic max of its position, so the last
wins whatever the order of threads. Values then move by gathering. The schedule of `Place` does all
that in shared memory, and `Fill`, `Claim` and `Gather` in global memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._ir.builder import State
from poolkit._ir.convert import storage
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import I64, U64, Number, Value, equal, select
from poolkit._problem.dtypes import DType
from poolkit._stencil.parameters import Sizes, Strides
from poolkit._stencil.rule import Operand, Output, pointwise
from poolkit._stencil.sites import Site
from poolkit._stencil.stencil import Dim, Stencil

from .elementwise import Elementwise


@dataclass(frozen=True)
class Plane:
    """The pooled dimensions of the operand `name`, in logical order."""

    name: str
    dtype: DType
    sizes: Sizes
    strides: Strides

    @staticmethod
    def of(name: str, dtype: DType, sizes: Sequence[int], strides: Sequence[int]) -> "Plane":
        """The plane with the fewest dimensions, since each after the first costs a division."""
        dims: list[tuple[int, int]] = []
        for size, stride in zip(sizes, strides, strict=True):
            if dims and (dims[-1][0] == 1 or dims[-1][1] == size * stride):
                dims[-1] = dims[-1][0] * size, stride
            elif size > 1 or not dims:
                dims.append((size, stride))
        return Plane(name, dtype, *zip(*dims, strict=True))

    @property
    def operand(self) -> Operand:
        return Operand(self.name, storage(self.dtype), "indexed")

    @property
    def places(self) -> Number:
        return math.prod(self.sizes)

    def holds(self, index: Value) -> Number:
        # As unsigned numbers the negative indices are too large, so one comparison does.
        unsigned = index.to(I64).wrapping().to(U64)
        return unsigned < (index.builder.constant(I64, 0) + self.places).to(U64)

    def locate(self, site: Site, index: Value) -> Pointer:
        """The element at a flat index that the plane `holds`."""
        pointer, rest = site.pointer(self.name), index.to(site.builder.index_type)
        for size, stride in zip(self.sizes[:0:-1], self.strides[:0:-1], strict=True):
            pointer, rest = pointer.step(rest % size, stride), rest // size
        return pointer.step(rest, self.strides[0])

    def load(self, site: Site, index: Value) -> Value:
        return self.locate(site, index).load(storage(self.dtype))


def plane_dims(stencil: Stencil) -> list[Dim]:
    """The pooled dimensions in logical order, as few as the strides allow."""
    ranked = {dim.pooled.rank: dim for dim in stencil.dims if dim.pooled}
    dims: list[Dim] = []
    for _, dim in sorted(ranked.items()):
        size = dim.targets
        if dims and dims[-1].strides == tuple(stride * size for stride in dim.strides):
            size *= dims.pop().targets
        dims.append(Dim(size, size, dim.strides))
    return dims


def _position(site: Site, dtype: DType) -> Value:
    """The site's flat index over its counted dimensions."""
    position = site.builder.constant(storage(dtype), 0)
    for window in site.windows:
        position = position * window.pooled.axis.out + window.index
    return position.to(storage(dtype))


@dataclass(frozen=True)
class Fill(Elementwise):
    """Every place starts with no owner, -1."""

    dtype: DType

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (Output("owners", self.dtype).operand,)

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        return {"owners": site.builder.constant(storage(self.dtype), -1)}


@dataclass(frozen=True)
class Claim(Elementwise):
    """Each source owns the place that it names, unless a later source names it too."""

    index_dtype: DType
    owners: Plane

    @property
    def operands(self) -> tuple[Operand, ...]:
        return pointwise("indices", self.index_dtype), self.owners.operand

    @property
    def largest_index(self) -> int:
        return self.owners.places

    @property
    def needs_windows(self) -> bool:
        return True

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        index = site.load("indices")
        with site.builder.when(self.owners.holds(index) & site.inside):
            owner = self.owners.locate(site, index)
            owner.atomic("max", _position(site, self.owners.dtype), "monotonic")
        return {}


@dataclass(frozen=True)
class Gather(Elementwise):
    """Each target takes the value at its index, or 0 if that is out of range.

    With `owners`, it also takes 0 from a place that it does not own.
    """

    index_dtype: DType
    values: Plane
    owners: Plane | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        planes = [plane.operand for plane in (self.values, self.owners) if plane]
        return (
            pointwise("indices", self.index_dtype),
            *planes,
            Output("gathered", self.values.dtype).operand,
        )

    @property
    def largest_index(self) -> int:
        return self.values.places

    @property
    def needs_windows(self) -> bool:
        return self.owners is not None

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        index = site.load("indices")
        found = self.values.holds(index)
        # Reading place 0 for nothing is cheaper than a branch that cannot be predicted.
        index = select(found, index, 0)
        if self.owners:
            found &= equal(self.owners.load(site, index), _position(site, self.owners.dtype))
        return {"gathered": select(found, self.values.load(site, index), 0)}


@dataclass(frozen=True)
class GatherLast(Gather):
    """The same, under a schedule that gives 0 to each target whose index a later one repeats."""

    whole_window = True


@dataclass(frozen=True)
class Place(Elementwise):
    """Each element of "y" goes to the place that it names. Its schedule clears the other places."""

    index_dtype: DType
    places: Plane

    whole_window = True

    @property
    def operands(self) -> tuple[Operand, ...]:
        y = pointwise("y", self.places.dtype)
        return pointwise("indices", self.index_dtype), y, self.places.operand

    @property
    def largest_index(self) -> int:
        return self.places.places

    def finish(self, state: State, site: Site) -> dict[str, Value]:
        index = site.load("indices")
        with site.builder.when(self.places.holds(index)):
            self.places.locate(site, index).store(site.load("y"))
        return {}
