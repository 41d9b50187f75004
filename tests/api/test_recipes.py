"""Both sides of every row of the manual's recipes."""

import math
import re
from pathlib import Path

import numpy
import pytest

import poolkit
from poolkit._problem.borders import MODES

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
OURS = {"numpy": numpy, "math": math} | {name: getattr(poolkit, name) for name in poolkit.__all__}


def rows(heading):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^\| `(.+?)` \| `(.+?)` \|$", section, re.MULTILINE)


def check(row, **names):
    theirs, ours = (eval(side, names | OURS) for side in row)
    numpy.testing.assert_allclose(
        ours, theirs, rtol=1e-9, atol=1e-12, err_msg=str(names.get("mode"))
    )


def noise(*shape):
    return numpy.random.default_rng(0).standard_normal(shape)


def test_every_row_is_run():
    counts = [len(rows(each)) for each in ("SciPy", "scikit-image", "pandas", "Text models")]
    assert all(counts) and sum(counts) == PAGE.count("\n| `")


@pytest.mark.parametrize("row", rows("SciPy"), ids=lambda row: row[0])
def test_scipy(row):
    ndimage = vars(pytest.importorskip("scipy.ndimage"))
    # The window is even along the first axis, and longer than the second.
    sizes = {"x": noise(11, 3), "size": (4, 5), "origin": (-1, 2)}
    for mode in MODES if "generic" in row[0] else [*MODES, ("nearest", "wrap")]:
        check(row, **ndimage, **sizes, mode=mode, cval=0.5)


@pytest.mark.parametrize("row", rows("scikit-image"), ids=lambda row: row[0])
def test_scikit_image(row):
    x = noise(11, 14)
    x[4, 5] = math.nan if "nan" in row[0] else 0
    check(row, block_reduce=pytest.importorskip("skimage.measure").block_reduce, x=x, block=(3, 4))


@pytest.mark.parametrize("row", rows("pandas"), ids=lambda row: row[0])
def test_pandas(row):
    x = noise(200)
    x[[0, 7, 8, 30]], x[100:150] = math.nan, math.nan
    for n, m in (4, 1), (41, 20):
        check(row, series=pytest.importorskip("pandas").Series(x), x=x, n=n, m=m)


@pytest.mark.parametrize("row", rows("Text models"), ids=lambda row: row[0])
def test_text_models(row):
    check(row, x=noise(3, 5, 8), mask=(numpy.arange(5) < numpy.array([[5], [2], [0]]))[..., None])
