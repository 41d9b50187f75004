"""One pooling problem: a shape, the windows along some of its axes, and a reduction."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from .axis import MAX_VOLUME, Axis
from .dtypes import INT32, INT64, UINT8, DType, holds
from .kinds import KINDS, Kind, Residual

MAX_RANK = 32
MAX_POOLED_AXES = 8

# Past this many windows over one element, a gradient is cheaper one group of axes at a time.
_JOINT_OVERLAP = 27

Divisor = Literal["real", "padded", "window"] | float


@dataclass(frozen=True)
class Reduction:
    """How the elements of a window become one.

    kind: the name of its row in the table of reductions.
    divisor: what a mean divides by: its real taps, those and the padding, all taps, or a number.
    p: the order of "lp", up to infinity.
    finite: a max gives at least the lowest finite value; a window that exceeds it nowhere has no
        winner.
    all_ties: a max's or min's gradient goes to every element equal to it, not only to the first.
    truncate: an integer mean rounds towards zero, not half to even.
    masked: the job has an array "where", and leaves out the elements for which that is false.

    The other fields are `Pool`'s options of the same names.
    """

    kind: str
    skip_nan: bool = False
    divisor: Divisor = "real"
    p: float = 2.0
    finite: bool = False
    all_ties: bool = False
    truncate: bool = False
    masked: bool = False
    cval: float = 0
    min_count: int = 0
    empty: float | None = None
    ddof: float = 0
    q: float | None = None
    method: str = "linear"

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind is {self.kind!r}, but must be one of {', '.join(KINDS)}")

    @property
    def row(self) -> Kind:
        """The kind's row in the table of reductions."""
        return KINDS[self.kind]

    @property
    def selects(self) -> bool:
        """Whether each result comes from one of the window's elements, its winner."""
        return self.row.selects(self)

    @property
    def quantile(self) -> float:
        """`q`, which a median leaves unsaid."""
        return 0.5 if self.q is None else float(self.q)

    @property
    def interpolates(self) -> bool:
        """Whether a quantile may lie between two elements."""
        return self.method in ("linear", "midpoint")

    @property
    def residual(self) -> Residual:
        """What the backward pass needs from the forward pass."""
        return self.row.residual(self)

    @property
    def least_count(self) -> int:
        """A window with fewer elements gives `empty`, or NaN, and has no gradient."""
        return max(self.min_count, int(self.empty is not None))

    @property
    def counts(self) -> bool:
        """Whether an option needs the number of each window's elements."""
        return self.masked or self.least_count > 0


@dataclass(frozen=True)
class Problem:
    """`axes[i]` pools dimension `dims[i]` of `shape`; `dims` ascend. `result` is y's type.

    borders: each axis's mode, or None where its padding is absent. Empty if all would be None.
    """

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    axes: tuple[Axis, ...]
    reduction: Reduction
    dtype: DType
    result: DType
    borders: tuple[str | None, ...] = ()

    @property
    def out_shape(self) -> tuple[int, ...]:
        shape = list(self.shape)
        for dim, axis in zip(self.dims, self.axes, strict=True):
            shape[dim] = axis.out
        return tuple(shape)

    @property
    def volume(self) -> int:
        """The taps of a window, at most."""
        volume: int = math.prod([axis.window for axis in self.axes])
        return volume

    @property
    def residual(self) -> Residual:
        """What the backward pass needs from the forward pass."""
        return self.reduction.residual

    @property
    def skips_nan(self) -> bool:
        """Whether x can hold NaN and the reduction leaves it out."""
        return self.reduction.skip_nan and self.dtype.is_float

    @property
    def counts(self) -> bool:
        """Whether its rules need the wrapper that leaves elements out and counts the rest."""
        return self.reduction.counts or (self.skips_nan and not self.reduction.row.skips)

    @property
    def linear(self) -> "Problem":
        """The problem whose constants are 0, as they are for a tangent."""
        empty = 0 if self.reduction.least_count else None
        return replace(self, reduction=replace(self.reduction, cval=0, empty=empty))

    @property
    def padded(self) -> "Problem":
        """The problem of an input that already has its borders."""
        shape, axes = list(self.shape), list(self.axes)
        for number, (axis, mode) in enumerate(zip(self.axes, self.borders, strict=False)):
            if mode and axis.regular:
                size = axis.size + axis.regular.before + axis.regular.after
                axes[number] = replace(axis.regular, size=size, before=0, after=0)
                shape[self.dims[number]] = size
        return replace(self, shape=tuple(shape), axes=tuple(axes), borders=())

    @property
    def winner_dtype(self) -> DType:
        """The type that holds a winner's tap within its window, or -1 (all ones) for no winner."""
        # Bins change with the input's size, and a traced program must keep one type.
        if all(axis.regular for axis in self.axes) and self.volume <= 255:
            return UINT8
        return INT32 if self.volume < 1 << 31 else INT64

    def axis_groups(self) -> tuple["Problem", ...]:
        """The problem as a chain of problems over groups of its axes, the last axes first.

        Each keeps its own array of winners, which makes the gradient of crowded windows cheap.
        """
        # A later group could not tell an earlier one's empty windows from its elements.
        gaps = "constant" in self.borders and not all(axis.none_empty for axis in self.axes)
        if not self.reduction.row.separable or self.counts or gaps:
            return (self,)
        spans, end = [], len(self.axes)
        for first in reversed(range(end - 1)):
            if _is_crowded(self.axes[first:end]):
                spans.append(slice(first + 1, end))
                end = first + 1
        if not spans:
            return (self,)
        groups, shape = [], self.shape
        for span in [*spans, slice(0, end)]:
            # Clamping early would let a window with no winner beat a real -inf.
            reduction = replace(self.reduction, finite=self.reduction.finite and span.start == 0)
            dims, axes = self.dims[span], self.axes[span]
            borders = self.borders[span] if any(self.borders[span]) else ()
            groups.append(Problem(shape, dims, axes, reduction, self.dtype, self.dtype, borders))
            shape = groups[-1].out_shape
        return tuple(groups)

    def check_constants(self) -> None:
        """Refuse a `cval` that x could not hold, and a short window's result that y could not."""
        reduction = self.reduction
        if "constant" in self.borders and not holds(self.dtype, reduction.cval):
            raise ValueError(f"cval is {reduction.cval!r}, but x's dtype {self.dtype} must hold it")
        if reduction.empty is not None and not holds(self.result, reduction.empty):
            raise ValueError(
                f"empty is {reduction.empty!r}, but y's dtype {self.result} must hold it"
            )
        if reduction.min_count and reduction.empty is None and not self.result.is_float:
            raise ValueError(
                f"min_count is {reduction.min_count}, but y's dtype {self.result} has no NaN "
                "for a window with fewer elements: set empty"
            )

    def check(self) -> None:
        """Refuse what has no output, or numbers that could overflow an offset."""
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"x has {len(self.shape)} dimensions, but the limit is {MAX_RANK}")
        if len(self.axes) > MAX_POOLED_AXES:
            raise ValueError(
                f"the windows lie along axes {self.dims}, but at most {MAX_POOLED_AXES} are pooled"
            )
        for dim, axis in zip(self.dims, self.axes, strict=True):
            if axis.size < 1:
                raise ValueError(
                    f"x has shape {self.shape}, but pooled axis {dim} must not be empty"
                )
            axis.check(dim, self.shape)
        plane = math.prod([axis.extent if axis.regular else axis.size for axis in self.axes])
        if max(plane, math.prod(self.out_shape)) >= MAX_VOLUME:
            raise ValueError(
                f"window, stride and padding give shape {self.out_shape} from {self.shape}, but "
                "that and a plane with twice its padding must each have fewer than 2**60 elements"
            )


def _is_crowded(axes: tuple[Axis, ...]) -> bool:
    overlaps = [axis.overlap for axis in axes if axis.regular]
    reduced = [axis for axis in axes if not axis.regular or axis.window > 1]
    return len(reduced) > 1 and math.prod(overlaps) > _JOINT_OVERLAP
