"""Picks a thread's tile: the smallest that keeps the processor's work below the memory's."""

import itertools
import math
from collections.abc import Callable, Iterator

from poolkit._codegen.stencil import Dim, Stencil
from poolkit._codegen.tile import Cut
from poolkit._codegen.tiling import Tally, shares_loop, slides, tally, tiles, unrolls

from .kernel import Chip

Cuts = tuple[Cut, ...]

Access = Callable[[Cuts], tuple[float, float]]
"""The cycles of the load-store unit that a warp takes to read a source and to write a target."""

_COUNTS = (1, 2, 3, 4, 5, 7, 8, 10, 14, 16)
_SLIDING_COUNTS = (7, 8, 15, 16, 31)
_MAX_CODE = 2400
_MAX_REGISTERS = 128

# An H100 issues 10 instructions a thread for each byte that its memory moves.
_GOOD_ENOUGH = 4.0


def _ways(stencil: Stencil, dim: Dim, few: bool) -> Iterator[Cut]:
    """The cuts worth a look on one pooled dimension."""
    if unrolls(dim):
        counts = _COUNTS[:2] + _COUNTS[3:4] if few else _COUNTS
        yield from (
            Cut("unrolled", n) for n in counts if n == 1 or Cut("unrolled", n - 1).tiles(dim) > 1
        )
    if dim.reach and slides(stencil, dim) and dim.overlap > 12:
        counts = tuple(
            n for n in _SLIDING_COUNTS if n <= min(dim.length // dim.reach.step, dim.targets)
        )
        yield from (Cut("sliding", count, unroll=4) for count in counts)
    if not unrolls(dim) or dim.length > 7:
        innermost = not any(other.reach for other in stencil.dims[stencil.dims.index(dim) + 1 :])
        yield Cut(unroll=(8 if dim.length >= 32 else 4) if innermost and dim.length >= 4 else 1)
        if shares_loop(dim):
            yield from (Cut(count=count) for count in (4, 7) if count <= dim.targets)


def _candidates(stencil: Stencil, lanes: int) -> Iterator[Cuts]:
    reaching = [dim for dim in stencil.dims if dim.reach]
    options = []
    for dim in stencil.dims:
        if dim.reach:
            outer = len(reaching) - reaching.index(dim)
            ways = list(_ways(stencil, dim, few=outer > 2))
            options.append(ways if outer <= 3 else [Cut()])
        else:
            options.append([Cut(lanes=lanes if dim is stencil.dims[-1] else 1)])
    # Copies along an unpooled dimension share the index arithmetic, which matters in loops.
    if not reaching or not all(map(unrolls, reaching)):
        number = 0 if reaching or len(options) > 2 else len(options) - 1
        first = options[number][0]
        copies = [n for n in (4, 8) if n * first.lanes <= stencil.dims[number].targets]
        options[number] += [Cut(count=n, lanes=first.lanes) for n in copies if first.lanes == 1]
    yield from itertools.product(*options)
    yield tuple(Cut(lanes=ways[0].lanes) for ways in options)


def _registers(stencil: Stencil, lanes: int) -> int:
    return sum(max(type.size * lanes // 4, 1) for type in stencil.rule.state)


def _instructions(stencil: Stencil, counted: Tally, lanes: int) -> float:
    rule, registers = stencil.rule, _registers(stencil, lanes)
    unpacks = lanes > 1 and any(o.size < rule.state[0].size for o in stencil.sources)
    read = len(stencil.sources) * (1.5 + lanes * unpacks)
    step = registers * (2 if rule.numbering else 1)
    store = len(stencil.at_target) * 3 + registers * (1 + 2 * rule.needs_windows)
    return (
        50
        + 30 * counted.turns
        + counted.reads * read
        + counted.steps * step
        + counted.targets * store
    )


def ranked(
    stencil: Stencil, chip: Chip, lanes: list[int], access: Access
) -> list[tuple[float, Cuts]]:
    """Tiles of each of these many lanes, cheapest first."""
    bytes_a_target, ranking = stencil.traffic / stencil.targets, []
    for width in lanes:
        for cuts in dict.fromkeys(_candidates(stencil, width)):
            counted = tally(stencil, cuts)
            registers = counted.live * _registers(stencil, width)
            excess = max(counted.code / _MAX_CODE, registers / _MAX_REGISTERS, 1)
            read, write = access(cuts)
            cycles = counted.reads * read + counted.targets * write
            work = 1.5 * _instructions(stencil, counted, width) + 4 * cycles
            moved = counted.targets * width * bytes_a_target
            cost = max(work / moved * counted.waste * (1 + registers / 256), _GOOD_ENOUGH)
            idle = max(512 * chip.processors / math.prod(tiles(stencil, cuts)), 1)
            ranking.append((cost * excess**8 * idle**0.5 + counted.targets / 1000, cuts))
    return sorted(ranking, key=lambda entry: entry[0])
