"""The pass over an FX graph that fuses chains of layers, for `fuse` and for `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from poolkit._problem import arguments

from . import _chains
from ._chains import CONVOLUTION_FUNCTIONS, OPERATOR, Pooling
from ._layer import Layer
from ._matching import (
    CONVOLUTION_MODULES,
    NORMS,
    Pool,
    activation_at,
    bound,
    is_private,
    module_of,
    pool_at,
)


def rewrite(
    root: nn.Module, graph: fx.Graph, wanted: Callable[[Pool], bool] = lambda _: True
) -> None:
    """Fuse every pyramid, and each chain that ends in a `wanted` pool. `root` has the modules."""
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in (torch.cat, torch.concat):
            _fuse_pyramid(root, node)
    for node in list(graph.nodes):
        if (pool := pool_at(root, node)) and wanted(pool):
            _fuse_chain(root, pool)


def replace(nodes: Sequence[fx.Node], function: Callable[..., Any], *args: Any) -> None:
    """Put one call in the place of `nodes`, of which only the last is used elsewhere.

    It goes where the first was, and so reads its inputs before anything else can change them.
    """
    graph = nodes[0].graph
    with graph.inserting_before(nodes[0]):
        fused = graph.call_function(function, args)
    fused.meta = dict(nodes[-1].meta)
    nodes[-1].replace_all_uses_with(fused)
    for node in reversed(nodes):
        graph.erase_node(node)


def _fuse_chain(root: nn.Module, pool: Pool) -> None:
    nodes, source = list(pool.nodes), pool.input
    activation = activation_at(root, source) if len(source.users) == 1 else None
    if activation:
        nodes, source = [source, *nodes], activation.input
    name, alone, norm = activation.name if activation else None, len(source.users) == 1, None
    if alone and source.target is functional.batch_norm:
        norm = bound(functional.batch_norm, *source.args, **source.kwargs)
    function: Callable[..., Any]
    if norm:
        function, first, nodes = _chains.norm_pool, [*norm.values()], [source, *nodes]
    elif alone and type(module_of(root, source)) in NORMS and len(source.args) == 1:
        first = [source.args[0], _attribute(source, str(source.target))]
        function, nodes = _chains.norm_module_pool, [source, *nodes]
    # Fusing leaves the input as it was, which others must not be able to tell.
    elif activation and (not activation.in_place or is_private(root, source)):
        function, first = _chains.activation_pool, [source]
    else:
        return
    offset = _take_bias(root, first[0], pool.pooling.rank)
    replace(nodes, function, *first, offset, name, *pool.pooling)


def _attribute(before: fx.Node, path: str) -> fx.Node:
    with before.graph.inserting_before(before):
        return before.graph.create_node("get_attr", path)


def _take_bias(root: nn.Module, node: Any, rank: int) -> fx.Node | None:
    """Take the bias out of a convolution whose result only a chain uses, and give it."""
    if not isinstance(node, fx.Node) or len(node.users) != 1 or rank not in CONVOLUTION_MODULES:
        return None
    if node.target is CONVOLUTION_FUNCTIONS[rank] and len(node.args) > 2:
        bias = node.args[2]
        if isinstance(bias, fx.Node):
            node.update_arg(2, None)
            return bias
    module, path = module_of(root, node), str(node.target)
    plain = type(module) is CONVOLUTION_MODULES[rank] and module.padding_mode == "zeros"
    if not plain or module.bias is None or len(node.args) != 1:
        return None
    node.op, node.target = "call_function", _chains.unbiased
    node.args = node.args[0], _attribute(node, path)
    return _attribute(node, f"{path}.bias")


def max_windows(pooling: Pooling) -> list[tuple[Any, ...]] | None:
    """For a max over windows, each axis's (span, stride, padding before, padding after)."""
    if pooling.name == OPERATOR:
        layer = Layer(*pooling.values)
        if layer.kind != "max" or layer.rounding not in ("floor", "ceil") or not layer.window:
            return None
        window, stride, dilation = layer.window, layer.stride, layer.dilation
        before, after = layer.padding[::2], layer.padding[1::2]
    elif pooling.name.startswith("max"):
        window, stride, padding, dilation = pooling.values[:4]
        given = [window, stride or window, padding, dilation]
        try:
            steps = [arguments.per_axis(each, pooling.rank, "an argument") for each in given]
        except ValueError:  # the layer will say so when it runs
            return None
        window, stride, before, dilation = steps
        after = before
    else:
        return None
    spans = [step * (size - 1) + 1 for size, step in zip(window, dilation, strict=True)]
    return list(zip(spans, stride, before, after, strict=True))


def _keeps_shape(pooling: Pooling) -> bool:
    axes = max_windows(pooling)
    return axes is not None and all(
        stride == 1 and before + after == span - 1 for span, stride, before, after in axes
    )


def _concatenation(tensors: Any, dim: Any = 0) -> None:
    """The signature of a call of `torch.cat` that can be fused."""


def _fuse_pyramid(root: nn.Module, cat: fx.Node) -> None:
    call = bound(_concatenation, *cat.args, **cat.kwargs)
    if not (call and isinstance(call["tensors"], tuple | list) and type(call["dim"]) is int):
        return
    parts = call["tensors"]
    if len(parts) < 3 or not all(isinstance(part, fx.Node) for part in parts):
        return
    pools = [pool for part in parts[1:] if (pool := pool_at(root, part))]
    if [pool.input for pool in pools] != list(parts[:-1]):
        return
    pooling, nodes = pools[0].pooling, [*[node for pool in pools for node in pool.nodes], cat]
    alike = all(pool.pooling == pooling for pool in pools)
    private = all(user in nodes for node in nodes[:-1] for user in node.users)
    # Anything in between could change x before the concatenation reads it.
    together = [node.next for node in nodes[:-1]] == nodes[1:]
    if alike and private and together and _keeps_shape(pooling):
        replace(nodes, _chains.pyramid, parts[0], len(pools), call["dim"], *pooling)
