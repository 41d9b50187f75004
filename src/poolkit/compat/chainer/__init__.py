"""Chainer's pooling functions, on NumPy, CuPy and PyTorch arrays of floats.

`x` is (batch, channels, *spatial). An integer applies to every spatial axis, `stride` defaults to
`ksize`, and `pad` goes on both sides. `vjp` gives any function's gradient.
"""

from collections.abc import Callable
from typing import Any

from poolkit._arrays.base import Array
from poolkit._options import Ints
from poolkit._problem import arguments

from ._operations import Operation, Tracked, pooled_axis, unpooled_size

__all__ = [
    "average_pooling_1d",
    "average_pooling_2d",
    "average_pooling_3d",
    "average_pooling_nd",
    "get_conv_outsize",
    "get_deconv_outsize",
    "max_pooling_1d",
    "max_pooling_2d",
    "max_pooling_3d",
    "max_pooling_nd",
    "unpooling_1d",
    "unpooling_2d",
    "unpooling_3d",
    "unpooling_nd",
    "upsampling_2d",
    "vjp",
]


def max_pooling_nd(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window; `cover_all` lets a last window overhang.

    With `return_indices`, also each winner's row-major position inside its window.

    >>> import numpy
    >>> max_pooling_nd(numpy.array([[[1.0, 4.0, 3.0]]]), 2, return_indices=True)
    (array([[[4., 3.]]]), array([[[1, 0]]]))
    """
    return Operation(x, None, ksize, stride, pad, cover_all).max_pooling(return_indices)


def max_pooling_1d(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """`max_pooling_nd` over one spatial axis.

    >>> import numpy
    >>> max_pooling_1d(numpy.ones((1, 1, 5)), 2).shape
    (1, 1, 3)
    """
    return Operation(x, 1, ksize, stride, pad, cover_all).max_pooling(return_indices)


def max_pooling_2d(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """`max_pooling_nd` over two spatial axes.

    >>> import numpy
    >>> max_pooling_2d(numpy.ones((1, 1, 5, 5)), 2).shape
    (1, 1, 3, 3)
    """
    return Operation(x, 2, ksize, stride, pad, cover_all).max_pooling(return_indices)


def max_pooling_3d(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    cover_all: bool = True,
    return_indices: bool = False,
) -> Any:
    """`max_pooling_nd` over three spatial axes.

    >>> import numpy
    >>> max_pooling_3d(numpy.ones((1, 1, 5, 5, 5)), 2).shape
    (1, 1, 3, 3, 3)
    """
    return Operation(x, 3, ksize, stride, pad, cover_all).max_pooling(return_indices)


def average_pooling_nd(
    x: Array, ksize: Ints, stride: Ints | None = None, pad: Ints = 0, pad_value: int | None = 0
) -> Any:
    """The mean of each window. Padding counts as `pad_value` 0, or for None is left out.

    >>> import numpy
    >>> average_pooling_nd(numpy.array([[[2.0, 4.0]]]), 2, pad=1)
    array([[[1., 2.]]])
    """
    return Operation(x, None, ksize, stride, pad).average_pooling(pad_value)


def average_pooling_1d(
    x: Array, ksize: Ints, stride: Ints | None = None, pad: Ints = 0, pad_value: int | None = 0
) -> Any:
    """`average_pooling_nd` over one spatial axis.

    >>> import numpy
    >>> average_pooling_1d(numpy.ones((1, 1, 5)), 2).shape
    (1, 1, 2)
    """
    return Operation(x, 1, ksize, stride, pad).average_pooling(pad_value)


def average_pooling_2d(x: Array, ksize: Ints, stride: Ints | None = None, pad: Ints = 0) -> Any:
    """`average_pooling_nd` over two spatial axes, where padding always counts.

    >>> import numpy
    >>> average_pooling_2d(numpy.ones((1, 1, 5, 5)), 2).shape
    (1, 1, 2, 2)
    """
    return Operation(x, 2, ksize, stride, pad).average_pooling(pad_value=0)


def average_pooling_3d(
    x: Array, ksize: Ints, stride: Ints | None = None, pad: Ints = 0, pad_value: int | None = 0
) -> Any:
    """`average_pooling_nd` over three spatial axes.

    >>> import numpy
    >>> average_pooling_3d(numpy.ones((1, 1, 5, 5, 5)), 2).shape
    (1, 1, 2, 2, 2)
    """
    return Operation(x, 3, ksize, stride, pad).average_pooling(pad_value)


def unpooling_nd(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    outsize: Ints | None = None,
    cover_all: bool = True,
) -> Any:
    """Each element added to its whole window.

    `outsize` must pool back to x's size, and defaults to the smallest that does.

    >>> import numpy
    >>> unpooling_nd(numpy.array([[[1.0, 2.0]]]), 2, cover_all=False)
    array([[[1., 1., 2., 2.]]])
    """
    return Operation(x, None, ksize, stride, pad, cover_all).unpooling(outsize)


def unpooling_1d(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    outsize: Ints | None = None,
    cover_all: bool = True,
) -> Any:
    """`unpooling_nd` over one spatial axis.

    >>> import numpy
    >>> unpooling_1d(numpy.ones((1, 1, 3)), 2).shape
    (1, 1, 5)
    """
    return Operation(x, 1, ksize, stride, pad, cover_all).unpooling(outsize)


def unpooling_2d(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    outsize: Ints | None = None,
    cover_all: bool = True,
) -> Any:
    """`unpooling_nd` over two spatial axes.

    >>> import numpy
    >>> unpooling_2d(numpy.ones((1, 1, 3, 3)), 2).shape
    (1, 1, 5, 5)
    """
    return Operation(x, 2, ksize, stride, pad, cover_all).unpooling(outsize)


def unpooling_3d(
    x: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    outsize: Ints | None = None,
    cover_all: bool = True,
) -> Any:
    """`unpooling_nd` over three spatial axes.

    >>> import numpy
    >>> unpooling_3d(numpy.ones((1, 1, 3, 3, 3)), 2).shape
    (1, 1, 5, 5, 5)
    """
    return Operation(x, 3, ksize, stride, pad, cover_all).unpooling(outsize)


def upsampling_2d(
    x: Array,
    indexes: Array,
    ksize: Ints,
    stride: Ints | None = None,
    pad: Ints = 0,
    outsize: Ints | None = None,
    cover_all: bool = True,
) -> Any:
    """Each element added to the place in its window that `max_pooling_2d`'s `indexes` name.

    Sizes are those of `unpooling_nd`. An index that names no element of the output is skipped.

    >>> import numpy
    >>> upsampling_2d(numpy.array([[[[5.0]]]]), numpy.array([[[[1]]]]), 2, outsize=(2, 2))[0, 0]
    array([[0., 5.],
           [0., 0.]])
    """
    return Operation(x, 2, ksize, stride, pad, cover_all).upsampling(indexes, outsize)


def vjp(
    function: Callable[..., Any], x: Array, /, *args: Any, **kwargs: Any
) -> tuple[Any, Callable[[Array], Array]]:
    """`function(x, *args, **kwargs)`, and `backward(dy)`, which gives dx any number of times.

    `function` is one of this module's pooling, unpooling or upsampling functions.

    >>> import numpy
    >>> y, backward = vjp(max_pooling_1d, numpy.array([[[1.0, 4.0, 3.0]]]), 2)
    >>> backward(numpy.ones_like(y))
    array([[[0., 1., 1.]]])
    """
    is_ours = getattr(function, "__module__", None) == __name__
    if not is_ours or function in (vjp, get_conv_outsize, get_deconv_outsize):
        raise TypeError(f"function is {function!r}, but must be a pooling function of {__name__}")
    result, backward = function(Tracked(x), *args, **kwargs)
    return result, backward


def get_conv_outsize(size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1) -> int:
    """How many windows of `k` taps `d` apart fit, at stride `s`, in `size` padded by `p`.

    >>> get_conv_outsize(5, 2, 2, 0), get_conv_outsize(5, 2, 2, 0, cover_all=True)
    (2, 3)
    """
    return int(pooled_axis(*_clean(size, k, s, p, cover_all, d)).out)


def get_deconv_outsize(
    size: int, k: int, s: int, p: int, cover_all: bool = False, d: int = 1
) -> int:
    """The smallest size for which `get_conv_outsize` gives `size`.

    >>> get_deconv_outsize(3, 2, 2, 0), get_deconv_outsize(3, 2, 2, 0, cover_all=True)
    (6, 5)
    """
    return unpooled_size(*_clean(size, k, s, p, cover_all, d))


def _clean(
    size: Any, k: Any, s: Any, p: Any, cover_all: Any, d: Any
) -> tuple[int, int, int, int, bool, int]:
    return (
        arguments.integer(size, "size", 0),
        arguments.integer(k, "k"),
        arguments.integer(s, "s"),
        arguments.integer(p, "p", 0),
        arguments.flag(cover_all, "cover_all"),
        arguments.integer(d, "d"),
    )
