"""Writes the small native functions that stand between a caller and the kernels.

They are written as Python that emits IR, as kernels are. Every parameter and result is one 64-bit
word, which on x86-64 and AArch64 also passes a pointer or a narrower integer.
"""

import contextlib
import ctypes
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from poolkit._ir.builder import VOID, Builder
from poolkit._ir.pointer import Pointer
from poolkit._ir.target import Target
from poolkit._ir.values import I32, I64, Number, Type, Value

from . import linker, loader
from .host import baseline

_DEFAULT_MXCSR = 0x1F80

Emit = Callable[..., Number | None]
"""Takes a `Function` and a value for each parameter, and gives the result, or None for 0."""


class Function(Builder):
    """A builder whose code reaches other functions and records through named imports."""

    def __init__(self, target: Target, imports: Sequence[str]) -> None:
        super().__init__(target)
        self._imports = list(imports)

    def imported(self, name: str) -> Value:
        self.declare(f"@{linker.IMPORTS} = external hidden constant [0 x i64], align 8")
        table = Pointer.named(self, f"@{linker.IMPORTS}", align=8)
        return (table + 8 * self._imports.index(name)).load(I64)

    def invoke(self, function: str | Value, *arguments: Number | Pointer) -> Value:
        """The word that an imported function, or one at an address, returns."""
        return self.call(I64, *self._operands(function, arguments))

    def status(self, function: str | Value, *arguments: Number | Pointer) -> Value:
        """The same for a function that returns a C `int`."""
        return self.call(I32, *self._operands(function, arguments)).to(I64)

    def jump(self, function: str | Value, *arguments: Number | Pointer) -> None:
        """Leave for another function of as many parameters, which may throw a C++ exception.

        Generated code has no unwind tables, so its frame must be gone by then.
        """
        self.leave(self.call(I64, *self._operands(function, arguments), tail=True))

    def _operands(self, function: str | Value, arguments: Sequence[Any]) -> list[Value]:
        address = self.imported(function) if isinstance(function, str) else function
        return [Pointer.at(address).base, *map(self.word, arguments)]

    def word(self, number: Number | Pointer) -> Value:
        return number.address if isinstance(number, Pointer) else self.index(number).to(I64)

    def words(self, count: Number) -> "Words":
        """An array on the stack. One of a run-time length must be made outside any loop."""
        if isinstance(count, int):
            return Words(Pointer.on_stack(self, 8 * count).address)
        array = self.effect(I64, "alloca i64, i64 {0.name}, align 64", count)
        return Words(self.effect(I64, "ptrtoint ptr {0.name} to i64", array))

    def record(self, layout: type[ctypes.Structure]) -> Any:
        """A `Record` on the stack."""
        return Record(self.words(-(-ctypes.sizeof(layout) // 8)).address, layout)

    @contextlib.contextmanager
    def in_float_mode(self, mode: Value | None) -> Iterator[None]:
        """Run a block under another thread's `float_mode`, or for None under the default one."""
        own, default = self.float_mode(), _DEFAULT_MXCSR if self._is_x86 else 0
        self._set_float_mode(self.word(default if mode is None else mode))
        yield
        self._set_float_mode(own)

    def float_mode(self) -> Value:
        """This thread's control word, which says among other things if subnormals are flushed."""
        if not self._is_x86:
            self.declare("declare i64 @llvm.aarch64.get.fpcr()")
            return self.effect(I64, "call i64 @llvm.aarch64.get.fpcr()")
        word = self.words(1)
        word[0] = 0
        self._move_mxcsr("st", word)
        return word[0]

    def _set_float_mode(self, mode: Value) -> None:
        if self._is_x86:
            word = self.words(1)
            word[0] = mode
            self._move_mxcsr("ld", word)
        else:
            self.declare("declare void @llvm.aarch64.set.fpcr(i64)")
            self.effect(VOID, "call void @llvm.aarch64.set.fpcr(i64 {0.name})", mode)

    def _move_mxcsr(self, move: str, word: "Words") -> None:
        self.declare(f"declare void @llvm.x86.sse.{move}mxcsr(ptr)")
        self.effect(
            VOID, f"call void @llvm.x86.sse.{move}mxcsr(ptr {{0.name}})", word.pointer().value
        )

    @property
    def _is_x86(self) -> bool:
        return self.target.triple.startswith("x86")

    def relax(self) -> None:
        """Tell the processor that this thread is spinning."""
        if self._is_x86:
            self.declare("declare void @llvm.x86.sse2.pause()")
            self.effect(VOID, "call void @llvm.x86.sse2.pause()")
        else:
            self.declare("declare void @llvm.aarch64.hint(i32)")
            self.effect(VOID, "call void @llvm.aarch64.hint(i32 1)")


class Words:
    """An array of 64-bit words at an address."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def pointer(self, index: Number = 0) -> Pointer:
        return Pointer.at(self.address, align=8).step(index, 8)

    def __getitem__(self, index: Number) -> Value:
        return self.pointer(index).load(I64)

    def __setitem__(self, index: Number, word: Number) -> None:
        self.pointer(index).store(self.address.builder.index(word).to(I64))

    def __add__(self, count: Number) -> "Words":
        return Words(self.pointer(count).address)

    def copy_from(self, source: "Words", count: Number) -> None:
        self.address.builder.loop(0, count, lambda index: self.__setitem__(index, source[index]))


class Record:
    """A ctypes structure at an address. Reading a field loads it as a word; setting one stores."""

    address: Value
    _layout: type[ctypes.Structure]

    def __init__(self, address: Value, layout: type[ctypes.Structure]) -> None:
        vars(self).update(address=address, _layout=layout)

    def pointer(self, name: str) -> Pointer:
        return Pointer.at(self.address, align=8) + getattr(self._layout, name).offset

    def _type(self, name: str) -> Type:
        return Type("int", 8 * getattr(self._layout, name).size)

    def __getattr__(self, name: str) -> Value:
        return self.pointer(name).load(self._type(name)).to(I64)

    def __setattr__(self, name: str, number: Number) -> None:
        self.pointer(name).store(self.address.builder.index(number).to(self._type(name)))


def word_fields(names: str) -> list[tuple[str, Any]]:
    """The `_fields_` of a structure of 64-bit words, from their names."""
    return [(name, ctypes.c_int64) for name in names.split()]


def source(emit: Emit, symbol: str, target: Target, imports: Sequence[str]) -> str:
    function = Function(target, imports)
    names = [f"%p{n}" for n in range(len(inspect.signature(emit).parameters) - 1)]
    result = emit(function, *[Value(function, I64, name) for name in names])
    parameters = ", ".join(f"i64 {name}" for name in names)
    result = function.word(0 if result is None else result)
    return function.module(f"i64 @{symbol}({parameters})", '"no-builtins"', result)


def compiled(label: str, emit: Emit, imports: Mapping[str, int], variant: object = None) -> int:
    """The address of the function that `emit` writes. `label` and `variant` determine its text."""
    target, names = baseline(), list(imports)
    return loader.load(
        label,
        (names, variant),
        target,
        lambda symbol: source(emit, symbol, target, names),
        list(imports.values()),
    )


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def immortal(value: Any) -> Any:
    """`value`, never to be collected: other threads may use it while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
