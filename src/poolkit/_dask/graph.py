"""A job on Dask arrays, as a graph of the tasks of its blocks."""

# mypy: allow-untyped-calls

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array
import numpy
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.utils import format_bytes, parse_bytes

from poolkit._arrays.base import Array
from poolkit._blocks.block import Region
from poolkit._blocks.stretches import Piece, output_edges
from poolkit._blocks.tiling import Tiling
from poolkit._cpu.runtime import threads
from poolkit._problem.jobs import Forward

# A block with its halo may be this many times a chunk, or Dask's idea of a chunk if that is more.
_MOST_CHUNKS = 8


def _halo(chunk: Array, region: Region) -> Array:
    """A copy of a chunk's region. A view would keep the whole chunk in memory."""
    return chunk[region].copy()


def _on_one_thread(function: Callable[..., Any], *results: Any) -> Any:
    """Dask already runs a task on each core."""
    with threads.limit(1):
        return function(*results)


class Graph:
    """The tasks that run `job` on the Dask array `x`.

    Its other `operands` have x's rank, and x's chunks wherever they are not broadcast.
    """

    def __init__(self, job: Forward, x: Array, operands: Sequence[Array] = ()) -> None:
        self._job, self._x, self._inputs = job, x, [x, *operands]
        self._usual = parse_bytes(dask.config.get("array.chunk-size"))
        # Short windows are quicker gathered. Bins grow with the array, so they never are.
        has_bins = not all(axis.regular for axis in job.problem.axes)
        self._tiling = Tiling(job, x.chunks, 0 if has_bins else self._usual)
        names = [each.name for each in self._inputs]
        self._token = tokenize(repr(job), self._tiling.merges, *names)
        self._name = f"{job.problem.reduction.kind}_pool-{self._token}"
        self._tasks: dict[Any, Task] = {}
        self._numbers = itertools.count()

    def outputs(self) -> list[Array]:
        stretches = self._tiling.stretches
        if not self._tiling.merges:
            self._refuse_huge_blocks()
        for at in numpy.ndindex(*map(len, stretches)):
            last = self._tasks.pop(self._tiling.results(at, self).key)
            self._tasks[self._name, *at] = Task((self._name, *at), last.func, *last.args)
        graph = HighLevelGraph.from_collections(self._name, self._tasks, self._inputs)
        chunks = tuple(tuple(each.axis.out for each in along) for along in stretches)
        metas = [self._x._meta.astype(spec.dtype.numpy) for spec in self._job.outputs]
        blocks = dask.array.Array(graph, self._name, chunks, meta=metas[0])
        outputs = [blocks]
        if len(metas) > 1:
            outputs = [
                blocks.map_blocks(operator.itemgetter(n), meta=m) for n, m in enumerate(metas)
            ]
        # The block of a long window has the outputs of several chunks.
        wanted = {dim: tuple(numpy.diff(edges).tolist()) for dim, edges in self._edges().items()}
        return [output.rechunk(wanted, method="tasks") for output in outputs]

    def task(self, function: Callable[..., Any], *results: Any) -> TaskRef:
        return self._add("partial", _on_one_thread, function, *results)

    def part(self, number: int, pieces: Sequence[Piece]) -> tuple[TaskRef, Region]:
        array = self._inputs[number]
        chunk = TaskRef((array.name, *[piece.chunk for piece in pieces]))
        taken = tuple(piece.taken for piece in pieces)
        sizes = [along[piece.chunk] for along, piece in zip(array.chunks, pieces, strict=True)]
        is_large = 2 * math.prod(each.stop - each.start for each in taken) >= math.prod(sizes)
        if is_large or self._tiling.merges:
            return chunk, taken
        # A small part is copied out where its chunk is, so that only it travels between workers.
        return self._add("halo", _halo, chunk, taken), ()

    def _add(self, prefix: str, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        # The prefix before the result's name would be the key that Dask gives to the two fused.
        key = (f"{prefix}-{self._token}", next(self._numbers))
        self._tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def _edges(self) -> dict[int, list[int]]:
        """Where the result's chunks end, along each pooled dimension."""
        pairs = zip(self._job.problem.dims, self._job.problem.axes, strict=True)
        return {dim: output_edges(axis, self._x.chunks[dim]) for dim, axis in pairs}

    def _refuse_huge_blocks(self) -> None:
        x, shape = self._x, list(self._x.chunksize)
        limit = _MOST_CHUNKS * max(self._usual, math.prod(x.chunksize) * x.itemsize)
        for (dim, edges), axis in zip(self._edges().items(), self._job.problem.axes, strict=True):
            ranges = itertools.pairwise(edges)
            shape[dim] = max(axis.cropped(first, end - first)[1].size for first, end in ranges)
        needed = math.prod(shape) * x.itemsize
        if needed > limit:
            raise ValueError(
                f"window or output_size needs blocks of shape {tuple(shape)} "
                f"({format_bytes(needed)}) from a Dask array with chunks of {x.chunksize}, but the "
                f"limit is {format_bytes(limit)}: pool in steps, cut the other axes finer, "
                "or raise Dask's array.chunk-size"
            )
