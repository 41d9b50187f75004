"""The schedule for long overlapping windows along a line: scans of short pieces in shared memory.

A block reads a segment's sources once. Threads then scan each piece up and down, and total the
pieces that lie wholly within a window. So each window is three states: the suffix of its first
piece, such a core, and the prefix of its last piece. Nothing is subtracted.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from poolkit._gpu.builder import CHUNK, MAX_THREADS, SECTOR, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel, describe_tile, static_ones
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import Number, Value, ceil_div, clamp, minimum, unravel
from poolkit._problem.axis import Size, Windows
from poolkit._stencil.frame import Frame
from poolkit._stencil.parameters import Sizes
from poolkit._stencil.sites import Index, Operands, Site
from poolkit._stencil.stencil import Stencil
from poolkit._tiles.scan import Scan
from poolkit._tiles.tile import tap_weight

# Odd, so that the threads which scan neighbouring pieces use different banks.
_PIECE = 15
_BATCH = 4
_OVERLAP, _SMALL_PASS_OVERLAP, _COSTLY_OVERLAP = 256, 64, 32
# A pass is small if `small_traffic` has so many bytes for each of its targets.
_SMALL_PASS_BYTES = 16
_MOST_COLUMNS = 8
_FEW_BLOCKS = 4
_USUAL_SHARED_BYTES = 48 << 10
_LEAST_STARTS = 8 * _PIECE


@dataclass(frozen=True)
class BlockScansKernel(GpuKernel):
    """A block takes so many `outputs` along `dim_index`, of `columns` neighbouring lines."""

    grid: Sizes
    dim_index: int
    columns: int
    outputs: Size

    @property
    def axis(self) -> Windows:
        return self.stencil.dims[self.dim_index].windows

    @property
    def first_pieces(self) -> Number:
        """The pieces in which a window starts."""
        return (self.outputs - 1) * self.axis.stride // _PIECE + 1

    @property
    def pieces(self) -> Number:
        return ceil_div((self.outputs - 1) * self.axis.stride + self.axis.window, _PIECE)

    @property
    def rows(self) -> Number:
        """The states of a line: the prefixes, then the suffixes, then two cores a first piece."""
        return self.pieces * _PIECE + self.first_pieces * (_PIECE + 2)

    @property
    def plane_chunks(self) -> Number:
        """The aligned chunks that each byte of a state takes."""
        return ceil_div(self.rows * self.columns, CHUNK)

    @property
    def shared_bytes(self) -> int:
        return int(self.plane_chunks * CHUNK * self.stencil.rule.state_bytes)

    @property
    def blocks(self) -> Number:
        return math.prod(self.grid)

    @property
    def threads(self) -> int:
        return MAX_THREADS

    @property
    def takes_any_window(self) -> bool:
        return True

    @property
    def tiling(self) -> str:
        tile = [*[1] * (len(self.grid) - 1), self.columns]
        tile[self.dim_index] = self.outputs
        return f"block {describe_tile(tile)}"

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        segment = _Segment(self, builder, frame)
        segment.phase(self.pieces * _PIECE, segment.read, _BATCH)
        segment.phase(self.pieces, segment.scan)
        segment.phase(self.first_pieces, segment.total)
        segment.phase(self.outputs, segment.finish, _BATCH)


Store = Callable[[], object]


class _Segment:
    """One block's work. Each phase's method loads for a row and a column, and gives its stores.

    A winner's index counts from the first source of the state that holds it.
    """

    def __init__(self, kernel: BlockScansKernel, builder: PtxBuilder, frame: Frame) -> None:
        stencil, self._kernel, self._builder = kernel.stencil, kernel, builder
        self._rule, self._dim = stencil.rule, stencil.dims[kernel.dim_index]
        self._operands, self._identity = Operands(frame, stencil), stencil.rule.identity(builder)
        self._block = unravel(builder.block_id(kernel.blocks), kernel.grid)
        self._first = self._block[kernel.dim_index] * kernel.outputs
        self._suffixes = kernel.pieces * _PIECE
        self._cores = self._suffixes + kernel.first_pieces * _PIECE
        self._reach = (kernel.axis.window - 1) // _PIECE

    def phase(self, rows: Number, visit: Callable[[Value, Value], Store], batch: int = 1) -> None:
        columns, threads = self._kernel.columns, self._kernel.threads

        def several(count: int, first: Value, nothing: State) -> State:
            numbers = [(first + n * threads).assume(0, rows * columns - 1) for n in range(count)]
            for store in [visit(each // columns, each % columns) for each in numbers]:
                store()
            return nothing

        self._builder.phase(
            threads,
            lambda thread: self._builder.fold_in_batches(
                thread, rows * columns, (), several, threads, batch
            ),
        )

    def _fields(self, row: Number, column: Value) -> list[Pointer]:
        pointers, plane = [], self._builder.shared
        for type in self._rule.state:
            pointers.append(plane.step(row * self._kernel.columns + column, type.size))
            plane = plane.step(self._kernel.plane_chunks, CHUNK * type.size)
        return pointers

    def _load(self, row: Number, column: Value) -> State:
        return tuple(map(Pointer.load, self._fields(row, column), self._rule.state))

    def _store(self, row: Number, column: Value, state: State) -> None:
        for field, value in zip(self._fields(row, column), state, strict=True):
            field.store(value)

    def _joined(self, state: State, later: State, distance: Number) -> State:
        weight = tap_weight(self._kernel.stencil, self._dim)
        return self._rule.combine(state, self._rule.offset_index(later, distance * weight))

    def _element(self, along: Index, column: Value) -> list[Index]:
        at = [Index(each, each) for each in self._block]
        position = self._block[-1] * self._kernel.columns + column
        size = self._kernel.stencil.dims[-1].targets
        at[-1] = Index(minimum(position, size - 1), minimum(position, size - 1), position < size)
        at[self._kernel.dim_index] = along
        return at

    def read(self, row: Value, column: Value) -> Store:
        access, axis = self._dim.access, self._kernel.axis
        assert access
        wanted = axis.start(self._first) + row
        at = access.repeated(wanted) if access.border else clamp(wanted, 0, axis.size - 1)
        state = self._rule.read(Site(self._operands, self._element(Index(at, at), column)))
        real = bool(access.border) or access.all_real or (wanted >= 0) & (wanted < axis.size)
        if real is not True:
            state = self._rule.mask(state, real) if real is not False else self._identity
        return lambda: self._store(row, column, state)

    def scan(self, piece: Value, column: Value) -> Store:
        """The prefixes take the place of the sources' states."""
        first = piece * _PIECE
        states = [self._load(first + n, column) for n in range(_PIECE)]

        def store() -> None:
            prefix, suffix = states[0], states[-1]
            for n in range(1, _PIECE):
                prefix = self._joined(prefix, states[n], n)
                self._store(first + n, column, prefix)
            with self._builder.when(piece < self._kernel.first_pieces):
                for n in reversed(range(_PIECE)):
                    self._store(self._suffixes + first + n, column, suffix)
                    suffix = self._joined(states[n - 1], suffix, 1) if n else suffix

        return store

    def total(self, piece: Value, column: Value) -> Store:
        """A window that starts late in a piece ends a piece later, so there are two cores."""

        def whole(number: Number) -> State:
            return self._load((piece + 1 + number) * _PIECE + (_PIECE - 1), column)

        def add(count: int, first: Value, core: State) -> State:
            for number, state in [(first + n, whole(first + n)) for n in range(count)]:
                core = self._joined(core, state, number * _PIECE)
            return core

        last = self._reach - 1
        short = self._builder.fold_in_batches(1, last, whole(0), add, 1, 2 * _BATCH)
        long = self._joined(short, whole(last), last * _PIECE)

        def store() -> None:
            self._store(self._cores + 2 * piece, column, short)
            self._store(self._cores + 2 * piece + 1, column, long)

        return store

    def finish(self, output: Value, column: Value) -> Store:
        axis, size = self._kernel.axis, self._dim.targets
        start = output * axis.stride
        end, piece = start + (axis.window - 1), start // _PIECE
        core = self._load(self._cores + piece + (end // _PIECE - self._reach), column)
        state = self._load(self._suffixes + start, column)
        state = self._joined(state, core, _PIECE - start % _PIECE)
        state = self._joined(state, self._load(end, column), axis.window - 1 - end % _PIECE)
        target = self._first + output
        inside = minimum(target, size - 1)
        at = self._element(Index(inside, inside, target < size), column)
        results = self._rule.finish(state, Site(self._operands, at))
        return lambda: self._operands.store(at, results)


def _with_starts(stencil: Stencil, dim_index: int, columns: int, starts: int) -> BlockScansKernel:
    """The kernel of equal segments, in each of which windows start at up to so many sources."""
    dim = stencil.dims[dim_index]
    segments = ceil_div(dim.targets, ceil_div(starts, dim.windows.stride))
    counts = {len(stencil.dims) - 1: ceil_div(stencil.dims[-1].targets, columns)}
    grid = static_ones(stencil.grid(counts | {dim_index: segments}))
    return BlockScansKernel(stencil, grid, dim_index, columns, ceil_div(dim.targets, segments))


def _least_overlap(stencil: Stencil, chip: Chip) -> int:
    """Below it, sliding tiles are quicker, though they read each source several times."""
    rule, inner = stencil.rule, stencil.dims[-1]
    if rule.code_size > 1 and (inner.access or inner.targets <= _MOST_COLUMNS):
        return _COSTLY_OVERLAP
    if stencil.targets * _SMALL_PASS_BYTES >= chip.small_traffic:
        return _OVERLAP
    return _SMALL_PASS_OVERLAP * (1 if rule.state_bytes <= CHUNK else 2)


def _fitting_starts(shared_bytes: int, row_bytes: int, window: int) -> int:
    """The inverse of a kernel's `rows`, with some to spare for rounding."""
    return (shared_bytes // row_bytes - window - 4 * _PIECE) * _PIECE // (2 * _PIECE + 2)


def block_scans(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    rule, inner = stencil.rule, stencil.dims[-1]
    scan = Scan.of(stencil, _least_overlap(stencil, chip))
    if isinstance(scan, str):
        return scan
    axis = stencil.dims[scan.dim_index].windows
    if axis.dilation > 1 or rule.pivot_taps:
        return "its windows are dilated, or share a pivot"
    columns = 1 if inner.access else int(inner.targets)
    columns = min(columns, _MOST_COLUMNS, SECTOR // stencil.operands[0].size)
    window, most = axis.window, chip.shared_bytes
    while columns > 1 and _fitting_starts(most, columns * rule.state_bytes, window) < window // 2:
        columns //= 2
    # A thread for each piece, unless that leaves SMs idle or reads each source many times.
    starts = max(MAX_THREADS * _PIECE // columns - window, window)
    filling = stencil.targets * axis.stride // (2 * chip.sm_count * columns)
    starts = max(min(starts, filling), _LEAST_STARTS)
    for limit in min(_USUAL_SHARED_BYTES, most), most // 2, most:
        fitting = _fitting_starts(limit, columns * rule.state_bytes, window)
        if fitting >= min(starts, max(window, _LEAST_STARTS)):
            break
    if fitting < _LEAST_STARTS:
        return "a window's states do not fit in shared memory"
    kernel = _with_starts(stencil, scan.dim_index, columns, min(starts, fitting))
    if kernel.outputs * columns < _LEAST_STARTS and kernel.blocks > _FEW_BLOCKS * chip.sm_count:
        return "the lines are many, and too short to keep a block busy"
    return kernel
