"""What the real frameworks answered; tools/record_*.py wrote it."""

import gzip
import json
import pathlib

import numpy

DATA = pathlib.Path(__file__).parent.parent / "data"


def _decoded(fields):
    if fields.keys() != {"dtype", "shape", "data"}:
        return fields
    array = numpy.array(list(map(float, fields["data"])), fields["dtype"]).reshape(fields["shape"])
    array.flags.writeable = False
    return array


def cases_of(framework):
    with gzip.open(DATA / f"{framework}_answers.json.gz") as file:
        return json.load(file, object_hook=_decoded)["cases"]
