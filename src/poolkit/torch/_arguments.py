"""This turns PyTorch's arguments into layers, with its rules and its types of exception.

Dynamo traces all of this, and any size may be symbolic.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from poolkit._options import bin_count
from poolkit._problem import arguments
from poolkit._problem.dtypes import DTYPES

from ._jit import is_traced_size
from ._layer import Layer
from ._memory import refuse_rocm, why_not_dense

_DTYPES = tuple(getattr(torch, name) for name in DTYPES)


def check_input(name: str, input: Any, rank: int) -> None:
    if not issubclass(type(input), Tensor):
        raise TypeError(f"{name}: input is a {type(input).__name__}, but must be a tensor")
    if input.dtype not in _DTYPES or ("avg" in name and input.dtype == torch.bool):
        raise NotImplementedError(f"{name}: input has dtype {input.dtype}, which it cannot pool")
    kind = why_not_dense(input)
    if kind is not None:
        raise NotImplementedError(f"{name}: input is {kind}, but must be a dense, strided one")
    refuse_rocm(input, f"{name}: input", NotImplementedError)
    if input.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"{name}: input has shape {tuple(input.shape)}, "
            f"but must have {rank + 1} dimensions, or {rank + 2} with a batch"
        )
    # PyTorch's adaptive layers take an input with no channels.
    needed = rank if "adaptive" in name else rank + 1
    if any(size == 0 for size in input.shape[-needed:]):
        raise RuntimeError(
            f"{name}: input has shape {tuple(input.shape)}, but only its batch may be empty"
        )


def dim_order(input: Tensor, rank: int) -> list[int]:
    """Choose channels last or contiguous, as PyTorch does from the strides of a batch."""
    contiguous = list(range(input.dim()))
    if input.dim() != rank + 2:
        return contiguous
    channels_last = [0, *contiguous[2:], 1]
    strides, covered = input.stride(), 1
    for dim in reversed(channels_last[1:]):
        if strides[dim] < covered:
            return contiguous
        covered = strides[dim] * input.shape[dim]
    return contiguous if strides[0] < covered or covered == strides[1] else channels_last


def _size(entry: Any, argument: str, least: int, whole: Any) -> Any:
    """Check one entry of an argument. A size that `torch.jit.trace` follows stays a tensor."""
    if is_traced_size(entry):
        arguments.integer(int(entry), argument, least, whole)
        return entry
    if argument == "output_size":
        return bin_count(entry, argument, whole)
    return arguments.integer(entry, argument, least, whole)


def _each(name: str, argument: str, value: Any, rank: int, least: int = 1) -> list[Any]:
    try:
        entries = arguments.entries(value, argument) if arguments.is_sequence(value) else [value]
        if len(entries) not in (1, rank):
            raise ValueError(
                f"{argument} is {value!r}, but must have one entry, or one for each of {rank} axes"
            )
        numbers = [_size(entry, argument, least, value) for entry in entries]
    except ValueError as error:
        raise RuntimeError(f"{name}: {error}") from None
    return numbers * (rank // len(numbers))


def _steps(
    name: str, rank: int, kernel_size: Any, stride: Any, padding: Any
) -> tuple[list[int], list[int], list[int]]:
    window = _each(name, "kernel_size", kernel_size, rank)
    default = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    strides = window if default else _each(name, "stride", stride, rank)
    return window, strides, _each(name, "padding", padding, rank, 0)


def _windowed(
    name: str,
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any,
    kind: str,
    **options: Any,
) -> Layer:
    window, strides, pads = _steps(name, rank, kernel_size, stride, padding)
    dilations = _each(name, "dilation", dilation, rank)
    ceil = arguments.flag(ceil_mode, "ceil_mode")
    for axis in range(-rank, 0):
        span = dilations[axis] * (window[axis] - 1) + 1
        if pads[axis] > span // 2:
            raise RuntimeError(
                f"{name}: padding is {padding!r}, but must be at most half of the {span} that "
                f"kernel_size {kernel_size!r} spans"
            )
        if input.shape[axis] + 2 * pads[axis] + (strides[axis] - 1 if ceil else 0) < span:
            raise RuntimeError(
                f"{name}: kernel_size {kernel_size!r} spans {span} on axis {input.dim() + axis}, "
                f"but input has shape {tuple(input.shape)} and padding is {padding!r}, which "
                "leaves no output"
            )
    return Layer(
        list(range(-rank, 0)),
        dim_order(input, rank),
        kind,
        window,
        strides,
        [pad for pad in pads for _ in range(2)],
        dilations,
        "ceil" if ceil else "floor",
        **options,
    )


def _mean_options(input: Tensor) -> dict[str, Any]:
    return {} if input.is_floating_point() else {"dtype": input.dtype, "truncate": True}


def _max(name: str, rank: int, input: Tensor, *values: Any) -> Layer:
    kernel_size, stride, padding, dilation, ceil_mode, return_indices = values
    indices = arguments.flag(return_indices, "return_indices")
    steps = kernel_size, stride, padding, dilation, ceil_mode
    return _windowed(name, rank, input, *steps, "max", return_indices=indices)


def _avg(name: str, rank: int, input: Tensor, *values: Any) -> Layer:
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor = values
    options = _mean_options(input)
    options["count_include_pad"] = arguments.flag(count_include_pad, "count_include_pad")
    if divisor is not None:
        (divisor,) = _each(name, "divisor_override", divisor, 1, -(1 << 40))
        if divisor == 0:
            raise RuntimeError(f"{name}: divisor_override is 0, but must not be")
        options["divisor"] = divisor if is_traced_size(divisor) else float(divisor)
    steps = kernel_size, stride, padding, 1, ceil_mode
    return _windowed(name, rank, input, *steps, "avg", **options)


def _lp(name: str, rank: int, input: Tensor, *values: Any) -> Layer:
    p, kernel_size, stride, ceil_mode = values
    return _windowed(name, rank, input, kernel_size, stride, 0, 1, ceil_mode, "lp", p=p)


def _adaptive(name: str, rank: int, input: Tensor, output_size: Any, indices: Any) -> Layer:
    if arguments.is_sequence(output_size):
        if len(output_size) != rank:
            raise RuntimeError(
                f"{name}: output_size is {output_size!r}, but must have {rank} entries"
            )
        sizes = enumerate(output_size, -rank)
        output_size = [input.shape[axis] if size is None else size for axis, size in sizes]
    return Layer(
        list(range(-rank, 0)),
        dim_order(input, rank),
        "avg" if "avg" in name else "max",
        output_size=_each(name, "output_size", output_size, rank),
        return_indices=arguments.flag(indices, "return_indices"),
        **(_mean_options(input) if "avg" in name else {}),
    )


def layer_for(name: str, input: Any, values: tuple[Any, ...]) -> Layer:
    """Make the layer of `torch.nn.functional`'s function of that name, from all its arguments."""
    rank, family = int(name[-2]), name.split("_")[0]
    listed = family == "adaptive" and rank > 1 and isinstance(values[0], (tuple, list))
    if listed and isinstance(input, Tensor) and input.dim() <= len(values[0]):
        raise ValueError(
            f"{name}: input has shape {tuple(input.shape)}, but must have more dimensions "
            f"than output_size {values[0]!r}"
        )
    check_input(name, input, rank)
    return _FAMILIES[family](name, rank, input, *values)


_FAMILIES: dict[str, Callable[..., Layer]] = {
    "max": _max,
    "avg": _avg,
    "lp": _lp,
    "adaptive": _adaptive,
}


def norm_order(name: str, norm_type: Any) -> float:
    p = arguments.real(norm_type, "norm_type")
    if p == 0:
        raise ZeroDivisionError(f"{name}: norm_type is {norm_type!r}, which has no root")
    return p


def window_volume(name: str, kernel_size: Any) -> Any:
    return math.prod(_each(name, "kernel_size", kernel_size, int(name[-2])))


def unpooled_size(name: str, input: Any, indices: Any, *values: Any) -> list[int]:
    """Check every argument of an unpooling, and give the pooled sizes of its result."""
    rank = int(name[-2])
    kernel_size, stride, padding, output_size = values
    check_input(name, input, rank)
    if not isinstance(indices, Tensor):
        raise TypeError(f"{name}: indices is a {type(indices).__name__}, but must be a tensor")
    if (indices.shape, indices.dtype, indices.device) != (input.shape, torch.int64, input.device):
        raise RuntimeError(
            f"{name}: indices is {indices.dtype} {tuple(indices.shape)} on {indices.device}, but "
            f"must be int64 of input's shape {tuple(input.shape)} on {input.device}"
        )
    window, strides, pads = _steps(name, rank, kernel_size, stride, padding)
    sizes = [
        (input.shape[axis] - 1) * strides[axis] + window[axis] - 2 * pads[axis]
        for axis in range(-rank, 0)
    ]
    if output_size is not None:
        if not arguments.is_sequence(output_size):
            raise TypeError(f"{name}: output_size is {output_size!r}, but must be a sequence")
        if not rank <= len(output_size) <= rank + 2:
            raise ValueError(
                f"{name}: output_size is {output_size!r}, but must have the {rank} pooled sizes "
                "or be a whole shape"
            )
        given = [_size(size, "output_size", 1, output_size) for size in output_size[-rank:]]
        if not all(-strides[n] < given[n] - sizes[n] < strides[n] for n in range(rank)):
            raise ValueError(
                f"{name}: output_size is {output_size!r}, but must be less than a stride "
                f"{strides} away from {sizes}"
            )
        sizes = given
    if any(size < 1 for size in sizes):
        raise ValueError(f"{name}: padding is {padding!r}, which leaves an output of size {sizes}")
    return sizes
