"""What the workers run."""

from dataclasses import dataclass

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._cpu.runtime import threads
from poolkit._problem.jobs import Forward
from poolkit._problem.problem import Problem

Region = tuple[slice, ...]


def halo(chunk: Array, region: Region) -> Array:
    """A copy of a chunk's region. A view would keep the whole chunk in memory."""
    return chunk[region].copy()


@dataclass(frozen=True)
class Block:
    """The job of one block of `whole`, which lies at `origin`.

    `layout` gives, for each part that the block is made of, the region taken and its place.
    """

    job: Forward
    whole: Problem
    origin: tuple[int, ...]
    layout: tuple[tuple[Region, Region], ...]

    def __call__(self, *arrays: Array) -> Array:
        """The block's y, or (y, indices), from its parts and then its operands."""
        parts, operands = arrays[: len(self.layout)], arrays[len(self.layout) :]
        # Dask already runs a task on each core.
        with threads.limit(1):
            y, *indices = _engine.run(self.job, self._joined(parts), *operands)
        return (y, self._in_whole(*indices)) if indices else y

    def _joined(self, parts: tuple[Array, ...]) -> Array:
        if len(parts) == 1:
            return parts[0][self.layout[0][0]]
        x = numpy.empty_like(parts[0], shape=self.job.problem.shape, order="C")
        for part, (taken, place) in zip(parts, self.layout, strict=True):
            x[place] = part[taken]
        return x

    def _in_whole(self, indices: Array) -> Array:
        """Indices into the whole array's pooled axes, from those into the block's."""
        moved, rest, step = 0, indices, 1
        for dim in reversed(self.whole.dims):
            rest, place = divmod(rest, self.job.problem.shape[dim])
            moved += (place + self.origin[dim]) * step
            step *= self.whole.shape[dim]
        return numpy.where(indices < 0, indices, moved)
