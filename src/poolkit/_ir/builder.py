"""Writes one LLVM function as text: expressions, loops, branches and memory.

Pure expressions are numbered, so writing one twice costs nothing, and each lands outside every
loop that it does not depend on. No optimisation pass runs afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from .target import Target
from .values import (
    I32,
    I64,
    MASK,
    Number,
    Type,
    Value,
    bounds_of,
    ceil_div,
    compare,
    maximum,
    select,
    unify,
)

State = tuple[Value, ...]
VOID = Type("void", 0)


@dataclass
class _Scope:
    block: str
    hoists: bool
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Builder:
    def __init__(self, target: Target, wide: bool = True) -> None:
        """Indices are 64-bit if `wide`. Byte offsets in main memory always are."""
        self.target = target
        self.index_type = I64 if wide else I32
        self.reciprocals: dict[str | None, tuple[Value, Value]] = {}
        """For arguments that are divided by, by name: a multiplier and a shift."""
        self._scopes = [_Scope("entry", hoists=False)]
        self._stack_top = self._stack_size = 0
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}

    def module(self, signature: str, attributes: str = "", result: Value | None = None) -> str:
        """The finished text; `signature` is what follows `define`."""
        self._return(result)
        if self.target.windows:
            attributes += ' "probe-stack"="inline-asm"'
        lines = [f'target triple = "{self.target.triple}"', *self._declarations]
        lines += [f"define {self._convention}{signature} nounwind {attributes} {{", "entry:"]
        if self._stack_size:
            lines.append(f"%stack = alloca [{self._stack_size} x i8], align 64")
        return "\n".join([*lines, *self._scopes[0].lines, "}", "!0 = !{}", ""])

    @property
    def _convention(self) -> str:
        return "win64cc " if self.target.windows and self.target.triple.startswith("x86") else ""

    # Expressions

    def constant(self, type: Type, number: float) -> Value:
        least, most = type.range
        exact = type.kind != "float" and least <= number <= most
        return Value(self, type, None, 0, number, (int(number), int(number)) if exact else None)

    def index(self, number: Number) -> Value:
        if isinstance(number, Value):
            return number
        return self.constant(self.index_type, number)

    def vector(self, numbers: Sequence[int], scalar: Type | None = None) -> Value:
        type = (scalar or self.index_type).times(len(numbers))
        if min(numbers) == max(numbers):
            return self.constant(type, numbers[0])
        lanes = ", ".join(f"{type.times(1)} {type.literal(number)}" for number in numbers)
        return Value(self, type, f"<{lanes}>", bounds=(min(numbers), max(numbers)))

    def pure(self, type: Type, template: str, *operands: Value) -> Value:
        """An instruction with no side effect. `template` refers to the operands by position."""
        materialised = [operand.materialised() for operand in operands]
        text = template.format(*materialised)
        scopes = self._scopes
        for scope in reversed(scopes):
            if text in scope.known:
                # Signed and unsigned types have one spelling, so the first use may differ.
                known = scope.known[text]
                return Value(self, type, known.name, known.depth)
        depth, needed = len(scopes) - 1, max([value.depth for value in materialised], default=0)
        while depth > needed and scopes[depth].hoists:
            depth -= 1
        value = scopes[depth].known[text] = self._append(type, text, depth)
        return value

    def effect(self, type: Type, template: str, *operands: Value) -> Value:
        """An instruction that stays where it is written."""
        text = template.format(*[operand.materialised() for operand in operands])
        return self._append(type, text, len(self._scopes) - 1)

    def _append(self, type: Type, text: str, depth: int) -> Value:
        name = f"%v{next(self._numbers)}"
        self._scopes[depth].lines.append(text if type == VOID else f"{name} = {text}")
        return Value(self, type, name, depth)

    def declare(self, line: str) -> None:
        self._declarations[line] = None

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """`llvm.<name>` on operands of one type."""
        type = operands[0].type
        suffix = f"v{type.lanes}" * (type.lanes > 1) + "if"[type.kind == "float"] + str(type.bits)
        self.declare(
            f"declare {type} @llvm.{name}.{suffix}({', '.join([str(type)] * len(operands))})"
        )
        arguments = ", ".join(f"{type} {{{n}.name}}" for n in range(len(operands)))
        return self.pure(type, f"call {type} @llvm.{name}.{suffix}({arguments})", *operands)

    def call(self, type: Type, function: Value, *arguments: Value, tail: bool = False) -> Value:
        """Call the C function that a pointer names."""
        listed = ", ".join(f"{{{n}.type}} {{{n}.name}}" for n in range(1, len(arguments) + 1))
        start = "musttail call" if tail else "call"
        template = f"{start} {self._convention}{type} {{0.name}}({listed})"
        return self.effect(type, template, function, *arguments)

    # Control flow

    def _return(self, result: Value | None) -> None:
        if result is None:
            self.effect(VOID, "ret void")
        else:
            self.effect(VOID, "ret {0.type} {0.name}", result)

    def leave(self, result: Value) -> None:
        """Return from the function here."""
        self._return(result)
        self._splice([], f"unreached{next(self._numbers)}")

    def _open(self, block: str, hoists: bool) -> _Scope:
        self._scopes.append(_Scope(block, hoists))
        return self._scopes[-1]

    def _splice(self, lines: list[str], block: str) -> None:
        self._scopes[-1].lines += [*lines, f"{block}:"]
        self._scopes[-1].block = block

    def _phi(self, type: Type, *edges: tuple[Value, str]) -> str:
        return f"phi {type} " + ", ".join(f"[{value.name}, %{block}]" for value, block in edges)

    def fold(
        self,
        start: Number,
        stop: Number,
        carried: State,
        body: Callable[[Value, State], State],
        step: Number = 1,
    ) -> State:
        """`for i in range(start, stop, step): carried = body(i, carried)`, for a positive step."""
        start, stop = unify(self.index(start), self.index(stop))
        enters = start < stop
        if enters is False:
            return carried
        if enters is True and (start + step >= stop) is True:
            return body(start, carried)
        label = f"loop{next(self._numbers)}"
        first = [value.materialised() for value in (start, *carried)]
        guard = (self.constant(MASK, 1) if enters is True else enters).materialised()
        scope = self._open(label, hoists=True)
        depth = len(self._scopes) - 1
        current = [Value(self, v.type, f"%{label}.{n}", depth) for n, v in enumerate(first)]
        counter = current[0].assume(bounds_of(start)[0], stop - 1)
        following = counter + step
        results = body(counter, tuple(current[1:]))
        last = [
            new.broadcast(old.lanes).materialised()
            for old, new in zip(current, (following, *results), strict=True)
        ]
        template = "icmp slt {0.type} {0.name}, {1.name}"
        again = self.effect(MASK, template, following, stop)
        self._scopes.pop()
        before = self._scopes[-1].block
        phis = [
            self._phi(a.type, (a, before), (b, scope.block))
            for a, b in zip(first, last, strict=True)
        ]
        lines = [f"br i1 {guard.name}, label %{label}, label %{label}.end", f"{label}:"]
        lines += [f"{value.name} = {phi}" for value, phi in zip(current, phis, strict=True)]
        lines += [*scope.lines, f"br i1 {again.name}, label %{label}, label %{label}.end"]
        self._splice(lines, f"{label}.end")
        return tuple(self.effect(v.type, phi) for v, phi in zip(carried, phis[1:], strict=True))

    def fold_in_batches(
        self,
        start: Number,
        stop: Number,
        carried: State,
        body: Callable[[int, Value, State], State],
        step: Number,
        batch: int,
    ) -> State:
        """`fold`, where `body(count, i, carried)` does `batch` iterations at once while it can."""
        if batch > 1:
            rounds = ceil_div(maximum(stop - start, 0), step) // batch
            middle = start + rounds * (batch * step)
            several, last_round = functools.partial(body, batch), middle - (batch - 1) * step
            carried, start = self.fold(start, last_round, carried, several, batch * step), middle
        return self.fold(start, stop, carried, functools.partial(body, 1), step)

    def loop(
        self, start: Number, stop: Number, body: Callable[[Value], object], step: Number = 1
    ) -> None:
        def carry_nothing(counter: Value, _: State) -> State:
            body(counter)
            return ()

        self.fold(start, stop, (), carry_nothing, step)

    def repeat(self, body: Callable[[], Value]) -> None:
        """Run `body` until the mask that it returns is false."""
        label = f"repeat{next(self._numbers)}"
        scope = self._open(label, hoists=True)
        again = body().materialised()
        self._scopes.pop()
        lines = [f"br label %{label}", f"{label}:", *scope.lines]
        self._splice(
            [*lines, f"br i1 {again.name}, label %{label}, label %{label}.end"], f"{label}.end"
        )

    def iterate(self, first: Value, body: Callable[[Value], tuple[Value, Value]]) -> None:
        """`again, value = body(value)`, from `first` on and until `again` is false."""
        label, first = f"iterate{next(self._numbers)}", first.materialised()
        scope = self._open(label, hoists=True)
        current = Value(self, first.type, f"%{label}.value", len(self._scopes) - 1)
        again, following = (each.materialised() for each in body(current))
        self._scopes.pop()
        phi = self._phi(first.type, (first, self._scopes[-1].block), (following, scope.block))
        lines = [f"br label %{label}", f"{label}:", f"{current.name} = {phi}", *scope.lines]
        self._splice(
            [*lines, f"br i1 {again.name}, label %{label}, label %{label}.end"], f"{label}.end"
        )

    def choose(
        self, mask: Number, then: Callable[[], State | None], otherwise: Callable[[], State | None]
    ) -> State:
        if isinstance(mask, bool):
            return (then() if mask else otherwise()) or ()
        label = f"if{next(self._numbers)}"
        lines = [f"br i1 {mask.materialised().name}, label %{label}.then, label %{label}.else"]
        edges = []
        for block, arm in ((f"{label}.then", then), (f"{label}.else", otherwise)):
            scope = self._open(block, hoists=False)
            results = [value.materialised() for value in arm() or ()]
            edges.append([(value, scope.block) for value in results])
            self._scopes.pop()
            lines += [f"{block}:", *scope.lines, f"br label %{label}.end"]
        self._splice(lines, f"{label}.end")
        return tuple(
            self.effect(a[0].type, self._phi(a[0].type, a, b)) for a, b in zip(*edges, strict=True)
        )

    @contextlib.contextmanager
    def when(self, mask: Number) -> Iterator[None]:
        if mask is True:
            yield
            return
        label = f"when{next(self._numbers)}"
        guard = "false" if mask is False else mask.materialised().name
        scope = self._open(label, hoists=False)
        yield
        self._scopes.pop()
        lines = [f"br i1 {guard}, label %{label}, label %{label}.end", f"{label}:", *scope.lines]
        self._splice([*lines, f"br label %{label}.end"], f"{label}.end")

    # The stack, and the hooks that a device's builder may override

    def reserve(self, size: int) -> int:
        """Set aside so many bytes of `%stack`, and give their offset."""
        offset = self._stack_top
        self._stack_top += ceil_div(size, 64) * 64
        self._stack_size = max(self._stack_size, self._stack_top)
        return offset

    @contextlib.contextmanager
    def borrowing_stack(self) -> Iterator[None]:
        """What is reserved within is free again afterwards."""
        top = self._stack_top
        yield
        self._stack_top = top

    def check_access(self, address: Value, space: int, size: int, align: int, writes: bool) -> None:
        """Called before every load and store, for a builder that checks them."""

    def reciprocal(self, number: Value) -> Value:
        """1 / number for a normal float32, right but for its last bit."""
        return 1.0 / number

    def small_equal(self, a: Value, b: Value) -> Number:
        """Whether 16-bit integers are equal, where `b` is below 2**14."""
        return compare("eq", a, b)

    def opaque(self, value: Value) -> Value:
        """`value`, computed here and not in the branch that uses it."""
        return value

    def add_where(self, mask: Value, total: Value, term: Value) -> Value:
        if self.target.predicates:
            return select(mask, total + term, total)
        return total + select(mask, term, 0)

    def byte_extreme(self, name: str, a: Value, b: Value) -> Value:
        """`llvm.<name>` on whole words of bytes, for a target with `pair_extremes`."""
        raise NotImplementedError

    def half_extreme(self, name: str, half: str, a: Value, b: Value) -> Value:
        """`llvm.<name>` on the bits of two 16-bit floats of LLVM type `half`."""
        raise NotImplementedError

    def half_from_zero(self, adds: bool, half: str, a: Value) -> Value:
        """0 + a or 0 - a on such bits: never a negative zero, and every NaN as 0x7FFF."""
        raise NotImplementedError

    def half_test(self, test: str, half: str, a: Value, b: Value) -> Value:
        """All ones in the lanes where PTX's comparison `test` holds between such bits."""
        raise NotImplementedError
