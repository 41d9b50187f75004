"""What happens to each element of x before it is pooled, and the jobs that include that."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .activations import Activation
from .dtypes import BOOL, FLOAT32, FLOAT64, DType
from .jobs import Array, Backward, Forward, Job, Spec
from .problem import Problem

ACTIVATIONS = {
    "relu": Activation("relu"),
    "relu6": Activation("relu6", 6.0),
    "silu": Activation("swish", 1.0),
    "sigmoid": Activation("sigmoid"),
    "tanh": Activation("tanh"),
    "elu": Activation("elu", 1.0),
}
"""The activations of a prologue, by the names that users give."""


@dataclass(frozen=True)
class Norm:
    """`(x - mean) / sqrt(variance + eps)`, where the statistics have `shape`.

    given: the types of the mean and the variance that the caller brings. Without them, the
        statistics are x's own, over the dimensions in which `shape` is 1.
    running: the types of a running mean and variance, which are then updated in place: each
        becomes `alpha * x's own + beta * old`, with the call's alpha and beta.
    """

    shape: tuple[int, ...]
    eps: float
    given: tuple[DType, DType] | None = None
    running: tuple[DType, DType] | None = None

    def statistics(self, dtype: DType) -> tuple[Spec, Spec]:
        """The mean and the biased variance, for an x of that type."""
        mean, variance = self.given or (statistics_dtype(dtype),) * 2
        return Spec("mean", self.shape, mean), Spec("variance", self.shape, variance)

    @property
    def updated(self) -> tuple[Spec, ...]:
        pairs = zip(("running_mean", "running_variance"), self.running or (), strict=False)
        return tuple(Spec(name, self.shape, dtype) for name, dtype in pairs)


def statistics_dtype(dtype: DType) -> DType:
    return FLOAT64 if dtype is FLOAT64 else FLOAT32


@dataclass(frozen=True)
class Prologue:
    """`activation(norm(x) * scale + shift)`, rounded once to x's type. Any part may be absent.

    operands: "scale", "shift" or both, of x's rank and with a size of 1 along the pooled axes.
        With a norm they may end with an "offset", which is added to x before all else.
    mask: "where", of x's rank, if the problem's reduction is masked.
    """

    activation: Activation | None = None
    operands: tuple[Spec, ...] = ()
    norm: Norm | None = None
    mask: Spec | None = None

    @staticmethod
    def of(
        activation: str | None, operands: Sequence[Spec], problem: Problem, norm: Norm | None = None
    ) -> "Prologue":
        """The prologue of a user's arguments, whose shapes have yet to be broadcast."""
        mask = next((_checked(spec, problem) for spec in operands if spec.name == "where"), None)
        operands = [spec for spec in operands if spec.name != "where"]
        if (activation or operands or norm) and not problem.dtype.is_float:
            name = operands[0].name if operands else "activation"
            raise TypeError(f"x has dtype {problem.dtype}, but must be a float if {name} is given")
        expanded = tuple(_checked(spec, problem) for spec in operands)
        return Prologue(ACTIVATIONS[activation] if activation else None, expanded, norm, mask)

    @property
    def arrays(self) -> tuple[Spec, ...]:
        """The operands, and then any mask."""
        return (*self.operands, self.mask) if self.mask else self.operands

    def masking(self, problem: Problem) -> Problem:
        """The problem, which is masked if this has a mask."""
        return replace(problem, reduction=replace(problem.reduction, masked=bool(self.mask)))

    def _reshaped(self, change: Callable[[tuple[int, ...]], Sequence[int]]) -> "Prologue":
        specs = [spec._replace(shape=tuple(change(spec.shape))) for spec in self.arrays]
        mask = specs.pop() if self.mask else None
        return replace(self, operands=tuple(specs), mask=mask)

    @property
    def activation_name(self) -> str | None:
        return next((name for name, each in ACTIVATIONS.items() if each == self.activation), None)

    @property
    def needs_moments(self) -> bool:
        """Whether it normalises x by x's own statistics."""
        return self.norm is not None and self.norm.given is None

    def statistics(self, dtype: DType) -> tuple[Spec, ...]:
        return self.norm.statistics(dtype) if self.norm else ()

    def clips_results(self, problem: Problem) -> bool:
        """Whether the activation is applied to the results, in the place of the elements.

        Clipping commutes with selecting, and costs less afterwards. A result that it clips then
        keeps no winner, so the gradient need not look at x.
        """
        clips = self.activation is not None and self.activation.clips
        selects = problem.residual == "winners" and not problem.reduction.finite
        plain = not (problem.counts or "constant" in problem.borders)
        return clips and selects and plain and all(axis.none_empty for axis in problem.axes)

    def won(self, problem: Problem) -> tuple[Spec, ...]:
        """The elements of x that won, if training keeps them, which spares it one read of x.

        A clipped max has no winner in a window of worst keys, so the forward pass can carry them.
        """
        largest = problem.reduction.kind == "max" and self.clips_results(problem)
        keeps = self.needs_moments and largest and has_few_winners(problem)
        return (Spec("won", problem.out_shape, problem.dtype),) if keeps else ()

    def cropped(self, shape: tuple[int, ...]) -> "Prologue":
        """The prologue of a block of x that has this shape."""
        return self._reshaped(
            lambda own: [1 if size == 1 else part for size, part in zip(own, shape, strict=True)]
        )

    def batched(self, dim: int, size: int) -> "Prologue":
        assert self.norm is None
        return self._reshaped(lambda own: (*own[:dim], size, *own[dim:]))


def has_few_winners(problem: Problem) -> bool:
    """Whether one array names all the elements that have a gradient, and they are the fewer."""
    few = 2 * math.prod(problem.out_shape) <= math.prod(problem.shape)
    plain = not problem.borders  # or cval may win
    return few and plain and problem.residual == "winners" and len(problem.axis_groups()) == 1


def _checked(spec: Spec, problem: Problem) -> Spec:
    """A scale, shift or mask with x's rank, or the error that says why it does not fit x."""
    name, shape, dtype = spec
    if name == "where" and dtype is not BOOL:
        raise TypeError(f"where has dtype {dtype}, but must be bool: pass `where != 0`")
    if name != "where" and not dtype.is_float:
        raise TypeError(f"{name} has dtype {dtype}, but must be a float")
    expanded = (1,) * (len(problem.shape) - len(shape)) + tuple(shape)
    pairs = zip(expanded, problem.shape, strict=False)
    if len(shape) > len(problem.shape) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but must broadcast to x's shape {problem.shape}"
        )
    for dim in problem.dims:
        if expanded[dim] != 1 and name != "where":
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but must have a size of 1 along pooled axis "
                f"{dim} of x, whose shape is {problem.shape}"
            )
    return Spec(name, expanded, dtype)


def vjp_gradients(dx: Array, of_operands: Mapping[str, Array]) -> Any:
    """What `vjp`'s `backward` gives: dx, or with any operand (dx, dscale, dshift)."""
    return (dx, of_operands.get("scale"), of_operands.get("shift")) if of_operands else dx


class _Fused(Job):
    """What the jobs with a prologue share. They have first derivatives, in reverse mode."""

    def tangent(self) -> Job:
        raise NotImplementedError(
            "a pool with a mask, a scale, a shift or an activation has first derivatives only"
        )

    transposed = tangent


@dataclass(frozen=True)
class FusedForward(_Fused, Forward):
    """A `Forward` that also reads its prologue's operands, and reads or writes its statistics."""

    prologue: Prologue = field(kw_only=True)

    @staticmethod
    def of(plain: Forward, prologue: Prologue) -> "FusedForward":
        return FusedForward(
            prologue.masking(plain.problem), plain.indices, plain.train, prologue=prologue
        )

    @property
    def inputs(self) -> tuple[Spec, ...]:
        prologue = self.prologue
        given = () if prologue.needs_moments else prologue.statistics(self.problem.dtype)
        updated = prologue.norm.updated if prologue.norm else ()
        return *super().inputs, *prologue.arrays, *given, *updated

    @property
    def outputs(self) -> tuple[Spec, ...]:
        prologue = self.prologue
        moments = prologue.statistics(self.problem.dtype) if prologue.needs_moments else ()
        return *super().outputs, *(prologue.won(self.problem) if self.train else ()), *moments

    def batched(self, dim: int, size: int) -> Self:
        return replace(super().batched(dim, size), prologue=self.prologue.batched(dim, size))

    def gradient(self, of_operands: bool = True) -> "FusedBackward":
        of_operands = of_operands and bool(self.prologue.operands)
        return FusedBackward(self.problem, prologue=self.prologue, of_operands=of_operands)

    def kept(self, gradient: "FusedBackward", arrays: Sequence[Array]) -> list[Array]:
        """What `gradient` takes after dy, from this job's inputs and then outputs."""
        names = [spec.name for spec in (*self.inputs, *self.outputs)]
        return [arrays[names.index(spec.name)] for spec in gradient.inputs[1:]]


@dataclass(frozen=True)
class FusedBackward(_Fused, Backward):
    """dy and what the forward pass kept -> dx, and the gradients `of_operands` if asked for.

    An empty x runs no kernel, so the caller must then set the operands' gradients to zero.
    """

    prologue: Prologue = field(kw_only=True)
    of_operands: bool = field(kw_only=True)

    @property
    def activation(self) -> Activation | None:
        """The activation whose slope is still to be applied, once dy has gone to the winners."""
        return None if self.prologue.clips_results(self.problem) else self.prologue.activation

    @property
    def needs_sums(self) -> bool:
        """Whether it adds up the gradient over the dimensions that the operands lack."""
        return self.of_operands or self.prologue.needs_moments

    @property
    def needs_products(self) -> bool:
        """Whether it also adds up the gradient times x."""
        scales = any(spec.name == "scale" for spec in self.prologue.operands)
        return (self.of_operands and scales) or self.prologue.needs_moments

    @property
    def inputs(self) -> tuple[Spec, ...]:
        problem, prologue = self.problem, self.prologue
        rereads = problem.residual != "input" and (self.activation or self.needs_products)
        x = [Spec("x", problem.shape, problem.dtype)] if rereads else []
        return (
            *super().inputs,
            *prologue.won(problem),
            *x,
            *prologue.arrays,
            *prologue.statistics(problem.dtype),
        )

    @property
    def outputs(self) -> tuple[Spec, ...]:
        operands = self.prologue.operands if self.of_operands else ()
        return *super().outputs, *[spec._replace(name=f"d{spec.name}") for spec in operands]

    def batched(self, dim: int, size: int) -> Self:
        return replace(super().batched(dim, size), prologue=self.prologue.batched(dim, size))
