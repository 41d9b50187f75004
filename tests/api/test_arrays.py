"""Arrays of every dtype and layout, as inputs and as `out`."""

import array

import numpy
import pytest
from api.common import check_pool, equal, sample
from numpy.lib.stride_tricks import as_strided

from poolkit import Pool, max_pool
from poolkit._problem.dtypes import DTYPES

MAX = Pool("max", (3, 3), 2, 1, return_indices=True)
MEAN = Pool("avg", (3, 2), (2, 1), 1)
SHAPE = 2, 5, 7, 9


def channels_last(x):
    return numpy.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def unaligned(x):
    moved = numpy.zeros(x.nbytes + 1, "uint8")[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def in_records(x):
    records = numpy.zeros(x.shape, [("flag", "uint8"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


WRITEABLE = {
    "channels last": channels_last,
    "fortran": numpy.asfortranarray,
    "every other": lambda x: x.repeat(2, -1)[..., ::2],
    "reversed": lambda x: x[::-1, :, ::-1, ::-1],
    "unaligned": unaligned,
    "a field of records": in_records,
}
LAYOUTS = WRITEABLE | {
    "broadcast batch": lambda x: numpy.broadcast_to(x[:1], x.shape),
    "broadcast rows": lambda x: numpy.broadcast_to(x[..., :1], x.shape),
    "overlapping": lambda x: as_strided(x, strides=(4, 8, 4, 4)),
    "read-only": lambda x: numpy.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_under_every_reduction(dtype):
    x = sample((3, 21), dtype, special=not DTYPES[dtype].is_float)
    for kind in ("max", "min", "avg", "sum", "lp"):
        check_pool(Pool(kind, 3, 2, 1, axes=1, return_indices=kind == "min"), x)


@pytest.mark.parametrize(
    ("dtype", "total", "mean"),
    [
        ("bool", "int64", "float32"),
        ("uint8", "uint64", "float32"),
        ("int16", "int64", "float32"),
        ("int32", "int64", "float64"),
        ("uint64", "uint64", "float64"),
        ("float16", "float16", "float16"),
    ],
)
def test_the_results_dtype(dtype, total, mean):
    x = numpy.ones((0, 2), dtype)
    results = [Pool(kind, (2,))(x).dtype for kind in ("max", "sum", "avg", "lp")]
    assert results == [dtype, total, mean, mean]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_x_and_dy(layout):
    x = LAYOUTS[layout](sample(SHAPE))
    plain = numpy.array(x, "float32", order="C")
    for pool in (MAX, MEAN):
        (y, backward), (expected, plain_backward) = pool.vjp(x), pool.vjp(plain)
        numpy.testing.assert_allclose(y, expected, atol=1e-6)
        dy = LAYOUTS[layout](sample(pool.output_shape(SHAPE), seed=1))
        dx = plain_backward(numpy.array(dy, "float32", order="C"))
        numpy.testing.assert_allclose(backward(dy), dx, atol=1e-6)
    assert (x == plain).all()


@pytest.mark.parametrize("layout", [numpy.ascontiguousarray, channels_last, numpy.asfortranarray])
def test_results_keep_the_memory_order_of_x(layout):
    x = layout(sample(SHAPE))
    check_pool(MAX, x)
    (y, indices), backward = MAX.vjp(x)
    for result in (y, indices, backward(numpy.ones(y.shape, "float32"))):
        assert result.strides == layout(result.copy()).strides


@pytest.mark.parametrize("shape", [(0, 3, 7, 9), (2, 0, 7, 9)])
def test_an_empty_batch(shape):
    (y, indices), backward = MAX.vjp(numpy.zeros(shape, "float32"))
    assert y.shape == indices.shape == (*shape[:2], 4, 5)
    assert backward(y).shape == shape


def test_whatever_numpy_takes_is_taken(tmp_path):
    mapped = numpy.memmap(tmp_path / "row", "float64", "w+", shape=4)
    mapped[:] = values = [1.0, 4.0, 3.0, 2.0]
    for x in (values, tuple(values), array.array("d", values), mapped):
        y = max_pool(x, 2)
        assert type(y) is numpy.ndarray and y.tolist() == [4, 3]


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (numpy.ones(4, complex), TypeError, "x's dtype is complex128"),
        (numpy.ones(4, object), TypeError, "x's dtype is object"),
        (numpy.ones(4, "M8[s]"), TypeError, "x's dtype is datetime64"),
        (numpy.array(["a", "b"]), TypeError, "x's dtype is str"),
        (None, TypeError, "x's dtype is object"),
        (3.0, ValueError, r"an array of shape \(\) has only 0 axes"),
        ([[1, 2], [3]], ValueError, "x is not a rectangular array"),
        (numpy.ones((2, 0)), ValueError, "pooled axis 1 must not be empty"),
        ([numpy.ma.masked_less([1.0, 2.0], 2)], TypeError, "of x is a NumPy masked.*nan='skip'"),
    ],
)
def test_an_unusable_x_is_named(x, error, message):
    with pytest.raises(error, match=message):
        max_pool(x, 2)


@pytest.mark.parametrize("layout", WRITEABLE)
def test_out_of_every_layout(layout):
    x = sample(SHAPE)
    (y, indices), backward = MAX.vjp(x)
    out, dx = (WRITEABLE[layout](numpy.full_like(like, numpy.nan)) for like in (y, x))
    given, same_indices = MAX(x, out=out)
    assert given is out and backward(y, out=dx) is dx
    equal(out, y)
    equal(same_indices, indices)
    equal(dx, backward(y))


def test_out_may_lie_between_the_elements_of_x():
    both = numpy.arange(16.0)
    max_pool(both[::2], 2, out=both[1:8:2])
    assert both.tolist() == [0, 2, 2, 6, 4, 10, 6, 14, *range(8, 16)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: numpy.zeros(5), ValueError, r"out has shape \(5,\), but must have shape \(4,\)"),
        (lambda x: numpy.zeros(4, "float32"), TypeError, "out has dtype float32"),
        (lambda x: numpy.zeros(4, ">f8"), TypeError, "out is >f8"),
        (lambda x: numpy.frombuffer(bytes(32)), ValueError, "out is read-only"),
        (lambda x: as_strided(numpy.zeros(4), strides=(0,)), ValueError, "overlap itself"),
        (lambda x: x[:4], ValueError, "out shares memory with x"),
        (lambda x: x[::-2], ValueError, "out shares memory with x"),
        (lambda x: [0.0] * 4, TypeError, "out is a list"),
        (lambda x: numpy.ma.zeros(4), TypeError, "out is a NumPy masked array"),
    ],
)
def test_a_wrong_out_is_refused_untouched(make, error, message):
    x = numpy.arange(1.0, 9.0)
    max_pool(x, 2, out=numpy.zeros(4))  # a cached plan must not skip the checks
    out = make(x)
    before = [float(value) for value in out]
    with pytest.raises(error, match=message):
        max_pool(x, 2, out=out)
    assert list(out) == before and x.tolist() == list(range(1, 9))
