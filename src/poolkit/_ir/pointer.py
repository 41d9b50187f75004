"""Pointers, with loads and stores of whole and partial vectors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .builder import VOID, Builder
from .values import I32, I64, MASK, U8, Number, Type, Value, compare, shuffle

GENERIC, GLOBAL, SHARED = 0, 1, 3


class _PointerType(Type):
    """A pointer is never a vector, so the field for its lanes holds its address space."""

    def __str__(self) -> str:
        return f"ptr addrspace({self.lanes})"


@dataclass(frozen=True)
class Pointer:
    """`base + offset` bytes. Accesses through it are `align`-aligned, or aligned to their size.

    Memory behind a `constant` pointer does not change while the kernel runs.
    """

    base: Value
    offset: int = 0
    align: int = 1
    constant: bool = False

    @staticmethod
    def named(builder: Builder, name: str, space: int = GENERIC, align: int = 1) -> Pointer:
        return Pointer(Value(builder, _PointerType("pointer", 64, space), name), align=align)

    @staticmethod
    def at(address: Value, space: int = GENERIC, align: int = 1, constant: bool = False) -> Pointer:
        type = _PointerType("pointer", 64, space)
        base = address.builder.pure(type, f"inttoptr i64 {{0.name}} to {type}", address)
        return Pointer(base, 0, align, constant)

    @staticmethod
    def on_stack(builder: Builder, size: int) -> Pointer:
        return Pointer.named(builder, "%stack") + builder.reserve(size)

    @property
    def space(self) -> int:
        return self.base.type.lanes

    @property
    def offset_type(self) -> Type:
        return I32 if self.space == SHARED else I64

    def _moved(self, distance: Value) -> Value:
        template = "getelementptr i8, {0.type} {0.name}, {1.type} {1.name}"
        return self.base.builder.pure(self.base.type, template, self.base, distance)

    def __add__(self, distance: Number) -> Pointer:
        if not isinstance(distance, Value):
            return replace(self, offset=self.offset + distance)
        distance = distance.to(self.offset_type)
        if self.space == SHARED and distance.name and abs(distance.offset) >= 1 << 24:
            distance = distance.materialised()  # its two parts could each wrap in 32 bits
        base = self._moved(distance - distance.offset) if distance.name else self.base
        return Pointer(base, self.offset + distance.offset, self.align, self.constant)

    def step(self, index: Number, stride: Number) -> Pointer:
        """`self + index * stride`, multiplied at the width of an offset."""
        index, stride = (
            n.to(self.offset_type) if isinstance(n, Value) else n for n in (index, stride)
        )
        return self + index * stride

    @property
    def value(self) -> Value:
        if not self.offset:
            return self.base
        return self._moved(self.base.builder.constant(self.offset_type, self.offset))

    @property
    def address(self) -> Value:
        return self.base.builder.pure(I64, "ptrtoint {0.type} {0.name} to i64", self.value)

    def _load_template(self, type: Type) -> str:
        align = min(self.align, type.size & -type.size)
        self.base.builder.check_access(self.value, self.space, type.size, align, writes=False)
        note = ", !invariant.load !0" if self.constant else ""
        return f"load {type}, {{0.type}} {{0.name}}, align {align}{note}"

    def load(self, type: Type) -> Value:
        return self.base.builder.effect(type, self._load_template(type), self.value)

    def load_once(self, type: Type) -> Value:
        """A load of memory that no longer changes, as a pure expression that its uses share."""
        return self.base.builder.pure(type, self._load_template(type), self.value)

    def store(self, value: Value) -> None:
        builder, size = self.base.builder, value.type.size
        align = min(self.align, size & -size)
        builder.check_access(self.value, self.space, size, align, writes=True)
        template = f"store {{0.type}} {{0.name}}, {{1.type}} {{1.name}}, align {align}"
        builder.effect(VOID, template, value, self.value)

    def atomic(self, operation: str, value: Value, ordering: str = "seq_cst") -> Value:
        """LLVM's `atomicrmw`; gives the old contents."""
        template = f"atomicrmw {operation} {{0.type}} {{0.name}}, {{1.type}} {{1.name}} {ordering}"
        return self.base.builder.effect(value.type, template, self.value, value)

    def load_atomic(self) -> Value:
        """A word that other threads write, and all that they wrote before it."""
        template = "load atomic i64, {0.type} {0.name} acquire, align 8"
        return self.base.builder.effect(I64, template, self.value)

    def exchange_if(self, old: int, new: int) -> Value:
        """Atomically change a word to `new` if it is `old`, and say whether it was."""
        builder = self.base.builder
        template = f"cmpxchg {{0.type}} {{0.name}}, i64 {old}, i64 {new} seq_cst seq_cst"
        pair = builder.effect(I64, template, self.value)
        return builder.effect(MASK, "extractvalue {{i64, i1}} {0.name}, 1", pair)

    def compare_exchange(self, old: Value, new: Value) -> Value:
        """Atomically store `new` if the contents are `old`, in no order. Give what was there."""
        builder = self.base.builder
        operands = "{0.type} {0.name}, {1.type} {1.name}, {2.type} {2.name}"
        template = f"cmpxchg {operands} monotonic monotonic"
        pair = builder.effect(old.type, template, self.value, old, new)
        return builder.effect(old.type, "extractvalue {{{0.type}, i1}} {0.name}, 0", pair)

    def prefetch(self) -> None:
        """Ask a CPU to bring this address into its level 2 cache. Any address is harmless.

        Level 1 can wait for only a few lines at once. On Zen 4, filling it took a quarter longer.
        """
        builder, signature = self.base.builder, "@llvm.prefetch.p0(ptr addrspace(0)"
        builder.declare(f"declare void {signature}, i32, i32, i32)")
        call = f"call void {signature} {{0.name}}, i32 0, i32 2, i32 1)"
        builder.effect(VOID, call, self.value)

    def copy_from(self, source: Pointer, size: Number) -> None:
        """Copy any number of bytes. LLVM's own memcpy would be a library call."""
        chunk = U8.times(32)
        whole = size // chunk.size * chunk.size
        self.base.builder.loop(
            0, whole, lambda at: (self + at).store((source + at).load(chunk)), chunk.size
        )
        _copy_few(self + whole, source + whole, size - whole, chunk)

    def load_first(self, type: Type, count: Number) -> Value:
        """A vector whose first `count` lanes are read. No byte past them is touched."""
        spare = Pointer.on_stack(self.base.builder, type.size)
        spare.store(self.base.builder.constant(type, 0))
        _copy_few(spare, self, count, type)
        return spare.load(type)

    def store_first(self, value: Value, count: Number) -> None:
        """Store the first `count` lanes. Masked stores are missing or slow on most processors."""
        if isinstance(count, int):
            self.store(shuffle([value], list(range(count))))
            return
        spare = Pointer.on_stack(self.base.builder, value.type.size)
        spare.store(value)
        _copy_few(self, spare, count, value.type)


def _copy_few(to: Pointer, source: Pointer, count: Number, type: Type) -> None:
    """Copy up to `type.lanes` elements, one move for each set bit of `count`."""
    builder, itemsize = to.base.builder, type.bits // 8
    count = builder.index(count)
    for bit in reversed(range(type.lanes.bit_length())):
        with builder.when(compare("ne", count & 1 << bit, 0)):
            done = (count & -(2 << bit)) * itemsize
            (to + done).store((source + done).load(U8.times(itemsize << bit)))
