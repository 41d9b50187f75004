"""More than 2**31 elements on the CPU. Pages of zeros that are only read take no memory."""

import re
from pathlib import Path

import numpy
import pytest

from poolkit import max_pool

SIZE = 2**31 + 2**20


@pytest.fixture
def marked():
    """Zeros, but for values in different windows at both ends and around 2**31."""
    accounts = Path("/proc/meminfo")
    found = accounts.exists() and re.search(r"MemAvailable:\s*(\d+)", accounts.read_text())
    if not found or int(found[1]) < 6 << 20:
        pytest.skip("needs 6 GiB of free memory, by Linux's accounts")
    x, places = numpy.zeros(SIZE, "uint8"), [5, 2**31 - 1, 2**31 + 777, SIZE - 2]
    x[places] = values = [1, 200, 3, 255]
    return x, places, values


@pytest.mark.parametrize(
    ("shape", "window"),
    [((SIZE,), (512,)), ((SIZE >> 14, 1 << 14), (16, 32))],
    ids=["row", "plane"],
)
def test_values_and_indices(marked, shape, window):
    x, places, values = marked
    y, indices = max_pool(x.reshape(shape), window, return_indices=True)
    assert (max_pool(x.reshape(shape), window) == y).all()
    assert (y[y > 0].tolist(), indices[y > 0].tolist()) == (values, places)
    firsts = numpy.ravel_multi_index(numpy.ix_(*map(range, [0] * 2, shape, window)), shape)
    assert (indices == firsts)[y == 0].all()


def test_an_output_as_large(marked):
    x, places, values = marked
    y = max_pool(x, 2, stride=1)
    assert y.shape == (SIZE - 1,) and numpy.count_nonzero(y) == 2 * len(places)
    assert [y[place - 1 : place + 1].tolist() for place in places] == [[n, n] for n in values]
