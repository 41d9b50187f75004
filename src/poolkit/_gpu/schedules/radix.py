"""The schedule for quantiles of long windows: a radix selection by all of a block's threads.

Each round makes a histogram of one byte of the keys that match the bytes found so far, and picks
the bin that holds the rank. For a gradient, further rounds do the same with the numbers of the taps
that hold the key, so equal elements rank in row-major order. Counts are integers, so the order of
the atomic additions changes nothing.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from poolkit._gpu.builder import CHUNK, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import (
    U32,
    Number,
    Type,
    Value,
    ceil_div,
    equal,
    maximum,
    negate,
    select,
)
from poolkit._rules.order import Element, QuantileTaps, Ranking
from poolkit._stencil.frame import Frame
from poolkit._stencil.stencil import Stencil

from .long_windows import HEADER, LongWindowKernel, SharedWindow, add_to, clear, why_not_long

_BINS, _GROUP = 256, 16
# After a record's header come a search and a histogram for each of two ranks, and then in shared
# memory the sums of each group of bins, and perhaps the keys.
_SEARCHES = HEADER
_HISTOGRAMS = _SEARCHES + 2 * CHUNK
_SUMS = _HISTOGRAMS + 2 * _BINS * 4
_KEYS = _SUMS + 2 * _GROUP * 4
_MOST_KEY_BYTES = 32 << 10


class _Search(NamedTuple):
    """The bytes of a key and of a tap's number that are known, and a rank among their elements."""

    key: Value
    number: Value
    rank: Value


@dataclass(frozen=True)
class RadixKernel(LongWindowKernel):
    number_rounds: int = 0
    keeps_keys: bool = False
    """Whether the keys wait in shared memory, so that only the first round reads x."""

    @property
    def key_rounds(self) -> int:
        return self.rule.dtype.size

    @property
    def rounds(self) -> int:
        return self.key_rounds + self.number_rounds

    @property
    def stage_count(self) -> int:
        return 1 + 2 * self.rounds

    @property
    def record_bytes(self) -> int:
        return _SUMS

    @property
    def shared_bytes(self) -> int:
        return int(_KEYS + self.keeps_keys * self.taps * self.rule.dtype.size)

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        _Selection(self, builder, frame).emit()


class _Selection(SharedWindow):
    kernel: RadixKernel
    rule: Ranking

    @property
    def _ranks(self) -> range:
        return range(1 if self.rule.single else 2)

    @property
    def _key_type(self) -> Type:
        return Type("uint", max(self.rule.dtype.bits, 32))

    def _fields(self, which: int) -> list[Pointer]:
        return [self.record + (_SEARCHES + which * CHUNK + offset) for offset in (0, 8, 12)]

    def _search(self, which: int) -> _Search:
        fields = zip(self._fields(which), (self._key_type, U32, U32), strict=True)
        return _Search(*[field.load(type) for field, type in fields])

    def _bin(self, start: Pointer, number: Number) -> Pointer:
        return replace(start + _HISTOGRAMS, align=4).step(number, 4)

    def _kept_key(self, number: Value) -> Pointer:
        size = self.rule.dtype.size
        return replace(self.block.shared + _KEYS, align=size).step(number, size)

    def _key(self, element: Element) -> Value:
        """An element's key. NaN comes first, and an element that does not count comes last."""
        key = select(self.is_nan(element), 0, self.rule.key(element.value))
        chosen: Value = select(element.present, key, -1)
        return chosen.wrapping()

    def _shifts(self, round: Value) -> tuple[Number, Value, Value]:
        """Whether a round is about the key, and where its byte lies in the key or in the number."""
        kernel = self.kernel
        of_key = not kernel.number_rounds or round < kernel.key_rounds
        in_key = maximum(kernel.key_rounds - 1 - round, 0) * 8
        in_number = select(of_key, 0, kernel.rounds - 1 - round) * 8
        shifts = (self.builder.index(n).wrapping() for n in (in_key, in_number))
        return of_key, next(shifts).to(self._key_type), next(shifts).to(U32)

    def _first_histogram(self, thread: Value) -> None:
        def add(element: Element) -> None:
            key = self._key(element)
            if self.kernel.keeps_keys:
                self._kept_key(element.tap).store(key)
            add_to(self._bin(self.block.shared, (key >> key.type.bits - 8).to(U32)), 1)

        self.count_and(thread, add)

    def _histogram(self, round: Value, thread: Value) -> None:
        of_key, in_key, in_number = self._shifts(round)
        searches = [self._search(which) for which in self._ranks]

        def load(number: Value) -> tuple[Value, Value]:
            if self.kernel.keeps_keys:
                key = self._kept_key(number).load(Type("uint", self.rule.dtype.bits))
            else:
                key = self._key(self.element(number))
            return key.to(self._key_type), number.wrapping().to(U32)

        def add(loaded: tuple[Value, Value]) -> None:
            key, number = loaded
            byte = select(of_key, (key >> in_key).to(U32), number >> in_number) & (_BINS - 1)
            matches = []
            for search in searches:
                begins = equal((key ^ search.key) >> in_key >> 8, 0)
                holds = equal(key, search.key) & equal(
                    (number ^ search.number) >> in_number >> 8, 0
                )
                matches.append(of_key & begins | negate(of_key) & holds)
            # While both searches agree, they share the first histogram.
            with self.builder.when(matches[0] | matches[-1]):
                add_to(self._bin(self.block.shared, select(matches[0], byte, byte + _BINS)), 1)

        self.sweep(thread, load, add)

    def _sum_groups(self, thread: Value) -> None:
        with self.builder.when(thread < len(self._ranks) * _GROUP):
            bins = replace(self._bin(self.block.shared, thread * _GROUP), align=CHUNK)
            counts = [(bins + n * CHUNK).load(U32.times(4)) for n in range(_GROUP // 4)]
            lanes = sum(counts[1:], counts[0])
            total = sum([lanes.lane(n) for n in range(1, 4)], lanes.lane(0))
            replace(self.block.shared + _SUMS, align=4).step(thread, 4).store(total)

    def _holding(self, counts: Pointer, rank: Value) -> tuple[Value, Value]:
        """Which of a group's counts holds a rank, and the rank within that one."""
        which = below = total = self.builder.constant(U32, 0).wrapping()
        for number in range(_GROUP - 1):
            total += (counts + 4 * number).load(U32)
            passed = total <= rank
            which, below = select(passed, number + 1, which), select(passed, total, below)
        return which.wrapping(), rank - below

    def _pick(self, round: Value, thread: Value) -> None:
        with self.builder.when(equal(thread, 0)):
            of_key, in_key, in_number = self._shifts(round)
            searches = [self._search(which) for which in self._ranks]
            agree = equal(searches[0].key, searches[-1].key)
            agree &= equal(searches[0].number, searches[-1].number)
            for which, wanted in zip(self._ranks, self.rule.position(self), strict=False):
                key, number, rank = searches[which]
                rank = select(equal(round, 0), select(self.has_nan, 0, wanted.to(U32)), rank)
                first = select(agree, 0, which * _GROUP) if which else 0
                sums = replace(self.block.shared + _SUMS, align=4).step(first, 4)
                group, rank = self._holding(sums, rank.wrapping())
                bins = self._bin(self.block.shared, (group + first) * _GROUP)
                within, rank = self._holding(bins, rank)
                byte = group * _GROUP + within
                key = select(of_key, key | byte.to(self._key_type) << in_key, key)
                number = select(of_key, number, number | byte << in_number)
                for field, value in zip(self._fields(which), (key, number, rank), strict=True):
                    field.store(value)

    def _clear_histograms(self, thread: Value) -> None:
        clear(self.block.shared + _HISTOGRAMS, _SUMS - _HISTOGRAMS, thread, self.kernel.threads)

    def _finish(self, thread: Value) -> None:
        with self.builder.when(equal(thread, 0)):
            self.store()

    def emit(self) -> None:
        kernel, builder = self.kernel, self.builder
        self.stage(1, lambda thread: clear(self.record, _SUMS, *self.share(thread)))
        if kernel.is_split:
            self._emit_one_launch(builder.index(kernel.stage) - 2)
            return

        def later_round(round: Value) -> None:
            histogram, pick = (functools.partial(f, round) for f in (self._histogram, self._pick))
            self.phases(self._clear_histograms, histogram, self._sum_groups, pick)

        first_pick = functools.partial(self._pick, builder.index(0))
        self.phases(self._first_histogram, self._sum_groups, first_pick)
        builder.loop(1, kernel.rounds, later_round)
        self.phases(self._finish)

    def _emit_one_launch(self, step: Value) -> None:
        """Launches take turns: all parts add to the record's histograms, and then one picks."""
        builder, round = self.builder, maximum(step, 0) // 2

        def each_bin(thread: Value, to_record: bool) -> None:
            def move(number: Value) -> None:
                own, common = (self._bin(each, number) for each in (self.block.shared, self.record))
                if to_record:
                    count = own.load(U32)
                    with builder.when(count > 0):
                        add_to(common, count)
                else:
                    own.store(common.load(U32))
                    common.store(builder.constant(U32, 0))

            builder.loop(thread, 2 * _BINS, move, self.kernel.threads)

        def histogram(thread: Value) -> None:
            builder.choose(
                equal(round, 0),
                lambda: self._first_histogram(thread),
                lambda: self._histogram(round, thread),
            )

        with builder.when(equal(step, 2 * round)):
            self.phases(self._clear_histograms, histogram, lambda thread: each_bin(thread, True))
        with builder.when(equal(step, 2 * round + 1) & equal(self.part, 0)):
            pick = functools.partial(self._pick, round)
            self.phases(lambda thread: each_bin(thread, False), self._sum_groups, pick)
            with builder.when(equal(round, self.kernel.rounds - 1)):
                self.phases(self._finish)

    def ranked(self, lower: Value, upper: Value) -> tuple[Value, Value]:
        type = Type("uint", self.rule.dtype.bits)
        found = [self.rule.value(self._search(n).key.to(type)).to(self.type) for n in self._ranks]
        return found[0], found[-1]

    def tap(self, value: Value, rank: Value, type: Type) -> Value:
        numbers = [self._search(which).number for which in self._ranks]
        number = select(equal(rank, self.rule.position(self).lower), numbers[0], numbers[-1])
        tap = self.tap_of(number.to(self.builder.index_type).assume(0, self.kernel.taps - 1))
        found: Value = select(equal(self.count, 0), -1, tap.wrapping().to(type))
        return found


def radix(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if not isinstance(stencil.rule, Ranking):
        return "it takes a quantile"
    if reason := why_not_long(stencil, chip):
        return reason
    kernel = RadixKernel.of(stencil, chip)
    number_bits = (kernel.taps - 1).bit_length() * isinstance(stencil.rule, QuantileTaps)
    fits = kernel.taps * kernel.rule.dtype.size <= _MOST_KEY_BYTES and not kernel.is_split
    keeps_keys = fits and kernel.key_rounds > 1
    return replace(kernel, number_rounds=ceil_div(number_bits, 8), keeps_keys=keeps_keys)
