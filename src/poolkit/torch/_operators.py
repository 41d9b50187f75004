"""The registered operators, through which PyTorch traces, batches and exports the kernels.

`pool` and `unpool` are what an exported program stores, so their schemas may only gain trailing
arguments with defaults. The others appear once autograd has run, and may change with any release.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from poolkit._engine import Call
from poolkit._problem import arguments
from poolkit._problem.jobs import Backward, Forward, Job
from poolkit._problem.problem import MAX_POOLED_AXES, Problem
from poolkit._problem.unpool import Unpool, UnpoolBackward

from . import _jit, _libtorch
from ._index_check import IndexCheck
from ._internals import hidden_from_dynamo
from ._kernels import Bound, Kernel
from ._layer import SCHEMA, Layer, is_concrete, order_of

LIBRARY = torch.library.Library("poolkit", "DEF")  # type: ignore[no-untyped-call]

OPERATORS: dict[Any, "Operator"] = {}


def define(
    schema: str, bind: Callable[..., Bound], allocate: Callable[..., list[Tensor]]
) -> tuple[Any, Kernel]:
    """A new operator with native kernels. `allocate` gives its outputs with nothing in them."""
    name = LIBRARY.define(schema, tags=torch.Tag.pt2_compliant_tag)  # type: ignore[no-untyped-call]
    gives_list = schema.endswith("[]")
    kernel = Kernel(name, _jit.parameters(schema), 0 if gives_list else 1, bind)
    for backend in "CPU", "CUDA":
        if _libtorch.functions():
            _libtorch.Registration("poolkit", backend).add(name, kernel.at_backend())
        else:
            in_python = hidden_from_dynamo(lambda *values: kernel.in_python(*values))
            LIBRARY.impl(name, in_python, backend)  # type: ignore[no-untyped-call]
    op = getattr(torch.ops.poolkit, name).default
    fake = allocate if gives_list else lambda *values: allocate(*values)[0]
    torch.library.register_fake(op, fake, lib=LIBRARY)
    return op, kernel


class Operator:
    """An operator that runs the job that `job_of` makes of its arguments.

    Tensors come first and last among those, and `axes` and `dim_order` after the first ones.
    `check_for` gives, for a job and the arguments, any check that each real run must pass first.
    """

    def __init__(
        self,
        schema: str,
        job_of: Callable[..., Job],
        check_for: Callable[..., IndexCheck | None] | None = None,
    ) -> None:
        self.job_of, self._check_for = job_of, check_for
        self.name, self.parameters = schema[: schema.index("(")], _jit.parameters(schema)
        self.gives_list = schema.endswith("[]")
        self._names = [name for _, name in self.parameters]
        self._first = self._names.index("axes")
        self.op, self.kernel = define(schema, self.bind, self.allocate)
        _jit.schemas[self.op], OPERATORS[self.op] = schema, self
        torch.library.register_vmap(self.op, self.batch, lib=LIBRARY)

    def bind(self, *values: Any) -> Bound:
        tensors = [value for value in values if isinstance(value, Tensor)]
        job, order = self.job_of(*values), order_of(values[0], values[self._first + 1])
        check = self._check_for(job, *values) if self._check_for else None
        return Bound(Call(job, self.inputs(job, tensors), order=order), range(len(tensors)), check)

    def inputs(self, job: Job, tensors: list[Tensor]) -> list[Tensor]:
        """The tensors as the job has them."""
        return tensors

    def allocate(self, *values: Any) -> list[Tensor]:
        x, order = values[0], order_of(values[0], values[self._first + 1])
        # One meta tensor among real ones brings a call here, to give memory that nothing wrote.
        for name, value in zip(self._names, values, strict=False):
            if isinstance(value, Tensor) and value.device != x.device:
                raise ValueError(
                    f"{name} is on {value.device}, but must be on {x.device} as {self._names[0]} is"
                )
        return [
            torch.empty_permuted(shape, order, dtype=getattr(torch, dtype.name), device=x.device)
            for _, shape, dtype in self.job_of(*values).outputs
        ]

    def batch(self, info: Any, in_dims: Sequence[Any], *values: Any) -> tuple[Any, Any]:
        """The batch is one more unpooled dimension, in front."""

        def batched(value: Any, dim: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if dim is None:
                return value.expand(info.batch_size, *value.shape)
            return value.movedim(dim, 0)

        moved = list(map(batched, values, in_dims))
        axes, order = values[self._first : self._first + 2]
        moved[self._first] = [axis + 1 if axis >= 0 else axis for axis in axes]
        if order is not None:
            moved[self._first + 1] = [0, *[dim + 1 for dim in order]]
        outputs = self.op(*moved)
        return outputs, [0] * len(outputs) if self.gives_list else 0


def split(values: Sequence[Any]) -> tuple[Layer, Sequence[int], torch.dtype, Sequence[Tensor]]:
    """Split the arguments of `JVP` and `VJP` that follow the first."""
    count = len(Layer._fields)
    return Layer(*values[:count]), values[count], values[count + 1], values[count + 2 :]


def problem_of(first: Tensor, values: Sequence[Any]) -> Problem:
    layer, sizes, dtype, _ = split(values)
    shape = list(first.shape)
    for axis, size in zip(layer.axes, sizes, strict=True):
        shape[axis] = size
    return layer.problem(shape, dtype)


def _jvp(tangent: Tensor, *values: Any) -> Job:
    return Forward(problem_of(tangent, values)).tangent()


def unpool_job(y: Tensor, indices: Tensor, axes: Any, _: Any, output_size: Any, *__: Any) -> Unpool:
    shape = tuple(y.shape)
    dims = arguments.pooled_dims(axes, None, "axes", shape)
    job = Unpool.of(y, indices, dict(zip(dims, output_size, strict=True)))
    if not dims:
        raise ValueError("axes is [], but must have at least one entry")
    if is_concrete(*shape, *output_size):
        job.check()
    return job


def _unpool_backward(dx: Tensor, indices: Tensor, axes: Any, order: Any, every_source: bool) -> Job:
    y = torch.empty(indices.shape, dtype=dx.dtype, device="meta")
    sizes = [dx.shape[axis] for axis in axes]
    return UnpoolBackward(unpool_job(y, indices, axes, order, sizes), every_source)


# One argument each rather than a list, which the vmap behind `is_grads_batched` cannot take.
SAVED = ", ".join(f"Tensor? saved{number}=None" for number in range(MAX_POOLED_AXES))
_LINEAR = f"(Tensor x, {SCHEMA}, SymInt[] input_size, ScalarType input_dtype, {SAVED}) -> Tensor"

POOL = Operator(
    f"pool(Tensor x, {SCHEMA}='') -> Tensor[]", lambda x, *layer: Layer(*layer).forward(x)
).op
"""This operator gives y, then the indices if they are asked for."""

TRAIN = Operator(
    f"_train(Tensor x, {SCHEMA}) -> Tensor[]", lambda x, *layer: Layer(*layer).forward(x, True)
).op
"""This operator gives what `POOL` does, then any winners."""

JVP = Operator(f"_push{_LINEAR}", _jvp).op
"""The Jacobian-vector product maps a tangent of x to that of y, where it need not read x."""

VJP = Operator(f"_pull{_LINEAR}", lambda dy, *values: Backward(problem_of(dy, values))).op
"""The vector-Jacobian product maps dy to dx.

`input_size` has the pooled sizes, and the saved tensors are the winners or x.
"""

UNPOOL = Operator(
    "unpool(Tensor y, Tensor indices, int[] axes, int[]? dim_order, SymInt[] output_size, "
    "bool? check_indices, bool torch_rules) -> Tensor",
    unpool_job,
    lambda job, y, *values: IndexCheck.of(job, y, *values[-2:]),
).op
"""Under `torch_rules` -1 is out of range, and every source of a place has its gradient."""

UNPOOL_VJP = Operator(
    "_unpool_pull(Tensor dx, Tensor indices, int[] axes, int[]? dim_order, bool every_source) "
    "-> Tensor",
    _unpool_backward,
).op
