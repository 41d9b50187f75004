"""What one call reads and writes. A job is the unit that gets a plan."""

import enum
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .dtypes import INT64, DType
from .problem import Problem


class Spec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType


class Job:
    """A frozen dataclass. Its arrays all have one rank."""

    in_place = False
    """Its first output may be the very memory of an input."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        raise NotImplementedError

    @property
    def outputs(self) -> tuple[Spec, ...]:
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


def winner_groups(problem: Problem, window_indices: DType | None) -> tuple[Problem, ...]:
    """A caller's own indices are one array, however the windows overlap."""
    return (problem,) if window_indices else problem.axis_groups()


def winner_specs(problem: Problem, window_indices: DType | None = None) -> tuple[Spec, ...]:
    if window_indices:
        return (Spec("indices", problem.out_shape, window_indices),)
    return tuple(
        Spec(f"winners{number}", stage.out_shape, stage.winner_dtype)
        for number, stage in enumerate(problem.axis_groups())
    )


@dataclass(frozen=True)
class Forward(Job):
    """x -> y, then the indices if asked for, then if `train` any winners that it keeps."""

    problem: Problem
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


@dataclass(frozen=True)
class Backward(Job):
    """dy and the problem's residual -> dx.

    A caller who kept no winners sets `from_input` and brings x in their place, or sets
    `window_indices` to the type of the indices within each window that it brings.
    """

    problem: Problem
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


@dataclass(frozen=True)
class Select(Job):
    """An array like x and the winners -> its elements at the winners, or 0 where there is none.

    This is a max's forward derivative, and the derivative of its backward pass.
    `window_indices` is as in `Backward`.
    """

    problem: Problem
    window_indices: DType | None = None

    @property
    def inputs(self) -> tuple[Spec, ...]:
        x = Spec("x", self.problem.shape, self.problem.dtype)
        return x, *winner_specs(self.problem, self.window_indices)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec("y", self.problem.out_shape, self.problem.dtype),)
