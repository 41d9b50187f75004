"""The same answers as scikit-image and SciPy, written as the manual's table writes them."""

import math

import numpy
import pytest
from api.common import equal

from poolkit import avg_pool, max_pool, min_pool, sum_pool

ndimage = pytest.importorskip("scipy.ndimage")
data = pytest.importorskip("skimage.data")
block_reduce = pytest.importorskip("skimage.measure").block_reduce


@pytest.fixture(scope="module")
def photo():
    return data.astronaut()[100:201, 150:283]


@pytest.mark.parametrize("block", [(2, 2, 1), (3, 2, 3), (16, 16, 3)])
def test_block_reduce(photo, block):
    equal(max_pool(photo, block, ceil_mode=True), block_reduce(photo, block, numpy.max))
    equal(min_pool(photo, block, ceil_mode=True), block_reduce(photo, block, numpy.min, cval=255))
    equal(sum_pool(photo, block, ceil_mode=True), block_reduce(photo, block, numpy.sum))
    mean = avg_pool(photo, block, ceil_mode=True, divisor=math.prod(block), dtype="float64")
    numpy.testing.assert_allclose(mean, block_reduce(photo, block, numpy.mean), 1e-14)


def test_block_reduce_that_skips_nan(photo):
    x = numpy.where(numpy.random.default_rng(0).random(photo.shape) < 0.1, numpy.nan, photo)
    expected = block_reduce(x, (4, 4, 3), numpy.nanmean, cval=numpy.nan)
    numpy.testing.assert_allclose(avg_pool(x, (4, 4, 3), ceil_mode=True, nan="skip"), expected)


@pytest.mark.parametrize("size", [(3, 3, 1), (4, 7, 1), (31, 31, 1), (101, 2, 3)])
def test_ndimage_filters(photo, size):
    for mode in ("reflect", "nearest"):
        equal(
            max_pool(photo, size, 1, "same_lower"), ndimage.maximum_filter(photo, size, mode=mode)
        )
        equal(
            min_pool(photo, size, 1, "same_lower"), ndimage.minimum_filter(photo, size, mode=mode)
        )
    x = photo.astype("float64")
    mean = avg_pool(x, size, 1, "same_lower", count_include_pad=True)
    numpy.testing.assert_allclose(
        mean, ndimage.uniform_filter(x, size, mode="constant"), atol=1e-10
    )


def test_binary_morphology(photo):
    mask, square = photo[..., 0] > 150, numpy.ones((5, 5))
    equal(max_pool(mask, 5, 1, "same"), ndimage.binary_dilation(mask, square))
    equal(min_pool(mask, 5, 1, "same"), ndimage.binary_erosion(mask, square, border_value=1))
