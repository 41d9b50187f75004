"""Runs a case's jobs on a device and compares them with the reference."""

import math
import random

import numpy

from poolkit import _reference
from poolkit._plan import Plan
from poolkit._plan.plan import forget_shapes
from poolkit._problem.axis import Windows
from poolkit._problem.jobs import Backward, Blend, Forward, Indices, Select

from . import cases, emulator
from .memory import guarded_array, guarded_bytes, random_layout

TOLERANCE = {"float64": 1e-13, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}
"""Relative to the largest finite magnitude that is expected."""


def assert_same(actual, expected, exact=False):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = 0 if exact else TOLERANCE.get(expected.dtype.name, 0)
    if expected.dtype.kind not in "fV":
        numpy.testing.assert_array_equal(actual, expected)
        return
    with numpy.errstate(invalid="ignore"):
        actual, expected = actual.astype(numpy.float64), expected.astype(numpy.float64)
    scale = max(abs(expected[numpy.isfinite(expected)]).max(initial=0), 1)
    numpy.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


class Bench:
    """Runs jobs for one case, on arrays laid out as it says. `ran` collects the schedules used."""

    def __init__(self, case, device, shared=False):
        self.case, self.device, self.shared = case, device, shared
        self.rng = random.Random(case.seed)
        self.ran = []

    def run(self, job, *inputs, old=None, alpha=1.0, beta=0.0):
        case, rng, specs = self.case, self.rng, [*job.inputs, *job.outputs]
        layouts = [random_layout(rng, s.shape, case.order, s.dtype, case.style) for s in specs]
        at_end, align = rng.random() < 0.6, rng.choice([1, 4, 16, 16, 16])
        arrays, raws = zip(*[guarded_array(each, at_end, align) for each in layouts], strict=True)
        for array, data in zip(arrays, [*inputs, *[old] * (old is not None)], strict=False):
            array[...] = data
        addresses = [array.ctypes.data for array in arrays]
        aligns = [math.gcd(16, address) for address in addresses]
        plan = Plan(job, [layout.strides for layout in layouts], self.device, aligns)
        self.ran += [step.schedule for step in plan.steps]
        forget_shapes()
        # Half of the generic kernels are for any window.
        windows = 0 if self.shared and case.seed % 4 < 2 else math.inf
        plan.compile(0 if self.shared else math.inf, windows)
        scratch = guarded_bytes(plan.scratch, at_end, 16)
        before = [raw.copy() for raw in raws]
        self.execute(plan, addresses, raws, scratch, alpha, beta)
        outputs = [array.copy() for array in arrays[len(inputs) :]]
        for number, (array, raw, was) in enumerate(zip(arrays, raws, before, strict=True)):
            if number >= len(inputs) and array.size:
                offset = array.ctypes.data - raw.ctypes.data
                array[...] = numpy.ndarray(array.shape, array.dtype, was, offset, array.strides)
            assert (raw == was).all(), f"bytes beside {specs[number].name}'s own were written"
        return outputs

    def steps(self):
        """The passes of the case's training step, or else of its forward pass, without running."""
        case, problem = self.case, self.case.problem
        trains = problem.dtype.is_float and problem.result.is_float
        steps = []
        for job in [Forward(problem, train=trains), *[Backward(problem)] * trains]:
            specs = [*job.inputs, *job.outputs]
            layouts = [
                random_layout(self.rng, s.shape, case.order, s.dtype, case.style) for s in specs
            ]
            steps += Plan(job, [layout.strides for layout in layouts], self.device, 16).steps
        return steps

    def schedules(self):
        return [step.schedule for step in self.steps()]

    def execute(self, plan, addresses, raws, scratch, alpha, beta):
        emulator.fence.value = raws[0].ctypes.data + raws[0].size
        try:
            plan.run(addresses, scratch.ctypes.data, 0, alpha, beta)
        finally:
            emulator.fence.value = 0

    def check(self):
        problem, seed = self.case.problem, self.case.seed
        x = cases.values(seed, problem.shape, problem.dtype, special=self.rng.random() < 0.5)
        y, selects = _reference.forward(problem, x), problem.reduction.kind in ("max", "min")
        trains = problem.dtype.is_float and problem.result.is_float and self.rng.random() < 0.7
        regular = all(isinstance(axis, Windows) for axis in problem.axes)
        numberings = [None, None, "plane", "window" if regular else "plane"]
        within = self.rng.choice(numberings) if selects else None
        outputs = self.run(Forward(problem, within and Indices(within), trains), x)
        assert_same(outputs.pop(0), y, exact=selects)
        if within:
            assert_same(outputs.pop(0), _reference.indices(problem, x, within))
        if trains:
            self._check_derivatives(x, outputs)
        return self.ran

    def _check_derivatives(self, x, winners):
        problem, seed = self.case.problem, self.case.seed
        dy = cases.values(seed + 1, problem.out_shape, problem.result)
        from_input = self.rng.random() < 0.15
        residual = [x] if problem.residual == "input" or (winners and from_input) else winners
        dx = _reference.backward(problem, x, dy)
        if self.rng.random() < 0.8 or problem.dtype.bits < 32:
            assert_same(self.run(Backward(problem, from_input), dy, *residual)[0], dx)
        else:
            old = cases.values(seed + 2, problem.shape, problem.dtype)
            job = Backward(problem, from_input, blend=Blend.ADD)
            (blended,) = self.run(job, dy, *residual, old=old, alpha=0.5, beta=2.0)
            assert_same(blended, dx / 2 + 2 * old)
        if winners and self.rng.random() < 0.2 and x.size:
            tangent = cases.values(seed + 3, problem.shape, problem.dtype)
            flat = tangent.reshape(*problem.shape[:2], -1)
            found = _reference.indices(problem, x).reshape(*problem.shape[:2], -1)
            picked = numpy.where(found < 0, 0, numpy.take_along_axis(flat, found, -1))
            (actual,) = self.run(Select(problem), tangent, *winners)
            assert_same(actual, picked.reshape(problem.out_shape), exact=True)
