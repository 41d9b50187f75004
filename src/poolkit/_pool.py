"""`Pool`: a pooling layer as a value."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from . import _engine, _options
from ._arrays import adapter_for
from ._arrays.base import Array
from ._options import Ints, OutputSize, Padding
from ._problem import arguments
from ._problem.axis import Axis, Bins, padded_windows, same_windows
from ._problem.bounded_cache import BoundedCache
from ._problem.dtypes import FLOAT32, DType, as_dtype
from ._problem.jobs import Backward, Forward, Indices
from ._problem.kinds import KINDS
from ._problem.layout import alignment
from ._problem.memo import cached_property
from ._problem.problem import Divisor, Problem, Reduction


@dataclass(frozen=True, repr=False)
class Pool:
    """A frozen pooling layer of `kind` "max", "min", "avg", "sum" or "lp".

    It has a `window` or, to be adaptive, an `output_size`. The other options are those of
    `max_pool`, `avg_pool` and their siblings.

    >>> import numpy, poolkit
    >>> pool = poolkit.Pool("max", window=2)
    >>> y, backward = pool.vjp(numpy.array([1.0, 4.0, 3.0, 2.0]))
    >>> y, backward(numpy.ones(2))
    (array([4., 3.]), array([0., 1., 1., 0.]))
    """

    kind: str
    window: Ints | None = None
    stride: Ints | None = None
    padding: Padding = 0
    _: KW_ONLY
    output_size: OutputSize | None = None
    dilation: Ints = 1
    ceil_mode: bool = False
    axes: Ints | None = None
    nan: str = "propagate"
    return_indices: bool = False
    count_include_pad: bool = False
    divisor: float | None = None
    dtype: Any = None
    p: float = 2

    def __post_init__(self) -> None:
        for name, clean in _options.CLEANERS.items():
            value = getattr(self, name)
            if value is not None or name not in _options.MAY_BE_NONE:
                object.__setattr__(self, name, clean(value, name))
        if (self.window is None) == (self.output_size is None):
            raise ValueError(
                f"window is {self.window} and output_size is {self.output_size}, "
                "but exactly one of them must be given"
            )
        allowed = ["kind", "window", "output_size", "axes", "nan", *KINDS[self.kind].options]
        if self.window is not None:
            allowed += _options.OF_WINDOWS
        for name, value in self._given().items():
            if name not in allowed:
                layer = f"{'adaptive ' * (self.window is None)}{self.kind} pooling"
                raise ValueError(f"{name} is {value!r}, but {layer} does not take it")

    def _given(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        values = [(name, getattr(self, name)) for name in _DEFAULTS]
        return {name: value for name, value in values if value != _DEFAULTS[name]}

    def __repr__(self) -> str:
        options = [f"{name}={value!r}" for name, value in self._given().items()]
        return f"Pool({self.kind!r}, {', '.join(options[1:])})"

    def __hash__(self) -> int:
        # PyTorch 2.11's tracer hashes an instance that has no fields yet.
        return hash(tuple(map(self.__dict__.get, _DEFAULTS)))

    def __reduce__(self) -> tuple[Any, ...]:
        # Only public names are stored, so that a pickle outlives any change to the inside.
        return functools.partial(Pool, **self._given()), ()

    def __call__(self, x: Array, *, out: Array | None = None) -> Any:
        """y, or with `return_indices` (y, indices)."""
        adapter = adapter_for(x)
        if adapter.takes_over(x):
            return adapter.pool(self, x, out)
        x = adapter.adopt(x, "x")
        key = adapter.signature(x)
        call = self._calls.get(key)
        if call is None:
            layout = adapter.layout(x, "x")
            job = self._forward(layout.shape, layout.dtype)
            call = self._calls.keep(key, _engine.Call(job, [x]))
        outputs = call([x]) if out is None else _engine.run(call.job, x, out=out)
        return tuple(outputs) if self.return_indices else outputs[0]

    @cached_property
    def _calls(self) -> BoundedCache[Hashable, _engine.Call]:
        return BoundedCache(256)

    def vjp(self, x: Array) -> tuple[Any, Callable[..., Array]]:
        """What a call gives, and `backward(dy, *, out=None)`, which gives dx any number of times.

        For "lp", and for a sum or mean that skips NaN, `backward` reads `x` again.

        >>> import numpy, poolkit
        >>> y, backward = poolkit.Pool("avg", 2).vjp(numpy.array([1.0, 3.0]))
        >>> backward(numpy.array([1.0]))
        array([0.5, 0.5])
        """
        adapter = adapter_for(x)
        if adapter.takes_over(x):
            return adapter.vjp(self, x)
        x = adapter.adopt(x, "x")
        layout, gpu = adapter.layout(x, "x"), adapter.gpu(x)
        job = self._forward(layout.shape, layout.dtype, train=True)
        outputs = _engine.run(job, x)
        residuals = job.residuals(x, outputs)

        def backward(dy: Array, *, out: Array | None = None) -> Array:
            _engine.check_kind(adapter, dy, "dy", "x")
            _engine.check_device(adapter.gpu(dy), "dy", gpu, "x")
            gradient = Backward(job.problem)
            return _engine.run(gradient, dy, *residuals, out=out, order=layout.order)[0]

        return job.results(outputs), backward

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of y for an x of this shape.

        >>> import poolkit
        >>> poolkit.Pool("max", (3, 3), 2, 1).output_shape((8, 64, 112, 112))
        (8, 64, 56, 56)
        """
        return self._problem(_options.shape(shape), FLOAT32).out_shape

    def explain(self, x: Array) -> str:
        """Which schedule would run each pass on `x`, and why the ones before it declined.

        >>> import numpy, poolkit
        >>> "pass 1" in poolkit.Pool("max", (2, 2)).explain(numpy.zeros((64, 64), "float32"))
        True
        """
        x = adapter_for(x).stand_in(x)
        adapter = adapter_for(x)
        layout = adapter.layout(x, "x")
        call = _engine.Call(self._forward(layout.shape, layout.dtype), [x])
        align = alignment([adapter.address(x)], call.device.align)
        head = f"{self!r} of {layout.dtype} {layout.shape} on {call.device.name}"
        return f"{head}\n{call.plans[align][0]}"

    def _forward(self, shape: tuple[int, ...], dtype: DType, train: bool = False) -> Forward:
        problem = self._problem(shape, dtype)
        if train and not (dtype.is_float and problem.result.is_float):
            raise TypeError(
                f"x has dtype {dtype} and y {problem.result}, but only floats have gradients"
            )
        return Forward(problem, Indices() if self.return_indices else None, train)

    def _problem(self, shape: tuple[int, ...], dtype: DType) -> Problem:
        problem = self._unchecked_problem(shape, dtype)
        problem.check()
        return problem

    def _dims(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        name = "output_size" if self.window is None else "window"
        return arguments.pooled_dims(self.axes, getattr(self, name), name, shape)

    def _unchecked_problem(self, shape: tuple[int, ...], dtype: DType) -> Problem:
        dims = self._dims(shape)
        axes = dict(zip(dims, self._axes([shape[dim] for dim in dims]), strict=True))
        dims = tuple(sorted(dims))
        return Problem(
            shape,
            dims,
            tuple([axes[d] for d in dims]),
            self._reduction(),
            dtype,
            self._result(dtype),
        )

    def _axes(self, sizes: list[int]) -> list[Axis]:
        def each(name: str, value: Any) -> tuple[Any, ...]:
            return arguments.per_axis(value, len(sizes), name)

        if self.window is None:
            pairs = zip(sizes, each("output_size", self.output_size), strict=True)
            return [Bins(size, size if out is None else out) for size, out in pairs]
        steps = zip(
            sizes,
            each("window", self.window),
            each("stride", self.window if self.stride is None else self.stride),
            each("dilation", self.dilation),
            strict=True,
        )
        if isinstance(self.padding, str):
            return [same_windows(*step, lower=self.padding == "same_lower") for step in steps]
        sides = [
            pad if isinstance(pad, tuple) else (pad, pad) for pad in each("padding", self.padding)
        ]
        return [
            padded_windows(*step, before, after, "ceil_drop" if self.ceil_mode else "floor")
            for step, (before, after) in zip(steps, sides, strict=True)
        ]

    def _reduction(self) -> Reduction:
        counted: Divisor = "padded" if self.count_include_pad else "real"
        return Reduction(self.kind, self.nan == "skip", self.divisor or counted, self.p)

    def _result(self, dtype: DType) -> DType:
        if self.dtype is not None:
            return as_dtype(self.dtype, "dtype")
        return KINDS[self.kind].result(dtype)


Pool.__module__ = "poolkit"  # the name that pickles store

_DEFAULTS = {field.name: field.default for field in fields(Pool)} | {"kind": None}
