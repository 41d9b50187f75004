"""What a node of an FX graph does, whether it calls a module, a function or a method.

The graph may be `torch.fx`'s, which calls modules, or Dynamo's, which has only their functions.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from . import _calls
from . import functional as our_functional
from . import nn as our_nn
from ._chains import CONVOLUTION_FUNCTIONS, OPERATOR, Pooling
from ._internals import has_hooks
from ._layer import Layer
from ._operators import POOL

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d

_FAMILIES = {
    "max_pool": "MaxPool",
    "avg_pool": "AvgPool",
    "adaptive_max_pool": "AdaptiveMaxPool",
    "adaptive_avg_pool": "AdaptiveAvgPool",
}
_NAMES = {f"{name}{n}d": f"{module}{n}d" for name, module in _FAMILIES.items() for n in (1, 2, 3)}
_POOLING_FUNCTIONS = {getattr(functional, name): name for name in _NAMES}
_POOLING_FUNCTIONS |= {getattr(torch, name): name for name in _NAMES if name.startswith("max")}
POOLING_MODULES = {
    getattr(home, cls): name for name, cls in _NAMES.items() for home in (nn, our_nn)
}

_ACTIVATION_MODULES = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
    nn.ELU: "elu",
}
_ACTIVATION_METHODS = "relu", "sigmoid", "tanh"
_ACTIVATION_FUNCTIONS = {getattr(functional, name): name for name in _ACTIVATION_MODULES.values()}
_ACTIVATION_FUNCTIONS |= {
    getattr(torch, name): name for plain in _ACTIVATION_METHODS for name in (plain, f"{plain}_")
}

CONVOLUTION_MODULES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}

# These give a tensor that shares no memory with any other.
_FRESH_MODULES = *CONVOLUTION_MODULES.values(), nn.Linear, nn.GroupNorm, nn.LayerNorm, *NORMS
_FRESH_FUNCTIONS = (
    *(*CONVOLUTION_FUNCTIONS.values(), functional.linear, torch.cat),
    *(functional.batch_norm, functional.group_norm, functional.layer_norm),
    *(operator.add, operator.mul, torch.add, torch.mul),
)


class Pool(NamedTuple):
    """A pool of `input` with one result. The last of its `nodes` gives that."""

    input: fx.Node
    pooling: Pooling
    nodes: tuple[fx.Node, ...]


class Activation(NamedTuple):
    input: fx.Node
    name: str
    in_place: bool


def module_of(root: nn.Module, node: fx.Node) -> Any:
    """The module that the node calls, unless a hook must see the call."""
    if node.op != "call_module":
        return None
    module = root.get_submodule(str(node.target))
    return None if has_hooks(module) or "forward" in vars(module) else module


def bound(function: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any] | None:
    """All the arguments of a call of a Python function by name, or None if they do not fit it."""
    try:
        arguments = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None
    arguments.apply_defaults()
    return dict(arguments.arguments)


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_constant, value))
    return value is None or type(value) in (int, bool, float, str, torch.dtype)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def _pool(input: Any, name: str, values: Any, *nodes: fx.Node) -> Pool | None:
    if not (isinstance(input, fx.Node) and _is_constant(values)):
        return None
    return Pool(input, Pooling(name, _frozen(values)), nodes)


def pool_at(root: nn.Module, node: fx.Node) -> Pool | None:
    """The max or mean whose result is this node, if it has no indices and constant arguments."""
    module, args, kwargs = module_of(root, node), node.args, dict(node.kwargs)
    if node.target is operator.getitem:
        return _operator_at(node)
    if type(module) in POOLING_MODULES and len(args) == 1:
        name = POOLING_MODULES[type(module)]
        options = list(inspect.signature(getattr(our_functional, name)).parameters)[1:]
        kwargs = {option: getattr(module, option) for option in options}
    elif node.op == "call_function" and node.target in _POOLING_FUNCTIONS:
        name = _POOLING_FUNCTIONS[node.target]
    elif node.target in (_calls.pool, _calls.adaptive) and args[0] in _NAMES:
        name, args = str(args[0]), args[1:]
    else:
        return None
    arguments = bound(getattr(our_functional, name), *args, **kwargs)
    if arguments is None or arguments.get("return_indices", False) is not False:
        return None
    input, *values = arguments.values()
    if name.startswith("adaptive") and 0 in _listed(values[0]):  # which has no bins
        return None
    return _pool(input, name, values, node)


def _listed(value: Any) -> Any:
    return value if isinstance(value, tuple | list) else [value]


def _operator_at(node: fx.Node) -> Pool | None:
    """Dynamo sees poolkit's own layers as this operator."""
    call = node.args[0]
    if not (isinstance(call, fx.Node) and call.target is POOL and len(call.users) == 1):
        return None
    layer = Layer(*call.args[1:])  # type: ignore[arg-type]
    last = list(range(-len(layer.axes), 0))
    if layer.kind not in ("max", "avg") or layer.return_indices or list(layer.axes) != last:
        return None
    return None if layer.options else _pool(call.args[0], OPERATOR, layer, call, node)


def activation_at(root: nn.Module, node: fx.Node) -> Activation | None:
    module, options = module_of(root, node), {}
    if type(module) in _ACTIVATION_MODULES:
        name, options = _ACTIVATION_MODULES[type(module)], vars(module)
    elif node.op == "call_method" and str(node.target).removesuffix("_") in _ACTIVATION_METHODS:
        name = str(node.target)
    elif node.op == "call_function" and node.target in _ACTIVATION_FUNCTIONS:
        name = _ACTIVATION_FUNCTIONS[node.target]
        if inspect.isfunction(node.target):
            options = bound(node.target, *node.args, **node.kwargs) or {}
    elif node.target is functional.hardtanh:  # as Dynamo sees a ReLU6
        name, options = "relu6", bound(functional.hardtanh, *node.args, **node.kwargs) or {}
    else:
        return None
    usual = {"alpha": 1, "min_val": 0, "max_val": 6}
    if any(options.get(option, value) != value for option, value in usual.items()):
        return None
    if len(node.all_input_nodes) != 1 or node.args[:1] != tuple(node.all_input_nodes):
        return None
    in_place = name.endswith("_") or bool(options.get("inplace"))
    return Activation(node.all_input_nodes[0], name.removesuffix("_"), in_place)


def is_private(root: nn.Module, node: Any) -> bool:
    """Whether only one node can see the memory of this one's result."""
    if not isinstance(node, fx.Node) or len(node.users) != 1:
        return False
    if node.target is operator.iadd:
        return is_private(root, node.args[0])
    return type(module_of(root, node)) in _FRESH_MODULES or node.target in _FRESH_FUNCTIONS
