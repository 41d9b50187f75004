"""The backend "poolkit" of `torch.compile`, which PyTorch finds through an entry point."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from . import _chains
from ._chains import OPERATOR, Pooling
from ._internals import inductor
from ._matching import pool_at
from ._rewriting import max_windows, replace, rewrite


def _is_windowed_max(pooling: Pooling) -> bool:
    """Inductor does well on means and on adaptive layers, and fuses them with their neighbours."""
    return max_windows(pooling) is not None


def _overlaps(pooling: Pooling) -> bool:
    """Without overlap, Inductor's gradient of a max is as cheap as any elementwise operation."""
    return any(span > stride for span, stride, _, _ in max_windows(pooling) or [])


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Give poolkit the chains and the pools on which it is faster, and Inductor the rest."""
    rewrite(module, module.graph, _is_windowed_max)
    for node in list(module.graph.nodes):
        pool = pool_at(module, node)
        if pool and pool.pooling.name != OPERATOR and _overlaps(pool.pooling):
            replace(pool.nodes, _chains.pool, pool.input, *pool.pooling)
    module.recompile()
    return inductor(mode, options)(module, example_inputs)
