"""What the functions in `functional` do, for any number of axes."""

import math
import pickle
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from . import _arguments
from ._eager import Bound, bound_layers, is_plain
from ._memory import signature
from ._operators import POOL, UNPOOL


def pool(name: str, input: Any, *values: Any) -> Any:
    """`torch.nn.functional`'s function of that name, with all its arguments in order."""
    if is_plain(input):
        try:
            key = name, pickle.dumps(values), signature(input)
        except (pickle.PicklingError, TypeError, AttributeError):
            return _through_operator(name, input, values)
        bound = bound_layers.get(key)
        if bound is None:
            bound = bound_layers.keep(key, Bound(_arguments.layer_for(name, input, values), input))
        return bound.run(input)
    if isinstance(input, Proxy):
        return handle_torch_function(pool, (input,), name, input, *values)
    return _through_operator(name, input, values)


def _through_operator(name: str, input: Any, values: tuple[Any, ...]) -> Any:
    outputs = POOL(input, *_arguments.layer_for(name, input, values))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _is_zero(size: Any) -> bool:
    return bool((type(size) is int or isinstance(size, numpy.integer)) and size == 0)


def adaptive(name: str, input: Any, output_size: Any, return_indices: Any = False) -> Any:
    """PyTorch allows an output size of 0, which has no bins."""
    if isinstance(output_size, (numpy.ndarray, numpy.integer)):
        output_size = output_size.tolist()
    rank = int(name[-2])
    listed = isinstance(output_size, (tuple, list))
    empty = [_is_zero(size) for size in output_size] if listed else [_is_zero(output_size)] * rank
    if True not in empty or len(empty) != rank:
        return pool(name, input, output_size, return_indices)
    sizes = [1 if gone else output_size[n] for n, gone in enumerate(empty)]
    part = ..., *[slice(0 if gone else None) for gone in empty]
    outputs = pool(name, input, sizes, return_indices)
    return (outputs[0][part], outputs[1][part]) if return_indices else outputs[part]


def autocast(input: Any, device_type: str = "cpu") -> Any:
    """For the layers that PyTorch's autocast runs in float32 on that type of device."""
    if not (torch.is_autocast_enabled(device_type) and isinstance(input, Tensor)):
        return input
    narrow = input.dtype in (torch.float16, torch.bfloat16)
    return input.float() if narrow and input.device.type == device_type else input


def lp_pool(name: str, input: Any, norm_type: Any, *steps: Any) -> Any:
    """PyTorch takes no absolute value, and scales a window that overhangs up to a whole one."""
    if isinstance(input, Proxy):
        return handle_torch_function(lp_pool, (input,), name, input, norm_type, *steps)
    # An order that is learned, or differs by channel, cannot be compiled into a kernel.
    if isinstance(norm_type, Tensor) and (norm_type.requires_grad or norm_type.dim()):
        return _root_of_powers(name, _autocast_for_powers(name, input), norm_type, steps)
    p, (kernel_size, stride, ceil_mode) = _arguments.norm_order(name, norm_type), steps
    if not math.isinf(p):
        input = _autocast_for_powers(name, input)
    if p == math.inf or (p > 0 and p % 2 == 0 and not ceil_mode):
        return pool(name, input, p, *steps)
    if p != -math.inf:
        return _root_of_powers(name, input, p, steps)
    _arguments.layer_for(name, input, (2.0, *steps))  # for errors under this name
    return -pool(f"max{name[2:]}", -input.abs(), kernel_size, stride, 0, 1, ceil_mode, False)


def _autocast_for_powers(name: str, input: Any) -> Any:
    return autocast(autocast(input) if name == "lp_pool3d" else input, "cuda")


def _root_of_powers(name: str, input: Any, p: float | Tensor, steps: tuple[Any, ...]) -> Any:
    _arguments.layer_for(name, input, (2.0, *steps))  # for errors under this name
    kernel_size, stride, ceil_mode = steps
    powers = input.to(torch.promote_types(input.dtype, torch.float32)).pow(p)
    mean = pool(f"avg{name[2:]}", powers, kernel_size, stride, 0, ceil_mode, True, None)
    # Without the guard, the root's infinite slope at 0 would make the gradient NaN.
    total = torch.where(mean == 0, 0, mean) * _arguments.window_volume(name, kernel_size)
    return total.pow(1 / p).to(input.dtype if input.is_floating_point() else total.dtype)


def unpool(name: str, input: Any, indices: Any, *values: Any) -> Any:
    if isinstance(input, Proxy):
        return handle_torch_function(unpool, (input,), name, input, indices, *values)
    rank, sizes = int(name[-2]), _arguments.unpooled_size(name, input, indices, *values)
    order = _arguments.dim_order(input, rank) if rank > 1 else list(range(input.dim()))
    return UNPOOL(autocast(input), indices, list(range(-rank, 0)), order, sizes, True, True)
