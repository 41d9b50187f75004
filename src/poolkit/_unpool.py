"""`max_unpool`: the partial inverse of a max or a min."""

from collections.abc import Callable, Hashable
from typing import Any

from . import _engine, _options
from ._arrays import adapter_for
from ._arrays.base import Array
from ._options import Ints
from ._problem import arguments
from ._problem.bounded_cache import BoundedCache
from ._problem.unpool import Unpool, UnpoolBackward

_bound: BoundedCache[Hashable, tuple[Unpool, _engine.Call]] = BoundedCache(256)


def max_unpool(
    y: Array,
    indices: Array,
    output_size: Ints,
    *,
    axes: Ints | None = None,
    check_indices: bool | None = None,
) -> Array:
    """Zeros, with each element of y put where its index says, in y's kind, device and order.

    indices: int32 or int64, of y's shape and flat over the pooled axes, as `max_pool` gives them.
        -1 is skipped. Of several that are equal, the last in row-major order wins.
    output_size: the result's size along each pooled axis. With `axes`, its whole shape will do.
    axes: the pooled axes; by default the last `len(output_size)`.
    check_indices: whether an index out of range is an error or is skipped. By default it is an
        error on a CPU only, since on a GPU the check waits for the device.

    >>> import numpy, poolkit
    >>> y, indices = poolkit.max_pool(numpy.array([1, 5, 4, 2]), 2, return_indices=True)
    >>> poolkit.max_unpool(y, indices, 4)
    array([0, 5, 4, 0])
    """
    adapter = adapter_for(y)
    _engine.check_kind(adapter, indices, "indices", "y")
    if check_indices is not None:
        check_indices = arguments.flag(check_indices, "check_indices")
    if (x := adapter.unpool_shortcut(y, indices, output_size, axes, check_indices)) is not None:
        return x
    if adapter.takes_over(y) or adapter.takes_over(indices):
        return adapter.unpool(job_for(y, indices, output_size, axes), y, indices, check_indices)
    y, indices = adapter.adopt(y, "y"), adapter.adopt(indices, "indices")
    options = _checked_options(output_size, axes)
    key = adapter, adapter.signature(y), adapter.signature(indices), options
    if (bound := _bound.get(key)) is None:
        job = job_for(y, indices, *options)
        bound = _bound.keep(key, (job, _engine.Call(job, [y, indices])))
    job, call = bound
    if (call.gpu is None if check_indices is None else check_indices) and 0 not in job.shape:
        job.check_indices(adapter.extremes(indices))
    return call((y, indices))[0]


def max_unpool_vjp(
    y: Array,
    indices: Array,
    output_size: Ints,
    *,
    axes: Ints | None = None,
    check_indices: bool | None = None,
) -> tuple[Array, Callable[[Array], Array]]:
    """What `max_unpool` gives, and `backward(dx)`, which reads `indices` again and gives dy.

    An element that was skipped, or that lost its place to a later one, has a gradient of 0.

    >>> import numpy, poolkit
    >>> x, backward = poolkit.max_unpool_vjp(numpy.array([7.0, 8.0, 9.0]), [0, 2, 2], 3)
    >>> x, backward(numpy.array([1.0, 2.0, 3.0]))
    (array([7., 0., 9.]), array([1., 0., 3.]))
    """
    adapter = adapter_for(y)
    if adapter.takes_over(y):
        raise TypeError(
            f"y is a {adapter.kind} that its framework traces, defers or differentiates, "
            "but max_unpool_vjp takes plain arrays only: use max_unpool"
        )
    _engine.check_kind(adapter, indices, "indices", "y")
    y, indices = adapter.adopt(y, "y"), adapter.adopt(indices, "indices")
    job, order = job_for(y, indices, output_size, axes), adapter.layout(y, "y").order
    if not job.dtype.is_float:
        raise TypeError(f"y has dtype {job.dtype}, but only floats have gradients")

    def backward(dx: Array) -> Array:
        _engine.check_kind(adapter, dx, "dx", "y")
        return _engine.run(UnpoolBackward(job), dx, indices, order=order)[0]

    return max_unpool(y, indices, output_size, axes=axes, check_indices=check_indices), backward


def job_for(y: Array, indices: Array, output_size: Any, axes: Any) -> Unpool:
    shape = tuple(y.shape)
    if tuple(indices.shape) != shape:
        raise ValueError(f"indices has shape {tuple(indices.shape)}, but must have y's, {shape}")
    job = Unpool.of(y, indices, _sizes_by_dim(shape, output_size, axes))
    job.check()
    return job


def _checked_options(output_size: Any, axes: Any) -> tuple[Any, Any]:
    # A whole shape may have an empty batch.
    sizes = _options.sizes(output_size, "output_size", least=0)
    return sizes, None if axes is None else _options.axes(axes, "axes")


def _sizes_by_dim(shape: tuple[int, ...], output_size: Any, axes: Any) -> dict[int, int]:
    sizes, axes = _checked_options(output_size, axes)
    dims = arguments.pooled_dims(axes, sizes, "output_size", shape)
    if not isinstance(sizes, tuple) or len(sizes) != len(shape):
        return dict(zip(dims, arguments.per_axis(sizes, len(dims), "output_size"), strict=True))
    if axes is None and len(shape) > 2 and sizes[0] == shape[0]:
        raise ValueError(
            f"output_size is {sizes}, which looks like a whole shape and does not say which axes "
            f"of {shape} the indices run over: give the pooled sizes only, or name the axes"
        )
    if len(dims) == len(shape):
        return dict(zip(dims, sizes, strict=True))
    if any(sizes[dim] != size for dim, size in enumerate(shape) if dim not in dims):
        raise ValueError(
            f"output_size is {sizes}, but must agree with y's shape {shape} outside axes {axes}"
        )
    return {dim: sizes[dim] for dim in dims}
