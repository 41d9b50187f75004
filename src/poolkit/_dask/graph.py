"""A job on a Dask array, as a graph with one task for each block of the result."""

# mypy: allow-untyped-calls

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask.array
import numpy
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from dask.utils import format_bytes, parse_bytes

from poolkit._arrays.base import Array
from poolkit._problem.jobs import Forward
from poolkit._problem.prologue import FusedForward

from .stretches import Piece, Stretch, pooled_stretches, unpooled_stretches
from .tasks import Block, Region, halo

# A block with its halo may be this many times a chunk, or Dask's idea of a chunk if that is more.
_MOST_CHUNKS = 8


class Graph:
    """The tasks that run `job` on the Dask array `x`.

    A prologue's `operands` have x's rank, and x's chunks wherever they are not broadcast.
    """

    def __init__(self, job: Forward, x: Array, operands: Sequence[Array] = ()) -> None:
        self._job, self._x, self._operands = job, x, operands
        token = tokenize(x.name, repr(job), *[operand.name for operand in operands])
        self._name = f"{job.problem.reduction.kind}_pool-{token}"
        self._tasks: dict[Any, Task] = {}
        axes = dict(zip(job.problem.dims, job.problem.axes, strict=True))
        self._stretches = [
            pooled_stretches(axes[dim], chunks) if dim in axes else unpooled_stretches(chunks)
            for dim, chunks in enumerate(x.chunks)
        ]

    def outputs(self) -> list[Array]:
        self._refuse_huge_blocks()
        for at in numpy.ndindex(*map(len, self._stretches)):
            self._add_block(at)
        graph = HighLevelGraph.from_collections(self._name, self._tasks, [self._x, *self._operands])
        chunks = tuple(tuple(each.axis.out for each in along) for along in self._stretches)
        metas = [self._x._meta.astype(spec.dtype.numpy) for spec in self._job.outputs]
        blocks = dask.array.Array(graph, self._name, chunks, meta=metas[0])
        if len(metas) == 1:
            return [blocks]
        return [blocks.map_blocks(operator.itemgetter(n), meta=m) for n, m in enumerate(metas)]

    def _refuse_huge_blocks(self) -> None:
        x = self._x
        usual = parse_bytes(dask.config.get("array.chunk-size"))
        limit = _MOST_CHUNKS * max(usual, math.prod(x.chunksize) * x.itemsize)
        shape = tuple(max(each.axis.size for each in along) for along in self._stretches)
        needed = math.prod(shape) * x.itemsize
        if needed > limit:
            raise ValueError(
                f"window or output_size needs blocks of shape {shape} "
                f"({format_bytes(needed)}) from a Dask array with chunks of {x.chunksize}, but the "
                f"limit is {format_bytes(limit)}: pool in steps, cut the other axes finer, "
                "or raise Dask's array.chunk-size"
            )

    def _add_block(self, at: tuple[int, ...]) -> None:
        block: list[Stretch] = [along[n] for along, n in zip(self._stretches, at, strict=True)]
        whole = self._job.problem
        problem = replace(
            whole,
            shape=tuple(each.axis.size for each in block),
            axes=tuple(block[dim].axis for dim in whole.dims),
        )
        parts: list[TaskRef] = []
        layout = []
        for pieces in itertools.product(*[each.pieces for each in block]):
            key, taken = self._part(pieces, (*at, len(parts)))
            parts.append(TaskRef(key))
            layout.append((taken, tuple(piece.place for piece in pieces)))
        origin = tuple(each.start for each in block)
        job = replace(self._job, problem=problem)
        if isinstance(job, FusedForward):
            job = replace(job, prologue=job.prologue.cropped(problem.shape))
        for operand in self._operands:
            chunk = [0 if size == 1 else n for size, n in zip(operand.shape, at, strict=True)]
            parts.append(TaskRef((operand.name, *chunk)))
        run = Block(job, whole, origin, tuple(layout))
        self._tasks[self._name, *at] = Task((self._name, *at), run, *parts)

    def _part(self, pieces: tuple[Piece, ...], label: tuple[int, ...]) -> tuple[Any, Region]:
        """The key of a task that has these pieces' elements, and their region in its result."""
        chunk = (self._x.name, *[piece.chunk for piece in pieces])
        taken = tuple(piece.taken for piece in pieces)
        sizes = [along[piece.chunk] for along, piece in zip(self._x.chunks, pieces, strict=True)]
        if 2 * math.prod(each.stop - each.start for each in taken) >= math.prod(sizes):
            return chunk, taken
        # A small part is copied out where its chunk is, so that only it travels between workers.
        key = (f"halo-{self._name}", *label)
        self._tasks[key] = Task(key, halo, TaskRef(chunk), taken)
        return key, ()
