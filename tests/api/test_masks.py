"""Borders, masks, least counts and variances through the public functions, on each array type."""

import json
import math
import pickle
from pathlib import Path

import numpy
import pytest
from api.test_prologue import Cupy, Dask, Jax, Numpy
from support import masks
from support.checks import assert_same

import poolkit
from poolkit import Pool, _options, _reference
from poolkit._problem.borders import MODES
from poolkit._problem.dtypes import as_dtype

WINDOW_CASES = json.loads((Path(__file__).parents[1] / "data" / "window_cases.json").read_text())
FUNCTIONS = [f"{kind}_pool" for kind in (*masks.KINDS, "median", "quantile", "mode")]
CASES = [c for c in WINDOW_CASES if c["fn"] in FUNCTIONS and "activation" not in c["kwargs"]]


class Torch(Numpy):
    device = "cpu"

    def __init__(self):
        torch = pytest.importorskip("torch")

        def put(array):
            tensor = torch.tensor(array, device=self.device)
            return tensor.requires_grad_(tensor.is_floating_point())

        self.put, self.get = put, lambda tensor: tensor.detach().cpu().numpy()


class TorchOnGpu(Torch):
    device = "cuda"


ON_GPU = [pytest.param(each, marks=pytest.mark.gpu) for each in (Cupy, TorchOnGpu)]


@pytest.fixture(params=[Numpy, Torch, Jax, Dask, *ON_GPU])
def arrays(request):
    if request.param is Jax:
        with pytest.importorskip("jax").enable_x64():
            yield Jax()
    else:
        yield request.param()


def numbers(nested, dtype):
    exact = numpy.array(nested, object)
    return (exact.astype("float64") if dtype.startswith("float") else exact).astype(dtype)


def test_recorded_cases(arrays):
    assert len(CASES) == 73
    for case in CASES:
        options, dtype = dict(case["kwargs"]), case["dtype"]
        where = (
            {"where": arrays.put(numpy.array(options.pop("where")))} if "where" in options else {}
        )
        x = arrays.put(numbers(case["x"], dtype))
        found = {"y": getattr(poolkit, case["fn"])(x, **options, **where)}
        if "dx" in case["expect"] and arrays.trains:
            y, backward = Pool(case["fn"].removesuffix("_pool"), **options).vjp(x, **where)
            found["dx"] = backward(arrays.put(numpy.ones(y.shape, dtype)))
        for name, actual in found.items():
            expected, tolerance = case["expect"][name], 2e-3 if dtype == "float16" else 1e-5
            numpy.testing.assert_allclose(
                arrays.get(actual), numbers(expected, "float64"), tolerance, err_msg=case["id"]
            )


LAYERS = [
    (Pool("max", (3, 4), 1, "same", border=(None, "wrap"), return_indices=True), None),
    (Pool("min", (3, 3), 2, 2, border="constant", cval=-1, return_indices=True), (9, 1)),
    (Pool("avg", (5, 2), 1, "causal", border=("reflect", "nearest"), axes=(2, 1)), (2, 1, 8)),
    (Pool("sum", (3,), 1, "causal", min_count=3, empty=-7), None),
    (Pool("lp", (3, 3), 2, 1, border="mirror", min_count=5, nan="skip"), (2, 9, 8)),
    (Pool("var", (3, 3), 1, 1, border="mirror", ddof=1), None),
    (Pool("std", output_size=(2, 1), nan="skip", empty=0), (9, 8)),
]


@pytest.mark.parametrize(("pool", "mask_shape"), LAYERS, ids=repr)
def test_layers_and_their_gradients(arrays, pool, mask_shape):
    rng = numpy.random.default_rng(0)
    x, mask = rng.integers(-4, 5, (2, 9, 8)).astype("float32"), rng.random(mask_shape) < 0.6
    x[0, 4, 4] = math.nan if pool.nan == "skip" else 0
    named = {"x": x, "where": mask} if mask_shape else {"x": x}
    problem = pool._fused_forward(named).problem
    given = {name: arrays.put(array) for name, array in named.items()}
    y, *indices = pool(**given) if pool.return_indices else [pool(**given)]
    assert_same(arrays.get(y), _reference.forward(problem, x, mask))
    for each in indices:
        assert_same(arrays.get(each), _reference.indices(problem, x, where=mask))
    if arrays.trains:
        dy = rng.integers(-4, 5, y.shape).astype("float32")
        dx = pool.vjp(**given)[1](arrays.put(dy))
        assert_same(arrays.get(dx), _reference.backward(problem, x, dy, mask))
    assert pickle.loads(pickle.dumps(pool)) == eval(repr(pool)) == pool


@pytest.mark.parametrize("kind", ["max", "avg", "std"])
@pytest.mark.parametrize("border", ["constant", "reflect"])
def test_a_prologue_comes_before_the_border_and_the_mask(kind, border):
    rng = numpy.random.default_rng(1)
    x, where = rng.integers(-4, 5, (3, 7, 6)).astype("float64"), rng.random((7, 6)) < 0.7
    scale, options = numpy.array([2.0, -1, 0.5])[:, None, None], {"cval": -2, "empty": -9}
    plain = Pool(kind, (3, 3), 2, 1, border=border, **options)
    fused = Pool(kind, (3, 3), 2, 1, border=border, activation="relu", **options)
    expected, pull = plain.vjp(numpy.maximum(x * scale, 0), where=where)
    y, backward = fused.vjp(x, scale=scale, where=where)
    assert_same(y, expected)
    dy = rng.integers(-4, 5, y.shape).astype("float64")
    (dx, dscale, dshift), gradient = backward(dy), pull(dy) * (x * scale > 0)
    assert_same(dx, gradient * scale)
    assert_same(dscale, (gradient * x).sum((1, 2), keepdims=True))
    assert dshift is None


@pytest.mark.parametrize("window", [(3, 3), (5, 5), (7, 7), (31, 31)])
@pytest.mark.parametrize("kind", ["var", "std"])
def test_an_offset_or_an_outlier_costs_no_accuracy(kind, window):
    rng = numpy.random.default_rng(2)
    x = (101325 + 5 * rng.standard_normal((3, 40, 40))).astype("float32")
    x[1, ::8, ::8] += 1e4 * rng.random((5, 5))
    x[2, :33, :33] = 101325.1
    pool = Pool(kind, window, 1)
    problem, (y, backward) = pool._problem(x.shape, as_dtype(x.dtype, "x")), pool.vjp(x)
    numpy.testing.assert_allclose(y, _reference.forward(problem, x), rtol=1e-5)
    assert not y[2, :3, :3].any()
    dy = rng.standard_normal(y.shape).astype("float32")
    for dx, expected in zip(backward(dy), _reference.backward(problem, x, dy), strict=True):
        numpy.testing.assert_allclose(dx, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_a_deviation_whose_square_is_out_of_range():
    for size in 1e-30, 1e30:
        y = poolkit.std_pool(numpy.array([size, 3 * size], "float32"), 2)
        numpy.testing.assert_allclose(y, [size], rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_a_border_copies_only_the_edges(mode):
    x = numpy.zeros((4, 512, 512), "float32")
    text = Pool("avg", (3, 3), 1, 1, border=mode).explain(x, backward=True)
    scratches = [int(line.split()[1]) for line in text.splitlines() if "scratch:" in line]
    assert len(scratches) == 2 and max(scratches) < x.nbytes / 20


def test_a_mask_is_not_expanded():
    x, where = numpy.zeros((64, 128, 768), "float32"), numpy.ones((64, 128, 1), bool)
    text = Pool("avg", output_size=1, axes=1).explain(x, where=where)
    assert "pass 1: channels" in text and "scratch: 0 bytes" in text


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("kind", ["max", "min", "avg", "sum", "var", "std"])
def test_a_masked_array_pools_as_numpy_reduces_it(kind, dtype):
    rng = numpy.random.default_rng(3)
    x = numpy.ma.array(rng.integers(-9, 9, (6, 8)), dtype, mask=rng.random((6, 8)) < 0.5)
    x[:2, :2] = numpy.ma.masked
    expected = getattr(x.reshape(3, 2, 4, 2), "mean" if kind == "avg" else kind)((1, 3))
    y = Pool(kind, (2, 2))(x)
    assert type(y) is numpy.ma.MaskedArray and 0 < y.count() < y.size
    assert y.mask.tolist() == expected.mask.tolist()
    numpy.testing.assert_allclose(y.compressed(), expected.compressed(), rtol=1e-6)


def test_which_windows_of_a_masked_array_are_masked():
    x = numpy.ma.masked_equal([1, 3, -99, 8, -99, -99], -99)
    assert poolkit.max_pool(x, 2).tolist() == [3, 8, None]
    assert poolkit.max_pool(x, 2).filled().tolist() == [3, 8, -99]
    assert poolkit.max_pool(x, 2, min_count=2).tolist() == [3, None, None]
    assert poolkit.max_pool(x, 2, empty=0).tolist() == [3, 8, 0]
    assert poolkit.max_pool(x, 2, where=x.data != 8).tolist() == [3, None, None]
    assert poolkit.max_pool(x, 2, return_indices=True)[1].tolist() == [1, 3, None]
    assert poolkit.sum_pool(x, 2, 2, 1, border="constant", cval=5).tolist() == [6, 3, 8, 5]
    assert poolkit.sum_pool(numpy.ma.array([1, 2]), 1, 1, 1).tolist() == [None, 1, 2, None]
    floats = numpy.ma.array([math.nan, 1, 2, 4], mask=[0, 1, 0, 0])
    assert poolkit.avg_pool(floats, 2, nan="skip").tolist() == [None, 3]
    y, backward = Pool("avg", 2).vjp(x.astype(float))
    assert backward(numpy.ones_like(y)).tolist() == [0.5, 0.5, 0, 1, 0, 0]


ROW, INTEGERS = numpy.arange(6.0), numpy.arange(6, dtype="uint8")


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (ROW, {"border": "edge"}, ValueError, "border is 'edge', but must be one of 'constant'"),
        (ROW, {"border": ["wrap"] * 2}, ValueError, "border is .*one entry for each of 1 axes"),
        (ROW, {"cval": 2}, ValueError, "cval is 2, but needs border='constant'"),
        (ROW, {"cval": "0"}, TypeError, "cval is '0', but must be a real number"),
        (INTEGERS, {"border": "constant", "cval": -1}, ValueError, "cval is -1, but x's dtype"),
        (INTEGERS, {"border": "constant", "cval": math.nan}, ValueError, "cval is nan, but x's"),
        (INTEGERS, {"empty": 0.5}, ValueError, "empty is 0.5, but y's dtype uint8 must hold it"),
        (ROW.astype("float16"), {"empty": 1e6}, ValueError, "but y's dtype float16 must hold it"),
        (INTEGERS, {"min_count": 2}, ValueError, "min_count is 2, but y's dtype uint8 has no NaN"),
        (ROW, {"min_count": -1}, ValueError, "min_count is -1, but must be at least 0"),
        (ROW, {"where": INTEGERS}, TypeError, "where has dtype uint8, but must be bool"),
        (ROW, {"where": ROW[:4] > 0}, ValueError, r"where has shape \(4,\), but must broadcast"),
        (ROW, {"where": numpy.ma.array(ROW > 0)}, TypeError, "where is a NumPy masked array"),
        (numpy.ma.masked_less(ROW, 1), {"where": ROW}, TypeError, "where has dtype float64"),
        (numpy.ma.array(ROW), {"out": ROW[:3]}, TypeError, "out is given, but x is a NumPy masked"),
    ],
)
def test_wrong_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        poolkit.max_pool(x, 2, **options)


def test_options_that_a_layer_does_not_take():
    with pytest.raises(ValueError, match="border is 'wrap', but adaptive avg pooling does not"):
        Pool("avg", output_size=1, border="wrap")
    with pytest.raises(ValueError, match="ddof is 1, but max pooling does not take it"):
        Pool("max", 2, ddof=1)
    with pytest.raises(ValueError, match="ddof is -1, but must be from 0"):
        Pool("var", 2, ddof=-1)


def test_out_may_not_be_the_mask():
    where = numpy.ones(6, bool)
    with pytest.raises(ValueError, match="out shares memory with where"):
        poolkit.max_pool(ROW > 2, 1, where=where, out=where)


def test_the_text_of_options_keeps_their_values():
    options = {"a": ("wrap", None), "b": -(2**63) + 1, "c": -math.inf, "d": 1e-300, "e": "nearest"}
    assert _options.from_text(_options.as_text(options)) == options
    assert math.isnan(_options.from_text(_options.as_text({"empty": math.nan}))["empty"])


@pytest.mark.parametrize("mode", MODES)
def test_any_chunks_give_the_whole_arrays_result(mode):
    dask, rng = pytest.importorskip("dask.array"), numpy.random.default_rng(4)
    for size, chunk, padding in (1, 1, (4, 2)), (2, 1, (7, 9)), (9, 2, (5, 0)), (9, 4, (20, 21)):
        x, where = rng.permutation(3 * size).reshape(3, size), rng.random(size) < 0.8
        pool = Pool("max", (3,), 2, [padding], border=mode, ceil_mode=True, return_indices=True)
        found = dask.compute(*pool(dask.from_array(x, (2, chunk)), where=where), scheduler="sync")
        problem = pool._fused_forward({"x": x, "where": where}).problem
        assert_same(found[0], _reference.forward(problem, x, where))
        assert_same(found[1], _reference.indices(problem, x, where=where))


def test_a_byte_swapped_array_of_many_blocks(monkeypatch):
    monkeypatch.setattr("poolkit._blocks.swapped.CHUNK_BYTES", 512)
    rng = numpy.random.default_rng(5)
    x, where = rng.integers(0, 99, (40, 12)).astype(">f4"), rng.random((40, 12)) < 0.8
    pool = Pool("var", (3, 3), 1, 1, border=("wrap", "mirror"))
    assert_same(pool(x, where=where), pool(x.astype("f4"), where=where))
