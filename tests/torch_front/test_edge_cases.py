"""Inputs of the kinds that break other libraries, PyTorch among them."""

import json
import math
from pathlib import Path

import pytest
import torch

from poolkit.torch import functional

CASES = json.loads((Path(__file__).parents[1] / "data" / "edge_cases.json").read_text())


def tensor(values, shape, dtype):
    if isinstance(values, dict):
        values = values.get("values", [values.get("fill")] * math.prod(shape))
    numbers = [float(value) if isinstance(value, str) else value for value in values]
    return torch.tensor(numbers, dtype=dtype).view(shape)


def laid_out(x, layout):
    if layout == "channels_last":
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.repeat_interleave(2, -1)[..., ::2] if layout == "strided" else x


def test_every_case_is_here():
    assert len(CASES) == 33
    assert sum("error" in case["expect"] for case in CASES) == 6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, device):
    function, expect, options = (
        getattr(functional, case["fn"]),
        case["expect"],
        dict(case["kwargs"]),
    )
    shape, dtype = case["x"]["shape"], getattr(torch, case["x"]["dtype"])
    x = laid_out(tensor(case["x"], shape, dtype).to(device), case["layout"])
    if "indices" in options:
        options["indices"] = tensor(options["indices"], shape, torch.int64).to(device)
    if "error" in expect:
        with pytest.raises(ZeroDivisionError if "lp" in case["fn"] else RuntimeError):
            function(x, **options)
        return

    def check(actual, name, shape, dtype):
        expected = tensor(expect[name], shape, dtype).to(device)
        torch.testing.assert_close(actual, expected, equal_nan=True)

    check(function(x, **options), "y", expect["shape"], dtype)
    if "indices" in expect:
        check(
            function(x, **options, return_indices=True)[1], "indices", expect["shape"], torch.int64
        )
    if "dx" in expect:
        y = function(x.requires_grad_(), **options)
        check(torch.autograd.grad(y.sum(), x)[0], "dx", shape, dtype)
