"""`Pool.explain`, and the one cache of plans behind it."""

import re

import numpy
import pytest

import poolkit
from poolkit import _plan, cudnn

STEM = poolkit.Pool("max", (3, 3), 2, 1)
X = numpy.zeros((2, 8, 112, 112), "float32")


def test_the_short_text_comes_before_the_reasons():
    short, reasons = STEM.explain(X).split("\n\n")
    assert re.search(r"\npass 1: rows .*, rule extremum\n  tile .* \d+ lanes, grid \d", short)
    assert "declined" not in short and "  slabs declined: " in reasons


def test_backward_explains_a_training_step():
    short, reasons = STEM.explain(X, backward=True).split("\n\n")
    forward, backward = short.split("\nbackward:\n")
    assert "(16 x 112 x 112 -> 16 x 56 x 56), rule extremum" in forward
    assert "(16 x 56 x 56 -> 16 x 112 x 112), rule max_backward" in backward
    assert "for backward pass 1:" in reasons


@pytest.mark.parametrize(("code", "sign"), [("llvm", "define "), ("ASM", ".globl")])
def test_code_is_named_by_its_schedule_and_rule(code, sign):
    text = STEM.explain(X, backward=True, code=code)
    assert text.startswith(STEM.explain(X, backward=True))
    symbols = re.findall(rf"{sign}.*?(poolkit_\w+)", text)
    assert symbols == ["poolkit_rows_extremum", "poolkit_rows_max_backward"]


@pytest.mark.gpu
def test_a_gpus_assembly_is_ptx():
    text = STEM.explain(pytest.importorskip("cupy").zeros((64, 64, 112, 112), "f"), code="asm")
    assert ".entry poolkit_shared_extremum" in text and " blocks x " in text


def test_wrong_arguments_are_named():
    with pytest.raises(ValueError, match=r"code is 'ptx'.*llvm"):
        STEM.explain(X, code="ptx")
    with pytest.raises(TypeError, match="only floats have gradients"):
        STEM.explain(X.astype("uint8"), backward=True)


def test_a_job_is_planned_once_whichever_fronts_ask(monkeypatch):
    planned, make = [], _plan.Plan
    monkeypatch.setattr(_plan, "Plan", lambda *values: planned.append(values) or make(*values))
    x = numpy.ones((2, 3, 14, 26), "float32")
    y = poolkit.avg_pool(x, (2, 2))
    poolkit.Pool("avg", 2, axes=(2, 3))(x, out=y)
    poolkit.Pool("avg", (2, 2), 2).explain(x)
    descriptors = [cudnn.TensorDescriptor("float", array.shape).bind(array) for array in (x, y)]
    mode = "average_count_exclude_padding"
    cudnn.PoolingDescriptor(mode, 1, (2, 2), 0, 2).forward(cudnn.Handle("cpu"), *descriptors)
    assert len(planned) == 1
