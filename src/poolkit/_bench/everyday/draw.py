"""What people pool, and how often. A seed gives the same rows on every Python.

The weights are a judgement of common use. They take no account of what poolkit does well.
"""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from poolkit._pool import Pool
from poolkit._problem.dtypes import DTYPES

from ..rows import Row
from ..views import View
from .geometry import MOST_TAPS, taps

T = TypeVar("T")
Options = dict[str, Any]

_KINDS = {
    **{"max": 26, "avg": 26, "min": 8, "sum": 8, "median": 9},
    **{"std": 6, "var": 4, "lp": 5, "quantile": 5, "mode": 3},
}
_NETWORK_KINDS = {**_KINDS, "max": 80, "avg": 70}
_LABEL_DTYPES = {"uint8": 4, "uint16": 1, "int32": 2, "uint32": 1, "int64": 2}
_PICTURES = (64, 64), (256, 256), (480, 640), (512, 512), (720, 1280), (1024, 1024), (1080, 1920)
_FEATURE_MAPS = (32, 112), (64, 56), (96, 55), (128, 28), (256, 14), (512, 14), (2048, 7), (3, 224)
_MOST_ELEMENTS = {"cpu": 7 << 20, "cuda": 64 << 20}
_MOST_SORTED = 1 << 20  # by the reference, which checks the result


class _Dice:
    """Built on `random()` alone, the one method whose sequence Python promises to keep."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed).random

    def chance(self, share: float) -> bool:
        return self._random() < share

    def among(self, *values: T) -> T:
        return values[int(self._random() * len(values))]

    def weighted(self, weights: Mapping[T, int]) -> T:
        return self.among(*[value for value, weight in weights.items() for _ in range(weight)])

    def size(self, least: int, most: int) -> int:
        """Each doubling is as likely as the next."""
        return int(least * ((most + 1) / least) ** self._random())


@dataclass(frozen=True)
class _Data:
    """An array, its pooled axes, and the weights of what is done to such arrays."""

    name: str
    shape: tuple[int, ...]
    dims: tuple[int, ...]
    dtypes: Mapping[str, int]
    uses: Mapping[str, int]
    layout: str = "image"


def _image(dice: _Dice, scale: int) -> _Data:
    sides = dice.among(*_PICTURES, *[(dice.size(100, 1200), dice.size(100, 1600))] * 3)
    name = dice.weighted({"grey": 10, "rgb": 9, "rgba": 1})
    shape = *[side * scale for side in sides], *{"grey": (), "rgb": (3,), "rgba": (4,)}[name]
    dtypes = {"uint8": 22, "float32": 9, "float64": 4, "uint16": 3, "int16": 1, "bool": 1}
    return _Data(name, shape, (0, 1), dtypes, {"filter": 10, "blocks": 6, "strided": 1, "bins": 3})


def _signal(dice: _Dice, scale: int) -> _Data:
    samples, lines = dice.size(5_000, 2_000_000) * scale**3, dice.size(2, 64)
    length = max(samples // lines, 1000)
    name, shape, dim = dice.among(
        *[("signal", (samples,), 0)] * 2,
        ("signals", (lines, length), 1),
        ("table", (length, lines), 0),
    )
    dtypes = {"float64": 9, "float32": 8, "int16": 2, "int32": 1, "int64": 1}
    uses = {"moving": 7, "filter": 3, "blocks": 4, "frames": 4, "bins": 2}
    return _Data(name, shape, (dim,), dtypes, uses)


def _volume(dice: _Dice, scale: int) -> _Data:
    side = dice.among(64, 128, dice.size(40, 200))
    shape = dice.size(16, 100) * scale, side * scale, side * scale
    dims = dice.among(*[(0, 1, 2)] * 4, (1, 2), (0,))
    dtypes = {"float32": 8, "uint16": 4, "uint8": 4, "int16": 2, "float64": 2, "bool": 1}
    return _Data("volume", shape, dims, dtypes, {"filter": 4, "blocks": 5, "strided": 1, "bins": 1})


def _batch(dice: _Dice, scale: int) -> _Data:
    channels, side = dice.among(*_FEATURE_MAPS, *[(dice.size(8, 400), dice.size(7, 80))] * 3)
    size = dice.among(*[(side, side)] * 6, (side * side,), (dice.among(4, 8, 16), side, side))
    shape = dice.among(1, 2, 4, 8, 16) * scale**3, channels, *size
    dtypes = {"float32": 13, "bfloat16": 3, "float16": 3, "float64": 1}
    uses = {"blocks": 7, "strided": 6, "filter": 3, "bins": 5}
    dims = tuple(range(2, len(shape)))
    return _Data("batch", shape, dims, dtypes, uses, dice.among("first", "last"))


def _array(dice: _Dice, scale: int) -> _Data:
    rank = dice.among(2, 3, 3, 4, 5)
    side = (dice.size(20_000, 3_000_000) * scale**3) ** (1 / rank)
    shape = tuple(dice.size(max(int(side / 3), 3), int(side * 3)) for _ in range(rank))
    dims = tuple(sorted({dice.among(*range(rank)) for _ in range(dice.among(1, 2, 3))}))
    dtypes = dict.fromkeys(sorted(DTYPES), 1) | {"float32": 5, "float64": 5}
    return _Data("array", shape, dims, dtypes, {"blocks": 4, "filter": 2, "strided": 1, "bins": 3})


def _filter(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    """A centred window at every position."""
    windows = {1: (3, 5, 11, 21, 51, 101), 2: (3, 3, 3, 5, 5, 7, 9, 11, 15, 31), 3: (3, 3, 5, 7)}
    window = dice.among(*windows[len(data.dims)])
    options: Options = {"window": window, "stride": 1, "padding": window // 2}
    if data.layout != "image" and kind in ("max", "min", "avg", "sum"):
        return options | {"count_include_pad": True} if kind == "avg" else options
    borders = {"mirror": 3, "nearest": 3, "constant": 1, "valid": 2}
    borders |= {"reflect": 4} if data.layout == "image" else {}
    borders |= {"nearest": 12} if kind == "median" else {}  # OpenCV's has no other
    border = dice.weighted(borders)
    return options | ({"padding": 0} if border == "valid" else {"border": border})


def _moving(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    """A window that ends at each sample, as in pandas."""
    window = dice.among(5, 7, 10, 20, 30, 50, 100, 200, 365, 1000, dice.size(3, 2000))
    if not DTYPES[dtype].is_float or kind == "lp" or dice.chance(0.4):
        return {"window": window, "stride": 1}
    least = dice.among(window, 1)
    return {"window": window, "stride": 1, "padding": "causal", "nan": "skip", "min_count": least}


def _frames(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    window = dice.among(64, 256, 400, 512, 1024, 2048, 4096)
    return {"window": window, "stride": window // dice.among(2, 4)}


def _blocks(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    windows = {1: (2, 3, 4, 10, 24, 60, 100, 1000), 2: (2, 2, 2, 2, 3, 4, 4, 5, 8, 10, 16, 32)}
    window = dice.among(*windows.get(len(data.dims), (2, 2, 2, 3, 4)))
    return {"window": dice.among(2, 2, 2, 3, 4) if data.name == "batch" else window}


def _strided(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    window, stride = dice.among(*[(3, 2)] * 4, (4, 2), (5, 2), (5, 3), (7, 4))
    options: Options = {"window": window, "stride": stride}
    if kind in ("max", "min", "avg"):
        options |= dice.among({}, {"padding": (window - 1) // 2}, {"ceil_mode": True})
    return options | {"dilation": 2} if kind == "max" and dice.chance(0.1) else options


def _bins(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    """Global pooling, or the adaptive pooling that PyTorch has."""
    adaptive = kind in ("max", "min", "avg") and dice.chance(0.4)
    return {"output_size": dice.among(2, 3, 4, 6, 7, 8, 16) if adaptive else 1}


_DATA = {_image: 30, _signal: 22, _volume: 10, _batch: 26, _array: 12}
_USES = {use.__name__[1:]: use for use in (_filter, _moving, _frames, _blocks, _strided, _bins)}


def _kind_options(dice: _Dice, data: _Data, kind: str, dtype: str) -> Options:
    options: Options = {}
    if kind == "lp":
        options["p"] = dice.among(2, 2, 2, 1, 3, 1.5)
    if kind == "quantile":
        options["q"] = dice.among(0.05, 0.1, 0.25, 0.75, 0.9, 0.99)
        options["method"] = dice.among("linear", "linear", "lower")
    # Those who filter or shrink a picture mostly want a picture again.
    picture = data.name in ("grey", "rgb", "rgba", "volume") and not DTYPES[dtype].is_float
    if picture and kind in ("avg", "median") and dice.chance(0.7):
        options["dtype"] = dtype
    return options


def _view(dice: _Dice, data: _Data) -> View:
    dims, last = data.dims, len(data.shape) - 1
    views = [View("step", dims)]
    if any(dims):  # a crop of the first axis alone is contiguous
        views.append(View("crop", dims))
    if data.name == "batch":
        return dice.among(*views, View("crop", (1,)))
    if last:
        views.append(View("transpose", (0, 1) if len(dims) == 2 else (0, last)))
    if last in dims:
        views.append(View("channel"))
    if data.layout == "image":  # PyTorch has no negative strides
        views.append(View("flip", (dice.among(*dims, last),)))
    return dice.among(*views)


def _row(dice: _Dice, data: _Data, kind: str) -> Row | None:
    """A problem on such data, unless its windows would not fit."""
    dtypes = _LABEL_DTYPES if kind == "mode" else data.dtypes
    dtype = dice.weighted(dtypes)
    if dtype == "bool" and kind not in ("max", "min", "sum"):
        return None
    trains = DTYPES[dtype].is_float and dice.chance(0.45 if data.name == "batch" else 0.12)
    if data.layout == "image" and (trains or dtype == "bfloat16"):
        data = replace(data, layout="first")
    use = dice.weighted(data.uses)
    options = _USES[use](dice, data, kind, dtype)
    extent = options.get("window", 1) * options.get("dilation", 1), options.get("output_size", 1)
    if max(extent) > min(data.shape[dim] for dim in data.dims) or (trains and "nan" in options):
        return None
    options |= _kind_options(dice, data, kind, dtype)
    plain = kind in ("max", "min") and not trains and not {"border", "nan"} & set(options)
    unpools = plain and (data.name, use, kind) == ("batch", "blocks", "max") and dice.chance(0.4)
    if unpools or (plain and dice.chance(0.15)):
        options["return_indices"] = True
    content = "labels" if kind == "mode" else "noise"
    if options.get("min_count") == 1:
        content = "gaps"
    elif data.name in ("grey", "rgb") and (dtype, content) == ("uint8", "noise"):
        content = "photograph"
    view = _view(dice, data) if not unpools and dice.chance(0.2) else None
    pool = Pool(kind, axes=data.dims, **options)
    only = "training" if trains else "forward"
    row = Row(data.name, pool, data.shape, dtype, data.layout, content)
    return replace(row, view=view, unpools=unpools, only=only)


def _is_affordable(row: Row, device: str) -> bool:
    """Whether the arrays are of a modest size, and some peer would soon be done."""
    pool = row.pool
    if math.prod(row.base.shape) > _MOST_ELEMENTS[device] * (2 if row.view else 1):
        return False
    if pool.kind in ("median", "quantile", "mode") and row.problem.volume > _MOST_SORTED:
        return False
    if pool.stride == 1 and row.layout == "image" and not pool.return_indices:
        filters = pool.nan != "skip" and pool.kind in ("max", "min", "avg", "sum", "var", "std")
        moves = len(row.problem.dims) == 1 and not pool.border and row.problem.dtype.size >= 4
        bytes_median = (pool.kind, pool.border, row.content) == ("median", "nearest", "photograph")
        special = bytes_median or (moves and pool.kind not in ("lp", "quantile", "mode"))
        if (filters and row.dtype != "float16") or (special and device == "cpu"):
            return True
    pooled_by_torch = row.layout != "image" and pool.kind in ("max", "min", "avg", "sum")
    return taps(row) <= MOST_TAPS[device] * (2 if pooled_by_torch else 1)


def _name(number: int, row: Row) -> str:
    pool = row.pool
    windows = f"to{pool.output_size}"
    if pool.window:
        windows = f"{pool.window}s{pool.stride or pool.window}"
    shape = "x".join(map(str, row.shape))
    words = [f"{number:03}", row.name, shape, pool.kind, windows, pool.border, row.view]
    words.append("unpool" if row.unpools else "indices" * pool.return_indices)
    return "_".join(str(word) for word in words if word)


def rows(device: str, seed: int, count: int) -> list[Row]:
    """On a GPU the arrays are four to eight times as large."""
    dice, scale = _Dice(seed), 2 if device == "cuda" else 1
    drawn = []
    for number in range(count):
        # A second try keeps the data's kind and the reduction, so that their shares hold.
        source = dice.weighted(_DATA)
        kind = dice.weighted(_NETWORK_KINDS if source is _batch else _KINDS)
        row = None
        while not (row and _is_affordable(row, device)):
            row = _row(dice, source(dice, scale), kind)
        drawn.append(replace(row, name=_name(number, row)))
    return drawn
