"""Record the real Chainer's answers, forward and backward, for the tests. With Python 3.11:

pip install 'numpy<1.24' 'setuptools<70' wheel
pip install --no-build-isolation chainer==7.8.1
python tools/record_chainer.py
"""

import math
import random

import chainer
import chainer.functions as F
import numpy
from chainer.utils import conv
from recordings import save, values

SUFFIXES = ["1d", "2d", "3d", "nd"]


def draw(rng, suffix):
    """An input's shape and dtype, and windows that fit it."""
    rank = rng.randint(1, 4) if suffix == "nd" else int(suffix[0])

    def each(low, high):
        if rng.random() < 0.3:
            return rng.randint(low, high)
        return [rng.randint(low, high) for _ in range(rank)]

    while True:
        sizes = [rng.randint(1, [11, 7, 5, 3][rank - 1]) for _ in range(rank)]
        kwargs = {"ksize": each(1, 4 if rank < 3 else 3)}
        if rng.random() < 0.8:
            kwargs["stride"] = each(1, 3)
        if rng.random() < 0.6:
            kwargs["pad"] = each(0, 2 if rank < 3 else 1)
        if all(numpy.add(sizes, 2 * numpy.array(kwargs.get("pad", 0))) >= kwargs["ksize"]):
            dtype = rng.choice(["float16", "float32", "float32", "float64"])
            return [rng.randint(1, 2), rng.randint(1, 2), *sizes], dtype, kwargs


def answer(rng, name, x, kwargs, runs=None):
    variable = chainer.Variable(x)
    y = getattr(F, runs or name)(variable, **kwargs)
    dy = values(rng, y.shape, x.dtype)
    y.grad = dy.copy()  # the backward pass may change it
    y.backward()
    return {"function": name, "kwargs": kwargs, "x": x, "y": y.array, "dy": dy, "dx": variable.grad}


def empty_windows(shape, kwargs, cover_all):
    windows = {name: kwargs[name] for name in ("ksize", "stride", "pad") if name in kwargs}
    return F.max_pooling_nd(numpy.zeros(shape), cover_all=cover_all, **windows).array < 0


def max_pooling(rng, suffix):
    shape, dtype, kwargs = draw(rng, suffix)
    if rng.random() < 0.6:
        kwargs["cover_all"] = rng.random() < 0.4
    # A window of nothing but -inf and padding points at the padding.
    special = [math.nan, math.inf] + [-math.inf] * ("pad" not in kwargs)
    x = values(rng, shape, dtype, special if rng.random() < 0.4 else ())
    case = answer(rng, "max_pooling_" + suffix, x, kwargs)
    case["indexes"] = getattr(F, case["function"])(x, return_indices=True, **kwargs)[1]
    case["empty"] = empty_windows(shape, kwargs, kwargs.get("cover_all", True))
    return case


def average_pooling(rng, suffix):
    shape, dtype, kwargs = draw(rng, suffix)
    if suffix != "2d" and rng.random() < 0.7:
        kwargs["pad_value"] = rng.choice([0, None, None])
    case = answer(rng, "average_pooling_" + suffix, values(rng, shape, dtype), kwargs)
    if kwargs.get("pad_value", 0) is None:
        case["empty"] = empty_windows(shape, kwargs, cover_all=False)
    return case


def pooled(rng, suffix):
    """A max pooling's result and indexes, and arguments that take them back."""
    shape, dtype, kwargs = draw(rng, suffix)
    if rng.random() < 0.6:
        kwargs["cover_all"] = rng.random() < 0.4
    y, indexes = F.max_pooling_nd(values(rng, shape, dtype), return_indices=True, **kwargs)
    ksize = kwargs["ksize"]
    steps = [numpy.array(n) for n in (ksize, kwargs.get("stride", ksize), kwargs.get("pad", 0))]
    default = conv.get_deconv_outsize(
        numpy.array(y.shape[2:]), *steps, cover_all=kwargs.get("cover_all", True)
    )
    if default.min() < 1 or rng.random() < 0.5:
        kwargs["outsize"] = shape[2:]
    return values(rng, y.shape, dtype), indexes, kwargs


def unpooling(rng, suffix):
    x, _, kwargs = pooled(rng, suffix)
    if "outsize" in kwargs:
        kwargs["outsize"] = tuple(kwargs["outsize"])
    # unpooling_2d fails, or has a wrong gradient, on some pads and sizes.
    runs = "unpooling_nd" if suffix == "2d" else None
    return answer(rng, "unpooling_" + suffix, x, kwargs, runs)


def upsampling(rng):
    x, indexes, kwargs = pooled(rng, "2d")
    return answer(rng, "upsampling_2d", x, dict(kwargs, indexes=indexes))


def outsize(rng, name):
    args = [rng.randint(*limits) for limits in [(1, 30), (1, 5), (1, 4), (0, 3)]]
    args += [rng.random() < 0.5, rng.randint(1, 3)]
    return {"function": name, "args": args, "size": getattr(conv, name)(*args)}


def main():
    rng = random.Random(7)
    cases = [max_pooling(rng, suffix) for suffix in SUFFIXES * 12]
    cases += [average_pooling(rng, suffix) for suffix in SUFFIXES * 8]
    cases += [unpooling(rng, suffix) for suffix in SUFFIXES * 6]
    cases += [upsampling(rng) for _ in range(16)]
    cases += [outsize(rng, name) for name in ["get_conv_outsize", "get_deconv_outsize"] * 50]
    save("chainer", chainer.__version__, cases)


if __name__ == "__main__":
    main()
