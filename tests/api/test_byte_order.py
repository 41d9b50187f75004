"""Arrays in the other byte order, which are copied a block at a time."""

import tracemalloc

import numpy
import pytest
from support import cases
from support.checks import assert_same

from poolkit import Pool
from poolkit._blocks import swapped
from poolkit._problem.dtypes import FLOAT32, as_dtype


def other_order(x):
    return x.astype(x.dtype.newbyteorder())


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(swapped, "CHUNK_BYTES", 512)


@pytest.mark.parametrize(
    ("pool", "dtype"),
    [
        (Pool("max", (3, 3), 2, 1, return_indices=True), "float32"),
        (Pool("avg", 2, 1, "same", axes=0, nan="skip"), "float64"),
        (Pool("avg", output_size=(4, 5), dtype="int16"), "int16"),
        (Pool("min", output_size=(1, 1, 1), return_indices=True), "uint16"),
        (Pool("max", (3, 3), 1, 1, border="wrap", return_indices=True), "int32"),
        (Pool("var", output_size=(1, 1)), "float64"),
    ],
    ids=str,
)
def test_equals_the_native_result(pool, dtype, small_chunks):
    x = cases.values(0, (3, 23, 19), as_dtype(dtype, "dtype"), special=pool.nan == "skip")
    actual, expected = pool(other_order(x)), pool(x)
    if not pool.return_indices:
        actual, expected = [actual], [expected]
    for each, wanted in zip(actual, expected, strict=True):
        assert_same(each, wanted, exact=pool.kind in ("max", "min"))


def test_keeps_the_memory_order_and_takes_operands(small_chunks):
    x, pool = cases.values(0, (6, 20, 20), FLOAT32).T, Pool("max", 2, axes=(0, 1))
    scale = other_order(numpy.arange(-3.0, 3.0))
    where = x[..., :1] > 0
    y = pool(other_order(x), scale=scale, where=where)
    assert y.flags.f_contiguous
    assert_same(y, pool(x, scale=scale, where=where), exact=True)


def test_out_is_filled_even_if_it_is_the_memory_of_x(small_chunks):
    x, pool = cases.values(0, (1000,), FLOAT32), Pool("max", 2)
    big, out = other_order(x), numpy.empty(500, "float32")
    for target in out, big.view("float32")[500:]:
        assert pool(big, out=target) is target
        assert_same(target, pool(x), exact=True)
    with pytest.raises(ValueError, match="out has shape"):
        pool(big, out=out[1:])


@pytest.mark.parametrize(
    "pool",
    [Pool("max", 9, 8, 1), Pool("avg", output_size=1), Pool("max", output_size=(50, 60))],
    ids=str,
)
def test_a_memory_map_is_not_copied_whole(pool, tmp_path):
    x = numpy.memmap(tmp_path / "image", ">f4", "w+", shape=(4099, 4093))
    x[::7] = numpy.arange(4093)
    expected = pool(x.astype("float32"))
    pool(x)  # compiles
    tracemalloc.start()
    try:
        y, (_, peak) = pool(x), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert_same(y, expected)
