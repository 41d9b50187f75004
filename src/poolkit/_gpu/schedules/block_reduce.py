"""The schedule for long windows that lie far apart, as in global pooling or a batch's statistics.

Several threads reduce each window together. Each folds a strided share of the taps, and they then
merge their states through shared memory, in one or two rounds. A window is either contiguous, or a
column: one of a few that lie side by side along an unpooled innermost axis.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolkit._gpu.builder import CHUNK, MAX_THREADS, SECTOR, WARP, PtxBuilder
from poolkit._gpu.candidates import only_loops
from poolkit._gpu.kernel import Chip, GpuKernel, aligned_lanes, describe_tile
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Type, Value, ceil_div, minimum, unravel
from poolkit._stencil.access import Taps
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import long_run_declines, power_of_two_up_to, unrolls
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import Cooperative

_UNROLL = 4
_SHORTEST_ROW = 16
# If an SM has at most so many windows, a thread's loops over even short rows would keep it waiting.
_FEW_WINDOWS, _SHORTEST_ROW_OF_FEW, _LEAST_TAPS_OF_FEW = 32, 4, 48
# The states that one thread merges in the first round.
_RADIX = 16
# At such a stride a thread for each window would not coalesce, so rereading from the cache wins.
_MIN_FRAME_STRIDE = 64
_MOST_FRAME_OVERLAP = 32
# A block's shared memory holds too few larger windows to give each a thread.
_SHORT_BYTES = 2048
# With fewer taps, a thread for each window would keep the GPU waiting on its long loop.
_MANY_TAPS_AN_SM = 1 << 15

# More columns than this fill a GPU with a thread each, once they are split into a few parts.
_MOST_COLUMNS, _USUAL_PARTS = 4096, 8
# Up to this traffic, a second launch would cost more than parts save.
_ONE_LAUNCH_BYTES = 16 << 20
MOST_SPLIT_OVERLAP = 3
"""Windows that overlap more are split into parts only as columns."""
# A shorter column is one thread's, and a longer one is split into at most so many parts.
_COLUMN_LENGTHS = range(64, 1024 + 1)
# The threads along a row: enough for a line of the cache, or if blocks would be few for a sector.
_WIDE, _NARROW = 8, 2
_MANY_TAPS = 16
_THREADS_AN_SM = 2048


@dataclass(frozen=True)
class BlockReduceKernel(GpuKernel):
    """A kernel in which `window_threads` threads share a window. Each has a rank among them."""

    lanes: int
    window_threads: int
    rows: int = 1
    """So many of a window's rows are read side by side, each by its share of the threads."""
    last_batch: int = 1
    whole_vectors: bool = False
    """Whether each window starts and ends between two vectors, which then need no masks."""

    @property
    def threads(self) -> int:
        return MAX_THREADS

    @property
    def _windows(self) -> int:
        """The windows of one block."""
        return self.threads // self.window_threads

    @property
    def blocks(self) -> Number:
        return ceil_div(self.stencil.targets, self._windows)

    @property
    def shared_bytes(self) -> int:
        return self._field_offset(self.stencil.rule.state)

    def _field_offset(self, earlier: Sequence[Type]) -> int:
        states = self.window_threads * (self._windows | 1)
        return sum(ceil_div(states * type.size, CHUNK) * CHUNK for type in earlier)

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def tiling(self) -> str:
        tile = describe_tile([1] * len(self.stencil.dims), self.lanes)
        return f"{tile}, {self.window_threads} threads a window"

    def _locate_state(self, builder: PtxBuilder, window: Number, rank: Number) -> list[Pointer]:
        """The fields of one thread's state. An odd pitch between ranks avoids bank conflicts."""
        position = rank * (self._windows | 1) + window
        fields, pointers = self.stencil.rule.state, []
        for field, type in enumerate(fields):
            start = replace(builder.shared + self._field_offset(fields[:field]), align=type.size)
            pointers.append(start.step(position, type.size))
        return pointers

    def _target(self, target_id: Value, lanes: int = 1) -> list[Value]:
        """A target's coordinates, or with several `lanes` those of a vector of targets."""
        *outer, inner = [dim.targets for dim in self.stencil.dims]
        last = self.stencil.targets // lanes - 1
        return unravel(minimum(target_id, last), [*outer, inner // lanes])

    def _fold(self, frame: Frame, block: Value, thread: Value) -> list[tuple[Value, Value, State]]:
        """Fold a thread's taps. Give each state after its window in the block and its rank."""
        stencil, threads = self.stencil, self.window_threads
        window, rank = thread // threads, thread % threads
        *outer, inner = self._target(block * self._windows + window)
        walks = [
            Split().start(frame, dim, at) for dim, at in zip(stencil.dims, outer, strict=False)
        ]
        builder, dim, along = frame.builder, stencil.dims[-1], threads // self.rows
        if self.rows > 1:
            across = stencil.windowed[-2]
            walks[across] = Cooperative(
                builder, stencil.dims[across], outer[across], 1, 1, False, rank // along, self.rows
            )
        share = not self.whole_vectors, rank % along, along, self.last_batch
        walks.append(Cooperative(builder, dim, inner, self.lanes, _UNROLL, *share))
        ((_, state),) = Tile(Operands(frame, stencil, self.lanes), walks).states()
        return [(window, rank, merge_lanes(stencil.rule, state))]

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        stencil, rule = self.stencil, self.stencil.rule
        # Other passes go upwards, so going down finds the last one's end in the cache, and leaves
        # the next one its start.
        block = (self.blocks - 1 - builder.block_id(self.blocks)).assume(0, self.blocks - 1)
        first = block * self._windows

        def store_state(window: Value, rank: Value, state: State) -> None:
            for field, value in zip(self._locate_state(builder, window, rank), state, strict=True):
                field.store(value)

        def fold(thread: Value) -> None:
            for window, rank, state in self._fold(frame, block, thread):
                store_state(window, rank, state)

        def merge(states: int, left: int) -> None:
            """Merge each window's `states` until so many are `left`, and finish the last."""

            def run(thread: Value) -> None:
                window, rank = thread % self._windows, thread // self._windows
                state = None
                with builder.when(rank < left):
                    for other in range(0, states, left):
                        pointers = self._locate_state(builder, window, rank + other)
                        fields = zip(pointers, rule.state, strict=True)
                        part = tuple(field.load(type) for field, type in fields)
                        state = rule.merge(state, part) if state else part
                    assert state
                    if left > 1:
                        store_state(window, rank, state)
                    else:
                        exists = first + window < stencil.targets
                        operands = Operands(frame, stencil)
                        at = [Index(each, each, exists) for each in self._target(first + window)]
                        operands.store(at, rule.finish(state, Site(operands, at)))

            builder.phase(self.threads, run)

        builder.phase(self.threads, fold)
        states = self.window_threads
        if states > _RADIX:
            merge(states, states // _RADIX)
            states //= _RADIX
        merge(states, 1)


@dataclass(frozen=True)
class ColumnsKernel(BlockReduceKernel):
    """A kernel in which each thread has one rank in `lanes` neighbouring columns."""

    @property
    def _windows(self) -> int:
        return super()._windows * self.lanes

    def _fold(self, frame: Frame, block: Value, thread: Value) -> list[tuple[Value, Value, State]]:
        stencil, lanes, threads = self.stencil, self.lanes, self.window_threads
        width = self.threads // threads
        vector, rank = thread % width, thread // width
        *outer, inner = self._target(block * width + vector, lanes)
        walks = [
            Cooperative(frame.builder, dim, at, 1, _UNROLL, False, rank, threads, self.last_batch)
            if dim.access
            else Split().start(frame, dim, at)
            for dim, at in zip(stencil.dims, outer, strict=False)
        ]
        walks.append(Split(lanes=lanes).start(frame, stencil.dims[-1], inner))
        ((_, state),) = Tile(Operands(frame, stencil, lanes), walks).states()
        return [
            (
                vector * lanes + lane,
                rank,
                tuple(field.broadcast(lanes).lane(lane) for field in state),
            )
            for lane in range(lanes)
        ]


def _last_batch(vectors: int, threads: int) -> int:
    return int(min(ceil_div(vectors, threads), _UNROLL - 1))


def _has_row_mask(stencil: Stencil) -> bool:
    """Whether a later source, such as a mask of tokens, is one element all along each row."""
    return any(not stencil.strides(operand.name)[-1] for operand in stencil.sources[1:])


def _column_lanes(stencil: Stencil) -> int:
    """The lanes of a pass that reduces a few long columns, or 0 for any other pass."""
    if len(stencil.windowed) != 1 or stencil.dims[-1].access or not stencil.rule.associative:
        return 0
    dim = stencil.dims[stencil.windowed[0]]
    assert dim.access
    plain = dim.access.forward and not (dim.access.scattered or dim.access.border)
    # Threads that took a column each would not coalesce along a narrow row.
    narrow = (
        dim is stencil.dims[-2] and stencil.dims[-1].targets * stencil.operands[0].size < SECTOR
    )
    # Waiting for a mask too, a thread with a whole column would have too few loads in flight.
    masked = _has_row_mask(stencil)
    parts = dim.access.parts if dim.overlap <= MOST_SPLIT_OVERLAP else _USUAL_PARTS
    few = stencil.targets <= _MOST_COLUMNS * parts
    suits = narrow or masked or stencil.traffic <= _ONE_LAUNCH_BYTES
    gains = dim.overlap <= _MOST_FRAME_OVERLAP if few else dim.overlap == 1 and suits
    if stencil.rule.pivot_taps:  # which needs its whole window in one tile
        return 0
    if not (plain and gains and dim.access.axis.dilation == 1 and dim.length >= _COLUMN_LENGTHS[0]):
        return 0
    read = [*stencil.sources, *stencil.uniforms]
    return aligned_lanes(stencil, read, repeats=masked)


def column_parts(stencil: Stencil, chip: Chip) -> int | None:
    """How many parts to split each column into, if the pass has columns."""
    lanes, ranks = _column_lanes(stencil), MAX_THREADS // _WIDE
    if not lanes:
        return None
    # Joining parts takes a launch, which is not worth it if there are threads for every SM.
    spread = stencil.targets // lanes >= 2 * chip.sm_count
    if stencil.volume <= _COLUMN_LENGTHS[-1] * (4 if spread else 1):
        return 1
    filling = _THREADS_AN_SM * chip.sm_count // (stencil.targets // lanes * ranks)
    return min(filling, stencil.volume // (2 * _UNROLL * ranks), _COLUMN_LENGTHS[-1])


def _columns(stencil: Stencil, chip: Chip, lanes: int) -> ColumnsKernel:
    fills = stencil.targets >= _WIDE * lanes * chip.sm_count
    # If such columns are many, each thread has enough taps to outweigh merging its state.
    taps = _MANY_TAPS if fills and _has_row_mask(stencil) else 2
    threads = min(MAX_THREADS // (_WIDE if fills else _NARROW), max(stencil.volume // taps, 2))
    threads = power_of_two_up_to(threads)
    return ColumnsKernel(stencil, lanes, threads, last_batch=_last_batch(stencil.volume, threads))


def _shortest_row(stencil: Stencil, chip: Chip) -> int:
    few = stencil.targets <= _FEW_WINDOWS * chip.sm_count and stencil.volume >= _LEAST_TAPS_OF_FEW
    loops = only_loops(stencil, chip) or not all(unrolls(stencil.dims[n]) for n in stencil.windowed)
    return _SHORTEST_ROW_OF_FEW if few and loops else _SHORTEST_ROW


def _shared_rows(stencil: Stencil, shortest: int) -> int:
    """How many rows of a window that is long on the innermost axis its threads could share out."""
    if len(stencil.windowed) < 2 or long_run_declines(stencil, shortest, any_stride=True):
        return 1
    dim = stencil.dims[stencil.windowed[-2]]
    assert dim.access
    plain = dim.access.forward and not (dim.access.scattered or dim.access.border)
    return dim.length if plain and dim.access.axis.dilation == 1 else 1


def block_reduce(stencil: Stencil, chip: Chip) -> BlockReduceKernel | str:
    if lanes := _column_lanes(stencil):
        return _columns(stencil, chip, lanes)
    axis = stencil.dims[-1].regular
    overlap = _MOST_FRAME_OVERLAP if axis and axis.stride >= _MIN_FRAME_STRIDE else 3
    shortest = _shortest_row(stencil, chip)
    if reason := long_run_declines(stencil, shortest, overlap, any_stride=True):
        return reason
    lanes, dim = aligned_lanes(stencil, stencil.sources), stencil.dims[-1]
    filling = _THREADS_AN_SM * chip.sm_count / stencil.targets
    size = stencil.operands[0].size
    short = lanes * size < CHUNK and dim.length < 256 and stencil.volume * size <= _SHORT_BYTES
    many = stencil.targets * stencil.volume > _MANY_TAPS_AN_SM * chip.sm_count
    if short and many and not stencil.why_not_contiguous(stencil.sources):
        return "windows are many, short and not aligned"
    vectors = math.ceil(dim.length / lanes)
    threads = min(stencil.volume / lanes / _UNROLL, vectors, MAX_THREADS)
    # A large state is dear to merge, so fewer threads share it, as long as they fill the GPU.
    fewer = stencil.volume / lanes / _UNROLL / len(stencil.rule.state)
    along = power_of_two_up_to(min(threads, max(fewer, filling, WARP)))
    rows = power_of_two_up_to(
        min(min(filling, MAX_THREADS) / along, _shared_rows(stencil, shortest))
    )
    assert isinstance(dim.access, Taps)
    whole = dim.access.axis.is_global and dim.length % lanes == 0
    # Masking the lanes of vectors that may not exist costs more than the wait.
    last_batch = _last_batch(vectors, along) if whole or lanes == 1 else 1
    return BlockReduceKernel(stencil, lanes, along * rows, rows, last_batch, whole)
