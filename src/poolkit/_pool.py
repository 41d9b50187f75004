"""`Pool`: a pooling layer as a value."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy

from . import _engine, _options
from ._arrays import Adapter, adapter_for
from ._arrays.base import Array
from ._arrays.numpy import ADAPTER as NUMPY
from ._arrays.registry import named_pooler
from ._blocks.swapped import call_type
from ._explanation import explanation
from ._options import Axes, Border, Ints, OutputSize, Padding
from ._problem import arguments
from ._problem.axis import Axis, Bins, causal_windows, padded_windows, same_windows
from ._problem.bounded_cache import BoundedCache
from ._problem.dtypes import FLOAT32, DType, as_dtype
from ._problem.jobs import Forward, Indices, Spec
from ._problem.kinds import KINDS
from ._problem.layout import alignment
from ._problem.memo import cached_property
from ._problem.problem import Divisor, Problem, Reduction
from ._problem.prologue import FusedForward, Prologue


@dataclass(frozen=True, repr=False)
class Pool:
    """A frozen pooling layer.

    Its `kind` is "max", "min", "avg", "sum", "lp", "var", "std", "median", "quantile" or "mode".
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
    axes: Axes | None = None
    nan: str = "propagate"
    return_indices: bool = False
    count_include_pad: bool = False
    divisor: float | None = None
    dtype: Any = None
    p: float = 2
    activation: str | None = None
    border: Border | None = None
    cval: float = 0
    min_count: int = 0
    empty: float | None = None
    ddof: float = 0
    q: float | None = None
    method: str = "linear"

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
        allowed = [
            "kind",
            "window",
            "output_size",
            "axes",
            "nan",
            "activation",
            "min_count",
            "empty",
        ]
        allowed += KINDS[self.kind].options
        if self.window is not None:
            allowed += _options.OF_WINDOWS
        for name, value in self._given().items():
            if name not in allowed:
                layer = f"{'adaptive ' * (self.window is None)}{self.kind} pooling"
                raise ValueError(f"{name} is {value!r}, but {layer} does not take it")
        if self.kind == "quantile" and self.q is None:
            raise ValueError("q is None, but quantile pooling needs a number from 0 to 1")
        modes = self.border if isinstance(self.border, tuple) else (self.border,)
        if self.cval != 0 and not any(modes):
            raise ValueError(f"cval is {self.cval!r}, but needs border='constant'")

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

    def __call__(
        self,
        x: Array,
        *,
        out: Array | None = None,
        scale: Array | None = None,
        shift: Array | None = None,
        where: Array | None = None,
    ) -> Any:
        """Pool `x`, and give y, or with `return_indices` (y, indices)."""
        if type(x) is numpy.ndarray and out is scale is shift is where is None:
            call = self._calls.get(NUMPY.signature(x))
            if call and call.shortcut:
                return call.shortcut(x)
        if self.axes and type(self.axes[0]) is str:  # type: ignore[index]
            operands = {"scale": scale, "shift": shift, "where": where}
            return named_pooler(x, self.axes)(self, x, out, operands)
        if not (scale is shift is where is self.activation is None):
            return self._call_fused(x, _operands(x, scale, shift, where), out)
        adapter = adapter_for(x)
        if out is None and (y := adapter.shortcut(self, x)) is not None:
            return y
        if adapter.takes_over(x):
            return adapter.pool(self, x, out)
        x = adapter.view(x, "x")
        outputs = self._call_for(adapter, x, out)([x], out)
        return tuple(outputs) if self.return_indices else outputs[0]

    def _call_for(self, adapter: Adapter, x: Array, out: Array | None = None) -> _engine.Call:
        key = adapter.signature(x)
        if out is not None:
            key = key, _engine.signature_of_out(adapter, out, "x")
        call: _engine.Call = self._calls.get(key) or self._calls.keep(key, self._bind(x, out))
        return call

    @cached_property
    def _spelling(self) -> bytes:
        """This layer's part of a key in the look-up table."""
        return repr(self._given()).encode()

    @cached_property
    def _calls(self) -> BoundedCache[Hashable, Any]:
        """This layer's bound calls, by their arrays' signatures."""
        return BoundedCache(256)

    def _bind(self, x: Array, out: Array | None = None, train: bool = False) -> _engine.Call:
        layout = adapter_for(x).layout(x, "x")
        return call_type(x)(self._forward(layout.shape, layout.dtype, train), [x], out)

    def _call_fused(self, x: Array, operands: Mapping[str, Array], out: Array | None) -> Any:
        adapter = adapter_for(x)
        if _is_taken_over(x, operands):
            return adapter.fused(self, x, operands, out)
        fused, inputs = self._fused(x, operands, out)
        return fused.job.results(fused.forward(inputs, out))

    def _fused(
        self, x: Array, operands: Mapping[str, Array], out: Array | None = None, train: bool = False
    ) -> tuple[_engine.Fused, list[Array]]:
        """The bound call with a prologue, and its adopted inputs."""
        adapter, named = adapter_for(x), {"x": x, **operands}
        inputs = [adapter.adopt(x, "x") if train else adapter.view(x, "x")]
        inputs += [adapter.adopt(array, name) for name, array in operands.items()]
        key: Any = "fused", train, *operands, *map(adapter.signature, inputs)
        if out is not None:
            key = key, _engine.signature_of_out(adapter, out, "x")
        fused = self._calls.get(key)
        if fused is None:
            job = self._fused_forward(dict(zip(named, inputs, strict=True)), train)
            fused = self._calls.keep(
                key, _engine.Fused(job, inputs, out, bind=call_type(inputs[0]))
            )
        return fused, inputs

    def vjp(
        self,
        x: Array,
        *,
        scale: Array | None = None,
        shift: Array | None = None,
        where: Array | None = None,
    ) -> tuple[Any, Callable[..., Array]]:
        """What a call gives, and `backward(dy, *, out=None)`, which gives dx any number of times.

        With a scale or a shift it gives (dx, dscale, dshift), and None for an absent one's.
        Unless the pool is a plain max, min, sum or mean, `backward` rereads the inputs.

        >>> import numpy, poolkit
        >>> y, backward = poolkit.Pool("avg", 2).vjp(numpy.array([1.0, 3.0]))
        >>> backward(numpy.array([1.0]))
        array([0.5, 0.5])
        """
        self._check_differentiable()
        adapter = adapter_for(x)
        if not (scale is shift is where is self.activation is None):
            operands = _operands(x, scale, shift, where)
            if _is_taken_over(x, operands):
                return adapter.fused_vjp(self, x, operands)
            fused, inputs = self._fused(x, operands, train=True)
            return fused.vjp(inputs)
        if adapter.takes_over(x):
            return adapter.vjp(self, x)
        x = adapter.adopt(x, "x")
        key = "vjp", adapter.signature(x)
        training: _engine.Training | None = self._calls.get(key)
        if training is None:
            training = self._calls.keep(key, _engine.Training(self._bind(x, train=True)))
        return training.vjp(x)

    def output_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of y for an x of this shape.

        >>> import poolkit
        >>> poolkit.Pool("max", (3, 3), 2, 1).output_shape((8, 64, 112, 112))
        (8, 64, 56, 56)
        """
        return self._problem(_options.shape(shape), FLOAT32).out_shape

    def explain(
        self,
        x: Array,
        *,
        backward: bool = False,
        code: str | None = None,
        scale: Array | None = None,
        shift: Array | None = None,
        where: Array | None = None,
    ) -> str:
        """How `x` would be pooled: each pass's schedule and tile, then why others declined.

        backward: explain a training step, which is `vjp` and then its gradient.
        code: add each pass's kernel, as "llvm" IR or as "asm", which on a GPU is PTX.

        >>> import numpy, poolkit
        >>> "pass 1" in poolkit.Pool("max", (2, 2)).explain(numpy.zeros((64, 64), "float32"))
        True
        """
        backward = arguments.flag(backward, "backward")
        language = None if code is None else arguments.choice(code, "code", ("llvm", "asm"))
        adapter, named = adapter_for(x), {"x": x, **_operands(x, scale, shift, where)}
        named = {name: adapter.stand_in(array) for name, array in named.items()}
        inputs = list(named.values())
        training: _engine.Training | _engine.Fused
        if scale is shift is where is self.activation is None:
            training = _engine.Training(self._bind(inputs[0], train=backward))
        else:
            training = _engine.Fused(self._fused_forward(named, backward), inputs)
        call = training.forward
        align = alignment(map(adapter_for(inputs[0]).address, inputs), call.device.align)
        plans = {"forward": call.plans[align][0]}
        if backward:
            plans["backward"] = training.gradient_plan(align)
        layout = call.layouts[0]
        head = f"{self!r} of {layout.dtype} {layout.shape} on {call.device.name}"
        return explanation(head, plans, language)

    def _forward(self, shape: tuple[int, ...], dtype: DType, train: bool = False) -> Forward:
        problem = self._problem(shape, dtype)
        problem.check_constants()
        if train:
            self._check_differentiable()
        if train and not (dtype.is_float and problem.result.is_float):
            raise TypeError(
                f"x has dtype {dtype} and y {problem.result}, but only floats have gradients"
            )
        return Forward(problem, Indices() if self.return_indices else None, train)

    def _check_differentiable(self) -> None:
        if not KINDS[self.kind].differentiable:
            raise TypeError(f"kind is {self.kind!r}, but {self.kind} pooling has no gradient")

    def _fused_forward(self, inputs: Mapping[str, Array], train: bool = False) -> FusedForward:
        """The job for "x" and any "scale", "shift" and "where", from their shapes and dtypes."""
        x, *operands = [
            Spec(name, tuple(array.shape), as_dtype(array.dtype, f"{name}'s dtype"))
            for name, array in inputs.items()
        ]
        job = self._forward(x.shape, x.dtype, train)
        return FusedForward.of(job, Prologue.of(self.activation, operands, job.problem))

    def _problem(self, shape: tuple[int, ...], dtype: DType) -> Problem:
        problem = self._unchecked_problem(shape, dtype)
        problem.check()
        return problem

    def _dims(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.axes and type(self.axes[0]) is str:  # type: ignore[index]
            raise TypeError(f"axes is {self.axes}, but only a call on a DataArray takes names")
        name = "output_size" if self.window is None else "window"
        return arguments.pooled_dims(self.axes, getattr(self, name), name, shape)

    def _unchecked_problem(self, shape: tuple[int, ...], dtype: DType) -> Problem:
        dims = self._dims(shape)
        axes = dict(zip(dims, self._axes([shape[dim] for dim in dims]), strict=True))
        modes = dict(zip(dims, arguments.per_axis(self.border, len(dims), "border"), strict=True))
        dims = tuple(sorted(dims))
        borders = tuple([modes[dim] for dim in dims])
        return Problem(
            shape,
            dims,
            tuple([axes[d] for d in dims]),
            self._reduction(),
            dtype,
            self._result(dtype),
            borders if any(borders) else (),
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
        if self.padding == "causal":
            return [causal_windows(*step) for step in steps]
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
        options = {name: getattr(self, name) for name in _options.OF_REDUCTION}
        return Reduction(self.kind, self.nan == "skip", self.divisor or counted, self.p, **options)

    def _result(self, dtype: DType) -> DType:
        if self.dtype is not None:
            return as_dtype(self.dtype, "dtype")
        row = KINDS[self.kind]
        return dtype if row.keeps_dtype(self._reduction()) else row.result(dtype)


def _operands(x: Array, scale: Any, shift: Any, where: Any) -> dict[str, Array]:
    """The scale, the shift and the mask that are given, by name, as arrays of x's kind."""
    adapter, operands = adapter_for(x), {}
    for name, value in ("scale", scale), ("shift", shift), ("where", where):
        if value is not None:
            operands[name] = adapter.operand(value, x)
            _engine.check_kind(adapter, operands[name], name, "x")
    return operands


def _is_taken_over(x: Array, operands: Mapping[str, Array]) -> bool:
    return any(map(adapter_for(x).takes_over, (x, *operands.values())))


Pool.__module__ = "poolkit"  # the name that pickles store

_DEFAULTS = {field.name: field.default for field in fields(Pool)} | {"kind": None}
