"""Is a result right? The reference is too slow for a whole row, so it judges the last corner."""

from dataclasses import replace

import numpy

from poolkit import _reference
from poolkit._arrays.base import Array
from poolkit._problem.axis import Axis
from poolkit._problem.dtypes import FLOAT64
from poolkit._problem.memo import cached_property
from poolkit._problem.problem import Problem

from .devices import to_numpy, to_tensor

_OUTPUTS = 3
_LARGE_WINDOW = 1 << 16


class Corner:
    """The last few windows of the last few planes, where edges and the largest offsets are.

    It zeroes the `dy` of the neighbouring windows, so that its own alone make its gradient.
    """

    def __init__(
        self, problem: Problem, x: Array, dy: Array | None = None, where: Array | None = None
    ) -> None:
        planes = 1 if problem.volume > _LARGE_WINDOW else _OUTPUTS
        starts = [(max(size - planes, 0),) * 3 for size in problem.shape]
        axes = []
        for dim, axis in zip(problem.dims, problem.axes, strict=True):
            tail, starts[dim] = _tail(axis)
            axes.append(tail)
        self._inputs, self._outputs, near = (
            tuple(slice(start, None) for start in side) for side in zip(*starts, strict=True)
        )
        self._whole, self._x = problem, to_numpy(x[self._inputs])
        self._where: Array = True
        if where is not None:
            self._where = numpy.broadcast_to(to_numpy(where) > 0, problem.shape)[self._inputs]
        self._problem = replace(
            problem, shape=self._x.shape, axes=tuple(axes), dtype=FLOAT64, result=FLOAT64
        )
        if dy is not None:
            own = dy[self._outputs] + (dy[self._outputs] == 0)
            dy[near] = 0
            dy[self._outputs] = own
            self._dy = to_numpy(own)

    @cached_property
    def _y(self) -> Array:
        return _reference.forward(self._problem, self._x, self._where)

    @cached_property
    def _dx(self) -> Array:
        return _reference.backward(self._problem, self._x, self._dy, self._where)

    def fault(self, result: Array, gradient: bool) -> str | None:
        """What is wrong with a y, a pair of y and indices, or a dx, if anything."""
        if isinstance(result, tuple):
            return self.fault(result[0], gradient) or self._fault_of_indices(result[1])
        shape = self._whole.shape if gradient else self._whole.out_shape
        if tuple(result.shape) != shape:
            return f"has shape {tuple(result.shape)}, not {shape}"
        part, expected = (self._inputs, self._dx) if gradient else (self._outputs, self._y)
        return difference(self._whole, to_numpy(result[part]), expected, gradient, "the reference")

    def _fault_of_indices(self, indices: Array) -> str | None:
        dims = self._whole.dims
        sizes, whole_sizes = ([each.shape[d] for d in dims] for each in (self._x, self._whole))
        places = numpy.unravel_index(_reference.indices(self._problem, self._x), sizes)
        moved = [place + self._inputs[dim].start for place, dim in zip(places, dims, strict=True)]
        expected = numpy.ravel_multi_index(tuple(moved), whole_sizes)
        right = numpy.array_equal(to_numpy(indices[self._outputs]), expected)
        return None if right else "has other indices than the reference"


def _tail(axis: Axis) -> tuple[Axis, tuple[int, int, int]]:
    """An axis of the last windows, with its first input, first output and first neighbour."""
    if not axis.regular:
        return axis, (0, 0, 0)
    axis = axis.regular
    output = max(axis.out - _OUTPUTS, 0)
    tap = axis.start(output)
    start = min(max(tap, 0), axis.size - 1)
    tail = replace(axis, size=axis.size - start, out=axis.out - output, before=start - tap)
    reaching = (start + axis.before - axis.span) // axis.stride + 1
    return tail, (start, output, max(min(reaching, output), 0))


def difference(
    problem: Problem, result: Array, expected: Array, gradient: bool, whose: str
) -> str | None:
    """How far apart two results are, if by more than rounding. A GPU compares its own."""
    if isinstance(result, tuple):
        pairs = zip(result, expected, strict=True)
        faults = [difference(problem, *pair, gradient, whose) for pair in pairs]
        return next(filter(None, faults), None)
    if isinstance(result, numpy.ndarray):
        result, expected = result.astype(numpy.float64), to_numpy(expected)
    else:
        result, expected = to_tensor(result), to_tensor(expected)
        if not result.is_floating_point():
            result, expected = result.double(), expected.double()
    with numpy.errstate(invalid="ignore"):
        agree = (result == expected) | ((result != result) & (expected != expected))
        errors = abs(result - expected)
    errors[agree] = 0
    if problem.reduction.selects and not gradient:
        allowed = 0.0
    elif problem.result.is_float:
        scale = abs(expected)
        scale[scale != scale] = 0
        allowed = (1e-4 if problem.result.bits > 16 else 4e-2) * float(scale.max())
    else:
        allowed = 1.0  # libraries round halves in different ways
    error = float(errors.max())
    return None if error <= allowed else f"differs from {whose} by {error:.3g}"
