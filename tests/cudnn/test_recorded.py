"""Every answer that was recorded from cuDNN 9.19."""

import numpy
import pytest
from support.descriptors import ANSWERS, Runner, check_row, expect, situation

from poolkit import cudnn
from poolkit.cudnn import api

ROWS = ANSWERS["pooling"] + ANSWERS["activation"]
SETTERS = [row for row in ANSWERS["calls"] if "args" in row]
SITUATIONS = [row for row in ANSWERS["calls"] if "situation" in row]


def label(row):
    return "-".join(str(row[key]) for key in ("tag", "mode", "dtype", "call") if key in row)


def test_no_row_is_left_out():
    assert ANSWERS["cudnn_version"] == api.getVersion()
    assert (len(ANSWERS["pooling"]), len(ANSWERS["activation"])) == (408, 75)
    assert (len(SETTERS), len(SITUATIONS), len(ANSWERS["calls"])) == (54, 10, 64)
    assert sum("dx" in row for row in ROWS) == 369 + 65


@pytest.mark.parametrize("addresses", [False, True], ids=["arrays", "addresses"])
@pytest.mark.parametrize("row", ROWS, ids=label)
def test_results(row, addresses):
    assert check_row(row, Runner(addresses=addresses)) == 1 + ("dx" in row)


@pytest.mark.gpu
def test_results_through_nvidias_library():
    run = Runner("cuda", "cudnn")
    assert sum(check_row(row, run) for row in ROWS) == 483 + 434


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 80, 5))
def test_a_fifth_of_the_results_on_a_gpu(first):
    run, rows = Runner("cuda", addresses=first % 2), ROWS[first::80]
    assert sum(check_row(row, run) for row in rows) >= len(rows) >= 6


@pytest.mark.parametrize("row", SETTERS, ids=label)
def test_setters(row):
    kind = next(k for k in ("Tensor", "Filter", "Pooling", "Activation") if k in row["call"])
    with getattr(cudnn, f"{kind}Descriptor")() as descriptor:
        with expect(row["status"]):
            getattr(api, row["call"].replace("cudnnSet", "set"))(descriptor.value, *row["args"])
        assert descriptor.is_initialized == row["status"].endswith("SUCCESS")
        if "dims" in row:
            _, rank, dims, strides = api.getTensorNdDescriptor(descriptor.value, 8)
            assert (rank, [*dims], [*strides]) == (len(row["dims"]), row["dims"], row["strides"])
            assert api.getTensorSizeInBytes(descriptor.value) == row["size_in_bytes"]


@pytest.mark.parametrize("row", SITUATIONS, ids=lambda row: f"{row['call']}: {row['situation']}")
def test_situations(row):
    x = numpy.arange(-48.0, 48.0, dtype="float32").reshape(2, 3, 4, 4)
    if row["call"] == "cudnnPoolingForward":
        layer, right = cudnn.PoolingDescriptor("max", 1, (2, 2), 0, 2), x[..., 1::2, 1::2].copy()
    else:
        layer, right = cudnn.ActivationDescriptor("relu"), x.clip(0)
    y = numpy.full_like(right, 7)
    x, y = situation(row["situation"], x, y)
    with expect(row["status"]):
        layer.forward(cudnn.Handle(), x, y)
    assert (y == (right if row["status"].endswith("SUCCESS") else 7)).all()
