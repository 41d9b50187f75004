"""poolkit on a row's array as it is, and on a copy that is made first."""

from collections.abc import Callable

import poolkit
from poolkit._arrays.base import Array

from ..contenders import Entry, require, with_autograd
from ..devices import is_tensor
from ..rows import Row


def _entry(row: Row, x: Array, prepare: Callable[[Array], Array]) -> Entry:
    if is_tensor(x):
        return with_autograd(lambda x: row.pool(prepare(x)), x)
    return Entry(lambda: row.pool(prepare(x)), lambda dy: row.pool.vjp(prepare(x))[1](dy))


def direct(row: Row, x: Array) -> Entry:
    if not row.unpools:
        return _entry(row, x, lambda x: x)
    indices, dims = row.pool(x)[1], row.problem.dims
    sizes = tuple(row.shape[dim] for dim in dims)
    return Entry.of_unpooling(lambda y: poolkit.max_unpool(y, indices, sizes, axes=dims))


def copy_first(row: Row, x: Array) -> Entry:
    require(row.view, "view to copy")
    if not is_tensor(x):
        return _entry(row, x, lambda x: x.copy())
    order, back = row.order, row.inverse_order
    return _entry(row, x, lambda x: x.permute(order).contiguous().permute(back))
