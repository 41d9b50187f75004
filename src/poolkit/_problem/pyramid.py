"""Pools of pools that keep their input's shape and are concatenated with it, as in YOLO's SPPF."""

from dataclasses import dataclass

from .jobs import Job, Spec, winner_specs
from .problem import Problem


def _joined(spec: Spec, dim: int, count: int) -> Spec:
    shape = spec.shape
    return spec._replace(shape=(*shape[:dim], shape[dim] * count, *shape[dim + 1 :]))


@dataclass(frozen=True)
class _Pyramid(Job):
    """`levels` selecting pools, each of the one before, joined after x along the unpooled `dim`."""

    problem: Problem
    levels: int
    dim: int

    def __post_init__(self) -> None:
        problem = self.problem
        if problem.residual != "winners" or problem.out_shape != problem.shape:
            raise ValueError("a pyramid's pool must be a max or min that keeps its input's shape")
        if self.dim in problem.dims or not 0 <= self.dim < len(problem.shape) or self.levels < 1:
            raise ValueError(
                f"dim is {self.dim} and levels is {self.levels}, but a pyramid must have at least "
                "one level, along a dimension that is not pooled"
            )

    def _level(self, name: str) -> Spec:
        return Spec(name, self.problem.shape, self.problem.dtype)

    @property
    def winners_dim(self) -> int:
        """The first unpooled dimension. It is usually outermost, so each level's stay dense."""
        return next(dim for dim in range(self.dim + 1) if dim not in self.problem.dims)

    @property
    def winners(self) -> tuple[Spec, ...]:
        """The winners of all levels, joined along `winners_dim`."""
        specs = winner_specs(self.problem)
        return tuple(_joined(spec, self.winners_dim, self.levels) for spec in specs)


@dataclass(frozen=True)
class PyramidForward(_Pyramid):
    """x -> y, and if `train` the winners."""

    train: bool = False

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return (self._level("x"),)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        y = _joined(self._level("y"), self.dim, self.levels + 1)
        return (y, *self.winners) if self.train else (y,)


@dataclass(frozen=True)
class PyramidBackward(_Pyramid):
    """dy and the winners -> dx."""

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return _joined(self._level("dy"), self.dim, self.levels + 1), *self.winners

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return (self._level("dx"),)
