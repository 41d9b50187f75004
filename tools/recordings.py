"""What the record_*.py scripts share. They run in old environments, down to Python 3.6."""

import gzip
import json
import math
import pathlib

import numpy

DATA = pathlib.Path(__file__).resolve().parent.parent / "tests" / "data"


def values(rng, shape, dtype="float32", special=()):
    """Quarters, so few that windows hold ties, and here and there one of `special`."""
    drawn = [
        rng.choice(special) if special and rng.random() < 0.12 else rng.randint(-8, 8) / 4
        for _ in range(int(numpy.prod(shape)))
    ]
    return numpy.array(drawn, dtype).reshape(shape)


def _encoded(array):
    data = [n if math.isfinite(n) else str(n) for n in array.ravel().tolist()]
    return {"dtype": array.dtype.name, "shape": array.shape, "data": data}


def save(framework, version, cases):
    """The same cases give the same bytes."""
    text = json.dumps(
        {"framework": framework, "version": version, "cases": cases},
        default=_encoded,
        separators=(",", ":"),
        sort_keys=True,
    )
    path = DATA / (framework + "_answers.json.gz")
    with gzip.GzipFile(str(path), "wb", mtime=0) as file:
        file.write(text.encode())
    print(len(cases), "cases in", path)
