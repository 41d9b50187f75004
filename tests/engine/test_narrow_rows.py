"""What a CPU does for planes whose rows, or whose bins, hold few vectors."""

import itertools
import os
import random
from dataclasses import replace

import pytest
from support import cases
from support.checks import Bench

from poolkit._cpu import device as cpu
from poolkit._cpu.targets import runnable
from poolkit._problem.axis import Bins, padded_windows
from poolkit._problem.dtypes import FLOAT32
from poolkit._problem.problem import Problem, Reduction

CASES = int(os.environ.get("POOLKIT_TEST_CASES", 24))


def with_axes(seed, planes, axes, kind=None, dtype=None):
    """A drawn reduction and dtype, over those planes with channels first."""
    drawn, rank = cases.draw(seed, kind, dtype), 2 + len(axes)
    shape = (*planes, *[axis.size for axis in axes])
    problem = replace(drawn.problem, shape=shape, dims=tuple(range(2, rank)), axes=tuple(axes))
    return replace(drawn, problem=problem, order=tuple(range(rank)))


def check_those_with(feature, draw):
    """Check the first cases that have a step with that feature, on each instruction set in turn."""
    ran = 0
    for seed in range(20 * CASES):
        case, device = draw(seed), cpu.Cpu(runnable()[seed % len(runnable())])
        if any(map(feature, Bench(case, device).steps())):
            Bench(case, device, shared=ran % 2 == 0).check()
            ran += 1
        if ran == CASES:
            break
    assert ran == CASES


def is_stacked(step):
    return getattr(step.kernel, "stack", 0) > 0


def test_stacks_of_rows_stay_within_their_arrays_under_any_padding():
    def draw(seed):
        rng = random.Random(seed)

        def axis(size, most_padding):
            window, stride, dilation = rng.randint(2, 4), rng.randint(1, 3), rng.choice([1, 1, 2])
            before, after = (rng.choice([0, 1, rng.randint(0, most_padding)]) for _ in range(2))
            return padded_windows(size, window, stride, dilation, before, max(after, 7 - size))

        slices = [axis(rng.randint(1, 4), 1)] * (seed % 4 == 0)
        width = rng.choice([1, 5, 17, 56, 250])
        axes = *slices, axis(rng.randint(1, 12), 40), axis(width, 2)
        return with_axes(seed, (1, rng.randint(1, 3)), axes)

    check_those_with(is_stacked, draw)


@pytest.mark.parametrize(("kind", "shared"), [*itertools.product(["max", "avg"], [False, True])])
def test_the_highest_stack_may_lie_far_outside_its_plane(kind, shared):
    axes = padded_windows(3, 2, 2, 1, 60, 60), padded_windows(1024, 2, 2)
    problem = Problem((1, 2, 3, 1024), (2, 3), axes, Reduction(kind), FLOAT32, FLOAT32)
    for seed in range(4):
        bench = Bench(cases.Case(seed, problem, (0, 1, 2, 3), "dense"), cpu.host(), shared)
        assert is_stacked(bench.steps()[0])
        bench.check()


def test_planes_of_short_bins_lie_side_by_side_in_the_lanes():
    def draw(seed):
        rng = random.Random(seed)
        sizes = [(rng.randint(5, 12), rng.randint(3, 9)) for _ in range(rng.choice([1, 2, 2, 3]))]
        axes = [Bins(*each) for each in sizes] if len(sizes) > 1 else [Bins(100, 33)]
        return with_axes(seed, (rng.randint(1, 2), rng.choice([16, 19, 70])), axes)

    check_those_with(lambda step: "transpose in" in step.kernel.summary, draw)


def test_a_gradient_of_long_bins_works_out_each_row_once():
    def draw(seed):
        rng = random.Random(seed)
        axes = [Bins(rng.randint(17, 70), rng.randint(1, 5)) for _ in range(2)]
        return with_axes(seed, (2, 3), axes, rng.choice(["avg", "sum"]), rng.choice(cases.FLOATS))

    check_those_with(lambda step: step.rule_name == "partial_sum_gradient", draw)


def test_a_pixels_vectors_are_shared_evenly_among_its_tiles():
    channels = 9 * cpu.host().target.vector_bytes // 4 - 1
    problem = Problem((2, channels, 40), (2,), (Bins(40, 1),), Reduction("avg"), FLOAT32, FLOAT32)
    bench = Bench(cases.Case(0, problem, (0, 2, 1), "dense"), cpu.host())
    assert bench.steps()[0].kernel.splits[-1].count == 5
    bench.check()
