"""What the frameworks' fronts share: checked arrays, and a pooling that keeps its gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

from poolkit import _engine
from poolkit._arrays import adapter_for
from poolkit._arrays.base import Array
from poolkit._problem import arguments
from poolkit._problem.axis import Windows
from poolkit._problem.dtypes import DType
from poolkit._problem.jobs import Backward, Forward, Indices
from poolkit._problem.layout import Layout, Order, dense
from poolkit._problem.problem import Problem, Reduction

Gradient = Callable[[Array], Array]


class Input(NamedTuple):
    """An array that the engine can read, under the name that its caller knows."""

    name: str
    array: Array
    layout: Layout
    gpu: int | None

    @staticmethod
    def of(array: Any, name: str) -> "Input":
        adapter = adapter_for(array)
        array = adapter.adopt(array, name)
        return Input(name, array, adapter.layout(array, name), adapter.gpu(array))

    @staticmethod
    def floats(array: Any, name: str) -> "Input":
        found = Input.of(array, name)
        if not found.layout.dtype.is_float:
            raise TypeError(f"{name} has dtype {found.layout.dtype}, but must hold floats")
        return found

    def companion(self, array: Any, name: str, shape: tuple[int, ...], *dtypes: DType) -> "Input":
        """Another array of this kind and device, of one of `dtypes` or else of this one's."""
        _engine.check_kind(adapter_for(self.array), array, name, self.name)
        other, dtypes = Input.of(array, name), dtypes or (self.layout.dtype,)
        _engine.check_device(other.gpu, name, self.gpu, self.name)
        found, _, dtype = other.layout
        wanted = dtype if dtype in dtypes else " or ".join(map(str, dtypes))
        arguments.check_like(name, dtype, found, wanted, shape)
        return other

    def empty(self, shape: tuple[int, ...], order: Order | None = None) -> Array:
        """A new array of this kind, type and device, by default in this one's memory order."""
        layout = dense(shape, self.layout.order if order is None else order, self.layout.dtype)
        return adapter_for(self.array).allocator(layout, self.gpu)()

    def filled(self, values: Any) -> Array:
        """A new row-major array like this one, that holds a number or another array's values."""
        shape = self.layout.shape
        array = self.empty(shape, tuple(range(len(shape))))
        array[...] = values
        return array


def problem_of(
    shape: tuple[int, ...], first: int, axes: list[Windows], reduction: Reduction, dtype: DType
) -> Problem:
    """The checked problem that pools the dimensions from `first` on."""
    dims = tuple(range(first, first + len(axes)))
    problem = Problem(shape, dims, tuple(axes), reduction, dtype, dtype)
    problem.check()
    return problem


def pool(problem: Problem, x: Input, indices: Indices | None, train: bool) -> tuple[Any, Gradient]:
    """Run a max or a mean. Returns y or (y, indices), and dx's function, which needs `train`."""
    job = Forward(problem, indices, train)
    outputs = _engine.run(job, x.array)
    residuals = job.residuals(x.array, outputs)

    def backward(dy: Array) -> Array:
        dy = x.companion(dy, "dy", problem.out_shape).array
        return _engine.run(Backward(problem), dy, *residuals, order=x.layout.order)[0]

    return job.results(outputs), backward


def enumerated(value: Any, name: str, members: tuple[str, ...]) -> str:
    """The member of a protobuf enum that `value` names or numbers."""
    if isinstance(value, str):
        return arguments.choice(value, name, members)
    number = arguments.integer(value, name, 0)
    if number >= len(members):
        listed = ", ".join(f"{member} ({n})" for n, member in enumerate(members))
        raise ValueError(f"{name} is {value!r}, but must be one of {listed}")
    return members[number]
