"""Medians, quantiles and modes as users call them, beside NumPy, SciPy and OpenCV."""

import pickle
import warnings

import numpy
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import poolkit
from poolkit import Pool

METHODS = ["linear", "lower", "higher", "midpoint", "nearest"]


def noise(shape, dtype="float32", seed=0):
    rng = numpy.random.default_rng(seed)
    if numpy.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    info = numpy.iinfo(dtype)
    return rng.integers(info.min, info.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("seed", range(15))
def test_quantiles_are_numpys(seed):
    rng, method = numpy.random.default_rng(seed), METHODS[seed % 5]
    window, stride = rng.integers(1, 7, 2).tolist(), rng.integers(1, 3, 2).tolist()
    q, skips, padding = rng.random(), seed % 3 == 0, 2 * (seed % 3 == 0)
    x = noise((14, 45), "float64", seed)
    x[rng.random(x.shape) < 0.02] = numpy.nan
    y = poolkit.quantile_pool(
        x, window, stride, padding, q=q, method=method, nan="skip" if skips else "propagate"
    )
    windows = sliding_window_view(numpy.pad(x, padding, constant_values=numpy.nan), window)
    quantile = numpy.nanquantile if skips else numpy.quantile
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        expected = quantile(windows[:: stride[0], :: stride[1]], q, (2, 3), method=method)
    assert_allclose(y, expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("shape", "side", "how"),
    [
        ((70, 150), 3, "shared network"),
        ((70, 150, 3), 5, "shared network"),
        ((400, 400), 11, "shared network"),
        ((300, 300), 17, "histograms"),
        ((420, 420, 3), 41, "histograms"),
    ],
)
def test_medians_of_bytes_are_opencvs(shape, side, how):
    cv2, x = pytest.importorskip("cv2"), noise(shape, "uint8")
    pool = Pool("median", side, 1, "same", axes=(0, 1), border="nearest", dtype="uint8")
    assert how in pool.explain(x).partition("Schedules that")[0]
    assert_array_equal(pool(x), cv2.medianBlur(x, side), strict=True)


@pytest.mark.parametrize(
    ("shape", "side", "dtype", "border"),
    [
        ((40, 70), 7, "float32", "reflect"),
        ((40, 70), 19, "uint16", "mirror"),
        ((9, 10, 40), 3, "int32", "wrap"),
        ((9000,), 301, "float64", "constant"),
    ],
)
def test_filters_are_scipys(shape, side, dtype, border):
    ndimage = pytest.importorskip("scipy.ndimage")
    x, window = noise(shape, dtype), (side,) * len(shape)
    median = poolkit.median_pool(x, window, 1, "same", border=border, method="higher")
    assert_array_equal(median, ndimage.median_filter(x, side, mode=border), strict=True)
    # SciPy's percentile has the rank int(n * p / 100).
    count = side ** len(shape)
    q = count * 20 // 100 / (count - 1)
    low = poolkit.quantile_pool(x, window, 1, "same", border=border, q=q, method="nearest")
    assert_array_equal(low, ndimage.percentile_filter(x, 20, side, mode=border), strict=True)


@pytest.mark.parametrize("side", [2, 5])
def test_modes_are_scipys(side):
    stats, labels = pytest.importorskip("scipy.stats"), noise((10, 10, 80), "uint32") % 5
    blocks = sliding_window_view(labels, (side,) * 3)[::side, ::side, ::side]
    expected = stats.mode(blocks.reshape(*blocks.shape[:3], -1), axis=-1).mode
    assert_array_equal(poolkit.mode_pool(labels, (side,) * 3), expected, strict=True)


def test_a_global_quantile_and_mode():
    x = noise((3, 300, 300), "int16")
    assert_array_equal(Pool("median", output_size=(1, 1))(x)[:, 0, 0], numpy.median(x, (1, 2)))
    commonest = [numpy.bincount(plane.ravel()).argmax() for plane in x % 7]
    assert Pool("mode", output_size=(1, 1))(x % 7).ravel().tolist() == commonest


def test_results_have_the_dtype_of_their_method_or_the_one_asked_for():
    x = numpy.array([1, 2, 2, 3, 200, 255], "uint8")
    assert [poolkit.median_pool(x, 2, method=m).dtype.name for m in METHODS[:2]] == [
        "float32",
        "uint8",
    ]
    assert poolkit.median_pool(x, 2, dtype="uint8").tolist() == [2, 2, 228]
    assert poolkit.median_pool(x, 2, dtype="int8").tolist() == [2, 2, 127]
    assert poolkit.median_pool(x, 2, method="lower", dtype="int8").tolist() == [1, 2, 127]
    wide = numpy.array([3, 1, 2]) + 2**62
    assert poolkit.median_pool(wide, 3, dtype="int64").tolist() == [2**62 + 2]
    assert poolkit.median_pool(numpy.array([2.5, 1e9, numpy.nan]), 1, dtype="int8").tolist() == [
        2,
        127,
        0,
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_interpolation_never_overflows(dtype):
    top, inf = numpy.finfo(dtype).max, numpy.inf
    x = numpy.array([top, top, -top, top, inf, inf, 1, inf, -inf, inf], dtype)
    assert_array_equal(poolkit.median_pool(x, 2), [top, 0, inf, inf, numpy.nan])


def test_equal_elements_rank_in_row_major_order_whatever_the_layout():
    for x in numpy.ones((2, 3)), numpy.ones((3, 2)).T:
        _, backward = Pool("quantile", (2, 3), q=0.45).vjp(x)
        assert_allclose(backward(numpy.ones((1, 1))), [[0, 0, 0.75], [0.25, 0, 0]])


@pytest.mark.parametrize("kind", ["median", "mode"])
def test_a_prologue_comes_before_the_window(kind):
    x, scale = noise((2, 9, 20)), numpy.array([2, -4], "float32").reshape(2, 1, 1)
    plain, fused = (Pool(kind, (3, 3), 1, 1, activation=name) for name in (None, "relu"))
    inner = numpy.maximum(x * scale, 0)
    assert_array_equal(fused(x, scale=scale), plain(inner))
    if kind == "median":
        dy = noise(x.shape, seed=1)
        expected = plain.vjp(inner)[1](dy) * (inner > 0)
        dx, dscale, _ = fused.vjp(x, scale=scale)[1](dy)
        assert_allclose(dx, expected * scale, atol=1e-5)
        assert_allclose(dscale, (expected * x).sum((1, 2), keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("quantile", {}, "q is None, but quantile pooling needs"),
        ("quantile", {"q": 1.5}, "q is 1.5, but must be from 0 to 1"),
        ("quantile", {"q": numpy.nan}, "q is nan, but must"),
        ("median", {"q": 0.5}, "q is 0.5, but median pooling does not take it"),
        ("median", {"method": "hazen"}, "method is 'hazen', but must be"),
        ("median", {"return_indices": True}, "but median pooling does not take it"),
        ("mode", {"method": "lower"}, "but mode pooling does not take it"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        Pool(kind, 3, **options)


def test_the_mode_has_no_gradient():
    with pytest.raises(TypeError, match="mode pooling has no gradient"):
        Pool("mode", 3).vjp(numpy.ones(3))


LAYERS = [
    Pool("median", (3, 3), 1, 1),
    Pool("quantile", (2, 4), 1, "same", q=1e-5, method="higher", border="reflect"),
    Pool("mode", (2, 2)),
]


@pytest.mark.parametrize("pool", LAYERS, ids=lambda pool: pool.kind)
class TestArrayTypes:
    x, where = (2 * noise((2, 8, 10))).round(), noise((8, 10), seed=1) < 1

    def gradient(self, pool, where=None):
        y, backward = pool.vjp(self.x, where=where)
        return backward(numpy.ones_like(y))

    def test_pickle(self, pool):
        assert pickle.loads(pickle.dumps(pool)) == pool

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    def test_pytorch(self, pool, device):
        torch = pytest.importorskip("torch")
        compiled = torch.compile(
            lambda x, where: pool(x, where=where), backend="aot_eager", fullgraph=True
        )
        for where, call in (None, pool), (self.where, pool), (None, compiled):
            x = torch.tensor(self.x, device=device, requires_grad=True)
            y = call(x, where=where if where is None else torch.tensor(where, device=device))
            assert_array_equal(y.detach().cpu(), pool(self.x, where=where))
            assert y.requires_grad == (pool.kind != "mode")
            if y.requires_grad:
                y.sum().backward()
                assert_array_equal(x.grad.cpu(), self.gradient(pool, where))
        assert_array_equal(torch.vmap(pool)(x.detach()).cpu(), pool(self.x))

    def test_jax(self, pool):
        jax = pytest.importorskip("jax")
        x = jax.numpy.asarray(self.x)
        for where in None, self.where:

            def call(x, where=where):
                return pool(x, where=where if where is None else jax.numpy.asarray(where))

            assert_array_equal(jax.jit(jax.vmap(call))(x), pool(self.x, where=where))
            expected = 0 if pool.kind == "mode" else self.gradient(pool, where)
            assert_array_equal(jax.grad(lambda x, call=call: call(x).sum())(x), expected)
        assert_array_equal(pool(x > 0), pool(self.x > 0), strict=True)

    def test_dask(self, pool):
        da = pytest.importorskip("dask.array")
        y = pool(da.from_array(self.x, (1, 3, 4))).compute(scheduler="synchronous")
        assert_array_equal(y, pool(self.x), strict=True)

    @pytest.mark.gpu
    def test_cupy(self, pool):
        cupy = pytest.importorskip("cupy")
        assert_array_equal(pool(cupy.asarray(self.x)).get(), pool(self.x), strict=True)


@pytest.mark.parametrize("axes", [(2,), (1,), (1, 2)])
def test_a_short_axis_is_sorted_rather_than_bisected(axes):
    x = numpy.random.default_rng(0).normal(size=(50, 3, 9))
    pool = poolkit.Pool("median", output_size=(1,) * len(axes), axes=axes)
    assert "shared network" in pool.explain(x)
    y, backward = pool.vjp(x)
    numpy.testing.assert_array_equal(y, numpy.median(x, axes, keepdims=True))
    numpy.testing.assert_array_equal(backward(numpy.ones_like(y)), x == y)
