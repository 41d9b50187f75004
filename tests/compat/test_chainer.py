import numpy
import pytest
from compat.recorded import cases_of
from support.checks import assert_same

from poolkit.compat import chainer

CASES = [case for case in cases_of("chainer") if "x" in case]
SIZES = [case for case in cases_of("chainer") if "size" in case]
X = numpy.arange(20.0).reshape(1, 1, 4, 5)


def check(case, arrays):
    function, x = getattr(chainer, case["function"]), arrays.put(case["x"])
    kwargs = {
        name: arrays.put(value) if name == "indexes" else value
        for name, value in case["kwargs"].items()
    }
    is_max, expected = "indexes" in case, case["y"]
    if "empty" in case and not is_max:
        expected = numpy.where(case["empty"], numpy.nan, expected)
    y, backward = chainer.vjp(function, x, **kwargs)
    assert_same(arrays.get(y), expected, exact=is_max)
    assert_same(arrays.get(backward(arrays.put(case["dy"]))), case["dx"])
    if is_max:
        y, indexes = function(x, return_indices=True, **kwargs)
        dtype = "int32" if arrays.on_gpu else "int64"
        assert_same(arrays.get(y), expected, exact=True)
        assert_same(
            arrays.get(indexes), numpy.where(case["empty"], -1, case["indexes"]).astype(dtype)
        )


def test_the_recordings_cover_every_function():
    assert (len(CASES), len(SIZES)) == (120, 100)
    assert {case["function"] for case in CASES + SIZES} == set(chainer.__all__) - {"vjp"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["function"])
def test_chainers_answers(case, host):
    check(case, host)


def test_chainers_answers_on_other_arrays(foreign):
    cases = [case for case in CASES[::7] if not numpy.isnan(case["x"]).any()]
    assert len(cases) >= 14
    for case in cases:
        check(case, foreign)


def test_chainers_sizes():
    for case in SIZES:
        assert getattr(chainer, case["function"])(*case["args"]) == case["size"], case


def test_nan_wins_on_the_cpu_and_is_skipped_on_a_gpu(foreign):
    y = chainer.max_pooling_1d(foreign.put(numpy.array([[[1.0, numpy.nan, 2.0]]])), 3)
    assert_same(foreign.get(y), numpy.array([[[2.0 if foreign.on_gpu else numpy.nan]]]))


def test_an_index_never_names_padding():
    x = numpy.full((1, 1, 1), -numpy.inf)
    (y, indexes), backward = chainer.vjp(chainer.max_pooling_1d, x, 2, 1, 2, return_indices=True)
    assert (y == -numpy.inf).all()
    assert indexes.tolist() == [[[-1, 1, 0, -1]]]
    assert backward(numpy.ones_like(y)).item() == 2


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_upsampling_skips_indexes_outside_the_window(dtype):
    largest = numpy.iinfo(dtype).max
    indexes = numpy.array([[[[-1, 2, 256, largest // 2 + 1, 1]]]], dtype)
    x = numpy.ones(indexes.shape, "float16")
    y, backward = chainer.vjp(chainer.upsampling_2d, x, indexes, (1, 2), cover_all=False)
    assert y.ravel().tolist() == [0] * 9 + [1]
    assert backward(numpy.ones_like(y)).ravel().tolist() == [0, 0, 0, 0, 1]


def test_upsampling_takes_windows_that_overlap_much():
    x = numpy.random.default_rng(0).permutation(144).reshape(1, 1, 12, 12).astype(float)
    (y, indexes), pool_backward = chainer.vjp(chainer.max_pooling_2d, x, 6, 1, return_indices=True)
    up, backward = chainer.vjp(chainer.upsampling_2d, y, indexes, 6, 1)
    assert_same(up, pool_backward(y))
    assert_same(backward(x), y)


def test_arguments_as_people_write_them():
    y = chainer.max_pooling_2d(X.tolist(), numpy.array([2, 3]), numpy.int64(2), [0, 1], 0)
    assert_same(y, chainer.max_pooling_2d(X, (2, 3), 2, (0, 1), False))


def test_an_empty_batch():
    y, backward = chainer.vjp(chainer.max_pooling_2d, X[:0], 2)
    assert (y.shape, backward(y).shape) == ((0, 1, 2, 3), (0, 1, 4, 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: chainer.max_pooling_1d(X, 2), ValueError, r"\(1, 1, 4, 5\).* 1 spatial"),
        (lambda: chainer.max_pooling_nd(X[0, 0], 2), ValueError, "1 or more spatial"),
        (lambda: chainer.max_pooling_2d(X.astype("int32"), 2), TypeError, "x has dtype int32"),
        (lambda: chainer.max_pooling_2d(X, 0), ValueError, "ksize is 0"),
        (lambda: chainer.max_pooling_2d(X, 2.0), TypeError, "ksize is 2.0"),
        (lambda: chainer.max_pooling_2d(X, (2, 2, 2)), ValueError, r"ksize is \(2, 2, 2\)"),
        (lambda: chainer.max_pooling_2d(X, 2, 0), ValueError, "stride is 0"),
        (lambda: chainer.max_pooling_2d(X, 2, pad=-1), ValueError, "pad is -1"),
        (lambda: chainer.max_pooling_2d(X, 2, cover_all="no"), TypeError, "cover_all is 'no'"),
        (lambda: chainer.average_pooling_2d(X, 5), ValueError, "no window fits with ksize 5"),
        (lambda: chainer.average_pooling_nd(X, 2, pad_value=1), ValueError, "pad_value is 1"),
        (lambda: chainer.unpooling_2d(X, 2, outsize=(9, 9)), ValueError, r"outsize is \(9, 9\)"),
        (lambda: chainer.unpooling_2d(X, 1, pad=2), ValueError, "unpools to nothing"),
        (lambda: chainer.upsampling_2d(X, X, 2), TypeError, "indexes has dtype float64"),
        (lambda: chainer.upsampling_2d(X, [0], 2), ValueError, r"indexes has shape \(1,\)"),
        (lambda: chainer.get_conv_outsize(5, 2, 0, 0), ValueError, "s is 0"),
        (lambda: chainer.vjp(numpy.sin, X), TypeError, "function is"),
        (lambda: chainer.vjp(chainer.unpooling_2d, X, 2)[1](X), ValueError, "dy has shape"),
        (lambda: chainer.vjp(chainer.max_pooling_2d, X, 2)[1](X), ValueError, "dy has shape"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_arrays_of_a_tracing_framework_are_refused():
    import jax.numpy

    with pytest.raises(TypeError, match="x is a JAX array"):
        chainer.max_pooling_2d(jax.numpy.asarray(X), 2)
