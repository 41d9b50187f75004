"""The schedule for long contiguous windows that lie far apart, as in global pooling.

Several threads reduce each window together. Each folds a strided share of the taps, and they then
merge their states through shared memory, in one or two rounds.
"""

import math
from dataclasses import dataclass, replace

from poolkit._gpu.builder import CHUNK, MAX_THREADS, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel, aligned_lanes, describe_tile
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, ceil_div, minimum, unravel
from poolkit._stencil.frame import Frame
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.counts import long_run_declines, power_of_two_up_to
from poolkit._tiles.splits import Split
from poolkit._tiles.tile import Tile, merge_lanes
from poolkit._tiles.walks import Cooperative

_UNROLL = 4
# The states that one thread merges in the first round.
_RADIX = 16
# The shared memory for one field of the rule's state: up to 8 bytes a thread, and as much padding.
_FIELD_BYTES = 2 * MAX_THREADS * 8
# At such a stride a thread for each window would not coalesce, so rereading from the cache wins.
_MIN_FRAME_STRIDE = 64
_MOST_FRAME_OVERLAP = 32


@dataclass(frozen=True)
class BlockReduceKernel(GpuKernel):
    """A kernel in which `window_threads` threads share a window. Each has a rank among them."""

    lanes: int
    window_threads: int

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
        return _FIELD_BYTES * len(self.stencil.rule.state)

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
        pointers = []
        for field, type in enumerate(self.stencil.rule.state):
            start = replace(builder.shared + field * _FIELD_BYTES, align=type.size)
            pointers.append(start.step(position, type.size))
        return pointers

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        stencil, rule = self.stencil, self.stencil.rule
        first = builder.block_id(self.blocks) * self._windows

        def target(window: Value) -> list[Value]:
            target_id = minimum(first + window, stencil.targets - 1)
            return unravel(target_id, [dim.targets for dim in stencil.dims])

        def store_state(window: Value, rank: Value, state: State) -> None:
            for field, value in zip(self._locate_state(builder, window, rank), state, strict=True):
                field.store(value)

        def fold(thread: Value) -> None:
            window, rank = thread // self.window_threads, thread % self.window_threads
            *outer, inner = target(window)
            walks = [
                Split().start(frame, dim, at) for dim, at in zip(stencil.dims, outer, strict=False)
            ]
            dim, threads = stencil.dims[-1], self.window_threads
            walks.append(Cooperative(builder, dim, inner, self.lanes, _UNROLL, True, rank, threads))
            ((_, state),) = Tile(Operands(frame, stencil, self.lanes), walks).states()
            store_state(window, rank, merge_lanes(rule, state))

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
                        at = [Index(position, position, exists) for position in target(window)]
                        operands.store(at, rule.finish(state, Site(operands, at)))

            builder.phase(self.threads, run)

        builder.phase(self.threads, fold)
        states = self.window_threads
        if states > _RADIX:
            merge(states, states // _RADIX)
            states //= _RADIX
        merge(states, 1)


def block_reduce(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    axis = stencil.dims[-1].regular
    overlap = _MOST_FRAME_OVERLAP if axis and axis.stride >= _MIN_FRAME_STRIDE else 3
    if reason := long_run_declines(stencil, 16, overlap):
        return reason
    lanes, dim = aligned_lanes(stencil, stencil.sources), stencil.dims[-1]
    if lanes * stencil.operands[0].size < CHUNK and dim.length < 256:
        return "windows are short and not aligned"
    vectors = math.ceil(dim.length / lanes)
    threads = min(stencil.volume / lanes / _UNROLL, vectors, MAX_THREADS)
    return BlockReduceKernel(stencil, lanes, power_of_two_up_to(threads))
