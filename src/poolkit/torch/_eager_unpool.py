"""Eager unpooling, which goes round the dispatcher."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from poolkit._problem.unpool import UnpoolBackward

from ._eager import is_eager, spelled
from ._eager_jobs import Recipe, Reverse, run_eagerly
from ._index_check import IndexCheck
from ._layer import order_of
from ._operators import UNPOOL_VJP, unpool_job

Describe = Callable[..., tuple[Any, ...]]
"""Checks y, the indices and a front's options, and gives the other arguments of `UNPOOL`."""


def _recipe(describe: Describe, text: bytes, train: bool, y: Tensor, indices: Any) -> Recipe:
    values = describe(y, indices, *pickle.loads(text))
    axes, order, _, wanted, torch_rules = values
    job = unpool_job(y, indices, *values)
    order = order_of(y, order)
    reverse = Reverse(
        UnpoolBackward(job, torch_rules),
        [1],
        [0],
        lambda dx, saved: [UNPOOL_VJP(dx, *saved, axes, order, torch_rules)],
    )
    check = IndexCheck.of(job, y, wanted, torch_rules)
    return Recipe(job, [0, 1], order, 1, reverse if train else None, check=check)


def unpool_eagerly(describe: Describe, y: Any, indices: Any, *options: Any) -> Tensor | None:
    """The result; or None, with nothing done, if it must come from PyTorch's dispatcher."""
    text = is_eager(y) and spelled(options)
    results = text and run_eagerly((_recipe, describe, text), 1.0, y, indices)
    return results[0] if results else None
