"""DataArrays with named axes, against xarray's own `coarsen` and `rolling`."""

import pickle

import numpy
import pytest

import poolkit
from poolkit import Pool

xarray = pytest.importorskip("xarray")
dask = pytest.importorskip("dask")

METHODS = {"max": "max", "min": "min", "avg": "mean", "sum": "sum", "std": "std"}


@pytest.fixture
def air():
    rng = numpy.random.default_rng(0)
    data = rng.integers(250, 300, (13, 6, 9)).astype(float)
    data[rng.random(data.shape) < 0.1] = numpy.nan
    coords = {
        "time": xarray.date_range("2024-02-20", periods=13),
        "lead": ("time", (3600 * numpy.arange(13)).astype("timedelta64[s]")),
        "lat": ("lat", numpy.arange(6, dtype="float32") ** 2, {"units": "degrees_north"}),
        "lon": numpy.arange(9),
        "height": (("lon", "lat"), rng.integers(0, 99, (9, 6)) * 1.0, {"units": "m"}),
        "model": "first",
    }
    return xarray.DataArray(data, coords, ("time", "lat", "lon"), "air", {"units": "K"})


def assert_like(actual, expected):
    """Values to rounding, and all else exactly."""
    xarray.testing.assert_allclose(actual, expected, rtol=1e-12)
    xarray.testing.assert_identical(actual.copy(data=expected.values), expected)
    for name, coordinate in expected.coords.items():
        assert actual[name].dtype == coordinate.dtype
    assert set(actual.xindexes) == set(expected.xindexes)


def refuse_to_compute(*_, **__):
    raise AssertionError("a lazy array was computed")


@pytest.mark.parametrize("boundary", ["trim", "pad"])
@pytest.mark.parametrize(
    ("kind", "windows"),
    [
        ("avg", {"lon": 2, "lat": 4}),
        ("max", {"time": 4}),
        ("sum", {"time": 2, "lon": 3}),
        ("std", {"lon": 4}),
    ],
    ids=str,
)
def test_equals_coarsen(air, kind, windows, boundary):
    sizes, axes = list(windows.values()), list(windows)
    pool = Pool(kind, sizes, axes=axes, nan="skip", ceil_mode=boundary == "pad")
    assert_like(pool(air), getattr(air.coarsen(windows, boundary), METHODS[kind])())


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("kind", "windows"), [("avg", {"time": 4}), ("min", {"lon": 3, "lat": 2})], ids=str
)
def test_equals_rolling(air, kind, windows, center):
    air = air.assign_coords(station=("lon", list("abcdefghi")))
    padding = "same_lower" if center else "causal"
    pool = Pool(kind, list(windows.values()), 1, padding, axes=list(windows), nan="skip")
    assert_like(pool(air), getattr(air.rolling(windows, 1, center), METHODS[kind])())


@pytest.mark.parametrize("lazy", [False, True])
def test_equals_rolling_where_a_mask_is_true_and_windows_are_full(air, lazy):
    x, land = air.chunk(time=3) if lazy else air, air.height > 30
    pooled = poolkit.avg_pool(x, 4, 1, "causal", axes="time", nan="skip", min_count=4, where=land)
    assert_like(pooled.compute(), air.where(land).rolling(time=4).mean())


def test_a_wrapped_border_keeps_the_coordinates(air):
    pooled = poolkit.max_pool(air.chunk(lon=4), 3, 1, "same", axes="lon", nan="skip", border="wrap")
    padded = air.pad(lon=1, mode="wrap").rolling(lon=3, min_periods=1, center=True)
    assert_like(pooled.compute(), padded.max().isel(lon=slice(1, -1)))


def test_a_strided_trailing_window_has_the_label_of_its_last_element(air):
    pooled = poolkit.max_pool(air, 4, 3, "causal", axes="time", nan="skip")
    assert_like(pooled, air.rolling(time=4, min_periods=1).max()[::3])


def test_each_dimension_has_its_own_rule(air):
    pooled = poolkit.max_pool(air, (3, 3), (1, 3), (1, 0), axes=("lat", "lon"), nan="skip")
    assert_like(pooled, air.rolling(lat=3, min_periods=1, center=True).max().coarsen(lon=3).max())


def test_adaptive_bins_have_the_mean_of_their_labels(air):
    pooled = poolkit.adaptive_max_pool(air, (3, None), axes=("lon", "time"), nan="skip")
    assert_like(pooled, air.coarsen(lon=3).max())
    assert poolkit.adaptive_max_pool(air, 2, axes="lon").lon.values.tolist() == [2, 6]


def test_missing_times_are_left_out_and_padding_alone_has_no_label():
    times = numpy.array(["2024-01-01", "NaT", "2024-01-03", "2024-01-04"], "datetime64[ns]")
    x = xarray.DataArray(numpy.ones(4), {"t": times})
    labels = poolkit.sum_pool(x, 2, 2, [(0, 2)], axes="t").t.values.astype("datetime64[h]")
    assert labels.astype(str).tolist() == ["2024-01-01T00", "2024-01-03T12", "NaT"]


def test_dates_of_other_calendars_are_averaged():
    pytest.importorskip("cftime")
    times = xarray.date_range("2001-02-27", periods=8, calendar="360_day", use_cftime=True)
    x = xarray.DataArray(numpy.arange(8.0), {"time": times})
    assert_like(poolkit.max_pool(x, 4, axes="time"), x.coarsen(time=4).max())


def test_data_and_coordinates_that_are_lazy_stay_so(air):
    pool = Pool("avg", (2, 4), axes=("time", "lon"), nan="skip")
    lazy = air.rename(None).chunk(time=5)
    with dask.config.set(scheduler=refuse_to_compute):
        pooled = pool(lazy)
    assert all(each.chunks for each in (pooled, pooled.height, pooled.lead))
    assert_like(pooled.compute(), air.rename(None).coarsen(time=2, lon=4, boundary="trim").mean())


def test_indices_have_coordinates_and_no_attributes(air):
    y, indices = poolkit.max_pool(air, 4, axes="time", return_indices=True)
    plain = poolkit.max_pool(air.values, 4, axes=0, return_indices=True)
    xarray.testing.assert_identical(indices, xarray.DataArray(plain[1], y.coords, y.dims, "air"))
    y.attrs["units"] = "changed"
    assert air.units == "K"


def test_operands_broadcast_by_name(air):
    scale, shift = air.height + 1, air.lon * 2.0
    pool = Pool("max", 4, axes="time", nan="skip")
    expected = (air * scale + shift).coarsen(time=4, boundary="trim").max()
    xarray.testing.assert_allclose(pool(air, scale=scale, shift=shift), expected)
    xarray.testing.assert_allclose(pool(air.chunk(lon=4), scale=scale, shift=shift), expected)
    with pytest.raises(ValueError, match="shift must have x's sizes and labels"):
        pool(air, shift=shift[::-1])
    with pytest.raises(ValueError, match=r"scale has dimensions \('level',\)"):
        pool(air, scale=xarray.DataArray([1.0], dims="level"))


def test_out_is_wrapped_and_a_layer_serves_any_order_of_dimensions(air):
    pool, out = pickle.loads(pickle.dumps(Pool("max", 4, axes="time"))), numpy.empty((3, 6, 9))
    assert pool(air, out=out).data is out
    xarray.testing.assert_identical(pool(air.T), pool(air).T)
    xarray.testing.assert_identical(air.to_dataset().map(pool).air, pool(air))


def test_numbered_axes_give_a_numpy_array(air):
    expected = poolkit.max_pool(air.values, 4, axes=0)
    for x in air, air.chunk(time=5):
        pooled = poolkit.max_pool(x, 4, axes=0)
        assert type(pooled) is numpy.ndarray
        numpy.testing.assert_array_equal(pooled, expected)


def test_bad_names_are_refused(air):
    pool = Pool("max", 2, axes="lon")
    named = air.assign_coords(station=("lon", list("abcdefghi")))
    for error, message, call in [
        (ValueError, "x has only the dimensions", lambda: poolkit.max_pool(air, 2, axes="day")),
        (ValueError, "twice", lambda: Pool("max", 2, axes=("lon", "lon"))),
        (TypeError, "all numbers or all names", lambda: Pool("max", 2, axes=("lon", 0))),
        (TypeError, "x is a numpy.ndarray", lambda: pool(air.values)),
        (TypeError, "must be an xarray DataArray", lambda: pool(air.to_dataset())),
        (TypeError, r"drop_vars\('station'\)", lambda: pool(named)),
        (TypeError, "only a call on", lambda: pool.vjp(air)),
        (TypeError, "only a call on", lambda: pool.explain(air)),
        (TypeError, "only a call on", lambda: pool.output_shape(air.shape)),
        (ValueError, "window spans 10", lambda: poolkit.max_pool(air, 10, axes="lon")),
    ]:
        with pytest.raises(error, match=message):
            call()
