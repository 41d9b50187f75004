"""The rules of arithmetic, at the edges of each dtype."""

import math

import ml_dtypes
import numpy
import pytest
from api.common import check_pool, equal, problem_of, run_on, sample

import poolkit
from poolkit import Pool, avg_pool, lp_pool, max_pool, min_pool, sum_pool
from poolkit._cpu.device import Cpu
from poolkit._cpu.targets import runnable
from poolkit._problem.jobs import Forward

NAN, INF = math.nan, math.inf
HALVES = [numpy.dtype("float16"), numpy.dtype(ml_dtypes.bfloat16)]


def test_the_first_tie_and_the_first_nan_win_whatever_the_strides():
    x = numpy.array([[0, 7, 1, NAN], [7, 0, NAN, 9]])
    for layout in (x, numpy.asfortranarray(x)):
        y, indices = max_pool(layout, 2, return_indices=True)
        equal(y, [[7, NAN]])
        equal(indices, [[1, 3]])


def test_padding_does_not_beat_negative_infinity():
    y, indices = max_pool(numpy.full(2, -INF), 2, padding=1, return_indices=True)
    assert (y.tolist(), indices.tolist()) == ([-INF, -INF], [0, 1])


@pytest.mark.parametrize(
    ("kind", "propagated", "skipped"),
    [
        ("max", [4, NAN, NAN], [4, -2, NAN]),
        ("min", [3, NAN, NAN], [3, -2, NAN]),
        ("avg", [3.5, NAN, NAN], [3.5, -2, NAN]),
        ("sum", [7, NAN, NAN], [7, -2, 0]),
        ("lp", [5, NAN, NAN], [5, 2, 0]),
    ],
)
def test_nan_propagates_or_is_skipped(kind, propagated, skipped):
    x = numpy.array([3, 4, NAN, -2, NAN, NAN])
    numpy.testing.assert_array_equal(Pool(kind, 2)(x), propagated)
    pool = Pool(kind, 2, nan="skip", return_indices=kind in ("max", "min"))
    y, backward = pool.vjp(x)
    numpy.testing.assert_array_equal(y[0] if pool.return_indices else y, skipped)
    assert not pool.return_indices or y[1].tolist()[1:] == [3, -1]
    assert (backward(numpy.ones(3))[numpy.isnan(x)] == 0).all()


@pytest.mark.parametrize("nan", ["propagate", "skip"])
@pytest.mark.parametrize("kind", ["max", "avg", "sum"])
def test_a_nan_or_infinity_reaches_only_its_own_large_windows(kind, nan):
    x = sample((400,))
    x[[50, 200, 210]] = NAN, INF, -INF
    check_pool(Pool(kind, 41, 1, 20, nan=nan), x)


def test_a_skipped_nan_is_as_a_masked_element():
    masked = numpy.ma.masked_greater([1.0, 99.0, 3.0, 5.0], 9)
    equal(avg_pool(masked.filled(NAN), 2, nan="skip"), masked.reshape(2, 2).mean(1).data)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_64_bit_integers_stay_exact(dtype):
    top = numpy.iinfo(dtype).max
    x = numpy.array([top - 1, top, top - 3, top - 2, 2**53, 1], dtype)
    assert max_pool(x, 2).tolist() == [top, top - 2, 2**53]
    assert min_pool(x, 2).tolist() == [top - 1, top - 3, 1]
    assert avg_pool(x, 2, dtype=dtype).tolist() == [top - 1, top - 3, 2**52]
    equal(sum_pool(x, 2), x.reshape(3, 2).sum(1))


def test_an_integer_mean_rounds_half_to_even_and_saturates():
    x = numpy.array([0, 1, 1, 2, -1, -2, -2, -3, 127, 127], "int8")
    assert avg_pool(x, 2, dtype="int8").tolist() == [0, 2, -2, -2, 127]
    assert avg_pool(x, 2, dtype="int8", divisor=1).tolist() == [1, 3, -3, -5, 127]
    assert avg_pool([NAN, 1e9, -1e9, 2.5], 1, dtype="uint8").tolist() == [0, 255, 0, 2]


def test_any_nonzero_byte_is_true():
    x = numpy.array([2, 255, 0, 4], "uint8").view(bool)
    assert sum_pool(x, 2).tolist() == [2, 1]
    assert max_pool(x, 2, return_indices=True)[1].tolist() == [0, 3]


@pytest.mark.parametrize("p", [0.5, 2, 3, 50])
@pytest.mark.parametrize(("dtype", "extreme"), [("float32", 1e36), ("float64", 1e300)])
def test_lp_neither_overflows_nor_underflows_on_the_way(dtype, extreme, p):
    scales = numpy.array([extreme, 1, 1 / extreme, 0])
    x = (scales[:, None] * [3, -4]).astype(dtype)
    y, backward = Pool("lp", (2,), p=p).vjp(x)
    norm = (3**p + 4**p) ** (1 / p)
    tolerance = 2e-6 if dtype == "float32" else 1e-13
    numpy.testing.assert_allclose(y[:, 0], scales * norm, tolerance)
    slopes = [(3 / norm) ** (p - 1), -((4 / norm) ** (p - 1))]
    expected = [slopes, slopes, slopes, [0, 0]]
    numpy.testing.assert_allclose(backward(numpy.ones_like(y)), expected, tolerance * max(p, 2))


def test_float16_does_not_overflow_on_the_way():
    x = numpy.array([60000, 60000, 30000, 40000], "float16")
    assert avg_pool(x[:2], 2) == 60000 and lp_pool(x[2:], 2) == numpy.float16(50000)


@pytest.mark.parametrize(
    ("shape", "axes"), [((10**7,), 0), ((3163, 3163), (0, 1)), ((10**6, 3), 0), ((3, 10**6), 1)]
)
def test_a_long_float32_mean_is_good_to_1e_6(shape, axes):
    noise = numpy.random.default_rng(0).random(shape, "float32")
    for x in (noise, numpy.full(shape, 0.1, "float32")):
        expected = x.mean(axes, "float64", keepdims=True)
        numpy.testing.assert_allclose(poolkit.adaptive_avg_pool(x, 1, axes=axes), expected, 1e-6)


def on_target(target, pool, x):
    return run_on(Cpu(target), Forward(problem_of(pool, x)), x)[0]


@pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")
@pytest.mark.parametrize("target", runnable(), ids=lambda target: target.name)
@pytest.mark.parametrize("half", HALVES, ids=str)
class TestEvery16BitPattern:
    @pytest.fixture
    def patterns(self, half):
        return numpy.arange(1 << 16, dtype="uint16").view(half)

    def test_widens_exactly(self, target, patterns):
        wide = on_target(target, Pool("sum", 1, dtype="float32"), patterns)
        equal(wide, patterns.astype("float32"))

    def test_compares_as_its_number(self, target, patterns):
        others = [numpy.roll(patterns, 1), numpy.random.default_rng(0).permutation(patterns)]
        x = numpy.stack([numpy.tile(patterns, 2), numpy.concatenate(others)])
        for kind, nan, expected in [
            ("max", "propagate", numpy.maximum),
            ("min", "propagate", numpy.minimum),
            ("max", "skip", numpy.fmax),
        ]:
            y = on_target(target, Pool(kind, 2, axes=0, nan=nan), x)
            numbers = x.astype("float64") + 0  # quiets the signalling NaNs, which fmax keeps
            equal(y[0].astype("float64"), expected(*numbers))

    @pytest.mark.parametrize("source", ["float32", "float64"])
    def test_is_reached_by_rounding_once_to_even(self, target, half, patterns, source):
        infinity = int(numpy.array(INF, half).view("uint16"))
        below = numpy.arange(infinity)
        numbers = patterns[:infinity].astype("float64")
        gaps = numpy.diff(numbers)
        ties = (numbers + numpy.append(gaps, gaps[-1]) / 2).astype(source)
        x = [numbers, numpy.nextafter(ties, 0), ties, numpy.nextafter(ties, INF), [INF, 3.4e38]]
        bits = numpy.concatenate([below, below, below + below % 2, below + 1, [infinity] * 2])
        x, expected = numpy.concatenate(x).astype(source), patterns[bits].astype("float64")
        y = on_target(target, Pool("sum", 1, dtype=half), numpy.r_[x, -x, x[:1] * NAN])
        equal(y.astype("float64"), numpy.r_[expected, -expected, NAN])


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (Pool("avg", (3, 3), 2, 1), (4, 16, 120, 120)),
        (Pool("max", (3, 3), 1, 1), (4, 16, 120, 120)),
        (Pool("avg", (31, 31), 1, 15), (900, 1000)),
        (Pool("lp", output_size=(1, 1)), (1500, 1500)),
    ],
    ids=str,
)
def test_the_number_of_threads_changes_no_bit(pool, shape):
    x = numpy.random.default_rng(0).normal(size=shape).astype("float32")
    results = set()
    try:
        for count in (1, 2, 3, 7):
            poolkit.set_num_threads(count)
            y, backward = pool.vjp(x)
            results.add(y.tobytes() + backward(y).tobytes())
    finally:
        poolkit.set_num_threads(None)
    assert len(results) == 1


@pytest.mark.parametrize("p", [0.25, 1.5, 1.7, 2.5, 3, 4.9])
def test_float32_norms_and_gradients_are_right_to_their_last_bits(p):
    x = numpy.exp2(numpy.random.default_rng(0).uniform(-145, 120, 4000)).astype("float32")
    x[1::2] = x[::2] * numpy.linspace(-1, 0.9, 2000, dtype="float32")
    y, backward = poolkit.Pool("lp", 2, p=p).vjp(x)
    pairs = x.astype("float64").reshape(-1, 2)
    norms = (abs(pairs) ** p).sum(1, keepdims=True) ** (1 / p)
    with numpy.errstate(divide="ignore"):
        slopes = numpy.where(pairs == 0, 0, (abs(pairs) / norms) ** (p - 1)) * numpy.sign(pairs)
    numpy.testing.assert_allclose(y, norms[:, 0], rtol=7e-8, atol=1e-45)
    numpy.testing.assert_allclose(backward(numpy.ones_like(y)), slopes.ravel(), rtol=7e-8)


def test_float64_squares_keep_their_accuracy_at_every_magnitude():
    exponents = numpy.arange(-1074, 1023, 0.37)
    x = numpy.stack([numpy.exp2(exponents), -numpy.exp2(exponents - exponents % 7)], axis=1)
    y = poolkit.lp_pool(x, 2, axes=1)[:, 0]
    numpy.testing.assert_allclose(y, numpy.hypot(*x.T), rtol=4e-16, atol=5e-324)
    odd = numpy.array([1e300, numpy.nan, numpy.inf, 1e-300, 1e-300, numpy.nan, 0, 0])
    numpy.testing.assert_array_equal(poolkit.lp_pool(odd, 2), [numpy.nan, numpy.inf, numpy.nan, 0])


@pytest.mark.parametrize(("p", "stride", "passes"), [(1.7, 1, 2), (1.7, 3, 1), (2, 1, 1)])
def test_overlapping_windows_raise_each_element_to_a_fractional_power_once(p, stride, passes):
    x = numpy.random.default_rng(0).normal(size=(2, 30, 40)).astype("float32")
    pool = poolkit.Pool("lp", (3, 3), stride, "same", p=p)
    assert pool.explain(x).count("\npass ") == passes
    powers = poolkit.sum_pool(abs(x).astype("float64") ** p, (3, 3), stride, "same")
    numpy.testing.assert_allclose(pool(x), powers ** (1 / p), rtol=1e-7)
