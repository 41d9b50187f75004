"""Fronts that take only a layer's shapes, strides and dtype."""

import math

import numpy
from cudnn.test_activations import COEF, exact
from support import cases

import poolkit
from poolkit._problem.dtypes import DTYPES
from poolkit._problem.problem import Reduction

from .front import Front


class Unpooling(Front):
    """From a layer's output to its input, by indices that repeat and that lie out of range."""

    dtypes, adapts = DTYPES.values(), True

    def axis(self, axis, problem):
        return axis

    def reduction(self, problem):
        return Reduction("max")

    def run(self, trial, ceil):
        problem, rng = trial.problem, numpy.random.default_rng(trial.case.seed)
        places, limits = (
            math.prod(problem.shape[2:]),
            numpy.iinfo("i4" if trial.chance(0.5) else "i8"),
        )
        indices = rng.integers(-2, places + 2, problem.out_shape, limits.dtype)
        indices.flat[::7] = rng.choice([limits.min, limits.max, limits.max // 2 + 1])

        # Each source's place in the whole result, and the last source that names each place.
        planes = numpy.arange(math.prod(problem.shape[:2]))[:, None] * places
        flat = indices.reshape(len(planes), -1)
        (sources,) = ((flat >= 0) & (flat < places)).ravel().nonzero()
        owners = numpy.full(trial.x.size, -1)
        numpy.maximum.at(owners, (planes + flat).ravel()[sources], sources)
        taken = owners >= 0
        x, dy = numpy.zeros(trial.x.size, trial.x.dtype), numpy.zeros(flat.size, trial.x.dtype)
        x[taken], dy[owners[taken]] = trial.dy.ravel()[owners[taken]], trial.x.ravel()[taken]

        arguments = trial.put(trial.dy), trial.put(indices), problem.shape[2:]
        if trial.trains:
            result, backward = poolkit.max_unpool_vjp(*arguments, check_indices=False)
            trial.expect("dx", backward(trial.put(trial.x)), dy.reshape(indices.shape), exact=True)
        else:
            result = poolkit.max_unpool(*arguments, check_indices=False)
        trial.expect("y", result, x.reshape(problem.shape), exact=True)


class Activations(Front):
    """Through cuDNN's descriptors, and for half of the layers in place."""

    def reduction(self, problem):
        return Reduction("max")

    def run(self, trial, ceil):
        kind = trial.choice(["relu", "clipped_relu", "sigmoid", "tanh", "elu", "swish"])
        descriptor = poolkit.cudnn.ActivationDescriptor(kind, coef=COEF, swish_beta=COEF)
        shape, dtype, seed = trial.problem.shape, trial.problem.dtype, trial.case.seed
        x, dy = (cases.values(seed + n, shape, dtype) for n in range(2))
        in_place = trial.chance(0.5)

        def formulas(y):
            wide = [array.astype("f8") for array in (x, y, dy)]
            return [each.astype(x.dtype) for each in exact(kind, *wide, COEF * wide[0])]

        y = formulas(x)[0]
        with poolkit.cudnn.Handle(self.device) as handle:
            source = trial.put(x, is_output=in_place)
            descriptor.forward(handle, source, target := source if in_place else trial.output(x))
            trial.expect("y", target, y)
            source = trial.put(dy, is_output=in_place)
            target = source if in_place else trial.output(x)
            descriptor.backward(handle, trial.put(y), source, trial.put(x), target)
            trial.expect("dx", target, formulas(y)[1])
