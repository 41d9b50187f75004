"""NumPy arrays in the other byte order, such as FITS files, of which a block at a time is copied.

Kernels therefore know one byte order only.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from poolkit import _engine
from poolkit._arrays.base import Array
from poolkit._problem.jobs import Forward
from poolkit._problem.layout import Order

from .block import Region
from .stretches import Piece
from .tiling import Chunks, Tiling, has_partial_results

CHUNK_BYTES = 1 << 23

# A chunk is at least this many windows long, so that little is copied twice as a halo.
_LEAST_WINDOWS = 2


def call_type(x: Array) -> type[_engine.Call]:
    """The class of the bound calls that take this x."""
    return SwappedCall if isinstance(x, numpy.ndarray) and not x.dtype.isnative else _engine.Call


class SwappedCall(_engine.Call):
    """A `Forward` that does not train, on an x whose bytes are swapped."""

    shortcut = None

    def __call__(  # type: ignore[override]
        self, inputs: Sequence[Array], out: Array | None = None
    ) -> list[Array]:
        job, x = self.job, inputs[0]
        assert isinstance(job, Forward)
        overlaps = out is not None and any(numpy.may_share_memory(out, each) for each in inputs)
        if x.nbytes <= CHUNK_BYTES or overlaps:
            return super().__call__([self.adapter.adopt(x, "x"), *inputs[1:]], out)
        outputs: list[Array] = [] if out is None else [out]
        outputs += [allocate() for allocate in self._allocators]
        chunks = _chunks(job, self.order)
        tiling, runner = Tiling(job, chunks, 0), _Now(_engine.expanded(job, inputs), chunks)
        edges = [_edges([each.axis.out for each in along]) for along in tiling.stretches]
        for at in numpy.ndindex(*map(len, tiling.stretches)):
            region = tuple(slice(*along[n : n + 2]) for along, n in zip(edges, at, strict=True))
            results = tiling.results(at, runner)
            for output, block in zip(outputs, results if job.indices else [results], strict=True):
                output[region] = block
        return outputs


class _Now:
    """Runs each task as it comes, on views of the inputs."""

    def __init__(self, inputs: Sequence[Array], chunks: Chunks) -> None:
        self._inputs, self._edges = inputs, [_edges(along) for along in chunks]

    def task(self, function: Callable[..., Any], *results: Any) -> Any:
        return function(*results)

    def part(self, number: int, pieces: Sequence[Piece]) -> tuple[Any, Region]:
        pairs = zip(self._edges, pieces, strict=True)
        corner = tuple(slice(edges[piece.chunk], None) for edges, piece in pairs)
        return self._inputs[number][corner], tuple(piece.taken for piece in pieces)


def _edges(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def _chunks(job: Forward, order: Order) -> Chunks:
    """Chunks that hold whole windows if such are small enough, or nothing else will do."""
    problem = job.problem
    steps, least = [1] * len(problem.shape), [1] * len(problem.shape)
    for dim, axis in zip(problem.dims, problem.axes, strict=True):
        steps[dim] = axis.period[0]
        least[dim] = _LEAST_WINDOWS * axis.window * axis.dilation if axis.regular else 1
    most = CHUNK_BYTES // problem.dtype.size
    chunk = _cut(problem.shape, order, most, least, steps)
    if math.prod(chunk) > most:
        ones = [1] * len(chunk)
        finer = _cut(problem.shape, order, most, ones, ones)
        chunk = finer if has_partial_results(job, finer) else chunk
    pairs = zip(problem.shape, chunk, strict=True)
    return [[min(n, size - start) for start in range(0, size, n)] for size, n in pairs]


def _cut(
    shape: Sequence[int], order: Order, most: int, least: Sequence[int], steps: Sequence[int]
) -> list[int]:
    """A shape of `most` elements if it can be, cut from the outermost dimension in, by `steps`."""
    chunk = list(shape)
    for dim in order:
        fitting = most // (math.prod(chunk) // chunk[dim])
        count = max(fitting // steps[dim], -(-least[dim] // steps[dim]))
        chunk[dim] = min(count * steps[dim], chunk[dim])
    return chunk
