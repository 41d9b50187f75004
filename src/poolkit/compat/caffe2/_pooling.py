"""The pooling operators. Each is made from its definition, which checks its arguments."""

import math

from poolkit import _engine, cudnn
from poolkit._arrays.base import Array
from poolkit._options import norm_order
from poolkit._problem import arguments
from poolkit._problem.axis import Windows
from poolkit._problem.dtypes import INT32
from poolkit._problem.jobs import Backward, Forward, Indices
from poolkit._problem.problem import Problem, Reduction

from .. import _cudnn
from .._shared import Input, problem_of
from ._definitions import OperatorDef
from ._geometry import Geometry


def prefers_cudnn(engine: str, x: Input) -> bool:
    """Whether the list of preferences `engine` names CUDNN, which Caffe2 has only on a GPU."""
    return x.gpu is not None and "CUDNN" in map(str.strip, engine.upper().split(","))


class _Pool:
    _reduction: Reduction
    _cudnn_mode: cudnn.PoolingMode | None = None
    _only_2d = False

    def __init__(self, op: OperatorDef) -> None:
        self._geometry, self._engine = Geometry(op.arg), op.engine

    def forward(self, x: Input) -> list[Array]:
        problem, descriptor = self._resolve(x)
        if descriptor:
            return [_cudnn.forward(descriptor, x, problem.out_shape, self._geometry.channels_last)]
        return _engine.run(Forward(problem), x.array)

    def backward(self, x: Input, *outputs: Input) -> list[Array]:
        """The gradient for x. `outputs` are y and dy."""
        problem, descriptor = self._resolve(x)
        y, dy = (x.companion(each.array, each.name, problem.out_shape).array for each in outputs)
        if descriptor:
            return [_cudnn.backward(descriptor, x, y, dy, self._geometry.channels_last)]
        return self._from_input(problem, x, dy)

    @staticmethod
    def _from_input(problem: Problem, x: Input, dy: Array) -> list[Array]:
        residual = [] if problem.residual == "nothing" else [x.array]
        return _engine.run(Backward(problem, from_input=True), dy, *residual, order=x.layout.order)

    def _resolve(self, x: Input) -> tuple[Problem, cudnn.PoolingDescriptor | None]:
        shape, _, dtype = x.layout
        if self._only_2d and len(shape) != 4:
            raise ValueError(f"{x.name} has shape {shape}, but must have 4 dimensions")
        axes, first = self._geometry.axes(shape, x.name), 1 if self._geometry.channels_last else 2
        return problem_of(shape, first, axes, self._reduction, dtype), self._descriptor(x, axes)

    def _descriptor(self, x: Input, axes: list[Windows]) -> cudnn.PoolingDescriptor | None:
        """The cuDNN descriptor, or None unless cuDNN is both preferred and able to run this."""
        able = len(axes) in (2, 3) and all(axis.before == axis.after >= 0 for axis in axes)
        able = able and self._cudnn_mode is not None and _cudnn.takes(x)
        if not (able and prefers_cudnn(self._engine, x)):
            return None
        steps = zip(*[(axis.window, axis.before, axis.stride) for axis in axes], strict=True)
        return cudnn.PoolingDescriptor(self._cudnn_mode, cudnn.NanPropagation.NOT_PROPAGATE, *steps)


class MaxPool(_Pool):
    _reduction = Reduction("max", skip_nan=True, all_ties=True)

    def __init__(self, op: OperatorDef) -> None:
        super().__init__(op)
        deterministic = arguments.flag(op.arg.get("deterministic", False), "deterministic")
        self._cudnn_mode = cudnn.PoolingMode["MAX_DETERMINISTIC" if deterministic else "MAX"]


class AveragePool(_Pool):
    def __init__(self, op: OperatorDef) -> None:
        super().__init__(op)
        include = arguments.flag(op.arg.get("count_include_pad", False), "count_include_pad")
        self._reduction = Reduction("avg", divisor="window" if include else "real")
        self._cudnn_mode = (
            cudnn.PoolingMode.AVERAGE_COUNT_INCLUDE_PADDING
            if include
            else cudnn.PoolingMode.AVERAGE_COUNT_EXCLUDE_PADDING
        )


class LpPool(_Pool):
    _only_2d = True

    def __init__(self, op: OperatorDef) -> None:
        super().__init__(op)
        self._reduction = Reduction("lp", p=norm_order(op.arg.get("p", 2.0), "p"))


class MaxPoolWithIndex(_Pool):
    _reduction = Reduction("max", skip_nan=True, finite=True)
    _only_2d = True

    def forward(self, x: Input) -> list[Array]:
        problem, _ = self._resolve(x)
        if math.prod(axis.size for axis in problem.axes) > 1 << 31:
            raise ValueError(f"{x.name} has shape {problem.shape}, too large for int32 indices")
        y, index = _engine.run(Forward(problem, Indices("plane", INT32)), x.array)
        return [y, index.reshape(-1)]

    def backward(self, x: Input, *outputs: Input) -> list[Array]:
        """The gradient for x. `outputs` are dy and the index; x alone gives the maxima."""
        (problem, _), (dy, index) = self._resolve(x), outputs
        x.companion(index.array, index.name, (math.prod(problem.out_shape),), INT32)
        return self._from_input(problem, x, x.companion(dy.array, dy.name, problem.out_shape).array)
