"""A pooling layer as the plain values that an operator can take, and an exported program store."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from poolkit._options import OF_REDUCTION, as_text, from_text
from poolkit._pool import Pool
from poolkit._problem import arguments
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.jobs import Forward, Indices
from poolkit._problem.kinds import KINDS, Residual
from poolkit._problem.layout import Order, memory_order
from poolkit._problem.problem import Problem, Reduction

SCHEMA = (
    "int[] axes, int[]? dim_order, str kind, int[] window, int[] stride, int[] padding, "
    "int[] dilation, str rounding, SymInt[] output_size, bool skip_nan, bool return_indices, "
    "bool count_include_pad, float? divisor, float p, ScalarType? dtype, bool truncate, "
    "str options"
)


class Layer(NamedTuple):
    """The arguments in `SCHEMA`. Most are `Pool`'s, with an entry for each of `axes`.

    dim_order: the results' dimensions from the outermost in memory inwards; None for x's order.
    window, stride, padding, dilation: empty if the layer is adaptive; otherwise `output_size` is.
    padding: two entries an axis, before and after.
    rounding: "floor", "ceil", or in the place of any padding "same", "same_lower" or "causal".
    truncate: an integer mean rounds towards zero, not half to even.
    options: the others of `Pool`'s that are not at their defaults, as `as_text` spells them.
    """

    axes: Sequence[int]
    dim_order: Sequence[int] | None
    kind: str
    window: Sequence[int] = ()
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    rounding: str = "floor"
    output_size: Sequence[int] = ()
    skip_nan: bool = False
    return_indices: bool = False
    count_include_pad: bool = False
    divisor: float | None = None
    p: float = 2.0
    dtype: torch.dtype | None = None
    truncate: bool = False
    options: str = ""

    def problem(self, shape: Sequence[int], dtype: torch.dtype) -> Problem:
        """State the layer's problem for an input whose sizes may be symbolic."""
        problem = self._pool()._unchecked_problem(tuple(shape), as_dtype(dtype, "x's dtype"))
        if is_concrete(*shape, *self.output_size) or any(axis.out < 1 for axis in problem.axes):
            problem.check()
        problem.check_constants()
        return replace(problem, reduction=replace(problem.reduction, truncate=self.truncate))

    def forward(self, x: torch.Tensor, train: bool = False) -> Forward:
        indices = Indices() if self.return_indices else None
        return Forward(self.problem(x.shape, x.dtype), indices, train)

    @property
    def result_count(self) -> int:
        """The caller gets this many tensors: y, and perhaps the indices."""
        return 2 if self.return_indices else 1

    @property
    def residual(self) -> Residual:
        """What the derivatives need from the forward pass."""
        options = from_text(self.options)
        options.pop("border", None)
        return Reduction(self.kind, self.skip_nan, p=self.p, **options).residual

    @property
    def is_curved(self) -> bool:
        """Whether the gradient varies smoothly with x."""
        return KINDS[self.kind].curved

    def is_differentiable(self, x: torch.Tensor) -> bool:
        floats = x.is_floating_point() and (self.dtype is None or self.dtype.is_floating_point)
        return floats and KINDS[self.kind].differentiable

    def _pool(self) -> Pool:
        options: dict[str, Any] = {"output_size": self.output_size}
        if self.window:
            rules = "floor", "ceil", "same", "same_lower", "causal"
            rounding = arguments.choice(self.rounding, "rounding", rules)
            sides = list(zip(self.padding[::2], self.padding[1::2], strict=True))
            options = {
                "window": self.window,
                "stride": self.stride,
                "padding": sides if rounding in ("floor", "ceil") else rounding,
                "dilation": self.dilation,
                "ceil_mode": rounding == "ceil",
            }
        return Pool(
            self.kind,
            **options,
            **from_text(self.options),
            axes=self.axes,
            nan="skip" if self.skip_nan else "propagate",
            return_indices=self.return_indices,
            count_include_pad=self.count_include_pad,
            divisor=self.divisor,
            dtype=self.dtype,
            p=self.p,
        )


def layer_of(pool: Pool, x: torch.Tensor) -> Layer:
    dims = pool._dims(tuple(x.shape))

    def each(name: str, value: Any) -> tuple[Any, ...]:
        return () if value is None else arguments.per_axis(value, len(dims), name)

    rounding = "ceil" if pool.ceil_mode else "floor"
    sides: list[int] = []
    if isinstance(pool.padding, str):
        rounding = pool.padding
    elif pool.window is not None:
        for pad in each("padding", pool.padding):
            sides += pad if isinstance(pad, tuple) else (pad, pad)
    sizes = enumerate(each("output_size", pool.output_size))
    given = pool._given()
    return Layer(
        [dim - x.dim() for dim in dims],
        None,
        pool.kind,
        each("window", pool.window),
        each("stride", pool.window if pool.stride is None else pool.stride),
        sides,
        () if pool.window is None else each("dilation", pool.dilation),
        rounding,
        [x.shape[dims[n]] if size is None else size for n, size in sizes],
        pool.nan == "skip",
        pool.return_indices,
        pool.count_include_pad,
        pool.divisor,
        pool.p,
        None if pool.dtype is None else getattr(torch, pool.dtype),
        options=as_text({name: given[name] for name in ("border", *OF_REDUCTION) if name in given}),
    )


def is_concrete(*sizes: Any) -> bool:
    """Tell whether no size is a symbol. Checking a limit on one would narrow its range."""
    return not any(isinstance(size, torch.SymInt) for size in sizes)


def order_of(x: torch.Tensor, dim_order: Sequence[int] | None) -> Order:
    if dim_order is None:
        # Dynamo can compare symbolic strides, but sort only by their ranks.
        strides = x.stride()
        ranks = [len([other for other in (0, *strides) if other < stride]) for stride in strides]
        return memory_order(x.shape, ranks)
    if sorted(dim_order) != list(range(x.dim())):
        raise ValueError(f"dim_order is {dim_order}, but must name each of {x.dim()} dimensions")
    return tuple(dim_order)
