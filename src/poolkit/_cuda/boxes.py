"""The schedule for pooled or narrow innermost axes: chooses a staged kernel's tile and box."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from poolkit._codegen.rules.base import Operand
from poolkit._codegen.stencil import Stencil
from poolkit._codegen.tiling import Tally, divides, span, tiles
from poolkit._codegen.values import ceil_div

from . import costs, direct
from .block import CHUNK, MAX_THREADS, SECTOR, WARP
from .kernel import Chip, GpuKernel, counted_grid, marked
from .menu import Cuts, candidates
from .stage import Side, Stage
from .staged import Staged, unclamped

# Several blocks must fit on a processor, so that some load while others compute.
_BUDGETS = (16 << 10, 27 << 10, 44 << 10, 72 << 10)

# What one more run costs, as bytes moved.
_RUN_BYTES = 29

# How many of the tiles that look best without a box get one.
_FINALISTS = 6

# Near a copy's speed, direct vectors beat staging by more than their estimates say.
_VECTORS = 1.12


def _sides(stencil: Stencil, cuts: Cuts, box: list[int], operand: Operand) -> list[Side]:
    sides = []
    for dim, cut, count in zip(stencil.dims, cuts, box, strict=True):
        if count >= cut.tiles(dim):
            sides.append(Side(0, 0, int(dim.extent(operand)), whole=True))
        else:
            first, last, step = span(dim, cut, operand)
            sides.append(Side(first, count * step, (count - 1) * step + last - first + 1, False))
    return sides


def _is_ragged(stencil: Stencil, cuts: Cuts, operand: Operand) -> bool:
    """Whether neighbouring threads write only a part of a sector together."""
    run = operand.size
    for dim, cut in zip(stencil.dims[::-1], cuts[::-1], strict=True):
        if cut.width(dim) > 1:
            break
        run *= dim.targets
    return run % SECTOR > 0


def _staged_operands(draft: Staged) -> list[Operand]:
    """Results too, unless neighbouring threads write whole sectors together anyway."""
    stencil, cuts = draft.stencil, draft.cuts
    results = [
        operand
        for operand in stencil.operands
        if operand.role == "result"
        and (draft.stages_results or operand.size < 4 or _is_ragged(stencil, cuts, operand))
    ]
    return [*stencil.sources, *results]


def _boxed(draft: Staged, box: list[int]) -> Staged:
    stencil, cuts = draft.stencil, draft.cuts
    free, stages, room = unclamped(stencil), [], 0
    dim, cut = stencil.dims[free], cuts[free]
    for operand in _staged_operands(draft):
        sides, before, after = _sides(stencil, cuts, box, operand), 0, 0
        if operand.is_source and sides[free].whole and cut.walk != "looped":
            first, last, step = cut.reach(dim)
            pitch = Stage.of(stencil, operand, sides, 0).pitches[free]
            beyond = (-first, (cut.tiles(dim) - 1) * step + last + 1 - dim.sources)
            before, after = (ceil_div(max(n, 0) * pitch, CHUNK) * CHUNK for n in beyond)
        stages.append(Stage.of(stencil, operand, sides, room + before))
        room = stages[-1].offset + stages[-1].size + after
    rounds = ceil_div(math.prod(box), MAX_THREADS)
    team = max(ceil_div(math.prod(box), WARP * rounds) * WARP, 2 * WARP)
    boxes = list(map(ceil_div, tiles(stencil, cuts), box))
    return replace(
        draft,
        box=marked(box),
        boxes=counted_grid(marked(boxes)),
        whole=tuple(count == 1 for count in boxes),
        stages=tuple(stages),
        team=team,
        room=room,
    )


def growing(draft: Staged, chip: Chip) -> Iterator[Staged]:
    """The kernel with a box for each budget, grown where that saves the most halo and runs."""
    stencil, cuts = draft.stencil, draft.cuts
    grid = tiles(stencil, cuts)
    box = [
        c.spacing if divides(d, c) else n for d, c, n in zip(stencil.dims, cuts, grid, strict=True)
    ]
    best = _boxed(draft, box)

    def moved(kernel: Staged) -> float:
        size = sum(stage.size + _RUN_BYTES * stage.runs for stage in kernel.stages)
        return float(size * kernel.blocks)

    def grown(small: Staged, number: int, budget: int) -> Staged | None:
        now = small.box[number]
        for count in (
            (4 * now, 2 * now, now * 5 // 4 + 1)[number > 0 :] if now < grid[number] else ()
        ):
            # Boxes come out even, but the first dimension's must not depend on its size.
            boxes = max(grid[number] // count, 1)
            count = ceil_div(grid[number], boxes) if number else min(count, grid[0])
            if number == len(grid) - 1 and WARP // 2 < count < grid[number]:
                count = ceil_div(count, WARP // 2) * (WARP // 2)  # whole sectors
            count = min(ceil_div(count, cuts[number].spacing) * cuts[number].spacing, grid[number])
            kernel = _boxed(draft, [*small.box[:number], count, *small.box[number + 1 :]])
            if kernel.room <= budget:
                return kernel
        return None

    enough_blocks = max(stencil.traffic // (4 * chip.processors), 4096)
    for budget in sorted({min(budget, enough_blocks) for budget in _BUDGETS}):
        inner = range(len(grid) - 1, 0, -1)
        while larger := [kernel for n in inner if (kernel := grown(best, n, budget))]:
            best = min(larger, key=moved)
        while deeper := grown(best, 0, budget):
            best = deeper
        yield best


def _unboxed_load(stencil: Stencil, cuts: Cuts) -> costs.Load:
    """A first look, as if one box held everything."""
    pitches = {operand.name: stencil.strides(operand.name) for operand in stencil.operands}
    return costs.Load(*_conflicts(stencil, cuts, tiles(stencil, cuts), pitches))


def _conflicts(
    stencil: Stencil, cuts: Cuts, box: Sequence[int], pitches: Mapping[str, Sequence[int]]
) -> tuple[float, float]:
    """The cost of a warp's reading a source, and writing a target: the most words in one bank."""

    def cycles(operand: Operand) -> int:
        if operand.name not in pitches:
            return 1
        access = costs.access(stencil, cuts, box, operand, pitches[operand.name])
        return access.conflicts * ceil_div(operand.size, 4)

    return 3.2 * sum(map(cycles, stencil.sources)), 3.6 * sum(map(cycles, stencil.at_target))


def _load(kernel: Staged) -> costs.Load:
    stencil, blocks, threads = kernel.stencil, kernel.blocks, math.prod(kernel.box)
    fetched, copying, run_bytes = 0, 6.0 * kernel.team, 0
    for stage in kernel.stages:
        operand = stencil.operands[stencil.number(stage.name)]
        ragged = not (operand.is_source or stage.even)
        fetched += stage.size * operand.is_source
        copying += 0.94 * stage.size + 72 * ragged * stage.runs * 2 * CHUNK / operand.size
        run_bytes += stage.runs * (36 if ragged else 10)
    halo = max(fetched * blocks / stencil.traffic - costs.source_share(stencil), 0)
    pitches = {stage.name: stage.pitches for stage in kernel.stages}
    return costs.Load(
        *_conflicts(stencil, kernel.cuts, kernel.box, pitches),
        memory=1 + 0.19 * halo + run_bytes * blocks / stencil.traffic,
        block=costs.BlockLoad(blocks, kernel.team, threads, kernel.room, copying, wait=1900),
    )


def fits(kernel: Staged, chip: Chip) -> bool:
    return kernel.room <= min(chip.shared_bytes, _BUDGETS[-1])


def unstageable(stencil: Stencil) -> str | None:
    if not stencil.reaching:
        return "no axis is pooled"
    for operand in stencil.operands:
        if any(number % operand.size for number in (stencil.align, *stencil.strides(operand.name))):
            return f"{operand.name} is not aligned to its elements"
    return stencil.gap(stencil.operands)


def staged(stencil: Stencil, chip: Chip, contested: bool = True) -> GpuKernel | str:
    """Unless it is `contested`, it does not give way to a direct tile that looks cheaper."""
    if reason := unstageable(stencil):
        return reason

    def first_look(option: tuple[Cuts, Tally]) -> float:
        cuts, counted = option
        return costs.estimate(stencil, chip, cuts, counted, _unboxed_load(stencil, cuts))

    options = sorted(candidates(stencil, chip, 1), key=first_look)
    kernels = [
        (costs.estimate(stencil, chip, cuts, counted, _load(kernel)), kernel)
        for cuts, counted in options[:_FINALISTS] + options[_FINALISTS :: 2 * _FINALISTS][:3]
        for kernel in growing(Staged(stencil, cuts), chip)
        if fits(kernel, chip)
    ]
    if not kernels:
        return "a tile's sources do not fit in shared memory"
    cost, kernel = min(kernels, key=lambda option: option[0])
    rival, cuts = direct.cheapest(stencil, chip)
    if contested and rival < cost * (_VECTORS if cuts[-1].lanes > 1 else 1):
        return "tiles that read main memory directly look cheaper"
    return kernel
