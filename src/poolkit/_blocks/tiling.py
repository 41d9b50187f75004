"""Which blocks a chunked array is pooled in, and the tasks that make each."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from poolkit._problem.jobs import Forward

from .block import Block, Region, cropped
from .partials import Partials, outputs_over
from .stretches import Piece, Stretch, pooled_stretches, unpooled_stretches
from .summaries import summariser

Chunks = Sequence[Sequence[int]]

# How many partial results one task merges.
_FAN_IN = 4

# A chunk's summary takes a kernel call for each bin. Bins are coarse if they are this few, or else
# of this many elements.
_FEW_BINS, _COARSE_BIN = 64, 1024

_BROADCAST = Piece(0, slice(0, 1), slice(0, 1))


class Runner(Protocol):
    """Runs tasks, now or later. It alone knows what stands for a task's result."""

    def task(self, function: Callable[..., Any], *results: Any) -> Any:
        """What stands for `function(*results)`."""

    def part(self, number: int, pieces: Sequence[Piece]) -> tuple[Any, Region]:
        """What stands for an array with these elements of an input, and their region in it."""


def has_partial_results(job: Forward, chunk: Sequence[int]) -> bool:
    """Whether chunks of up to this shape can be summarised apart, at a fair cost."""
    calls = 1
    for dim, axis in zip(job.problem.dims, job.problem.axes, strict=True):
        if not (axis.all_real and axis.overlap == axis.dilation == 1):
            return False
        if chunk[dim] < axis.size:
            calls *= min(chunk[dim] * axis.out // axis.size + 2, 2 * axis.period[1] + 1, axis.out)
    is_coarse = calls <= max(_FEW_BINS, math.prod(chunk) // _COARSE_BIN)
    return is_coarse and summariser(job) is not None


class Tiling:
    """A job whose inputs have these chunks, except along the dimensions that they broadcast.

    Windows across chunks are gathered if that takes at most `most_gathered` bytes, or if they
    have no partial results.
    """

    def __init__(self, job: Forward, chunks: Chunks, most_gathered: int) -> None:
        problem = job.problem
        self._job, axes = job, dict(zip(problem.dims, problem.axes, strict=True))
        borders = dict(zip(problem.dims, problem.borders, strict=False))
        self.stretches = [
            pooled_stretches(axes[dim], along, borders.get(dim))
            if dim in axes
            else unpooled_stretches(along)
            for dim, along in enumerate(chunks)
        ]
        chunk = [max(along) for along in chunks]
        block = [max(each.axis.size for each in along) for along in self.stretches]
        self.merges = (
            any(axis.period[0] > chunk[dim] for dim, axis in axes.items())
            and math.prod(block) * problem.dtype.size > most_gathered
            and has_partial_results(job, chunk)
        )

    def results(self, at: Sequence[int], runner: Runner) -> Any:
        """What stands for y, or (y, indices), of the block with these numbers."""
        stretches = [along[n] for along, n in zip(self.stretches, at, strict=True)]
        job = cropped(self._job, [each.axis for each in stretches])
        block = Block(job, self._job.problem, tuple(each.start for each in stretches))
        return (self._merged if self.merges else self._gathered)(block, stretches, runner)

    def _broadcast(self, number: int) -> list[bool]:
        """Along which dimensions an input is broadcast."""
        return [number > 0 and size == 1 for size in self._job.inputs[number].shape]

    def _gathered(self, block: Block, stretches: Sequence[Stretch], runner: Runner) -> Any:
        parts, joints = [], []
        for number in range(len(block.job.inputs)):
            pairs = zip(stretches, self._broadcast(number), strict=True)
            grid = [(_BROADCAST,) if broadcast else each.pieces for each, broadcast in pairs]
            joint = []
            for pieces in itertools.product(*grid):
                part, taken = runner.part(number, pieces)
                parts.append(part)
                joint.append((taken, tuple(piece.place for piece in pieces)))
            joints.append(tuple(joint))
        return runner.task(functools.partial(block.gathered, joints), *parts)

    def _merged(self, block: Block, stretches: Sequence[Stretch], runner: Runner) -> Any:
        arithmetic = summariser(block.job)
        assert arithmetic is not None
        steps = Partials(block, tuple(each.axis for each in stretches), arithmetic)
        grid = [list(each.pieces) for each in stretches]
        for dim in block.whole.dims:  # a piece may lie between two windows
            grid[dim] = [each for each in grid[dim] if outputs_over(steps.axes[dim], each.place)]
        return runner.task(steps.finished, self._partial(steps, grid, runner))

    def _partial(self, steps: Partials, grid: list[list[Piece]], runner: Runner) -> Any:
        """The partial result of a box of pieces, as a tree of merges."""
        for dim, pieces in enumerate(grid):
            if len(pieces) > 1:
                count = 1
                while count * _FAN_IN < len(pieces):
                    count *= _FAN_IN
                groups = [pieces[n : n + count] for n in range(0, len(pieces), count)]
                boxes = [[*grid[:dim], group, *grid[dim + 1 :]] for group in groups]
                partials = [self._partial(steps, box, runner) for box in boxes]
                return runner.task(functools.partial(steps.merged, dim), *partials)
        found = []
        for number in range(len(self._job.inputs)):
            pairs = zip(grid, self._broadcast(number), strict=True)
            found.append(runner.part(number, [_BROADCAST if b else each[0] for each, b in pairs]))
        parts, taken = zip(*found, strict=True)
        place = tuple(piece.place for (piece,) in grid)
        return runner.task(functools.partial(steps.summarised, place, taken), *parts)
