"""Seeded random prologues, and the check of a fused job against the reference."""

import random
from dataclasses import replace

import numpy

from poolkit import _reference
from poolkit._problem.dtypes import FLOAT32
from poolkit._problem.jobs import Indices, Spec
from poolkit._problem.prologue import ACTIVATIONS, FusedForward, Prologue

from . import cases
from .checks import TOLERANCE, assert_same

SMOOTH = ("silu", "sigmoid", "tanh", "elu")


def draw(seed, shape, dims, dtype):
    """An activation's name, and the operands by name. Their products with x's values are exact."""
    rng = random.Random(seed)
    activation = rng.choice([None, "relu", "relu", *ACTIVATIONS])
    names = rng.choice([("scale", "shift")] * 4 + [("scale",), ("shift",), ()])
    if not (activation or names):
        activation = "relu"
    per_channel, operands = rng.random() < 0.7, {}
    for number, name in enumerate(names):
        varies = [1] if per_channel else [dim for dim in range(len(shape)) if rng.random() < 0.5]
        sizes = [n if dim in varies and dim not in dims else 1 for dim, n in enumerate(shape)]
        kind = rng.choice([dtype, dtype, FLOAT32, rng.choice(cases.FLOATS)])
        # A steep activation would make ties of its own, which rounding then decides.
        factor = 0.5 if activation in SMOOTH else 2
        values = cases.values(seed + 10 + number, sizes, kind)
        operands[name] = (values.astype("float64") * factor).astype(kind.numpy)
    return activation, operands


def assert_near(actual, expected, dtype, size=1.0):
    """Within the rounding of `dtype` or of their own type, for terms that add up to `size`."""
    tolerance = max(TOLERANCE[dtype.name], TOLERANCE[actual.dtype.name])
    with numpy.errstate(all="ignore"):
        expected = numpy.asarray(expected, "float64").reshape(actual.shape)
        finite = abs(expected[numpy.isfinite(expected)]).max(initial=1)
        rounded = expected.astype(actual.dtype).astype("float64")
        expected = numpy.where(numpy.isfinite(rounded), expected, rounded)
        bound = 4 * tolerance * max(finite, size)
        numpy.testing.assert_allclose(actual.astype("float64"), expected, rtol=0, atol=bound)


def check_results(problem, activation, x, operands, y, indices=None):
    pooled = _reference.prologue(x, **operands, activation=activation)
    expected = _reference.forward(problem, pooled)
    if activation in SMOOTH:
        assert_near(y, expected, problem.dtype)
    else:
        assert_same(y, expected, exact=problem.reduction.kind in ("max", "min"))
    if indices is not None:
        assert_same(indices, _reference.indices(problem, pooled))


def check_gradients(problem, activation, x, operands, dy, dx, of_operands):
    pooled = _reference.prologue(x, **operands, activation=activation)
    gradient = _reference.backward(problem, pooled, dy)
    expected = _reference.prologue_backward(gradient, x, **operands, activation=activation)
    assert dx.dtype == x.dtype
    terms = abs(gradient.astype("float64"))
    # Rounded shares of dy may or may not cancel, and against inf or NaN that decides everything.
    inexact = problem.reduction.kind in ("avg", "lp") and not problem.reduction.skip_nan
    inexact |= problem.reduction.kind == "avg" and bool(numpy.isinf(x.astype("float64")).any())
    unsure = ~numpy.isfinite(x.astype("float64")) & (terms < 1e-3) & inexact
    assert_near(
        numpy.where(unsure, numpy.zeros_like(dx), dx),
        numpy.where(unsure, 0, expected[0]),
        problem.dtype,
    )
    size = numpy.sqrt((terms[numpy.isfinite(terms)] ** 2).sum())
    for name, actual in of_operands.items():
        assert (actual.shape, actual.dtype) == (operands[name].shape, operands[name].dtype)
        sure = _reference.prologue_backward(unsure, unsure, shift=operands[name])[2] == 0
        wanted = expected[1 if name == "scale" else 2]
        assert_near(actual[sure], wanted[sure], problem.dtype, size)


def trainable(case):
    """The case with a float result, and without the rules that only other fronts have."""
    problem = case.problem
    reduction = replace(problem.reduction, truncate=False)
    result = problem.result if problem.result.is_float else problem.dtype
    return replace(case, problem=replace(problem, reduction=reduction, result=result))


def job_of(problem, activation, operands, indices=None, train=True):
    specs = [
        Spec(name, array.shape, next(each for each in cases.FLOATS if each.numpy == array.dtype))
        for name, array in operands.items()
    ]
    return FusedForward(problem, indices, train, prologue=Prologue.of(activation, specs, problem))


def check(bench):
    """Run a bench's case with a random prologue, forward and backward. Give the schedules used."""
    problem, seed, rng = bench.case.problem, bench.case.seed, bench.rng
    activation, operands = draw(seed, problem.shape, problem.dims, problem.dtype)
    x = cases.values(seed, problem.shape, problem.dtype, special=rng.random() < 0.3)
    with_indices = problem.reduction.kind in ("max", "min") and rng.random() < 0.3
    train = rng.random() < 0.75 and x.size > 0
    job = job_of(problem, activation, operands, Indices() if with_indices else None, train)
    inputs = [x, *operands.values()]
    outputs = bench.run(job, *inputs)
    check_results(problem, activation, x, operands, *outputs[: 1 + with_indices])
    if train:
        gradient = job.gradient(of_operands=rng.random() < 0.7)
        dy = cases.values(seed + 1, problem.out_shape, problem.result)
        dx, *others = bench.run(gradient, dy, *job.kept(gradient, [*inputs, *outputs]))
        of_operands = dict(zip(operands, others, strict=gradient.of_operands))
        check_gradients(problem, activation, x, operands, dy, dx, of_operands)
    return bench.ran
