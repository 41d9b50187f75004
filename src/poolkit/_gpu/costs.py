"""The cost model that chooses among tiles and schedules.

It predicts a kernel's time as a multiple of the time to copy as many bytes. Four things can limit
a kernel: global memory, instruction issue, the load/store unit that serves shared memory and the
L1 cache, and the latency of too few resident blocks. A schedule counts what its kernel does in
`CostTerms`, and `predict` multiplies those by the chip's `Weights`.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from poolkit._ir.values import ceil_div
from poolkit._stencil.rule import Operand
from poolkit._stencil.stencil import Dim, Stencil
from poolkit._tiles.counts import OpCounts, has_regular_footprint, operand_footprint
from poolkit._tiles.splits import Split

from .builder import LINE, SECTOR, WARP, WORD
from .candidates import Splits, is_default
from .kernel import Chip
from .weights import Weights

# What an SM has, on an H200.
_THREADS_PER_CYCLE = 128
_SM_BLOCKS = 32
_SM_THREADS = 2048
_SM_REGISTERS = 65536
_THREAD_REGISTERS = 255
_RESERVED_SHARED_BYTES = 1024  # for each block


class TileTerms(NamedTuple):
    """The work of one thread's tile. Reads, combines, code and live state count registers."""

    loops: int
    iterations: float
    loads: int
    stores: int
    reads: int
    masked_share: float
    packed: bool
    combines: int
    combine_weight: str
    """The name of the weight that applies to this rule's combines."""
    code: int
    live: int
    is_default: bool


class CostTerms(NamedTuple):
    """What a kernel does, counted without any weight. `Weights` explains the terms."""

    tile: TileTerms
    traffic: int
    blocks: int
    threads: int
    block_tiles: int
    """The thread tiles of one block."""
    is_direct: bool
    """Whether threads access global memory, and not shared memory."""
    load_steps: int
    """Over a tile's loads: the cache lines if direct, or else the cycles of the busiest bank."""
    store_steps: int
    """Over a tile's stores: the sectors if direct, or else the cycles of the busiest bank."""
    halo: float = 0

    # Of direct kernels.
    unread: float = 0
    """The share of the traffic that is never loaded."""
    wasted_loads: float = 0
    wasted_stores: float = 0
    narrow_loads: bool = False

    # Of kernels that copy block tiles to shared memory, for one block.
    shared_bytes: int = 0
    copied_bytes: int = 0
    copied_elements: int = 0
    runs: int = 0
    unaligned_runs: int = 0
    run_chunks: int = 0
    """The chunks of operands that lie in several runs."""
    word_loads: float = 0
    """The loads of one tile that fetch several narrow elements at once."""

    producer: "CostTerms | None" = None
    """In a chain, the terms of the first pass's tiles."""


def source_share(stencil: Stencil) -> float:
    """The share of a stencil's traffic that its sources make up."""
    return sum(map(stencil.moved, stencil.sources)) / stencil.traffic


class WarpAccess(NamedTuple):
    """The sectors and cache lines that a warp's access touches, and its most words in one bank."""

    sectors: int
    lines: int
    conflicts: int


def warp_access(
    stencil: Stencil,
    splits: Splits,
    block_tile: Sequence[int],
    operand: Operand,
    pitches: Sequence[int],
) -> WarpAccess:
    """One access to an operand by the first warp of a block."""
    spread, threads = [], 1
    dims = list(zip(stencil.dims, splits, block_tile, pitches, strict=True))
    for dim, split, count, pitch in reversed(dims):
        if threads < WARP and count > 1:
            step: float
            if has_regular_footprint(dim, split):
                _, _, step = operand_footprint(dim, split, operand)
            else:
                step = dim.extent(operand) / split.tiles(dim)
            spread.append((split, min(count, ceil_div(WARP, threads)), step, pitch))
            threads *= count
    return _warp_access(tuple(spread), operand.size * splits[-1].lanes)


@functools.lru_cache(maxsize=1024)
def _warp_access(spread: tuple[tuple[Split, int, float, int], ...], size: int) -> WarpAccess:
    addresses = [0]
    for split, count, step, pitch in spread:
        cell = step / (split.count * split.lanes)
        offsets = [int(split.first_cell(tile) * cell) * pitch for tile in range(count)]
        addresses = [at + offset for offset in offsets for at in addresses][:WARP]
    sectors, lines = ({at // unit for at in addresses} for unit in (SECTOR, LINE))
    words = {(at + byte) // WORD for at in addresses for byte in range(0, size, WORD)}
    banks = collections.Counter(word % WARP for word in words)
    return WarpAccess(len(sectors), len(lines), max(banks.values()))


def _padding(dim: Dim, split: Split) -> float:
    """The share of a tile's sources along a dimension that may be padding, and so are masked."""
    if not dim.access or dim.access.all_real or split.walk == "looped" or split.tiles(dim) == 1:
        return 0
    first, last, step = split.footprint(dim)
    beyond = (split.tiles(dim) - 1) * step + last + 1 - dim.sources
    return min((max(-first, 0) + max(beyond, 0)) / (last - first + 1), 1)


def tile_terms(stencil: Stencil, splits: Splits, counts: OpCounts) -> TileTerms:
    rule, lanes = stencil.rule, splits[-1].lanes
    registers = sum(max(type.size * lanes // 4, 1) for type in rule.state)
    padding = [_padding(stencil.dims[dim], splits[dim]) for dim in stencil.windowed]
    if rule.associative:
        # It folds one dimension at a time, so only the innermost masks each source.
        masked_share = padding[-1] if padding else 0
        combine_weight = "combine" if len(rule.state) == 1 else "combine_fields"
    else:
        masked_share = 1 - math.prod(1 - share for share in padding)
        combine_weight = "combine_in_order" if lanes == 1 else "combine_vectors_in_order"
    return TileTerms(
        loops=sum(splits[dim].walk == "looped" for dim in stencil.windowed),
        iterations=counts.iterations,
        loads=len(stencil.sources) * counts.reads,
        stores=len(stencil.at_target) * counts.targets,
        reads=registers * counts.reads,
        masked_share=masked_share,
        packed=rule.associative and bool(rule.numbering) and len(rule.state) == 1,
        combines=registers * counts.combines,
        combine_weight=combine_weight,
        code=registers * counts.code,
        live=registers * counts.live,
        is_default=is_default(stencil, splits),
    )


def _tile_instructions(terms: CostTerms, weights: Weights) -> float:
    tile = terms.tile
    address = weights.global_address if terms.is_direct else weights.shared_address
    read = (
        weights.read + weights.packed_read * tile.packed + weights.masked_read * tile.masked_share
    )
    total = (
        weights.tile
        + weights.loop * tile.loops
        + weights.iteration * tile.iterations
        + weights.store * tile.stores
        + address * tile.loads
        + weights.word_load * terms.word_loads
        + read * tile.reads
        + getattr(weights, tile.combine_weight) * tile.combines
    )
    return total * (1 + weights.long_code * tile.code)


def _copy_instructions(terms: CostTerms, weights: Weights) -> float:
    """What one block issues to copy its block tile."""
    if not terms.shared_bytes:
        return 0
    return (
        weights.copy_thread * terms.threads
        + weights.copy_byte * terms.copied_bytes
        + weights.copy_run_chunk * terms.run_chunks
        + weights.copy_element * terms.copied_elements
    )


def _load_store_time(terms: CostTerms, weights: Weights) -> float:
    """The load/store unit's time for one tile, in instructions."""
    if terms.is_direct:
        load, store = weights.global_load_line, weights.global_store_sector
    else:
        load, store = weights.shared_load_cycle, weights.shared_store_cycle
    return load * terms.load_steps + store * terms.store_steps


def _memory_time(terms: CostTerms, weights: Weights) -> float:
    """Global memory's time, over a copy's."""
    if terms.is_direct:
        return (
            1
            - terms.unread
            + weights.direct_halo * terms.halo
            + weights.wasted_load * terms.wasted_loads
            + weights.wasted_store * terms.wasted_stores
            + weights.direct_code * terms.tile.code
        )
    runs = weights.run_bytes * terms.runs + weights.unaligned_run_bytes * terms.unaligned_runs
    return 1 + weights.shared_halo * terms.halo + runs * terms.blocks / terms.traffic


def predict(terms: CostTerms, chip: Chip) -> float:
    """A kernel's time, over that of a copy with the same traffic."""
    weights = chip.weights
    stages = [terms.producer, terms] if terms.producer else [terms]
    copy = _copy_instructions(terms, weights)
    live = max(stage.tile.live for stage in stages)
    wanted_registers = weights.base_registers + weights.live_registers * live
    registers = min(wanted_registers, _THREAD_REGISTERS)
    resident_blocks = min(
        chip.shared_bytes // (terms.shared_bytes + _RESERVED_SHARED_BYTES) or 1,
        min(_SM_THREADS, _SM_REGISTERS / registers) / terms.threads,
        _SM_BLOCKS,
        ceil_div(terms.blocks, chip.sm_count),
    )
    issued, accessed, in_a_row = copy, 0.0, copy / terms.threads
    for stage in stages:
        tile, tiles = _tile_instructions(stage, weights), ceil_div(stage.block_tiles, WARP) * WARP
        issued += tiles * tile
        accessed += tiles * _load_store_time(stage, weights)
        in_a_row += tile * ceil_div(stage.block_tiles, terms.threads)
    cycles = weights.instruction_cycles * in_a_row + weights.copy_cycles * bool(terms.shared_bytes)
    block_limits = [issued, accessed, cycles * _THREADS_PER_CYCLE / resident_blocks]
    blocks = max(terms.blocks, chip.sm_count)  # an SM without a block idles meanwhile
    times = [limit * blocks * weights.instruction_bytes / terms.traffic for limit in block_limits]
    times.append(_memory_time(terms, weights))
    total: float = sum(time**weights.norm for time in times) ** (1 / weights.norm)
    total *= (wanted_registers / registers) ** 2  # the others spill
    total *= 1 + weights.few_blocks * (3 * terms.shared_bytes / chip.shared_bytes) ** 3
    total *= weights.chain if terms.producer else 1
    return total * weights.narrow_loads if terms.narrow_loads else total


def estimate(terms: CostTerms, chip: Chip) -> float:
    """The number that candidates are ranked by: the prediction, lowered for the default tile."""
    time = predict(terms, chip)
    return time * chip.weights.default_tile if terms.tile.is_default else time
