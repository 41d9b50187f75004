"""A seed names a layer and one of its shapes. Compiling is slow, so a layer gets many shapes."""

import itertools
import math
import random
from dataclasses import dataclass, replace

from support import cases

from poolkit._problem.axis import Bins, padded_windows

SEEDS_A_LAYER = 1000

# The reference takes its time over each window, and over each element of an integer array.
_WINDOWS, _ELEMENTS, _TAPS = 1200, 30_000, 400_000


@dataclass(frozen=True)
class Layer:
    """Its cases are like `example` in all but their sizes and data."""

    example: cases.Case
    rounding: str
    variant: int

    def choices(self):
        """For whatever else selects a kernel, such as whether there are indices."""
        return random.Random(self.variant)

    @property
    def has_room(self):
        """Its smallest shape is far enough below the limits to leave it many others."""
        smallest = self._resized(1, 1, [_size(axis, 1) for axis in self.example.problem.axes])
        return _is_quick(smallest, margin=40)

    def cases(self):
        """Those of its seeds in turn, no two of one shape."""
        rng, seen = random.Random(self.example.seed), set()
        while len(seen) < SEEDS_A_LAYER:
            problem = self._draw(rng)
            if problem.shape not in seen and _is_quick(problem):
                yield replace(self.example, seed=self.example.seed + len(seen), problem=problem)
                seen.add(problem.shape)

    def _draw(self, rng):
        """Most have few windows, and most of those along the last axis, where the vectors are."""
        axes, sizes = self.example.problem.axes, []
        bits = rng.uniform(6, 10) if rng.random() < 0.025 else rng.uniform(0.5, 5.5)
        cuts = sorted(rng.uniform(0, 0.7) for _ in axes[1:])
        for axis, (low, high) in zip(axes, itertools.pairwise([0, *cuts, 1]), strict=True):
            share = 2 ** (bits * (high - low))
            if isinstance(axis, Bins):
                sizes.append(rng.randint(1, round(share * 2 ** (4 / len(axes)))))
            else:
                sizes.append(_size(axis, round(share)) + rng.randrange(axis.stride))
        channels = rng.choice([rng.randint(1, 8), rng.randint(1, 40), 8 * rng.randint(1, 9)])
        return self._resized(rng.randint(1, 4), channels, sizes)

    def _resized(self, batch, channels, sizes):
        problem = self.example.problem
        axes = [
            Bins(size, a.out)
            if isinstance(a, Bins)
            else padded_windows(
                size, a.window, a.stride, a.dilation, a.before, a.after, self.rounding
            )
            for a, size in zip(problem.axes, sizes, strict=True)
        ]
        return replace(problem, shape=(batch, channels, *sizes), axes=tuple(axes))


def _size(axis, outputs):
    """The smallest that has so many windows, or more."""
    if isinstance(axis, Bins):
        return outputs
    return max((outputs - 1) * axis.stride + axis.span - axis.before - axis.after, 1)


def _is_quick(problem, margin=1):
    taps = math.prod(min(axis.window, axis.size) for axis in problem.axes)
    return (
        math.prod(problem.out_shape[2:]) * margin <= _WINDOWS
        and math.prod(problem.shape) * margin <= _ELEMENTS
        and math.prod(problem.out_shape) * taps * margin <= _TAPS
    )


def draw(front, number):
    """The front's layer of that number, whose seeds start at `number * SEEDS_A_LAYER`."""
    rng = random.Random(f"{front.name} {number}")
    for _ in range(5000):
        example = cases.draw(rng.getrandbits(32), family=rng.choice(front.families))
        if problem := front.narrowed(example.problem):
            example = replace(example, seed=number * SEEDS_A_LAYER, problem=problem)
            layer = Layer(example, rng.choice(front.roundings(problem)), rng.getrandbits(32))
            if layer.has_room and front.takes(layer):
                return layer
    raise LookupError(f"{front.name} took none of the layers that were drawn for it")
