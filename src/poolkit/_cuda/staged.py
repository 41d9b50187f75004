"""The schedule for pooled or narrow innermost axes: a box of tiles works from shared memory."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

from poolkit._codegen.geometry import Taps
from poolkit._codegen.memory import Pointer
from poolkit._codegen.parameters import Fixed, Sizes
from poolkit._codegen.rules.base import Operand
from poolkit._codegen.stencil import Dim, Frame, Stencil
from poolkit._codegen.tile import Cut, Memory, Tile, unravel
from poolkit._codegen.tiling import tiles
from poolkit._codegen.values import Number, Value, all_of, ceil_div
from poolkit._codegen.walks import Point
from poolkit._problem.axis import Size

from . import costs
from .block import CHUNK, MAX_THREADS, Block
from .kernel import Chip, GpuKernel
from .stage import Side, Stage, Staging

# Several blocks must fit on a processor, so that some load while others compute.
BOX_BYTES = 24 << 10
_RUN_BYTES = 64
"""What one more run costs, as bytes moved."""


class _SharedMemory(Memory):
    def __init__(self, frame: Frame, stencil: Stencil, stagings: dict[str, Staging]) -> None:
        super().__init__(frame, stencil)
        self._stagings = stagings

    def locate(self, name: str, at: Sequence[Point], lanes: int) -> Pointer:
        if name not in self._stagings:
            return super().locate(name, at, lanes)
        return self._stagings[name].locate([point.position for point in at])


@dataclass(frozen=True)
class Staged(GpuKernel):
    """A block takes `box` tiles along each dimension, which is all of them where it is `whole`."""

    cuts: tuple[Cut, ...]
    box: Sizes
    whole: tuple[bool, ...]
    stages: tuple[Stage, ...]
    team: Size
    room: Size

    @property
    def threads(self) -> Number:
        return self.team

    @property
    def shared_bytes(self) -> int:
        return int(self.room)

    @property
    def _boxes(self) -> list[Number]:
        steps = zip(tiles(self.stencil, self.cuts), self.box, self.whole, strict=True)
        return [1 if whole else ceil_div(count, box) for count, box, whole in steps]

    @property
    def blocks(self) -> Number:
        return math.prod(self._boxes)

    def _corner(self, operand: Operand, first: list[Number]) -> list[Number]:
        corner = []
        for dim, cut, tile, whole in zip(
            self.stencil.dims, self.cuts, first, self.whole, strict=True
        ):
            start, _, step = (0, 0, 0) if whole else _span(dim, cut, operand)
            corner.append(tile * step + start)
        return corner

    def emit(self, block: Block, frame: Frame) -> None:
        stencil, grid = self.stencil, tiles(self.stencil, self.cuts)
        boxes = unravel(block.number(self.blocks), self._boxes)
        first = [number * box for number, box in zip(boxes, self.box, strict=True)]
        operands = {operand.name: operand for operand in stencil.operands}
        stagings = {
            stage.name: Staging(
                stage, block, frame, stencil, self._corner(operands[stage.name], first)
            )
            for stage in self.stages
        }
        # A part of a dimension is staged with room for all that its tiles reach.
        clamps = [whole and n != _unclamped(stencil) for n, whole in enumerate(self.whole)]

        def compute(number: Value) -> None:
            at = [a + b for a, b in zip(first, unravel(number, self.box), strict=True)]
            real = [w or a < count for a, count, w in zip(at, grid, self.whole, strict=True)]
            with block.when(all_of(real)):
                walks = [
                    cut.start(frame, stencil.dims[n], at[n].within(0, grid[n] - 1), clamps[n])
                    for n, cut in enumerate(self.cuts)
                ]
                Tile(_SharedMemory(frame, stencil, stagings), walks).run()

        def move(sources: bool) -> None:
            chosen = [s for name, s in stagings.items() if operands[name].is_source == sources]

            def share(thread: Value) -> None:
                for staging in chosen:
                    staging.move(thread, self.team)

            if chosen:
                block.phase(self.team, share)

        move(sources=True)
        block.phase(self.team, lambda t: block.loop(t, math.prod(self.box), compute, self.team))
        move(sources=False)


def _unclamped(stencil: Stencil) -> int:
    """The innermost pooled dimension. Reading past its ends keeps a tile's offsets constant."""
    return max(number for number, dim in enumerate(stencil.dims) if dim.reach)


def _divides(dim: Dim, cut: Cut) -> bool:
    """Whether a box may take only a part of the dimension."""
    reach = dim.reach
    return not reach or (reach.periodic and (isinstance(reach, Taps) or cut.walk != "looped"))


def _span(dim: Dim, cut: Cut, operand: Operand) -> tuple[int, int, int]:
    return cut.reach(dim) if operand.is_source else (0, cut.width(dim) - 1, cut.width(dim))


def _sides(stencil: Stencil, cuts: costs.Cuts, box: list[int], operand: Operand) -> list[Side]:
    sides = []
    for dim, cut, count in zip(stencil.dims, cuts, box, strict=True):
        if count >= cut.tiles(dim):
            sides.append(Side(0, 0, int(dim.extent(operand)), whole=True))
        else:
            first, last, step = _span(dim, cut, operand)
            sides.append(Side(first, count * step, (count - 1) * step + last - first + 1, False))
    return sides


def _staged_operands(stencil: Stencil, cuts: costs.Cuts) -> list[Operand]:
    """Results too, unless neighbouring threads write neighbouring words anyway."""
    scattered = cuts[-1].width(stencil.dims[-1]) > 1
    results = [o for o in stencil.operands if o.role == "result" and (scattered or o.size < 4)]
    return [*stencil.sources, *results]


def _boxed(stencil: Stencil, cuts: costs.Cuts, box: list[int]) -> Staged:
    free, stages, room = _unclamped(stencil), [], 0
    dim, cut = stencil.dims[free], cuts[free]
    for operand in _staged_operands(stencil, cuts):
        sides, before, after = _sides(stencil, cuts, box, operand), 0, 0
        if operand.is_source and sides[free].whole and cut.walk != "looped":
            first, last, step = cut.reach(dim)
            pitch = Stage.of(stencil, operand, sides, 0).pitches[free]
            beyond = (-first, (cut.tiles(dim) - 1) * step + last + 1 - dim.sources)
            before, after = (ceil_div(max(n, 0) * pitch, CHUNK) * CHUNK for n in beyond)
        stages.append(Stage.of(stencil, operand, sides, room + before))
        room = stages[-1].offset + stages[-1].size + after
    rounds = ceil_div(math.prod(box), MAX_THREADS)
    team = max(ceil_div(math.prod(box), 32 * rounds) * 32, 64)
    whole = tuple(count >= total for count, total in zip(box, tiles(stencil, cuts), strict=True))
    marked = tuple(Fixed(1) if count == 1 else count for count in box)
    return Staged(stencil, cuts, marked, whole, tuple(stages), team, room)


def boxed(stencil: Stencil, cuts: costs.Cuts, chip: Chip, budget: int = BOX_BYTES) -> Staged:
    """Grow the box where that saves the most halo and runs, for as long as it fits."""
    grid = tiles(stencil, cuts)
    budget = min(budget, max(stencil.traffic // (4 * chip.processors), 4096))
    box = [1 if _divides(d, c) else n for d, c, n in zip(stencil.dims, cuts, grid, strict=True)]
    best = _boxed(stencil, cuts, box)

    def moved(kernel: Staged) -> float:
        size = sum(stage.size + _RUN_BYTES * stage.runs for stage in kernel.stages)
        return float(size * kernel.blocks)

    def grown(number: int) -> Staged | None:
        now = best.box[number]
        for count in (2 * now, now * 5 // 4 + 1) if now < grid[number] else ():
            # Boxes come out even, but the first dimension's must not depend on its size.
            boxes = max(grid[number] // count, 1)
            count = ceil_div(grid[number], boxes) if number else min(count, grid[0])
            kernel = _boxed(stencil, cuts, [*best.box[:number], count, *best.box[number + 1 :]])
            if kernel.room <= budget:
                return kernel
        return None

    while larger := [k for k in map(grown, range(len(grid) - 1, 0, -1)) if k]:
        best = min(larger, key=moved)
    while deeper := grown(0):
        best = deeper
    return best


def _conflicts(stencil: Stencil, cuts: costs.Cuts, operand: Operand) -> float:
    """The cycles that a warp's access takes: the most distinct words that it has in one bank."""
    addresses, pitch = [0], operand.size
    for dim, cut in zip(stencil.dims[::-1], cuts[::-1], strict=True):
        count = min(cut.tiles(dim), 32)
        step = (
            _span(dim, cut, operand)[2]
            if _divides(dim, cut)
            else dim.extent(operand) / cut.tiles(dim)
        )
        addresses = [at + int(n * step) * pitch for n in range(count) for at in addresses][:64]
        pitch *= dim.extent(operand)
        if len(addresses) >= 32:
            break
    banks = collections.Counter(word % 32 for word in {at // 4 for at in addresses[:32]})
    return max(banks.values()) * max(operand.size / 4, 1) ** 0.5


def choices(stencil: Stencil, chip: Chip) -> list[tuple[float, costs.Cuts]]:
    def access(cuts: costs.Cuts) -> tuple[float, float]:
        read, write = (
            sum(_conflicts(stencil, cuts, operand) for operand in operands)
            for operands in (stencil.sources, stencil.at_target)
        )
        return read, write

    return costs.ranked(stencil, chip, [1], access)


def staged(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if not any(dim.reach for dim in stencil.dims):
        return "no axis is pooled"
    if gap := stencil.gap(stencil.operands):
        return gap
    for operand in stencil.operands:
        if any(number % operand.size for number in (stencil.align, *stencil.strides(operand.name))):
            return f"{operand.name} is not aligned to its elements"
    for _, cuts in choices(stencil, chip)[:8]:
        kernel = boxed(stencil, cuts, chip)
        if kernel.room <= min(chip.shared_bytes, 3 * BOX_BYTES):
            return kernel
    return "a tile's sources do not fit in shared memory"
