"""A reduction is one row of the table and its rules, and no other kind is taken for a sum."""

from dataclasses import dataclass

import numpy
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from poolkit import Pool, _reference
from poolkit._ir.convert import arithmetic, widen
from poolkit._plan.reductions import Lowering
from poolkit._problem.axis import Windows
from poolkit._problem.dtypes import FLOAT32, DType, mean_dtype
from poolkit._problem.kinds import KINDS, Kind
from poolkit._problem.problem import Problem, Reduction
from poolkit._stencil.rule import Output, Rule, pointwise, source


@dataclass(frozen=True)
class Polynomial(Rule):
    """The sum of x + x**2 + x**3, with a field of the state for each power."""

    dtype: DType
    output: Output

    @property
    def operands(self):
        return source("x", self.dtype), self.output.operand

    @property
    def state(self):
        return (arithmetic(self.dtype),) * 3

    def read(self, site):
        x = widen(site.load("x"), self.dtype)
        return x, x * x, x * x * x

    def finish(self, state, site):
        return self.output.write(state[0] + state[1] + state[2], site)


@dataclass(frozen=True)
class PolynomialGradient(Rule):
    dtype: DType
    output: Output

    @property
    def operands(self):
        return source("dy", self.dtype), pointwise("x", self.dtype), self.output.operand

    @property
    def state(self):
        return (arithmetic(self.dtype),)

    def read(self, site):
        return (widen(site.load("dy"), self.dtype),)

    def finish(self, state, site):
        x = widen(site.load("x"), self.dtype)
        return self.output.write(state[0] * (x * x * 3.0 + x * 2.0 + 1.0), site)


def gradient(job, program, buffers):
    dtype = job.problem.dtype
    rule = PolynomialGradient(dtype, Output("dx", dtype, job.blend))
    program.backward(rule, job.problem, **buffers)


@pytest.fixture
def polynomial(monkeypatch):
    lowering = Lowering(lambda problem, output, _: Polynomial(problem.dtype, output), gradient)
    row = Kind(options=(), result=mean_dtype, residual=lambda _: "input", lowering=lambda: lowering)
    monkeypatch.setitem(KINDS, "polynomial", row)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (15, 1)])
def test_a_new_row_runs_forward_and_backward(polynomial, window, stride):
    rng = numpy.random.default_rng(0)
    x = rng.integers(-3, 4, (2, 40, 41)).astype("float32")
    y, backward = Pool("polynomial", (window, window), stride).vjp(x)
    windows = sliding_window_view(x + x**2 + x**3, (window, window), (1, 2))
    numpy.testing.assert_array_equal(y, windows[:, ::stride, ::stride].sum((3, 4)))

    dy = rng.integers(-3, 4, y.shape).astype("float32")
    spread = numpy.zeros_like(x)
    for row, column in numpy.ndindex(y.shape[1:]):
        top, left = row * stride, column * stride
        spread[:, top : top + window, left : left + window] += dy[:, row, column, None, None]
    numpy.testing.assert_array_equal(backward(dy), spread * (1 + 2 * x + 3 * x**2))


def test_a_new_row_takes_only_its_own_options(polynomial):
    with pytest.raises(ValueError, match="but polynomial pooling does not take it"):
        Pool("polynomial", 2, p=3)


def test_aligning_three_fields_of_state_does_not_slice_a_pass(polynomial, monkeypatch):
    monkeypatch.setattr("poolkit._cpu.schedules.bands.MOST_WORKSPACE", 0)  # or it takes both passes
    # Each field is 16 bytes past a multiple of the alignment, and all are over a MiB.
    x = numpy.zeros((322, 322), "float32")
    text = Pool("polynomial", (31, 31), 1, 15).explain(x)
    assert "pass 2:" in text and "pass 3:" not in text


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="kind is 'polynomial', but must be one of max, min"):
        Reduction("polynomial")


def test_the_reference_refuses_a_kind_that_it_does_not_define(polynomial):
    problem = Problem((4,), (0,), (Windows(4, 2, 2, 2),), Reduction("polynomial"), FLOAT32, FLOAT32)
    x = numpy.ones(4, "float32")
    with pytest.raises(NotImplementedError, match="polynomial"):
        _reference.forward(problem, x)
    with pytest.raises(NotImplementedError, match="polynomial"):
        _reference.backward(problem, x, x[:2])


def test_pytorch_trains_a_new_row_and_refuses_the_derivative_that_it_lacks(polynomial):
    torch = pytest.importorskip("torch")
    pool, x = Pool("polynomial", 2), torch.arange(4.0, requires_grad=True)
    pool(x).sum().backward()
    assert x.grad.tolist() == [1, 6, 17, 34]
    with pytest.raises(NotImplementedError, match="polynomial pooling has no forward derivative"):
        torch.func.jvp(pool, (x.detach(),), (x.detach(),))
