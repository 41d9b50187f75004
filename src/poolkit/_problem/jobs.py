"""What one call reads and writes. A job is the unit that gets a plan."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeVar

from .dtypes import INT64, DType
from .kinds import Residual
from .problem import Problem

Array = TypeVar("Array")


class Spec(NamedTuple):
    """One array of a job."""

    name: str
    shape: tuple[int, ...]
    dtype: DType


class Job:
    """One call, as a frozen dataclass. Its arrays all have one rank.

    A job that frameworks transform also gives `batched`, `tangent` and `transposed`.
    """

    in_place = False
    """Whether its first output may be the very memory of an input."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[Spec, ...]:
        raise NotImplementedError

    def batched(self, dim: int, size: int) -> Self:
        """The job on arrays that have one more unpooled dimension, at `dim`."""
        raise NotImplementedError

    def tangent(self) -> "Job":
        """The linear job that takes a tangent of the first input to that of the first output.

        Its other inputs are this job's, or for a `Forward` the residuals.
        """
        raise NotImplementedError

    def transposed(self) -> "Job":
        """The transpose of a job that is linear in its first input. The other inputs stay."""
        raise NotImplementedError


class Blend(enum.Enum):
    """What is stored in a job's first output; `alpha` and `beta` themselves come with the call."""

    PLAIN = "result"
    SCALE = "alpha * result"
    ADD = "alpha * result + beta * old"

    @staticmethod
    def of(alpha: float, beta: float) -> "Blend":
        if beta != 0:
            return Blend.ADD
        return Blend.PLAIN if alpha == 1 else Blend.SCALE


@dataclass(frozen=True)
class Indices:
    """Winners as users see them: flat over the pooled axes of x, or within the window."""

    within: Literal["plane", "window"] = "plane"
    dtype: DType = INT64


def with_batch(
    shape: tuple[int, ...], dims: tuple[int, ...], dim: int, size: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A shape and its pooled `dims`, once a dimension of `size` is inserted at `dim`."""
    moved = tuple(each + 1 if each >= dim else each for each in dims)
    return (*shape[:dim], size, *shape[dim:]), moved


def winner_groups(problem: Problem, window_indices: DType | None) -> tuple[Problem, ...]:
    """The problems that each have an array of winners. A caller's indices are always one array."""
    return (problem,) if window_indices else problem.axis_groups()


def winner_specs(problem: Problem, window_indices: DType | None = None) -> tuple[Spec, ...]:
    if window_indices:
        return (Spec("indices", problem.out_shape, window_indices),)
    return tuple(
        Spec(f"winners{n}", group.out_shape, group.winner_dtype)
        for n, group in enumerate(problem.axis_groups())
    )


def residuals(
    residual: Residual, x: Array, outputs: Sequence[Array], has_indices: bool
) -> Sequence[Array]:
    """The arrays that the derivatives need, given a `Forward` job's input and outputs."""
    return [x] if residual == "input" else outputs[1 + has_indices :]


@dataclass(frozen=True)
class _Pooling(Job):
    problem: Problem

    def batched(self, dim: int, size: int) -> Self:
        shape, dims = with_batch(self.problem.shape, self.problem.dims, dim, size)
        problem = replace(self.problem, shape=shape, dims=dims)
        problem.check()
        return replace(self, problem=problem)

    def _check_piecewise_linear(self) -> None:
        if self.problem.residual == "input":
            raise NotImplementedError(
                "a pool whose gradient reads x, such as an Lp pool or a sum or mean that skips "
                "NaN, has first derivatives only"
            )


@dataclass(frozen=True)
class Forward(_Pooling):
    """x -> y, then the indices if asked for, then if `train` any winners that it keeps."""

    indices: Indices | None = None
    train: bool = False
    blend: Blend = Blend.PLAIN

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return (Spec("x", self.problem.shape, self.problem.dtype),)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        problem = self.problem
        specs = [Spec("y", problem.out_shape, problem.result)]
        if self.indices:
            specs.append(Spec("indices", problem.out_shape, self.indices.dtype))
        if self.train and problem.residual == "winners":
            specs += winner_specs(problem)
        return tuple(specs)

    def results(self, outputs: Sequence[Array]) -> Array | tuple[Array, Array]:
        """What the caller sees of the outputs: y, or (y, indices)."""
        return (outputs[0], outputs[1]) if self.indices else outputs[0]

    def residuals(self, x: Array, outputs: Sequence[Array]) -> Sequence[Array]:
        """What `Backward` and `tangent` take after their first input, once this has trained."""
        return residuals(self.problem.residual, x, outputs, bool(self.indices))

    def tangent(self) -> Job:
        self._check_piecewise_linear()
        problem = self.problem.linear
        return Select(problem) if problem.residual == "winners" else Forward(problem)

    def transposed(self) -> Job:
        if self.problem.residual != "nothing":
            raise NotImplementedError("only a sum or a mean that keeps NaN is linear")
        return Backward(self.problem)


@dataclass(frozen=True)
class Backward(_Pooling):
    """dy and the problem's residual -> dx.

    A caller who kept no winners sets `from_input` and brings x in their place, or sets
    `window_indices` to the type of the indices within each window that it brings.
    """

    from_input: bool = False
    window_indices: DType | None = None
    blend: Blend = Blend.PLAIN

    @property
    def inputs(self) -> tuple[Spec, ...]:
        problem = self.problem
        dy = Spec("dy", problem.out_shape, problem.result)
        if problem.residual == "nothing":
            return (dy,)
        if problem.residual == "input" or self.from_input:
            return dy, Spec("x", problem.shape, problem.dtype)
        return dy, *winner_specs(problem, self.window_indices)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec("dx", self.problem.shape, self.problem.dtype),)

    def tangent(self) -> Job:
        self._check_piecewise_linear()
        return self

    def transposed(self) -> Job:
        if self.window_indices:
            return Select(self.problem, self.window_indices)
        return Forward(self.problem).tangent()


@dataclass(frozen=True)
class Select(_Pooling):
    """An array like x and the winners -> its elements at the winners, or 0 where there is none.

    This is a max's forward derivative, and the derivative of its backward pass.
    `window_indices` is as in `Backward`.
    """

    window_indices: DType | None = None

    @property
    def inputs(self) -> tuple[Spec, ...]:
        x = Spec("x", self.problem.shape, self.problem.dtype)
        return x, *winner_specs(self.problem, self.window_indices)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec("y", self.problem.out_shape, self.problem.dtype),)

    def tangent(self) -> Job:
        return self

    def transposed(self) -> Job:
        return Backward(self.problem, window_indices=self.window_indices)
