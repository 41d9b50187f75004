"""The schedule that runs two passes as one kernel, so the array between never leaves the chip.

That serves large windows, which go an axis at a time, and the two groups of a crowded max.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from poolkit._gpu import costs
from poolkit._gpu.builder import CHUNK, WORD
from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._problem.axis import Windows
from poolkit._stencil.access import Pooled
from poolkit._stencil.passes import Scratch, by_axis
from poolkit._stencil.stencil import FIRST_ARRAY, Stencil
from poolkit._tiles.counts import has_regular_footprint, tiles

from . import argmax_runs, direct, shared, shared_costs
from .block_tiles import grown, why_not_copyable
from .chain_kernel import ChainKernel, Links, chain_kernel, granules
from .shared_kernel import SharedKernel

_MIN_OVERLAP = 36
_MANY_SOURCES = 3
_BEST_TILES = 2
# Passes that are launched apart take about so many times a copy of their bytes.
_APART = 1.1
# No array lies at this offset in the scratch, so links that are said to lie there clash with none.
_UNUSED = 1 << 60
_KEPT_APART = Pooled.of(Windows(1, 1, 1), -1)


def _links(producer: Stencil, consumer: Stencil) -> Links:
    """The temporaries that one writes and the other reads, or none if they share any other."""
    written = {
        ref: operand.name
        for operand, ref in zip(producer.operands, producer.refs, strict=True)
        if operand.is_written and ref.slot < FIRST_ARRAY
    }
    links = []
    for operand, ref in zip(consumer.operands, consumer.refs, strict=True):
        aliases = any(
            ref == other or ref.slot == other.slot >= FIRST_ARRAY for other in producer.refs
        )
        if operand.is_source and ref in written:
            links.append((written[ref], operand.name))
        elif ref in written or (operand.is_written and aliases):
            return ()
    return tuple(links)


def _canonical_beside(stencil: Stencil, other: Stencil) -> Stencil:
    """The canonical stencil, but without merging the dimensions that the other pools."""
    dims = [
        replace(dim, pooled=_KEPT_APART) if (its.access or its.pooled) and not dim.pooled else dim
        for dim, its in zip(stencil.dims, other.dims, strict=True)
    ]
    stencil = replace(stencil, dims=tuple(dims)).canonicalised()
    dims = [replace(d, pooled=None) if d.pooled is _KEPT_APART else d for d in stencil.dims]
    return replace(stencil, dims=tuple(dims))


def _stages(stencil: Stencil, chip: Chip) -> Iterator[SharedKernel]:
    """One pass with its most promising thread tiles, for each length of vector."""
    if segments := argmax_runs.in_segments(stencil):
        yield segments
    most = 1 if stencil.dims[-1].access else direct.most_lanes(stencil)
    size = max(operand.size for operand in stencil.operands)
    for lanes in [n for n in (4, 2) if n <= most and WORD <= n * size <= CHUNK] or [1]:
        kernels = shared.thread_tiles(stencil, chip, lanes)
        tiled = (k for k in kernels if k.splits[stencil.windowed[0]].walk != "looped")
        yield from itertools.islice((k for k in tiled if k.splits[0].count == 1), _BEST_TILES)


def linked(passes: Sequence[Stencil]) -> tuple[Stencil, Stencil, Links] | str:
    """The producer, the consumer and their links, or why the passes are no chain."""
    if len(passes) != 2 or len(passes[0].dims) != len(passes[1].dims):
        return "it takes two passes"
    producer, consumer = _canonical_beside(*passes), _canonical_beside(*passes[::-1])
    links, shape = _links(producer, consumer), [dim.targets for dim in producer.dims]
    if not links or shape != [dim.sources for dim in consumer.dims]:
        return "the second pass does not just read the first's results"
    along = [*producer.windowed, *consumer.windowed]
    if len(producer.windowed) != 1 or len(along) != 2 or along[0] == along[1]:
        return "the passes do not pool one axis each"
    if producer.wide or consumer.wide:
        return "an axis is too long"
    return why_not_copyable(producer) or why_not_copyable(consumer) or (producer, consumer, links)


def ranked(passes: Sequence[Stencil], chip: Chip) -> list[tuple[float, ChainKernel]] | str:
    """The candidate kernels with their estimates, the lowest first, or why there is none."""
    pair = linked(passes)
    if isinstance(pair, str):
        return pair
    producer, consumer, links = pair
    if producer.traffic < chip.small_traffic:
        return "the arrays are so small that they stay in the cache"
    kernels = [
        (costs.estimate(shared_costs.cost_terms(kernel), chip), kernel)
        for first, second in itertools.product(_stages(producer, chip), _stages(consumer, chip))
        if _is_regular(first) and _is_regular(second)
        for kernel in grown(
            functools.partial(chain_kernel, first, second, links),
            granules(first, second),
            tiles(consumer, second.splits),
            consumer.traffic,
            chip,
        )
    ]
    return sorted(kernels, key=lambda option: option[0]) or "no tile fits in shared memory"


def _is_regular(kernel: SharedKernel) -> bool:
    return all(map(has_regular_footprint, kernel.stencil.dims, kernel.splits))


def _quicker_than(time: float, passes: Sequence[Stencil], chip: Chip) -> GpuKernel | str:
    """The best kernel, if it beats a `time` that is given as the bytes of a copy."""
    kernels = ranked(passes, chip)
    if isinstance(kernels, str):
        return kernels
    cost, kernel = kernels[0]
    return kernel if cost * kernel.traffic < time else "another way is estimated to be faster"


def chain_of(passes: Sequence[Stencil], chip: Chip) -> GpuKernel | str:
    """The kernel of two passes, which would otherwise be launched one after the other."""
    return _quicker_than(_APART * sum(each.traffic for each in passes), passes, chip)


def is_crowded(stencil: Stencil) -> bool:
    """Whether so many windows overlap that a single tile over all axes is out of the question."""
    limit = 169 if len(stencil.rule.state) == 1 else 81
    return stencil.overlap > limit or max(dim.overlap for dim in stencil.dims) > 32


def axis_passes(stencil: Stencil) -> list[Stencil]:
    """A pass for each of two axes whose windows overlap enough to gain by that, or else none."""
    rule = stencil.rule
    separable = rule.associative and not rule.pivot_taps and len(stencil.windowed) == 2
    if not separable or stencil.overlap <= _MIN_OVERLAP:
        return []
    # Going across the rows first, threads load their own sources, so many take no shared memory.
    across = len(stencil.sources) >= _MANY_SOURCES and not rule.numbering
    return by_axis(stencil, Scratch(_UNUSED, CHUNK), outermost_first=across)


@functools.lru_cache(maxsize=4)
def chain(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    passes = axis_passes(stencil)
    if not passes:
        return "it takes windows that overlap much, along two axes"
    if is_crowded(stencil) or stencil.traffic < chip.small_traffic:
        return chain_of(passes, chip)
    cost = direct.cheapest(stencil, chip, direct.most_lanes(stencil))[0]
    tiled = shared.cheapest(stencil, chip)
    cost = cost if isinstance(tiled, str) else min(cost, tiled[0])
    return _quicker_than(cost * stencil.traffic, passes, chip)
