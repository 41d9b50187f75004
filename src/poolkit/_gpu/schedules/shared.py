"""The schedule for pooled or narrow innermost axes: chooses a staged kernel's tile and box."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from poolkit._gpu import costs
from poolkit._gpu.builder import CHUNK, MAX_THREADS, SECTOR, WARP
from poolkit._gpu.candidates import Splits, candidates
from poolkit._gpu.kernel import Chip, GpuKernel, counted_grid, marked
from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import OpCounts, divides, span, tiles

from . import direct
from .shared_kernel import SharedKernel, unclamped
from .shared_layout import Interval, SharedLayout

# Several blocks must fit on a processor, so that some load while others compute.
_BUDGETS = (16 << 10, 27 << 10, 44 << 10, 72 << 10)

# What one more run costs, as bytes moved.
_RUN_BYTES = 29

# How many of the tiles that look best without a box get one.
_FINALISTS = 6

# Near a copy's speed, direct vectors beat staging by more than their estimates say.
_VECTORS = 1.12


def _sides(stencil: Stencil, splits: Splits, box: list[int], operand: Operand) -> list[Interval]:
    sides = []
    for dim, split, count in zip(stencil.dims, splits, box, strict=True):
        if count >= split.tiles(dim):
            sides.append(Interval(0, 0, int(dim.extent(operand)), whole=True))
        else:
            first, last, step = span(dim, split, operand)
            sides.append(
                Interval(first, count * step, (count - 1) * step + last - first + 1, False)
            )
    return sides


def _is_ragged(stencil: Stencil, splits: Splits, operand: Operand) -> bool:
    """Whether neighbouring threads write only a part of a sector together."""
    run = operand.size
    for dim, split in zip(stencil.dims[::-1], splits[::-1], strict=True):
        if split.width(dim) > 1:
            break
        run *= dim.targets
    return run % SECTOR > 0


def _staged_operands(draft: SharedKernel) -> list[Operand]:
    """Results too, unless neighbouring threads write whole sectors together anyway."""
    stencil, splits = draft.stencil, draft.splits
    results = [
        operand
        for operand in stencil.operands
        if operand.role == "result"
        and (draft.stages_results or operand.size < 4 or _is_ragged(stencil, splits, operand))
    ]
    return [*stencil.sources, *results]


def _boxed(draft: SharedKernel, box: list[int]) -> SharedKernel:
    stencil, splits = draft.stencil, draft.splits
    free, stages, room = unclamped(stencil), [], 0
    dim, split = stencil.dims[free], splits[free]
    for operand in _staged_operands(draft):
        sides, before, after = _sides(stencil, splits, box, operand), 0, 0
        if operand.is_source and sides[free].whole and split.walk != "looped":
            first, last, step = split.footprint(dim)
            pitch = SharedLayout.of(stencil, operand, sides, 0).pitches[free]
            beyond = (-first, (split.tiles(dim) - 1) * step + last + 1 - dim.sources)
            before, after = (ceil_div(max(n, 0) * pitch, CHUNK) * CHUNK for n in beyond)
        stages.append(SharedLayout.of(stencil, operand, sides, room + before))
        room = stages[-1].offset + stages[-1].size + after
    rounds = ceil_div(math.prod(box), MAX_THREADS)
    team = max(ceil_div(math.prod(box), WARP * rounds) * WARP, 2 * WARP)
    boxes = list(map(ceil_div, tiles(stencil, splits), box))
    return replace(
        draft,
        box=marked(box),
        boxes=counted_grid(marked(boxes)),
        whole=tuple(count == 1 for count in boxes),
        stages=tuple(stages),
        team=team,
        room=room,
    )


def growing(draft: SharedKernel, chip: Chip) -> Iterator[SharedKernel]:
    """The kernel with a box for each budget, grown where that saves the most halo and runs."""
    stencil, splits = draft.stencil, draft.splits
    grid = tiles(stencil, splits)
    box = [
        c.spacing if divides(d, c) else n
        for d, c, n in zip(stencil.dims, splits, grid, strict=True)
    ]
    best = _boxed(draft, box)

    def moved(kernel: SharedKernel) -> float:
        size = sum(stage.size + _RUN_BYTES * stage.runs for stage in kernel.stages)
        return float(size * kernel.blocks)

    def grown(small: SharedKernel, number: int, budget: int) -> SharedKernel | None:
        now = small.box[number]
        for count in (
            (4 * now, 2 * now, now * 5 // 4 + 1)[number > 0 :] if now < grid[number] else ()
        ):
            # Boxes come out even, but the first dimension's must not depend on its size.
            boxes = max(grid[number] // count, 1)
            count = ceil_div(grid[number], boxes) if number else min(count, grid[0])
            if number == len(grid) - 1 and WARP // 2 < count < grid[number]:
                count = ceil_div(count, WARP // 2) * (WARP // 2)  # whole sectors
            count = min(
                ceil_div(count, splits[number].spacing) * splits[number].spacing, grid[number]
            )
            kernel = _boxed(draft, [*small.box[:number], count, *small.box[number + 1 :]])
            if kernel.room <= budget:
                return kernel
        return None

    enough_blocks = max(stencil.traffic // (4 * chip.sm_count), 4096)
    for budget in sorted({min(budget, enough_blocks) for budget in _BUDGETS}):
        inner = range(len(grid) - 1, 0, -1)
        while larger := [kernel for n in inner if (kernel := grown(best, n, budget))]:
            best = min(larger, key=moved)
        while deeper := grown(best, 0, budget):
            best = deeper
        yield best


def _unboxed_load(stencil: Stencil, splits: Splits) -> costs.CostTerms:
    """A first look, as if one box held everything."""
    pitches = {operand.name: stencil.strides(operand.name) for operand in stencil.operands}
    return costs.CostTerms(*_conflicts(stencil, splits, tiles(stencil, splits), pitches))


def _conflicts(
    stencil: Stencil, splits: Splits, box: Sequence[int], pitches: Mapping[str, Sequence[int]]
) -> tuple[float, float]:
    """The cost of a warp's reading a source, and writing a target: the most words in one bank."""

    def cycles(operand: Operand) -> int:
        if operand.name not in pitches:
            return 1
        access = costs.warp_access(stencil, splits, box, operand, pitches[operand.name])
        return access.conflicts * ceil_div(operand.size, 4)

    return 3.2 * sum(map(cycles, stencil.sources)), 3.6 * sum(map(cycles, stencil.at_target))


def _load(kernel: SharedKernel) -> costs.CostTerms:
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
    return costs.CostTerms(
        *_conflicts(stencil, kernel.splits, kernel.box, pitches),
        memory=1 + 0.19 * halo + run_bytes * blocks / stencil.traffic,
        block=costs.BlockTerms(blocks, kernel.team, threads, kernel.room, copying, wait=1900),
    )


def fits(kernel: SharedKernel, chip: Chip) -> bool:
    return kernel.room <= min(chip.shared_bytes, _BUDGETS[-1])


def unstageable(stencil: Stencil) -> str | None:
    if not stencil.windowed:
        return "no axis is pooled"
    for operand in stencil.operands:
        if any(number % operand.size for number in (stencil.align, *stencil.strides(operand.name))):
            return f"{operand.name} is not aligned to its elements"
    return stencil.why_not_contiguous(stencil.operands)


def shared(stencil: Stencil, chip: Chip, contested: bool = True) -> GpuKernel | str:
    """Unless it is `contested`, it does not give way to a direct tile that looks cheaper."""
    if reason := unstageable(stencil):
        return reason

    def first_look(option: tuple[Splits, OpCounts]) -> float:
        splits, counted = option
        return costs.estimate(stencil, chip, splits, counted, _unboxed_load(stencil, splits))

    options = sorted(candidates(stencil, chip, 1), key=first_look)
    kernels = [
        (costs.estimate(stencil, chip, splits, counted, _load(kernel)), kernel)
        for splits, counted in options[:_FINALISTS] + options[_FINALISTS :: 2 * _FINALISTS][:3]
        for kernel in growing(SharedKernel(stencil, splits), chip)
        if fits(kernel, chip)
    ]
    if not kernels:
        return "a tile's sources do not fit in shared memory"
    cost, kernel = min(kernels, key=lambda option: option[0])
    rival, splits = direct.cheapest(stencil, chip, direct.most_lanes(stencil))
    if contested and rival < cost * (_VECTORS if splits[-1].lanes > 1 else 1):
        return "tiles that read main memory directly look cheaper"
    return kernel
