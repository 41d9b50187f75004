"""Eager unpooling, which goes round the dispatcher."""

import io
import pickle
from collections.abc import Callable
from typing import Any

from torch import Size, Tensor

from poolkit._problem.unpool import UnpoolBackward

from ._eager import is_eager
from ._eager_jobs import FusedPool, Recipe, Reverse, run_eagerly
from ._index_check import IndexCheck
from ._layer import order_of
from ._operators import UNPOOL_VJP, unpool_job

Describe = Callable[..., tuple[Any, ...]]
"""Checks y, the indices and a front's options, and gives the other arguments of `UNPOOL`."""


class Unpooling(FusedPool):
    """The node has the name of the operator's."""


class _Speller(pickle.Pickler):
    """Makes a key of built-in values and sizes alone. A tensor's would hold its whole storage."""

    def reducer_override(self, value: Any) -> Any:
        if value is Size or type(value) is Size:
            return NotImplemented
        raise pickle.PicklingError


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
        Unpooling.apply,
    )
    check = IndexCheck.of(job, y, wanted, torch_rules)
    return Recipe(job, [0, 1], order, 1, reverse if train else None, check=check)


def unpool_eagerly(describe: Describe, y: Any, indices: Any, *options: Any) -> Tensor | None:
    """The result; or None, with nothing done, if it must come from PyTorch's dispatcher."""
    if not is_eager(y):
        return None
    text = io.BytesIO()
    try:
        _Speller(text).dump(options)
    except pickle.PicklingError:
        return None
    results = run_eagerly((_recipe, describe, text.getvalue()), 1.0, y, indices)
    return results[0] if results else None
