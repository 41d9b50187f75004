"""One case on its way through a front: its arrays, and what the reference expects of them."""

import random
from typing import Any, NamedTuple

import numpy
from support import cases
from support.checks import assert_same
from support.memory import guarded_array, random_layout

from poolkit import _reference
from poolkit._problem.dtypes import as_dtype
from poolkit._problem.layout import Layout


class _Placed(NamedTuple):
    array: Any
    block: Any
    layout: Layout
    before: numpy.ndarray
    is_output: bool

    def within(self, raw, dtype):
        shape, strides, _ = self.layout
        return numpy.ndarray(shape, dtype, raw, -self.layout.extent[0], strides)


class Trial:
    """`x` and `dy` are NumPy's. `compared` names the results that have been checked."""

    def __init__(self, case, layer, arrays):
        self.case, self.problem, self.arrays = case, case.problem, arrays
        self._rng, self._choices = random.Random(case.seed), layer.choices()
        self._placed, self.compared = [], []
        problem, special = case.problem, self._rng.random() < 0.5
        self.x = cases.values(case.seed, problem.shape, problem.dtype, special)
        self.dy = cases.values(case.seed + 1, problem.out_shape, problem.result)
        floats = problem.dtype.is_float and problem.result.is_float
        self.trains = floats and problem.reduction.row.differentiable and self.chance(0.7)
        self.has_indices = problem.reduction.kind in ("max", "min") and self.chance(0.5)

    def chance(self, probability):
        return self._choices.random() < probability

    def choice(self, options):
        return self._choices.choice(options)

    def put(self, values, is_output=False, style=None, order=None, forwards=False):
        """An array of the front's kind, laid out as the case says, between guard pages."""
        if not self.arrays.has_views:
            return self.arrays.put(values)
        dtype, case = as_dtype(values.dtype, "dtype"), self.case
        order, style = order or case.order, style or case.style
        layout = random_layout(self._rng, values.shape, order, dtype, style)
        if forwards or not self.arrays.has_negative_strides:
            layout = layout._replace(strides=tuple(map(abs, layout.strides)))
        array, raw = guarded_array(layout, at_end=self._rng.random() < 0.7)
        array[...] = values
        block = self.arrays.put(raw)
        array = self.arrays.view(block, layout)
        self._placed.append(_Placed(array, block, layout, raw.copy(), is_output))
        return array

    def output(self, like, **options):
        """Its old values are ones that no result should keep."""
        return self.put(numpy.full_like(like, 99), is_output=True, **options)

    def _get(self, array):
        for placed in self._placed:
            if placed.array is array:
                return placed.within(self.arrays.get(placed.block), placed.layout.dtype.numpy)
        return self.arrays.get(array)

    def expect(self, name, actual, expected, exact=False):
        try:
            assert_same(self._get(actual), expected, exact)
        except AssertionError as error:
            raise AssertionError(f"{name} is wrong") from error
        self.compared.append(name)

    def expect_y(self, y):
        selects = self.problem.reduction.kind in ("max", "min")
        self.expect("y", y, _reference.forward(self.problem, self.x), exact=selects)

    def indices(self, within="plane"):
        return _reference.indices(self.problem, self.x, within)

    def expect_outputs(self, outputs, within="plane", dtype="int64"):
        """y, or if it `has_indices` (y, indices)."""
        y, indices = outputs if self.has_indices else (outputs, None)
        self.expect_y(y)
        if self.has_indices:
            self.expect("indices", indices, self.indices(within).astype(dtype), exact=True)

    def dx(self):
        return _reference.backward(self.problem, self.x, self.dy)

    def expect_dx(self, dx):
        self.expect("dx", dx, self.dx())

    def expect_no_stray_writes(self):
        for placed in self._placed:
            after = self.arrays.get(placed.block).copy()
            if placed.is_output:
                bits = f"u{placed.layout.dtype.size}"
                placed.within(after, bits)[...] = placed.within(placed.before, bits)
            assert (after == placed.before).all(), "an input or a gap in an output was written"
