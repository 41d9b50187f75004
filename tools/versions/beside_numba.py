"""Numba and poolkit compile in turns through one llvmlite, and must agree.

The argument names which of them goes first, since each sets up LLVM on its first use.
"""

import importlib
import os
import sys
import tempfile

import numpy


def window_maxima(x, window):
    y = numpy.empty(len(x) // window, x.dtype)
    for number in range(len(y)):
        y[number] = x[number * window : (number + 1) * window].max()
    return y


def by_numba(x, window):
    return importlib.import_module("numba").njit(window_maxima)(x, window)


def by_poolkit(x, window):
    return importlib.import_module("poolkit").max_pool(x, window)


def main(first):
    turns = {"numba": [by_numba, by_poolkit], "poolkit": [by_poolkit, by_numba]}[first]
    for window, dtype in enumerate(["float32", "float64", "uint8", "int64"], 2):
        x = numpy.random.default_rng(window).integers(0, 200, 60_000).astype(dtype)
        for pool in turns:
            expected = x.reshape(-1, window).max(1)
            numpy.testing.assert_array_equal(pool(x, window), expected, strict=True)
    print(f"Numba and poolkit agree, with {first} first")


if __name__ == "__main__":
    # Kernels from the disk would leave LLVM unused.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["POOLKIT_CACHE_DIR"] = folder
        main(sys.argv[1])
