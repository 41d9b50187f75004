"""The GPU's kernels, compiled for the host with each phase as a loop over the threads.

Every access is checked for alignment, and one to shared memory for its bounds and for a race: two
threads meeting on a byte within one phase, one of them writing.
"""

import ctypes
import functools
import os
from dataclasses import dataclass, replace

import numpy

from poolkit._cpu.targets import runnable
from poolkit._gpu.builder import CHUNK, MAX_THREADS, PtxBuilder
from poolkit._gpu.device import Gpu
from poolkit._gpu.kernel import Chip
from poolkit._gpu.ptx import ptx
from poolkit._gpu.targets import target_for
from poolkit._ir import cache
from poolkit._ir.builder import VOID, Builder
from poolkit._ir.convert import narrow, widen
from poolkit._ir.pointer import SHARED, Pointer
from poolkit._ir.values import I16, I32, I64, U8, Value, compare, equal, is_nan, select
from poolkit._native import loader
from poolkit._native.function import address_of
from poolkit._native.launches import Launch
from poolkit._problem.dtypes import BFLOAT16, FLOAT16

from .memory import guarded_bytes

# The words of a launch's record. A stamp is a phase's number times `_MANY + 1` plus a thread's.
_FAULTS, _SHARED, _SIZE, _SHADOW, _PHASE, _THREAD, _CHECK, _BLOCK, _FENCE = range(0, 72, 8)
_MANY = 1023
_FAULT_NAMES = ("a misaligned access", "an access outside shared memory", "a race", "a read past x")

fence = ctypes.c_int64()
"""The end of the first input. No guard page would stop an aligned chunk from crossing it."""


def _checker(symbol):
    """`void (record, address, size, align, is shared, writes)`"""
    builder = Builder(runnable()[0])
    record = Pointer.named(builder, "%record")
    names = ("address", "size", "align", "shared", "writes")
    address, size, align, shared, writes = (Value(builder, I64, f"%{name}") for name in names)

    def word(offset):
        return (record + offset).load(I64)

    def fault(number, mask):
        with builder.when(mask):
            (record + _FAULTS).store(word(_FAULTS) | 1 << number)

    def byte(at):
        phase, mine = word(_PHASE), word(_PHASE) << 10 | word(_THREAD)
        cells = Pointer.at(word(_SHADOW)).step(at, 16)
        writer, reader = cells.load(I64), (cells + 8).load(I64)
        wrote, read = (equal(s >> 10, phase) & compare("ne", s, mine) for s in (writer, reader))
        fault(2, wrote | read & (writes > 0))
        builder.choose(
            writes > 0,
            lambda: cells.store(mine),
            lambda: (cells + 8).store(select(read, mine | _MANY, mine)),
        )

    fault(0, address & align - 1 > 0)
    fault(3, (address < word(_FENCE)) & (address + size > word(_FENCE)))
    with builder.when(shared > 0):
        first = address - word(_SHARED)
        builder.choose(
            (first >= 0) & (first + size <= word(_SIZE)),
            lambda: builder.loop(first, first + size, byte),
            lambda: fault(1, True),
        )
    listed = ", ".join(f"i64 %{name}" for name in names)
    return builder.module(f"void @{symbol}(ptr %record, {listed})")


class HostBuilder(PtxBuilder):
    reciprocal, small_equal = Builder.reciprocal, Builder.small_equal
    add_where, opaque = Builder.add_where, Builder.opaque

    def kernel(self, symbol):
        return self.module(f"void @{symbol}(ptr %words, ptr %record)")

    def _constant_word(self, name, offset):
        address = (Pointer.named(self, name) + offset).value
        return self.pure(I64, "load i64, {0.type} {0.name}, align 1", address)

    def _set(self, offset, value):
        address = (Pointer.named(self, "%record") + offset).value
        self.effect(VOID, "store i64 {0.name}, {1.type} {1.name}", value.to(I64), address)

    def word(self, number):
        return self._constant_word("%words", 8 * number)

    def block_id(self, blocks):
        return self._constant_word("%record", _BLOCK).assume(0, blocks - 1).to(self.index_type)

    @property
    def shared(self):
        return Pointer.at(self._constant_word("%record", _SHARED), SHARED, CHUNK)

    def phase(self, threads, body):
        address = (Pointer.named(self, "%record") + _PHASE).value
        self._set(_PHASE, self.effect(I64, "load i64, {0.type} {0.name}", address) + 1)

        def run(thread):
            self._set(_THREAD, thread)
            body(thread)

        self.loop(0, threads, run)

    def fetch(self, to, source):
        to.store(source.load(U8.times(CHUNK)))

    def check_access(self, address, space, size, align, writes):
        check = Pointer.at(self._constant_word("%record", _CHECK)).base
        numbers = [self.constant(I64, int(n)) for n in (size, align, space == SHARED, writes)]
        record = Pointer.named(self, "%record").base
        self.call(I64, check, record, Pointer(address).address, *numbers)

    def _pair_extreme(self, name, a, b):
        return self.intrinsic(name, a.bitcast(I16), b.bitcast(I16)).bitcast(I32)

    def half_extreme(self, name, half, a, b):
        dtype = BFLOAT16 if half == "bfloat" else FLOAT16
        x, y = widen(a, dtype), widen(b, dtype)
        ordinary = select(x > y if name.startswith("max") else x < y, x, y)
        if name.endswith("num"):
            return narrow(select(is_nan(y), x, ordinary), dtype)
        return narrow(select(is_nan(x), x, ordinary), dtype)

    def half_from_zero(self, adds, half, a):
        dtype = BFLOAT16 if half == "bfloat" else FLOAT16
        x = widen(a, dtype)
        return select(is_nan(x), 0x7FFF, narrow(0.0 + x if adds else 0.0 - x, dtype))

    def half_test(self, test, half, a, b):
        dtype = BFLOAT16 if half == "bfloat" else FLOAT16
        return compare(test[:2], widen(a, dtype), widen(b, dtype), test.endswith("u")).spread(I16)


_kernels, _failures = [], []


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Launch), ctypes.c_void_p, ctypes.c_void_p)
def _start(launch, words, stream):
    """An emulated launch's `start`. Its context is its kernel's place in `_kernels`."""
    try:
        _run_blocks(launch[0], words)
    except BaseException as error:
        _failures.append(error)
        return 1
    return 0


def _run_blocks(launch, words):
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(launch.code)
    check = loader.load("checker", _FAULT_NAMES, runnable()[0], _checker)
    size = launch.shared_bytes
    shared, shadow = guarded_bytes(size, align=CHUNK), numpy.zeros((size, 2), "int64")
    addresses = shared.ctypes.data, shadow.ctypes.data
    record = numpy.array([0, addresses[0], size, addresses[1], 0, 0, check, 0, fence.value])
    for block in range(launch.end):
        shared[:], record[_BLOCK // 8] = 0xFF - block % 2 * 0x80, block
        function(words, record.ctypes.data)
    faults = [name for bit, name in enumerate(_FAULT_NAMES) if record[0] >> bit & 1]
    assert not faults, f"{' and '.join(faults)} in {_kernels[launch.context]}"


@dataclass(frozen=True)
class Emulator(Gpu):
    def load(self, label, template):
        if os.environ.get("POOLKIT_TEST_PTX"):  # LLVM's other backend has faults of its own
            target = target_for(90 if self.target.half_extremes else 75)
            text = functools.partial(ptx, template, target=target)
            cache.load(
                label, (template, target), "ptx", lambda name: text(name).encode(), lambda *_: None
            )

        def source(symbol):
            return template.source(symbol, HostBuilder(self.target, template.stencil.wide))

        return loader.load(f"emulated_{label}", template, self.target, source)

    def launch(self, label, kernel, template, arguments):
        assert 0 < kernel.threads <= MAX_THREADS and kernel.shared_bytes <= self.chip.shared_bytes
        _kernels.append(kernel)
        return Launch.of(
            arguments,
            start=address_of(_start),
            code=self.load(label, template),
            context=len(_kernels) - 1,
            end=kernel.blocks,
            shared_bytes=kernel.shared_bytes,
        )

    def may_load(self, stream):
        return True

    def error(self, status):
        return _failures.pop()


@functools.cache
def emulator(recent=True):
    """A GPU with one processor, so that small problems get large ones' tiles."""
    target = replace(
        runnable()[0],
        vector_bytes=CHUNK,
        is_gpu=True,
        **dict.fromkeys(["nan_extremes", "half_extremes", "pair_extremes"], recent),
    )
    return Emulator(0, f"emulator ({'recent' if recent else 'old'})", target, Chip(1, 64 << 10))
