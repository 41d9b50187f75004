"""What is timed: a layer on an input of one shape, memory layout and dtype."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy

from poolkit._arrays.base import Array
from poolkit._pool import Pool
from poolkit._problem import arguments
from poolkit._problem.dtypes import DTYPES
from poolkit._problem.kinds import KINDS
from poolkit._problem.memo import cached_property
from poolkit._problem.problem import Problem

from .views import View

LAYOUTS = ("first", "last")

Layer = dict[str, Any]
"""An entry of `workloads.json`, with one number for its batch."""

_OPS = (*KINDS, *(f"adaptive_{kind}" for kind in KINDS))
_NUMBERS = ("batch", "channels", "size", "window", "stride", "padding", "dilation", "output_size")
_FLAGS = ("ceil_mode", "count_include_pad")


@dataclass(frozen=True)
class Row:
    """layout: where the channels of an (N, C, ...) shape lie, or "image" for a plain array.

    content: "noise", "photograph", "labels" from 0 to 7, or "gaps": a twentieth is NaN.
    enabled: poolkit runs under PyTorch's own operators, whose max also gives int64 indices.
    mask: the shape of `where`, if there is one.
    view: how x is cut from a larger array, if it is.
    unpools: what is timed is `max_unpool` with the pool's indices.
    only: the one pass that an everyday row has.
    """

    name: str
    pool: Pool
    shape: tuple[int, ...]
    dtype: str
    layout: str = "image"
    content: str = "noise"
    enabled: bool = False
    mask: tuple[int, ...] | None = None
    view: View | None = None
    unpools: bool = False
    only: str | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.layout} {self.dtype}"

    @cached_property
    def problem(self) -> Problem:
        problem = self.pool._problem(self.shape, DTYPES[self.dtype])
        return replace(problem, reduction=replace(problem.reduction, masked=bool(self.mask)))

    @property
    def base(self) -> "Row":
        """The row whose input this one's is a view of. Only its array has a meaning."""
        if not self.view:
            return self
        return replace(self, shape=self.view.base_shape(self.shape), view=None)

    def where(self, x: Array) -> Array | None:
        """The mask, as an array of x's kind. It keeps three elements in four, and the first."""
        if not self.mask:
            return None
        kept = numpy.random.default_rng(0).random(self.mask) < 0.75
        kept[:, 0] = True
        return kept if isinstance(x, numpy.ndarray) else x.new_tensor(kept).bool()

    @property
    def order(self) -> tuple[int, ...]:
        """The axes, from the outermost in memory."""
        axes = range(len(self.shape))
        return (0, *axes[2:], 1) if self.layout == "last" else tuple(axes)

    @property
    def inverse_order(self) -> tuple[int, ...]:
        return tuple(map(self.order.index, range(len(self.shape))))

    @property
    def bytes(self) -> int:
        """The bytes of the input and the outputs."""
        problem = self.problem
        x, y = math.prod(self.shape), math.prod(problem.out_shape)
        index = 8 * (self.pool.return_indices or (self.enabled and self.pool.kind == "max"))
        return x * problem.dtype.size + y * (problem.result.size + index)


def layer_rows(
    layers: Iterable[Layer], layouts: Sequence[str], dtypes: Sequence[str]
) -> Iterator[Row]:
    """Each layer in each layout and dtype. A single channel has only one layout."""
    for layer in layers:
        options = dict(layer)
        name, op, batch, channels, size = map(
            options.pop, ("name", "op", "batch", "channels", "size")
        )
        pool = Pool(op.removeprefix("adaptive_"), axes=range(2, 2 + len(size)), **options)
        for layout in layouts if channels > 1 else ["first"]:
            for dtype in dtypes:
                yield Row(name, pool, (batch, channels, *size), dtype, layout)


def parse_layer(text: str) -> Layer:
    """A user's own layer.

    >>> parse_layer("op=avg size=9x9 window=3")
    {'name': 'layer', 'op': 'avg', 'batch': 1, 'channels': 1, 'size': [9, 9], 'window': 3}
    """
    layer: Layer = {"name": "layer", "op": "max", "batch": 1, "channels": 1}
    for word in text.split():
        key, _, value = word.partition("=")
        key = arguments.choice(key, "a layer's key", ("name", "op", *_NUMBERS, *_FLAGS))
        if key in _NUMBERS:
            layer[key] = _numbers(key, value)
        elif key in _FLAGS:
            layer[key] = arguments.choice(value, key, ("true", "false")) == "true"
        else:
            layer[key] = arguments.choice(value, key, _OPS) if key == "op" else value
    if "size" not in layer:
        raise ValueError(f"the layer {text!r} has no size, such as size=56x56")
    if layer["op"].startswith("adaptive") and "output_size" not in layer:
        raise ValueError(f"the layer {text!r} is adaptive, but has no output_size")
    return layer


def _numbers(key: str, text: str) -> int | list[int]:
    parts = text.lower().replace(",", "x").split("x")
    if not all(map(str.isdecimal, parts)):
        raise ValueError(f"{key} is {text!r}, but must be whole numbers, such as 3 or 3x5")
    numbers = [int(part) for part in parts]
    value = numbers if key == "size" or len(numbers) > 1 else numbers[0]
    return arguments.integer(value, key, 1) if key in ("batch", "channels") else value
