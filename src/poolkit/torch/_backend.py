"""The backend "poolkit" of `torch.compile`, which PyTorch finds through an entry point."""

import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from . import _chains
from ._chains import OPERATOR
from ._internals import inductor
from ._layer import is_concrete
from ._matching import Pool, pool_at
from ._rewriting import max_windows, replace, rewrite

# On a GPU an operator takes more of the host's time than Inductor's own kernels do. For an input of
# fewer bytes than these, without and with a gradient, faster kernels do not make up for that.
_LEAST_BYTES = 32 << 20, 8 << 20

# On an H100, Inductor's max of up to so many taps is near a copy's speed, if it keeps no winners.
_FEW_TAPS = 9


def _example(pool: Pool) -> Any:
    """The fake tensor that Dynamo traced the pool's input with."""
    return pool.input.meta["example_value"]


def _takes_chain(pool: Pool) -> bool:
    """Inductor does well on means and on adaptive layers, and fuses them with their neighbours."""
    x = _example(pool)
    if max_windows(pool.pooling) is None:
        return False
    if pool.pooling.name == OPERATOR or not (x.is_cuda and is_concrete(*x.shape)):
        return True
    return bool(x.nbytes >= _LEAST_BYTES[x.requires_grad])


def _takes_alone(pool: Pool) -> bool:
    """Without overlap, Inductor's gradient of a max is as cheap as any elementwise operation."""
    x, axes = _example(pool), max_windows(pool.pooling) or []
    overlaps = any(span > stride for span, stride, _, _ in axes)
    few_taps = math.prod(span for span, _, _, _ in axes) <= _FEW_TAPS
    return overlaps and _takes_chain(pool) and not (x.is_cuda and few_taps and not x.requires_grad)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Give poolkit the chains and the pools on which it is faster, and Inductor the rest."""
    rewrite(module, module.graph, _takes_chain)
    for node in list(module.graph.nodes):
        pool = pool_at(module, node)
        if pool and pool.pooling.name != OPERATOR and _takes_alone(pool):
            replace(pool.nodes, _chains.pool, pool.input, *pool.pooling)
    module.recompile()
    return inductor(mode, options)(module, example_inputs)
