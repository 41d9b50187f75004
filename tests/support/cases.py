"""Seeded random problems and data. A seed says everything about its case."""

import itertools
import math
import random
from dataclasses import dataclass, replace

import numpy

from poolkit._problem import dtypes
from poolkit._problem.axis import Bins, padded_windows
from poolkit._problem.problem import Problem, Reduction

FLOATS = [dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16, dtypes.BFLOAT16]
INTEGERS = [dtype for dtype in dtypes.DTYPES.values() if not dtype.is_float]
KINDS = ["max", "min", "avg", "sum", "lp"]


@dataclass(frozen=True)
class Case:
    seed: int
    problem: Problem
    order: tuple
    style: str


def _small(rng, size):
    window = rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 7])
    stride, dilation = rng.choice([1, 1, 2, 2, 3, window]), rng.choice([1, 1, 1, 1, 2, 3])
    pads = [0, window // 2, window // 2, rng.randrange(window + 2)]
    return _windows(rng, size, window, stride, dilation, pads)


def _long(rng, size, windows=(9, 13, 17, 24, 31, 40, 67, 300)):
    window = rng.choice(windows)
    stride, dilation = rng.choice([1, 1, 1, 1, 2, 3]), rng.choice([1, 1, 1, 1, 2])
    return _windows(
        rng, size, window, stride, dilation, [0, window // 2, rng.randrange(window + 3)]
    )


def _huge(rng, size):
    return _long(rng, size, (270, 300, 530))


def _crowded(rng, size):
    return _long(rng, size, (7, 9, 9, 13, 17, 33))


def _blocks(rng, size):
    if rng.random() < 0.7:
        return Bins(size, rng.choice([1, 1, 1, 2, 3, 7, size + 2]))
    window = rng.randrange(4, 40)
    return _windows(rng, size, window, max(window + rng.choice([0, 0, -3, 2]), 1), 1, [0, 0, 2])


def _windows(rng, size, window, stride, dilation, pads):
    before = rng.choice(pads)
    after = rng.choice([before, before, rng.choice(pads)])
    rounding = rng.choice(["floor", "floor", "ceil", "ceil_drop"])
    axis = padded_windows(size, window, stride, dilation, before, after, rounding)
    if axis.out < 1:
        return padded_windows(size, window, stride, dilation, axis.span // 2, axis.span // 2)
    return axis


def _reduction(rng, kind, dtype):
    reduction = Reduction(kind, skip_nan=rng.random() < 0.25)
    if kind == "avg":
        divisor = rng.choice(["real", "real", "padded", "window", 3.0, -2.0])
        return replace(reduction, divisor=divisor, truncate=rng.random() < 0.3)
    if kind == "lp":
        return replace(reduction, p=rng.choice([1.0, 2.0, 2.0, 3.0, 0.5, 2.5, 20.0, math.inf]))
    if kind == "max" and dtype.is_float:
        return replace(reduction, finite=rng.random() < 0.15, all_ties=rng.random() < 0.1)
    return reduction


def _result(rng, kind, dtype):
    if kind in ("max", "min"):
        return dtype
    if kind != "lp" and rng.random() < 0.3:
        return rng.choice([*FLOATS, dtype if dtype is not dtypes.BOOL else dtypes.INT32])
    return dtypes.sum_dtype(dtype) if kind == "sum" else dtypes.mean_dtype(dtype)


def draw(seed, kind=None, dtype=None, family=None):
    """`family` is "long" or "huge" for overlapping windows, or "blocks" for ones that barely do.

    "crowded" is for two axes of windows that overlap much.
    """
    rng = random.Random(seed)
    kind = kind or rng.choice([*KINDS, "max", "max", "avg"])
    dtype = dtype or rng.choice([*FLOATS * 3, *[dtypes.FLOAT32] * 6, dtypes.UINT8, *INTEGERS])
    rank = rng.choice([1, 1, 2] if family else [1, 1, 2, 2, 2, 2, 3, 4])
    rank = 2 if family == "crowded" else rank
    usual = rng.choice([_small, _small, _small, _long, _blocks]) if rank < 3 else _small
    families = {"long": _long, "huge": _huge, "blocks": _blocks, "crowded": _crowded}
    family = families.get(family, usual)
    limit = {1: 400, 2: 44, 3: 11, 4: 5}[rank]
    sizes = [
        rng.choice([rng.randint(1, limit), min(rng.choice([8, 16, 32]), limit)])
        for _ in range(rank)
    ]
    axes = [
        (family if rng.random() < 0.85 else _small if rank < 3 else _blocks)(rng, n) for n in sizes
    ]
    if family is _blocks and rng.random() < 0.3:
        axes = [Bins(size, 1) for size in sizes]
    batch = rng.choice([1, 2, 2, 3, 5] * 6 + [0])
    shape = (batch, rng.choice([1, 2, 3, 4, 5, 8, 16, 19, 40]), *sizes)
    dims, order = tuple(range(2, 2 + rank)), list(range(2 + rank))
    layout = rng.choice(["first"] * 5 + ["last"] * 4 + ["any"])
    if layout == "last":
        order.append(order.pop(1))
    elif layout == "any":
        rng.shuffle(order)
    reduction = _reduction(rng, kind, dtype)
    problem = Problem(shape, dims, tuple(axes), reduction, dtype, _result(rng, kind, dtype))
    return Case(seed, problem, tuple(order), rng.choice(["dense"] * 7 + ["gapped"] * 2 + ["wild"]))


def values(seed, shape, dtype, special=False):
    """Few distinct small numbers, so that ties abound and sums are exact."""
    rng = numpy.random.default_rng(seed)
    if not dtype.is_float:
        low, high = (dtype.lowest, dtype.largest) if special else (max(dtype.lowest, -4), 4)
        return rng.integers(low, min(high, dtype.largest), shape, dtype.numpy, endpoint=True)
    x = rng.integers(-4, 5, shape) * rng.choice([0.5, -0.5], shape)
    if special:
        rate = rng.choice([0.002, 0.05, 0.6, 0.97])
        pool = [[math.nan, -math.nan], [-math.inf], [math.inf], [math.nan, math.inf, -math.inf]]
        x = numpy.where(rng.random(shape) < rate, rng.choice(pool[seed % 4], shape), x)
    return x.astype(dtype.numpy)


def large_planes():
    """Too few outputs to occupy a device."""
    shapes = [
        ((1, 1, 70001), 1),
        ((1, 2, 300, 301), 1),
        ((1, 1, 401, 400), 2),
        ((1, 8, 3, 9000), 1),
    ]
    reductions = [Reduction("max"), Reduction("avg", skip_nan=True), Reduction("lp")]
    for seed, ((shape, out), reduction) in enumerate(itertools.product(shapes, reductions)):
        dims, dtype = tuple(range(2, len(shape))), FLOATS[seed % 2 * 2]
        axes = tuple(Bins(size, out) for size in shape[2:])
        order = (0, *dims, 1) if shape[1] == 8 else (0, 1, *dims)
        yield Case(seed, Problem(shape, dims, axes, reduction, dtype, dtype), order, "dense")
