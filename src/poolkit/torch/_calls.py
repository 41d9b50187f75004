"""The bodies of the functions in `functional`, for any number of axes.

A graph from `torch.fx` calls these by name, and so does its pickle.
"""

import math
import pickle
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from . import _arguments, _jit
from ._direct import run as run_directly
from ._eager import BoundLayer, bound_layers, is_eager, is_plain
from ._eager_unpool import unpool_eagerly
from ._internals import implementation_of
from ._kernels import Bound, publish
from ._memory import signature
from ._operators import POOL, UNPOOL


def pool(name: str, input: Any, *values: Any) -> Any:
    """Run `torch.nn.functional`'s function of that name, given all its arguments in order."""
    if not is_eager(input):
        return _through_operator(name, input, values)
    try:
        text = pickle.dumps((name, values))
    except Exception:  # as from a size that is a tensor under `torch.func`
        return _through_operator(name, input, values)
    missed: Any = b""
    if run_directly and not (input.requires_grad and torch.is_grad_enabled()):
        missed = run_directly(implementation_of(input), text)
        if type(missed) is Tensor:
            return missed
    if not is_plain(input):
        return _through_operator(name, input, values)
    key = text, signature(input)
    bound = bound_layers.get(key)
    if bound is None:
        if _proxies(*values):
            return _through_operator(name, input, values)
        bound = bound_layers.keep(key, BoundLayer(_arguments.layer_for(name, input, values), input))
    results = bound.run(input)
    if missed and isinstance(results, Tensor):
        publish(missed, Bound(bound.inference, [0]), [results])
    return results


def _through_operator(name: str, input: Any, values: tuple[Any, ...]) -> Any:
    proxies = _proxies(input, *values)
    if proxies:
        return handle_torch_function(pool, proxies, name, input, *values)
    outputs = _jit.call(POOL, input, *_jit.checked(_arguments.layer_for, name, input, values))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _proxies(*values: Any) -> list[Proxy]:
    """Find what `torch.fx` is tracing among the arguments and their entries."""
    entries: list[Any] = []
    for value in values:
        entries += value if isinstance(value, (tuple, list)) else [value]
    return [entry for entry in entries if isinstance(entry, Proxy)]


def _zero_positions(sizes: Sequence[Any]) -> list[int]:
    """Each size is tested in a branch, as Dynamo cannot combine comparisons of symbols."""
    positions = []
    for position, size in enumerate(sizes):
        if (type(size) is int or isinstance(size, numpy.integer)) and size == 0:
            positions.append(position)
    return positions


def adaptive(name: str, input: Any, output_size: Any, return_indices: Any = False) -> Any:
    """Run an adaptive layer. PyTorch allows an output size of 0, which has no bins."""
    if isinstance(output_size, (numpy.ndarray, numpy.integer)):
        output_size = output_size.tolist()
    rank = int(name[-2])
    sizes = output_size if isinstance(output_size, (tuple, list)) else [output_size] * rank
    empty = _zero_positions(sizes)
    if not empty or len(sizes) != rank:
        return pool(name, input, output_size, return_indices)
    # Pool into one bin along each empty axis, and keep none of it.
    sizes = [1 if axis in empty else sizes[axis] for axis in range(rank)]
    part = ..., *[slice(0) if axis in empty else slice(None) for axis in range(rank)]
    outputs = pool(name, input, sizes, return_indices)
    return (outputs[0][part], outputs[1][part]) if return_indices else outputs[part]


def autocast(input: Any, device_type: str = "cpu") -> Any:
    """Widen the input of a layer that PyTorch's autocast runs in float32 on that type of device."""
    if isinstance(input, Proxy):
        return handle_torch_function(autocast, (input,), input, device_type)
    if not (torch.is_autocast_enabled(device_type) and isinstance(input, Tensor)):
        return input
    narrow = input.dtype in (torch.float16, torch.bfloat16)
    return input.float() if narrow and input.device.type == device_type else input


def lp_pool(name: str, input: Any, norm_type: Any, *steps: Any) -> Any:
    """Run PyTorch's Lp pooling, which takes no absolute value and scales up an overhang."""
    proxies = _proxies(input, norm_type, *steps)
    if proxies:
        return handle_torch_function(lp_pool, proxies, name, input, norm_type, *steps)
    # An order that is learned, traced or differs by channel cannot be compiled into a kernel.
    varies = isinstance(norm_type, Tensor) and (norm_type.requires_grad or norm_type.dim() > 0)
    if varies or _jit.is_traced_size(norm_type):
        return _root_of_powers(name, _autocast_for_powers(name, input), norm_type, steps)
    p = _arguments.norm_order(name, norm_type)
    kernel_size, stride, ceil_mode = steps
    if not math.isinf(p):
        input = _autocast_for_powers(name, input)
    if p == math.inf or (p > 0 and p % 2 == 0 and not ceil_mode):
        return pool(name, input, p, *steps)
    if p != -math.inf:
        return _root_of_powers(name, input, p, steps)
    _jit.checked(_arguments.layer_for, name, input, (2.0, *steps))  # for errors under this name
    return -pool(f"max{name[2:]}", -input.abs(), kernel_size, stride, 0, 1, ceil_mode, False)


def _autocast_for_powers(name: str, input: Any) -> Any:
    return autocast(autocast(input) if name == "lp_pool3d" else input, "cuda")


def _root_of_powers(name: str, input: Any, p: float | Tensor, steps: tuple[Any, ...]) -> Any:
    _jit.checked(_arguments.layer_for, name, input, (2.0, *steps))  # for errors under this name
    kernel_size, stride, ceil_mode = steps
    powers = input.to(torch.promote_types(input.dtype, torch.float32)).pow(p)
    mean = pool(f"avg{name[2:]}", powers, kernel_size, stride, 0, ceil_mode, True, None)
    volume = _jit.checked(_arguments.window_volume, name, kernel_size)
    # Without the guard, the root's infinite slope at 0 would make the gradient NaN.
    total = torch.where(mean == 0, 0, mean) * volume
    return total.pow(1 / p).to(input.dtype if input.is_floating_point() else total.dtype)


def _unpooling(input: Any, indices: Any, name: str, *values: Any) -> tuple[Any, ...]:
    """The operator's arguments that follow the tensors."""
    rank = int(name[-2])
    sizes = _jit.checked(_arguments.unpooled_size, name, input, indices, *values)
    order = list(range(input.dim()))
    if rank > 1:
        order = _jit.checked(_arguments.dim_order, input, rank)
    return list(range(-rank, 0)), order, sizes, True, True


def unpool(name: str, input: Any, indices: Any, *values: Any) -> Any:
    proxies = _proxies(input, indices, *values)
    if proxies:
        return handle_torch_function(unpool, proxies, name, input, indices, *values)
    input = autocast(input)
    if (x := unpool_eagerly(_unpooling, input, indices, name, *values)) is not None:
        return x
    return _jit.call(UNPOOL, input, indices, *_unpooling(input, indices, name, *values))
