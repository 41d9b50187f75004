"""One pooling problem: a shape, the windows along some of its axes, and a reduction."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from .axis import MAX_VOLUME, Axis
from .dtypes import INT32, INT64, UINT8, DType

MAX_RANK = 32
MAX_POOLED_AXES = 8

# Past this many windows over one element, gathering a gradient in stages is the cheaper way.
_JOINT_OVERLAP = 27

Divisor = Literal["real", "padded", "window"] | float


@dataclass(frozen=True)
class Reduction:
    """How the elements of a window become one.

    divisor: what a mean divides by: its real taps, those and the padding, all taps, or a number.
    p: the order of "lp", up to infinity.
    finite: a max gives at least the lowest finite value; a window that exceeds it nowhere has no
        winner.
    all_ties: a max's or min's gradient goes to every element equal to it, not only to the first.
    truncate: an integer mean rounds towards zero, not half to even.
    """

    kind: Literal["max", "min", "sum", "mean", "lp"]
    skip_nan: bool = False
    divisor: Divisor = "real"
    p: float = 2.0
    finite: bool = False
    all_ties: bool = False
    truncate: bool = False

    @property
    def selects(self) -> bool:
        """The result is one of the window's elements, its winner."""
        # Past 2**60, the p-th root of any number of taps is 1 to the last bit.
        return self.kind in ("max", "min") or (self.kind == "lp" and self.p > 2.0**60)


@dataclass(frozen=True)
class Problem:
    """`axes[i]` pools dimension `dims[i]` of `shape`; `dims` ascend. `result` is y's type."""

    shape: tuple[int, ...]
    dims: tuple[int, ...]
    axes: tuple[Axis, ...]
    reduction: Reduction
    dtype: DType
    result: DType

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
    def residual(self) -> Literal["nothing", "winners", "input"]:
        """What the backward pass needs from the forward pass."""
        reduction = self.reduction
        if reduction.kind in ("max", "min"):
            return "input" if reduction.all_ties else "winners"
        return "input" if reduction.kind == "lp" or reduction.skip_nan else "nothing"

    @property
    def winner_dtype(self) -> DType:
        """Holds a tap's number within its window, and -1 (all ones) for no winner."""
        # Bins change with the input's size, and a traced program must keep one type.
        if all(axis.regular for axis in self.axes) and self.volume <= 255:
            return UINT8
        return INT32 if self.volume < 1 << 31 else INT64

    def axis_groups(self) -> tuple["Problem", ...]:
        """The problems, run in turn, that each keep one array of winners for the backward pass."""
        groups: list[list[int]] = [[]]
        for number in reversed(range(len(self.axes))):
            if groups[-1] and _is_crowded([self.axes[n] for n in (number, *groups[-1])]):
                groups.append([])
            groups[-1].insert(0, number)
        if len(groups) == 1:
            return (self,)
        stages: list[Problem] = []
        shape = self.shape
        for group in groups:
            # Clamping early would let a window with no winner beat a real -inf.
            reduction = replace(self.reduction, finite=self.reduction.finite and 0 in group)
            dims, axes = self.dims[group[0] :][: len(group)], self.axes[group[0] :][: len(group)]
            stages.append(Problem(shape, dims, axes, reduction, self.dtype, self.dtype))
            shape = stages[-1].out_shape
        return tuple(stages)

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


def _is_crowded(axes: list[Axis]) -> bool:
    overlaps = [axis.overlap for axis in axes if axis.regular]
    reduced = [axis for axis in axes if not axis.regular or axis.window > 1]
    return len(reduced) > 1 and math.prod(overlaps) > _JOINT_OVERLAP
