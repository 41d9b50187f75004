"""The schedule for pooled or narrow innermost axes: chooses a staged kernel's tile and box."""

import collections
import math
from collections.abc import Iterator
from dataclasses import replace

from poolkit._codegen.geometry import Taps
from poolkit._codegen.parameters import Count, Fixed
from poolkit._codegen.rules.base import Operand
from poolkit._codegen.stencil import Dim, Stencil
from poolkit._codegen.tile import Cut
from poolkit._codegen.tiling import Tally, tiles
from poolkit._codegen.values import ceil_div

from . import costs, direct
from .block import CHUNK, MAX_THREADS
from .kernel import Chip, GpuKernel
from .stage import Side, Stage
from .staged import Staged, span, unclamped

# Several blocks must fit on a processor, so that some load while others compute.
_BUDGETS = (16 << 10, 27 << 10, 44 << 10, 72 << 10)
_MAX_ROOM = 72 << 10

# What one more run costs, as bytes moved.
_RUN_BYTES = 29

# How many of the tiles that look best without a box get one.
_FINALISTS = 6

_WARP = 32


def _divides(dim: Dim, cut: Cut) -> bool:
    """Whether a box may take only a part of the dimension."""
    reach = dim.reach
    return not reach or (reach.periodic and (isinstance(reach, Taps) or cut.walk != "looped"))


def _sides(stencil: Stencil, cuts: costs.Cuts, box: list[int], operand: Operand) -> list[Side]:
    sides = []
    for dim, cut, count in zip(stencil.dims, cuts, box, strict=True):
        if count >= cut.tiles(dim):
            sides.append(Side(0, 0, int(dim.extent(operand)), whole=True))
        else:
            first, last, step = span(dim, cut, operand)
            sides.append(Side(first, count * step, (count - 1) * step + last - first + 1, False))
    return sides


def _staged_operands(draft: Staged) -> list[Operand]:
    """Results too, unless neighbouring threads write whole sectors together anyway."""
    stencil, cuts = draft.stencil, draft.cuts
    grid = tiles(stencil, cuts)
    results = [
        operand
        for operand in stencil.operands
        if operand.role == "result"
        and (draft.scatters or operand.size < 4 or costs.ragged(stencil, cuts, grid, operand))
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
    team = max(ceil_div(math.prod(box), 32 * rounds) * 32, 64)
    first, *boxes = map(ceil_div, tiles(stencil, cuts), box)
    return replace(
        draft,
        box=tuple(Fixed(1) if count == 1 else count for count in box),
        boxes=(Count(first), *[Fixed(1) if count == 1 else count for count in boxes]),
        whole=tuple(count == 1 for count in (first, *boxes)),
        stages=tuple(stages),
        team=team,
        room=room,
    )


def growing(draft: Staged, chip: Chip) -> Iterator[Staged]:
    """The kernel with a box for each budget, grown where that saves the most halo and runs."""
    stencil, cuts = draft.stencil, draft.cuts
    grid = tiles(stencil, cuts)
    box = [1 if _divides(d, c) else n for d, c, n in zip(stencil.dims, cuts, grid, strict=True)]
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
            if number == len(grid) - 1 and _WARP // 2 < count < grid[number]:
                count = ceil_div(count, _WARP // 2) * (_WARP // 2)  # whole sectors
            count = min(count, grid[number])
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


def _conflicts(stencil: Stencil, cuts: costs.Cuts, operand: Operand) -> float:
    """The cycles that a warp's access takes: the most distinct words that it has in one bank."""
    addresses, pitch = [0], operand.size
    for dim, cut in zip(stencil.dims[::-1], cuts[::-1], strict=True):
        count = min(cut.tiles(dim), 32)
        step = (
            span(dim, cut, operand)[2]
            if _divides(dim, cut)
            else dim.extent(operand) / cut.tiles(dim)
        )
        addresses = [at + int(n * step) * pitch for n in range(count) for at in addresses][:64]
        pitch *= dim.extent(operand)
        if len(addresses) >= 32:
            break
    banks = collections.Counter(word % 32 for word in {at // 4 for at in addresses[:32]})
    return max(banks.values()) * max(operand.size / 4, 1) ** 0.5


def _demand(stencil: Stencil, cuts: costs.Cuts, counted: Tally) -> costs.Demand:
    read = sum(1.1 + 1.3 * _conflicts(stencil, cuts, operand) for operand in stencil.sources)
    write = sum(0.85 * _conflicts(stencil, cuts, operand) for operand in stencil.at_target)
    return costs.Demand(read * counted.reads + write * counted.targets, 0, registers=0.5)


def _estimate(kernel: Staged, chip: Chip, counted: Tally, demand: costs.Demand) -> float:
    stencil, cuts, names = kernel.stencil, kernel.cuts, [stage.name for stage in kernel.stages]
    busy = ceil_div(math.prod(kernel.box), 32) * 32
    idle = busy * kernel.blocks / math.prod(tiles(stencil, cuts))
    threads = min(2048, 65536 / min(costs.registers(stencil, cuts, counted, demand.registers), 255))
    resident = min(chip.shared_bytes / (kernel.room + 1024), threads / kernel.team, 32)
    memory = (
        _RUN_BYTES * sum(stage.runs for stage in kernel.stages) * kernel.blocks / stencil.traffic
    )
    memory += sum(
        costs.ragged(stencil, cuts, kernel.box, operand)
        for operand in stencil.at_target
        if operand.name not in names
    )
    demand = demand._replace(
        memory=memory,
        stretch=idle * (1 + 200 / (resident * min(busy, kernel.team))),
        overhead=91 * kernel.blocks * kernel.team / idle,
    )
    unfilled = max(min(chip.processors, stencil.traffic >> 14) / kernel.blocks, 1)
    return costs.estimate(stencil, chip, cuts, counted, demand) * unfilled


def fits(kernel: Staged, chip: Chip) -> bool:
    return kernel.room <= min(chip.shared_bytes, _MAX_ROOM)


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
    options = [(c, n, _demand(stencil, c, n)) for c, n in costs.candidates(stencil, 1)]
    options.sort(key=lambda option: costs.estimate(stencil, chip, *option))
    kernels = [
        (_estimate(kernel, chip, counted, demand), kernel)
        for cuts, counted, demand in options[:_FINALISTS]
        + options[_FINALISTS :: 2 * _FINALISTS][:3]
        for kernel in growing(Staged(stencil, cuts), chip)
        if fits(kernel, chip)
    ]
    if not kernels:
        return "a tile's sources do not fit in shared memory"
    cost, kernel = min(kernels, key=lambda option: option[0])
    rival, cuts = direct.cheapest(stencil, chip)
    if contested and rival < cost * (1.12 if cuts[-1].lanes > 2 else 1):
        return "tiles that read main memory directly look cheaper"
    return kernel
