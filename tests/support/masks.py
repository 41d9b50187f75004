"""Seeded random borders, masks and counts, and the check of such a job against the reference."""

import math
import random
from dataclasses import replace

import numpy

from poolkit import _reference
from poolkit._problem.borders import MODES
from poolkit._problem.dtypes import BOOL, mean_dtype
from poolkit._problem.jobs import Backward, Forward, Indices, Select, Spec
from poolkit._problem.prologue import FusedForward, Prologue

from . import cases
from .checks import assert_same

KINDS = [*cases.KINDS, "var", "std"]


def draw(seed, kind, bordered, counted, **options):
    """A case with borders, or with a mask or a least count, or with both."""
    rng, spreads = random.Random(seed), kind in ("var", "std")
    case = cases.draw(seed, "sum" if spreads else kind, **options)
    problem = case.problem
    reduction = replace(problem.reduction, kind=kind, finite=False, all_ties=False, truncate=False)
    if spreads:
        reduction = replace(reduction, ddof=rng.choice([0, 0, 1, 2]))
        problem = replace(problem, result=mean_dtype(problem.dtype))
    # No front with borders keeps a window that starts past the padding.
    reach = [a.regular and a.start(a.out - 1) < a.size + a.after for a in problem.axes]
    if bordered and all(reach):
        borders = [rng.choice([*MODES, *MODES, None]) for _ in problem.axes]
        problem = replace(problem, borders=tuple(borders) if any(borders) else ())
        reduction = replace(reduction, cval=rng.choice([0, 1]))
    if counted:
        least = rng.choice([0, 0, 1, 2, (problem.volume + 1) // 2])
        empty = rng.choice([None, 1]) if problem.result.is_float or not least else 1
        masked = rng.random() < 0.7 or not least
        reduction = replace(reduction, masked=masked, min_count=least, empty=empty)
    return replace(case, problem=replace(problem, reduction=reduction))


def mask_for(seed, shape):
    """Booleans that are often broadcast, and may be nearly all true or nearly all false."""
    rng = random.Random(seed)
    shape = [1 if rng.random() < 0.25 else size for size in shape]
    return numpy.random.default_rng(seed).random(shape) < rng.choice([0.1, 0.5, 0.5, 0.95])


def job_of(problem, where, indices=None, train=True):
    plain = Forward(problem, indices, train)
    if not problem.reduction.masked:
        return plain
    return FusedForward.of(plain, Prologue.of(None, [Spec("where", where.shape, BOOL)], problem))


def check(bench):
    """Run a bench's case forward and backward. Give the schedules used."""
    problem, seed, rng = bench.case.problem, bench.case.seed, bench.rng
    x = cases.values(seed, problem.shape, problem.dtype, special=rng.random() < 0.4)
    where, masked = mask_for(seed, problem.shape), problem.reduction.masked
    selects = problem.reduction.kind in ("max", "min")
    train = problem.dtype.is_float and problem.result.is_float
    job = job_of(problem, where, Indices() if selects and rng.random() < 0.5 else None, train)
    inputs = [x, where] if masked else [x]
    outputs = bench.run(job, *inputs)
    assert_same(outputs[0], _reference.forward(problem, x, where), exact=selects)
    if job.indices:
        assert_same(outputs[1], _reference.indices(problem, x, where=where))
    if not train:
        return bench.ran
    dy = cases.values(seed + 1, problem.out_shape, problem.result)
    gradient = job.gradient() if masked else Backward(problem)
    kept = job.kept(gradient, [*inputs, *outputs]) if masked else job.residuals(x, outputs)
    assert_same(bench.run(gradient, dy, *kept)[0], _reference.backward(problem, x, dy, where))
    if selects and not masked and x.size:
        tangent = cases.values(seed + 2, problem.shape, problem.dtype)
        found = _reference.indices(problem, x).reshape(*problem.shape[:2], -1)
        picked = numpy.take_along_axis(tangent.reshape(*problem.shape[:2], -1), found, -1)
        expected = numpy.where(found < 0, 0, picked).reshape(problem.out_shape)
        assert_same(bench.run(Select(problem), tangent, *kept)[0], expected, exact=True)
    return bench.ran


def is_quick(case, most=6000):
    """Whether the reference, which takes a masked plane at a time, is soon done with the case."""
    problem = case.problem
    planes = math.prod(problem.shape[:2]) if problem.counts else 1
    return planes * math.prod(problem.out_shape[2:]) <= most
