"""The schedule for the mode of long windows: a hash table that many threads fill together.

A slot holds the number of one tap that has its value, and a count. Which slot a value gets depends
on the threads' timing, but the largest count and its smallest value do not.
"""

import functools
import math
from dataclasses import dataclass, replace

from poolkit._gpu.builder import CHUNK, PtxBuilder
from poolkit._gpu.kernel import Chip, GpuKernel
from poolkit._ir.builder import State
from poolkit._ir.pointer import Pointer
from poolkit._ir.values import U32, U64, Number, Type, Value, all_of, equal, maximum, negate, select
from poolkit._problem.axis import Size
from poolkit._rules.order import Element, Mode
from poolkit._stencil.frame import Frame
from poolkit._stencil.stencil import Stencil

from .long_windows import HEADER, LongWindowKernel, SharedWindow, add_to, clear, why_not_long

# After a record's header come the best score and the slots. A score is a count and then the
# complement of a key.
_BEST, _SLOTS = HEADER, HEADER + CHUNK
_SLOT = 8
_MOST_SHARED_BYTES = 48 << 10
# In the workspace, all tables may have so many bytes for each element of x, or in all.
_BYTES_AN_ELEMENT, _ALWAYS_ALLOWED = 16, 16 << 20
# 2**64 over the golden ratio: the upper half of a product with it depends on all of a key's bits.
_GOLDEN = 0x9E37_79B9_7F4A_7C15


@dataclass(frozen=True)
class HashingKernel(LongWindowKernel):
    slots: Size = 0

    @property
    def key_shifts(self) -> tuple[int, ...]:
        """Where a key's words lie. Shared memory has quick atomics only for 32 bits."""
        return (32, 0) if self.rule.dtype.bits == 64 else (0,)

    @property
    def stage_count(self) -> int:
        return 4 + len(self.key_shifts)

    @property
    def record_bytes(self) -> Number:
        return _SLOTS + self.slots * _SLOT

    @property
    def shared_bytes(self) -> int:
        return 0 if self.is_split else int(self.record_bytes)

    def emit(self, builder: PtxBuilder, frame: Frame) -> None:
        _Table(self, builder, frame).emit()


class _Table(SharedWindow):
    kernel: HashingKernel

    def _slot(self, number: Value) -> Pointer:
        return replace(self.record + _SLOTS, align=4).step(number, _SLOT)

    def _key(self, element: Element) -> Value:
        return self.rule.key(element.value).wrapping().to(U64)

    def _key_of(self, owner: Value) -> Value:
        """The key of a slot. Its `owner` is its tap's number plus one, since 0 marks it as free."""
        number = (owner - 1).to(self.builder.index_type).assume(0, self.kernel.taps - 1)
        return self._key(self.element(number))

    def _insert(self, element: Element) -> None:
        builder, slots, key = self.builder, self.kernel.slots, self._key(element)
        mine = (element.tap + 1).wrapping().to(U32)

        def probe(number: Value) -> tuple[Value, Value]:
            owner = self._slot(number).compare_exchange(builder.constant(U32, 0), mine)
            free = equal(owner, 0)
            (same,) = builder.choose(
                free, lambda: (free,), lambda: (equal(self._key_of(owner), key),)
            )
            with builder.when(same):
                add_to(self._slot(number) + 4, 1)
            following = select(number + 1 < slots, number + 1, 0)
            return negate(same), builder.index(following)

        with builder.when(element.present & negate(self.is_nan(element))):
            scaled = (key * _GOLDEN >> 32) * builder.index(slots).wrapping().to(U64)
            builder.iterate((scaled >> 32).to(builder.index_type), probe)

    def _best(self, word: int) -> Pointer:
        return replace(self.record + _BEST + 4 * word, align=4)

    def _raise_best(self, word: int, thread: Value) -> None:
        """Find one word of the best score, among the slots that have its earlier words."""
        builder, known = self.builder, [self._best(n).load(U32) for n in range(word)]

        def visit(number: Value, best: State) -> State:
            owner, count = ((self._slot(number) + offset).load(U32) for offset in (0, 4))

            def raised() -> State:
                inverse = self._key_of(owner) ^ -1
                score = [count, *[(inverse >> shift).to(U32) for shift in self.kernel.key_shifts]]
                ties = all_of(list(map(equal, score, known)))
                return (maximum(best[0], select(ties, score[word], 0)),)

            if not word:
                return (maximum(best[0], count),)
            return builder.choose(equal(count, known[0]) & (owner > 0), raised, lambda: best)

        first, step = self.share(thread)
        zero = builder.constant(U32, 0).wrapping()
        (best,) = builder.fold(first, self.kernel.slots, (zero,), visit, step)
        with builder.when(best > 0):
            self._best(word).atomic("umax", best, "monotonic")

    def _finish(self, thread: Value) -> None:
        with self.builder.when(equal(self.share(thread)[0], 0)):
            self.store()

    def emit(self) -> None:
        size = self.kernel.record_bytes
        self.stage(1, lambda thread: clear(self.record, size, *self.share(thread)))
        self.stage(2, lambda thread: self.count_and(thread, self._insert))
        for word in range(1 + len(self.kernel.key_shifts)):
            self.stage(3 + word, functools.partial(self._raise_best, word))
        self.stage(self.kernel.stage_count, self._finish)

    def commonest(self) -> Value:
        shifts = enumerate(self.kernel.key_shifts, 1)
        words = [self._best(word).load(U32).to(U64) << shift for word, shift in shifts]
        key = sum(words[1:], words[0]) ^ -1
        return self.rule.value(key.to(Type("uint", self.rule.dtype.bits)))


def hashing(stencil: Stencil, chip: Chip) -> GpuKernel | str:
    if not isinstance(stencil.rule, Mode):
        return "it takes a mode"
    if reason := why_not_long(stencil, chip):
        return reason
    kernel = HashingKernel.of(stencil, chip)
    # A table is at most two thirds full, and is made of whole chunks.
    distinct = min(kernel.taps, 1 << kernel.rule.dtype.bits)
    kernel = replace(kernel, slots=(distinct * 3 // 4 + 1) * 2)
    if kernel.record_bytes > _MOST_SHARED_BYTES:
        kernel = replace(kernel, is_split=True)
    elements = math.prod(dim.sources for dim in stencil.dims)
    if kernel.workspace > max(_BYTES_AN_ELEMENT * elements, _ALWAYS_ALLOWED):
        return "the windows overlap so much that their tables would outgrow x"
    return kernel
