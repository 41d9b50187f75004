"""What each argument means, and what a wrong one is told."""

import copy
import dataclasses
import math
import pickle
import re

import numpy
import pytest
from api.common import equal, sample

import poolkit
from poolkit import Pool, avg_pool, lp_pool, max_pool, min_pool, sum_pool

ROW = numpy.array([3.0, 1.0, 4.0, 1.0, 5.0])


@pytest.mark.parametrize(
    ("function", "window", "options", "expected"),
    [
        (max_pool, 2, {}, [3, 4]),
        (min_pool, 2, {}, [1, 1]),
        (max_pool, 2, {"stride": 1}, [3, 4, 4, 5]),
        (max_pool, 2, {"ceil_mode": True}, [3, 4, 5]),
        (max_pool, 2, {"stride": 1, "dilation": 2}, [4, 1, 5]),
        (min_pool, 2, {"padding": 1}, [3, 1, 1]),
        (sum_pool, 2, {"padding": 1, "ceil_mode": True}, [3, 5, 6]),
        (sum_pool, 2, {"padding": [(0, 1)]}, [4, 5, 5]),
        (sum_pool, 2, {"padding": "valid"}, [4, 5]),
        (sum_pool, 2, {"padding": "same"}, [4, 5, 5]),
        (sum_pool, 2, {"padding": "same_lower"}, [3, 5, 6]),
        (avg_pool, 2, {"padding": 1}, [3, 2.5, 3]),
        (avg_pool, 2, {"padding": 1, "count_include_pad": True}, [1.5, 2.5, 3]),
        (avg_pool, 2, {"ceil_mode": True, "count_include_pad": True}, [2, 2.5, 5]),
        (avg_pool, 2, {"divisor": -4}, [-1, -1.25]),
        (lp_pool, 2, {"p": 1}, [4, 5]),
        (lp_pool, 2, {"p": math.inf}, [3, 4]),
        (lp_pool, 2, {"dilation": 2, "stride": 5}, [5]),
        (poolkit.adaptive_max_pool, 3, {}, [3, 4, 5]),
        (poolkit.adaptive_avg_pool, 3, {}, [2, 2, 3]),
        (poolkit.adaptive_avg_pool, [None], {}, ROW),
        (poolkit.adaptive_max_pool, 7, {}, [3, 3, 4, 4, 4, 5, 5]),
    ],
)
def test_each_option_on_a_row(function, window, options, expected):
    equal(function(ROW, window, **options), numpy.array(expected, "float64"))


def test_a_window_of_padding_alone_gives_the_identity():
    options = {"window": 2, "padding": [(2, 0)]}
    y, indices = max_pool(ROW, **options, return_indices=True)
    assert (y[0], indices[0]) == (-math.inf, -1)
    assert min_pool(ROW, **options)[0] == math.inf
    assert min_pool(ROW.astype("int8"), **options)[0] == 127
    assert sum_pool(ROW, **options)[0] == 0
    assert math.isnan(avg_pool(ROW, **options)[0])


def test_entries_follow_the_order_of_axes_and_indices_that_of_the_array():
    x = numpy.random.default_rng(0).permutation(72).reshape(4, 3, 6)
    y, indices = max_pool(x, (3, 2), axes=(-1, 0), return_indices=True)
    equal(y, x.reshape(2, 2, 3, 2, 3).max((1, 4)))
    equal(x[indices // 6, numpy.arange(3)[:, None], indices % 6], y)


def test_a_flat_padding_is_one_amount_an_axis():
    assert Pool("max", (3, 3), 1, (0, 1)).output_shape((5, 5)) == (3, 5)
    assert Pool("max", (3, 3), 1, [(0, 1), 2]).output_shape((5, 5)) == (4, 7)


@pytest.mark.parametrize(
    "options",
    [
        {"window": [3, 3], "stride": [2, 2], "padding": [[1, 1], [1, 1]]},
        {"window": numpy.array([3, 3]), "stride": numpy.uint8(2), "padding": numpy.array(1)},
        {"window": 3, "axes": range(1, 3), "stride": 2, "padding": " SAME", "nan": "Propagate"},
        {"window": 3, "axes": [-1, -2], "stride": 2, "padding": 1, "ceil_mode": numpy.False_},
    ],
)
def test_arguments_as_people_write_them(options):
    x = sample((2, 7, 7))
    equal(max_pool(x, **options), max_pool(x, (3, 3), 2, 1))


def test_scalars_of_other_frameworks():
    torch = pytest.importorskip("torch")
    p = torch.tensor(3.0, dtype=torch.bfloat16, requires_grad=True)
    with pytest.warns(UserWarning, match="p requires a gradient, but is taken as a constant"):
        assert Pool("lp", 2, p=p, ceil_mode=numpy.array(True)) == Pool("lp", 2, p=3, ceil_mode=True)
    assert Pool("sum", 2, dtype=" Double") == Pool("sum", 2, dtype="float64")
    with pytest.raises(TypeError, match=r"window is tensor\(True\), but takes integers only"):
        Pool("max", torch.tensor(True))


def test_an_accepted_call_does_not_vouch_for_an_equal_but_wrong_one():
    max_pool(ROW, 1)
    for window in (1.0, True):
        with pytest.raises(TypeError, match="window"):
            max_pool(ROW, window)


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (max_pool, {"window": 0}, ValueError, "window is 0, but must be at least 1"),
        (max_pool, {"window": (2, 2.5)}, TypeError, r"window is \(2, 2.5\), but takes integers"),
        (max_pool, {"window": "2"}, TypeError, "window is '2'"),
        (max_pool, {"window": None}, ValueError, "window is None"),
        (max_pool, {"window": ()}, ValueError, "window is .* at least one entry"),
        (max_pool, {"window": {2, 3}}, TypeError, "window is {2, 3}"),
        (max_pool, {"window": 2}, ValueError, r"window=\(2, 2\).*axes=\(0, 1\)"),
        (max_pool, {"window": (1, 1, 1, 1)}, ValueError, "window is .* only 3 axes"),
        (max_pool, {"window": (2, 9)}, ValueError, "axis 2 the window spans 9 .* has 6"),
        (max_pool, {"dilation": 4}, ValueError, "axis 1 the window spans 5 .* dilation 4"),
        (max_pool, {"dilation": 0}, ValueError, "dilation is 0"),
        (max_pool, {"stride": -1}, ValueError, "stride is -1"),
        (max_pool, {"stride": (1, 1, 1)}, ValueError, "stride is .* each of 2 axes"),
        (max_pool, {"padding": -1}, ValueError, "padding is -1"),
        (max_pool, {"padding": "full"}, ValueError, "padding is 'full', but must be one of"),
        (max_pool, {"padding": (1, 1, 1, 1)}, ValueError, "padding is .* each of 2 axes"),
        (max_pool, {"padding": [(1, 1, 1), 0]}, ValueError, r"padding is .*\(before, after\)"),
        (max_pool, {"axes": (0, 3)}, ValueError, r"axes is \(0, 3\)"),
        (max_pool, {"axes": (2, -1)}, ValueError, "axes is .* twice"),
        (max_pool, {"axes": 0}, ValueError, "window is .* each of 1 axes"),
        (max_pool, {"nan": "omit"}, ValueError, "nan is 'omit'"),
        (max_pool, {"ceil_mode": "no"}, TypeError, "ceil_mode is 'no'"),
        (min_pool, {"return_indices": 2}, TypeError, "return_indices is 2"),
        (avg_pool, {"divisor": 0}, ValueError, "divisor is 0"),
        (avg_pool, {"divisor": math.nan}, ValueError, "divisor is nan"),
        (avg_pool, {"dtype": complex}, TypeError, "dtype is complex128"),
        (sum_pool, {"dtype": bool}, TypeError, "dtype is bool"),
        (sum_pool, {"dtype": "real"}, TypeError, "dtype is real"),
        (lp_pool, {"p": 0}, ValueError, "p is 0"),
        (lp_pool, {"p": math.nan}, ValueError, "p is nan"),
        (lp_pool, {"p": "2"}, TypeError, "p is '2'"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(function, options, error, message):
    out = numpy.full((2, 2, 3), 7, "float32")
    with pytest.raises(error, match=message):
        function(sample((2, 4, 6)), **{"window": (2, 2), **options}, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("shape", "hint", "pooled"),
    [
        ((6, 8, 3), "axes=(0, 1)", (3, 4, 3)),
        ((5, 6, 8, 4), "axes=(1, 2)", (5, 3, 4, 4)),
        ((3, 6, 8), "window=(2, 2)", (3, 3, 4)),
        ((5, 64, 4, 4), "window=(2, 2)", (5, 64, 2, 2)),
    ],
)
def test_the_first_hint_for_a_bare_window_keeps_channels_apart(shape, hint, pooled):
    with pytest.raises(ValueError, match=re.escape(f"to pool: write {hint} for")):
        max_pool(sample(shape), 2)
    assert Pool("max", **{"window": 2} | eval(f"dict({hint})")).output_shape(shape) == pooled


def test_a_flat_pair_of_paddings_on_a_series_is_told_how_to_nest():
    with pytest.raises(ValueError, match=r"padding is \(2, 0\), .* write padding=\[\(2, 0\)\]$"):
        max_pool(ROW, 3, 1, (2, 0))
    with pytest.raises(ValueError, match=r"each of 1 axes$"):
        max_pool(ROW, 3, 1, [(2, 0), (1, 1)])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("middle", {"window": 2}, "kind is 'middle'"),
        ("max", {"window": 2, "output_size": 2}, "exactly one"),
        ("max", {"window": 2, "p": 3}, "p is 3.0, but max pooling does not take it"),
        ("avg", {"window": 2, "return_indices": True}, "return_indices is True"),
        ("avg", {"output_size": 2, "stride": 2}, "stride is 2, but adaptive avg pooling"),
        ("avg", {"output_size": (2, 0)}, r"output_size is \(2, 0\)"),
    ],
)
def test_a_layer_refuses_options_that_are_not_its_own(kind, options, message):
    with pytest.raises(ValueError, match=message):
        Pool(kind, **options)


def test_a_layer_is_a_frozen_value():
    pool = Pool("AVG", [3, 3], 2, "same", dtype=numpy.float64, nan="skip")
    pool(sample((4, 4)))
    twins = [eval(repr(pool)), pickle.loads(pickle.dumps(pool)), copy.deepcopy(pool)]
    assert {pool, *twins} == {pool}
    assert dataclasses.replace(pool, stride=1).output_shape((4, 4)) == (4, 4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        pool.stride = 1


def test_a_stored_pickle_still_opens():
    stored = (
        b"cfunctools\npartial\n(cpoolkit\nPool\ntR(cpoolkit\nPool\n(t"
        b"(dVkind\nVmax\nsVwindow\n(I3\nI3\ntsVstride\nI2\nsNtb(tR."
    )
    assert pickle.loads(stored) == Pool("max", (3, 3), 2)


def test_explain_names_the_schedule_and_why_others_declined():
    text = Pool("max", (3, 3), 2).explain(sample((2, 8, 40, 80))[..., ::-2])
    assert "float32 (2, 8, 40, 40) on cpu" in text
    assert "pass 1: " in text and " declined: " in text
